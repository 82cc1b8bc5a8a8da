"""Parsers for cell values: flags, dates, event times, and the quantities of an item table.

Plain numbers are parsed by `recsimu.data.numeric`.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import fill_nulls, map_codes, to_numpy_mask
from recsimu.data.feedback_names import BOOLEAN_VALUES, normalize_column_name
from recsimu.data.numeric import Column, parse_floats, parse_numbers, replace_null_markers
from recsimu.errors import InputError
from recsimu.ingest.column_inference import DAY_NAMES, STEP_NAMES
from recsimu.ingest.sorting import compute_dense_ranks

SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = 86_400
MICROSECONDS_PER_SECOND = 1_000_000
MICROSECONDS_PER_DAY = SECONDS_PER_DAY * MICROSECONDS_PER_SECOND

type DateOrder = Literal["day-first", "month-first"]


def find_filled_cells(cells: Column) -> np.ndarray:
    """Return the mask of the cells that are neither null nor a null marker, such as `N/A`."""
    return ~to_numpy_mask(
        (replace_null_markers(cells) if cells.type == pa.string() else cells).is_null(nan_is_null=True)
    )


def strip_zero_decimals(text: Column) -> Column:
    """Rewrite integers that were formatted as floats: `7.0` becomes `7`."""
    return pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")


def parse_flags(cells: pa.ChunkedArray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 states (1 if set, 0 if unset, otherwise -1), and the mask of the filled cells that are not flags."""
    if pa.types.is_nested(cells.type):
        return np.full(len(cells), -1, np.int8), find_filled_cells(cells)
    encoded = pc.dictionary_encode(cells).combine_chunks()
    labels = strip_zero_decimals(pc.utf8_lower(replace_null_markers(encoded.dictionary.cast(pa.string()))))
    label_indices = fill_nulls(pc.index_in(labels, pa.array(list(BOOLEAN_VALUES))), -1)
    states = map_codes(label_indices, np.array(list(BOOLEAN_VALUES.values()), np.int8))
    is_invalid = (states < 0) & to_numpy_mask(labels.is_valid())
    codes = fill_nulls(encoded.indices, -1)
    return map_codes(codes, states), map_codes(codes, is_invalid, False)


# Dates

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAY_PATTERN = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*"
_MONTH_PATTERN = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
_DAY_PATTERN = r"\d\d?(st|nd|rd|th|\.)?"
_DATE_PATTERN = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?"
    r"|\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d|\d\d[-.]\d\d[-.]\d\d"
    rf"|({_DAY_PATTERN}[- ]{_MONTH_PATTERN}|{_MONTH_PATTERN} {_DAY_PATTERN}),?[- ](\d{{4}}|\d\d)"
)
_DATETIME_PATTERN = (
    r"^(?P<date>.*?)(?:(?:^|[t ,_:]+)(?:at )?(?P<hour>\d{1,2}):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d(?:\.\d+)?))? ?(?P<meridiem>[ap]m)? ?(?:z|utc|gmt)? ?"
    r"(?:(?P<offset_sign>[-+])(?P<offset_hour>\d\d?):?(?P<offset_minute>\d\d)?)?(?: utc)?(?P<year> \d{4})?)?$"
)
_DATETIME_SUBSTITUTIONS = (
    (r"[\s\x{a0}\x{202f}]+", " "),
    (r"(:\d\d),(\d)", r"\1.\2"),  # A decimal comma in the seconds.
    (r"([ap])\.m\.", r"\1m"),
    (r"^(\d{8})[t ]?(\d\d)(\d\d)(\d\d)", r"\1 \2:\3:\4"),  # The ISO 8601 basic format.
)
_TWO_DIGIT_YEAR_PIVOT = 69
"""As in POSIX `strptime`, two-digit years from this one are in the 1900s."""


def find_date_cells(text: Column) -> Column:
    """Return the mask of the cells shaped like a full date, with or without a time. A version such as 1.2.3 is not."""
    pattern = rf"{_WEEKDAY_PATTERN},? ({_DATE_PATTERN})|^\s*({_DATE_PATTERN})($|[t ,])"
    return pc.match_substring_regex(text, pattern, ignore_case=True)


def _parse_iso_timestamps(text: Column) -> Column | None:
    """Parse ISO 8601 into microseconds since 1970 with Arrow's fast cast. Return None unless every value parses."""
    for timestamp_type in (pa.timestamp("us"), pa.timestamp("us", "UTC")):
        with suppress(pa.ArrowInvalid):
            # A failing cast is slow on a long column, so a prefix is tested first.
            text[:100].cast(timestamp_type)
            return text.cast(timestamp_type).cast(pa.int64())
    return None


