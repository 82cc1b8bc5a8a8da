"""Hyperparameters by name, as `[search]`, `[winner]` and trials.parquet spell them.

A name is a field of `Settings` in its TOML spelling (`lambda`, `learning_rate`), or the dotted path of a model option
(`model_options.rank`, `model_options.generator.rank`).
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from recsimu.errors import InputError
from recsimu.settings import Settings, apply_overrides

type HyperparameterValue = bool | int | float | str

DEFAULT_HYPERPARAMETER_NAMES = ("alpha", "beta", "lambda", "n")
"""The paper's α, β, λ and N. Every search result has them, whether they were searched or fixed."""
MODEL_OPTION_PREFIX = "model_options."
DOMAIN_FUNCTION_NAMES = ("uniform", "loguniform", "quniform", "randint", "lograndint", "qrandint", "choice")
"""The functions of `ray.tune` that a `[search]` entry may name, as in `{ loguniform = [0.001, 0.1] }`."""


def normalize_name(name: str) -> str:
    """Return the TOML spelling of `name`: the Python field `lam` is `lambda`."""
    return "lambda" if name == "lam" else name


def flatten_names(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` under normalized names, with the tables nested in `model_options` expanded to dotted names."""
    flattened: dict[str, Any] = {}
    for name, value in values.items():
        is_model_option = name.partition(".")[0] == "model_options"
        if is_model_option and isinstance(value, Mapping) and not _is_domain_table(value):
            flattened |= flatten_names({f"{name}.{key}": value[key] for key in value})
        else:
            flattened[normalize_name(name)] = value
    return flattened


def apply_hyperparameters(settings: Settings, values: Mapping[str, Any]) -> Settings:
    """Return `settings` with `values`. Other model options are kept. An invalid value raises InputError."""
    overrides: dict[str, Any] = {}
    for name, value in values.items():
        if not name.startswith(MODEL_OPTION_PREFIX):
            overrides[name] = value
            continue
        table = overrides.setdefault("model_options", deepcopy(settings.model_options))
        *table_names, option_name = name.removeprefix(MODEL_OPTION_PREFIX).split(".")
        for table_name in table_names:
            table = table.setdefault(table_name, {})
            if not isinstance(table, dict):
                raise InputError(f"Cannot set {name}: {table_name} is {table!r}, which is not a table.")
        table[option_name] = value
    return apply_overrides(Settings, settings, overrides)


def _is_domain_table(table: Mapping[str, Any]) -> bool:
    return any(isinstance(table.get(name), list | tuple) for name in DOMAIN_FUNCTION_NAMES)
