"""The search recovers a world's lockout rule, and the features equal that world's hidden state."""

import numpy as np
import pytest
import torch

from recsimu.data.log_statistics import LogStatistics
from recsimu.data.vocabulary import Histories
from recsimu.features.config import EncoderConfig, LockoutRule
from recsimu.features.embedding_layout import CONSTANT_COLUMN, FACTOR_COUNT, FIRST_LEVEL_COLUMN
from recsimu.features.lockout import LOCKOUT_FEATURE_COUNT
from recsimu.features.lockout_search import find_lockout_rule
from recsimu.features.observer import Observer
from recsimu.worlds.catalog import PERSONALIZED_LOGGER
from recsimu.worlds.mechanisms import Boredom, Lockout, Satiation
from recsimu.worlds.tastes import PreferenceWorld

LOCKOUTS = [
    Lockout(threshold=4, window=7, duration=23),
    Lockout(threshold=3, window=9, duration=11, counts_clicks=True),
]


def simulate_world(mechanisms, user_count):
    """Return the world, its users after the log, their histories, and an item table whose embeddings are the topics."""
    world = PreferenceWorld(mechanisms, PERSONALIZED_LOGGER, items=40)
    rng = np.random.default_rng(0)
    users = world.sample_users(user_count, rng)
    step_counts = rng.integers(1, 100, user_count)
    log = world.record_log(
        users, lambda active_users, _: world.select_logging_items(active_users, rng), step_counts, rng
    )
    table = np.zeros((len(world.topics) + 1, FIRST_LEVEL_COLUMN + 1 + FACTOR_COUNT), np.float32)
    table[np.arange(1, len(table)), world.topics] = 1
    table[:, CONSTANT_COLUMN] = 1
    return world, users, Histories(log.offsets, log.item + 1, log.feedback), table


def convert_to_rule(lockout):
    return LockoutRule(
        threshold=lockout.threshold,
        window=lockout.window,
        duration=lockout.duration,
        min_similarity=0.5,
        counts_positives=lockout.counts_clicks,
    )


@pytest.mark.parametrize("lockout", LOCKOUTS)
def test_search_recovers_the_rule(lockout):
    *_, histories, table = simulate_world([lockout], user_count=300)
    assert find_lockout_rule(table, histories, negative_class=0) == convert_to_rule(lockout)


@pytest.mark.parametrize("mechanisms", [[], [Boredom()], [Satiation()]])
def test_search_finds_no_rule_without_a_lockout(mechanisms):
    *_, histories, table = simulate_world(mechanisms, user_count=300)
    assert find_lockout_rule(table, histories, negative_class=0) is None


@pytest.mark.parametrize("lockout", LOCKOUTS)
def test_features_equal_the_hidden_state(lockout):
    world, users, histories, table = simulate_world([lockout], user_count=50)
    statistics = LogStatistics((0.5, 0.5), fatigue_clip_limits=(1.0,) * 4, history_length_p99=100)
    config = EncoderConfig(lockout=convert_to_rule(lockout))
    observer = Observer(torch.tensor(table), world.classes, 20, statistics, config)
    items = torch.arange(1, len(table))[:, None].expand(-1, len(histories))
    cross_features = observer.observe(histories).compute_candidate_features(items).cross_features
    assert len(cross_features) == observer.cross_feature_dim

    is_locked, remaining_fraction, _, is_critical = cross_features[-LOCKOUT_FEATURE_COUNT:].numpy()
    remaining_steps = users["mechanism_0"][:, 0, world.topics].T
    assert 0.02 < is_locked.mean() < 0.5
    np.testing.assert_array_equal(is_locked, remaining_steps > 0)
    np.testing.assert_allclose(remaining_fraction * lockout.duration, remaining_steps, atol=1e-4)
    all_items = np.arange(len(world.topics))[None]
    np.testing.assert_array_equal(is_critical, lockout.cost(users["mechanism_0"], world.items, all_items).T)