def _parse_dates(text: Column, name: str, date_order: DateOrder | None) -> tuple[pa.Array, DateOrder | None]:
    """Parse dates and times into microseconds since 1970 in UTC, and return them with the given or inferred order.

    An invalid cell gives null. A time without a date falls on 1970-01-01.
    """
    encoded = pc.dictionary_encode(pa.chunked_array([text]) if isinstance(text, pa.Array) else text).combine_chunks()
    distinct_text = pc.utf8_lower(encoded.dictionary)
    for pattern, replacement in _DATETIME_SUBSTITUTIONS:
        distinct_text = pc.replace_substring_regex(distinct_text, pattern, replacement)
    groups = pc.extract_regex(distinct_text, _DATETIME_PATTERN)

    def parse_group(group_name: str) -> np.ndarray:
        digits = groups.field(group_name)
        return pc.if_else(pc.equal(digits, ""), "0", digits).cast(pa.float64()).fill_null(0).to_numpy()

    def match_group(group_name: str, value: str) -> np.ndarray:
        return to_numpy_mask(pc.equal(groups.field(group_name), value))

    date_text = pc.binary_join_element_wise(groups.field("date"), groups.field("year"), "").fill_null("")
    encoded_dates = pc.dictionary_encode(date_text)
    distinct_days, date_order = _parse_days(encoded_dates.dictionary.to_pylist(), name, date_order)
    days = distinct_days[encoded_dates.indices.to_numpy()]
    hours = parse_group("hour")
    minutes = parse_group("minute")
    seconds = parse_group("second")

    is_valid = to_numpy_mask(groups.is_valid()) & np.isfinite(days) & (hours <= 24) & (minutes < 60) & (seconds < 61)
    lacks_date = match_group("date", "")
    if lacks_date.sum() <= len(lacks_date) / 2:
        # In a column of dates, a time without a date is incomplete.
        is_valid &= ~lacks_date

    twelve_hour_offsets = np.where(match_group("meridiem", "pm"), 12, 0)
    hours = np.where(match_group("meridiem", ""), hours, hours % 12 + twelve_hour_offsets)
    offset_minutes = parse_group("offset_hour") * 60 + parse_group("offset_minute")
    offset_minutes = np.where(match_group("offset_sign", "-"), -offset_minutes, offset_minutes)
    epoch_minutes = ((np.nan_to_num(days) * 24 + hours) * 60 + minutes - offset_minutes).astype(np.int64)
    microseconds = np.round(np.where(is_valid, seconds, 0) * MICROSECONDS_PER_SECOND).astype(np.int64)
    microseconds += epoch_minutes * 60 * MICROSECONDS_PER_SECOND
    return pa.array(microseconds, mask=~is_valid).take(encoded.indices), date_order


def _parse_days(dates: list[str], name: str, date_order: DateOrder | None) -> tuple[np.ndarray, DateOrder | None]:
    """Parse distinct lowercase `dates` into days since 1970: NaN if invalid, and 0 if empty."""
    fields_by_date = {
        text: re.findall(r"\d+|[a-z]+", re.sub(rf"{_WEEKDAY_PATTERN}|(?<=\d)(st|nd|rd|th)\b", "", text))
        for text in dates
    }
    date_order = date_order or _infer_date_order(fields_by_date, name)
    days = [_parse_day(fields, date_order) if text else 0 for text, fields in fields_by_date.items()]
    return np.array(days, float), date_order


def _infer_date_order(fields_by_date: dict[str, list[str]], name: str) -> DateOrder | None:
    """Infer the order of day and month from numeric dates that end in the year. Return None if it has no effect."""
    leading_fields = {
        text: (int(fields[0]), int(fields[1]))
        for text, fields in fields_by_date.items()
        if len(fields) == 3 and all(map(str.isdecimal, fields)) and len(fields[0]) <= 2
    }
    day_first = next((text for text, (first, second) in leading_fields.items() if second <= 12 < first), None)
    month_first = next((text for text, (first, second) in leading_fields.items() if first <= 12 < second), None)
    if day_first and month_first:
        raise InputError(f"The column {name!r} has both {day_first} and {month_first}. Use one date format.")
    if day_first or month_first:
        return "day-first" if day_first else "month-first"
    if ambiguous := next((text for text, (first, second) in leading_fields.items() if first != second), None):
        raise InputError(
            f"The order of day and month is ambiguous in the column {name!r}, which has dates such as {ambiguous}. "
            "Pass --dates day-first or --dates month-first, or write dates as 2024-01-31."
        )
    return None


