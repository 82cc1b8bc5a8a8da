"""The multi-key sort and the operations on runs."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from recsimu.ingest.sorting import argsort_by_keys, compute_group_minimum, find_ties

KEY_STRATEGY = st.sampled_from([-(2**63), -1, 0, 1, 2**40, 2**63 - 1])


@settings(max_examples=50, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(KEY_STRATEGY, KEY_STRATEGY, KEY_STRATEGY), min_size=1, max_size=40))
def test_argsort_by_keys_equals_lexsort(rows):
    keys = np.array(rows).T
    assert argsort_by_keys(*keys).tolist() == np.lexsort(keys[::-1]).tolist()


def test_find_ties_requires_equality_in_every_key():
    tied_indices, run_ids = find_ties(np.array([1, 1, 1, 2, 2]), np.array([5, 5, 6, 6, 6]))
    assert tied_indices.tolist() == [0, 1, 3, 4]
    assert run_ids.tolist() == [1, 1, 2, 2]


def test_group_minimum_is_broadcast_to_unsorted_rows():
    assert compute_group_minimum(np.array([4, 9, 2, 7]), np.array([1, 0, 1, 0])).tolist() == [2, 7, 2, 7]
