"""Paired comparison of policies on the same simulated users, and with the logged reward, with confidence intervals."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from recsimu.data.guardrail import parse_guardrails
from recsimu.data.log import Log
from recsimu.data.metrics import Weights
from recsimu.data.rules import Rules
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.errors import InputError
from recsimu.evaluation.estimate import Z_95, Estimate, Interval
from recsimu.evaluation.metric_changes import check_guardrails, get_worst_status
from recsimu.evaluation.reward_unit import RewardUnit
from recsimu.evaluation.rollouts import Rollout, compute_sampled_rewards, run_rollout
from recsimu.evaluation.user_table import UserTable, resolve_user_table
from recsimu.policies.base import Policy
from recsimu.policies.score_table import check_score_tables
from recsimu.simulation.initial_states import UserSplit
from recsimu.simulation.logged_rewards import LoggedValues
from recsimu.simulation.simulator import Simulator, as_simulator
from recsimu.storage.artifacts import PathLike

EXTRAPOLATION_STD = 0.14
"""The error of a policy all of whose actions repeat items more than the log does, in standard deviations of one event's
reward. A log cannot measure it, so it is calibrated on synthetic worlds: docs/trust.md gives the coverage."""
UNLEARNED_GAIN_FACTOR = 2.0
"""The standard deviation of a gain's underestimate, relative to the gain and to `ErrorModel.unlearned_fraction`. It is
calibrated likewise."""


def evaluate(
    simulator: Simulator | PathLike,
    policies: Mapping[str, Policy],
    episodes: int = 400,
    horizon: int = 50,
    seed: int = 0,
    users: UserSplit = "test",
    *,
    control: str | None = None,
    guardrails: Sequence[str] = (),
    rules: Rules | None = None,
    allowed: Iterable[str] | None = None,
    exempt_control: bool = False,
    users_from: Log | PathLike | None = None,
    by_episode: bool = False,
) -> pa.Table:
    """Run every policy on the same simulated episodes, and return one row per policy. docs/api.md has the columns.

    Args:
        simulator: A simulator, or the directory of a saved one.
        policies: Objects with a method `recommend(histories, k)`, by name.
        episodes: The number of episodes per policy.
        horizon: The maximum number of steps in an episode.
        seed: Determines the users, their start points and the simulated feedback.
        users: `"test"` selects the users and ensemble members that no agent trained on, and `"train"` the others.
        control: The name of the policy that gains are measured against. By default they are against the log.
        guardrails: Limits such as `"is_hate:max=+5%"`. The column `guardrails` has each policy's worst status.
        rules: The business rules, in place of the simulator's. Built-in policies obey them as well as their own.
        allowed: The ids of the only items that may be shown. It narrows the rules.
        exempt_control: Show the items of `control` even where they break the rules.
        users_from: The source of user ids and raw user features: the log that the simulator was fitted on, or the
            directory of its run. It defaults to the run, if `simulator` is the path of a run's simulator.
        by_episode: Return one row per policy and episode instead.
    """
    if users_from is None and not isinstance(simulator, Simulator) and Path(simulator).name == "simulator":
        users_from = Path(simulator).parent
    simulator = as_simulator(simulator).with_rules(rules, allowed)
    if not policies:
        raise InputError("policies is empty. Give at least one policy, as {name: policy}.")
    check_control(control, policies)
    if exempt_control and control is None:
        raise InputError("exempt_control=True needs the name of a policy as control.")
    exempt_name = control if exempt_control else None
    limits = parse_guardrails(guardrails, simulator.fitted.reward_weights.names)
    user_table = None if users_from is None else resolve_user_table(simulator, users_from)
    if user_table is not None:
        check_score_tables(policies, user_table.ids, simulator.fitted.vocabulary.ids)
    rollouts = {
        name: run_rollout(
            simulator, policy, episodes, horizon, seed, users, user_table=user_table, is_exempt=name == exempt_name
        )
        for name, policy in policies.items()
    }
    comparison = Comparison(simulator, rollouts, control)
    if by_episode:
        return comparison.build_episode_table(user_table)
    table = comparison.build_table()
    statuses = [get_worst_status(checks) for checks in check_guardrails(comparison, limits).values()]
    return table.append_column("guardrails", [statuses]) if limits else table


def check_control(control: str | None, policy_names: Collection[str]) -> None:
    if control is not None and control not in policy_names:
        raise InputError(f"The control (--control) is {control!r}, but the policies are: {', '.join(policy_names)}.")


class Comparison:
    """The estimates for `rollouts`, which must have the same episodes, horizon and seed.

    `values` and `gains` are per session if the simulator models session ends, and otherwise per step.
    """

    def __init__(self, simulator: Simulator, rollouts: Mapping[str, Rollout], control: str | None = None) -> None:
        self.simulator = simulator
        self.rollouts = rollouts
        self.control = control
        first_rollout = next(iter(rollouts.values()))
        self.reward_weights = first_rollout.reward_weights
        self.logged_values = get_logged_values(simulator, first_rollout)
        self.logged_reward = float(np.average(self.logged_values.rewards, weights=self.logged_values.weights))
        self.log_gains = {name: estimate_gain(simulator, rollouts[name], self.logged_values) for name in rollouts}
        self.step_values = {name: self._estimate_value(name, per_session=False) for name in rollouts}
        self.session_values = {name: self._estimate_value(name, per_session=True) for name in rollouts}
        self.values = self.session_values if simulator.fitted.log_statistics.has_sessions else self.step_values
        self.gains = self.log_gains
        """Over the control if there is one, and otherwise over the log."""
        self.baseline_reward = self.logged_reward
        if control is not None:
            self.gains = {name: value - self.values[control] for name, value in self.values.items()}
            self.gains[control] = replace(self.gains[control], shared_error_std=0.0)
            self.baseline_reward = self.values[control].value

    @property
    def baseline_name(self) -> str:
        return "your log" if self.control is None else self.control

    @property
    def unit(self) -> RewardUnit:
        return RewardUnit.from_bundle(self.simulator.fitted.with_reward(self.reward_weights), self.baseline_reward)

    def with_reward(self, weights: Weights) -> Comparison:
        """Return the estimates of another reward, such as `{"is_like": 1}` for one metric, from the same episodes.

        A gain over the log takes the lower of two readings, so give a harmful metric a negative weight to bound it.
        """
        rollouts = {name: rollout.with_reward(weights) for name, rollout in self.rollouts.items()}
        return Comparison(self.simulator, rollouts, self.control)

    def build_table(self) -> pa.Table:
        """Return one row per policy. `behind_best` is its deficit to the best one."""
        best_name = max(self.values, key=lambda name: self.values[name].value)
        rows = []
        for name, rollout in self.rollouts.items():
            if name == best_name:
                deficit = Interval(0.0, 0.0, 0.0)
            else:
                deficit = (self.values[best_name] - self.values[name]).interval
            intervals = {
                ("reward_per_step", "low", "high"): self.step_values[name].interval,
                ("reward_per_session", "session_low", "session_high"): self.session_values[name].interval,
                ("gain", "gain_low", "gain_high"): self.gains[name].interval,
                ("behind_best", "behind_low", "behind_high"): deficit,
            }
            row: dict[str, Any] = {"policy": name}
            for columns, interval in intervals.items():
                row.update(zip(columns, interval, strict=True))
            row["session_length"] = rollout.episode_lengths.mean()
            rows.append(row | _compute_policy_diagnostics(self.simulator, rollout) | _compute_outcome_columns(rollout))
        return pa.Table.from_pylist(rows)

    def build_episode_table(self, user_table: UserTable | None) -> pa.Table:
        """Return one row per policy and episode. It has the column `user` only with a `user_table`."""
        tables = []
        for name, rollout in self.rollouts.items():
            gains, weights = self.compute_episode_gains(name)
            columns = {"policy": [name] * len(weights), "episode": np.arange(len(weights))}
            if user_table is not None:
                columns["user"] = user_table.ids.take(rollout.user)
            columns |= {
                "history_length": rollout.prefix_lengths,
                "reward": rollout.returns.mean(0),
                "session_length": rollout.episode_lengths.mean(0),
                "gain": gains.mean(0),
                "weight": weights,
                "sampled_reward": compute_sampled_rewards(rollout).sum(0),
                "sampled_length": rollout.is_active.sum(0),
            }
            outcome_totals = rollout.metric_returns.mean(0)[self.reward_weights.class_count :]
            outcome_columns = (f"expected_{outcome}" for outcome in self.reward_weights.outcome_weights)
            tables.append(pa.table(columns | dict(zip(outcome_columns, outcome_totals, strict=True))))
        return pa.concat_tables(tables)

    def compute_episode_gains(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the policy's `(members, episodes)` gains, and their `(episodes,)` weights."""
        rollout = self.rollouts[name]
        if self.control is None:
            gains = _get_comparable_rewards(self.simulator, rollout) - self.logged_values.observed_rewards
            return gains, self.logged_values.weights
        step_count = 1 if self.simulator.fitted.log_statistics.has_sessions else rollout.horizon
        return (rollout.returns - self.rollouts[self.control].returns) / step_count, np.ones(len(rollout.user))

    def estimate_subset_gain(self, name: str, is_selected: np.ndarray) -> Estimate:
        """Return the gain in the episodes of an `(episodes,)` mask. Its shared errors are those of the whole gain."""
        gains, weights = self.compute_episode_gains(name)
        subset = _estimate_mean(gains[:, is_selected], weights[is_selected], self.rollouts[name].user[is_selected])
        return replace(
            self.gains[name], value=subset.value, user_errors=subset.user_errors, member_errors=subset.member_errors
        )

    def _estimate_value(self, name: str, per_session: bool) -> Estimate:
        """Return the policy's expected reward per session, or per step if `per_session` is False."""
        simulator = self.simulator
        rollout = self.rollouts[name]
        unit_counts = np.ones_like(rollout.episode_lengths) if per_session else rollout.episode_lengths
        value, user_errors = _estimate_ratio(rollout.returns.mean(0), unit_counts.mean(0), rollout.user)
        # A unit has between 1 and `max_steps` steps, and a reward may be negative, so either end can be the extreme.
        max_steps = rollout.horizon if per_session else 1
        extreme_rewards = np.outer([1, max_steps], _compute_step_reward_range(simulator, rollout))
        estimate = Estimate(
            value=value,
            user_errors=user_errors,
            member_errors=rollout.returns.sum(1) / unit_counts.sum(1) - value,
            value_range=(float(extreme_rewards.min()), float(extreme_rewards.max())),
        )
        gain_per_step = self.log_gains[name].value / get_steps_per_gain_unit(simulator, rollout)
        steps_per_unit = rollout.episode_lengths.sum() / unit_counts.sum()
        return _add_shared_errors(estimate, simulator, rollout, gain_per_step, steps_per_unit)


