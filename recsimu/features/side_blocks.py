"""The feature blocks of a fit with context or user features."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsimu.features.block import FeatureBlock, NextEvent
from recsimu.features.builtin_blocks import ProfileBlock
from recsimu.features.context_table import INDICATOR_COLUMNS, RATE_EFFECT_COLUMN
from recsimu.features.embedding_layout import FACTOR_COLUMNS, FACTOR_COUNT, PROFILE_COLUMNS
from recsimu.features.history_batch import HistoryBatch

if TYPE_CHECKING:
    from recsimu.features.observer import Observer

MAX_ABS_VALUE = 4.0
"""Context vectors and user feature vectors are clipped to this magnitude."""
MAX_PREFERENCE_CONTEXTS = 4
"""The profile has separate item preferences for this many of the most frequent tokens."""
MAX_DECAYED_STEPS = 200
"""Older steps decay no further: their weight is negligible, and subnormal floats are slow."""


class UserFeaturesBlock(FeatureBlock):
    """The embedding of the user's features, then 1 if there are any. It is constant in an episode."""

    depends_on_items = False
    max_abs_value = MAX_ABS_VALUE

    upper_limits: Tensor
    """`(size, 1)`. The last value of an embedding is the number of tokens."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.size = observer.user_feature_dim
        self.register_constant("upper_limits", torch.tensor([MAX_ABS_VALUE] * (self.size - 1) + [1.0])[:, None])

    def encode_histories(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        return self.clip_vectors(histories.side.user_features.T)

    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        return values

    def clip_vectors(self, vectors: Tensor) -> Tensor:
        """`vectors` is `(size, users)`."""
        return vectors.clamp(min=-MAX_ABS_VALUE).minimum(self.upper_limits)


class ContextBlock(FeatureBlock):
    """The vector of the current context, then decayed sums of those of past events and of the positives among them.

    An event takes place in the current context, which stays until `Observer.set_context_` replaces it.
    """

    depends_on_items = False
    max_abs_value = MAX_ABS_VALUE

    decay_factors: Tensor
    """`(sum_count, 1, 1)`"""
    entry_weights: Tensor
    """`(sum_count, classes)` the weight of a new event: at each decay, that of any event and that of a positive."""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.dim = observer.context_dim
        exponent = observer.log_statistics.slate_size**-0.5
        self.decays = [decay**exponent for decay in observer.config.decays]
        self.max_age = math.ceil(MAX_DECAYED_STEPS / exponent)
        self.sum_count = 2 * len(self.decays)
        self.size = (1 + self.sum_count) * self.dim
        is_positive = torch.arange(len(observer.classes)) > observer.classes.negative
        class_masks = torch.stack([torch.ones_like(is_positive), is_positive])
        decays = torch.tensor(self.decays)[:, None, None]
        self.register_constant("decay_factors", decays.repeat_interleave(2, 0))
        self.register_constant("entry_weights", ((1 - decays) * class_masks).flatten(0, 1))

    def encode_histories(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        vectors = observer.embed_context(histories.context)
        weights = self.entry_weights.index_select(1, histories.feedback)
        sums = [
            histories.sum_events(vectors, decay_weights, decay=decay, max_age=self.max_age)
            for decay, decay_weights in zip(self.decays, weights.split(2), strict=True)
        ]
        return torch.cat([observer.embed_context(histories.side.next_context).T, *sums])

    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        current, sums = self._split_values(values)
        entry_weights = self.entry_weights.index_select(1, event.feedback)
        return torch.cat([current, (sums * self.decay_factors + entry_weights[:, None] * current).flatten(0, 1)])

    @property
    def short_term_dim(self) -> int:
        return self.dim + 3 * self.sum_count

    def compute_short_term_features(self, values: Tensor) -> Tensor:
        """Return the current context, then each sum's weight in it, weight in any known context, and rate effect."""
        current, sums = self._split_values(values)
        indicator_sums = sums[:, INDICATOR_COLUMNS]
        matching_weights = (indicator_sums * current[INDICATOR_COLUMNS]).sum(1)
        known_weights = indicator_sums.sum(1).clamp(max=1)
        return torch.cat([current, matching_weights, known_weights, sums[:, RATE_EFFECT_COLUMN]])

    def _split_values(self, values: Tensor) -> tuple[Tensor, Tensor]:
        return values[: self.dim], values[self.dim :].reshape(self.sum_count, self.dim, -1)


class ContextualProfileBlock(ProfileBlock):
    """The profile of a fit with context. A residual is relative to the positive rate of its event's context.

    Before the weight of the prior, it also has the mean of each context indicator, the same means weighted by the
    residuals, and the residual-weighted mean of the item factors in each of the most frequent contexts.
    """

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        self.positive_rate = observer.log_statistics.get_positive_rate(observer.classes)
        self.indicator_count = observer.context_dim - 2
        self.preference_count = min(self.indicator_count, MAX_PREFERENCE_CONTEXTS)
        self.context_sizes = [self.indicator_count, self.indicator_count, self.preference_count * FACTOR_COUNT]
        self.context_rows = slice(self.size - 1, self.size - 1 + sum(self.context_sizes))
        self.size += sum(self.context_sizes)

    def compute_sums(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        context = observer.embed_context(histories.context)
        weights = self._compute_weights(histories.feedback, context.T)
        preference_weights = weights[-1] * context.T[: self.preference_count]
        sums = [
            histories.sum_rows(observer.item_embeddings, histories.items, weights, columns=PROFILE_COLUMNS),
            histories.sum_rows(self.class_indicators[:-1], histories.feedback),
            histories.sum_events(context[:, INDICATOR_COLUMNS], weights[::2]),
            histories.sum_rows(observer.item_embeddings, histories.items, preference_weights, columns=FACTOR_COLUMNS),
        ]
        return torch.cat([part.transpose(-1, -2) for part in sums], -1)

    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        context = event.previous.context
        weights = self._compute_weights(event.feedback, context)
        preference_weights = weights[-1] * context[: self.preference_count]
        terms = [
            (weights[:, None] * event.embeddings[PROFILE_COLUMNS]).flatten(0, 1),
            self.class_indicators[:-1].index_select(1, event.feedback),
            (weights[::2, None] * context[INDICATOR_COLUMNS]).flatten(0, 1),
            (preference_weights[:, None] * event.embeddings[FACTOR_COLUMNS]).flatten(0, 1),
        ]
        prior_weight = self.get_prior_weight(values)
        step_size = prior_weight / (prior_weight + self.prior_event_count)
        return values + step_size * (pad(torch.cat(terms), (0, 0, 0, 1)) - values)

    def _compute_weights(self, feedback: Tensor, context: Tensor) -> Tensor:
        """From `(events,)` and `(context_dim, events)` to `(WEIGHTING_COUNT, events)`."""
        weights = self.class_weights.index_select(1, feedback)
        rate_effects = context[RATE_EFFECT_COLUMN].clamp(-self.positive_rate, 1 - self.positive_rate)
        return torch.cat([weights[:-1], weights[-1:] - 2 * rate_effects])
