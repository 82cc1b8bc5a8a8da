"""Successive halving over sample size: the best trials of a rung train again on more folds, beside the default."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from recsimu.training.dataset import FOLD_COUNT
from tune.results import DEFAULT_TRIAL, REPEAT_TRIALS, TrialResult

RUNG_FOLD_COUNTS = (1, 3, FOLD_COUNT)
REDUCTION_FACTOR = 5
"""One in this many trials of a rung is promoted to the next."""


class TrialKey(NamedTuple):
    trial: int
    rung: int = 0


def choose_fold_counts(event_count: int, min_sample_size: int) -> list[int]:
    """Return the number of folds that each rung trains on, in a sample of `event_count` events.

    A rung shares the item tables and the validation events of the whole sample, so half of `min_sample_size` is enough.
    """
    min_rung_events = min_sample_size / 2
    lower_counts = [count for count in RUNG_FOLD_COUNTS[:-1] if event_count * count / FOLD_COUNT >= min_rung_events]
    return [*lower_counts, FOLD_COUNT]


def count_promotions(candidate_count: int, rung: int) -> int:
    """Return the maximum number of trials on `rung`, of `candidate_count` that are neither the default nor a repeat."""
    return math.ceil(candidate_count / REDUCTION_FACTOR**rung)


def find_pending_promotions(
    results: Sequence[TrialResult], unfinished_trial_count: int, rung_count: int
) -> list[TrialKey]:
    """Return the promotions that `results` lack, and that the trials which are still unfinished cannot change.

    `unfinished_trial_count` counts those of the first rung. The top rung is the most expensive, so it takes only trials
    that beat the default on the rung below.
    """
    results_by_key = {TrialKey(result.trial, result.rung): result for result in results if not result.is_repeat}
    candidate_count = unfinished_trial_count + sum(
        key.rung == 0 and key.trial != DEFAULT_TRIAL for key in results_by_key
    )
    unfinished_count = unfinished_trial_count
    pending_keys: list[TrialKey] = []
    for rung in range(1, rung_count):
        complete_results = [
            result for key, result in results_by_key.items() if key.rung == rung - 1 and result.status == "complete"
        ]
        ranking = [result.trial for result in sorted(complete_results, key=lambda result: result.final_objective)]
        default_numbers = [DEFAULT_TRIAL] if DEFAULT_TRIAL in ranking else []
        if rung == rung_count - 1 and default_numbers:
            ranking = ranking[: ranking.index(DEFAULT_TRIAL)]
        challengers = [number for number in ranking if number != DEFAULT_TRIAL]
        quota = count_promotions(candidate_count, rung)
        numbers = [*default_numbers, *challengers[: max(quota - unfinished_count, 0)]] if challengers else []
        keys = [TrialKey(number, rung) for number in numbers if TrialKey(number, rung) not in results_by_key]
        pending_keys += keys
        unfinished_count += len(keys)
    return pending_keys + _find_pending_repeats(results, top_rung=rung_count - 1)


def _find_pending_repeats(results: Sequence[TrialResult], top_rung: int) -> list[TrialKey]:
    """The seed noise of the top rung is needed only if a trial has beaten the default there."""
    top_results = [result for result in results if result.rung == top_rung]
    objectives = {
        result.trial: result.final_objective
        for result in top_results
        if result.status == "complete" and not result.is_repeat
    }
    if DEFAULT_TRIAL not in objectives or objectives[DEFAULT_TRIAL] == min(objectives.values()):
        return []
    pending_numbers = {result.trial for result in results} - {result.trial for result in top_results}
    return [TrialKey(number, top_rung) for number in REPEAT_TRIALS if number in pending_numbers]