def get_logged_values(simulator: Simulator, rollout: Rollout) -> LoggedValues:
    """Return the logged reward of the rollout's users, at its start points, slate size and horizon."""
    logged_rewards = simulator.get_logged_rewards(rollout.reward_weights)
    return logged_rewards.estimate_values(rollout.user, rollout.prefix_lengths, rollout.horizon)


def estimate_gain(simulator: Simulator, rollout: Rollout, logged_values: LoggedValues | None = None) -> Estimate:
    """Return the policy's reward minus the logged reward: per session if sessions can end, and otherwise per step."""
    logged_values = logged_values or get_logged_values(simulator, rollout)
    differences = _get_comparable_rewards(simulator, rollout) - logged_values.rewards
    estimate = _estimate_mean(differences, logged_values.weights, rollout.user)
    estimate = replace(estimate, shared_error_std=logged_values.prior_error)
    steps_per_unit = get_steps_per_gain_unit(simulator, rollout)
    return _add_shared_errors(estimate, simulator, rollout, estimate.value / steps_per_unit, steps_per_unit)


def _get_comparable_rewards(simulator: Simulator, rollout: Rollout) -> np.ndarray:
    """Return the `(members, episodes)` rewards that are compared with the log's.

    A reward per step is the lower of two. One covers only the steps that the user's log also has, and excludes gains
    that come from extrapolating past its end. The other covers whole episodes, and excludes gains that do not last.
    """
    if simulator.fitted.log_statistics.has_sessions:
        return rollout.returns
    return min(rollout.matched_rewards, rollout.returns / rollout.horizon, key=np.mean)


