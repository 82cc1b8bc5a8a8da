"""Train Stable-Baselines3's PPO on the simulator, and compare it with `popular`.

python examples/sb3_ppo.py run
"""

import sys
from pathlib import Path

import gymnasium
import torch
from stable_baselines3 import PPO

import recsimu


class AsPolicy:
    """Adapts a trained model to `recommend`. The simulator's `Observer` encodes histories as observations."""

    def __init__(self, model, simulator):
        self.model = model
        self.simulator = simulator
        self.ids = simulator.item_ids

    @torch.no_grad()
    def recommend(self, histories, k=1):
        encoded_histories = self.simulator.fitted.vocabulary.encode(histories)
        observations = self.simulator.observer.observe(encoded_histories).state.T
        probabilities = self.model.policy.get_distribution(observations).distribution.probs
        return [[self.ids[action] for action in actions] for actions in probabilities.topk(k).indices.tolist()]


def main(run, steps=100_000):
    simulator = recsimu.load_simulator(Path(run, "simulator"))
    env = gymnasium.make("recsimu/User-v0", simulator=simulator, expected_reward=True)
    model = PPO("MlpPolicy", env, gamma=0.9, n_steps=512, seed=0, device="cpu").learn(steps)

    policies = {"ppo": AsPolicy(model, simulator), "popular": recsimu.load_policy(Path(run, "policies", "popular"))}
    table = recsimu.evaluate(simulator, policies)
    print(table.select(["policy", "reward_per_step", "low", "high"]).to_pylist())
    return table


if __name__ == "__main__":
    main(sys.argv[1])
