"""Logs with a row for each request, whose list of the items shown becomes a slate with a row for each item."""

import shlex
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import EncodedColumn, encode_column, fill_nulls, hash_ids, map_codes
from recsimu.data.feedback_names import BOOLEAN_VALUES, get_feedback_kind, normalize_label
from recsimu.data.log import lengths_to_offsets
from recsimu.data.schema import ColumnMapping, ListFormat, LogSchema, ReadOptions
from recsimu.errors import InputError
from recsimu.ingest import limits
from recsimu.ingest.column_inference import SUFFIX_COLUMN
from recsimu.ingest.list_cells import Lists, infer_separator, split_cells
from recsimu.ingest.nested import is_list_type
from recsimu.ingest.rows import MAX_INVALID_FRACTION, RowBuffer
from recsimu.ingest.sorting import (
    argsort_by_keys,
    compute_group_minimum,
    compute_run_start_indices,
    find_run_starts,
    pack_pairs,
)
from recsimu.ingest.value_parsers import TimeFormat

MAX_INTERACTION_GAP_SECONDS = 1800
"""Consecutive interactions with one list belong to one slate if they are at most this far apart."""

_MIN_PARALLEL_FRACTION = 0.5
_MAX_FEEDBACK_LENGTH_RATIO = 0.8
"""Feedback rows whose lists are longer than this, relative to the impressions, describe slates and not items."""
_NO_CLICK_MARKERS = ("0", "-1", "none", "None", "null")
_PADDING_IDS = ("0", "-1", "PAD", "<pad>", "[PAD]")
_SUFFIX_SEPARATORS = "-:=_#"
_SUFFIX_SAMPLE_SIZE = 2000


@dataclass(frozen=True, eq=False)
class _ItemLists:
    name: str
    separator: str
    lists: Lists
    items: EncodedColumn
    """The encoded elements."""


def expand_list_rows(
    rows: RowBuffer, column_mapping: ColumnMapping, options: ReadOptions, reference_schema: LogSchema | None
) -> tuple[ColumnMapping, ListFormat | None]:
    """If the item column holds lists, replace each row with one for each item. Return the mapping and the format."""
    name = column_mapping.item
    # A table with slates and positions, such as `sample` writes, is flat even if the reference log held lists.
    has_flat_slates = (
        column_mapping.slate and column_mapping.position and reference_schema and reference_schema.list_format
    )
    separator = find_separator(rows.get_cells(name), name, None if has_flat_slates else reference_schema)
    if separator is None:
        if column_mapping.feedback == (SUFFIX_COLUMN,) or column_mapping.selected:
            raise InputError(f"Too few cells of {name!r} hold lists. Name the columns with --item and --feedback.")
        return column_mapping, None

    lists = split_cells(rows.get_cells(name), name, separator, is_exact=True)
    limits.check_event_count(len(lists.elements))
    if (is_oversized := lists.lengths > limits.MAX_SLATE_ITEMS).any():
        hint = f"Truncate the list in {name!r} at {rows.format_first_location(is_oversized)}, and any others that long."
        limits.check_slate_size(int(lists.lengths[is_oversized][0]), hint)
    rows.drop_rows(lists.lengths == 0, "an empty list of items")
    lists = Lists(lists.lengths[lists.lengths > 0], lists.elements)

    columns = {}
    if column_mapping.feedback == (SUFFIX_COLUMN,):
        is_expected = bool(options.feedback or reference_schema)
        ids, columns[SUFFIX_COLUMN] = _split_suffixes(lists.elements, name, is_expected=is_expected)
        lists = Lists(lists.lengths, ids)
    item_lists = _ItemLists(name, separator, lists, encode_column(lists.elements, name, rows.source.is_delimited))
    if columns:
        list_format = ListFormat(separator=separator, feedback="suffix")
    else:
        list_format, columns = _expand_feedback(rows, item_lists, column_mapping, reference_schema)
    if list_format.feedback != "selected":
        column_mapping = column_mapping.model_copy(update={"selected": None})
    column_mapping = _expand_item_attributes(rows, item_lists, column_mapping, options, columns)

    columns[name] = lists.elements
    positions = lists.get_positions()
    # Equal lists get equal hashes in any file and row order.
    element_hashes = map_codes(item_lists.items.codes, hash_ids(item_lists.items.ids), 0)
    weighted_hashes = element_hashes * (2 * positions + 1).astype(np.uint64)
    list_hashes = np.add.reduceat(weighted_hashes, lengths_to_offsets(lists.lengths)[:-1]) >> np.uint64(2)
    rows["list_hash"] = list_hashes.astype(np.int64)
    rows["list_length"] = lists.lengths.astype(np.int16)
    rows["slate"] = np.arange(len(rows), dtype=np.int32)
    rows.notes.append(f"Read {len(rows):,} lists of items as {len(positions):,} rows, with {list_format.describe()}.")
    rows.repeat_rows(lists.get_row_indices(), columns)
    rows["position"] = positions.astype(np.int32)
    _remove_padding(rows, item_lists)
    return column_mapping, list_format


