"""Temporal train/test splits. A user's held-out events always follow their training events."""

from dataclasses import replace
from datetime import datetime

import numpy as np

from recsimu.data.log import SESSION_ENDED, Log
from recsimu.errors import InputError

HELD_OUT_FRACTION = 0.1
MIN_SPLIT_SESSIONS = 100
"""With fewer completed sessions, holding out whole ones could hold out nothing."""
INVERSE_GOLDEN_RATIO = 0.6180339887


def apply_test_from(log: Log, test_from: datetime | None) -> Log:
    """Return `log` with its events from `test_from` on as the test split. `test_from` must have a time zone."""
    if test_from is None:
        return log
    if log.time is None:
        raise InputError("--test-from requires dates or timestamps, and this log has none. Name them with --time.")
    milliseconds = round(test_from.timestamp() * 1000)
    if not log.time.min() < milliseconds <= log.time.max():
        raise InputError(
            f"--test-from must be after the log's first event, at {format_time(log.time.min())}, and not after its "
            f"last, at {format_time(log.time.max())}, but is {format_time(milliseconds)}."
        )
    return replace(log, test_from=milliseconds)


def format_time(milliseconds: int) -> str:
    return str(np.datetime_as_string(np.datetime64(int(milliseconds), "ms"), unit="s", timezone="UTC"))


def compute_training_lengths(log: Log, fraction: float = HELD_OUT_FRACTION) -> np.ndarray:
    """Return each user's number of training events when the last `fraction` is held out. No slate is split.

    `log.test_from` replaces a positive `fraction`. A user who first appears from that time on has the length 0.
    """
    if log.test_from is not None and log.time is not None and fraction > 0:
        positions = np.where(log.time >= log.test_from, log.get_event_positions(), log.events)
        lengths = np.minimum(np.minimum.reduceat(positions, log.offsets[:-1]), log.lengths)
    elif log.session_ended is not None and has_complete_sessions(log.session_ended, log.offsets):
        # A fraction of each user's events would always include their last session end, which biases the labels.
        lengths = np.maximum(_count_session_prefix(log, log.session_ended, fraction), 1)
    else:
        lengths = np.maximum(log.lengths - _count_held_out(log.lengths, fraction), 1)
    if log.slot is not None:
        first_held_out = np.minimum(log.offsets[:-1] + lengths, log.events - 1)
        lengths -= np.where(lengths < log.lengths, log.slot[first_held_out], 0)
    return lengths


def has_complete_sessions(session_ended: np.ndarray, offsets: np.ndarray) -> bool:
    """Return whether most histories end with a session end, rather than at a cut-off that ignores sessions."""
    is_session_end = session_ended == SESSION_ENDED
    last_events = offsets[1:] - 1
    return bool(np.count_nonzero(is_session_end) >= MIN_SPLIT_SESSIONS and is_session_end[last_events].mean() > 0.5)


def get_held_out_mask(log: Log, lengths: np.ndarray) -> np.ndarray:
    """Return `(events,)`, true after each user's first `lengths` events."""
    return log.get_event_positions() >= np.repeat(lengths, log.lengths)


def select_training_events(log: Log, fraction: float = HELD_OUT_FRACTION) -> Log:
    """The result has no `test_from`, so splitting it again holds out the end of each history for validation."""
    return replace(log.select_users(np.arange(log.users), compute_training_lengths(log, fraction)), test_from=None)


def get_validation_and_test_masks(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """Return two `(events,)` masks: the events held out of the training split, and those held out of `log`."""
    test_mask = get_held_out_mask(log, compute_training_lengths(log))
    training_log = select_training_events(log)
    validation_mask = np.zeros_like(test_mask)
    validation_mask[~test_mask] = get_held_out_mask(training_log, compute_training_lengths(training_log))
    return validation_mask, test_mask


def _count_held_out(counts: np.ndarray, fraction: float) -> np.ndarray:
    """Return `fraction` of each count. A golden-ratio dither rounds it, so that small counts contribute too."""
    dither = np.arange(len(counts)) * INVERSE_GOLDEN_RATIO % 1
    return (counts * fraction + dither).astype(np.int64)


def _count_session_prefix(log: Log, session_ended: np.ndarray, fraction: float) -> np.ndarray:
    """Return each user's event count without the last `fraction` of their sessions."""
    is_boundary = np.append(True, session_ended == SESSION_ENDED)
    if log.slot is not None:
        is_boundary[:-1] &= log.slot == 0
    is_boundary[log.offsets] = True
    boundaries = np.flatnonzero(is_boundary)
    session_offsets = np.searchsorted(boundaries, log.offsets)
    held_out_session_counts = _count_held_out(np.diff(session_offsets), fraction)
    return boundaries[session_offsets[1:] - held_out_session_counts] - log.offsets[:-1]
