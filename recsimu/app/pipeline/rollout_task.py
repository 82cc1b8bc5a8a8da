"""One rollout as a Ray task. It is a separate module so that a worker does not import the report."""

from typing import NamedTuple

from recsimu.evaluation.rollouts import Rollout, run_rollout
from recsimu.policies.base import Policy
from recsimu.simulation.initial_states import UserSplit
from recsimu.simulation.simulator import Simulator


class RolloutTask(NamedTuple):
    policy_name: str
    user_split: UserSplit
    episodes: int
    horizon: int
    seed: int


def run_rollout_task(shared_data: tuple[Simulator, dict[str, Policy]], task: RolloutTask) -> Rollout:
    simulator, policies = shared_data
    return run_rollout(simulator, policies[task.policy_name], task.episodes, task.horizon, task.seed, task.user_split)
