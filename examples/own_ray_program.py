"""Use `tune` and `rllib_agents` inside another Ray program.

python examples/own_ray_program.py events.csv my_policy
"""

import sys

import ray

import recsimu
import rllib_agents
import tune
from recsimu.runtime import ray_session


@ray.remote
def score(simulator, policy):
    """A custom Ray task. Simulators and policies are serializable, so they can be task arguments."""
    return recsimu.evaluate(simulator, {"dqn": policy})["reward_per_step"][0].as_py()


def main(log, out, trials=8, iterations=20, settings=None):
    # If the program has already called ray.init, that instance is used and is not shut down.
    with ray_session():
        simulator = tune.search(recsimu.read_log(log), trials=trials, settings=settings).simulator

        rllib_agents.register_env(simulator, name="recsimu")
        algorithm = rllib_agents.DQNConfig().environment("recsimu").debugging(seed=0).build_algo()
        for _ in range(iterations):
            algorithm.train()
        policy = algorithm.as_policy()
        algorithm.stop()

        policy.save(out)
        reward = ray.get(score.remote(simulator, policy))
    print(f"reward per step: {reward:.3f}")
    return reward


if __name__ == "__main__":
    main(*sys.argv[1:3])
