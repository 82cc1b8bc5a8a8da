"""The environment in which stock RLlib algorithms select among retrieved candidates."""

import numpy as np
import pytest
import torch
from simulators import get_simulator

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.simulation.env import UserVectorEnv
from rllib_agents.candidate_env import CandidateVectorEnv

USER_COUNT = 4


def create_env(log_shape):
    env = CandidateVectorEnv(UserVectorEnv(get_simulator(log_shape), USER_COUNT, expected_reward=True))
    observations, _ = env.reset(seed=0)
    assert observations in env.observation_space
    return env


def rank_by_predicted_reward(env):
    predicted_rewards = env.candidates.features[..., 0].masked_fill(env.candidates.items == PADDING_INDEX, -torch.inf)
    return env.candidates.items.gather(1, predicted_rewards.argsort(dim=1, descending=True)).tolist()


def test_step_shows_the_selected_candidates_and_scales_the_reward():
    env = create_env("slates")
    actions = np.tile(np.arange(env.slate_size)[::-1], (USER_COUNT, 1))
    expected_items = np.take_along_axis(env.candidates.items.numpy(), actions, axis=1)
    np.testing.assert_array_equal(env.select_items(actions), expected_items)

    item_env = UserVectorEnv(get_simulator("slates"), USER_COUNT, expected_reward=True)
    item_env.reset(seed=0)
    np.testing.assert_allclose(env.step(actions)[1] * env.reward_scale, item_env.step(expected_items - 1)[1], rtol=1e-5)


def test_duplicate_indices_are_replaced_by_the_best_remaining_candidates():
    env = create_env("slates")
    slates = env.select_items(np.full((USER_COUNT, env.slate_size), 3)).tolist()
    for slate, selected, ranking in zip(slates, env.candidates.items[:, 3], rank_by_predicted_reward(env), strict=True):
        ranking.remove(selected)
        assert slate == [selected, *ranking[: env.slate_size - 1]]


def test_masked_index_is_replaced_by_the_best_candidate():
    env = create_env("no repeats")
    assert (env.candidates.items[:, -1] == PADDING_INDEX).all()
    slates = env.select_items(np.full((USER_COUNT, 1), env.candidate_count - 1))
    assert slates.tolist() == [ranking[:1] for ranking in rank_by_predicted_reward(env)]


@pytest.mark.parametrize("action", [0, 9])
def test_no_item_is_repeated_if_the_log_has_no_repeats(action):
    env = create_env("no repeats")
    actions = np.full((USER_COUNT, 1), action)
    shown_items = []
    for _ in range(20):
        shown_items.append(env.select_items(actions)[:, 0])
        env.step(actions)
    assert [len(set(items)) for items in np.transpose(shown_items)] == [20] * USER_COUNT
