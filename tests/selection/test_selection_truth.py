"""Estimates and agents against the ground truth of worlds with selection bias, over 50 steps."""

import numpy as np
import pytest
from agent_training import train_policy
from private_worlds import WORLD_NAMES, get_private_log, get_private_simulator, get_world, remove_correction

import recsimu
from recsimu.policies.baselines import Popular
from recsimu.worlds.truth import true_values

EPISODES = 150
HORIZON = 50


class FirstUnseenPolicy:
    """Recommends the first items of `ranking` that are not in the history."""

    def __init__(self, ranking):
        self.ranking = ranking

    def recommend(self, histories, k=1):
        seen_sets = ({item for item, _ in history} for history in histories)
        return [[item for item in self.ranking[: len(seen) + k] if item not in seen][:k] for seen in seen_sets]


def create_non_repeating_policies(log):
    impression_counts = np.bincount(log.item)
    scores = {
        "shuffled": np.random.default_rng(0).random(len(impression_counts)),
        "most shown": impression_counts,
        "top rated": np.bincount(log.item, log.feedback) / (impression_counts + 20),
    }
    return {
        name: FirstUnseenPolicy(log.item_ids.take(np.argsort(-values, kind="stable")).to_pylist())
        for name, values in scores.items()
    }


def compute_true_rewards(world_name, policies):
    truths = true_values(get_world(world_name), policies, episodes=EPISODES, horizon=HORIZON, insiders=())
    return np.array([truths[name].reward_per_step for name in policies])


@pytest.mark.parametrize("world_name", WORLD_NAMES)
def test_correction_reduces_the_error_and_the_intervals_contain_the_truth(world_name):
    simulator = get_private_simulator(world_name)
    policies = create_non_repeating_policies(get_private_log(world_name))
    true_rewards = compute_true_rewards(world_name, policies)
    corrected, uncorrected = (
        recsimu.evaluate(variant, policies, episodes=EPISODES, horizon=HORIZON).to_pydict()
        for variant in (simulator, remove_correction(simulator))
    )
    corrected_error = abs(corrected["reward_per_step"] - true_rewards).mean()
    uncorrected_error = abs(uncorrected["reward_per_step"] - true_rewards).mean()
    assert corrected_error < 0.75 * uncorrected_error
    np.testing.assert_array_less(corrected["low"], true_rewards)
    np.testing.assert_array_less(true_rewards, corrected["high"])
    np.testing.assert_array_less(np.subtract(corrected["high"], corrected["low"]), 0.4)


@pytest.mark.filterwarnings("ignore:np.append converted:FutureWarning")
@pytest.mark.parametrize("world_name", WORLD_NAMES)
def test_agents_truly_beat_the_popular_policy(ray_running, world_name, tmp_path):
    simulator = get_private_simulator(world_name)
    policies = {agent: train_policy(agent, simulator, 3, tmp_path)[1] for agent in ("dqn", "ddpg")}
    *agent_rewards, popular_reward = compute_true_rewards(world_name, policies | {"popular": Popular(simulator.fitted)})
    assert min(agent_rewards) > popular_reward + 0.02
