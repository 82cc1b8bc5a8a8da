"""Sim-to-real metrics: the error of a simulator's policy estimates, and the true value of its recommendation."""

import math
from collections.abc import Mapping

import numpy as np
import pyarrow as pa

from recsimu.worlds.truth import GroundTruthValue

BUILT_IN_POLICY_KINDS = ("popular", "logger", "greedy", "dqn", "ddpg")
AGENT_KINDS = ("greedy", "dqn", "ddpg")
MIN_RANKING_GAP = 5.0
"""`pair_agreement` ignores pairs whose true values differ by no more than this, in reward per 100 items."""


def compute_sim_to_real_metrics(
    estimates: pa.Table, truths: Mapping[str, GroundTruthValue], recommended: str | None, k: int = 1
) -> dict[str, float]:
    """Return the metrics of docs/worlds.md in reward per 100 items. One that the policies leave undefined is NaN.

    Args:
        estimates: The table that `recsimu.evaluate` returns.
        truths: The true value of each policy in `estimates`, of "production" and of "oracle".
        recommended: The name of the recommended policy, or None if the logging policy is kept.
        k: The slate size.
    """
    true_values = {name: 100 / k * truth.reward_per_step for name, truth in truths.items()}
    return compute_estimate_metrics(estimates, truths, k) | compute_decision_metrics(true_values, recommended)


def compute_estimate_metrics(
    estimates: pa.Table, truths: Mapping[str, GroundTruthValue], k: int = 1, min_ranking_gap: float = MIN_RANKING_GAP
) -> dict[str, float]:
    """Return the metrics of the simulator's estimates and intervals, which need only the `truths` of their policies."""
    scale = 100 / k
    names = estimates["policy"].to_pylist()
    estimated = scale * estimates["reward_per_step"].to_numpy()
    low = scale * estimates["low"].to_numpy()
    high = scale * estimates["high"].to_numpy()

    actual = scale * np.array([truths[name].reward_per_step for name in names])
    tolerance = 2 * scale * np.array([truths[name].standard_error for name in names])
    errors = estimated - actual
    better, worse = np.nonzero(actual[:, None] > actual + min_ranking_gap)
    return {
        "mean_error": float(np.abs(errors).mean()),
        "pair_agreement": float(np.mean(estimated[better] > estimated[worse])) if len(better) else math.nan,
        "overclaim": float(max(errors[np.isin(names, BUILT_IN_POLICY_KINDS)], default=math.nan)),
        "interval_hits": float(np.mean((low - tolerance <= actual) & (actual <= high + tolerance))),
        "interval_width": float(np.mean(high - low)),
    }


def compute_decision_metrics(values: Mapping[str, float], recommended: str | None) -> dict[str, float]:
    """Return the gain and regret of `recommended`, and each agent's value, in the unit of the true `values`."""
    production = values["production"]
    oracle = values["oracle"]
    selected = values[recommended] if recommended else production
    best = max(values[name] for name in ("production", *BUILT_IN_POLICY_KINDS) if name in values)
    oracle_gain = oracle - production if oracle > production else math.nan
    agent_values = {name: values.get(name, math.nan) for name in AGENT_KINDS}
    return {
        "gain": selected - production,
        "regret": best - selected,
        "production": production,
        "oracle": oracle,
        **agent_values,
        **{f"{name}_share": (value - production) / oracle_gain for name, value in agent_values.items()},
    }
