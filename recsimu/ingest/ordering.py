"""The order of events: the time of each row, ties, duplicates, slates, and checks that the order is meaningful."""

import re
import shlex

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import encode_column, hash_ids, to_numpy_mask
from recsimu.data.feedback_names import normalize_column_name, split_words
from recsimu.data.numeric import Column, parse_floats
from recsimu.data.schema import ColumnMapping, LogSchema, ReadOptions
from recsimu.errors import InputError
from recsimu.ingest import limits
from recsimu.ingest.context import select_context
from recsimu.ingest.outcomes import merge_outcomes
from recsimu.ingest.random_flag import merge_random_flags
from recsimu.ingest.rows import RowBuffer
from recsimu.ingest.sorting import (
    argsort_by_keys,
    compute_dense_ranks,
    compute_group_minimum,
    compute_run_start_indices,
    find_run_starts,
    find_ties,
    is_sorted,
    pack_pairs,
)
from recsimu.ingest.value_parsers import (
    ParsedTimes,
    TimeFormat,
    combine_date_and_time,
    find_date_cells,
    find_filled_cells,
    parse_times,
)

CHRONOLOGICAL_ORDERS = ("oldest-first", "newest-first")
"""The values of `--order` under which the row order is the event order."""
MIN_ORDER_EVIDENCE_ROWS = 30
"""A pattern in fewer adjacent rows than this may be random."""

_ORDER_HINT = (
    "--order oldest-first or --order newest-first if the rows are in order, or --order unknown if they are not"
)
_TIME_WORD_PATTERN = re.compile(r".*(time|stamp|date|epoch|millis|micros).*|ts|dt|t|at|on|when|day|utc|unix|created")


def get_row_order_key(rows: RowBuffer, row_order: str | None) -> np.ndarray:
    """Return a key that sorts the rows oldest first, assuming that the source has them in `row_order`."""
    return -rows["row"] if row_order == "newest-first" else rows["row"]


# Reading the columns that determine the order


def read_slate_columns(rows: RowBuffer, column_mapping: ColumnMapping, options: ReadOptions) -> ColumnMapping:
    """Set the arrays `slate` and `position`, with -1 for missing values, and return the updated mapping.

    A column that was inferred as the position but holds no numbers is left unused.
    """
    if column_mapping.slate:
        rows["slate"] = encode_column(rows.get_cells(column_mapping.slate), column_mapping.slate).codes
    if not column_mapping.position:
        return column_mapping
    positions = parse_floats(rows.get_cells(column_mapping.position), column_mapping.position)
    is_valid = np.isfinite(positions)
    if not is_valid.any():
        if options.position or ("position" not in rows and column_mapping.slate):
            raise InputError(f"--position requires numbers, and the column {column_mapping.position!r} has none.")
        return column_mapping.model_copy(update={"position": None})
    valid_positions = positions[is_valid]
    fits_int32 = not (valid_positions % 1).any() and np.ptp(valid_positions) < 2**31
    ranks = np.nan_to_num(positions - valid_positions.min()) if fits_int32 else compute_dense_ranks(positions)
    rows["position"] = np.where(is_valid, ranks, -1).astype(np.int32)
    return column_mapping


def read_times(
    rows: RowBuffer, column_mapping: ColumnMapping, options: ReadOptions, reference_schema: LogSchema | None
) -> tuple[ColumnMapping, TimeFormat | None]:
    """Set the array `time`. Return the updated mapping and the time format, which is None if row order is used."""
    name = column_mapping.time
    if name is None:
        return _derive_times(rows, column_mapping, options, reference_schema)

    cells = rows.get_cells(name)
    times = parse_times(cells, name, options.dates)
    if times.may_be_serial_dates:
        rows.notes.append(
            f"The numbers in {name!r} only order the events. If they are a spreadsheet's dates, export them as "
            "2024-01-31 18:30:00 to keep the calendar."
        )
    day_column = column_mapping.day
    is_day_explicit = bool(options.time or (reference_schema and reference_schema.roles.day))
    if day_column and _requires_day_column(rows, times, day_column, is_day_explicit):
        times = combine_date_and_time(parse_times(rows.get_cells(day_column), day_column, options.dates), times)
    elif times.format.kind == "time of day":
        _check_placeholder_time(times, name, options.order)
        rows.notes.append(f"The column {name!r} has the same value in every row, so it is not used as the time.")
        return _derive_times(rows, column_mapping.model_copy(update={"time": None}), options, reference_schema)
    else:
        column_mapping = column_mapping.model_copy(update={"day": None})

    rows["time"] = times.values
    if not times.is_valid.all():
        _drop_invalid_times(rows, cells, times.is_valid, has_day_column=column_mapping.day is not None)
    if times.format.kind == "steps" and column_mapping.session and column_mapping.user:
        _renumber_session_steps(rows, name, options.order)
    return column_mapping, times.format