def _parse_day(fields: list[str], date_order: DateOrder | None) -> float:
    match fields:
        case [compact] if len(compact) == 8:
            return _parse_day([compact[:4], compact[4:6], compact[6:]], date_order)
        case [year, month, day] if year.isdecimal() and len(year) == 4:
            return _compute_epoch_day(year, month, day)
        case [month, day, year] if month.isalpha() or (date_order == "month-first" and day.isdecimal()):
            return _compute_epoch_day(year, month, day)
        case [day, month, year]:
            return _compute_epoch_day(year, month, day)
        case _:
            return np.nan


def _compute_epoch_day(year: str, month: str, day: str) -> float:
    try:
        year_number = int(year)
        if len(year) <= 2:
            year_number += 2000 if year_number < _TWO_DIGIT_YEAR_PIVOT else 1900
        month_number = int(month) if month.isdecimal() else _MONTHS.index(month[:3]) + 1
        return (date(year_number, month_number, int(day)) - date(1970, 1, 1)).days
    except ValueError, OverflowError:
        return np.nan


# Event times

MIN_EPOCH_SECONDS = 10**8
"""Unix time passed this value in 1973. The threshold of each finer unit is 1,000 times larger."""

_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_DATE_LIKE_PATTERN = r"\d[-/:]\d|\pL{3}|\dT\d|\d\.\d\d?\.\d"
_ROUNDED_EPOCH_PATTERN = r"^\d[.,]\d{1,5}E\+(09|1\d)$"
_SERIAL_DATE_RANGE = (32_874, 73_051)
"""The years 1990 to 2099, in a spreadsheet's days since 1900."""
_COMPACT_DATE_RANGES = ((1970_01_01, 2100_01_01), (1970_01_01_000000, 2100_01_01_000000))
"""The ranges of integers that may be YYYYMMDD and YYYYMMDDhhmmss."""


@dataclass(frozen=True)
class TimeFormat:
    kind: Literal["steps", "days", "clock", "time of day"]
    """`clock` is a timestamp with a resolution finer than a day."""
    ticks_per_second: int = MICROSECONDS_PER_SECOND
    """The unit of a timestamp."""
    date_order: DateOrder | None = None
    is_since_epoch: bool = False
    """Whether the values are ticks since 1970. Those of a column that numbers the days are not."""

    def convert_to_milliseconds(self, ticks: np.ndarray) -> np.ndarray | None:
        """Return milliseconds since 1970, or None if the values are not dates."""
        if not self.is_since_epoch:
            return None
        return ticks * 1000 if self.ticks_per_second == 1 else ticks // (self.ticks_per_second // 1000)


@dataclass(frozen=True, eq=False)
class ParsedTimes:
    values: np.ndarray
    """(rows,) int64 values that sort chronologically."""
    is_valid: np.ndarray
    """(rows,) False where the time is missing or cannot be parsed."""
    format: TimeFormat
    may_be_serial_dates: bool = False
    """Whether the numbers are in the range of a spreadsheet's dates. They are not converted, as they may be steps."""

    def replace_format(self, **changes: Any) -> ParsedTimes:
        return replace(self, format=replace(self.format, **changes))


def parse_times(column: Column, name: str, date_order: DateOrder | None) -> ParsedTimes:
    """Parse a column of step numbers, epoch numbers, dates or times of day."""
    if pa.types.is_timestamp(column.type):
        return _build_timestamps(column.cast(pa.int64()), _TICKS_PER_SECOND[column.type.unit])
    if pa.types.is_date(column.type):
        return _build_timestamps(column.cast(pa.timestamp("us")).cast(pa.int64()))
    if pa.types.is_time(column.type):
        microseconds = column.cast(pa.time64("us"), safe=False).cast(pa.int64())
        return _build_timestamps(microseconds).replace_format(kind="time of day")
    if column.type == pa.string():
        sample = replace_null_markers(column.take(np.linspace(0, len(column) - 1, 200).astype(int)))
        if _matches_majority(sample, _DATE_LIKE_PATTERN):
            return _parse_text_times(column, name, date_order)
        if _matches_majority(sample, _ROUNDED_EPOCH_PATTERN):
            raise InputError(
                f"A spreadsheet has rounded the times in {name!r}, such as {sample.drop_null()[0]}. "
                "Export the column again with all its digits."
            )
    return _parse_numeric_times(parse_numbers(column, name), name)


