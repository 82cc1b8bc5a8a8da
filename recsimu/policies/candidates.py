"""Candidate retrieval, and the features that describe each candidate relative to its user.

Agents never see an item's embedding, only its relation to the user's preferences and recent events. What they learn
therefore generalizes across topics, and their cost is independent of the catalog size.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.embedding_layout import SESSION_END_COLUMN
from recsimu.features.lockout import LOCKOUT_FEATURE_COUNT
from recsimu.features.state_batch import CandidateFeatures, StateBatch
from recsimu.models.action_mask import ActionMask
from recsimu.models.bundle import ModelBundle
from recsimu.models.candidate_index import (
    ITEM_CHUNK_SIZE,
    MASKED_SCORE,
    TIER_SCORE_GAP,
    CandidateIndex,
    ClusterTopK,
    extend_queries,
    gather_values,
    is_unmasked,
    select_top_k,
)
from recsimu.models.selection import RetrievalCorrection, compute_lower_probabilities, correct_probabilities
from recsimu.models.tail_index import TailIndex
from recsimu.policies.config import DEFAULT_CONFIG, PolicyConfig
from recsimu.policies.reward_retrieval import MIN_PROBABILITY, RewardRetrieval
from recsimu.simulation.slate_builder import Slates

FIRST_MEMBER = slice(0, 1)
MIN_SLATE_CLUSTERS = 5
"""The top candidates have a quota of k / MIN_SLATE_CLUSTERS per cluster."""
MIN_UNSEEN_CLUSTERS = 16
"""The unseen candidates have a limit of k / MIN_UNSEEN_CLUSTERS per cluster."""
SLATE_POSITIVE_OVERSAMPLING = 3
"""With slates, recent positives are often duplicates, so this many times the requested count are examined."""
TAIL_SCORE_MARGIN = 10.0
"""A tail item's score is lowered by this over √(events + 1), in logits. That is five standard errors, because the best
of a million rarely shown items is otherwise the one with the largest error."""
SESSION_END_WEIGHT = 2.0
"""For the retention candidates, in logits per standard deviation of an item's effect on the end of a session. Without
them, items that get clicks and end sessions can fill the candidates, and leave an agent no alternative."""
NEAR_SIMILARITY_FRACTION = 0.8
"""An item is near an action if its similarity is this fraction of the highest. Among those, only the score counts."""

_tail_indexes: WeakKeyDictionary[ModelBundle, dict[int, TailIndex]] = WeakKeyDictionary()
"""By `max_indexed_items`. All policies of a bundle share them."""


@dataclass(frozen=True)
class CandidateSet:
    items: Tensor
    """(users, candidates), distinct for each user, padded with PADDING_INDEX."""
    features: Tensor
    """(users, candidates, features), starting with `predicted_rewards`."""
    state: Tensor
    """(users, features)"""

    @property
    def predicted_rewards(self) -> Tensor:
        """(users, candidates) in units of the mean reward of a positive event."""
        return self.features[..., 0]

    def select_top_k(self, values: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the positions and items, both (users, up to k), of the candidates with the highest `values`."""
        masked_values = torch.where(self.items == PADDING_INDEX, MASKED_SCORE, values)
        _, positions = select_top_k(masked_values, min(k, self.items.shape[1]))
        return positions, self.items.gather(1, positions)

    def rank_by(self, values: Tensor, count: int) -> Slates:
        """Return up to `count` candidates with the highest (users, candidates) `values`, which are their scores."""
        positions, items = self.select_top_k(values, count)
        return Slates.from_scores(items, values.gather(1, positions))

    def gather_features(self, positions: Tensor) -> Tensor:
        """Return the (users, count, features) of the candidates at (users, count) `positions`."""
        return gather_candidates(self.features, positions)


class EncodedUsers(NamedTuple):
    """The part of retrieval that depends on neither the mask nor the length of the list."""

    state_batch: StateBatch
    encoded: Any
    query: Tensor
    logging_query: Tensor | None
    """None without a selection correction."""


@dataclass(frozen=True)
class Retrieval:
    """Retrieved items, with the intermediate results that describing them or a further query needs."""

    users: EncodedUsers
    cluster_top_k: ClusterTopK
    items: Tensor
    """(users, candidates)"""
    repeatable_count: int | None
    """Only this many leading candidates can be in the history window. None if any can."""


class CandidateCounts(NamedTuple):
    top: int
    positive: int
    unseen: int
    retention: int
    tail: int


def gather_candidates(features: Tensor, positions: Tensor) -> Tensor:
    """Select (users, count) `positions` from `features`, (users, candidates, features)."""
    row_starts = torch.arange(len(features), device=positions.device)[:, None] * features.shape[1]
    return embedding(row_starts + positions, features.flatten(0, 1))


