"""Training a registered agent in the test's process. The caller needs the fixture `ray_running`."""

import rllib_agents
from recsimu.policies.registry import AGENTS
from recsimu.runtime import ray_internals
from rllib_agents.pretraining import add_progress_callback, extract_policy


def train_policy(agent, simulator, iteration_count, logdir):
    """Return the agent's policy before and after training, and the last iteration's result."""
    rllib_agents.register_env(simulator, "contract")
    config = AGENTS[agent].create_config().environment("contract").env_runners(num_env_runners=0).debugging(seed=0)
    add_progress_callback(config)
    with ray_internals.redirect_algorithm_logdir(str(logdir)):
        algorithm = config.build_algo()
    try:
        initial_policy = extract_policy(algorithm, AGENTS[agent].policy_class, simulator.fitted)
        results = [algorithm.train() for _ in range(iteration_count)]
        return initial_policy, extract_policy(algorithm, AGENTS[agent].policy_class, simulator.fitted), results[-1]
    finally:
        algorithm.stop()
