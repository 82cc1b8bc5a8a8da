"""Lockout features: whether a candidate's kind of item recently crossed a threshold, and how near it is to one.

Decayed sums blur a sharp threshold, and forget a long lockout. These features read the history window exactly, for the
one `LockoutRule` that `lockout_search` found in the log. The networks learn the size of the effect.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from recsimu.features.config import LockoutRule
from recsimu.features.embedding_layout import SHORT_TERM_COLUMN_COUNT, UNIT_EMBEDDING_DIM
from recsimu.features.state_batch import StateBatch

LOCKOUT_FEATURE_COUNT = 4


class LockoutEncoder(nn.Module):
    window_selector: Tensor
    """`(lags, duration + 1)` counts the window that ends at each lag, and then the window of the next event."""
    remaining_fractions: Tensor
    """`(duration,)` the part of a lockout that remains if it started at each lag."""

    def __init__(self, rule: LockoutRule) -> None:
        super().__init__()
        self.rule = rule
        window_ends = torch.tensor([*range(rule.duration), -1])
        offsets = torch.arange(rule.lag_count)[:, None] - window_ends
        self.register_buffer("window_selector", ((offsets >= 0) & (offsets < rule.window)).float(), persistent=False)
        self.register_buffer("remaining_fractions", 1 - window_ends[:-1] / rule.duration, persistent=False)

    def forward(self, state_batch: StateBatch, unit_embeddings: Tensor) -> Tensor:
        """From `(UNIT_EMBEDDING_DIM, candidates, users)` to `(LOCKOUT_FEATURE_COUNT, candidates, users)`.

        The features are: locked or not, the remaining fraction of the lockout, the fraction of the threshold that the
        next event's window already holds, and whether that event would reach it.
        """
        rule = self.rule
        items = state_batch.get_recent_items(rule.lag_count)
        if rule.counts_positives:
            # The padding item is similar to nothing.
            items = items * (state_batch.codes[: rule.lag_count] > 0)
        recent_embeddings = embedding(items.T, state_batch.observer.short_term_embeddings)
        queries = pad(unit_embeddings.permute(2, 1, 0), (0, SHORT_TERM_COLUMN_COUNT - UNIT_EMBEDDING_DIM))
        matches = ((queries @ recent_embeddings.transpose(1, 2)) > rule.min_similarity).float()
        window_counts, next_counts = (matches @ self.window_selector).split([rule.duration, 1], 2)
        triggers = (window_counts - (rule.threshold - 1)).relu().minimum(matches[..., : rule.duration])
        remaining = (triggers * self.remaining_fractions).amax(2).T
        next_counts = next_counts[..., 0].T.clamp(max=rule.threshold)
        is_critical = (next_counts - (rule.threshold - 2)).clamp(0, 1)
        return torch.stack([remaining.ceil(), remaining, next_counts / rule.threshold, is_critical])
