"""Measure how much DQN learns from an env step with several workers, which take turns in one process.

    python benchmarks/worker_learning.py

As on a cluster, each remote worker starts its round from the shared weights of one round earlier.
"""

import logging
import warnings

import numpy as np
from console import create_parser, print_header, print_row
from ray.tune.registry import register_env

import recsimu
import rllib_agents
from recsimu.policies.agents import DQNAgent
from recsimu.simulation.env import UserVectorEnv
from recsimu.worlds.catalog import WORLDS
from rllib_agents.runner import ArrayRunner
from rllib_agents.validation import compute_validation_return
from rllib_agents.worker import RoundRequest, Worker, average_weight_changes

FRAGMENT_COUNTS = (48, 96)


def train_networks(config, worker_count):
    """Yield the network with the shared weights after each of FRAGMENT_COUNTS."""
    runners = [ArrayRunner(config=config, worker_index=index) for index in range(worker_count)]
    driver, *remote_workers = (Worker(runner, config.build_learner(spaces=runner.get_spaces())) for runner in runners)
    weights = driver.learner.get_weight_vector()
    previous_request = None
    for round_index in range(max(FRAGMENT_COUNTS) // worker_count):
        request = RoundRequest(weights, round_index, worker_count, np.full(worker_count, round_index))
        reports = [driver.run_round(request)]
        reports += [worker.run_round(previous_request or request) for worker in remote_workers]
        weights = weights + average_weight_changes(reports, round_index)
        previous_request = request
        if (round_index + 1) * worker_count in FRAGMENT_COUNTS:
            driver.learner.set_weight_vector(weights)
            yield driver.learner.agent_module.network


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 4, 16], choices=[1, 2, 4, 8, 16])
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    simulator = recsimu.fit(WORLDS["shop"](seed=0).log(2000, steps=60), members=4, device="cpu")
    # Unlike `rllib_agents.register_env`, this starts no Ray.
    register_env("recsimu", lambda env_config: UserVectorEnv(simulator, **env_config))
    config = rllib_agents.DQNConfig().environment("recsimu").debugging(seed=arguments.seed)
    env = UserVectorEnv(simulator, 256, **config.env_config)

    fragment_steps = config.num_envs_per_env_runner * config.rollout_fragment_length
    print_header("Workers", *(f"Return after {count * fragment_steps:,} steps" for count in FRAGMENT_COUNTS))
    for worker_count in arguments.workers:
        policies = (DQNAgent(simulator.fitted, network) for network in train_networks(config, worker_count))
        print_row(worker_count, *(f"{compute_validation_return(env, policy, seed=0):.1f}" for policy in policies))


if __name__ == "__main__":
    main()
