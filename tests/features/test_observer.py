"""The values in an observation, its configuration, and the registration of feature blocks."""

import pickle

import numpy as np
import pytest
import torch
from encoders import (
    CLICK,
    FATIGUE_CLIP_LIMIT,
    HIDE,
    ITEM_COUNT,
    PURCHASE,
    SKIP,
    build_histories,
    create_observer,
    sample_histories,
)
from pydantic import ValidationError

from recsimu.data.vocabulary import Histories
from recsimu.errors import InputError
from recsimu.features.block import FeatureBlock
from recsimu.features.config import EncoderConfig
from recsimu.features.embedding_layout import SHORT_TERM_COLUMNS, UNIT_EMBEDDING
from recsimu.features.registry import register_feature
from recsimu.settings import MAX_WINDOW_LENGTH


class LastItemParity(FeatureBlock):
    size = 1
    max_abs_value = 100

    def encode_histories(self, observer, histories):
        return 100 * (histories.recent_items[:1] % 2).float()

    def update_values(self, observer, values, event):
        return 100 * (event.items[None] % 2).float()


class TransposedBlock(LastItemParity):
    def encode_histories(self, observer, histories):
        return super().encode_histories(observer, histories).T


def test_built_in_blocks_hold_their_documented_values():
    observer = create_observer(n=2)
    state_batch = observer.observe(build_histories([(3, HIDE), (4, CLICK), (5, PURCHASE), (6, SKIP)]))
    table = observer.item_embeddings
    assert state_batch.items[:5, 0].tolist() == [6, 5, 4, 3, 0]
    assert state_batch.codes[:5, 0].tolist() == [-0.5, 1.5, 0.5, -1.5, 0]

    similarity = float(table[4, UNIT_EMBEDDING] @ table[5, UNIT_EMBEDDING])
    assert state_batch.get_block_values("positive_similarities")[:3, 0].tolist() == pytest.approx([0, similarity, 0])

    sums = state_batch.decayed_sums[..., 0]
    torch.testing.assert_close(sums[1], (0.3 * table[6] + 0.3 * 0.7 * table[5])[SHORT_TERM_COLUMNS])
    torch.testing.assert_close(sums[4], (0.3 * 0.7 * table[5])[SHORT_TERM_COLUMNS])

    # Each class once, and then the weight of the prior, over 4 events plus a prior of 10.
    assert state_batch.profile[-5:, 0].tolist() == pytest.approx([1 / 14] * 4 + [10 / 14])
    assert state_batch.tenure_features[:, 0].tolist() == pytest.approx([2 * 4 / 100 - 1, 2 * 2 / 100 - 1])


@pytest.mark.parametrize(("slate_size", "expected_count"), [(1, 0), (4, 1)])
def test_the_window_length_counts_steps(slate_size, expected_count):
    histories = build_histories([(1, CLICK)] + [(2, CLICK)] * 3 * MAX_WINDOW_LENGTH)
    state_batch = create_observer(slate_size=slate_size).observe(histories)
    _, window_count, _ = state_batch.compute_candidate_features(torch.tensor([[1]])).repeat_statistics
    assert window_count.item() == expected_count


@pytest.mark.parametrize("max_sparse_fraction", [0, 1], ids=["dense", "sparse"])
def test_repeat_counts_decay_with_the_lag(monkeypatch, max_sparse_fraction):
    monkeypatch.setattr("recsimu.features.state_batch.MAX_SPARSE_MATCH_FRACTION", max_sparse_fraction)
    histories = build_histories([(3, CLICK), (4, CLICK), (3, SKIP)], [(0, CLICK), (4, SKIP)])
    counts = create_observer().observe(histories).count_repeats(torch.tensor([[3, 4], [5, 0]]))
    assert counts[:, 0, 0].tolist() == pytest.approx([1.25, 1.81, 2, 0.25, 0.81, 1])
    assert counts[:, 0, 1].tolist() == [1, 1, 1, 0, 0, 0]
    # Neither an unseen item nor an unknown one is a repeat.
    assert not counts[:, 1].any()


def test_the_observation_size_does_not_depend_on_n():
    assert create_observer(n=1).size == create_observer(n=MAX_WINDOW_LENGTH).size


