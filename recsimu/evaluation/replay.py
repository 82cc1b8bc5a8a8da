"""Replay evaluation: the real reward of the random events that fall into a policy's top-k list.

It is an unbiased estimate of the one-step value of drawing from that list, and it does not use the simulator.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from recsimu.data.log import Log
from recsimu.data.random_sample import select_untrained_events
from recsimu.data.splits import compute_training_lengths
from recsimu.evaluation.estimate import Z_95, Interval
from recsimu.evaluation.event_queries import EventQueries
from recsimu.features.outcome_history import OutcomeHistory
from recsimu.models.bundle import ModelBundle
from recsimu.models.discriminator import compute_class_probabilities
from recsimu.policies.base import Policy
from recsimu.runtime.threads import limit_threads
from recsimu.simulation.simulator import Simulator
from recsimu.training.selection_fit import cross_fit_logits, describe_events

MAX_LIST_LENGTH = 100
CATALOG_FRACTION = 0.05
"""A longer list matches more events, but is less like the policy's first choice."""
TARGET_MATCH_COUNT = 500
MAX_EVENTS = 10_000
MIN_MATCH_COUNT = 20


@dataclass(frozen=True)
class ReplayEstimate:
    """Rewards are per item. The field names are keys in state.json and summary.json."""

    match_count: int
    reward: float
    standard_error: float
    simulated: float
    """The simulator's mean prediction for the matched events, from a correction that was not fitted to them."""
    difference_standard_error: float

    @property
    def interval(self) -> Interval:
        margin = Z_95 * self.standard_error
        return Interval(self.reward, self.reward - margin, self.reward + margin)

    @property
    def overestimate(self) -> float:
        """`simulated` minus `reward` if that is significantly positive, and otherwise 0."""
        difference = self.simulated - self.reward
        return difference if difference > Z_95 * self.difference_standard_error else 0.0


@dataclass(frozen=True)
class ReplayCheck:
    k: int
    event_count: int
    estimates: dict[str, ReplayEstimate | None]
    """None for a policy whose lists match fewer than MIN_MATCH_COUNT events."""


def replay_policies(simulator: Simulator, log: Log, policies: Mapping[str, Policy]) -> ReplayCheck | None:
    """Return None unless the simulator was fitted on the training split of `log`, which has random events."""
    fitted = simulator.fitted
    # An event that the policies were trained on would have moved its own item into their lists.
    events = select_untrained_events(log, compute_training_lengths(log))
    if not len(events) or fitted.selection is None or fitted.selection.evidence.basis == "assumption":
        return None
    catalog_size = len(log.item_ids)
    k = int(np.clip(CATALOG_FRACTION * catalog_size, 1, MAX_LIST_LENGTH))
    queries = EventQueries(log, events[: min(TARGET_MATCH_COUNT * catalog_size // k, MAX_EVENTS)], fitted.vocabulary)
    predictions = _cross_fit_rewards(fitted, queries)

    estimates: dict[str, ReplayEstimate | None] = {}
    for name, policy in policies.items():
        lists = queries.query_policy(policy, k)
        is_match = np.array([item in items for item, items in zip(queries.logged_items, lists, strict=True)])
        estimates[name] = estimate_replay(
            queries.logged_rewards[is_match], predictions[is_match], queries.users[is_match], fitted.reward_std
        )
    return ReplayCheck(k=k, event_count=len(queries.events), estimates=estimates)


def estimate_replay(
    rewards: np.ndarray, predictions: np.ndarray, users: np.ndarray, reward_std: float
) -> ReplayEstimate | None:
    """Summarize the matched events. `reward_std`, the log's, keeps equal rewards from giving an error of zero."""
    if len(rewards) < MIN_MATCH_COUNT:
        return None

    def compute_standard_error(values: np.ndarray) -> float:
        user_residuals = np.bincount(users, values - values.mean())
        return float(np.hypot(np.linalg.norm(user_residuals), 2 * reward_std) / len(values))

    return ReplayEstimate(
        match_count=len(rewards),
        reward=float(rewards.mean()),
        standard_error=compute_standard_error(rewards),
        simulated=float(predictions.mean()),
        difference_standard_error=compute_standard_error(rewards - predictions),
    )


@limit_threads()
@torch.no_grad()
def _cross_fit_rewards(fitted: ModelBundle, queries: EventQueries) -> np.ndarray:
    """Return the expected reward of each event, corrected with the other users' events among `queries`."""
    assert fitted.selection is not None
    to_tensor = fitted.observer.to_index_tensor
    histories = queries.histories
    last_events = histories.offsets[1:] - 1
    state_batch = fitted.observer.observe(histories, np.arange(len(histories)), queries.history_ends)
    slate_size = fitted.log_statistics.slate_size
    items = to_tensor(histories.item[last_events])
    examples = describe_events(
        fitted.model.discriminator,
        fitted.exposure_estimator,
        fitted.model.discriminator.build_context(state_batch),
        item=items,
        slot=to_tensor(np.minimum(queries.slots, slate_size - 1))[None] if slate_size > 1 else None,
        feedback=to_tensor(histories.feedback[last_events]),
        user=to_tensor(queries.users),
    )
    logits = cross_fit_logits(examples, fitted.selection.evidence.strength, fitted.vocabulary.classes.negative)
    outcome_means = None
    if (model := fitted.outcome_model) is not None:
        history = OutcomeHistory(histories, fitted.vocabulary, model.config.history)
        lengths = queries.history_ends - histories.offsets[:-1]
        features = history.summarize_earlier_events(np.arange(len(histories)), lengths)
        outcome_means = model.predict_outcomes(
            user_embedding=model.embed_users(state_batch.profile, features),
            context=state_batch.context,
            embeddings=fitted.observer.lookup_embeddings(items[None]),
            pair_features=examples.pair_features[:, None],
        ).means.mean(0, keepdim=True)[:, :, :, 0]
    return fitted.compute_expected_reward(compute_class_probabilities(logits.sigmoid()), outcome_means)[0].cpu().numpy()