def get_steps_per_gain_unit(simulator: Simulator, rollout: Rollout) -> float:
    return float(rollout.episode_lengths.mean()) if simulator.fitted.log_statistics.has_sessions else 1.0


def _add_shared_errors(
    estimate: Estimate, simulator: Simulator, rollout: Rollout, gain_per_step: float, steps_per_unit: float
) -> Estimate:
    """Return `estimate` with the errors that all ensemble members share. docs/trust.md derives each term."""
    fitted = simulator.fitted
    slate_size = fitted.log_statistics.slate_size
    error_model = fitted.error_model
    statistics = fitted.metric_statistics
    weights = rollout.reward_weights
    calibration_std = fitted.compute_calibration_error(weights) * statistics.compute_std(weights)
    # Repeats change the feedback, and an outcome only through it, so its noise within a class does not count.
    extrapolation_std = EXTRAPOLATION_STD * statistics.compute_class_std(weights)
    events_per_step = simulator.get_logged_rewards(weights).events_per_step
    shared_std = events_per_step * np.sqrt(calibration_std**2 + rollout.excess_repeat_fraction * extrapolation_std**2)
    # Preferences that the log does not reveal are shrunk to the mean, which can only understate a gain.
    unlearned_margin = Z_95 * UNLEARNED_GAIN_FACTOR * error_model.unlearned_fraction * max(gain_per_step, 0)
    # The log does not say how users respond to more repeats than it has, so those may earn up to the highest reward.
    _, highest_reward = _compute_step_reward_range(simulator, rollout)
    lowest_class_reward = slate_size * statistics.compute_class_rewards(weights)[0]
    simulated_reward = rollout.returns.sum() / rollout.episode_lengths.sum()
    repeat_reward = simulated_reward if fitted.log_statistics.has_repeats else lowest_class_reward
    repeat_margin = rollout.unsupported_repeat_fraction * (highest_reward - repeat_reward)
    return replace(
        estimate,
        shared_error_std=float(np.hypot(estimate.shared_error_std, steps_per_unit * shared_std)),
        selection_errors=steps_per_unit * _get_selection_errors(simulator, rollout),
        upper_allowance=float(steps_per_unit * (unlearned_margin + repeat_margin)),
    )


