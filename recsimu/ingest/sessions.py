"""Session-end labels.

An event whose outcome the log cannot show is SESSION_CENSORED. Censoring only the last event of a possibly truncated
session would remove the session ends and keep the continuations before them, which overestimates session length. The
censored events are therefore selected independently of whether the session continued.
"""

import re

import numpy as np

from recsimu.data.log import SESSION_CENSORED, SESSION_CONTINUED, SESSION_ENDED
from recsimu.errors import InputError
from recsimu.ingest.rows import RowBuffer
from recsimu.ingest.sorting import argsort_by_keys, find_run_ends, find_run_starts
from recsimu.ingest.value_parsers import TimeFormat

DEFAULT_GAP_QUANTILE = 0.99
"""Without --session-gap, the censoring window is this quantile of the intervals between events of a session."""
MIN_TRUNCATED_USER_FRACTION = 0.02
"""Histories count as truncated at the maximum length if more than this fraction of the users have that length."""

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_DURATION_PATTERN = re.compile(r"(?P<amount>\d+\.?\d*) ?(?P<unit>s|sec|seconds?|m|min|minutes?|h|hours?|d|days?)")


def parse_session_gap(text: str) -> float:
    """Parse a duration such as `30m` into seconds."""
    match = _DURATION_PATTERN.fullmatch(text.strip().lower())
    if not match or float(match["amount"]) == 0:
        raise InputError(f"--session-gap takes a duration with its unit, such as 90s, 30m or 2h, not {text!r}.")
    return float(match["amount"]) * _SECONDS_PER_UNIT[match["unit"][0]]


def label_session_ends(
    rows: RowBuffer,
    *,
    slots: np.ndarray | None,
    time_format: TimeFormat | None,
    gap_seconds: float | None,
    is_session_user: np.ndarray,
) -> np.ndarray | None:
    """Return SESSION_CONTINUED, SESSION_ENDED or SESSION_CENSORED for each sorted row, or None without sessions.

    A slate's label is on its last row. `is_session_user`, of shape `(users,)`, marks the users that are sessions.
    """
    clock = time_format if time_format and time_format.kind == "clock" else None
    gap_ticks = gap_seconds * clock.ticks_per_second if gap_seconds and clock else None
    if "session" not in rows and gap_ticks is None:
        return None
    step_rows = slice(None) if slots is None else find_run_ends(slots == 0)
    users = rows["user"][step_rows]
    sessions = rows["session"][step_rows] if "session" in rows else np.zeros(len(users), np.int32)

    # Sessions may overlap, as on two devices, so the steps are grouped by session.
    order = argsort_by_keys(users, sessions)
    is_last = find_run_ends(find_run_starts(users[order], sessions[order]))
    if clock is None:
        is_censored = (sessions < 0) | _find_censored_steps(users, sessions, is_session_user)
    else:
        times = rows["time"][step_rows]
        intervals = np.diff(times[order], append=0)
        time_to_log_end = times.max() - times
        if gap_ticks is None:
            window = 0.0 if is_last.all() else float(np.quantile(intervals[~is_last], DEFAULT_GAP_QUANTILE))
            is_censored = (sessions < 0) | (time_to_log_end <= window)
        else:
            is_last |= intervals > gap_ticks
            is_censored = time_to_log_end <= gap_ticks

    step_labels = np.empty(len(users), np.int8)
    step_labels[order] = np.where(is_last, SESSION_ENDED, SESSION_CONTINUED)
    step_labels[is_censored] = SESSION_CENSORED
    labels = np.full(len(rows), SESSION_CONTINUED, np.int8)
    labels[step_rows] = step_labels
    return labels


def _find_censored_steps(users: np.ndarray, sessions: np.ndarray, is_session_user: np.ndarray) -> np.ndarray:
    """Return the censoring mask of a log without timestamps, in which any user's final session may be truncated."""
    is_last = find_run_ends(find_run_starts(users))
    last_indices = np.flatnonzero(is_last)
    history_lengths = np.diff(last_indices, prepend=-1)
    in_final_session = sessions == np.repeat(sessions[last_indices], history_lengths)
    if in_final_session.all():
        # With one session per user, the user ids are equivalent to session ids.
        return np.zeros(len(users), bool)
    # If many histories have the maximum length, they were truncated at it, and only the last outcome is missing.
    is_longest = history_lengths == history_lengths.max()
    has_length_limit = is_longest.sum() > max(1, MIN_TRUNCATED_USER_FRACTION * len(history_lengths))
    is_truncated = np.repeat(is_longest & has_length_limit, history_lengths)
    return np.where(is_truncated, is_last, in_final_session) & ~is_session_user[users]
