"""The flag that marks the rows whose item was drawn uniformly at random.

The array `random` of a `RowBuffer` holds 1 where the flag is set, 0 where it is not, and -1 where it is blank.
"""

import shlex

import numpy as np
import pyarrow.compute as pc

from recsimu.data.schema import ColumnMapping, ReadOptions
from recsimu.errors import InputError
from recsimu.ingest.column_inference import POSSIBLE_RANDOM_NAMES, filter_by_name
from recsimu.ingest.nested import is_list_type
from recsimu.ingest.rows import RowBuffer
from recsimu.ingest.value_parsers import parse_flags


def read_random_flag(
    rows: RowBuffer, column_mapping: ColumnMapping, options: ReadOptions, *, is_training: bool
) -> ColumnMapping:
    """Set the array `random`, and return the updated mapping."""
    name = column_mapping.random
    if name is None:
        if is_training and options.random is None:
            _reject_possible_flags(rows, column_mapping)
        return column_mapping
    cells = rows.get_cells(name)
    states, is_invalid = parse_flags(cells)
    if not is_invalid.any():
        rows["random"] = states
        return column_mapping
    if not (is_training or options.random):
        return column_mapping.model_copy(update={"random": None})
    raise InputError(
        f"--random requires a flag (0/1, true/false or yes/no), but {name!r} has "
        f"{cells[int(is_invalid.argmax())].as_py()!r} at {rows.format_first_location(is_invalid)}. "
        "Correct it, or pass --random '' if no column marks uniformly random impressions."
    )


def _reject_possible_flags(rows: RowBuffer, column_mapping: ColumnMapping) -> None:
    """Raise InputError if an unused column has set flags and a name that may mean a random draw."""
    used_columns = column_mapping.list_columns()
    for name in filter_by_name(rows.source.column_names, POSSIBLE_RANDOM_NAMES):
        if name in used_columns or name not in rows.source.list_common_columns():
            continue
        cells = rows.read_other_columns([name])[name]
        states, is_invalid = parse_flags(pc.list_flatten(cells) if is_list_type(cells.type) else cells)
        set_count = int((states == 1).sum())
        if set_count > is_invalid.sum():
            raise InputError(
                f"The flag {name!r} is set in {set_count:,} of {len(states):,} rows. Pass --random {shlex.quote(name)} "
                "if their items were drawn uniformly at random, whatever the user, or --random '' if they were not."
            )


def merge_random_flags(rows: RowBuffer, indices: np.ndarray, group_starts: np.ndarray) -> None:
    """Give the first row of each group of duplicates the flag of the group. An unset flag overrides a set one.

    The groups are the slices of `indices` that begin at `group_starts`. The flag of the row with the strongest
    feedback is not used, as it would correlate with the feedback.
    """
    states = rows["random"][indices]
    has_set_flag = np.logical_or.reduceat(states == 1, group_starts)
    has_unset_flag = np.logical_or.reduceat(states == 0, group_starts)
    rows["random"][indices[group_starts]] = np.select([has_unset_flag, has_set_flag], [0, 1], -1)
    if conflict_count := int((has_set_flag & has_unset_flag).sum()):
        rows.notes.append(f"Events whose duplicates disagree on --random, taken as not random: {conflict_count:,}.")


def extract_random_mask(rows: RowBuffer) -> np.ndarray | None:
    """Return `Log.is_random` for the final `rows`."""
    if "random" not in rows:
        return None
    states = rows.pop_array("random")
    if (is_blank := states < 0).any():
        rows.notes.append(
            f"Events with a blank --random flag, taken as not random: {is_blank.sum():,}, "
            f"first at {rows.format_first_location(is_blank)}."
        )
    is_random = states == 1
    return is_random if is_random.any() else None
