"""The input of a feature block's batch form: histories, behind a few reductions.

Blocks are written once against `HistoryBatch`. `PrefixBatch` implements it for the many overlapping prefixes of
training, and `SingleHistory` for serving and the ONNX export.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor
from torch.nn.functional import pad

from recsimu.data.vocabulary import Histories
from recsimu.features.segment_ops import Segments

ALL_COLUMNS = slice(None)
EVENT_CHUNK_SIZE = 6000
"""The number of events whose embeddings fit in the CPU cache."""


def compute_feedback_codes[Array: (Tensor, np.ndarray)](feedback: Array, negative_class: int) -> Array:
    """Map float32 class indices to codes: -0.5 for the negative class, 0.5 for the next, and so on. 0 is no event."""
    return feedback - (negative_class + 0.5)


class SideInputs(NamedTuple):
    """What is known about a request besides its history."""

    next_context: Tensor
    """`(users, columns)` tokens."""
    user_features: Tensor
    """`(users, user_feature_dim)`"""


class HistoryBatch(ABC):
    """A batch of histories, any of which may be empty."""

    side: SideInputs
    """Set only in a fit with context or user features."""

    @property
    @abstractmethod
    def recent_items(self) -> Tensor:
        """`(window_length, users)` item indices, newest first. 0 for no event or an unknown item."""

    @property
    @abstractmethod
    def recent_codes(self) -> Tensor:
        """`(window_length, users)` feedback codes, newest first: above 0 for a positive, and 0 for no event."""

    @property
    @abstractmethod
    def items(self) -> Tensor:
        """`(events,)` item indices of all users. Use them elementwise, and reduce the result with `sum_rows`."""

    @property
    @abstractmethod
    def feedback(self) -> Tensor:
        """`(events,)` class indices, aligned with `items`."""

    @property
    @abstractmethod
    def context(self) -> Tensor:
        """`(events, columns)` tokens, aligned with `items`, for `Observer.embed_context`."""

    def sum_events(self, values: Tensor, weights: Tensor, *, decay: float = 1.0, max_age: int | None = None) -> Tensor:
        """Like `sum_rows`, for `values` with one row for each event."""
        # Unlike `arange`, this traces to any number of events.
        indices = torch.ones_like(self.items).cumsum(0) - 1
        return self.sum_rows(values.contiguous(), indices, weights, decay=decay, max_age=max_age)

    @abstractmethod
    def sum_rows(
        self,
        table: Tensor,
        indices: Tensor,
        weights: Tensor | None = None,
        *,
        columns: slice = ALL_COLUMNS,
        decay: float = 1.0,
        max_age: int | None = None,
    ) -> Tensor:
        """Sum `weights * decay**age * table[indices, columns]` over each whole history. The last event has age 0.

        Args:
            table: `(rows, columns)`, such as the item embeddings.
            indices: `(events,)` rows of `table`, such as `self.items`.
            weights: `(sums, events)`. By default, there is one sum with unit weights.
            columns: The columns of `table` to keep.
            decay: The decay per event.
            max_age: The age beyond which an event need not decay further, to avoid slow subnormal floats.

        Returns:
            `(sums * columns, users)`
        """

    @abstractmethod
    def apply_sliding_window(self, function: Callable[[Tensor], Tensor], lag_count: int) -> Tensor:
        """Return an `(events,)` value that depends on each event's item and the `lag_count` items before it.

        `function` maps consecutive item indices, `(lag_count + length,)`, to a value for each of the last `length`.
        The items before a user's first event are 0.
        """


class PrefixBatch(HistoryBatch):
    """The flat events `starts[i]:ends[i]` of `histories`, for each `i`.

    `ends` may have leading dimensions, which `sum_rows` keeps. The recent items and codes need it to have none.
    """

    def __init__(
        self,
        histories: Histories,
        starts: np.ndarray,
        ends: np.ndarray,
        *,
        device: torch.device,
        window_length: int = 0,
        negative_class: int = 0,
    ) -> None:
        self._histories = histories
        self._ends = ends
        self._lengths = ends - starts
        self._device = device
        self._window_length = window_length
        self._negative_class = negative_class
        self._segments = Segments(starts, ends, device)

    @cached_property
    def recent_items(self) -> Tensor:
        return self._gather_recent(self._histories.item, np.int64)

    @cached_property
    def recent_codes(self) -> Tensor:
        codes = compute_feedback_codes(self._histories.feedback.astype(np.float32), self._negative_class)
        return self._gather_recent(codes, np.float32)

    @cached_property
    def items(self) -> Tensor:
        return self._to_tensor(self._histories.item[self._segments.events].astype(np.int64))

    @cached_property
    def feedback(self) -> Tensor:
        return self._to_tensor(self._histories.feedback[self._segments.events].astype(np.int64))

    @cached_property
    def context(self) -> Tensor:
        if self._histories.context is None:
            return self.items.new_zeros(len(self.items), 1)
        return self._to_tensor(self._histories.context[self._segments.events].astype(np.int64))

    def sum_rows(
        self,
        table: Tensor,
        indices: Tensor,
        weights: Tensor | None = None,
        *,
        columns: slice = ALL_COLUMNS,
        decay: float = 1.0,
        max_age: int | None = None,
    ) -> Tensor:
        segments = self._segments
        if decay != 1:
            # Ages count from the end of the segment. The prefix scan applies the rest of the decay.
            ages = np.repeat(segments.starts + segments.lengths - 1, segments.lengths) - np.arange(len(indices))
            max_age = int(segments.lengths.max()) if max_age is None else max_age
            powers = decay ** np.arange(max_age + 1, dtype=np.float32)
            decay_weights = self._to_tensor(powers.take(ages, mode="clip"))[None]
            weights = decay_weights if weights is None else weights * decay_weights
        if weights is None:
            sums = segments.sum_segments(table, indices)[:, columns]
        else:
            sums = torch.cat([segments.sum_segments(table, indices, row)[:, columns] for row in weights], 1)
        return segments.compute_prefix_sums(sums, decay).mT

    def apply_sliding_window(self, function: Callable[[Tensor], Tensor], lag_count: int) -> Tensor:
        segments = self._segments
        # Each user's events follow `lag_count` padding items, so that no window spans two users.
        user_indices = np.repeat(segments.is_user_start.cumsum() - 1, segments.lengths)
        positions = self._to_tensor(np.arange(len(self.items)) + lag_count * user_indices)
        padded_items = self.items.new_zeros(len(self.items) + lag_count * int(segments.is_user_start.sum()) + 1)
        padded_items[lag_count:].scatter_(0, positions, self.items)
        chunk_starts = range(0, len(padded_items) - lag_count, EVENT_CHUNK_SIZE)
        values = [function(padded_items[start : start + EVENT_CHUNK_SIZE + lag_count]) for start in chunk_starts]
        return torch.cat(values).index_select(0, positions)

    def _gather_recent(self, values: np.ndarray, dtype: type) -> Tensor:
        """From one value for each flat event to `(window_length, users)`, newest first and padded with 0."""
        length = self._window_length
        reversed_values = np.concatenate([values[::-1], np.zeros(length, dtype)], dtype=dtype)
        windows = sliding_window_view(reversed_values, length)[len(values) - self._ends]
        # Row r of this triangular matrix has r leading ones.
        windows *= np.tri(length + 1, length, -1, dtype).take(np.minimum(self._lengths, length), 0)
        return self._to_tensor(windows).T

    def _to_tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=self._device)


class SingleHistory(HistoryBatch):
    """One history as two `(events,)` tensors, oldest first. A trace of it accepts any length, including 0."""

    def __init__(
        self, items: Tensor, feedback: Tensor, context: Tensor | None = None, *, window_length: int, negative_class: int
    ) -> None:
        # Leading padding events fill the window of a short history, and keep every reduction non-empty.
        padding = (window_length, 0)
        self._window_length = window_length
        self._items = pad(items, padding)
        self._feedback = pad(feedback, padding)
        self._codes = pad(compute_feedback_codes(feedback.float(), negative_class), padding)
        self._context = context
        self._event_mask = (self._codes != 0).float()

    @cached_property
    def recent_items(self) -> Tensor:
        return self._items[-self._window_length :].flip(0)[:, None]

    @cached_property
    def recent_codes(self) -> Tensor:
        return self._codes[-self._window_length :].flip(0)[:, None]

    @property
    def items(self) -> Tensor:
        return self._items

    @property
    def feedback(self) -> Tensor:
        return self._feedback

    @cached_property
    def context(self) -> Tensor:
        if self._context is None:
            return torch.zeros_like(self._items)[:, None]
        return pad(self._context, (0, 0, self._window_length, 0))

    def sum_rows(
        self,
        table: Tensor,
        indices: Tensor,
        weights: Tensor | None = None,
        *,
        columns: slice = ALL_COLUMNS,
        decay: float = 1.0,
        max_age: int | None = None,
    ) -> Tensor:
        weights = self._event_mask[None] if weights is None else weights * self._event_mask
        if decay != 1:
            ages = torch.ones_like(self._event_mask).cumsum(0).flip(0) - 1
            weights = weights * decay ** (ages if max_age is None else ages.clamp(max=max_age))
        return (weights @ table.index_select(0, indices)[:, columns]).view(-1, 1)

    def apply_sliding_window(self, function: Callable[[Tensor], Tensor], lag_count: int) -> Tensor:
        return function(pad(self._items, (lag_count, 0)))
