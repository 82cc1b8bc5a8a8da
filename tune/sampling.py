"""The sample of a log on which trials train, and its size."""

import math
from collections.abc import Callable

import numpy as np

from recsimu.data.log import Log
from recsimu.training.dataset import MAX_TRAINING_EXAMPLES

MAX_EVENTS = 60_000
MAX_EVENTS_PER_TRIAL = 7_500
"""A multi-fidelity search may exceed MAX_EVENTS up to this many times its number of trials."""
MIN_EVENTS = 10_000
MIN_USERS = 20
MIN_EVENTS_PER_CLASS = 200
"""The expected count of positives, and of negatives, in the sample. It takes precedence over the maximum."""
MAX_TIMING_RUNS = 3
MIN_GROWTH_FACTOR = 1.2
"""A smaller increase of the sample size does not justify another timing run."""


def sample_users(log: Log, event_count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the arguments of `Log.select_users` for random users with at most `event_count` events in total.

    A history is truncated to `event_count // MIN_USERS` events, so that no single user dominates the sample.
    """
    if log.events <= event_count:
        return np.arange(log.users), log.lengths
    users = np.random.default_rng(seed).permutation(log.users)
    lengths = np.minimum(log.lengths, event_count // MIN_USERS)
    users = np.sort(users[np.cumsum(lengths[users]) <= event_count])
    return users, lengths[users]


def get_min_sample_size(log: Log) -> int:
    positive_rate = float(np.mean(log.feedback > log.classes.negative))
    minority_rate = max(min(positive_rate, 1 - positive_rate), 1e-9)
    return max(MIN_EVENTS, int(MIN_EVENTS_PER_CLASS / minority_rate))


def get_max_sample_size(trial_count: int, *, is_multi_fidelity: bool) -> int:
    if not is_multi_fidelity:
        return MAX_EVENTS
    return min(max(MAX_EVENTS_PER_TRIAL * trial_count, MAX_EVENTS), MAX_TRAINING_EXAMPLES)


def choose_sample_size(log: Log, max_event_count: int, seconds: float, estimate_seconds: Callable[[int], float]) -> int:
    """Return the largest event count on which a search takes at most `seconds`, and at least the minimum.

    `estimate_seconds(event_count)` times a trial. The count starts at the minimum, which keeps the timing runs short.
    The duration grows at most linearly with the count, so a proportional increase never exceeds `seconds`.
    """
    event_count = get_min_sample_size(log)
    max_event_count = max(max_event_count, event_count)
    if seconds == math.inf:
        return max_event_count
    for _ in range(MAX_TIMING_RUNS):
        if event_count >= min(max_event_count, log.events):
            break
        growth_factor = seconds / estimate_seconds(event_count)
        event_count = min(int(event_count * max(growth_factor, 1)), max_event_count)
        if growth_factor < MIN_GROWTH_FACTOR:
            break
    return event_count