def _derive_times(
    rows: RowBuffer, column_mapping: ColumnMapping, options: ReadOptions, reference_schema: LogSchema | None
) -> tuple[ColumnMapping, TimeFormat | None]:
    """Implement `read_times` for a log without a time column, from an event index or else from the row order."""
    may_have_event_index = normalize_column_name(column_mapping.position or "") == "position" and not (
        "slate" in rows or reference_schema or options.order
    )
    if may_have_event_index and _is_position_event_index(rows):
        rows["time"] = rows.pop_array("position").astype(np.int64)
        column_mapping = column_mapping.model_copy(update={"time": column_mapping.position, "position": None})
        return column_mapping, TimeFormat("steps")

    reference_uses_row_order = reference_schema is not None and reference_schema.clock == "rows"
    if options.order is None and not reference_uses_row_order:
        _check_unused_time_columns(rows, column_mapping, options)
    rows["time"] = get_row_order_key(rows, options.order).astype(np.int64)
    if "slate" not in rows:
        column_mapping = column_mapping.model_copy(update={"position": None})
    return column_mapping, None


def _is_position_event_index(rows: RowBuffer) -> bool:
    """Return whether `position` numbers each user's events, as opposed to the items of a page."""
    order = argsort_by_keys(rows["user"], rows["position"])
    return bool((rows["position"] >= 0).all() and find_run_starts(rows["user"][order], rows["position"][order]).all())


def _requires_day_column(rows: RowBuffer, times: ParsedTimes, day_column: str, is_day_explicit: bool) -> bool:
    if times.format.kind == "steps":
        return is_day_explicit or _has_daily_step_restart(rows, times, day_column)
    return times.format.kind == "time of day"


def _has_daily_step_restart(rows: RowBuffer, steps: ParsedTimes, day_column: str) -> bool:
    """Return whether some user has the same step number on two days."""
    days = encode_column(rows.get_cells(day_column), day_column).codes
    indices = np.flatnonzero(steps.is_valid & (days >= 0))
    indices = indices[argsort_by_keys(rows["user"][indices], steps.values[indices])]
    repeats_step = ~find_run_starts(rows["user"][indices], steps.values[indices])
    return bool((repeats_step & find_run_starts(days[indices])).any())


def _check_placeholder_time(times: ParsedTimes, name: str, row_order: str | None) -> None:
    """Raise InputError for times of day without dates, unless they are constant and `row_order` replaces them."""
    if np.ptp(times.values[times.is_valid]) != 0:
        raise InputError(f"{name!r} holds times of day. Name the date column too: --time DATE,{name}")
    if row_order is None:
        raise InputError(
            f"{name!r} has the same value in every row. Name another column with --time, or pass {_ORDER_HINT}."
        )


def _drop_invalid_times(rows: RowBuffer, cells: Column, is_valid: np.ndarray, *, has_day_column: bool) -> None:
    # With a day column, either of the two cells may be the invalid one, so no example is reported.
    if cells.type == pa.string() and not has_day_column:
        is_unparsable = find_filled_cells(cells) & ~is_valid
    else:
        is_unparsable = np.zeros(len(rows), bool)
    is_missing = ~is_valid & ~is_unparsable
    rows.drop_invalid_rows(is_missing, "no time")
    example = cells[int(is_unparsable.argmax())].as_py()
    hint = f"Write times as numbers or as 2024-01-31 18:30:00, not {example!r}, or name another column with --time."
    rows.drop_invalid_rows(is_unparsable[~is_missing], "a time that cannot be read", hint)


def _renumber_session_steps(rows: RowBuffer, name: str, row_order: str | None) -> None:
    """If the step numbers restart in every session, renumber them so that sessions follow each other in `row_order`."""
    users = rows["user"]
    sessions = rows["session"]
    steps = rows["time"]
    order = argsort_by_keys(users, sessions, steps)
    first_rows = order[find_run_starts(users[order], sessions[order]) & (sessions[order] >= 0)]
    first_rows = first_rows[argsort_by_keys(users[first_rows], steps[first_rows])]
    is_later_session = ~find_run_starts(users[first_rows])
    repeats_first_step = ~find_run_starts(users[first_rows], steps[first_rows])
    if not is_later_session.any() or repeats_first_step[is_later_session].mean() < 0.5:
        return
    if row_order is None:
        raise InputError(
            f"{name!r} restarts in every session, so it does not determine the order of the sessions. "
            f"Name a timestamp column with --time, or pass {_ORDER_HINT}."
        )
    if row_order == "unknown":
        session_keys = sessions
    else:
        session_keys = compute_group_minimum(get_row_order_key(rows, row_order), users, sessions)
    order = argsort_by_keys(session_keys, steps)
    rows["time"] = np.empty(len(rows), np.int64)
    rows["time"][order] = np.cumsum(find_run_starts(session_keys[order], steps[order]))