def _remove_padding(rows: RowBuffer, item_lists: _ItemLists) -> None:
    """Remove an id such as 0 if it pads lists to one length, which shows in a list that ends in it twice."""
    lengths = item_lists.lists.lengths
    last_indices = (np.cumsum(lengths) - 1)[lengths > 1]
    for padding_id in _PADDING_IDS:
        is_padding = item_lists.items.is_in([padding_id])
        if (is_padding[last_indices] & is_padding[last_indices - 1]).any():
            rows.notes.append(f"List elements skipped because the id {padding_id} is padding: {is_padding.sum():,}.")
            rows.ignore_rows(is_padding)
            return


def find_separator(cells: pa.ChunkedArray, name: str, reference_schema: LogSchema | None) -> str | None:
    """Return the separator of a column, or None without lists. A later file may be too small to infer it from."""
    if reference_schema is None or name != reference_schema.roles.item or cells.type != pa.string():
        return infer_separator(cells, name)
    list_format = reference_schema.list_format
    return None if list_format is None else infer_separator(cells, name) or list_format.separator


# Feedback


def _split_suffixes(elements: pa.ChunkedArray, name: str, *, is_expected: bool) -> tuple[pa.ChunkedArray, ...]:
    """Split elements such as `N504-1` into ids and labels. Unless `is_expected`, the labels must be standard ones."""
    text = pc.utf8_trim_whitespace(elements.cast(pa.string()))
    sample = text[:_SUFFIX_SAMPLE_SIZE]
    labels_by_pattern = {}
    for separator in _SUFFIX_SEPARATORS:
        pattern = rf"^(?P<id>.+?){separator}(?P<label>-?[^{separator}]+)$"
        labels = pc.struct_field(pc.extract_regex(sample, pattern), "label")
        if labels.null_count <= MAX_INVALID_FRACTION * len(sample):
            labels_by_pattern[pattern] = {normalize_label(label) for label in pc.unique(labels.drop_null()).to_pylist()}
    if not labels_by_pattern:
        raise _build_feedback_error(name, "but there is no feedback column with a standard name")
    pattern = min(labels_by_pattern, key=lambda candidate: len(labels_by_pattern[candidate]))
    if not (
        is_expected or all(label in BOOLEAN_VALUES or get_feedback_kind(label) for label in labels_by_pattern[pattern])
    ):
        raise _build_feedback_error(name, "but there is no feedback column with a standard name")
    groups = pc.extract_regex(text, pattern)
    return pc.coalesce(pc.struct_field(groups, "id"), text), pc.struct_field(groups, "label")


def _expand_feedback(
    rows: RowBuffer, item_lists: _ItemLists, column_mapping: ColumnMapping, reference_schema: LogSchema | None
) -> tuple[ListFormat, dict[str, pa.ChunkedArray]]:
    """Return the format, and a cell for each item in each feedback column that does not describe whole rows."""
    separator = item_lists.separator
    lists_by_name = {name: split_cells(rows.get_cells(name), name, separator) for name in column_mapping.feedback}
    has_parallel_lists = any(
        lists.lengths.max() > 1 and _is_parallel(lists, item_lists) for lists in lists_by_name.values()
    )
    if column_mapping.selected and not has_parallel_lists:
        return ListFormat(separator=separator, feedback="selected"), _expand_selection(rows, item_lists, column_mapping)
    reference_format = reference_schema.list_format if reference_schema else None
    columns = {}
    list_format = ListFormat(separator=separator, feedback="row")
    for name, lists in lists_by_name.items():
        cells = rows.get_cells(name)
        expects_ids = reference_format is not None and reference_format.feedback == "ids"
        if _holds_item_ids(lists, name, item_lists, is_expected=expects_ids):
            columns[name] = pa.chunked_array([_match_item_ids(rows, lists, name, item_lists)])
            list_format = ListFormat(separator=separator, feedback="ids")
        elif _is_parallel(lists, item_lists):
            columns[name] = _align_lists(rows, lists, name, item_lists)
            list_format = ListFormat(separator=separator, feedback="parallel")
        elif is_list_type(cells.type) or (lists.lengths.max() > 1 and infer_separator(cells, name)):
            raise _build_feedback_error(item_lists.name, f"but the lists in {name!r} have other lengths and other ids")
    if columns and (row_columns := [name for name in column_mapping.feedback if name not in columns]):
        raise _build_feedback_error(item_lists.name, f"but {row_columns[0]!r} has one value for a whole list")
    return list_format, columns


