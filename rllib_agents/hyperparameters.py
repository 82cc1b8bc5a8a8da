"""An agent's hyperparameters by name: the keywords of its config's `training()`, and `hidden_dim`."""

from collections.abc import Mapping
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from recsimu.errors import InputError
from rllib_agents.off_policy import OffPolicyConfig

HIDDEN_DIM = "hidden_dim"
"""The width of the first hidden layer. The second has half of it."""
LEARNING_RATE_FACTOR = 4


def get_default_space(config: AlgorithmConfig) -> dict[str, Any]:
    """Return the default entries of a search over `config`, in their TOML form."""
    entries: dict[str, Any] = {"gamma": {"uniform": [0.8, 0.98]}}
    if isinstance(config.lr, float):
        entries["lr"] = {"loguniform": [config.lr / LEARNING_RATE_FACTOR, config.lr * LEARNING_RATE_FACTOR]}
    if isinstance(config, OffPolicyConfig):
        entries |= {"n_step": {"choice": [1, 3, 5]}, HIDDEN_DIM: {"choice": [32, 64, 128]}}
    return entries


def configure_hyperparameters(config: AlgorithmConfig, values: Mapping[str, Any]) -> None:
    """Set `values` in `config`. A name that it lacks raises InputError."""
    for name, value in values.items():
        if name == HIDDEN_DIM and isinstance(config, OffPolicyConfig):
            if type(value) is not int or value < 2:
                raise InputError(f"{HIDDEN_DIM} must be an integer of at least 2, but is {value!r}.")
            config.rl_module(model_config=dict(config.model_config) | {"hidden_dims": [value, value // 2]})
            continue
        try:
            config.training(**{name: value})
        except TypeError:
            raise InputError(f"{type(config).__name__}.training() has no keyword {name!r} to search.") from None
