"""The blocks and the closed-form fits of context and user features."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from context_logs import get_context_log, get_context_simulator

import recsimu
from recsimu.features.context_table import RATE_EFFECT_COLUMN, fit_context_tables
from recsimu.features.item_embeddings import Events, ItemEstimator
from recsimu.training.batches import BatchLoader
from recsimu.training.dataset import prepare_dataset

TOLERANCE = {"atol": 2e-5, "rtol": 1e-5}


def test_batch_single_and_updated_observations_agree():
    simulator = get_context_simulator()
    observer = simulator.observer
    histories = simulator.initial_states.histories
    users = np.arange(5)
    lengths = np.array([0, 1, 5, 20, 30])
    state = observer.observe(histories, users, histories.offsets[users] + lengths).state
    for step in range(9):
        events = histories.offsets[users] + lengths + step
        observer.update_state_(
            state, *map(observer.to_index_tensor, (histories.item[events], histories.feedback[events]))
        )
        observer.set_context_(state, histories.context[events + 1])
    prefixes = histories.select_users(users, lengths + 9)
    torch.testing.assert_close(state, observer.observe(prefixes).state, **TOLERANCE)
    single_states = [observer.observe_histories(prefixes.select_users(users[[user]])).state for user in users]
    torch.testing.assert_close(state, torch.cat(single_states, 1), **TOLERANCE)
    assert state[observer.side_inputs].abs().amax(0).min() >= 1
    torch.testing.assert_close(simulator.profiles[:5].T, observer.observe(histories, users).profile, **TOLERANCE)


def test_item_effects_exclude_the_base_rate_of_the_context():
    # All items are equally good, but the first ten are mostly shown in the context with a high rate.
    rng = np.random.default_rng(0)
    items = rng.integers(1, 21, 40_000)
    is_high = rng.random(len(items)) < np.where(items <= 10, 0.9, 0.1)
    feedback = (rng.random(len(items)) < np.where(is_high, 0.6, 0.1)).astype(np.int8)
    context = 1 + is_high[:, None].astype(np.int16)
    events = Events(rng.integers(200, size=len(items)), items, feedback, np.zeros_like(feedback), None, context)
    classes = get_context_log().classes

    def compute_item_gap(events):
        item_bias = ItemEstimator(21, classes, None).estimate_items(events).statistics[:, 0]
        return item_bias[1:11].mean() - item_bias[11:].mean()

    assert compute_item_gap(replace(events, context=None)) == pytest.approx(0.4, abs=0.02)
    assert compute_item_gap(events) == pytest.approx(0, abs=0.02)
    (table,) = fit_context_tables(events, [], classes, token_count=3)
    assert table[:, RATE_EFFECT_COLUMN] == pytest.approx([0, -0.25, 0.25], abs=0.01)


def test_training_vector_of_a_user_does_not_leak_their_feedback():
    # Ten users share each value, and it says nothing about their click rates.
    rng = np.random.default_rng(0)
    users = np.arange(2000).repeat(10)
    rates = rng.random(2000)
    columns = {"user": users, "item": rng.integers(50, size=len(users)), "click": rng.random(len(users)) < rates[users]}
    table = recsimu.read_users({"user": np.arange(2000), "city": [f"c{city}" for city in rng.permutation(2000) // 10]})
    log = recsimu.read_log(columns).with_user_features(table)
    dataset = prepare_dataset(log, validation=0.0)

    def compute_max_correlation(vectors):
        return np.abs(np.corrcoef(rates[log.user_ids.cast("int64").to_numpy()], vectors[:, :2].T)[0, 1:]).max()

    assert compute_max_correlation(dataset.histories.user_features) < 0.1
    assert compute_max_correlation(dataset.vocabulary.encode_log(log).user_features) > 0.15


def test_dropout_hides_inputs_in_training_but_not_in_validation():
    loader = BatchLoader(prepare_dataset(get_context_log()), n=5, device=torch.device("cpu"), seed=0)
    observer = loader.observers[0]

    def compute_hidden_fractions(batches):
        state = torch.cat([batch.state_batch.state for batch in batches], 1)
        return [(state[rows] == 0).all(0).float().mean().item() for rows in (observer.user_features, observer.context)]

    batches = loader.iterate_training(1000)
    assert compute_hidden_fractions([next(batches) for _ in range(8)]) == pytest.approx([0.1, 0.05], abs=0.02)
    assert compute_hidden_fractions(list(loader.iterate_validation())) == [0, 0]