class CandidateGenerator:
    """Uses the first ensemble member, which belongs to the training split, so evaluation members stay held out.

    Retrieval and the predicted rewards are for forced items. The rewards are lower bounds: the selection model's
    uncertainty is subtracted.
    """

    def __init__(
        self, fitted: ModelBundle, index: CandidateIndex | None = None, config: PolicyConfig = DEFAULT_CONFIG
    ) -> None:
        self.fitted = fitted
        self.index = index = index or fitted.index.with_parameters(config.max_indexed_items, config.cluster_tree_depth)
        self.config = config
        self.discriminator = fitted.model.discriminator
        keys, self.retrieval_correction = _compute_keys(fitted, index.items)
        self.keys = index.build_keys(keys)
        self.session_end_effects = fitted.observer.item_embeddings.index_select(0, index.items)[:, SESSION_END_COLUMN]
        self.tail_index = None
        if config.tail_candidate_count and not index.is_complete:
            self.tail_index = _get_tail_index(fitted, index.unrestricted or index)
        self.is_indexed = None if index.unrestricted is None else index.item_positions != index.padding_position
        """(items,) for a restricted index, which shares items with `tail_index`."""
        self.correction = None if fitted.active_selection is None else fitted.active_selection.serving
        self.max_shifts = () if fitted.selection is None else fitted.selection.evidence.max_shifts
        self.state_size = fitted.observer.short_term_dim + 1
        if fitted.observer.lockout_encoder is not None:
            self.state_size += 1 + 2 * LOCKOUT_FEATURE_COUNT
        self.feature_size = fitted.observer.cross_feature_dim + 1
        mean_magnitude = np.abs(fitted.reward_weights.values) @ fitted.metric_statistics.means
        positive_rate = fitted.log_statistics.get_positive_rate(fitted.vocabulary.classes)
        self.reward_scale = float(mean_magnitude / positive_rate) or 1.0
        self.outcome_model = fitted.outcome_model if fitted.reward_weights.uses_outcomes else None
        if self.outcome_model is not None:
            item_embeddings = fitted.observer.lookup_embeddings(index.items)
            self.reward_retrieval = RewardRetrieval(fitted, item_embeddings, FIRST_MEMBER, self.reward_scale)

    def get_counts(self, k: int) -> CandidateCounts:
        """Return the maximum number of candidates of each kind for a list of `k`."""
        config = self.config
        retention_count = config.retention_candidate_count if self.fitted.log_statistics.has_sessions else 0
        return CandidateCounts(
            top=config.top_candidate_count and max(config.top_candidate_count, 2 * k),
            positive=max(config.positive_candidate_count, k),
            unseen=max(config.unseen_candidate_count, 2 * k),
            retention=retention_count and max(retention_count, k),
            tail=config.tail_candidate_count and max(config.tail_candidate_count, k),
        )

    def generate_candidates(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> CandidateSet:
        return self.describe_retrieved(self.retrieve_items(state_batch, k, action_mask))

    def retrieve_items(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> Retrieval:
        """Retrieve the top-scoring items, the recent positives, and the top items outside the history window."""
        index = self.index
        counts = self.get_counts(k)
        users = self._encode_users(state_batch)
        if self.retrieval_correction is None or users.logging_query is None:
            scores = index.score_items(users.query, self.keys, action_mask)
        else:
            queries = extend_queries(users.query)
            scores = self.retrieval_correction.compute_scores(queries, self.keys, users.logging_query)
            scores = index.apply_mask(scores, action_mask)
        recent_items = state_batch.items.T.contiguous()
        recent_positions = gather_values(index.item_positions, recent_items)
        if self.outcome_model is not None:
            logit_offsets = self._compute_logit_offsets(users, scores, recent_positions)
            scores = self.reward_retrieval.convert_scores(state_batch, scores, logit_offsets)

        # Items are valued independently, so only the candidates' diversity keeps a slate from having one topic.
        cluster_top_k = index.search_clusters(scores, depth=k)
        top_positions = recent_positions[:, :0]
        if counts.top:
            cluster_quota = math.ceil(k / MIN_SLATE_CLUSTERS)
            top_positions = index.merge_clusters(cluster_top_k, counts.top, cluster_quota, self.config.topic_count)
        positions = [top_positions]
        if self.fitted.log_statistics.has_repeats:
            positions.append(
                self._select_recent_positives(state_batch, recent_positions, scores, top_positions, counts.positive)
            )
        # Counting the repeats of no candidate would need empty tensors, which cannot be reshaped.
        repeatable_count = max(sum(int(group.shape[1]) for group in positions), 1)
        scores = scores.scatter_(1, torch.cat([recent_positions, top_positions], 1), MASKED_SCORE)
        unseen_positions = self._select_diverse_positions(scores, k, counts.unseen)
        positions.append(unseen_positions)
        if counts.retention:
            scores = scores.scatter_(1, unseen_positions, MASKED_SCORE) - SESSION_END_WEIGHT * self.session_end_effects
            positions.append(self._select_diverse_positions(scores, k, counts.retention))
        items = gather_values(index.items, torch.cat(positions, 1))
        if self.tail_index is not None:
            tail_mask = action_mask.with_user_items(recent_items)
            items = torch.cat(
                [items, self._search_tail(users.query, counts.tail, tail_mask, unseen_positions[:, 0])], 1
            )
        return Retrieval(users, cluster_top_k, items, repeatable_count)

    def _select_diverse_positions(self, scores: Tensor, k: int, count: int) -> Tensor:
        cluster_top_k = self.index.search_clusters(scores, depth=math.ceil(k / MIN_UNSEEN_CLUSTERS))
        return self.index.merge_clusters(cluster_top_k, count, topic_count=self.config.topic_count)

    def _encode_users(self, state_batch: StateBatch) -> EncodedUsers:
        """The result is cached, because a long list takes two rankings."""
        cache = state_batch.model_outputs
        if self not in cache:
            # The copy keeps the cache free of a reference cycle.
            state_batch = replace(state_batch)
            context = self.discriminator.build_context(state_batch, FIRST_MEMBER)
            encoded = self.discriminator.encode(context)
            query = self.discriminator.compute_retrieval_query(context, encoded)
            logging_query = None
            if self.correction is not None:
                logging_query = self.fitted.exposure_estimator.encode_users(state_batch)
            cache[self] = EncodedUsers(state_batch, encoded, query, logging_query)
        return cache[self]

    def _search_tail(self, query: Tensor, count: int, action_mask: ActionMask, best_positions: Tensor) -> Tensor:
        """Return the tail items whose lower bound exceeds the score of each user's item at `best_positions`."""
        assert self.tail_index is not None
        if self.is_indexed is not None:
            action_mask = action_mask.with_items(self.is_indexed)
        lower_bounds, items = self.tail_index.search_items(query, count, action_mask)
        best_scores = (extend_queries(query).T * self.keys.index_select(1, best_positions)).sum(0)
        return torch.where(lower_bounds > best_scores[:, None], items, PADDING_INDEX)

    def retrieve_near_action(self, retrieval: Retrieval, actions: Tensor, count: int, excluded: Tensor) -> Retrieval:
        """Query the index with (users, dim) `actions` in the space of the unit embeddings.

        The result is each user's best `count` items among those near the action, apart from the (users, any) items in
        `excluded`. Only the best items of each cluster are examined.
        """
        scores, positions = retrieval.cluster_top_k
        unit_embeddings = embedding(positions.flatten(1), self.index.unit_embeddings)
        similarities = (unit_embeddings @ actions[..., None]).view_as(scores)
        items = gather_values(self.index.items, positions)
        scores = scores.masked_fill((items[..., None] == excluded[:, None, None]).any(3), MASKED_SCORE)
        distances = (NEAR_SIMILARITY_FRACTION * similarities.amax((1, 2), keepdim=True) - similarities).relu()
        near_top_k = ClusterTopK(scores - TIER_SCORE_GAP * distances, positions)
        items = gather_values(self.index.items, self.index.merge_clusters(near_top_k, count))
        return replace(retrieval, items=items, repeatable_count=None)

    def _compute_logit_offsets(self, users: EncodedUsers, scores: Tensor, recent_positions: Tensor) -> Tensor:
        """Return the (users,) terms that the retrieval `scores` lack, from an exact prediction for each top item."""
        # Retrieval scores ignore repeats, so the item is from outside the history window.
        top_scores, top_positions = select_top_k(scores.scatter(1, recent_positions, MASKED_SCORE), 1)
        candidates = users.state_batch.compute_candidate_features(gather_values(self.index.items, top_positions).T)
        probabilities, _ = self._predict_feedback(users, candidates)
        positive_probabilities = probabilities[0, self.fitted.vocabulary.classes.negative + 1 :, 0].sum(0)
        logits = positive_probabilities.logit(MIN_PROBABILITY)
        return torch.where(is_unmasked(top_scores[:, 0]), logits - top_scores[:, 0], 0.0)

    def _select_recent_positives(
        self, state_batch: StateBatch, recent_positions: Tensor, scores: Tensor, top_positions: Tensor, count: int
    ) -> Tensor:
        """Return (users, count) index positions of the latest unmasked positives that are not in `top_positions`."""
        window_length = self.fitted.observer.window_length
        lags = torch.arange(window_length, device=scores.device)
        is_eligible = (state_batch.codes.T > 0) & is_unmasked(scores.gather(1, recent_positions))
        oversampling = SLATE_POSITIVE_OVERSAMPLING if self.fitted.log_statistics.slate_size > 1 else 1
        examined_count = min(count * oversampling, window_length)
        recency, order = torch.where(is_eligible, window_length - lags, 0).topk(examined_count)
        positions = recent_positions.gather(1, order)

        is_earlier = lags[:examined_count, None] > lags[:examined_count]
        is_duplicate = ((positions[:, :, None] == positions[:, None]) & is_earlier).any(2)
        is_top = (positions[:, :, None] == top_positions[:, None]).any(2)
        recency = recency.masked_fill(is_duplicate | is_top, 0)
        if examined_count > count:
            recency, order = recency.topk(count)
            positions = positions.gather(1, order)
        return torch.where(recency > 0, positions, self.index.padding_position)

    def describe_retrieved(self, retrieval: Retrieval) -> CandidateSet:
        """Return the retrieved items with their features."""
        state_batch = retrieval.users.state_batch
        candidates = state_batch.compute_candidate_features(retrieval.items.T.contiguous(), retrieval.repeatable_count)
        probabilities, pair_features = self._predict_feedback(retrieval.users, candidates)
        outcome_means = None
        if self.outcome_model is not None:
            user_embedding = self.outcome_model.embed_users(state_batch.profile, members=FIRST_MEMBER)
            outcome_means = self.outcome_model.predict_outcomes(
                user_embedding, state_batch.context, candidates.embeddings, FIRST_MEMBER, pair_features
            ).means
        rewards = self.fitted.compute_expected_reward(probabilities, outcome_means) / self.reward_scale
        is_padding = candidates.items == PADDING_INDEX
        known_rewards = rewards.masked_fill(is_padding, 0.0)
        state = [state_batch.short_term_features, known_rewards.amax(1)]
        if self.fitted.observer.lockout_encoder is not None:
            # A state's value depends on how many good alternatives are locked, which no single candidate shows.
            lockout_features = candidates.cross_features[-LOCKOUT_FEATURE_COUNT:]
            state += [known_rewards.mean(1), lockout_features.mean(1), (lockout_features * known_rewards).mean(1)]
        return CandidateSet(
            items=retrieval.items,
            features=torch.cat([rewards.permute(2, 1, 0), candidates.cross_features.permute(2, 1, 0)], 2),
            state=torch.cat(state).T,
        )

    def _predict_feedback(self, users: EncodedUsers, candidates: CandidateFeatures) -> tuple[Tensor, Tensor | None]:
        """Return the (1, classes, candidates, users) probabilities, and any pair features of the selection model."""
        probabilities = self.discriminator.predict_proba(users.encoded, candidates)
        if self.correction is None or users.logging_query is None:
            return probabilities, None
        # A repeat is corrected too, because a policy cannot tell whether it or the logging policy chose the item.
        features = self.fitted.exposure_estimator.compute_pair_features(
            users.logging_query, candidates.items, candidates.embeddings
        )
        probabilities = correct_probabilities(
            probabilities, features, self.correction.coefficients[FIRST_MEMBER], self.max_shifts
        )
        return compute_lower_probabilities(probabilities, features, self.correction.uncertainty), features


def _compute_keys(fitted: ModelBundle, items: Tensor) -> tuple[Tensor, RetrievalCorrection | None]:
    """Return the (dim, items) retrieval keys, and the correction whose item terms they include, if there is one."""
    item_embeddings = fitted.observer.lookup_embeddings(items)
    keys = fitted.model.discriminator.compute_retrieval_keys(item_embeddings)
    if fitted.active_selection is None:
        return keys, None
    coefficients = fitted.active_selection.serving.coefficients[FIRST_MEMBER.start, fitted.vocabulary.classes.negative]
    correction = RetrievalCorrection(fitted.exposure_estimator.generator, items, item_embeddings, coefficients)
    # Every query multiplies the last row by 1.
    return torch.cat([keys[:-1], keys[-1:] + correction.item_terms]), correction


@torch.inference_mode(False)
@torch.no_grad()
def _get_tail_index(fitted: ModelBundle, index: CandidateIndex) -> TailIndex:
    """Return the index of the items outside the unrestricted `index`, which takes seconds to build for a million."""
    tail_indexes = _tail_indexes.setdefault(fitted, {})
    if index.max_items not in tail_indexes:
        rows = (fitted.is_known_item & (index.item_positions == index.padding_position)).nonzero()[:, 0]
        keys = torch.cat([_compute_keys(fitted, chunk)[0] for chunk in rows.split(ITEM_CHUNK_SIZE)], 1)
        keys[-1] -= TAIL_SCORE_MARGIN * (fitted.item_counts[rows] + 1).rsqrt()
        tail_indexes[index.max_items] = TailIndex(keys, rows, len(fitted.vocabulary))
    return tail_indexes[index.max_items]
