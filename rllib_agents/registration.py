"""Registering the simulator as an environment that any RLlib algorithm can use."""

from dataclasses import replace
from functools import partial
from typing import Any

import ray
from ray.tune import registry

from recsimu.errors import InputError
from recsimu.models.bundle import ModelBundle
from recsimu.registry import RegistrySnapshot
from recsimu.runtime import ensure_ray
from recsimu.simulation.env import UserEnv, UserVectorEnv
from recsimu.simulation.simulator import Simulator, as_simulator
from recsimu.storage.artifacts import PathLike
from rllib_agents.candidate_env import CANDIDATE_ACTION, CandidateVectorEnv

_simulators_by_name: dict[str, tuple[Any, Simulator]] = {}
"""Each registered simulator with its object reference. Ray cannot count the references that are pickled into its
registry, so this keeps the objects alive."""


class AgentDefault(float):
    """Marks a value in `env_config` as an algorithm's default, which an option of `register_env` overrides."""


TRAINING_ENV_CONFIG = {"expected_reward": AgentDefault(True), "caution": AgentDefault(1.0)}
"""By default, agents train on the expected reward, which has less variance, minus the uncertainty penalty."""


def register_env(simulator: Simulator | PathLike, name: str = "recsimu", **options: Any) -> None:
    """Register `simulator` as the RLlib environment `name`. Starts a local Ray if none is running.

    `options` and RLlib's `env_config` are keywords of `recsimu/User-v0`. An explicit `env_config` value overrides
    `options`, which override the defaults of `DQNConfig` and `DDPGConfig`.

    The simulator is sent through the object store, once to each node, with this process's registered models and
    features. With `gym_env_vectorize_mode="vector_entry_point"`, each env runner gets one natively batched environment.
    """
    simulator = as_simulator(simulator)
    ensure_ray()
    # The snapshot is first, because unpickling the simulator looks up its model and features by name.
    simulator_ref = ray.put((RegistrySnapshot(), simulator))
    _simulators_by_name[name] = simulator_ref, simulator
    registry.register_env(name, partial(_create_env, name, simulator_ref, options))


def _create_env(
    name: str, simulator_ref: Any, options: dict[str, Any], env_config: dict[str, Any]
) -> UserEnv | UserVectorEnv | CandidateVectorEnv:
    cached_ref, simulator = _simulators_by_name.get(name, (None, None))
    if simulator is None or cached_ref != simulator_ref:
        _, simulator = ray.get(simulator_ref)
        _simulators_by_name[name] = simulator_ref, simulator

    explicit_config = {key: value for key, value in env_config.items() if not isinstance(value, AgentDefault)}
    keywords = {**env_config, **options, **explicit_config}
    if "device" in keywords:
        metadata, ids, arrays = simulator.fitted.to_artifact()
        simulator = replace(simulator, fitted=ModelBundle.from_artifact(metadata, ids, arrays, keywords["device"]))
    is_vectorized = "num_envs" in keywords
    if keywords.get("action") != CANDIDATE_ACTION:
        return (UserVectorEnv if is_vectorized else UserEnv)(simulator, **keywords)
    if not is_vectorized:
        raise InputError(f"action={CANDIDATE_ACTION!r} requires gym_env_vectorize_mode='vector_entry_point'.")
    policy_config = keywords.pop("policy_config", None)
    keywords["action"] = "item"
    return CandidateVectorEnv(UserVectorEnv(simulator, **keywords), policy_config)