def _is_parallel(lists: Lists, item_lists: _ItemLists) -> bool:
    """Return whether `lists` have an element for each item. A list of one item is evidence only if all are."""
    lengths = item_lists.lists.lengths
    is_evidence = (lengths > 1) | (lengths.max() == 1)
    return bool((lists.lengths == lengths)[is_evidence].mean() > _MIN_PARALLEL_FRACTION)


def _align_lists(rows: RowBuffer, lists: Lists, name: str, item_lists: _ItemLists) -> pa.ChunkedArray:
    lengths = item_lists.lists.lengths
    if (is_mismatched := lists.lengths != lengths).any():
        rows.notes.append(
            f"Lists in {name!r} that differ in length from their items, and count as blank: {is_mismatched.sum():,}, "
            f"first at {rows.format_first_location(is_mismatched)}."
        )
    return lists.resize_lists(lengths)


def _holds_item_ids(lists: Lists, name: str, item_lists: _ItemLists, *, is_expected: bool) -> bool:
    """Return whether `lists` hold ids of items, as opposed to labels, which may look like small ids."""
    if not len(lists.elements):
        return is_expected
    encoded = encode_column(lists.elements, name)
    if is_expected:
        return not _is_parallel(lists, item_lists) or _find_item_codes(encoded, item_lists).min() >= 0
    is_flag = set(map(normalize_label, encoded.ids[:3].to_pylist())) <= BOOLEAN_VALUES.keys() and len(encoded.ids) <= 2
    if is_flag or (_is_parallel(lists, item_lists) and item_lists.lists.lengths.max() > 1):
        return False
    is_item = _find_item_codes(encoded, item_lists) >= 0
    is_evidence = is_item | ~encoded.is_in(list(_NO_CLICK_MARKERS))
    return bool(is_item.sum() > is_evidence.sum() / 2)


def _find_item_codes(encoded: EncodedColumn, item_lists: _ItemLists) -> np.ndarray:
    return map_codes(encoded.codes, fill_nulls(pc.index_in(encoded.ids, item_lists.items.ids), -1))


def _match_item_ids(rows: RowBuffer, lists: Lists, name: str, item_lists: _ItemLists) -> np.ndarray:
    """Return the mask of the items shown whose id is in their row of `lists`."""
    encoded = encode_column(lists.elements, name, rows.source.is_delimited)
    item_codes = _find_item_codes(encoded, item_lists)
    is_id = (item_codes >= 0) | ((encoded.codes >= 0) & ~encoded.is_in(list(_NO_CLICK_MARKERS)))
    row_indices = lists.get_row_indices()[is_id]
    # The codes are shifted, as -1 is not a valid key. An unknown id gets a code that no item has.
    shown_pairs = pack_pairs(item_lists.lists.get_row_indices(), item_lists.items.codes + 2)
    listed_pairs = pack_pairs(row_indices, np.where(item_codes < 0, 0, item_codes + 2)[is_id])
    is_listed = np.isin(shown_pairs, listed_pairs)
    is_unmatched = ~np.isin(listed_pairs, shown_pairs[is_listed])
    if is_unmatched.any():
        location = rows.format_first_location(np.bincount(row_indices[is_unmatched], minlength=len(rows)) > 0)
        problem = f"{is_unmatched.sum():,} of {len(listed_pairs):,}, first at {location}"
        if is_unmatched.sum() > max(1, MAX_INVALID_FRACTION * len(listed_pairs)):
            raise _build_feedback_error(item_lists.name, f"but ids in {name!r} are not in their row's list ({problem})")
        rows.notes.append(f"Ids in {name!r} that are not in their row's list of items, and are ignored: {problem}.")
    return is_listed


def _expand_selection(
    rows: RowBuffer, item_lists: _ItemLists, column_mapping: ColumnMapping
) -> dict[str, pa.ChunkedArray]:
    """Give a row's feedback to the item that its `selected` column names, and a negative to the other items."""
    assert column_mapping.selected
    selected_lists = split_cells(rows.get_cells(column_mapping.selected), column_mapping.selected, item_lists.separator)
    is_selected = _match_item_ids(rows, selected_lists, column_mapping.selected, item_lists)
    columns = {}
    for name in dict.fromkeys(column_mapping.feedback + column_mapping.outcomes):
        cells = rows.get_cells(name)
        if pa.types.is_nested(cells.type):
            raise _build_feedback_error(item_lists.name, f"but {name!r} and {column_mapping.selected!r} conflict")
        text = cells.cast(pa.string())
        labels = map(normalize_label, pc.unique(text).drop_null()[: limits.MAX_CLASSES].to_pylist())
        has_names = name in column_mapping.feedback and any(
            label.isidentifier() and label not in BOOLEAN_VALUES for label in labels
        )
        item_text = text.take(item_lists.lists.get_row_indices())
        columns[name] = pc.if_else(pa.array(is_selected), item_text, "skip" if has_names else "0")
    return columns


