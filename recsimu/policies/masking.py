"""Encoding the `exclude` and `allowed` arguments of a request as rows of the vocabulary."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from recsimu.data.log import concatenate_ranges, lengths_to_offsets
from recsimu.data.rules import is_collection
from recsimu.data.vocabulary import PADDING_INDEX, Vocabulary
from recsimu.errors import InputError
from recsimu.simulation.unknown_items import warn_of_unknown_items

ItemFilter = Iterable[str] | Iterable[Iterable[str]]
"""One collection of ids for all histories, or one collection per history."""


@dataclass(frozen=True)
class EncodedFilter:
    rows: np.ndarray
    """Rows of the vocabulary, with PADDING_INDEX for unknown ids."""
    offsets: np.ndarray | None = None
    """(histories + 1,) the bounds of each history's rows. None if `rows` applies to all histories."""

    def select_histories(self, indices: np.ndarray) -> EncodedFilter:
        if self.offsets is None:
            return self
        lengths = np.diff(self.offsets)[indices]
        return EncodedFilter(self.rows[concatenate_ranges(self.offsets[indices], lengths)], lengths_to_offsets(lengths))

    def group_histories(self) -> Iterator[tuple[np.ndarray, EncodedFilter]]:
        """Yield the indices of each group of histories with equal rows, and those rows as a shared filter."""
        assert self.offsets is not None
        groups: dict[bytes, list[int]] = {}
        for index, rows in enumerate(np.split(self.rows, self.offsets[1:-1])):
            groups.setdefault(rows.tobytes(), []).append(index)
        for row_bytes, indices in groups.items():
            yield np.array(indices), EncodedFilter(np.frombuffer(row_bytes, self.rows.dtype))

    def to_mask(self, row_count: int) -> np.ndarray:
        """Return (rows,) True for the known items of the filter."""
        mask = np.zeros(row_count, bool)
        mask[self.rows] = True
        mask[PADDING_INDEX] = False
        return mask


def encode_filter(
    vocabulary: Vocabulary, name: str, ids: ItemFilter | None, history_count: int
) -> EncodedFilter | None:
    """Validate and encode `ids`, which were passed as the parameter `name`."""
    if ids is None:
        return None
    if not is_collection(type(ids)):
        raise InputError(f"{name} takes a collection of item ids, not one string or number: got {ids!r}.")
    entries: list[Any] = list(ids)
    is_nested = _flag_collection_types(entries)
    offsets = None
    if any(is_nested):
        id_lists = [list(entry) for entry in entries] if all(is_nested) else []
        entries = list(chain.from_iterable(id_lists))
        if not id_lists or len(id_lists) != history_count or any(_flag_collection_types(entries)):
            raise InputError(f"{name} must list item ids, or hold one list for each of the {history_count} histories.")
        offsets = lengths_to_offsets(np.array([len(id_list) for id_list in id_lists]))
    rows = vocabulary.encode_items(entries)
    warn_of_unknown_items(rows, name)
    return EncodedFilter(rows, offsets)


def _flag_collection_types(entries: list[Any]) -> list[bool]:
    """Return `is_collection` of each distinct type, which is much faster than testing each entry."""
    return [is_collection(entry_type) for entry_type in set(map(type, entries))]
