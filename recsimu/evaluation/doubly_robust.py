"""Doubly robust off-policy evaluation: each policy's reward one step after real histories, from logged propensities."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from recsimu.data.log import Log
from recsimu.evaluation.estimate import Z_95, Interval
from recsimu.evaluation.event_queries import MIN_EVENTS, EventQueries
from recsimu.policies.base import Policy
from recsimu.simulation.simulator import Simulator

MAX_EVENTS = 3000


@dataclass(frozen=True)
class CrossCheck:
    """The result of `doubly_robust`. Its field names are keys in state.json."""

    estimates: dict[str, tuple[float, float, float]]
    """For each policy, the estimate and the bounds of its 95% interval."""
    logged: float
    """The mean logged reward of the same events."""
    overlaps: dict[str, float] = field(default_factory=dict)
    """For each policy, the fraction of its actions that the logging policy could have taken."""
    missing_propensity_count: int = 0
    """The number of held-out events that were excluded because they have no propensity."""


@dataclass(frozen=True)
class DoublyRobustTerms:
    """The inputs of the estimator for one policy. Every array has the shape `(events,)`."""

    predicted_rewards: np.ndarray
    """The simulator's expected reward for the policy's item."""
    residuals: np.ndarray
    """The logged reward minus the simulator's expected reward for the logged item."""
    importance_weights: np.ndarray
    users: np.ndarray


def doubly_robust(
    simulator: Simulator, log: Log, held_out_mask: np.ndarray, policies: Mapping[str, Policy]
) -> CrossCheck | None:
    """Estimate each policy's next-step reward on a sample of the events at which `held_out_mask` is True.

    The simulator predicts the reward of the policy's item. Where the log shows the same item, the residual of that
    prediction is added, divided by the propensity. Return None if `log` has no propensities, has slates, or has fewer
    than `MIN_EVENTS` usable events.
    """
    if log.propensity is None or log.slot is not None:
        return None
    usable_events = np.flatnonzero(held_out_mask & ~np.isnan(log.propensity))
    if len(usable_events) < MIN_EVENTS:
        return None

    events = np.random.default_rng(0).permutation(usable_events)[:MAX_EVENTS]
    queries = EventQueries(log, events, simulator.fitted.vocabulary)
    propensities = log.propensity[queries.events]
    residuals = queries.logged_rewards - _predict_rewards(simulator, queries.prefixes, queries.logged_items)

    lowest_reward, highest_reward = simulator.fitted.metric_statistics.compute_range(simulator.fitted.reward_weights)
    estimates = {}
    overlaps = {}
    for name, policy in policies.items():
        policy_items = [slate[0] if slate else "" for slate in queries.query_policy(policy, k=1)]
        is_match = np.array(policy_items) == queries.logged_items
        weights = np.where(is_match, 1 / propensities, 0)
        mean_weight = estimate_mean_weight(weights, propensities)
        terms = DoublyRobustTerms(
            predicted_rewards=_predict_rewards(simulator, queries.prefixes, policy_items),
            residuals=residuals,
            # A mean above 1 implies that the propensities are too small, as when only exploration events have one.
            # The weights are then self-normalized.
            importance_weights=weights.astype(np.float64) / max(mean_weight, 1),
            users=queries.users,
        )
        value, low, high = compute_doubly_robust_interval(terms)
        overlaps[name] = min(mean_weight, 1.0)
        # The log has no feedback on unsupported actions, so the interval allows them any reward.
        unsupported_fraction = 1 - overlaps[name]
        mean_prediction = float(terms.predicted_rewards.mean())
        low += unsupported_fraction * (lowest_reward - mean_prediction)
        high += unsupported_fraction * (highest_reward - mean_prediction)
        estimates[name] = (value, low, high)

    return CrossCheck(
        estimates=estimates,
        logged=float(queries.logged_rewards.mean()),
        overlaps=overlaps,
        missing_propensity_count=int(held_out_mask.sum()) - len(usable_events),
    )


def estimate_mean_weight(weights: np.ndarray, propensities: np.ndarray) -> float:
    """Return the mean importance weight, or 1 if the mean is within sampling error of 1.

    It is the fraction of a policy's actions that the logging policy supports. Where few events match, the sample
    variance of `weights` is too low, so the variance that `propensities` imply is its lower bound.
    """
    variance = max(weights.var(), np.mean(1 / propensities) - 1)
    margin_of_error = Z_95 * np.sqrt(variance / len(weights))
    return 1.0 if abs(weights.mean() - 1) <= margin_of_error else float(weights.mean())


def compute_doubly_robust_interval(terms: DoublyRobustTerms) -> Interval:
    """Return the doubly robust estimate and its 95% interval, with errors clustered by user."""
    weights = terms.importance_weights
    event_values = terms.predicted_rewards + weights * terms.residuals
    value = float(event_values.mean())
    user_residuals = np.bincount(terms.users, weights=event_values - value)
    clustered_error = np.linalg.norm(user_residuals) / len(event_values)
    # If no logged item matches the policy's, the variance is low although there is no evidence. The effective sample
    # size therefore gives a lower bound on the standard error.
    effective_sample_size = weights.sum() ** 2 / np.square(weights).sum() if weights.any() else 1.0
    min_error = np.sqrt(np.square(terms.residuals).mean() / effective_sample_size)
    margin_of_error = Z_95 * float(max(clustered_error, min_error))
    return Interval(value, value - margin_of_error, value + margin_of_error)


def _predict_rewards(simulator: Simulator, prefixes: Log, item_ids: list[str]) -> np.ndarray:
    """Return the expected reward of each history's last event, if its item is forced to `item_ids`."""
    vocabulary = simulator.fitted.vocabulary
    is_last = np.zeros(prefixes.events, dtype=bool)
    is_last[prefixes.offsets[1:] - 1] = True
    replacement_items = np.zeros((1, prefixes.events), dtype=np.int64)
    replacement_items[0, is_last] = vocabulary.encode_items(item_ids)
    metrics = simulator.predict_metrics(replace(prefixes, is_random=is_last), is_last, replacement_items)
    return metrics @ np.array(vocabulary.reward_weights.values)