def _compute_step_reward_range(simulator: Simulator, rollout: Rollout) -> tuple[float, float]:
    fitted = simulator.fitted
    weights = rollout.reward_weights
    slate_size = fitted.log_statistics.slate_size
    lowest, highest = fitted.metric_statistics.compute_range(weights)
    if fitted.slate_choice is None or any(weights.outcome_weights.values()):
        return slate_size * lowest, slate_size * highest
    positive_count = min(slate_size, len(fitted.slate_choice.count_logits) - 1)
    highest_without_positive = max(weights.class_weights[: fitted.vocabulary.classes.negative + 1])
    return slate_size * lowest, positive_count * highest + (slate_size - positive_count) * highest_without_positive


def _get_selection_errors(simulator: Simulator, rollout: Rollout) -> np.ndarray:
    selection = simulator.fitted.selection
    if selection is None or rollout.scenario_shifts is None:
        return np.zeros(0)
    if selection.evidence.basis == "assumption":
        return rollout.scenario_shifts.interpolate_strengths(selection.evidence.strength_range)
    return rollout.scenario_shifts.by_direction


def _estimate_mean(values: np.ndarray, weights: np.ndarray, users: np.ndarray) -> Estimate:
    """Return the weighted mean of `(members, episodes)` `values`, with its user and member errors."""
    mean, user_errors = _estimate_ratio(values.mean(0) * weights, weights, users)
    return Estimate(mean, user_errors, member_errors=values @ weights / weights.sum() - mean)


def _estimate_ratio(numerators: np.ndarray, denominators: np.ndarray, users: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the ratio of the sums of two `(episodes,)` arrays, and each user's contribution to its error.

    The error comes from the delta method, clustered by user because one user's episodes are correlated.
    """
    ratio = float(numerators.sum() / denominators.sum())
    _, user_indices = np.unique(users, return_inverse=True)
    user_residuals = np.bincount(user_indices, weights=numerators - ratio * denominators)
    return ratio, user_residuals / denominators.sum()


def _compute_outcome_columns(rollout: Rollout) -> dict[str, float]:
    """Return `<outcome>_per_step` for each outcome. One that is named `reward` gets the prefix `outcome_`."""
    weights = rollout.reward_weights
    means = rollout.metric_returns.sum((0, 2))[weights.class_count :] / rollout.episode_lengths.sum()
    names = ("outcome_reward" if name == "reward" else name for name in weights.outcome_weights)
    return {f"{name}_per_step": mean for name, mean in zip(names, means, strict=True)}


def _compute_policy_diagnostics(simulator: Simulator, rollout: Rollout) -> dict[str, float]:
    """Return the out-of-support score, the catalog coverage, and fractions of the items and slate positions."""
    is_shown = rollout.is_shown
    is_known = is_shown & (rollout.items != PADDING_INDEX)
    known_items = rollout.items[is_known].astype(np.int64)
    _, _, episodes = np.nonzero(is_known)
    vocabulary_size = len(simulator.fitted.vocabulary)
    catalog_size = vocabulary_size - 1  # Without the padding index.
    sorted_pair_keys = np.sort(episodes * vocabulary_size + known_items)
    repeat_count = np.count_nonzero(np.diff(sorted_pair_keys) == 0)
    shown_count = np.count_nonzero(is_shown)
    diagnostics = {
        "stray": rollout.out_of_support_score,
        "coverage": np.count_nonzero(np.bincount(known_items)) / catalog_size,
        "repeats": repeat_count / max(len(known_items), 1),
        "unknown": (shown_count - len(known_items)) / max(shown_count, 1),
    }
    if simulator.fitted.rules:
        diagnostics["violations"] = rollout.violation_fraction
    if simulator.fitted.calendar is not None:
        diagnostics["unavailable"] = rollout.unavailable_fraction
    diagnostics["empty"] = 1 - shown_count / (rollout.is_active.sum() * rollout.items.shape[1])
    return diagnostics