def _build_feedback_error(item_column: str, problem: str) -> InputError:
    return InputError(
        f"The item column {item_column!r} holds lists, {problem}. Each item requires its own feedback: name a list of "
        "the same length or the clicked ids with --feedback, or pass "
        f"--feedback {shlex.quote(item_column)} for a suffix on each id, as in N504-1. If such a cell is one id, "
        "replace its brackets and separators with underscores."
    )


def check_row_feedback(
    rows: RowBuffer, column_mapping: ColumnMapping, negative_code: int, *, may_be_funnel: bool
) -> None:
    """Raise InputError if a row's feedback is about its slate. In a funnel, it may be about each of a few items."""
    is_negative = rows["feedback"] == negative_code
    lengths = rows["list_length"]
    if is_negative.all() or lengths[~is_negative].max() == 1:
        return
    # A list of n items has n rows, so the harmonic mean over rows is the mean over lists.
    feedback_length = 1 / np.mean(1 / lengths[~is_negative])
    if not (may_be_funnel and is_negative.any()) or feedback_length > _MAX_FEEDBACK_LENGTH_RATIO / np.mean(
        1 / lengths[is_negative]
    ):
        name = column_mapping.feedback[0]
        raise _build_feedback_error(column_mapping.item, f"but {name!r} has one value for a whole list")


# Other columns


def _expand_item_attributes(
    rows: RowBuffer,
    item_lists: _ItemLists,
    column_mapping: ColumnMapping,
    options: ReadOptions,
    columns: dict[str, pa.ChunkedArray],
) -> ColumnMapping:
    """Add to `columns` the positions, propensities, random flags and outcomes that are lists beside the items."""
    names = (column_mapping.position, column_mapping.propensity, column_mapping.random, *column_mapping.outcomes)
    for name in names:
        if name is None or name in columns:
            continue
        lists = split_cells(rows.get_cells(name), name, item_lists.separator)
        if _is_parallel(lists, item_lists):
            columns[name] = _align_lists(rows, lists, name, item_lists)
        elif name in column_mapping.outcomes or (name == column_mapping.position and options.position):
            flag = "--outcomes" if name in column_mapping.outcomes else "--position"
            raise InputError(
                f"{flag} requires a list with a value for each item in {item_lists.name!r}, unlike {name!r}."
            )
        elif name == column_mapping.position:
            column_mapping = column_mapping.model_copy(update={"position": None})
    return column_mapping


def identify_slates(
    rows: RowBuffer, list_format: ListFormat, time_format: TimeFormat | None, *, has_slate_column: bool
) -> None:
    """Give one `slate` and one `time` to the rows that repeat a request, so that their items merge as duplicates.

    Slates are numbered by time and content, which makes their order independent of the row order.
    """
    list_hashes = rows.pop_array("list_hash")
    if has_slate_column:
        if list_format.feedback != "row":
            rows["time"] = compute_group_minimum(rows["time"], *rows.get_arrays("user", "session", "slate"))
        return
    if time_format is None or time_format.kind == "days":
        return
    is_list_start = find_run_starts(rows["slate"])
    users, times, list_hashes = (values[is_list_start] for values in (rows["user"], rows["time"], list_hashes))
    order = argsort_by_keys(users, times, list_hashes)
    is_start = find_run_starts(users[order], list_hashes[order])
    has_interaction_rows = list_format.feedback == "selected" and time_format.kind == "clock"
    max_gap = MAX_INTERACTION_GAP_SECONDS * time_format.ticks_per_second if has_interaction_rows else 0
    is_start[1:] |= np.diff(times[order]) > max_gap
    ranks = np.argsort(order)[np.cumsum(is_list_start) - 1]
    rows["slate"] = np.cumsum(is_start, dtype=np.int32)[ranks]
    rows["time"] = times[order][compute_run_start_indices(is_start)][ranks]
    if merged_count := int((~is_start).sum()):
        rows.notes.append(
            f"Lists that repeat the user's previous list and are read as the same slate: {merged_count:,}."
        )
