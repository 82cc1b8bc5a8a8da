"""Seeded random points of any search space, for jobs that `tune.grid` runs."""

from collections.abc import Mapping
from typing import Any

import optuna

from recsimu.hyperparameters import HyperparameterValue
from tune.searcher import suppress_optuna_logs
from tune.space import parse_entries


def sample_points(entries: Mapping[str, Any], count: int, seed: int) -> list[dict[str, HyperparameterValue]]:
    """Return `count` points with a value for each of `entries`. A higher `count` extends the same sequence."""
    distributions, fixed_values = parse_entries(entries)
    with suppress_optuna_logs():
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed))
    return [study.ask(dict(distributions)).params | fixed_values for _ in range(count)]