def combine_date_and_time(dates: ParsedTimes, times: ParsedTimes) -> ParsedTimes:
    """Combine dates with times of day, or with step numbers that may restart each day."""
    is_valid = dates.is_valid & times.is_valid
    date_order = dates.format.date_order
    if times.format.kind == "time of day" and dates.format.kind != "steps":
        ticks_per_day = dates.format.ticks_per_second * SECONDS_PER_DAY if dates.format.is_since_epoch else 1
        epoch_days = dates.values // ticks_per_day
        microseconds = epoch_days * MICROSECONDS_PER_DAY + times.values
        return ParsedTimes(
            microseconds,
            is_valid,
            TimeFormat("clock", date_order=date_order, is_since_epoch=dates.format.is_since_epoch),
        )
    day_ranks = compute_dense_ranks(dates.values)
    step_ranks = compute_dense_ranks(times.values)
    steps = day_ranks * (step_ranks.max() + 1) + step_ranks
    return ParsedTimes(steps, is_valid, TimeFormat("steps", date_order=date_order))


def _matches_majority(text: Column, pattern: str) -> bool:
    """Return whether `pattern` matches more than half of the non-null cells."""
    return (pc.mean(pc.match_substring_regex(text, pattern)).as_py() or 0) > 0.5


def _parse_text_times(text: Column, name: str, date_order: DateOrder | None) -> ParsedTimes:
    if (microseconds := _parse_iso_timestamps(text)) is not None:
        return _build_timestamps(microseconds)
    microseconds, date_order = _parse_dates(replace_null_markers(text), name, date_order)
    times = _build_timestamps(microseconds).replace_format(date_order=date_order)
    is_near_epoch = times.is_valid.any() and np.abs(times.values).max() < 2 * MICROSECONDS_PER_DAY
    if is_near_epoch and not pc.any(pc.match_substring_regex(text, r"1970|\d[-/.]\d+[-/.]\d")).as_py():
        return times.replace_format(kind="time of day")
    return times


def _build_timestamps(ticks: Column, ticks_per_second: int = MICROSECONDS_PER_SECOND) -> ParsedTimes:
    values = fill_nulls(ticks, 0)
    is_valid = to_numpy_mask(ticks.is_valid())
    # A prefix rules out day resolution in most logs, without a pass over the whole column.
    has_day_resolution = all(
        _has_day_resolution(values[span][is_valid[span]], ticks_per_second) for span in (slice(1000), slice(None))
    )
    return ParsedTimes(
        values, is_valid, TimeFormat("days" if has_day_resolution else "clock", ticks_per_second, is_since_epoch=True)
    )


def _has_day_resolution(ticks: np.ndarray, ticks_per_second: int) -> bool:
    """Return whether all `ticks` have one time of day, or two that differ by the hour of daylight saving time."""
    times_of_day = np.unique(ticks % (SECONDS_PER_DAY * ticks_per_second))
    if len(times_of_day) == 2:
        return np.ptp(times_of_day) / ticks_per_second in (SECONDS_PER_HOUR, SECONDS_PER_DAY - SECONDS_PER_HOUR)
    return len(times_of_day) < 2


