"""When each item was in the catalog, as far as the times of its impressions show. docs/calendar.md states the test."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from recsimu.data.log import Log
from recsimu.data.vocabulary import PADDING_INDEX, Vocabulary

PERIOD_COUNT = 256
"""The log is divided into this many periods with equal numbers of events. They replace times, and fit in a uint8."""
LAST_PERIOD = PERIOD_COUNT - 1
FAMILY_WISE_ERROR_RATE = 0.001
"""Bounds the probability that any item of a stationary log is found to have left."""
RECENT_USER_COUNT = 10
"""An item's share of the traffic is measured on this many last users, so that it follows a decline."""
MIN_SHARE_RATIO = 0.1
"""An item that keeps this fraction of its share has only declined."""
HIGH_TURNOVER_FRACTION = 0.25
"""If departed items have more than this fraction of the events, expiry is normal, and the test uses a ratio of 1."""
MIN_ABSENCE_MILLISECONDS = 24 * 3600 * 1000
"""A shorter absence may be part of a daily cycle."""
MIN_LATER_USERS = 20
"""An absence from the events of fewer users may be personalization."""
STORAGE_KEYS = {"first_periods": "items.first_periods", "last_periods": "items.last_periods"}


@dataclass(frozen=True, eq=False)
class ItemCalendar:
    """Item `i` is available from `first_periods[i]` to `last_periods[i]`, inclusive. Both are `(items,)` uint8."""

    first_periods: np.ndarray
    last_periods: np.ndarray

    @property
    def is_departed(self) -> np.ndarray:
        """`(items,)` True for the items that had left by the end of the log."""
        return self.last_periods < LAST_PERIOD

    @property
    def departed_count(self) -> int:
        return int(np.count_nonzero(self.is_departed))

    def describe_departures(self) -> str:
        return (
            f"{self.departed_count:,} of {len(self.last_periods) - 1:,} items left the catalogue during the log. They "
            "are not shown in simulation after they left, and are served only if they are listed as allowed."
        )

    def flag_unavailable(self, items: np.ndarray, periods: np.ndarray) -> np.ndarray:
        """Return whether `items` had left or not yet arrived in `periods`. The two arrays are broadcast."""
        return (periods < self.first_periods[items]) | (periods > self.last_periods[items])

    def with_new_items(self, item_count: int) -> ItemCalendar:
        """Return a copy with `item_count` more items, which are always available."""
        return ItemCalendar(
            np.pad(self.first_periods, (0, item_count)),
            np.pad(self.last_periods, (0, item_count), constant_values=LAST_PERIOD),
        )

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {key: getattr(self, name) for name, key in STORAGE_KEYS.items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> Self | None:
        """Return None for an artifact without a calendar."""
        if STORAGE_KEYS["last_periods"] not in arrays:
            return None
        return cls(**{name: arrays[key] for name, key in STORAGE_KEYS.items()})


class CalendarFit(NamedTuple):
    calendar: ItemCalendar
    period_starts: np.ndarray
    """`(PERIOD_COUNT - 1,)` the time at which each period but the first starts. No artifact stores it."""

    def compute_periods(self, times: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.period_starts, times, side="right").astype(np.uint8)


def fit_calendar(log: Log, vocabulary: Vocabulary) -> CalendarFit | None:
    """Return the calendar of the items of `vocabulary`, or None if `log` has no times or none of them left."""
    if log.time is None:
        return None
    departed_items, last_times = find_departures(log, log.time)
    if not len(departed_items):
        return None
    # An arrival is a departure in reversed time.
    arrived_items, negated_first_times = find_departures(log, -log.time)
    period_starts = np.sort(log.time)[np.arange(1, PERIOD_COUNT) * log.events // PERIOD_COUNT]
    calendar = ItemCalendar(np.zeros(len(vocabulary), np.uint8), np.full(len(vocabulary), LAST_PERIOD, np.uint8))
    result = CalendarFit(calendar, period_starts)

    def set_periods(item_periods: np.ndarray, items: np.ndarray, periods: np.ndarray) -> None:
        rows = vocabulary.encode_items(log.item_ids.take(items).to_pylist())
        is_known = rows != PADDING_INDEX
        item_periods[rows[is_known]] = periods[is_known]

    set_periods(calendar.first_periods, arrived_items, result.compute_periods(-negated_first_times))
    # LAST_PERIOD denotes an item that has not left.
    set_periods(calendar.last_periods, departed_items, result.compute_periods(last_times).clip(max=LAST_PERIOD - 1))
    return result if calendar.departed_count else None


def find_departures(log: Log, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into `log.item_ids` of the items that left, and the last of `times`, `(events,)`, of each.

    Suppose that an item's last m users saw it within S events of the log, and that G events follow. If it kept the
    fraction r = MIN_SHARE_RATIO of its share, its last m - 1 impressions all miss the G with probability
    (S / (S + r G)) ** (m - 1). That p-value is compared with a Bonferroni-corrected FAMILY_WISE_ERROR_RATE.
    """
    last_times = np.full(len(log.item_ids), times.min())
    np.maximum.at(last_times, log.item, times)
    user_last_times = np.sort(np.maximum.reduceat(times, log.offsets[:-1]))
    later_user_counts = log.users - np.searchsorted(user_last_times, last_times, side="right")
    is_absent = (last_times <= times.max() - MIN_ABSENCE_MILLISECONDS) & (later_user_counts >= MIN_LATER_USERS)
    events = np.flatnonzero(is_absent[log.item])
    if not len(events):
        return events, times[events]

    # One user's impressions of an item are not independent, so only the last one counts.
    users = np.searchsorted(log.offsets, events, side="right") - 1
    pair_keys, pair_indices = np.unique(log.item[events].astype(np.int64) * log.users + users, return_inverse=True)
    pair_times = np.full(len(pair_keys), times.min())
    np.maximum.at(pair_times, pair_indices, times[events])
    pair_items = pair_keys // log.users
    pair_times = pair_times[np.lexsort((pair_times, pair_items))]
    items, user_counts = np.unique(pair_items, return_counts=True)
    recent_counts = np.minimum(user_counts, RECENT_USER_COUNT)
    window_start_times = pair_times[user_counts.cumsum() - recent_counts]

    # Events with tied times count towards S, which makes the test conservative for a log that has only dates.
    sorted_times = np.sort(times)
    window_starts = np.searchsorted(sorted_times, window_start_times, side="left")
    window_stops = np.searchsorted(sorted_times, last_times[items], side="right")
    window_sizes = window_stops - window_starts
    later_event_counts = log.events - window_stops

    def select_departed_items(share_ratio: float) -> np.ndarray:
        p_values = (window_sizes / (window_sizes + share_ratio * later_event_counts)) ** (recent_counts - 1)
        return items[p_values < FAMILY_WISE_ERROR_RATE / len(log.item_ids)]

    departed_items = select_departed_items(MIN_SHARE_RATIO)
    if np.bincount(log.item)[departed_items].sum() > HIGH_TURNOVER_FRACTION * log.events:
        departed_items = select_departed_items(1.0)
    return departed_items, last_times[departed_items]
