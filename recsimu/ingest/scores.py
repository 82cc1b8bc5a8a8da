"""`read_scores`, which reads the output of a batch ranker: a table of user, item and score."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from recsimu.data.encoded_column import EncodedColumn, encode_column
from recsimu.data.feedback_names import normalize_column_name
from recsimu.data.numeric import parse_floats
from recsimu.errors import InputError
from recsimu.ingest.column_inference import ITEM_NAMES, USER_NAMES, filter_by_name, format_columns
from recsimu.ingest.paths import fetch_source
from recsimu.ingest.sorting import pack_pairs
from recsimu.ingest.sources import Source, open_source
from recsimu.ingest.value_parsers import find_filled_cells

_SCORE_NAMES = frozenset({"score", "prediction"})
_RANK_NAMES = frozenset({"rank"})
_HEADER_NAMES = USER_NAMES | ITEM_NAMES | _SCORE_NAMES | _RANK_NAMES


@dataclass(frozen=True, eq=False)
class Scores:
    """One row for each distinct pair of a user and an item, in the order of the source."""

    users: EncodedColumn
    items: EncodedColumn
    values: np.ndarray
    """`(rows,)` float64. A higher value is better, so a rank is negated."""


def read_scores(source: Any, *, encoding: str | None = None, delimiter: str | None = None) -> Scores:
    """Read a score table from any source that `read_log` accepts. Without a column `score`, `rank` gives the order."""
    with fetch_source(source) as fetched_source:
        opened_source = open_source(
            fetched_source, lambda cell: normalize_column_name(cell) in _HEADER_NAMES, encoding, delimiter=delimiter
        )
        columns = opened_source.column_names
        has_ranks = not filter_by_name(columns, _SCORE_NAMES) and bool(filter_by_name(columns, _RANK_NAMES))
        user_column = _find_column(columns, USER_NAMES, "user")
        item_column = _find_column(columns, ITEM_NAMES, "item")
        score_column = _find_column(columns, _RANK_NAMES if has_ranks else _SCORE_NAMES, "score")
        table = opened_source.read_columns([user_column, item_column, score_column])
    _reject_rows(opened_source, opened_source.overlong_rows, "more cells than its header")

    users = encode_column(table[user_column], user_column, opened_source.is_delimited)
    items = encode_column(table[item_column], item_column, opened_source.is_delimited)
    values = parse_floats(table[score_column], score_column)
    rows = np.flatnonzero((users.codes >= 0) | (items.codes >= 0) | find_filled_cells(table[score_column]))
    if not len(rows):
        raise InputError("The score table (--policy) has no rows.")
    _reject_rows(opened_source, rows[users.codes[rows] < 0], f"no id in {user_column!r}")
    _reject_rows(opened_source, rows[items.codes[rows] < 0], f"no id in {item_column!r}")
    _reject_rows(opened_source, rows[np.isnan(values[rows])], f"no finite number in {score_column!r}")

    pair_keys = pack_pairs(users.codes[rows], items.codes[rows])
    _, first_indices, pair_indices = np.unique(pair_keys, return_index=True, return_inverse=True)
    is_conflict = values[rows] != values[rows[first_indices]][pair_indices]
    _reject_rows(opened_source, rows[is_conflict], f"a second, different {score_column!r} for one user and item")
    rows = np.sort(rows[first_indices])
    return Scores(
        users=EncodedColumn(users.codes[rows], users.ids),
        items=EncodedColumn(items.codes[rows], items.ids),
        values=-values[rows] if has_ranks else values[rows],
    )


def _find_column(columns: list[str], standard_names: Collection[str], role: str) -> str:
    candidates = filter_by_name(columns, {role}) or filter_by_name(columns, standard_names)
    if len(candidates) != 1:
        raise InputError(
            f"The score table (--policy) needs exactly one {role} column. {format_columns(columns)} "
            "Name its columns user, item and score."
        )
    return candidates[0]


def _reject_rows(source: Source, row_indices: np.ndarray, fault: str) -> None:
    if len(row_indices):
        raise InputError(
            f"The score table (--policy) has {fault} at {source.format_location(int(row_indices[0]))}. "
            f"Rows with this fault: {len(row_indices):,}. Correct or remove them."
        )
