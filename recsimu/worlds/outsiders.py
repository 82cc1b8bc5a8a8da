"""Heuristic reference policies of varying quality. They read histories, item content and the log, but no user state."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from recsimu.data.log import Log
from recsimu.worlds.world import REFERENCE_POLICY_STREAM, World, select_top_columns

HISTORY_LENGTH = 120
"""The number of most recent events that a policy reads."""
NO_ITEM = -1
EXCLUSION_PENALTY = 1e6
PRIOR_IMPRESSION_COUNT = 20
SKIP_WEIGHT = -0.2


@dataclass(frozen=True)
class RecentEvents:
    """History suffixes as `(users, HISTORY_LENGTH)` arrays, newest event first."""

    item: np.ndarray
    """Item indices of the world. `NO_ITEM` marks padding and unknown items."""
    is_positive: np.ndarray
    is_negative: np.ndarray


ScoreFunction = Callable[[RecentEvents], np.ndarray]
"""Returns `(users or 1, candidates)` scores."""


@dataclass(frozen=True)
class ReferencePolicy:
    """Samples k items uniformly from the `pool_size` candidates with the highest scores."""

    world: World
    candidates: np.ndarray
    compute_scores: ScoreFunction
    pool_size: int
    rng: np.random.Generator

    def recommend(self, histories: Sequence[Sequence[tuple[str, str]]], k: int = 1) -> list[list[str]]:
        scores = self.compute_scores(self._encode_histories(histories))
        pool_size = min(max(self.pool_size, k), len(self.candidates))
        columns = np.broadcast_to(select_top_columns(scores, pool_size), (len(histories), pool_size))
        if pool_size > k:
            sampled_ranks = np.sort(select_top_columns(self.rng.random(columns.shape), k))
            columns = np.take_along_axis(columns, sampled_ranks, axis=1)
        return self.world.item_names[self.candidates[columns]].tolist()

    def _encode_histories(self, histories: Sequence[Sequence[tuple[str, str]]]) -> RecentEvents:
        classes = self.world.classes
        positive_labels = set(classes.names[classes.negative + 1 :])
        events = [event for history in histories for event in reversed(history[-HISTORY_LENGTH:])]
        lengths = np.array([len(history) for history in histories])
        has_event = np.arange(HISTORY_LENGTH) < lengths[:, None]

        item = np.full(has_event.shape, NO_ITEM)
        item[has_event] = [self.world.item_index_by_name.get(name, NO_ITEM) for name, _ in events]
        is_positive = np.zeros(has_event.shape, bool)
        is_positive[has_event] = [feedback in positive_labels for _, feedback in events]
        is_known = item != NO_ITEM
        return RecentEvents(item, is_positive=is_positive & is_known, is_negative=~is_positive & is_known)


class ReferenceScorer:
    """The score functions of the reference policies, and the item statistics that they share."""

    def __init__(self, world: World, log: Log) -> None:
        item_count = len(world.topics)
        event_items = np.array([world.item_index_by_name[name] for name in log.item_ids.to_pylist()])[log.item]
        impression_counts = np.bincount(event_items, minlength=item_count)
        positive_counts = np.bincount(event_items[log.feedback > log.classes.negative], minlength=item_count)
        prior_positive_count = PRIOR_IMPRESSION_COUNT * positive_counts.sum() / impression_counts.sum()

        self.world = world
        self.candidates = np.argsort(-impression_counts, kind="stable")[: world.reference_candidate_count]
        self._candidate_topics = world.topics[self.candidates]
        self._positive_counts = positive_counts[None, self.candidates].astype(np.float64)
        self._positive_rates = (self._positive_counts + prior_positive_count) / (
            impression_counts[self.candidates] + PRIOR_IMPRESSION_COUNT
        )
        # One overflow column collects all items that are not candidates. The last entry maps NO_ITEM to it.
        self._column_by_item = np.full(item_count + 1, len(self.candidates))
        self._column_by_item[self.candidates] = np.arange(len(self.candidates))

    def score_positive_count(self, recent: RecentEvents) -> np.ndarray:
        return self._positive_counts

    def score_positive_rate(self, recent: RecentEvents) -> np.ndarray:
        return self._positive_rates

    def score_content(self, recent: RecentEvents) -> np.ndarray:
        """Similarity to the user's positive items, less a fraction of the similarity to the skipped ones."""
        topics = self.world.topics
        vectors = self.world.vectors
        weights = np.select([recent.is_positive, recent.is_negative], [1.0, SKIP_WEIGHT]).astype(np.float32)
        profile = np.einsum("um,umd->ud", weights, vectors[recent.item])
        # The topic is more predictive than the rest of the content, so it gets an additional term.
        topic_scores = _sum_by_column(topics[recent.item], weights, column_count=topics.max() + 1)
        similarity = profile @ vectors[self.candidates].T + topic_scores[:, self._candidate_topics]
        return similarity + self._positive_rates

    def score_recent_positives(self, recent: RecentEvents) -> np.ndarray:
        """Weights halve with age, so the latest positive outranks all earlier ones combined."""
        weights = np.where(recent.is_positive, 0.5 ** np.arange(HISTORY_LENGTH), 0.0)
        recency = self._sum_by_candidate(recent, weights)
        return np.where(recency > 0, recency, self._positive_rates - 1)

    def score_unseen_content(self, recent: RecentEvents) -> np.ndarray:
        """`score_content` with a penalty for each earlier impression of the item."""
        impression_counts = self._sum_by_candidate(recent, recent.item != NO_ITEM)
        return self.score_content(recent) - EXCLUSION_PENALTY * impression_counts

    def score_diverse_content(self, recent: RecentEvents) -> np.ndarray:
        """`score_content` with a penalty on the topics of the last two events."""
        last_items = recent.item[:, :2, None]
        is_same_topic = (last_items != NO_ITEM) & (self.world.topics[last_items] == self._candidate_topics)
        return self.score_content(recent) - np.where(is_same_topic.any(1), EXCLUSION_PENALTY, 0.0)

    def _sum_by_candidate(self, recent: RecentEvents, weights: np.ndarray) -> np.ndarray:
        candidate_count = len(self.candidates)
        sums = _sum_by_column(self._column_by_item[recent.item], weights, column_count=candidate_count + 1)
        return sums[:, :candidate_count]


