"""The learner's state of any RLlib algorithm as named arrays, which a checkpoint can store without a pickle."""

from typing import Any

import numpy as np
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import (
    COMPONENT_LEARNER,
    COMPONENT_LEARNER_GROUP,
    COMPONENT_OPTIMIZER,
    COMPONENT_RL_MODULE,
    DEFAULT_MODULE_ID,
)
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, NUM_ENV_STEPS_SAMPLED_LIFETIME
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger

from rllib_agents.replay_buffer import Arrays


def get_module_state(algorithm: Algorithm) -> Arrays:
    """Return a copy of the RLModule's weights."""
    return {name: np.array(array) for name, array in algorithm.learner_group.get_weights()[DEFAULT_MODULE_ID].items()}


def get_optimizer_state(algorithm: Algorithm) -> Arrays:
    """Return a copy of the optimizers' statistics, as `OPTIMIZER/PARAMETER_INDEX/NAME`. The config has the rest."""
    return {
        f"{optimizer_name}/{parameter_index}/{name}": np.array(value)
        for optimizer_name, optimizer in _get_optimizers(algorithm).items()
        for parameter_index, statistics in optimizer["state"]["state"].items()
        for name, value in statistics.items()
    }


def set_learner_state(algorithm: Algorithm, module_state: Arrays, optimizer_state: Arrays, step_count: int) -> None:
    """Restore what the two functions above return. Schedules continue from `step_count` sampled steps."""
    optimizers = _get_optimizers(algorithm)
    for key, array in optimizer_state.items():
        optimizer_name, parameter_index, name = key.split("/")
        optimizers[optimizer_name]["state"]["state"].setdefault(int(parameter_index), {})[name] = array
    state = {COMPONENT_RL_MODULE: {DEFAULT_MODULE_ID: module_state}, COMPONENT_OPTIMIZER: optimizers}
    algorithm.set_state({COMPONENT_LEARNER_GROUP: {COMPONENT_LEARNER: state}})
    runner_metrics = MetricsLogger()
    runner_metrics.log_value(NUM_ENV_STEPS_SAMPLED_LIFETIME, step_count, reduce="lifetime_sum")
    algorithm.metrics.aggregate([runner_metrics.reduce()], key=ENV_RUNNER_RESULTS)


def _get_optimizers(algorithm: Algorithm) -> dict[str, Any]:
    state = algorithm.learner_group.get_state(f"{COMPONENT_LEARNER}/{COMPONENT_OPTIMIZER}")
    return state[COMPONENT_LEARNER][COMPONENT_OPTIMIZER]
