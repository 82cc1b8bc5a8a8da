"""The validation return, and the rule that stops training."""

import numpy as np
import pytest
from simulators import get_simulator

from recsimu.app.pipeline.run_directory import TrainingProgress
from recsimu.policies.agents import DQNAgent
from recsimu.simulation.env import UserVectorEnv
from rllib_agents.validation import compute_validation_return, has_plateaued


@pytest.mark.parametrize(
    ("returns", "expected"),
    [
        ([5, 4], False),
        ([5, 4, 5.02], True),
        ([5, 5.1, 3], False),
        ([1, 5, 2, 3], True),
        ([-5, -5, -4.9], False),
        ([0, 0, 0], True),
    ],
)
def test_plateau_needs_two_validations_without_improvement(returns, expected):
    assert has_plateaued(returns) == expected


@pytest.mark.parametrize(
    ("returns", "expected"), [([10, 10.05, 10.09], 0), ([10, 10.2, 10.21], 2), ([-10, -9.95], 0), ([-10, -9.8], 1)]
)
def test_trained_weights_must_clearly_beat_the_untrained_ones(returns, expected):
    assert TrainingProgress(seed=0, validation_curve=list(enumerate(returns))).best_steps == expected


def test_validation_return_is_repeatable_and_agrees_with_sampled_sessions():
    env = UserVectorEnv(get_simulator("leaving"), 400, horizon=12, expected_reward=True, backend="torch")
    policy = DQNAgent(env.fitted)
    validation_return = compute_validation_return(env, policy, seed=0)
    assert compute_validation_return(env, policy, seed=0) == validation_return

    env.reset(seed=1)
    is_active = np.ones(env.num_envs, bool)
    returns = np.zeros(env.num_envs)
    for _ in range(12):
        items = policy.rank_catalog(env.episode_batch.state_batch, 1, env.episode_batch.build_action_mask())
        _, rewards, terminated, _, _ = env.step(items.numpy() - 1)
        returns += is_active * rewards
        is_active &= ~terminated
    assert is_active.mean() < 0.8
    assert validation_return == pytest.approx(returns.mean(), abs=4 * returns.std() / np.sqrt(env.num_envs))
