"""Pretrain an agent on a live system's log, then fine-tune it online from its RLlib checkpoint.

    python examples/go_live.py

SARDINE (`pip install sardine-rec`) stands in for the live system. The initial click rates of three agents are
printed:

    pretrained       DQN, restored from the checkpoint
    not pretrained   the same DQN with random weights. It still selects among the simulator's candidates and adds
                     the simulator's predicted reward to its Q-values, so it starts close to `greedy`
    from nothing     stock RLlib DQN, which gets the same observations and nothing else from the simulator
"""

import tempfile
from pathlib import Path

import gymnasium
import numpy as np
import pyarrow as pa
import sardine  # noqa: F401  (registers its environments)
from ray.rllib.algorithms.dqn import DQNConfig as StockDQNConfig
from ray.tune import register_env

import recsimu
import rllib_agents

FEEDBACK = ("skip", "click")
USERS_AT_ONCE = 8
WARM_UP = 20
"""The number of steps in a live user's history when an episode starts."""
BEST_ITEM_PROBABILITY = 0.2
BEST_ITEM_ACTION = -1


class Site:
    """The live system, and its logging policy, which shows SARDINE's best item or a random one."""

    def __init__(self):
        self.world = gymnasium.make("sardine/SingleItem-BoredInf-v0").unwrapped

    def arrive(self, rng, steps):
        """Start a new user, run the logging policy for `steps` steps, and return the (item, feedback) history."""
        self.world.reset(seed=int(rng.integers(2**31)))
        shows_best_item = rng.random(steps) < BEST_ITEM_PROBABILITY
        actions = np.where(shows_best_item, BEST_ITEM_ACTION, rng.integers(self.world.num_items, size=steps))
        return [(item_id, feedback) for item_id, feedback, _ in map(self.show, actions)]

    def show(self, item):
        """Return the id of the item shown, the feedback, and whether SARDINE's episode ended."""
        observation, click_count, episode_ended, _, _ = self.world.step(np.array([item]))
        return str(observation["slate"][0]), FEEDBACK[click_count], episode_ended


class LiveSite(recsimu.LiveEnv):
    def __init__(self, policy):
        super().__init__(policy)
        self.site = Site()
        self.clicks = []

    def meet(self):
        return self.site.arrive(self.np_random, WARM_UP)

    def show(self, items):
        _, feedback, truncated = self.site.show(int(items[0]))
        self.clicks.append(feedback == "click")
        return [feedback], False, truncated


def logged(users):
    """Return the log of `users` users, with 100 steps each."""
    site = Site()
    rng = np.random.default_rng(0)
    events = [
        {"user_id": user, "step": step, "item_id": item_id, "feedback": feedback}
        for user in range(users)
        for step, (item_id, feedback) in enumerate(site.arrive(rng, steps=100))
    ]
    return recsimu.read_log(pa.Table.from_pylist(events))


def pretrain(simulator, iterations, checkpoint):
    rllib_agents.register_env(simulator, name="simulated")
    algorithm = rllib_agents.DQNConfig().environment("simulated").debugging(seed=0).build_algo()
    for _ in range(iterations):
        algorithm.train()
    algorithm.save_to_path(checkpoint)
    policy = algorithm.as_policy()
    algorithm.stop()
    return policy


def train_live(config, steps, checkpoint=None):
    """Train the agent online for at least `steps` steps, and return its click rate over them."""
    config.environment("live").debugging(seed=0)
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=0)
    config.env_runners(num_envs_per_env_runner=USERS_AT_ONCE, rollout_fragment_length=20, gym_env_vectorize_mode="sync")
    algorithm = config.build_algo()
    if checkpoint:
        # Restore the networks and the optimizer, but not the env runners with their simulated users.
        algorithm.learner_group.restore_from_path(Path(checkpoint, "learner_group"))
        algorithm.env_runner_group.sync_weights(from_worker_or_learner_group=algorithm.learner_group)
    envs = algorithm.env_runner.env.unwrapped
    while len(clicks := np.concatenate(envs.get_attr("clicks"))) < steps:
        algorithm.train()
    algorithm.stop()
    return clicks.mean()


def main(users=3000, iterations=30, live_steps=5000, **settings):
    simulator = recsimu.fit(logged(users), **settings)
    with tempfile.TemporaryDirectory() as checkpoint:
        policy = pretrain(simulator, iterations, checkpoint)
        register_env("live", lambda _: LiveSite(policy))
        click_rates = {
            "pretrained": train_live(rllib_agents.DQNConfig(), live_steps, checkpoint),
            "not pretrained": train_live(rllib_agents.DQNConfig(), live_steps),
            "from nothing": train_live(StockDQNConfig(), live_steps),
        }
    for name, rate in click_rates.items():
        print(f"{name:15} {rate:.3f} clicks per step")
    return click_rates


if __name__ == "__main__":
    main()
