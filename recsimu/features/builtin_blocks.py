"""The built-in feature blocks, except the fatigue state."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import embedding, pad

from recsimu.features.block import FeatureBlock, NextEvent
from recsimu.features.embedding_layout import (
    CONSTANT_COLUMN,
    ITEM_BIAS_COLUMN,
    PROFILE_COLUMNS,
    SHORT_TERM_COLUMN_COUNT,
    SHORT_TERM_COLUMNS,
    UNIT_EMBEDDING,
    compute_cosine_similarity,
)
from recsimu.features.history_batch import HistoryBatch
from recsimu.features.segment_ops import sum_weighted_rows
from recsimu.features.transpose import copy_transposed

if TYPE_CHECKING:
    from recsimu.features.observer import Observer


class RecentItemsBlock(FeatureBlock):
    """The last `window_length` item indices, newest first, times `observer.id_scale`. 0 for none or unknown."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.size = observer.window_length

    def encode_histories(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        return histories.recent_items.float() * observer.id_scale

    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        return _prepend_row(event.items.float() * observer.id_scale, values)

    @property
    def short_term_dim(self) -> int:
        return 0


class RecentFeedbackBlock(FeatureBlock):
    """The feedback codes of the last `window_length` events, newest first. The networks read the last N."""

    depends_on_items = False

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.size = observer.window_length
        self.n = observer.n

    def encode_histories(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        return histories.recent_codes

    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        return _prepend_row(event.codes, values)

    @property
    def short_term_dim(self) -> int:
        return self.n


class PositiveSimilaritiesBlock(FeatureBlock):
    """For each recent event, its cosine similarity to the preceding event if both are positives, and otherwise 0."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.size = observer.config.positive_similarity_lags
        self.n = observer.n

    def encode_histories(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        embeddings = embedding(histories.recent_items[: self.size + 1].T, observer.short_term_embeddings)
        similarities = compute_cosine_similarity(embeddings[:, 1:], embeddings[:, :-1]).T
        positive_mask = _compute_positive_mask(histories.recent_codes[: self.size + 1])
        return similarities * positive_mask[1:] * positive_mask[:-1]

    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        previous_embeddings = _lookup_lagged_embeddings(observer, event, lag=0)
        similarity = (previous_embeddings[UNIT_EMBEDDING] * event.embeddings[UNIT_EMBEDDING]).sum(0)
        positive_mask = _compute_positive_mask(torch.minimum(event.codes, event.previous.codes[0]))
        return _prepend_row(similarity * positive_mask, values)

    @property
    def short_term_dim(self) -> int:
        return min(self.n, self.size)


class DecayedSumsBlock(FeatureBlock):
    """Exponentially decayed sums of item embeddings over exactly the last N events.

    The layout is `(sum_count, SHORT_TERM_COLUMN_COUNT)`: all events at each decay, then the positives at each decay.
    """

    decays: Tensor
    """`(sum_count, 1, 1)`"""
    lag_weights: Tensor
    """`(decays, n)`"""
    entry_weights: Tensor
    """`(sum_count, classes)` the weight of a new event."""
    eviction_weights: Tensor
    """`(sum_count, 2)` maps an evicted event's masks (is an event, is a positive) to minus its remaining weight."""
    norm_selector: Tensor
    """`(sum_count, size)` adds up each sum's unit embedding columns."""
    column_selector: Tensor
    """`(2 * sum_count, size)` selects each sum's item bias, then each sum's constant."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.sum_count = 2 * len(observer.config.decays)
        self.size = self.sum_count * SHORT_TERM_COLUMN_COUNT
        # A slate's items are shown at once, so the same time span holds more events.
        exponent = observer.log_statistics.slate_size**-0.5
        decays = torch.tensor([decay**exponent for decay in observer.config.decays])[:, None]
        weights = (1 - decays) * decays ** torch.arange(observer.n + 1)
        newest_weights = weights[:, :1]
        evicted_weights = weights[:, -1:]
        class_masks = _build_class_masks(observer)
        self.register_constant("decays", decays.repeat(2, 1)[:, None])
        self.register_constant("lag_weights", weights[:, :-1].contiguous())
        self.register_constant("entry_weights", (class_masks[:, None] * newest_weights).flatten(0, 1))
        identity = torch.eye(self.size).view(self.sum_count, SHORT_TERM_COLUMN_COUNT, self.size)
        self.register_constant("norm_selector", identity[:, UNIT_EMBEDDING].sum(1))
        self.register_constant(
            "column_selector", torch.cat([identity[:, ITEM_BIAS_COLUMN], identity[:, CONSTANT_COLUMN]])
        )
        self.register_constant("eviction_weights", -torch.block_diag(evicted_weights, evicted_weights))

    def encode_histories(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        items = histories.recent_items[: observer.n].T.contiguous()
        codes = histories.recent_codes[: observer.n].T
        masks = _compute_positive_mask(torch.stack([codes.abs(), codes]))
        # With users and lags flattened, the product runs along long rows.
        weights = masks.flatten(1)[:, None] * self.lag_weights.repeat(1, len(items))
        sums = sum_weighted_rows(observer.short_term_embeddings, items, weights.view(self.sum_count, -1, observer.n))
        return torch.cat(sums, 1).T

    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        evicted_lag = observer.n - 1
        evicted_embeddings = _lookup_lagged_embeddings(observer, event, evicted_lag)
        evicted_codes = event.previous.codes[evicted_lag]
        evicted_masks = _compute_positive_mask(torch.stack([evicted_codes.abs(), evicted_codes]))
        entry_weights = self.entry_weights.index_select(1, event.feedback)

        sums = values.view(self.sum_count, SHORT_TERM_COLUMN_COUNT, -1).mul_(self.decays)
        sums = sums.addcmul_(entry_weights[:, None], event.embeddings[SHORT_TERM_COLUMNS])
        sums = sums.addcmul_((self.eviction_weights @ evicted_masks)[:, None], evicted_embeddings)
        return sums.view(self.size, -1)

    @property
    def short_term_dim(self) -> int:
        return 3 * self.sum_count

    @property
    def item_dependent_indices(self) -> Sequence[int]:
        return range(2 * self.sum_count)

    def compute_short_term_features(self, values: Tensor) -> Tensor:
        """Return each sum's squared norm, item bias and total weight. None of them has a direction in item space."""
        # Matrix products select the columns, because ONNX Runtime would copy every slice.
        squared_norms = self.norm_selector @ (values * values)
        item_biases, total_weights = (self.column_selector @ values).chunk(2)
        return torch.cat([squared_norms, item_biases, total_weights.clamp(max=1)])


class ProfileBlock(FeatureBlock):
    """Means over the whole history, shrunk towards zero by `config.prior_event_count`.

    The layout is the mean of the items' PROFILE_COLUMNS under three weightings (all events, the positives, and the
    positives minus the log's positive rate), then the frequency of each class, and last the weight of the prior.
    """

    WEIGHTING_COUNT = 3

    depends_on_items = False
    """The networks read only the weight of the prior as a short-term feature."""

    class_weights: Tensor
    """`(WEIGHTING_COUNT, classes)`"""
    class_indicators: Tensor
    """`(classes + 1, classes)` one-hot columns. The last row, for the weight of the prior, is zero."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        class_count = len(observer.classes)
        self.embedding_size = self.WEIGHTING_COUNT * observer.profile_column_count
        self.size = self.embedding_size + class_count + 1
        self.prior_event_count = observer.config.prior_event_count
        class_masks = _build_class_masks(observer)
        positive_rate = observer.log_statistics.get_positive_rate(observer.classes)
        residuals = 2 * (class_masks[1] - positive_rate)
        self.register_constant("class_weights", torch.vstack([class_masks, residuals]))
        self.register_constant("class_indicators", torch.eye(class_count + 1, class_count))

    def compute_sums(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        """Return `(..., users, size - 1)`. Column 0 is the event count, as PROFILE_COLUMNS starts with a constant."""
        weights = self.class_weights.index_select(1, histories.feedback)
        embedding_sums = histories.sum_rows(observer.item_embeddings, histories.items, weights, columns=PROFILE_COLUMNS)
        class_counts = histories.sum_rows(self.class_indicators[:-1], histories.feedback)
        return torch.cat([embedding_sums.transpose(-1, -2), class_counts.transpose(-1, -2)], -1)

    def compute_means(self, sums: Tensor) -> Tensor:
        """From `(users, size - 1)` sums to `(users, size)` values."""
        event_counts = sums[:, :1]
        return pad(sums, (0, 1), value=self.prior_event_count) / (event_counts + self.prior_event_count)

    def encode_histories(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        return self.compute_means(self.compute_sums(observer, histories)).T

    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        prior_weight = self.get_prior_weight(values)
        # This equals 1 / (event_count + prior_event_count + 1).
        step_size = prior_weight / (prior_weight + self.prior_event_count)
        weights = self.class_weights.index_select(1, event.feedback) * step_size
        indicators = self.class_indicators.index_select(1, event.feedback)

        values = values.mul_(1 - step_size)
        embedding_means = values[: self.embedding_size].view(self.WEIGHTING_COUNT, observer.profile_column_count, -1)
        embedding_means = embedding_means.addcmul_(weights[:, None], event.embeddings[PROFILE_COLUMNS])
        frequencies = values[self.embedding_size :].addcmul_(indicators, step_size)
        if torch.jit.is_tracing():
            # A trace does not propagate in-place changes from a view to its base.
            return torch.cat([embedding_means.view(self.embedding_size, -1), frequencies])
        return values

    @property
    def short_term_dim(self) -> int:
        return 1

    def compute_short_term_features(self, values: Tensor) -> Tensor:
        return self.get_prior_weight(values)[None]

    def get_prior_weight(self, values: Tensor) -> Tensor:
        """Return `(users,)` `prior_event_count / (event_count + prior_event_count)`."""
        return values[self.size - 1]


def _prepend_row(row: Tensor, values: Tensor) -> Tensor:
    """Shift `values`, `(lags, users)`, by one lag, with `row` as the newest. It may do so in place."""
    if not values.is_cpu or not values.is_contiguous() or torch.jit.is_tracing():
        return torch.cat([row[None], values[:-1]])
    # torch cannot copy between overlapping ranges without a temporary, whereas a memoryview assignment is one memmove.
    array = values.numpy()
    buffer = array.reshape(-1).data
    user_count = array.shape[1]
    buffer[user_count:] = buffer[: len(buffer) - user_count]
    array[0] = row.numpy()
    return values


def _compute_positive_mask(codes: Tensor) -> Tensor:
    """Return 1.0 where a feedback code is above 0. Clamping is faster than a comparison and a cast."""
    return 2 * codes.clamp(0, 0.5)


def _build_class_masks(observer: Observer) -> Tensor:
    """Return `(2, classes)`: a row of ones, and a row that is 1 for the positive classes."""
    is_positive = torch.arange(len(observer.classes)) > observer.classes.negative
    return torch.stack([torch.ones_like(is_positive), is_positive]).float()


def _lookup_lagged_embeddings(observer: Observer, event: NextEvent, lag: int) -> Tensor:
    """Return `(SHORT_TERM_COLUMN_COUNT, users)` for the item `lag` events before the last one that precedes `event`."""
    return copy_transposed(observer.short_term_embeddings.index_select(0, event.previous.get_item_at_lag(lag)))
