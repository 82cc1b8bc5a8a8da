"""Training, validation and prediction cover the same events for every division of the users into chunks."""

from dataclasses import replace
from functools import cache
from itertools import islice
from unittest.mock import patch

import numpy as np
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from simulators import get_simulator

from recsimu.training import batches
from recsimu.training.dataset import RESERVED_FOLD, VALIDATION_FOLD, prepare_dataset
from recsimu.worlds.catalog import WORLDS

SEEDS = st.integers(0, 1000)
CHUNK_SIZES = st.integers(1, 600)


@cache
def create_log(seed):
    """Many users have so few events that a chunk of them has none in a given fold."""
    lengths = np.random.default_rng(seed).choice([1, 2, 3, 40], 40)
    lengths[:8] = 40
    return WORLDS["shop"](seed=0, items=100).log(40, steps=40).select_users(np.arange(40), lengths)


def list_events(event_batches):
    columns = (torch.stack([batch.user, batch.item, batch.feedback], 1) for batch in event_batches)
    return sorted(torch.cat(list(columns)).tolist())


def list_expected_events(dataset, mask):
    histories = dataset.histories
    return sorted(np.stack([histories.get_event_users(), histories.item, histories.feedback], 1)[mask].tolist())


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=SEEDS, chunk_size=CHUNK_SIZES, validation=st.sampled_from([0.0, 0.1]))
@example(seed=0, chunk_size=1, validation=0.1)
def test_training_and_validation_yield_each_event_once(seed, chunk_size, validation):
    dataset = prepare_dataset(create_log(seed), validation=validation)
    loader = batches.BatchLoader(dataset, 5, torch.device("cpu"), seed)
    folds = np.unique(dataset.fold[dataset.fold > RESERVED_FOLD])
    first_fold = dataset.fold == folds[0]
    with patch.object(batches, "CHUNK_EVENTS", chunk_size):
        # A batch of the first fold's size is one epoch of that fold; the other folds only have to yield.
        training_batches = list(islice(loader.iterate_training(int(first_fold.sum())), len(folds)))
        validation_batches = list(loader.iterate_validation())
    assert list_events(training_batches[:1]) == list_expected_events(dataset, first_fold)
    if validation:
        assert list_events(validation_batches) == list_expected_events(dataset, dataset.fold == VALIDATION_FOLD)
    else:
        assert validation_batches == []


@settings(max_examples=10, deadline=None, derandomize=True)
@given(seed=SEEDS, chunk_size=CHUNK_SIZES, fraction=st.sampled_from([0.0, 0.01, 1.0]))
@example(seed=0, chunk_size=1, fraction=0.01)
def test_predictions_do_not_depend_on_chunks_or_on_the_event_mask(seed, chunk_size, fraction):
    simulator, log = get_simulator("repeats"), create_log(seed)
    mask = np.random.default_rng(seed).random(log.events) < fraction
    expected = simulator.predict_proba(log)[mask]
    with patch.object(batches, "CHUNK_EVENTS", chunk_size):
        np.testing.assert_allclose(simulator.predict_proba(log, mask), expected, atol=1e-5)
        torch.testing.assert_close(replace(simulator).profiles, simulator.profiles)