# Time columns with non-standard names


def _check_unused_time_columns(rows: RowBuffer, column_mapping: ColumnMapping, options: ReadOptions) -> None:
    """Raise InputError if an unused column holds event times that contradict the row order."""
    used_columns = column_mapping.list_columns()
    samples = rows.source.sample_columns()
    names = [name for name, sample in samples.items() if name not in used_columns and _is_time_column(sample, name)]
    if not names:
        return
    table = rows.read_other_columns(names)
    for name in names:
        try:
            times = parse_times(table[name], name, options.dates)
        except InputError:
            raise _build_unused_time_error(name) from None
        users = rows["user"][times.is_valid]
        items = rows["item"][times.is_valid]
        values = times.values[times.is_valid]
        if _is_attribute(values, users) or _is_attribute(values, items):
            continue
        order = argsort_by_keys(users)
        if not is_sorted(users[order], values[order]):
            raise _build_unused_time_error(name)
        rows.notes.append(f"The row order agrees with the times in {name!r}. To use them, pass --time {name}")


def _is_time_column(sample: Column, name: str) -> bool:
    if pa.types.is_timestamp(sample.type) or pa.types.is_date(sample.type):
        return True
    filled_count = len(sample) - sample.null_count
    if sample.type == pa.string() and to_numpy_mask(find_date_cells(sample)).sum() > filled_count / 2:
        return True
    # An epoch number cannot be distinguished from an id by its value, so the name must indicate a time too.
    if not len(sample) or not any(map(_TIME_WORD_PATTERN.fullmatch, split_words(name))):
        return False
    try:
        times = parse_times(sample, name, "day-first")
    except InputError:
        return False
    return times.format.kind in ("clock", "days") and bool(times.is_valid.any())


def _is_attribute(values: np.ndarray, keys: np.ndarray) -> bool:
    """Return whether `keys` repeat and each has one value, as a user has one sign-up date."""
    order = argsort_by_keys(keys)
    key_count = find_run_starts(keys[order]).sum()
    return bool(key_count < len(keys) and find_run_starts(keys[order], values[order]).sum() == key_count)


def _build_unused_time_error(name: str) -> InputError:
    return InputError(
        f"There is no time column with a standard name, but {name!r} holds times. Pass --time {shlex.quote(name)} if "
        "they are the times of the events, or --order oldest-first to use the order of the rows."
    )


# Sorting and duplicates


def sort_events(
    rows: RowBuffer,
    *,
    item_ids: pa.Array,
    time_format: TimeFormat | None,
    row_order: str | None,
    impression_code: int | None,
    context: dict[str, pa.ChunkedArray],
    has_list_rows: bool,
) -> int:
    """Sort by user, time and a hash of the item, merge duplicates, and return the number of rows merged.

    Duplicates keep their strongest feedback. `impression_code`, the negative class of a funnel, ranks below all other
    feedback. If the time is too coarse to distinguish events, repeats of an item are kept unless they share a slate.
    The same holds with `has_list_rows`, where each list is a request of its own.
    """
    if time_format is None and row_order == "unknown":
        rows["time"] = pack_pairs(_rank_by_hash(rows["item"], item_ids), rows["row"])
    if not is_sorted(rows["user"], rows["time"]):
        rows.reorder_rows(argsort_by_keys(rows["user"], rows["time"]))
    tied, run_ids = find_ties(rows["user"], rows["time"])
    if not len(tied):
        return 0

    strengths = rows["feedback"][tied]
    if impression_code is not None:
        strengths = np.where(strengths == impression_code, -1, strengths)
    # The first duplicate is kept, so every array is a sort key. Otherwise the result would depend on the row order.
    other_keys = [values[tied] for values in rows.get_arrays("position", "slate", "session")]
    if "propensity" in rows:
        other_keys.append(rows["propensity"][tied].view(np.int32))
    other_keys += [values[tied] for values in rows.get_arrays("random")]
    if "outcomes" in rows:
        other_keys += list(rows["outcomes"][tied].view(np.int32).T)
    for cells in select_context(context, rows["row"][tied]).values():
        other_keys.append(pc.rank(cells, tiebreaker="dense").to_numpy().astype(np.int64))
    item_ranks = _rank_by_hash(rows["item"][tied], item_ids)
    if has_list_rows:
        run_ids = compute_dense_ranks(pack_pairs(run_ids, rows["slate"][tied]))
    order = argsort_by_keys(run_ids, item_ranks, -strengths, *other_keys)
    rows.reorder_subset(tied, order)
    run_ids = run_ids[order]

    is_kept = np.ones(len(rows), bool)
    is_kept[tied] = find_run_starts(run_ids, rows["item"][tied])
    if not is_kept.all() and time_format and not has_list_rows and _is_time_coarse(rows, is_kept, time_format):
        is_kept[tied] = _retain_repeats(rows, tied, run_ids, is_repeat=~is_kept[tied])
    if "random" in rows:
        merge_random_flags(rows, tied, np.flatnonzero(is_kept[tied]))
    if "outcomes" in rows:
        merge_outcomes(rows, tied, tied[compute_run_start_indices(is_kept[tied])])
    rows.keep_rows(is_kept)
    return int((~is_kept).sum())