def _sum_by_column(columns: np.ndarray, weights: np.ndarray, column_count: int) -> np.ndarray:
    """Scatter-add `(users, events)` weights into a `(users, column_count)` array."""
    flat_indices = columns + column_count * np.arange(len(columns))[:, None]
    sums = np.bincount(flat_indices.ravel(), weights.ravel(), minlength=column_count * len(columns))
    return sums.reshape(-1, column_count)


def outside_policies(world: World, log: Log) -> dict[str, ReferencePolicy]:
    """Return eight policies, from uniformly random to nearly the best that is possible from histories alone."""
    scorer = ReferenceScorer(world, log)
    definitions: dict[str, tuple[ScoreFunction, int]] = {
        "random": (scorer.score_positive_count, world.reference_candidate_count),
        "bestseller": (scorer.score_positive_count, 1),
        "top rated": (scorer.score_positive_rate, 30),
        "liked last": (scorer.score_recent_positives, 1),
        "content, narrow": (scorer.score_content, 5),
        "content, broad": (scorer.score_content, 150),
        "content, unseen": (scorer.score_unseen_content, 1),
        "content, varied": (scorer.score_diverse_content, 10),
    }
    return {
        name: ReferencePolicy(
            world=world,
            candidates=scorer.candidates,
            compute_scores=compute_scores,
            pool_size=pool_size,
            rng=world.create_rng(REFERENCE_POLICY_STREAM, index),
        )
        for index, (name, (compute_scores, pool_size)) in enumerate(definitions.items())
    }
