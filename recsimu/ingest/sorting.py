"""Sorting by several integer keys, and operations on the resulting runs of equal keys."""

import numpy as np


def argsort_by_keys(*keys: np.ndarray) -> np.ndarray:
    """Return the indices that sort the rows stably by `keys`, most significant key first.

    NumPy's integer `sort` is many times faster than its `argsort`. The keys' leading bits and the row index are
    therefore packed into one uint64, and only the rows that still tie are sorted again by the bits that did not fit.
    """
    row_count = len(keys[0])
    if row_count < 2:
        return np.arange(row_count)
    index_bits = (row_count - 1).bit_length()
    free_bits = 64 - index_bits
    packed = np.zeros(row_count, np.uint64)
    remaining_keys = list(keys)
    while remaining_keys and free_bits:
        key = remaining_keys.pop(0)
        minimum = int(key.min())
        key_bits = (int(key.max()) - minimum).bit_length()
        key = np.subtract(key, minimum, dtype=np.int64).view(np.uint64)
        if (overflow_bits := key_bits - free_bits) > 0:
            remaining_keys.insert(0, _extract_low_bits(key, overflow_bits))
            key >>= np.uint64(overflow_bits)
            key_bits = free_bits
        packed <<= np.uint64(key_bits)
        packed |= key
        free_bits -= key_bits
    packed <<= np.uint64(index_bits)
    packed |= np.arange(row_count, dtype=np.uint64)
    packed.sort()
    order = _extract_low_bits(packed, index_bits)
    if remaining_keys:
        packed >>= np.uint64(index_bits)
        tied_indices, run_ids = find_ties(packed)
        tied_rows = order[tied_indices]
        order[tied_indices] = tied_rows[argsort_by_keys(run_ids, *(key[tied_rows] for key in remaining_keys))]
    return order


def _extract_low_bits(values: np.ndarray, bit_count: int) -> np.ndarray:
    return (values & np.uint64((1 << bit_count) - 1)).view(np.int64)


def pack_pairs(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    """Pack two non-negative 32-bit keys into one int64 key that sorts by `high`, then by `low`."""
    return high.astype(np.int64) << 32 | low


def unpack_pairs(pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Invert `pack_pairs`."""
    return np.divmod(pairs, 1 << 32)


def is_sorted(primary_key: np.ndarray, secondary_key: np.ndarray) -> bool:
    """Return whether the rows are sorted by the two keys."""
    primary_increases = primary_key[1:] > primary_key[:-1]
    primary_ties = primary_key[1:] == primary_key[:-1]
    return bool((primary_increases | (primary_ties & (secondary_key[1:] >= secondary_key[:-1]))).all())


def find_run_starts(*keys: np.ndarray) -> np.ndarray:
    """Return the mask of the rows that differ from the previous row in any key."""
    is_start = np.zeros(len(keys[0]), bool)
    is_start[:1] = True
    for key in keys:
        is_start[1:] |= key[1:] != key[:-1]
    return is_start


def find_run_ends(is_start: np.ndarray) -> np.ndarray:
    """Convert the mask of the first row of each run to the mask of the last row."""
    return np.roll(is_start, -1)


def compute_run_start_indices(is_start: np.ndarray) -> np.ndarray:
    """Return, for each row, the index of the first row of its run."""
    return np.maximum.accumulate(np.where(is_start, np.arange(len(is_start)), 0))


def find_ties(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the rows that equal an adjacent row in every key, and an increasing run id for each."""
    is_start = find_run_starts(*keys)
    tied_indices = np.flatnonzero(~(is_start & find_run_ends(is_start)))
    return tied_indices, np.cumsum(is_start[tied_indices])


def compute_group_minimum(values: np.ndarray, *group_keys: np.ndarray) -> np.ndarray:
    """Return, for each row, the minimum of `values` over the rows with the same `group_keys`."""
    order = argsort_by_keys(*group_keys)
    is_start = find_run_starts(*(key[order] for key in group_keys))
    group_minimums = np.minimum.reduceat(values[order], np.flatnonzero(is_start))
    row_minimums = np.empty_like(values)
    row_minimums[order] = group_minimums[np.cumsum(is_start) - 1]
    return row_minimums


def compute_dense_ranks(values: np.ndarray) -> np.ndarray:
    """Return the index of each value among the sorted distinct values."""
    return np.unique(values, return_inverse=True)[1]
