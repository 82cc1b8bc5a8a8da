"""Validating an agent during its training, to keep its best weights and to stop when it no longer improves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ray.rllib.algorithms.algorithm import Algorithm

from recsimu.evaluation.action_selection import create_action_selector
from recsimu.policies.agents import Agent
from recsimu.runtime.threads import limit_threads
from recsimu.simulation.env import UserVectorEnv

VALIDATION_EPISODE_COUNT = 128
PLATEAU_VALIDATION_COUNT = 2
"""Training has converged when this many validations in a row bring no improvement."""
MIN_RELATIVE_IMPROVEMENT = 0.005


def create_validation_env(algorithm: Algorithm) -> UserVectorEnv:
    """Return an env with the rewards that `algorithm` trains on, and the training split's users and members."""
    overrides: dict[str, Any] = {"num_envs": VALIDATION_EPISODE_COUNT, "users": "train", "expected_reward": True}
    return algorithm.env_creator(algorithm.env_runner.config.env_config | overrides).unwrapped


@limit_threads()
@torch.inference_mode()
def compute_validation_return(env: UserVectorEnv, policy: Agent, seed: int) -> float:
    """Return the mean return of `policy` in `env`. Calls with one `seed` use common random numbers.

    No session ends. Each reward is weighted by the survival probability instead, which has less variance.
    """
    env.reset(seed=seed)
    episode_batch = env.episode_batch
    select_items = create_action_selector(episode_batch, policy, seed)
    survival_probabilities = np.ones(env.num_envs)
    returns = np.zeros(env.num_envs)
    result = None
    for _ in range(episode_batch.horizon):
        result, rewards = env.show_items(select_items(result))
        returns += survival_probabilities * rewards
        if result.hazard is not None:
            survival_probabilities *= 1 - episode_batch.select_assigned_member(result.hazard)
    return float(returns.mean())


def has_plateaued(validation_returns: Sequence[float]) -> bool:
    """Return whether none of the last PLATEAU_VALIDATION_COUNT returns improves on the best one before them."""
    earlier_returns = validation_returns[:-PLATEAU_VALIDATION_COUNT]
    if not earlier_returns:
        return False
    best_return = max(earlier_returns)
    improvement = max(validation_returns[-PLATEAU_VALIDATION_COUNT:]) - best_return
    return improvement <= MIN_RELATIVE_IMPROVEMENT * abs(best_return)
