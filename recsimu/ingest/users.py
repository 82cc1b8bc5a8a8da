"""The user of each row: ids, anonymous rows, placeholder ids and user sampling."""

import shlex
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import EncodedColumn, build_encoded_column, encode_column, hash_ids, to_numpy_mask
from recsimu.data.schema import ColumnMapping, ReadOptions
from recsimu.errors import InputError
from recsimu.ingest.rows import RowBuffer

PLACEHOLDER_IDS = ("0", "-1", "guest", "anonymous", "anon", "unknown", "undefined", "none", "null", "nan", "na")
MIN_PLACEHOLDER_EVENTS = 50


@dataclass(frozen=True, eq=False)
class ParsedUsers:
    ids: pa.Array
    """(users,) strings."""
    is_session: np.ndarray
    """(users,) whether the user is a session that substitutes for a missing user id."""


def read_user_column(rows: RowBuffer, column_mapping: ColumnMapping, options: ReadOptions) -> ParsedUsers:
    """Set the arrays `user` and `session` of `rows`, and drop the rows that have neither."""

    def encode_ids(column_name: str) -> EncodedColumn:
        return encode_column(rows.get_cells(column_name), column_name, rows.source.is_delimited)

    sessions = None
    if column_mapping.session:
        sessions = encode_ids(column_mapping.session)
        rows["session"] = sessions.codes
    if column_mapping.user is None or column_mapping.user == column_mapping.session:
        assert sessions is not None
        users = sessions
    else:
        users = encode_ids(column_mapping.user)
    is_session = np.full(len(users.ids), users is sessions)

    is_anonymous = users.is_in([user_id.strip() for user_id in options.anonymous])
    if options.anonymous:
        users = EncodedColumn(np.where(is_anonymous, -1, users.codes), users.ids)
    if sessions is not None and not is_session.any() and (users.codes < 0).any():
        users, is_session = _substitute_sessions(users, sessions)

    rows["user"] = users.codes
    rows.drop_rows(is_anonymous & (users.codes < 0), "an anonymous user")
    if "" in options.anonymous:
        rows.drop_rows(rows["user"] < 0, "no user")
    else:
        hint = "If they are anonymous visitors, name their sessions with --session, or drop them with --anonymous ''."
        rows.drop_invalid_rows(rows["user"] < 0, "no user", hint)
    return ParsedUsers(users.ids, is_session)


def _substitute_sessions(users: EncodedColumn, sessions: EncodedColumn) -> tuple[EncodedColumn, np.ndarray]:
    """Use the session as the user in rows without one. Also return the mask of the ids that are sessions."""
    substitutes = EncodedColumn(np.where(users.codes < 0, sessions.codes, -1), sessions.ids).drop_unused_ids()
    substitute_ids = substitutes.ids
    # Session 7 must not be merged with user 7.
    while to_numpy_mask(pc.is_in(substitute_ids, users.ids)).any():
        substitute_ids = pc.binary_join_element_wise("session:", substitute_ids, "")
    codes = np.where(substitutes.codes >= 0, substitutes.codes + len(users.ids), users.codes)
    merged = build_encoded_column(codes, pa.concat_arrays([users.ids, substitute_ids]))
    return merged, to_numpy_mask(pc.is_in(merged.ids, substitute_ids))


def reject_placeholder_user(user_codes: np.ndarray, user_ids: pa.Array) -> None:
    """Raise InputError if one user has so large a fraction of the events that the id is probably a placeholder."""
    event_counts = np.bincount(user_codes)
    descending_counts = np.sort(event_counts[event_counts > 0])[::-1]
    user_count = len(descending_counts)
    if user_count < 2 or descending_counts[0] < MIN_PLACEHOLDER_EVENTS:
        return
    top_count = descending_counts[0]
    top_id = user_ids[int(event_counts.argmax())].as_py()
    fraction = top_count / len(user_codes)
    # The baseline is the fourth most active user, since a log may have several placeholders.
    ratio = top_count / descending_counts[min(4, user_count) - 1]
    min_fraction, min_ratio = (0.02, 5) if top_id.lower() in PLACEHOLDER_IDS else (0.05, 20)
    is_outlier = fraction > min_fraction and ratio > min_ratio
    is_majority = fraction > 0.5 and user_count >= 10
    if is_outlier or is_majority:
        # Without `=`, a value such as -1 would be parsed as a flag.
        flag = f"--anonymous{'=' if top_id.startswith('-') else ' '}{shlex.quote(top_id)}"
        raise InputError(
            f"The user {top_id!r} has {fraction:.0%} of all events ({top_count:,}), so the id is probably a "
            f"placeholder. Mark it with {flag} or, if it is a real user, pass --anonymous ''."
        )


def sample_users(rows: RowBuffer, user_ids: pa.Array, fraction: float) -> None:
    """Keep `fraction` of the users, selected by a hash of the id so that every file of a log gives the same ones."""
    is_sampled_user = hash_ids(user_ids, salt=1) / 2.0**64 <= fraction
    is_kept = is_sampled_user[rows["user"]]
    if not is_kept.any():
        raise InputError(
            f"--sample-users {fraction:g} keeps none of the {len(user_ids):,} users. Give a larger fraction."
        )
    rows.filter_rows(is_kept)
