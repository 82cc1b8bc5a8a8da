"""Workloads for `timing.py`. They use only documented interfaces, so they also run against an earlier release."""

from contextlib import contextmanager
from itertools import cycle, groupby, islice
from operator import itemgetter

import gymnasium
import numpy as np

import recsimu
from recsimu.worlds.table import table_of

ENV_ID = "recsimu/User-v0"
BATCHED_USER_COUNT = 4096
HORIZON = 50
EPISODE_COUNT = 400
REQUEST_USER_COUNT = 100
REQUEST_HISTORY_LENGTH = 100


def fit_briefly(log):
    """Fit a simulator of the default size on few examples. The cost of a step is independent of the weights."""
    return recsimu.fit(log, passes=min(1.0, 50_000 / log.events), device="cpu")


def extract_histories(log, user_count):
    """Return the first `user_count` users' histories as lists of (item, feedback) pairs."""
    rows = (row for batch in table_of(log).to_batches(max_chunksize=10_000) for row in batch.to_pylist())
    return [
        [(row["item_id"], row["feedback"]) for row in user_rows]
        for _, user_rows in islice(groupby(rows, key=itemgetter("user_id")), user_count)
    ]


def create_batched_env_workload(simulator, user_count=BATCHED_USER_COUNT, device="cpu"):
    """Run whole episodes under random actions. A step that only resets a user is timed but not counted."""
    envs = gymnasium.make_vec(ENV_ID, user_count, simulator=simulator, horizon=HORIZON, device=device)
    action_batches = [envs.action_space.sample() for _ in range(HORIZON + 1)]
    envs.reset(seed=0)

    def run_episodes():
        step_count = 0
        for actions in action_batches:
            *_, info = envs.step(actions)
            step_count += np.count_nonzero(info.get("_item", False))
        return step_count

    return run_episodes


def create_single_env(simulator):
    return gymnasium.make(ENV_ID, simulator=simulator, disable_env_checker=True)


def create_single_env_workload(env):
    """Step `env` under random actions that are sampled in advance. Resets are timed too."""
    actions = [env.action_space.sample() for _ in range(4 * HORIZON)]
    env.reset(seed=0)

    def run_episodes():
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(actions)

    return run_episodes


def create_evaluation_workload(simulator, policy, episode_count=EPISODE_COUNT):
    def run_evaluation():
        recsimu.evaluate(simulator, {"policy": policy}, episodes=episode_count, horizon=HORIZON)
        return episode_count * HORIZON

    return run_evaluation


def create_request_workload(policy, log):
    """Recommend ten items to one user per call, cycling through the first users of `log`."""
    histories = cycle(history[:REQUEST_HISTORY_LENGTH] for history in extract_histories(log, REQUEST_USER_COUNT))
    return lambda: len(policy.recommend([next(histories)], k=10))


@contextmanager
def open_rllib_workload(config):
    """Run training iterations, each of which samples steps and learns from them. The unit is a sampled step."""
    config.reporting(min_time_s_per_iteration=0, min_sample_timesteps_per_iteration=4096)
    algorithm = config.debugging(seed=0, log_level="ERROR", log_sys_usage=False).build_algo()
    try:
        yield lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"]
    finally:
        algorithm.stop()
