"""Vectorized membership queries on the items of the logged histories."""

import numpy as np

from recsimu.data.vocabulary import Histories

MAX_BLOOM_FILTER_SIZE = 1 << 26
BLOOM_FILTER_ENTRIES_PER_EVENT = 16


class SeenItemIndex:
    def __init__(self, histories: Histories, item_count: int) -> None:
        self._item_count = item_count
        self._event_count = np.int64(len(histories.item))
        self._offsets = histories.offsets
        # Sorted by item and then by event index, so that a user's impressions of an item are contiguous.
        self._keys = histories.item * self._event_count + np.arange(self._event_count)
        self._keys.sort()
        # A Bloom filter with one hash rejects most absent pairs before the binary search.
        min_size = min(len(histories) * item_count, BLOOM_FILTER_ENTRIES_PER_EVENT * len(histories.item))
        self._bloom_filter = np.zeros(min(1 << min_size.bit_length(), MAX_BLOOM_FILTER_SIZE), bool)
        self._bloom_filter[self._hash_pairs(histories.get_event_users(), histories.item)] = True

    def contains_in_prefix(self, users: np.ndarray, lengths: np.ndarray, items: np.ndarray) -> np.ndarray:
        """Return whether each of `items`, (candidates, users), is among its user's first `lengths` events."""
        is_seen = self._bloom_filter[self._hash_pairs(users, items)]
        rows, columns = np.nonzero(is_seen)
        first_keys = items[rows, columns] * self._event_count + self._offsets[users[columns]]
        next_keys = self._keys.take(np.searchsorted(self._keys, first_keys), mode="clip")
        is_seen[rows, columns] = (next_keys >= first_keys) & (next_keys < first_keys + lengths[columns])
        return is_seen

    def _hash_pairs(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        return (users * self._item_count + items) & (len(self._bloom_filter) - 1)


def count_pair_impressions(histories: Histories, item_count: int) -> np.ndarray:
    """Return the number of events of each distinct (user, item) pair."""
    return np.unique(histories.get_event_users() * item_count + histories.item, return_counts=True)[1]
