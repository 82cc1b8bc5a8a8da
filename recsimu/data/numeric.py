"""Parsing numbers with any decimal and thousands separators."""

from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import NULL_MARKERS, NUMERIC_NULL_MARKERS
from recsimu.errors import InputError

type Column = pa.Array | pa.ChunkedArray

_NUMBER_PATTERN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
# These two match only the numbers whose decimal separator is unambiguous.
_DECIMAL_COMMA_PATTERN = r"^[-+]?([\d.]*,(\d{1,2}|\d{4,})|(0|\d{4,}),\d+|\d+(\.\d{3})+,\d+|\d{1,3}(\.\d{3}){2,})$"
_DECIMAL_POINT_PATTERN = r"^[-+]?([\d,]*\.(\d{1,2}|\d{4,})|(0|\d{4,})\.\d+|\d+(,\d{3})+\.\d+|\d{1,3}(,\d{3}){2,})$"


def replace_null_markers(text: Column) -> Column:
    """Trim `text`, and replace every marker of a missing number or date with null."""
    text = pc.utf8_trim_whitespace(text)
    null_markers = pa.array([marker.lower() for marker in NULL_MARKERS + NUMERIC_NULL_MARKERS])
    return pc.if_else(pc.is_in(pc.ascii_lower(text), null_markers), None, text)


def parse_numbers(column: Column, name: str) -> Column:
    """Return int64 if all values are written as integers, and otherwise float64. A non-numeric value is null."""
    if column.type == pa.string():
        column = _parse_text(column, name)
    elif not (pa.types.is_primitive(column.type) or pa.types.is_decimal(column.type)):
        return pa.nulls(len(column), pa.float64())
    if pa.types.is_temporal(column.type) and not pa.types.is_duration(column.type):
        return pa.nulls(len(column), pa.float64())
    if pa.types.is_duration(column.type):
        microseconds = column.cast(pa.duration("us"), safe=False).cast(pa.int64())
        return pc.divide(microseconds.cast(pa.float64()), 1e6)
    if pa.types.is_integer(column.type):
        with suppress(pa.ArrowInvalid):
            return column.cast(pa.int64())
    column = column.cast(pa.float64(), safe=False)
    return pc.if_else(pc.is_finite(column), column, None)


def parse_floats(column: Column, name: str) -> np.ndarray:
    """Return float64, with NaN for a non-numeric value."""
    return parse_numbers(column, name).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def _parse_text(text: Column, name: str) -> Column:
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.int64())
    # Spaces and apostrophes can only be thousands separators.
    text = pc.replace_substring_regex(replace_null_markers(text), r"\b[ '’\x{a0}\x{202f}](\d{3})", r"\1")
    text = _normalize_decimal_separator(pc.replace_substring(text, "−", "-"), name)
    text = pc.if_else(pc.match_substring_regex(text, _NUMBER_PATTERN), text, None)
    with suppress(pa.ArrowInvalid):
        return text.cast(pa.int64())
    return text.cast(pa.float64())


def _normalize_decimal_separator(text: Column, name: str) -> Column:
    def find_first_match(pattern: str) -> str | None:
        matches = text.filter(pc.match_substring_regex(text, pattern))
        return matches[0].as_py() if len(matches) else None

    comma_example = find_first_match(_DECIMAL_COMMA_PATTERN)
    point_example = find_first_match(_DECIMAL_POINT_PATTERN)
    if comma_example and point_example:
        raise InputError(
            f"The column {name!r} mixes numbers such as {comma_example} and {point_example}. Use one decimal separator."
        )
    if comma_example:
        return pc.replace_substring(pc.replace_substring(text, ".", ""), ",", ".")
    if point_example:
        return pc.replace_substring_regex(text, r",(\d{3})", r"\1")
    ambiguous_value = find_first_match(r"^[-+]?\d{1,3},\d{3}$")
    # In a column that also has a value such as 999, the value 1.000 may be a thousand.
    if not ambiguous_value and find_first_match(r"^\d{1,3}$"):
        ambiguous_value = find_first_match(r"^\d{1,3}\.\d{3}$")
    if ambiguous_value:
        raise InputError(
            f"In the column {name!r}, {ambiguous_value} may have decimals or a thousands separator. "
            "Write numbers with a decimal point and no thousands separator."
        )
    return text
