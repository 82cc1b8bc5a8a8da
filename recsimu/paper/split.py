"""The training, validation and test events. All experiments use one split, so that they can share trainings."""

from dataclasses import dataclass, replace

import numpy as np

from recsimu.data.log import Log
from recsimu.data.splits import compute_training_lengths, get_held_out_mask
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.errors import InputError
from recsimu.training.dataset import Dataset, prepare_dataset

MIN_USERS_FOR_LAST_EVENT_TEST = 5_000
"""With this many users, one event per user is a large enough test set."""
MAX_VALIDATION_EVENTS = 10_000
RANKED_PAIR_BUDGET = 15_000_000
"""The whole catalog is ranked for a sample of events, whose size is this budget divided by the number of items."""
MIN_RANKED_EVENTS = 200
MAX_RANKED_EVENTS = 4_000


@dataclass(frozen=True, eq=False)
class ExperimentSplit:
    """Each field named `*_events` holds ascending indices into the events of the log."""

    dataset: Dataset
    users: np.ndarray
    """(events,) the user of every event."""
    is_positive: np.ndarray
    """(events,)"""
    tests_last_event: bool
    """True if feedback is tested on each user's last event, as in the paper, and False if on their last tenth."""
    validation_events: np.ndarray
    test_events: np.ndarray
    ordering_events: np.ndarray
    """The last tenth of each user who has both a positive and a negative there. Recommenders rank these lists."""
    next_item_validation_events: np.ndarray
    next_item_test_events: np.ndarray
    """The events whose item is ranked against the whole catalog."""


def split_log(log: Log) -> ExperimentSplit:
    """Hold out each user's last tenth for testing, and the last tenth of the remainder for validation."""
    tests_last_event = log.users >= MIN_USERS_FOR_LAST_EVENT_TEST
    validation_starts, test_starts = _compute_split_points(log, tests_last_event)
    dataset = prepare_dataset(log, validation=validation_starts, reserve=False)
    users = log.get_event_users()
    is_positive = log.feedback > log.classes.negative
    test_mask = get_held_out_mask(log, test_starts)
    validation_mask = get_held_out_mask(log, validation_starts) & ~test_mask
    rng = np.random.default_rng(0)

    def sample_events(mask: np.ndarray, max_count: int) -> np.ndarray:
        return np.sort(rng.permutation(np.flatnonzero(mask))[:max_count])

    validation_events = sample_events(validation_mask, MAX_VALIDATION_EVENTS)
    last_events = log.offsets[1:] - 1
    test_events = last_events[test_mask[last_events]] if tests_last_event else np.flatnonzero(test_mask)
    for name, events in (("validation", validation_events), ("test", test_events)):
        if len(np.unique(is_positive[events])) < 2:
            raise InputError(
                f"The log is too small to compare models on: its {len(events):,} {name} events "
                "must include a positive and a negative."
            )

    has_test_positive = np.bincount(users, weights=test_mask & is_positive) > 0
    has_test_negative = np.bincount(users, weights=test_mask & ~is_positive) > 0
    has_known_item = dataset.histories.item != PADDING_INDEX
    ranked_count = int(np.clip(RANKED_PAIR_BUDGET // len(dataset.vocabulary), MIN_RANKED_EVENTS, MAX_RANKED_EVENTS))
    return ExperimentSplit(
        dataset=dataset,
        users=users,
        is_positive=is_positive,
        tests_last_event=tests_last_event,
        validation_events=validation_events,
        test_events=test_events,
        ordering_events=np.flatnonzero(test_mask & (has_test_positive & has_test_negative)[users]),
        next_item_validation_events=sample_events(validation_mask & has_known_item, ranked_count // 2),
        next_item_test_events=sample_events(test_mask & has_known_item, ranked_count),
    )


def _compute_split_points(log: Log, tests_last_event: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the `(users,)` positions at which the validation events and the test events start.

    A user for whom a cut would leave no training event is not cut.
    """
    # The experiments do not score session ends, so they split by events even if the log has sessions.
    sessionless_log = replace(log, session_ended=None)
    test_starts = compute_training_lengths(sessionless_log)
    if tests_last_event:
        last_slate_sizes = 1 if log.slot is None else log.slot[log.offsets[1:] - 1].astype(np.int64) + 1
        test_starts = np.minimum(test_starts, log.lengths - last_slate_sizes)
    test_starts = np.where(test_starts > 0, test_starts, log.lengths)
    validation_starts = compute_training_lengths(sessionless_log.select_users(np.arange(log.users), test_starts))
    return np.where(validation_starts > 0, validation_starts, test_starts), test_starts
