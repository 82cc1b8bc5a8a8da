"""The decision rule: which policy, if any, to recommend for an A/B test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np

from recsimu.data.guardrail import Guardrail
from recsimu.evaluation.comparison import Comparison, get_steps_per_gain_unit
from recsimu.evaluation.estimate import Estimate
from recsimu.evaluation.metric_changes import STATUSES, GuardrailCheck, check_guardrails, get_worst_status
from recsimu.evaluation.replay import ReplayCheck
from recsimu.evaluation.reward_unit import RewardUnit
from recsimu.evaluation.rollouts import Rollout
from recsimu.evaluation.sensitivity import Sensitivity, analyze_sensitivity, describe_basis, describe_sensitivity
from recsimu.policies.baselines import BehaviorCloningPolicy, Greedy
from recsimu.policies.registry import get_agent_names
from recsimu.simulation.simulator import Simulator

CLONED_POLICY = BehaviorCloningPolicy.kind
MIN_RELIABLE_EVENTS = 20_000
MIN_RELIABLE_USERS = 100
OUT_OF_SUPPORT_THRESHOLD = 0.7
"""Above this out-of-support score, most of a policy's actions have few similar events in the log."""
MAX_CONTROL_DROPPED_FRACTION = 0.01
"""A control earns nothing from an item that is not shown, which inflates every gain over it."""
FALSE_RECOMMENDATION_RATE = 0.025
"""The one-sided error rate, which the Bonferroni correction divides among the candidate policies."""


@dataclass(frozen=True)
class Verdict:
    """The recommendation of a run, and the logged reward that it is relative to."""

    recommended: str | None
    """None if no policy has a significant gain, or if `failed_checks` is not empty."""
    sentence: str
    logged_per_step: float
    logged_per_session: float | None
    """None unless the simulator models session ends. If it does, policies are compared per session."""
    rl_beats_greedy: bool | None
    """None if a check failed, or unless both an agent and the greedy policy were evaluated."""
    notes: list[str]
    """The comparison of the best agent with the greedy policy, and any warnings."""
    failed_checks: tuple[str, ...] = ()
    basis: str = ""
    """The sentence that says what the correction of selection bias rests on."""
    sensitivity: Sensitivity | None = None
    """For `subject`, if that correction rests on an assumption."""
    subject: str = ""
    """The recommended policy, or else the best candidate."""
    control: str | None = None
    """The policy that gains are measured against. None for the log."""
    warnings: list[str] = field(default_factory=list)
    """The `notes` that limit how far the decision can be trusted."""
    guardrails: dict[str, list[GuardrailCheck]] = field(default_factory=dict)
    """The checks of each policy."""


