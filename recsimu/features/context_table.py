"""The context table: a frozen row for each token. The vector of a context is the sum of its tokens' rows.

an indicator for each of the most frequent tokens, in descending order | logit effect | effect on the positive rate
"""

from collections.abc import Sequence
from itertools import chain

import numpy as np
from scipy.special import logit

from recsimu.data.context import UNKNOWN_TOKEN
from recsimu.data.log import FeedbackLabels
from recsimu.features.item_embeddings import Events, fit_context_effects

MAX_INDICATORS = 48
"""The other tokens are represented by their effects alone."""
INDICATOR_COLUMNS = slice(0, -2)
LOGIT_EFFECT_COLUMN = -2
RATE_EFFECT_COLUMN = -1
LOGIT_EFFECT_SCALE = 0.5
MIN_RELATIVE_RATE = 0.02
"""A token's positive rate, and its complement, are at least this fraction of the log's."""


def rank_frequent_tokens(context: np.ndarray) -> np.ndarray:
    """Return the tokens of `context`, `(events, columns)`, that get an indicator, most frequent first."""
    counts = np.bincount(context.ravel())
    counts[UNKNOWN_TOKEN] = 0
    return np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MAX_INDICATORS)]


def fit_context_tables(
    events: Events, folds: Sequence[np.ndarray], classes: FeedbackLabels, token_count: int
) -> np.ndarray:
    """Return `(1 + folds, token_count, indicators + 2)`: from all events, then without each mask of `folds`."""
    assert events.context is not None
    frequent_tokens = rank_frequent_tokens(events.context)
    subsets = chain([events], (events.filter_events(~fold_mask) for fold_mask in folds))
    return np.stack([_fit_table(subset, classes, frequent_tokens, token_count) for subset in subsets])


def _fit_table(events: Events, classes: FeedbackLabels, frequent_tokens: np.ndarray, token_count: int) -> np.ndarray:
    """The row of UNKNOWN_TOKEN is zero."""
    assert events.context is not None
    is_positive = events.feedback > classes.negative
    rate = is_positive.mean()
    effects = fit_context_effects(events.context, is_positive - rate, token_count)
    rates = (rate + effects).clip(MIN_RELATIVE_RATE * rate, 1 - MIN_RELATIVE_RATE * (1 - rate))
    table = np.zeros((token_count, len(frequent_tokens) + 2), np.float32)
    table[frequent_tokens, np.arange(len(frequent_tokens))] = 1
    table[:, LOGIT_EFFECT_COLUMN] = LOGIT_EFFECT_SCALE * (logit(rates) - logit(rate))
    table[:, RATE_EFFECT_COLUMN] = effects
    return table
