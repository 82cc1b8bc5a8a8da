"""Running one policy on a batch of simulated episodes."""

import warnings
from dataclasses import dataclass, replace

import numpy as np
import torch

from recsimu.data.metrics import MetricWeights, Weights
from recsimu.errors import InputError
from recsimu.evaluation.action_selection import create_action_selector
from recsimu.evaluation.scenarios import ScenarioEvaluator, ScenarioShifts
from recsimu.evaluation.user_table import UserTable
from recsimu.models.gan import create_torch_generator
from recsimu.policies.base import BuiltInPolicy, Policy
from recsimu.runtime.threads import limit_threads
from recsimu.simulation.episode_batch import EpisodeBatch
from recsimu.simulation.initial_states import UserSplit
from recsimu.simulation.simulator import Simulator
from recsimu.simulation.support import compute_excess_repeat_fraction, compute_support

SUPPORT_CHECK_INTERVAL = 5
"""The support and the scenarios change slowly within an episode, so they are computed only on every fifth step."""
MIN_SURVIVAL_PROBABILITY = 1e-20
"""Keeps the weights of an average from summing to zero."""


class RuleViolationWarning(UserWarning):
    """A policy recommended items that the rules forbid."""


@dataclass(frozen=True)
class Rollout:
    """The episodes of one policy. Rollouts with one seed have the same users, start points and random numbers."""

    user: np.ndarray
    """(episodes,) indices into the simulator's initial states."""
    prefix_lengths: np.ndarray
    """(episodes,) the number of logged events that precede the episode."""
    items: np.ndarray
    """(steps, slate, episodes) vocabulary indices; `PADDING_INDEX` for an item that the simulator does not know."""
    feedback: np.ndarray
    """(steps, slate, episodes) sampled classes."""
    is_active: np.ndarray
    """(steps, episodes) False after the session has ended."""
    returns: np.ndarray
    """(members, episodes) the expected total reward under each ensemble member."""
    episode_lengths: np.ndarray
    """(members, episodes) the expected number of steps under each ensemble member."""
    matched_rewards: np.ndarray
    """(members, episodes) the mean expected reward of the steps that the user's log also has."""
    reward_weights: MetricWeights
    metric_returns: np.ndarray
    """(members, metrics, episodes) like `returns`, for each feedback class and outcome."""
    matched_metrics: np.ndarray
    """(members, metrics, episodes) like `matched_rewards`."""
    out_of_support_score: float
    """From 0, if the log has many events like the policy's actions, to 1, if it has none."""
    excess_repeat_fraction: float
    """The fraction of the actions that repeat an item more often than the log does."""
    unsupported_repeat_fraction: float
    """The fraction of the actions that repeat an item more often than any logged event. If the log has no repeats,
    those that got the lowest class."""
    scenario_shifts: ScenarioShifts | None
    """None if the simulator has no selection model."""
    outcomes: np.ndarray | None = None
    """(steps, slate, episodes, outcomes) sampled values, if the simulator has outcomes."""
    is_empty: np.ndarray | bool = False
    """(steps, slate, episodes) True where nothing was shown. `items` has `PADDING_INDEX` there."""
    violation_fraction: float = 0.0
    """The fraction of the slate positions for which the policy gave an item that broke a rule."""
    unavailable_fraction: float = 0.0
    """Likewise, an item that had left the catalog or not yet arrived."""

    @property
    def is_shown(self) -> np.ndarray:
        """(steps, slate, episodes)"""
        return np.broadcast_to(self.is_active[:, None] & np.logical_not(self.is_empty), self.items.shape)

    @property
    def horizon(self) -> int:
        return len(self.items)

    def with_reward(self, weights: Weights) -> Rollout:
        """Return the same episodes, scored by another reward. Every estimate from the result is for that reward."""
        weights = self.reward_weights.with_weights(weights)
        shifts = self.scenario_shifts and replace(self.scenario_shifts, reward_weights=weights)
        return replace(
            self,
            returns=weights.values @ self.metric_returns,
            matched_rewards=weights.values @ self.matched_metrics,
            reward_weights=weights,
            scenario_shifts=shifts,
        )


def compute_sampled_rewards(rollout: Rollout) -> np.ndarray:
    """Return the `(steps, episodes)` rewards of the sampled feedback and outcomes, with 0 after a session's end."""
    return (rollout.reward_weights.compute_rewards(rollout.feedback, rollout.outcomes) * rollout.is_shown).sum(1)


