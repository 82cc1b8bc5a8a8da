"""Lagrange multipliers that make a policy keep its guardrails. Only the training users and members are used."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np

from recsimu.data.guardrail import Guardrail
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.rollouts import Rollout, run_rollout
from recsimu.policies.base import BuiltInPolicy
from recsimu.simulation.simulator import Simulator

RELATIVE_MULTIPLIERS = (0.0, *(2 ** (exponent / 2) for exponent in range(-10, 9)))
"""At 1, a metric's logged mean weighs as much as the logged reward."""
SAFETY_STANDARD_ERRORS = 2.0
"""Of the sampling of users and members, because the verdict has other users and members than the search."""
MARGIN_FRACTIONS = (1.0, 0.5, 0.0)
"""Of the interval's margin, in the order in which they are tried."""
MAX_SWEEPS = 3


class _Trial(NamedTuple):
    policy: BuiltInPolicy
    has_gain: bool
    slacks: np.ndarray
    """(fractions, guardrails) by how much each is kept, with each of MARGIN_FRACTIONS."""


def fit_to_guardrails(
    simulator: Simulator,
    policy: BuiltInPolicy,
    guardrails: Sequence[Guardrail],
    episodes: int = 400,
    horizon: int = 50,
    seed: int = 0,
) -> BuiltInPolicy:
    """Return `policy` with the least penalties in its reward at which it keeps `guardrails` against the log.

    If no penalties keep them by their intervals and leave a significant gain, they are kept with smaller margins.
    `policy` must rank by predicted rewards, as greedy and the agents do. Its networks are not changed.
    """
    fitted = simulator.fitted
    reward = np.array(fitted.reward_weights.values)
    means = fitted.metric_statistics.means
    signs = np.array([fitted.reward_weights.with_weights({rail.metric: rail.sign}).values for rail in guardrails])
    metric_means = np.abs(signs) @ means
    scales = np.divide(np.abs(reward) @ means, metric_means, out=np.ones(len(signs)), where=metric_means > 0)

    @cache
    def run_trial(*levels: int) -> _Trial:
        values = reward + (scales * np.take(RELATIVE_MULTIPLIERS, levels)) @ signs
        weights = replace(fitted.reward_weights, values=tuple(values.tolist()))
        penalized_policy = policy.with_bundle(policy.fitted.with_reward(weights))
        comparison = Comparison(
            simulator, {"": run_rollout(simulator, penalized_policy, episodes, horizon, seed, "train")}
        )
        slacks = [_compute_slacks(comparison, guardrail) for guardrail in guardrails]
        return _Trial(penalized_policy, comparison.gains[""].interval.low > 0, np.transpose(slacks))

    def search_levels(criterion: int) -> _Trial:
        """Bisect one multiplier at a time. None is lowered again, so the sweeps cannot cycle."""
        levels = [0] * len(guardrails)
        for index in [*range(len(guardrails))] * MAX_SWEEPS:

            def is_kept(level: int, index: int = index) -> bool:
                return bool(run_trial(*levels[:index], level, *levels[index + 1 :]).slacks[criterion, index] >= 0)

            if not is_kept(levels[index]):
                levels[index] = bisect_left(range(len(RELATIVE_MULTIPLIERS) - 1), True, lo=levels[index], key=is_kept)
        return run_trial(*levels)

    for criterion in range(len(MARGIN_FRACTIONS)):
        trial = search_levels(criterion)
        if trial.has_gain and (trial.slacks[criterion] >= 0).all():
            break
    return trial.policy


def _compute_slacks(comparison: Comparison, guardrail: Guardrail) -> np.ndarray:
    signed = comparison.with_reward({guardrail.metric: guardrail.sign})
    [gain] = signed.gains.values()
    margin = SAFETY_STANDARD_ERRORS * replace(gain, shared_error_std=0.0).standard_error
    return (
        gain.value
        - np.multiply(MARGIN_FRACTIONS, gain.value - gain.interval.low)
        - margin
        - guardrail.limit * signed.baseline_reward
    )


def rebase_guardrails(simulator: Simulator, guardrails: Sequence[Guardrail], control: Rollout) -> list[Guardrail]:
    """Return the limits against the log that equal `guardrails` against the policy of the rollout `control`."""
    rebased = []
    for guardrail in guardrails:
        comparison = Comparison(simulator, {"": control.with_reward({guardrail.metric: 1})}, control="")
        ratio = comparison.baseline_reward / comparison.logged_reward if comparison.logged_reward else 1.0
        rebased.append(replace(guardrail, limit=(1 + guardrail.limit) * ratio - 1))
    return rebased
