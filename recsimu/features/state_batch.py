"""The features that networks read from a batch of observations, and from candidate items for those users."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.embedding_layout import (
    SHORT_TERM_COLUMN_COUNT,
    STATISTICS_COLUMNS,
    UNIT_EMBEDDING,
    UNIT_EMBEDDING_DIM,
)

if TYPE_CHECKING:
    from recsimu.features.observer import Observer


# Rows of `CandidateFeatures.counts`.
MEDIUM_TERM_IMPRESSIONS_ROW = 1
WINDOW_IMPRESSIONS_ROW = 2
MEDIUM_TERM_POSITIVES_ROW = 4

MAX_SPARSE_MATCH_FRACTION = 0.02
"""If a larger fraction of (recent event, candidate) pairs match, dense products count repeats faster."""


@dataclass(frozen=True, eq=False)
class StateBatch:
    """A batch of observations. Derived features are cached, so create a new batch after `update_state_`."""

    observer: Observer
    state: Tensor
    """`(size, users)`"""

    def __len__(self) -> int:
        return self.state.shape[1]

    def __getitem__(self, users: slice | Tensor) -> StateBatch:
        return self if users == slice(None) else StateBatch(self.observer, self.state[:, users])

    @cached_property
    def model_outputs(self) -> dict[Hashable, Any]:
        """A cache for what a model derives from these observations alone. A value must not refer to this batch."""
        return {}

    def get_block_values(self, name: str) -> Tensor:
        """Return the `(block_size, users)` rows of the feature block called `name`."""
        return self.state[self.observer.block_slices[name]]

    @cached_property
    def decayed_sums(self) -> Tensor:
        """`(sums, SHORT_TERM_COLUMN_COUNT, users)`: all events at each decay, the positives likewise, then fatigue."""
        sum_count = len(self.observer.similarity_gains)
        return self.state[self.observer.decayed_sums].unflatten(0, (sum_count, SHORT_TERM_COLUMN_COUNT))

    @property
    def profile(self) -> Tensor:
        """`(profile_dim, users)` means over the whole history, then any user features."""
        return self.state[self.observer.profile]

    @property
    def context(self) -> Tensor:
        """`(context_dim, users)` the current context. It has no rows if the fit had none."""
        return self.state[self.observer.context]

    @property
    def side_inputs(self) -> Tensor:
        """`(user_feature_dim + context_dim, users)` the user features, then the current context."""
        return self.state[self.observer.side_inputs]

    @property
    def items(self) -> Tensor:
        """`(window_length, users)` item indices, newest first."""
        return self.get_recent_items(self.observer.window_length)

    @cached_property
    def codes(self) -> Tensor:
        """`(window_length, users)` feedback codes, newest first: above 0 for a positive, and 0 for no event."""
        return self.state[self.observer.feedback]

    def get_recent_items(self, count: int) -> Tensor:
        """Return the `(count, users)` most recent item indices."""
        start = self.observer.items.start
        return (self.state[start : start + count] / self.observer.id_scale).long()

    def get_item_at_lag(self, lag: int) -> Tensor:
        """Return `(users,)` item indices. The most recent event has `lag` 0."""
        return (self.state[self.observer.items.start + lag] / self.observer.id_scale).long()

    @cached_property
    def tenure_features(self) -> Tensor:
        """`(2, users)` normalised counts of all events and of the positives, for effects that accumulate slowly."""
        observer = self.observer
        # The first two weightings of the profile each start with the mean of the constant column.
        constant_rows = slice(0, 2 * observer.profile_column_count, observer.profile_column_count)
        counts_over_prior = self.profile[constant_rows] / observer.profile_block.get_prior_weight(self.profile)
        scale = 2 * observer.config.prior_event_count / observer.log_statistics.history_length_p99
        return (counts_over_prior * scale - 1).clamp(max=observer.config.max_tenure_feature)

    @cached_property
    def short_term_features(self) -> Tensor:
        """`(short_term_dim, users)`. The built-in ones do not reveal which kinds of item the user prefers."""
        return torch.cat(
            [
                block.compute_short_term_features(self.get_block_values(name))
                for name, block in self.observer.blocks.items()
                if block.short_term_dim
            ]
        )

    def compute_similarity(self, unit_embeddings: Tensor) -> Tensor:
        """From `(UNIT_EMBEDDING_DIM, candidates, users)` to dot products with each sum, `(sums, candidates, users)`."""
        if 1 in unit_embeddings.shape[1:]:
            # ONNX Runtime copies slices, and padding the embeddings is cheaper than slicing the sums.
            padded_embeddings = pad(unit_embeddings, (0, 0, 0, 0, 0, SHORT_TERM_COLUMN_COUNT - UNIT_EMBEDDING_DIM))
            similarity = (self.decayed_sums[:, :, None] * padded_embeddings).sum(1)
        else:
            # A batch of tiny matrix products would take five times as long.
            sums = self.decayed_sums
            similarity = sums[:, 0, None] * unit_embeddings[0]
            for dimension in range(1, UNIT_EMBEDDING_DIM):
                similarity.addcmul_(sums[:, dimension, None], unit_embeddings[dimension])
        limits = self.observer.similarity_clip_limits
        return similarity.clamp(-limits, limits).mul_(self.observer.similarity_gains)

    def match_history(self, items: Tensor) -> Tensor:
        """Return `(window_length, candidates, users)`, with 1.0 where a recent event showed the candidate."""
        return (self.state[self.observer.items, None] == self._scale_item_indices(items)).float()

    def count_repeats(self, items: Tensor) -> Tensor:
        """Return `CandidateFeatures.counts` for `items`, `(candidates, users)`."""
        if not self.state.is_cpu or torch.jit.is_tracing():
            return self._count_dense_matches(self.match_history(items))
        is_match = self.state[self.observer.items].numpy()[:, None] == self._scale_item_indices(items).numpy()
        if np.count_nonzero(is_match) > MAX_SPARSE_MATCH_FRACTION * is_match.size:
            return self._count_dense_matches(torch.from_numpy(is_match).float())
        return self._count_sparse_matches(is_match)

    def _count_dense_matches(self, matches: Tensor) -> Tensor:
        """`matches` is `(window_length, candidates, users)`, and is overwritten."""
        weights = self.observer.repeat_weights
        impression_counts = weights @ matches.flatten(1)
        positive_counts = weights @ matches.mul_((self.codes[:, None] > 0).float()).flatten(1)
        return torch.cat([impression_counts, positive_counts]).view(-1, *matches.shape[1:])

    def _count_sparse_matches(self, is_match: np.ndarray) -> Tensor:
        """The same sums over the matches alone, also accumulated in float32 in the order of the lags."""
        _, candidate_count, user_count = is_match.shape
        lags, pair_indices = np.divmod(np.flatnonzero(is_match), candidate_count * user_count)
        impression_weights = self.observer.repeat_weights.numpy()[:, lags]
        is_positive = self.codes.numpy()[lags, pair_indices % user_count] > 0
        weights = np.concatenate([impression_weights, np.where(is_positive, impression_weights, 0)])
        counts = np.zeros((len(weights), candidate_count, user_count), np.float32)
        for row_counts, row_weights in zip(counts, weights, strict=True):
            np.add.at(row_counts.reshape(-1), pair_indices, row_weights)
        return torch.from_numpy(counts)

    def _scale_item_indices(self, items: Tensor) -> Tensor:
        # An unknown item becomes a fractional index, which matches nothing.
        return items.float().clamp(min=PADDING_INDEX + 0.5) * self.observer.id_scale

    def compute_candidate_features(self, items: Tensor, repeatable_count: int | None = None) -> CandidateFeatures:
        """Compute the features of `items`, `(candidates, users)`.

        If `repeatable_count` is given, only that many leading candidates may occur among the user's recent events.
        """
        observer = self.observer
        embeddings = observer.lookup_embeddings(items)
        counts = self.count_repeats(items[:repeatable_count])
        if repeatable_count is not None:
            counts = pad(counts, (0, 0, 0, len(items) - repeatable_count))

        log_counts = (counts + 1).log_()
        # With log counts alone, the effect would hardly grow from the first repeat to the tenth, which few logs show.
        linear_count = counts[MEDIUM_TERM_IMPRESSIONS_ROW, None] * observer.config.repeat_count_gain
        similarity = self.compute_similarity(embeddings[UNIT_EMBEDDING])
        cross_features = [similarity, log_counts, linear_count, embeddings[STATISTICS_COLUMNS]]
        if observer.lockout_encoder is not None:
            cross_features.append(observer.lockout_encoder(self, embeddings[UNIT_EMBEDDING]))
        return CandidateFeatures(items, embeddings, torch.cat(cross_features), counts)


@dataclass(frozen=True)
class CandidateFeatures:
    """Candidate items for a batch of users."""

    items: Tensor
    """`(candidates, users)`"""
    embeddings: Tensor
    """`(columns, candidates, users)` their rows of the item table."""
    cross_features: Tensor
    """`(cross_feature_dim, candidates, users)` similarities to recent items, repeat counts, item statistics, and
    any lockout features."""
    counts: Tensor
    """`(6, candidates, users)` recent impressions at each of `config.repeat_decays`, then positives likewise."""

    @property
    def repeat_statistics(self) -> tuple[Tensor, Tensor, Tensor]:
        """The medium-term impression count, the whole window's, and the medium-term positive count."""
        return (
            self.counts[MEDIUM_TERM_IMPRESSIONS_ROW],
            self.counts[WINDOW_IMPRESSIONS_ROW],
            self.counts[MEDIUM_TERM_POSITIVES_ROW],
        )

    def __getitem__(self, users: slice) -> CandidateFeatures:
        return self._map_tensors(lambda tensor: tensor[..., users])

    def select_candidate(self, index: int) -> CandidateFeatures:
        return self._map_tensors(lambda tensor: tensor.narrow(-2, index, 1))

    def _map_tensors(self, function: Callable[[Tensor], Tensor]) -> CandidateFeatures:
        return CandidateFeatures(*map(function, (self.items, self.embeddings, self.cross_features, self.counts)))
