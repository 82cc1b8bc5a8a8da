"""Weighted sums of embedding rows over many events."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding, embedding_bag

MIN_SCAN_WEIGHT = 1e-7
"""The prefix scan stops once every remaining segment has a weight below float32's precision."""


class Segments:
    """Flat events, split at the start and the end of every prefix, so that overlapping prefixes read each event once.

    Prefix `i` is the events `starts[i]:ends[..., i]`. Prefixes of the same user have the same start.
    """

    def __init__(self, starts: np.ndarray, ends: np.ndarray, device: torch.device) -> None:
        self.device = device
        self.events = slice(starts.min(), ends.max())
        """The range of flat events that the segments cover. All other indices are relative to it."""
        starts = starts - self.events.start
        ends = ends - self.events.start

        is_boundary = np.zeros(ends.max() + 1, bool)
        is_boundary[starts] = True
        is_boundary[ends] = True
        segment_indices = is_boundary.cumsum() - 1
        self.starts = np.flatnonzero(is_boundary)
        self.lengths = np.diff(self.starts, append=self.starts[-1])
        self.is_user_start = np.bincount(segment_indices[starts], minlength=len(self.starts)) > 0

        # The last segment has no events, and represents every empty prefix.
        empty_segment = len(self.starts) - 1
        self.is_user_start[empty_segment] = True
        self.last_segments = np.where(ends > starts, segment_indices[ends] - 1, empty_segment)

    def sum_segments(self, table: Tensor, indices: Tensor, weights: Tensor | None = None) -> Tensor:
        """Sum `weights * table[indices]` within each segment: from `(events,)` to `(segments, columns)`."""
        offsets = torch.as_tensor(self.starts, device=self.device)
        return embedding_bag(indices, table, offsets, mode="sum", per_sample_weights=weights)

    def compute_prefix_sums(self, sums: Tensor, decay: float = 1.0) -> Tensor:
        """Accumulate `sums`, `(segments, columns)`, into `(*ends.shape, columns)`, with `decay` per event."""
        carry_weights = np.where(self.is_user_start, 0, decay**self.lengths).astype(np.float32)
        stride = 1
        # A Hillis-Steele scan. The zero weight of a user's first segment keeps out the previous user's.
        while carry_weights.max() > MIN_SCAN_WEIGHT:
            weights = torch.as_tensor(carry_weights[stride:, None], device=self.device)
            next_sums = torch.empty_like(sums)
            next_sums[:stride] = sums[:stride]
            torch.addcmul(sums[stride:], weights, sums[:-stride], out=next_sums[stride:])
            sums = next_sums
            carry_weights[stride:] = carry_weights[stride:] * carry_weights[:-stride]
            stride *= 2
        return embedding(torch.as_tensor(self.last_segments, device=self.device), sums)


def sum_weighted_rows(table: Tensor, items: Tensor, weights: Tensor) -> list[Tensor]:
    """Sum `table[items]`, with `items` `(users, lags)`, by each of `weights`, `(sums, users, lags)`.

    Each element of the result is `(users, columns)`.
    """
    # For one user an embedding bag is no faster, and in ONNX it becomes a slow loop.
    if len(items) == 1:
        return list(weights @ embedding(items[0], table))
    if torch.jit.is_tracing():
        return list((weights.transpose(0, 1) @ embedding(items, table)).unbind(1))
    return [embedding_bag(items, table, mode="sum", per_sample_weights=sum_weights) for sum_weights in weights]
