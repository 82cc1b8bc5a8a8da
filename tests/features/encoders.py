"""Small observers and random histories for the encoder's tests."""

import numpy as np
import torch

from recsimu.data.log import FeedbackLabels, lengths_to_offsets
from recsimu.data.log_statistics import LogStatistics
from recsimu.data.vocabulary import PADDING_INDEX, Histories
from recsimu.features.config import EncoderConfig
from recsimu.features.embedding_layout import CONSTANT_COLUMN, UNIT_EMBEDDING
from recsimu.features.observer import Observer

CLASSES = FeedbackLabels(("hide", "skip", "click", "purchase"), (-1, 0, 1, 2), negative=1)
HIDE, SKIP, CLICK, PURCHASE = range(len(CLASSES))
ITEM_COUNT = 30
FATIGUE_CLIP_LIMIT = 0.1


def create_observer(n=20, slate_size=1, **config):
    table = torch.randn(ITEM_COUNT, 37, generator=torch.Generator().manual_seed(0)) / 2
    table[:, UNIT_EMBEDDING] /= table[:, UNIT_EMBEDDING].norm(dim=1, keepdim=True)
    table[:, CONSTANT_COLUMN] = 1
    table[PADDING_INDEX, UNIT_EMBEDDING] = 0
    log_statistics = LogStatistics(
        class_frequencies=(0.1, 0.6, 0.2, 0.1),
        fatigue_clip_limits=(FATIGUE_CLIP_LIMIT,) * 4,
        history_length_p99=100,
        slate_size=slate_size,
    )
    return Observer(table, CLASSES, n, log_statistics, EncoderConfig(**config))


def build_histories(*histories):
    """Each history is a list of (item index, class index) pairs."""
    events = np.array([event for history in histories for event in history], np.int64).reshape(-1, 2)
    return Histories(lengths_to_offsets(np.array([len(history) for history in histories])), *events.T)


def sample_histories(lengths, seed):
    """Few distinct items, including the unknown one, so that repeats and runs of similar items are frequent."""
    rng = np.random.default_rng(seed)
    event_count = sum(lengths)
    return Histories(
        offsets=lengths_to_offsets(np.array(lengths)),
        item=rng.integers(rng.integers(2, ITEM_COUNT + 1), size=event_count).astype(np.int32),
        feedback=rng.choice(len(CLASSES), event_count, p=rng.dirichlet([0.5] * len(CLASSES))).astype(np.int8),
    )