def build_verdict(
    comparison: Comparison,
    failed_checks: Sequence[str] = (),
    replay: ReplayCheck | None = None,
    guardrails: Sequence[Guardrail] = (),
) -> Verdict:
    """Recommend the best policy that has a significant gain and keeps `guardrails`, unless a check has failed."""
    simulator = comparison.simulator
    rollouts = comparison.rollouts
    values = comparison.values
    gains = comparison.gains
    unit = comparison.unit

    failures = list(failed_checks)
    if CLONED_POLICY in gains and comparison.log_gains[CLONED_POLICY].interval.low > 0:
        excess = unit.format_value(comparison.log_gains[CLONED_POLICY].value)
        failures.append(
            f"the simulator's clone of your logging policy beats your log by {excess} {unit.name}, so the simulator "
            "is too optimistic"
        )
    control_rollout = None if comparison.control is None else rollouts[comparison.control]
    if control_rollout is not None and (reason := _check_control_items(control_rollout)):
        failures.append(reason)
    # The cloned policy imitates the current recommender, so it is no candidate unless there is no other.
    alternatives = [name for name in values if name != comparison.control] or list(values)
    candidates = [name for name in alternatives if name != CLONED_POLICY] or alternatives
    candidates.sort(key=lambda name: (-values[name].value, name))
    checks = check_guardrails(comparison, guardrails)
    winners = [] if failures else _select_winners(candidates, comparison)
    # Among the policies whose worst guardrail has the same status, `min` returns the first, which is the best.
    safest = min(winners, key=lambda name: STATUSES.index(get_worst_status(checks[name])), default=None)
    recommended = safest if safest and get_worst_status(checks[safest]) == "kept" else None
    subject = safest or candidates[0]
    if (
        recommended
        and replay
        and (reason := _check_replay(simulator, subject, rollouts[subject], gains[subject], replay))
    ):
        failures.append(reason)
        recommended = None
    sensitivity = analyze_sensitivity(simulator, subject, rollouts[subject], gains[subject], control_rollout)

    rl_beats_greedy = None
    notes: list[str] = []
    if failures:
        sentence = f"This run cannot tell which policy is best: {'; '.join(failures)}."
    else:
        rl_beats_greedy, notes = _compare_with_greedy(values, unit)
        gain_text = (
            f"{_format_interval(gains[subject], unit)} over the {unit.format_value(comparison.baseline_reward)} that "
            f"{comparison.baseline_name} earned"
        )
        if recommended:
            sentence = f"Put {subject} into an A/B test: in simulation it gains {gain_text}."
        elif winners:
            sentence = f"Keep what you have: {subject} gains {gain_text}, but {_describe_failures(checks[subject])}."
        else:
            sentence = (
                f"Keep what you have: no policy beats it with confidence; the best, {subject}, gains {gain_text}."
            )
            if subject != CLONED_POLICY and gains[subject].interval.low > 0:
                notes.append(f"That gain is too small to rely on for the best of {len(candidates)} policies.")
        if winners and winners[0] != subject:
            notes.append(f"{winners[0]} earns more, but {_describe_failures(checks[winners[0]])}.")
        if sensitivity is not None:
            notes.append(describe_sensitivity(sensitivity, comparison.baseline_name))
        if comparison.control is not None:
            notes.append(_compare_control_with_log(comparison, comparison.control))

    warnings = _collect_warnings(simulator, subject, rollouts[subject])
    logged_values = comparison.logged_values
    logged_step_count = float(np.average(logged_values.step_counts, weights=logged_values.weights))
    return Verdict(
        recommended=recommended,
        sentence=sentence,
        logged_per_step=comparison.logged_reward / logged_step_count,
        logged_per_session=comparison.logged_reward if simulator.fitted.log_statistics.has_sessions else None,
        rl_beats_greedy=rl_beats_greedy,
        notes=notes + warnings,
        warnings=warnings,
        failed_checks=tuple(failures),
        basis=describe_basis(simulator),
        sensitivity=sensitivity,
        subject=subject,
        control=comparison.control,
        guardrails=checks,
    )


def _select_winners(candidates: list[str], comparison: Comparison) -> list[str]:
    """Return those of `candidates` that have a significant gain and a higher value than the reference policy."""
    z_threshold = NormalDist().inv_cdf(1 - FALSE_RECOMMENDATION_RATE / len(candidates))
    values = comparison.values
    # The simulator's drift past the end of the log affects the cloned policy too, so that is a second reference.
    reference = comparison.control or CLONED_POLICY
    reference_value = values[reference].value if reference in values else -np.inf
    gains = comparison.gains
    return [
        name
        for name in candidates
        if values[name].value > reference_value and gains[name].value > z_threshold * gains[name].lower_std
    ]


def _describe_failures(checks: Sequence[GuardrailCheck]) -> str:
    return "; and ".join(check.describe_failure() for check in checks if check.status != "kept")


def _compare_control_with_log(comparison: Comparison, control: str) -> str:
    difference = comparison.log_gains[control]
    sentence = f"The control, {control}, differs from your log by {_format_interval(difference, comparison.unit)}."
    if difference.interval.low <= 0 <= difference.interval.high:
        return sentence
    return f"{sentence} If it produced that log, the simulator misjudges it, and the gains over it may be off as much."


