"""The events of a log that are a uniform sample of the catalog, and therefore free of selection bias."""

from typing import Literal, NamedTuple

import numpy as np

from recsimu.data.log import Log
from recsimu.data.splits import get_held_out_mask

type SampleSource = Literal["random", "propensities"]

MIN_SAMPLE_SIZE = 200
MAX_SAMPLE_SIZE = 30_000
MIN_SUPPORT = 0.8
"""Propensities give a uniform sample only if the logging policy could have shown this fraction of the catalog."""
MAX_CLIPPED_WEIGHT = 0.05
"""The lowest propensities are raised until this fraction of the total importance weight is lost."""
RESERVED_FRACTION = 0.05
MIN_RESERVED_EVENTS = 2000
MAX_RESERVED_FRACTION = 0.2
"""Training gives up RESERVED_FRACTION of the events, or more of a small log, to the selection model."""
RANDOM_STREAM = 7919
"""A synthetic log may have been drawn with a small seed, whose numbers must not be used again to sample it."""


class RandomSample(NamedTuple):
    source: SampleSource
    events: np.ndarray
    """`(events,)` indices into the log, in random order, so that any prefix is a uniform sample too."""


def find_random_sample(log: Log) -> RandomSample | None:
    """Return the marked random events or, if they are too few, a rejection sample by propensity, if there is one."""
    rng = np.random.default_rng([0, RANDOM_STREAM])
    if log.is_random is not None and log.is_random.sum() >= MIN_SAMPLE_SIZE:
        return RandomSample("random", rng.permutation(np.flatnonzero(log.is_random))[:MAX_SAMPLE_SIZE])
    if log.propensity is None or estimate_support(log) < MIN_SUPPORT:
        return None
    # Accepting an event with a probability proportional to 1 / propensity makes every item equally likely.
    events = np.flatnonzero(rng.random(log.events) * log.propensity < _find_propensity_floor(log.propensity))
    if len(events) < MIN_SAMPLE_SIZE:
        return None
    return RandomSample("propensities", rng.permutation(events)[:MAX_SAMPLE_SIZE])


def select_reserved_events(training_log: Log) -> np.ndarray:
    """Return the indices of the random events that nothing is trained on."""
    sample = find_random_sample(training_log)
    if sample is None:
        return np.zeros(0, np.int64)
    event_count = training_log.events
    max_count = min(max(RESERVED_FRACTION * event_count, MIN_RESERVED_EVENTS), MAX_RESERVED_FRACTION * event_count)
    return sample.events[: int(max_count)]


def select_untrained_events(log: Log, training_lengths: np.ndarray) -> np.ndarray:
    """Return, in random order, the random events that are reserved or follow a user's first `training_lengths`."""
    sample = find_random_sample(log)
    if sample is None:
        return np.zeros(0, np.int64)
    is_held_out = get_held_out_mask(log, training_lengths)
    training_log = log.select_users(np.arange(log.users), training_lengths)
    reserved_events = np.flatnonzero(~is_held_out)[select_reserved_events(training_log)]
    events = np.concatenate([reserved_events, sample.events[is_held_out[sample.events]]])
    return np.random.default_rng([1, RANDOM_STREAM]).permutation(events)


def estimate_support(log: Log) -> float:
    """Return the fraction of the catalog that had a positive propensity: the mean of 1 / propensity, over its size."""
    assert log.propensity is not None
    propensities = log.propensity[log.propensity > 0]
    return float((1 / propensities).mean(dtype=np.float64)) / len(log.item_ids) if len(propensities) else 0.0


def _find_propensity_floor(propensities: np.ndarray) -> float:
    """Return the highest floor on `propensities` that MAX_CLIPPED_WEIGHT allows."""
    weights = np.sort(1 / propensities[propensities > 0].astype(np.float64))[::-1]
    clipped_weights = weights.cumsum() - weights * np.arange(1, len(weights) + 1)
    return float(1 / weights[clipped_weights <= MAX_CLIPPED_WEIGHT * weights.sum()][-1])