def _rank_by_hash(item_codes: np.ndarray, item_ids: pa.Array) -> np.ndarray:
    """Rank the rows by a hash of the item id, an order that is independent of the item and of the row order."""
    present_codes = np.flatnonzero(np.bincount(item_codes))
    hash_order = np.argsort(hash_ids(item_ids.take(present_codes)), kind="stable")
    ranks = np.zeros(len(item_ids), np.int32)
    ranks[present_codes[hash_order]] = np.arange(len(present_codes))
    return ranks[item_codes]


def _is_time_coarse(rows: RowBuffer, is_distinct: np.ndarray, time_format: TimeFormat) -> bool:
    """Return whether one time value covers several events: a day, or a step or whole minute at which most rows tie."""
    if time_format.kind == "days":
        return True
    if time_format.kind == "clock" and (rows["time"] % (60 * time_format.ticks_per_second)).any():
        return False
    keys = [values[is_distinct] for values in rows.get_arrays("user", "time", "position")]
    order = argsort_by_keys(*keys)
    tied, _ = find_ties(*(key[order] for key in keys))
    return len(tied) > len(order) / 2


def _retain_repeats(rows: RowBuffer, tied: np.ndarray, run_ids: np.ndarray, is_repeat: np.ndarray) -> np.ndarray:
    """Reorder the `tied` rows so that repeats can be separate events, and return the mask of the tied rows to keep."""
    if "slate" in rows:
        keys = [values[tied] for values in rows.get_arrays("item", "session", "slate")]
        order = argsort_by_keys(run_ids, *keys)
        is_kept = find_run_starts(run_ids, *(key[order] for key in keys))
    else:
        # Repeats are now adjacent and sorted by feedback, a pattern that a model would learn. The seed is fixed and
        # the input is sorted, so the result does not depend on the row order.
        permutation = np.random.default_rng(0).permutation(len(tied))
        run_has_repeat = np.isin(run_ids, run_ids[is_repeat])
        order = argsort_by_keys(run_ids, np.where(run_has_repeat, permutation, 0))
        is_kept = np.ones(len(tied), bool)
    rows.reorder_subset(tied, order)
    if repeat_count := int(is_repeat.sum() - (~is_kept).sum()):
        rows.notes.append(
            f"Rows with the same user, item and time as another: {repeat_count:,}. "
            "They are kept as separate events, because the time is too coarse to identify duplicates."
        )
    return is_kept


def break_ties(rows: RowBuffer, row_order: str | None) -> None:
    """Order the sorted rows that have equal times by a chronological `row_order`, or else by their position."""
    if row_order in CHRONOLOGICAL_ORDERS:
        key = get_row_order_key(rows, row_order)
    elif "position" in rows:
        key = rows["position"]
    else:
        return
    tied, run_ids = find_ties(rows["user"], rows["time"])
    rows.reorder_subset(tied, argsort_by_keys(run_ids, key[tied]))


