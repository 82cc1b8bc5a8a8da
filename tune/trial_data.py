"""The dataset that all trials share, and the part of it that each rung trains on."""

from dataclasses import dataclass, replace

import numpy as np

from recsimu.data.item_features import ItemFeatures
from recsimu.data.log import Log, concatenate_ranges
from recsimu.data.random_sample import MIN_SAMPLE_SIZE, RANDOM_STREAM, find_random_sample, select_reserved_events
from recsimu.settings import Settings
from recsimu.training.dataset import RESERVED_FOLD, VALIDATION_FOLD, Dataset, prepare_dataset
from recsimu.training.side_inputs import drop_unusable_inputs
from tune.sampling import sample_users

EXCLUDED_FOLD = VALIDATION_FOLD - 1
"""The random events that the final fit reserves. The replay check uses them, so no trial trains or scores on them."""
MAX_SCORED_RANDOM_EVENTS = 10_000
MAX_SCORED_RANDOM_FRACTION = 0.1
"""Of the sample. No trial trains on the random events that it is scored on."""


@dataclass(frozen=True)
class TrialData:
    dataset: Dataset
    """Its RESERVED_FOLD holds the random events that trials are scored on."""
    sample: Log
    """The log of `dataset`."""
    full_event_count: int | None
    """The size of the final fit that a trial estimates. If None, a trial uses its settings unchanged."""

    def select_folds(self, fold_count: int) -> Dataset:
        """Return a dataset that trains the networks on `fold_count` folds. The item tables still cover all of them."""
        return replace(self.dataset, tables=self.dataset.tables[: 1 + fold_count])


def prepare_trial_data(
    log: Log, items: ItemFeatures | None, settings: Settings, event_count: int, *, is_multi_fidelity: bool
) -> TrialData:
    """Prepare a sample of at most `event_count` events of `log`."""
    users, lengths = sample_users(log, event_count, settings.seed)
    sample = drop_unusable_inputs(log.select_users(users, lengths))
    if not is_multi_fidelity:
        return TrialData(prepare_dataset(sample, items, reserve=settings.corrects_selection), sample, None)

    is_excluded, is_scored = split_random_events(log, concatenate_ranges(log.offsets[users], lengths))
    dataset = prepare_dataset(sample, items, reserve=is_excluded | is_scored)
    fold = np.select([is_excluded, is_scored], [EXCLUDED_FOLD, RESERVED_FOLD], dataset.fold).astype(np.int8)
    return TrialData(replace(dataset, fold=fold), sample, log.events)


def split_random_events(log: Log, events: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two masks over the indices `events`: those that a fit to `log` reserves, and those to score trials on."""
    is_reserved = np.isin(events, select_reserved_events(log))
    is_scored = np.zeros(len(events), bool)
    if (random_sample := find_random_sample(log)) is None:
        return is_reserved, is_scored
    # The random sample has a maximum size, so in a large log it may hold only reserved events.
    if random_sample.source == "random" and log.is_random is not None:
        is_random = log.is_random[events]
    else:
        is_random = np.isin(events, random_sample.events)
    candidates = np.random.default_rng([2, RANDOM_STREAM]).permutation(np.flatnonzero(is_random & ~is_reserved))
    candidates = candidates[: min(MAX_SCORED_RANDOM_EVENTS, int(MAX_SCORED_RANDOM_FRACTION * len(events)))]
    is_scored[candidates] = len(candidates) >= MIN_SAMPLE_SIZE
    return is_reserved, is_scored