def _check_control_items(rollout: Rollout) -> str | None:
    """Return a reason if too many items of the control's `rollout` were not shown."""
    if rollout.unavailable_fraction > MAX_CONTROL_DROPPED_FRACTION:
        return (
            f"{rollout.unavailable_fraction:.0%} of the control's items were not in the catalogue at the time, so "
            "give its recommend a parameter named allowed"
        )
    # The violations of an exempt control leave no position empty.
    if min(rollout.violation_fraction, np.mean(rollout.is_empty)) > MAX_CONTROL_DROPPED_FRACTION:
        return (
            f"{rollout.violation_fraction:.0%} of the control's items broke the rules and earned nothing, so make it "
            "obey them or pass --exempt-control"
        )
    return None


def _check_replay(simulator: Simulator, name: str, rollout: Rollout, gain: Estimate, replay: ReplayCheck) -> str | None:
    """Return a reason if the policy's gain is not significant once the overestimate of its lists is subtracted."""
    estimate = replay.estimates.get(name)
    items_per_unit = simulator.fitted.log_statistics.slate_size * get_steps_per_gain_unit(simulator, rollout)
    if estimate is None or estimate.overestimate * items_per_unit < gain.interval.low:
        return None
    return (
        f"random impressions contradict the simulator on {name}, whose top {replay.k} items really earn "
        f"{estimate.reward:.3f}, not {estimate.simulated:.3f}"
    )


def _format_interval(difference: Estimate, unit: RewardUnit) -> str:
    value, low, high = map(unit.format_change, difference.interval)
    return f"{value} {unit.name} ({low} to {high})"


def _compare_with_greedy(values: Mapping[str, Estimate], unit: RewardUnit) -> tuple[bool | None, list[str]]:
    """Return whether the best registered agent is significantly better than the greedy policy, and a note on it."""
    agents = [name for name in get_agent_names() if name in values]
    if not agents or Greedy.kind not in values:
        return None, []
    best_agent = max(agents, key=lambda name: values[name].value)
    advantage = values[best_agent] - values[Greedy.kind]
    if advantage.interval.low > 0:
        return True, [
            f"Reinforcement learning helps: {best_agent} beats greedy by {_format_interval(advantage, unit)}."
        ]
    if advantage.value < 0:
        comparison = f"greedy leads {best_agent} by {_format_interval(values[Greedy.kind] - values[best_agent], unit)}"
    else:
        comparison = f"{best_agent} leads by {_format_interval(advantage, unit)}"
    return False, [f"Reinforcement learning did not clearly beat greedy, which is simpler: {comparison}."]


def _collect_warnings(simulator: Simulator, policy_name: str, rollout: Rollout) -> list[str]:
    event_count = len(simulator.initial_states.item)
    user_count = len(np.unique(rollout.user))
    episode_count = len(rollout.user)
    schema = simulator.fitted.reading
    warnings = []
    if event_count < MIN_RELIABLE_EVENTS or user_count < min(MIN_RELIABLE_USERS, episode_count):
        warnings.append(
            f"The log is too small to tell close policies apart: {event_count:,} events, and {user_count:,} test users."
        )
    if rollout.out_of_support_score > OUT_OF_SUPPORT_THRESHOLD:
        warnings.append(
            f"Your log has few impressions like most of those of {policy_name}, so its estimate is an extrapolation."
        )
    if simulator.get_member_slice("train") == simulator.get_member_slice("test"):
        warnings.append(
            "The simulator is a single model, so agents are evaluated where they trained, which inflates their scores."
        )
    if simulator.fitted.calendar is not None:
        warnings.append(simulator.fitted.calendar.describe_departures())
    if schema is not None and schema.chosen:
        warnings.append(
            "Users chose these items themselves, so the simulator describes how people rate what they pick."
        )
    return warnings
