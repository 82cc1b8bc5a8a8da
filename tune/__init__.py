"""Hyperparameter search for the simulator with Ray Tune, Optuna and ASHA.

The functions that define a dimension of `search(space=...)` are Ray Tune's, exported here under the same names.
"""

from ray.tune import choice, lograndint, loguniform, qrandint, quniform, randint, uniform

from tune.search_driver import SearchResult, search

__all__ = [
    "SearchResult",
    "choice",
    "lograndint",
    "loguniform",
    "qrandint",
    "quniform",
    "randint",
    "search",
    "uniform",
]
