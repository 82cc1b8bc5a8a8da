"""The users and days that an A/B test of a policy needs. docs/launch.md gives the method."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

import numpy as np

from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.rollouts import Rollout, compute_sampled_rewards
from recsimu.evaluation.traffic import (
    LoggedUnits,
    TrafficWindow,
    compute_user_variance,
    list_logged_units,
    sum_last_units,
)
from recsimu.simulation.simulator import Simulator

SIGNIFICANCE_LEVEL = 0.05
"""Two-sided."""
TARGET_POWER = 0.8
MIN_USERS_PER_ARM = 50
"""With fewer, the mean of a skewed reward is too far from normal for the test to keep its level."""
SMALL_RELATIVE_EFFECT = 0.02
Z_LEVEL = NormalDist().inv_cdf(1 - SIGNIFICANCE_LEVEL / 2)
Z_POWER = NormalDist().inv_cdf(TARGET_POWER)
ESTIMATED_VARIANCE_USERS = Z_LEVEL**2 / 4
"""The further users per arm that a t-test needs over a z-test."""

type EffectSource = Literal["estimate", "lower_bound", "small"]


@dataclass(frozen=True)
class ABTestSize:
    """A test with two equal arms that share all traffic. The field names are keys in summary.json."""

    effect: float
    """The true gain that is assumed."""
    level: float
    power: float
    users_per_arm: int
    days: int | None
    """None for a log without dates."""
    is_extrapolated: bool
    """Whether the log's longest window has too few users, so that `days` assumes that new ones keep arriving."""
    traffic: TrafficWindow
    """The window of the log that the size rests on."""


def plan_ab_test(
    comparison: Comparison, name: str, traffic: Sequence[TrafficWindow] = ()
) -> dict[EffectSource, ABTestSize]:
    """Return a size for each positive effect of three: the estimated gain, its lower bound, and a small change.

    `traffic` is the result of `measure_traffic`. Without it, a user is observed for up to a horizon of steps.
    """
    simulator = comparison.simulator
    units = list_logged_units(simulator)
    if not traffic:
        totals, counts = sum_last_units(units, comparison.rollouts[name].horizon)
        traffic = [TrafficWindow(None, len(counts), float(counts.mean()), compute_user_variance(totals, counts))]
    is_evaluated = np.isin(units.users, comparison.rollouts[name].user)
    units = LoggedUnits(*(values[is_evaluated] for values in units))

    def estimate_arm_variance(arm: str | None, window: TrafficWindow) -> float:
        if arm is None:
            return window.variance
        return window.variance * _estimate_variance_ratio(simulator, comparison.rollouts[arm], units, window)

    variances = [sum(estimate_arm_variance(arm, window) for arm in (name, comparison.control)) for window in traffic]
    gain = comparison.gains[name].interval
    effects: dict[EffectSource, float] = {
        "estimate": gain.value,
        "lower_bound": gain.low,
        "small": SMALL_RELATIVE_EFFECT * abs(comparison.baseline_reward),
    }
    return {source: _select_size(effect, traffic, variances) for source, effect in effects.items() if effect > 0}


def _estimate_variance_ratio(
    simulator: Simulator, rollout: Rollout, units: LoggedUnits, window: TrafficWindow
) -> float:
    """Return the variance between users under a policy, from sampled feedback, relative to that in the log."""
    step_rewards = compute_sampled_rewards(rollout)
    if simulator.fitted.log_statistics.has_sessions:
        sampled_variance, logged_variance = step_rewards.sum(0).var(), units.rewards.var()
    else:
        # Both sides have the same users, each for the same number of steps.
        max_count = min(math.ceil(window.units_per_user), rollout.horizon)
        logged_totals, counts = (values[rollout.user] for values in sum_last_units(units, max_count))
        sampled_totals = step_rewards.cumsum(0)[counts - 1, np.arange(len(counts))]
        sampled_variance, logged_variance = (
            compute_user_variance(totals, counts) for totals in (sampled_totals, logged_totals)
        )
    # Simulated users lack the preferences that the log does not reveal, so they differ less than real ones.
    sampled_variance /= 1 - simulator.fitted.error_model.unlearned_fraction
    return float(sampled_variance / logged_variance) if sampled_variance and logged_variance else 1.0


def _select_size(effect: float, traffic: Sequence[TrafficWindow], variances: Sequence[float]) -> ABTestSize:
    """Use the shortest window that has enough users, or else the longest. `variances` are sums over both arms."""
    for window, variance in zip(traffic, variances, strict=True):
        required_count = variance * ((Z_LEVEL + Z_POWER) / effect) ** 2 + ESTIMATED_VARIANCE_USERS
        user_count = max(math.ceil(required_count), MIN_USERS_PER_ARM)
        if 2 * user_count <= window.users:
            break
    standard_error = math.sqrt(variance / (user_count - ESTIMATED_VARIANCE_USERS))
    window_count = max(2 * user_count / window.users, 1)
    return ABTestSize(
        effect=effect,
        level=SIGNIFICANCE_LEVEL,
        power=NormalDist().cdf(effect / standard_error - Z_LEVEL) if standard_error else 1.0,
        users_per_arm=user_count,
        days=window.days and math.ceil(window.days * window_count),
        is_extrapolated=window.days is not None and window_count > 1,
        traffic=window,
    )
