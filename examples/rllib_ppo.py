"""Train unmodified RLlib PPO on the simulator.

python examples/rllib_ppo.py run/simulator
"""

import sys

from ray.rllib.algorithms.ppo import PPOConfig

import rllib_agents


def main(simulator, iterations=20, batch=4000):
    rllib_agents.register_env(simulator, name="recsimu", action="embedding")
    config = (
        PPOConfig()
        .environment("recsimu")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=8, gym_env_vectorize_mode="vector_entry_point")
        .training(gamma=0.9, lr=0.0003, train_batch_size_per_learner=batch, num_epochs=4)
        .debugging(seed=0)
    )
    algorithm = config.build_algo()
    returns = []
    for iteration in range(iterations):
        returns.append(algorithm.train()["env_runners"]["episode_return_mean"])
        print(f"iteration {iteration}: mean episode return {returns[-1]:.1f}")
    algorithm.stop()
    return returns


if __name__ == "__main__":
    main(sys.argv[1])