@limit_threads()
@torch.inference_mode()
def run_rollout(
    simulator: Simulator,
    policy: Policy,
    episodes: int = 400,
    horizon: int = 50,
    seed: int = 0,
    users: UserSplit = "test",
    *,
    user_table: UserTable | None = None,
    is_exempt: bool = False,
) -> Rollout:
    """Run `policy` for `episodes` episodes of `horizon` steps. `evaluate` describes the arguments."""
    if episodes < 2 or horizon < 1:
        raise InputError(
            f"An evaluation needs at least 2 episodes and 1 step, but episodes is {episodes} and horizon is {horizon}."
        )
    if not is_exempt:
        simulator, policy = _merge_rules(simulator, policy)
    episode_batch = EpisodeBatch(
        simulator, episodes, users, horizon, evaluate_all_members=True, enforces_rules=not is_exempt
    )
    rng = np.random.default_rng(seed)
    # Cycling through a permutation gives every user of the split one episode before any user gets a second.
    episode_batch.reset(rng, np.resize(rng.permutation(episode_batch.split_users), episodes))
    select_items = create_action_selector(episode_batch, policy, seed, user_table)
    torch_generator = create_torch_generator(simulator.fitted.rewards, seed)
    logged_step_counts = simulator.logged_rewards.count_steps(episode_batch.user, episode_batch.logged, horizon)

    member_count = episode_batch.members.stop - episode_batch.members.start
    survival_probabilities = np.ones((member_count, episodes))
    reward_weights = simulator.fitted.reward_weights
    metric_returns = np.zeros((member_count, len(reward_weights.names), episodes))
    episode_lengths = np.zeros((member_count, episodes))
    matched_metrics = np.zeros_like(metric_returns)
    is_active = np.ones(episodes, dtype=bool)
    items_by_step = []
    feedback_by_step = []
    outcomes_by_step = []
    is_active_by_step = []
    is_empty_by_step = []
    out_of_support_scores = []

    scenarios = None if simulator.fitted.selection is None else ScenarioEvaluator(episode_batch)
    repeat_histogram = np.zeros(simulator.observer.window_length + 1)
    penalized_steps = 0.0
    violating_steps = 0.0
    unavailable_steps = 0.0

    result = None
    for step in range(horizon):
        items = select_items(result)
        weights = survival_probabilities.mean(0)
        if step % SUPPORT_CHECK_INTERVAL == 0:
            support = compute_support(episode_batch, items, torch_generator)
            out_of_support_scores.append(np.average(support.out_of_support_scores.mean(0), weights=weights))
            for counts in support.impression_counts:
                repeat_histogram += np.bincount(counts, weights, len(repeat_histogram))
        result = episode_batch.step(items)
        if scenarios is not None and step % SUPPORT_CHECK_INTERVAL == 0:
            scenarios.record_step(result, weights)
        penalized_steps += float(result.is_penalized.mean(0) @ weights)
        if result.is_violation is not None:
            violating_steps += float(result.is_violation.mean(0) @ weights)
        if result.is_unavailable is not None:
            unavailable_steps += float(result.is_unavailable.mean(0) @ weights)
        is_empty_by_step.append(np.zeros(items.shape, bool) if result.is_empty is None else result.is_empty)
        items_by_step.append(result.items.astype(np.int32))
        feedback_by_step.append(result.feedback.astype(np.int8))
        is_active_by_step.append(is_active)
        if result.outcomes is not None:
            outcomes_by_step.append(np.moveaxis(result.outcomes, 0, -1))

        # Expected rewards weighted by the survival probability have the mean of sampled rewards, and a lower variance.
        step_metrics = survival_probabilities[:, None] * result.compute_expected_metrics().sum(2)
        metric_returns += step_metrics
        matched_metrics += np.where(step < logged_step_counts, step_metrics / logged_step_counts, 0)
        episode_lengths += survival_probabilities
        if result.hazard is not None and result.session_ended is not None:
            survival_probabilities = (survival_probabilities * (1 - result.hazard)).clip(min=MIN_SURVIVAL_PROBABILITY)
            is_active = is_active & ~result.session_ended

    if simulator.fitted.log_statistics.has_repeats:
        unsupported_fraction = repeat_histogram[simulator.repeat_event_counts == 0].sum() / repeat_histogram.sum()
    else:
        unsupported_fraction = penalized_steps / episode_lengths.mean(0).sum()
    violation_fraction = violating_steps / episode_lengths.mean(0).sum()
    if violating_steps and not is_exempt:
        message = (
            f"{describe_violations(type(policy).__name__, violation_fraction)} Those were not shown, and earned 0."
        )
        warnings.warn(message, RuleViolationWarning, stacklevel=1)
    return Rollout(
        user=episode_batch.user,
        prefix_lengths=episode_batch.logged,
        items=np.stack(items_by_step),
        feedback=np.stack(feedback_by_step),
        is_active=np.stack(is_active_by_step),
        returns=reward_weights.values @ metric_returns,
        episode_lengths=episode_lengths,
        matched_rewards=reward_weights.values @ matched_metrics,
        reward_weights=reward_weights,
        metric_returns=metric_returns,
        matched_metrics=matched_metrics,
        out_of_support_score=float(np.mean(out_of_support_scores)),
        excess_repeat_fraction=compute_excess_repeat_fraction(simulator, repeat_histogram),
        unsupported_repeat_fraction=float(unsupported_fraction),
        scenario_shifts=None if scenarios is None else scenarios.get_shifts(),
        outcomes=np.stack(outcomes_by_step) if outcomes_by_step else None,
        is_empty=np.stack(is_empty_by_step),
        violation_fraction=float(violation_fraction),
        unavailable_fraction=float(unavailable_steps / episode_lengths.mean(0).sum()),
    )


def describe_violations(policy_name: str, violation_fraction: float) -> str:
    return f"{100 * violation_fraction:.3g}% of the items of {policy_name} broke the rules."


def _merge_rules(simulator: Simulator, policy: Policy) -> tuple[Simulator, Policy]:
    """Make a built-in policy obey the simulator's rules as well as its own."""
    if not isinstance(policy, BuiltInPolicy) or policy.overrides_recommend or policy.rules == simulator.fitted.rules:
        return simulator, policy
    rules = policy.rules.intersect_rules(simulator.fitted.rules)
    if policy.fitted.has_same_encoding(simulator.fitted):
        # The episodes then give the policy's whole action mask.
        simulator = replace(simulator, fitted=simulator.fitted.with_rules(rules))
    return simulator, policy.with_bundle(policy.fitted.with_rules(rules))