@pytest.mark.parametrize(("lag", "is_included"), [(5, True), (6, False)])
def test_decayed_sums_include_exactly_the_last_n_events(lag, is_included):
    history = [(item, CLICK) for item in range(1, 21)]
    changed_history = history.copy()
    changed_history[-lag] = (25, CLICK)
    sums = create_observer(n=5).observe(build_histories(history, changed_history)).get_block_values("decayed_sums")
    assert torch.equal(sums[:, 0], sums[:, 1]) != is_included


def test_fatigue_outlasts_n_and_is_clipped_to_the_logged_limit():
    observer = create_observer(n=5)
    later_events = [(item, SKIP) for item in range(2, 22)]
    histories = build_histories(*([(1, SKIP)] * run_length + later_events for run_length in (0, 4, 40, 400)))
    candidates = observer.observe(histories).compute_candidate_features(torch.ones(1, 4, dtype=torch.long))
    first_fatigue_row = observer.blocks["decayed_sums"].sum_count
    no_run, short_run, *long_runs = candidates.cross_features[first_fatigue_row, 0].tolist()
    assert no_run < short_run < long_runs[0]
    assert long_runs == pytest.approx([FATIGUE_CLIP_LIMIT * observer.config.fatigue_gains[0]] * 2)


@pytest.mark.parametrize("config", [{}, {"decays": (0.5,), "positive_similarity_lags": 2}])
def test_item_dependent_indices_are_the_features_that_change_with_the_items(config):
    observer = create_observer(**config)
    histories = sample_histories([40] * 200, seed=0)
    feedback = np.random.default_rng(0).integers(4, size=len(histories.item))
    features = [
        observer.observe(Histories(histories.offsets, items, feedback)).short_term_features
        for items in np.random.default_rng(1).integers(1, ITEM_COUNT, size=(2, len(feedback)))
    ]
    assert len(features[0]) == observer.short_term_dim
    is_changed = (features[0] - features[1]).abs().amax(1) > 1e-4
    # The squared norm of the last event's unit embedding is always 1, but is listed with the other norms.
    constant_norm_count = 2 * observer.config.decays.count(0)
    changed_indices = set(is_changed.nonzero()[:, 0].tolist())
    assert changed_indices <= set(observer.item_dependent_indices)
    assert len(changed_indices) == len(observer.item_dependent_indices) - constant_norm_count


def test_an_extra_block_is_appended_and_changes_no_other_value():
    register_feature("parity", LastItemParity)
    default_observer = create_observer()
    observer = pickle.loads(pickle.dumps(create_observer(blocks=["parity"])))
    histories = build_histories([(2, SKIP), (3, CLICK)], [(4, SKIP)])
    default_batch = default_observer.observe(histories)
    state_batch = observer.observe(histories)

    extra_row = torch.tensor([[100.0, 0.0]])
    assert torch.equal(state_batch.state, torch.cat([default_batch.state, extra_row]))
    assert torch.equal(state_batch.short_term_features, torch.cat([default_batch.short_term_features, extra_row]))
    assert torch.equal(state_batch.tenure_features, default_batch.tenure_features)
    assert observer.item_dependent_indices == [*default_observer.item_dependent_indices, observer.short_term_dim - 1]
    assert observer.observation_bound == 100


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (["missing"], "No feature block is registered as 'missing'"),
        (["profile"], "already has that feature block"),
        (["transposed", "transposed"], "already has that feature block"),
        (["transposed"], r"'transposed' must return float32 with the shape \(1, users\).* \(2, 1\)"),
    ],
)
def test_invalid_blocks_are_rejected(blocks, message):
    register_feature("transposed", TransposedBlock)
    with pytest.raises(InputError, match=message):
        create_observer(blocks=blocks).observe(build_histories([], []))


@pytest.mark.parametrize(
    ("name", "block_class", "message"),
    [("profile", LastItemParity, "reserved"), ("new", FeatureBlock, "subclass"), ("new", len, "subclass")],
)
def test_invalid_registrations_are_rejected(name, block_class, message):
    with pytest.raises(InputError, match=message):
        register_feature(name, block_class)


def test_the_config_round_trips_through_json():
    config = EncoderConfig(decays=(0.1, 0.9), blocks=("parity",))
    assert EncoderConfig.model_validate_json(config.model_dump_json()) == config


@pytest.mark.parametrize("values", [{"window_steps": 10}, {"max_window_events": 63}, {"decays": [1.5]}, {"decay": 1}])
def test_an_invalid_config_is_rejected(values):
    with pytest.raises(ValidationError, match=next(iter(values))):
        EncoderConfig(**values)
