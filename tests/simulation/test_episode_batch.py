import copy
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recsimu
from recsimu.data.log import lengths_to_offsets
from recsimu.data.vocabulary import Histories
from recsimu.simulation.env import UserVectorEnv
from recsimu.simulation.episode_batch import EpisodeBatch
from recsimu.simulation.seen_items import SeenItemIndex, count_pair_impressions


@pytest.fixture(scope="module")
def ensemble(log):
    return recsimu.fit(log, members=4, passes=1)


def test_a_single_episode_is_assigned_every_member_of_its_split(ensemble):
    episode_batch = EpisodeBatch(ensemble, size=1, user_split="train", horizon=2)
    assigned_members = set()
    for seed in range(12):
        episode_batch.reset(np.random.default_rng(seed))
        assigned_members.add(int(episode_batch.member[0]))
    assert assigned_members == {0, 1}


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_per_member_blocks_match_one_pass_through_all_members(ensemble, backend, monkeypatch):
    monkeypatch.setattr("recsimu.simulation.episode_batch.MAX_USERS_FOR_ALL_MEMBERS", 0)
    reference = EpisodeBatch(ensemble, size=9, user_split="test", horizon=5, evaluate_all_members=True)
    blocked = EpisodeBatch(ensemble, size=9, user_split="test", horizon=5, backend=backend)
    for episode_batch in (reference, blocked):
        episode_batch.reset(np.random.default_rng(0), users=np.arange(9), logged=np.full(9, 20))
        episode_batch.rng = np.random.default_rng(1)
    reference.member = blocked.member
    assert set(blocked.member) == {0, 1}
    for step in range(5):
        items = np.arange(1, 10)[None] + step
        expected = reference.step(items)
        actual = blocked.step(items)
        np.testing.assert_allclose(
            actual.probabilities[0], reference.select_assigned_member(expected.probabilities), atol=1e-5
        )
        np.testing.assert_allclose(blocked.state, reference.state, atol=1e-5)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda value: pickle.loads(ForkingPickler.dumps(value))])
def test_a_copy_of_a_running_env_continues_its_episodes(simulator, clone):
    envs = UserVectorEnv(simulator, num_envs=2)
    envs.reset(seed=0)
    envs.step([1, 2])
    copied_envs, _ = clone((envs, simulator.observer))
    assert not any(tensor.is_shared() for tensor in (envs.episode_batch.state, *simulator.observer.buffers()))
    for step in range(3):
        np.testing.assert_array_equal(copied_envs.step([step, 2])[0], envs.step([step, 2])[0])


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    item_lists=st.lists(st.lists(st.integers(0, 5), max_size=8), min_size=1, max_size=5).filter(any),
    prefix_length=st.integers(0, 8),
)
def test_the_seen_item_index_matches_a_linear_search(item_lists, prefix_length):
    events = np.array([item for items in item_lists for item in items], np.int32)
    lengths = np.array([len(items) for items in item_lists])
    histories = Histories(lengths_to_offsets(lengths), events, events)
    users = np.arange(len(item_lists))
    queries = np.arange(6)[:, None].repeat(len(users), 1)
    is_seen = SeenItemIndex(histories, 6).contains_in_prefix(users, np.minimum(lengths, prefix_length), queries)
    assert is_seen.tolist() == [[item in items[:prefix_length] for items in item_lists] for item in range(6)]
    expected_counts = [items.count(item) for items in item_lists for item in set(items)]
    assert sorted(count_pair_impressions(histories, 6)) == sorted(expected_counts)
