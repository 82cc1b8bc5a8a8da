"""What a verdict rests on and, where that is an assumption, how far it may be wrong before the verdict changes."""

import math
from dataclasses import dataclass, replace

import numpy as np

from recsimu.evaluation.comparison import get_steps_per_gain_unit
from recsimu.evaluation.estimate import Z_95, Estimate
from recsimu.evaluation.rollouts import Rollout
from recsimu.evaluation.scenarios import STRENGTHS
from recsimu.simulation.simulator import Simulator
from recsimu.training.error_fit import GROUP_COUNT
from recsimu.training.selection_fit import FULL_STRENGTH

MIN_REQUIRED_EVENTS = 1000


@dataclass(frozen=True)
class Sensitivity:
    """The field names are keys in summary.json."""

    policy: str
    gains: list[float]
    """The policy's gain at each of `STRENGTHS`."""
    break_even_strength: float | None
    """The strength of hidden selection at which the gain is zero. None if its sign is the same at every strength."""
    required_random_events: int | None
    """With this many, a gain of the estimated size would be significant. None if other errors already exceed it."""


def describe_basis(simulator: Simulator) -> str:
    """Return the sentence that says what the correction of selection bias rests on."""
    selection = simulator.fitted.selection
    if selection is None:
        return (
            "This answer rests on an assumption: that your recommender chose items with no information that the log "
            "lacks. This simulator does not correct selection bias."
        )
    evidence = selection.evidence
    if evidence.basis == "random":
        return f"This answer rests on {evidence.sample_size:,} random impressions, which correct selection bias."
    if evidence.basis == "propensities":
        return (
            f"This answer rests on your log's propensities: they yield {evidence.sample_size:,} uniformly random "
            "impressions, which correct selection bias."
        )
    low, high = evidence.strength_range
    return (
        "This answer rests on an assumption, as your log has no usable random impressions or propensities. Selection "
        f"bias is taken to have a strength of {evidence.strength:.2f}, where 0 is none and {FULL_STRENGTH} is typical "
        f"of a personalized feed. The intervals allow {low:.2f} to {high:.2f}."
    )


def analyze_sensitivity(
    simulator: Simulator, name: str, rollout: Rollout, gain: Estimate, control_rollout: Rollout | None = None
) -> Sensitivity | None:
    """Return None unless the simulator's correction rests on an assumption. `gain` is over any `control_rollout`."""
    fitted = simulator.fitted
    shifts = rollout.scenario_shifts
    if fitted.selection is None or shifts is None or fitted.selection.evidence.basis != "assumption":
        return None
    steps_per_unit = get_steps_per_gain_unit(simulator, rollout)
    if control_rollout is not None and (control_shifts := control_rollout.scenario_shifts) is not None:
        length_ratio = get_steps_per_gain_unit(simulator, control_rollout) / steps_per_unit
        shifts = replace(shifts, metric_shifts=shifts.metric_shifts - length_ratio * control_shifts.metric_shifts)
    gains = gain.value + steps_per_unit * shifts.by_strength
    changes_sign = gains[0] > 0 > gains[-1]

    # Random events would replace the assumed range with two terms, whose variances both fall as 1 / events.
    coefficient_variance = fitted.selection.evidence.sample_size * np.square(shifts.by_direction).sum() / 2
    calibration_variance = GROUP_COUNT * (Z_95 * fitted.log_statistics.slate_size * fitted.reward_std) ** 2
    available_variance = (gain.value**2 - (Z_95 * gain.standard_error) ** 2) / steps_per_unit**2
    required_events = None
    if available_variance > 0:
        required_events = _round_up((coefficient_variance + calibration_variance) / available_variance)
    return Sensitivity(
        policy=name,
        gains=gains.tolist(),
        break_even_strength=float(np.interp(0, -gains, STRENGTHS)) if changes_sign else None,
        required_random_events=required_events,
    )


def describe_sensitivity(sensitivity: Sensitivity, baseline_name: str = "your log") -> str:
    name = sensitivity.policy
    if sensitivity.break_even_strength is not None:
        strength = sensitivity.break_even_strength
        sentence = f"{name} beats {baseline_name} only if the strength of selection bias is below {strength:.2f}."
    elif sensitivity.gains[0] > 0:
        sentence = f"{name} beats {baseline_name} at every strength of selection bias up to {STRENGTHS[-1]:g}."
    else:
        sentence = f"{name} does not beat {baseline_name} even without selection bias."
    if sensitivity.required_random_events is None:
        return f"{sentence} Random impressions would not settle a gain this close to zero."
    verb = "confirm" if sensitivity.break_even_strength is None else "settle"
    return f"{sentence} About {sensitivity.required_random_events:,} random impressions (--random) would {verb} it."


def _round_up(count: float) -> int:
    """Round up to one significant digit, and to at least MIN_REQUIRED_EVENTS."""
    count = max(count, MIN_REQUIRED_EVENTS)
    unit = 10 ** int(math.log10(count))
    return math.ceil(count / unit) * unit
