"""The fatigue state: the lasting effect of runs of similar items, long after they have left the last N events.

An event's recent similarity is the dot product of its unit embedding with a weighted sum of the few before it. Each
fatigue sum is a slowly decayed sum, over the whole history, of the events' embeddings times a power of their recent
similarity. With two powers, 2 and 4, a network can represent a threshold.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from recsimu.data.vocabulary import Histories
from recsimu.features.block import FeatureBlock, NextEvent
from recsimu.features.config import DEFAULT_ENCODER_CONFIG, EncoderConfig
from recsimu.features.embedding_layout import (
    CONSTANT_COLUMN,
    SHORT_TERM_COLUMN_COUNT,
    SHORT_TERM_COLUMNS,
    UNIT_EMBEDDING,
    compute_cosine_similarity,
)
from recsimu.features.history_batch import HistoryBatch, PrefixBatch
from recsimu.features.transpose import copy_transposed

if TYPE_CHECKING:
    from recsimu.features.observer import Observer

FATIGUE_SUM_COUNT = 2
CLIP_QUANTILE = 0.999
SAMPLE_EVENT_COUNT = 50_000


class FatigueBlock(FeatureBlock):
    """The fatigue sums, with the layout `(FATIGUE_SUM_COUNT, SHORT_TERM_COLUMN_COUNT)`."""

    size = FATIGUE_SUM_COUNT * SHORT_TERM_COLUMN_COUNT

    lag_weights: Tensor
    """`(1, lags)`"""
    gains: Tensor
    """`(FATIGUE_SUM_COUNT, 1)`"""
    total_clip_limits: Tensor
    """`(FATIGUE_SUM_COUNT, 1)`"""

    def __init__(self, observer: Observer) -> None:
        super().__init__(observer)
        total_clip_limits = observer.log_statistics.fatigue_clip_limits[FATIGUE_SUM_COUNT:]
        self.register_constant("lag_weights", torch.tensor(observer.config.fatigue_lag_weights)[None])
        self.register_constant("gains", torch.tensor(observer.config.fatigue_gains)[:, None])
        self.register_constant("total_clip_limits", torch.tensor(total_clip_limits)[:, None])

    def encode_histories(self, observer: Observer, histories: HistoryBatch) -> Tensor:
        return compute_fatigue_state(observer.short_term_embeddings, histories, observer.config)

    def update_values(self, observer: Observer, values: Tensor, event: NextEvent) -> Tensor:
        config = observer.config
        recent_items = event.previous.get_recent_items(len(config.fatigue_lag_weights))
        context = self.lag_weights @ embedding(recent_items, observer.short_term_embeddings).flatten(1)
        context = copy_transposed(context.view(-1, SHORT_TERM_COLUMN_COUNT))
        similarity = (context[UNIT_EMBEDDING] * event.embeddings[UNIT_EMBEDDING]).sum(0)
        weights = _compute_event_weights(similarity, config.fatigue_decay)

        sums = values.view(FATIGUE_SUM_COUNT, SHORT_TERM_COLUMN_COUNT, -1).mul_(config.fatigue_decay)
        return sums.addcmul_(weights[:, None], event.embeddings[SHORT_TERM_COLUMNS]).view(self.size, -1)

    @property
    def short_term_dim(self) -> int:
        return FATIGUE_SUM_COUNT

    def compute_short_term_features(self, values: Tensor) -> Tensor:
        """Return each sum's total weight, clipped and scaled."""
        totals = values.unflatten(0, (FATIGUE_SUM_COUNT, SHORT_TERM_COLUMN_COUNT))[:, CONSTANT_COLUMN]
        return totals.minimum(self.total_clip_limits) * self.gains


def compute_fatigue_state(short_term_embeddings: Tensor, histories: HistoryBatch, config: EncoderConfig) -> Tensor:
    """Return `(FATIGUE_SUM_COUNT * SHORT_TERM_COLUMN_COUNT, users)`."""
    lag_count = len(config.fatigue_lag_weights)

    def compute_recent_similarity(items: Tensor) -> Tensor:
        embeddings = short_term_embeddings.index_select(0, items)
        context = embeddings[lag_count - 1 : -1] * config.fatigue_lag_weights[0]
        for lag, weight in enumerate(config.fatigue_lag_weights[1:], 2):
            context.add_(embeddings[lag_count - lag : -lag], alpha=weight)
        return compute_cosine_similarity(embeddings[lag_count:], context)

    similarity = histories.apply_sliding_window(compute_recent_similarity, lag_count)
    return histories.sum_rows(
        short_term_embeddings,
        histories.items,
        _compute_event_weights(similarity, config.fatigue_decay),
        decay=config.fatigue_decay,
        max_age=config.fatigue_max_event_age,
    )


def compute_clip_limits(
    table: np.ndarray, histories: Histories, config: EncoderConfig = DEFAULT_ENCODER_CONFIG
) -> tuple[float, ...]:
    """Return the CLIP_QUANTILE of each fatigue sum's similarity to the next logged item, then of each sum's total.

    The networks' inputs are clipped to these limits. A policy can accumulate a hundred times the fatigue of a random
    logging policy, and its value would then depend on weights that the log does not determine.
    """
    fatigue = compute_logged_fatigue(table, sample_histories(histories, config), config)
    return tuple(fatigue.quantile(CLIP_QUANTILE, 1).tolist())


def sample_histories(histories: Histories, config: EncoderConfig = DEFAULT_ENCODER_CONFIG) -> Histories:
    """Return the first events of random users, at most SAMPLE_EVENT_COUNT in all."""
    lengths = np.minimum(histories.lengths, config.fatigue_max_event_age)
    users = np.random.default_rng(0).permutation(len(histories))
    users = users[np.cumsum(lengths[users]) <= SAMPLE_EVENT_COUNT]
    return histories.select_users(users, lengths[users])


def compute_logged_fatigue(
    table: np.ndarray, sample: Histories, config: EncoderConfig = DEFAULT_ENCODER_CONFIG
) -> Tensor:
    """Return `(2 * FATIGUE_SUM_COUNT, events)`: each sum's similarity to the event's item, then each sum's total."""
    short_term_embeddings = torch.from_numpy(table[:, SHORT_TERM_COLUMNS].copy())
    prefixes = PrefixBatch(
        sample,
        starts=sample.offsets[sample.get_event_users()],
        ends=np.arange(len(sample.item)),
        device=short_term_embeddings.device,
    )
    sums = compute_fatigue_state(short_term_embeddings, prefixes, config).unflatten(0, (FATIGUE_SUM_COUNT, -1))
    similarities = (sums[:, UNIT_EMBEDDING] * short_term_embeddings[sample.item, UNIT_EMBEDDING].T).sum(1)
    return torch.cat([similarities, sums[:, CONSTANT_COLUMN]])


def _compute_event_weights(similarity: Tensor, decay: float) -> Tensor:
    """From recent similarities, `(events,)`, to weights in the fatigue sums, `(FATIGUE_SUM_COUNT, events)`."""
    square = similarity.relu().square()
    return torch.stack([square, square.square()]) * (1 - decay)
