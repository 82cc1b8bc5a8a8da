"""Every way of computing a feature block gives the same values: batch, single history, updates and ONNX."""

import io
import warnings

import numpy as np
import onnxruntime
import pytest
import torch
from encoders import create_observer, sample_histories
from scripts import load_example

from recsimu.features.block import FeatureBlock
from recsimu.features.embedding_layout import ITEM_BIAS_COLUMN
from recsimu.features.registry import BUILT_IN_BLOCKS, register_feature

EXTRA_BLOCKS = ("skip_streak", "decayed_item_bias")
BLOCK_NAMES = (*BUILT_IN_BLOCKS, *EXTRA_BLOCKS)
CUSTOM_CONFIG = {
    "window_steps": 12,
    "positive_similarity_lags": 3,
    "decays": (0.5, 0.8),
    "prior_event_count": 2,
    "fatigue_decay": 0.8,
    "fatigue_lag_weights": (0.7, 0.3),
}
OBSERVER_ARGUMENTS = {
    "default": {"n": 20},
    "n=1": {"n": 1},
    "n=64": {"n": 64},
    "slates": {"n": 5, "slate_size": 3},
    "custom config": {"n": 7, **CUSTOM_CONFIG},
}
USER_COUNT = 4
TOLERANCE = {"atol": 2e-5, "rtol": 0}


class DecayedItemBias(FeatureBlock):
    """An extra block that reads the whole history, which the example does not."""

    DECAY = 0.99
    size = 1
    max_abs_value = 200

    def encode_histories(self, observer, histories):
        columns = slice(ITEM_BIAS_COLUMN, ITEM_BIAS_COLUMN + 1)
        return histories.sum_rows(observer.item_embeddings, histories.items, columns=columns, decay=self.DECAY)

    def update_values(self, observer, values, event):
        return values * self.DECAY + event.embeddings[ITEM_BIAS_COLUMN]


@pytest.fixture(scope="module", params=OBSERVER_ARGUMENTS)
def observer(request):
    load_example("streak_feature")
    register_feature("decayed_item_bias", DecayedItemBias)
    return create_observer(**OBSERVER_ARGUMENTS[request.param], blocks=EXTRA_BLOCKS)


def assert_blocks_close(observer, actual, expected, **tolerance):
    """Compare block by block, so that a failure names the block."""
    assert tuple(observer.blocks) == BLOCK_NAMES
    torch.testing.assert_close(
        {name: actual[rows] for name, rows in observer.block_slices.items()},
        {name: expected[rows] for name, rows in observer.block_slices.items()},
        **(TOLERANCE | tolerance),
    )


def get_events(observer, histories, event_indices):
    return observer.to_index_tensor(histories.item[event_indices]), observer.to_index_tensor(
        histories.feedback[event_indices]
    )


def apply_updates(observer, histories, update_count):
    """Encode each history without its last `update_count` events, and apply those one at a time."""
    state = observer.observe(histories.select_users(np.arange(len(histories)), histories.lengths - update_count)).state
    for remaining_count in range(update_count, 0, -1):
        observer.update_state_(state, *get_events(observer, histories, histories.offsets[1:] - remaining_count))
    return state


def export_to_onnx(function, example_inputs, dynamic_axes=None):
    class Graph(torch.nn.Module):
        def forward(self, *inputs):
            return function(*inputs)

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Graph(),
            tuple(example_inputs.values()),
            file,
            input_names=list(example_inputs),
            dynamic_axes=dynamic_axes,
            opset_version=18,
            dynamo=False,
        )
    session = onnxruntime.InferenceSession(file.getvalue())
    return lambda **inputs: torch.from_numpy(
        session.run(None, {name: value.numpy() for name, value in inputs.items()})[0]
    )


@pytest.mark.parametrize("seed", range(6))
def test_repeated_updates_equal_the_batch_form(observer, seed):
    rng = np.random.default_rng(seed)
    update_count = int(rng.integers(1, 90))
    prefix_lengths = np.array([0, *rng.integers(250, size=USER_COUNT - 1)])
    histories = sample_histories(prefix_lengths + update_count, seed)
    expected = observer.observe(histories).state
    assert_blocks_close(observer, apply_updates(observer, histories, update_count), expected, rtol=1e-5)
    assert expected.abs().max() <= observer.observation_bound


def test_rounding_errors_do_not_accumulate_over_a_long_episode():
    observer = create_observer()
    histories = sample_histories([3000] * USER_COUNT, seed=0)
    expected = observer.observe(histories).state
    torch.testing.assert_close(apply_updates(observer, histories, 3000), expected, atol=1e-4, rtol=0)


def test_a_non_contiguous_state_is_updated_in_place(observer):
    histories = sample_histories([30] * USER_COUNT, seed=0)
    state = observer.observe(histories.select_users(np.arange(USER_COUNT), histories.lengths - 1)).state
    state = state.T.contiguous().T
    observer.update_state_(state, *get_events(observer, histories, histories.offsets[1:] - 1))
    assert_blocks_close(observer, state, observer.observe(histories).state)


def test_overlapping_prefixes_equal_truncated_histories(observer):
    rng = np.random.default_rng(0)
    histories = sample_histories([3, 0, 397, 50], seed=0)
    users = rng.integers(len(histories), size=300)
    lengths = rng.integers(histories.lengths[users] + 1)
    actual = observer.observe(histories, users, histories.offsets[users] + lengths).state
    assert_blocks_close(observer, actual, observer.observe(histories.select_users(users, lengths)).state, rtol=1e-5)


def test_a_single_history_equals_the_batch_form_in_torch_and_onnx(observer):
    run_graph = export_to_onnx(
        lambda items, feedback: observer.observe_single(items, feedback).state,
        {"items": torch.tensor([1, 2, 1]), "feedback": torch.tensor([0, 1, 2])},
        dynamic_axes={"items": {0: "events"}, "feedback": {0: "events"}},
    )
    histories = sample_histories([0, 1, 7, 64, 700], seed=1)
    batch_state = observer.observe(histories).state
    for user in range(len(histories)):
        history = histories.select_users(np.array([user]))
        items, feedback = get_events(observer, history, slice(None))
        expected = batch_state[:, [user]]
        assert_blocks_close(observer, observer.observe_histories(history).state, expected, rtol=1e-5)
        assert_blocks_close(observer, run_graph(items=items, feedback=feedback), expected, rtol=1e-5)


def test_a_traced_update_equals_the_batch_form(observer):
    def compute_next_state(state, items, feedback):
        state = state.clone()
        observer.update_state_(state, items, feedback)
        return state

    indices = torch.ones(USER_COUNT, dtype=torch.long)
    example_inputs = {"state": torch.zeros(observer.size, USER_COUNT), "items": indices, "feedback": indices.clone()}
    run_graph = export_to_onnx(compute_next_state, example_inputs)
    histories = sample_histories([1, 9, 70, 200], seed=2)
    state = observer.observe(histories.select_users(np.arange(USER_COUNT), histories.lengths - 1)).state
    items, feedback = get_events(observer, histories, histories.offsets[1:] - 1)
    actual = run_graph(state=state, items=items, feedback=feedback)
    assert_blocks_close(observer, actual, observer.observe(histories).state, rtol=1e-5)