def _parse_numeric_times(numbers: Column, name: str) -> ParsedTimes:
    is_valid = to_numpy_mask(numbers.is_valid())
    values = fill_nulls(numbers, 0)
    if values.dtype.kind == "f" and (values % 1 == 0).all() and np.abs(values).max() < 2.0**63:
        values = values.astype(np.int64)
    is_integer = values.dtype.kind == "i"
    valid_values = values if is_valid.all() else values[is_valid]

    if len(valid_values) and normalize_column_name(name) not in STEP_NAMES:
        minimum = valid_values.min()
        maximum = valid_values.max()
        if is_integer and any(start <= minimum and maximum < end for start, end in _COMPACT_DATE_RANGES):
            dates = _parse_text_times(pa.array(values, mask=~is_valid).cast(pa.string()), name, None)
            if dates.is_valid.sum() > 0.99 * len(valid_values):
                return dates
        median = float(np.median(valid_values[:: len(valid_values) // 1000 + 1]))
        # A counter may also exceed MIN_EPOCH_SECONDS, but then it has positive values below it too.
        if median >= MIN_EPOCH_SECONDS and not ((valid_values > 0) & (valid_values < MIN_EPOCH_SECONDS)).any():
            return _parse_epoch_times(values, is_valid & (values > 0), name, median)

    normalized_name = normalize_column_name(name)
    may_be_serial_dates = (
        normalized_name not in STEP_NAMES
        and len(valid_values) > 0
        and bool(_SERIAL_DATE_RANGE[0] <= valid_values.min() and valid_values.max() < _SERIAL_DATE_RANGE[1])
    )
    time_format = TimeFormat("days" if is_integer and normalized_name in DAY_NAMES else "steps")
    return ParsedTimes(
        values if is_integer else compute_dense_ranks(values), is_valid, time_format, may_be_serial_dates
    )


def _parse_epoch_times(values: np.ndarray, is_valid: np.ndarray, name: str, median: float) -> ParsedTimes:
    """Parse Unix times, inferring the unit (s, ms, µs or ns) from the magnitude of `median`."""
    maximum = values.max()
    minimum = values.min(where=is_valid, initial=maximum)
    if maximum / minimum > 300 and not ((values > 10.0 * minimum) & (values < maximum / 10)).any():
        raise InputError(f"The column {name!r} mixes units of time, as in {minimum:.0f} and {maximum:.0f}. Use one.")
    unit_index = min(int(np.log10(median / MIN_EPOCH_SECONDS) // 3), 3)
    ticks_per_second = 1000**unit_index
    if values.dtype.kind == "f":
        values = np.round(values * (MICROSECONDS_PER_SECOND / ticks_per_second)).astype(np.int64)
        ticks_per_second = MICROSECONDS_PER_SECOND
    return _build_timestamps(pa.array(values, mask=None if is_valid.all() else ~is_valid), ticks_per_second)


# Quantities

MIN_PARSED_FRACTION = 0.8
"""A column is a quantity if this fraction of its distinct values parse, or all but one of three or more."""

_QUANTITY_PATTERN = (
    r"^(?P<sign>[-+−]?)(?P<prefix>[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|Rs\.?)?[\s\x{a0}]*"
    r"(?P<number>[-+−]?(?:\d(?:[\d.,]|[ '’\x{a0}\x{202f}]\d{3})*|\.\d+)(?:[eE][-+]?\d+)?)"
    r"(?:[\s\x{a0}\x{202f}]*(?P<suffix>\p{Sc}|%|\pL{1,7}))?$"
)
_DATE_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])(date(time)?|day|dt|dob|born|since|timestamp|at|on|added|joined|created|updated|modified|released?"
    r"|published|uploaded|launched|registered|expir(y|es))$|(^|[\W_]|birth|release)date([\W_]|$)|birthday)"
    r"|[a-z](Date|At|On)$"
)
_SERIAL_DATE_PATTERN = r"^[1-6]\d{4}([.,]\d+)?$"
"""The years 1927 to 2091, in a spreadsheet's days since 1900."""
_SERIAL_DATE_OF_1970 = 25_569
_NUMERIC_TAG_LIST_PATTERN = r"^\d+,(\d+,)*(\d{1,2}|\d{4,}),\d|^\d+(,\d+)+,\d{1,2}$"


@dataclass(frozen=True, eq=False)
class Quantities:
    values: np.ndarray
    """(rows,) float64 numbers, or dates in days since 1970. NaN where the cell is blank or invalid."""
    is_invalid: np.ndarray
    """(rows,) whether the cell is neither blank nor parsable."""
    labels: pa.Array
    """(rows,) the cells with decimal commas resolved, for a column with too few distinct values to bin."""


def convert_serial_dates(cells: pa.Array, name: str, bin_edges: list[float]) -> pa.Array:
    """Rewrite a spreadsheet's day numbers as ISO 8601, in a column whose name or whose other cells show dates.

    `bin_edges` are those of an earlier table. Release 0.1.0 binned such numbers as they were, and then they stay so.
    """
    is_convertible = cells.type == pa.string() or pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)
    if not is_convertible or max(bin_edges, default=0) >= _SERIAL_DATE_RANGE[0]:
        return cells
    text = replace_null_markers(cells.cast(pa.string()))
    is_serial = pc.match_substring_regex(text, _SERIAL_DATE_PATTERN)
    other_cells = text.filter(pc.invert(is_serial))
    if len(other_cells):
        has_dates = to_numpy_mask(find_date_cells(other_cells)).mean() > 0.5
    else:
        has_dates = _DATE_NAME_PATTERN.search(name) is not None
    if not has_dates or not pc.any(is_serial).as_py():
        return cells
    days = pc.replace_substring(pc.if_else(is_serial, text, None), ",", ".").cast(pa.float64())
    seconds = pc.round(pc.multiply(pc.subtract(days, _SERIAL_DATE_OF_1970), SECONDS_PER_DAY))
    timestamps = seconds.cast(pa.int64()).cast(pa.timestamp("s")).cast(pa.string())
    return pc.coalesce(pc.replace_substring(timestamps, " 00:00:00", ""), text)


def parse_quantities(
    cells: pa.Array, name: str, date_order: DateOrder | None, *, is_required: bool
) -> Quantities | None:
    """Parse a column of numbers or dates. Return None for any other column, unless it is text and `is_required`."""
    if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
        cells = cells.cast(pa.string())
    if cells.type == pa.string():
        cells = replace_null_markers(cells)
    empty_mask = np.zeros(len(cells), bool)
    with suppress(pa.ArrowException):
        values = cells.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return Quantities(values, is_invalid=np.isinf(values), labels=cells)
    if cells.type != pa.string():
        return None
    if (microseconds := _parse_iso_timestamps(cells)) is not None:
        return Quantities(_convert_to_days(microseconds), is_invalid=empty_mask, labels=cells)

    # Distinct values are counted, so that a frequent placeholder such as "on request" does not outweigh the numbers.
    distinct_cells = pc.unique(cells).drop_null()
    min_parsed_count = 1 if is_required else _compute_min_parsed_count(len(distinct_cells))
    is_date = find_date_cells(distinct_cells)
    if to_numpy_mask(is_date).sum() >= min_parsed_count:
        microseconds, _ = _parse_dates(pc.if_else(is_date, distinct_cells, None), name, date_order)
        distinct_values = _convert_to_days(microseconds)
        distinct_labels = distinct_cells
    else:
        distinct_values = _parse_numbers_with_units(distinct_cells, name, min_parsed_count)
        has_comma = to_numpy_mask(pc.match_substring(distinct_cells, ",")) & np.isfinite(distinct_values)
        distinct_labels = pc.if_else(has_comma, pa.array(distinct_values).cast(pa.string()), distinct_cells)
    if np.isfinite(distinct_values).sum() < min_parsed_count and not is_required:
        return None

    indices = pc.index_in(cells, distinct_cells)
    values = map_codes(fill_nulls(indices, -1), distinct_values, np.nan)
    is_invalid = to_numpy_mask(cells.is_valid()) & np.isnan(values)
    return Quantities(values, is_invalid=is_invalid, labels=distinct_labels.take(indices))


def _compute_min_parsed_count(distinct_count: int) -> float:
    if distinct_count <= 2:
        return distinct_count
    return min(MIN_PARSED_FRACTION * distinct_count, distinct_count - 1)


def _convert_to_days(microseconds: Column) -> np.ndarray:
    return microseconds.to_numpy(zero_copy_only=False) / MICROSECONDS_PER_DAY


def _parse_numbers_with_units(cells: pa.Array, name: str, min_parsed_count: float) -> np.ndarray:
    """Parse numbers that may have a currency or a unit. All are NaN if fewer than `min_parsed_count` have that form."""
    all_missing = np.full(len(cells), np.nan)
    groups = pc.extract_regex(cells, _QUANTITY_PATTERN)
    if len(groups) - groups.null_count < min_parsed_count:
        return all_missing
    signs, prefixes, numbers, suffixes = groups.flatten()
    # A cell such as 3,17,40 shows that the column's commas separate numeric tags.
    if pc.any(pc.match_substring_regex(numbers, _NUMERIC_TAG_LIST_PATTERN)).as_py():
        return all_missing

    units = pc.binary_join_element_wise(prefixes, suffixes, "")
    currencies = pc.unique(units.filter(pc.match_substring_regex(units, r"\p{Sc}"))).to_pylist()
    if len(currencies) > 1:
        raise InputError(f"The column {name!r} mixes the currencies {' and '.join(currencies[:2])}. Use one currency.")
    unit_counts = pc.value_counts(units.filter(pc.not_equal(units, ""))).to_pylist()
    modal_unit = max(unit_counts, key=lambda entry: entry["counts"])["values"] if unit_counts else ""
    # Values in another unit are not comparable, so they count as invalid.
    is_comparable = pc.is_in(units, pa.array(["", modal_unit]))
    text = pc.if_else(is_comparable, pc.binary_join_element_wise(signs, numbers, ""), None)
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.float64()).to_numpy(zero_copy_only=False)
    return parse_floats(text, name)