def group_into_slates(rows: RowBuffer, slate_column: str, row_order: str | None) -> np.ndarray:
    """Move each slate to the time of its first row, in position order, and return each row's index in its slate."""
    slate_key_names = ("user", "session", "slate")
    slate_keys = rows.get_arrays(*slate_key_names)
    rows["time"] = compute_group_minimum(rows["time"], *slate_keys)
    sort_keys = [rows["user"], rows["time"]]
    if row_order in CHRONOLOGICAL_ORDERS:
        sort_keys.append(compute_group_minimum(get_row_order_key(rows, row_order), *slate_keys))
    rows.reorder_rows(argsort_by_keys(*sort_keys, *rows.get_arrays("session", "slate", "position")))

    is_slate_start = find_run_starts(*rows.get_arrays(*slate_key_names))
    repeats_position = ~is_slate_start & ~find_run_starts(rows["position"])
    if repeats_position.any():
        raise InputError(
            f"Two rows of one slate have the same position, first at {rows.format_first_location(repeats_position)}. "
            f"--slate must name a column that differs each time a user is shown a slate, and {slate_column!r} does not."
        )
    slots = np.arange(len(rows)) - compute_run_start_indices(is_slate_start)
    limits.check_slate_size(int(slots.max()) + 1, "Check that --slate names the right column.")
    return slots.astype(np.int16)


# Validation of the order


def check_event_order(
    rows: RowBuffer,
    *,
    item_ids: pa.Array,
    time_column: str | None,
    time_format: TimeFormat | None,
    row_order: str | None,
) -> None:
    """Raise InputError if the order of the sorted `rows` is unlikely to be the order in which the events occurred."""
    if time_format and row_order is None:
        _check_time_resolution(rows, time_column, has_day_resolution=time_format.kind == "days")
        return
    if row_order == "unknown" or (time_format and time_format.kind != "days"):
        return
    # Within these runs, only the row order determines the event order.
    is_run_start = find_run_starts(rows["user"], rows["time"]) if time_format else find_run_starts(rows["user"])
    if _is_sorted_by_feedback(rows["feedback"], is_run_start):
        raise _build_sorted_rows_error("feedback")
    if _is_sorted_by_item(rows["item"], item_ids, is_run_start):
        raise _build_sorted_rows_error("item")


def _check_time_resolution(rows: RowBuffer, time_column: str | None, *, has_day_resolution: bool) -> None:
    """Raise InputError if most events tie because the time is a day or is constant for each user."""
    keys = rows.get_arrays("user", "time", "position")
    tied, _ = find_ties(*keys)
    tied_fraction = len(tied) / len(rows)
    if tied_fraction <= 0.5:
        return
    user_count = int(find_run_starts(rows["user"]).sum())
    is_constant = find_run_starts(*keys).sum() == user_count and len(rows) - user_count >= MIN_ORDER_EVIDENCE_ROWS
    if has_day_resolution or is_constant:
        cause = "holds only days" if has_day_resolution else "is constant for each user"
        raise InputError(
            f"{time_column!r} {cause}, so {tied_fraction:.0%} of events tie with another of their user. "
            f"Name a finer column with --time, or pass {_ORDER_HINT}."
        )


def _is_sorted_by_feedback(feedback: np.ndarray, is_run_start: np.ndarray) -> bool:
    """Return whether the feedback changes within runs barely more often than the minimum, relative to random order."""
    run_ids = np.cumsum(is_run_start) - 1
    run_sizes = np.bincount(run_ids)
    change_count = int((~is_run_start[1:] & (feedback[1:] != feedback[:-1])).sum())
    # A run of n rows with class counts c has at least len(c) - 1 changes, and n - sum(c²) / n in expectation.
    min_change_count = -len(run_sizes)
    sum_of_squares = 0.0
    for code in range(int(feedback.max()) + 1):
        class_counts = np.bincount(run_ids[feedback == code], minlength=len(run_sizes))
        min_change_count += int((class_counts > 0).sum())
        sum_of_squares += (class_counts**2 / run_sizes).sum()
    expected_excess = len(feedback) - sum_of_squares - min_change_count
    observed_excess = change_count - min_change_count
    return bool(expected_excess >= MIN_ORDER_EVIDENCE_ROWS and observed_excess <= 0.01 * expected_excess)


def _is_sorted_by_item(item_codes: np.ndarray, item_ids: pa.Array, is_run_start: np.ndarray) -> bool:
    """Return whether the items ascend or descend within runs, in numeric or in lexicographic order."""
    changes_item = ~is_run_start[1:] & (item_codes[1:] != item_codes[:-1])
    lexicographic_ranks = pc.rank(item_ids).to_numpy()[item_codes]
    for ranks in (item_codes, lexicographic_ranks):
        is_ascending = (ranks[1:] > ranks[:-1])[changes_item]
        if len(is_ascending) >= MIN_ORDER_EVIDENCE_ROWS and not 0.01 < is_ascending.mean() < 0.99:
            return True
    return False


def _build_sorted_rows_error(role: str) -> InputError:
    return InputError(
        f"The rows are sorted by {role}, so their order is not the order of events. "
        "Name a time column with --time, or pass --order unknown."
    )
