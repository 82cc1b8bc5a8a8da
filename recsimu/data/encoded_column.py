"""Dictionary encoding and normalisation of ids."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.errors import InputError

NULL_MARKERS = ("", "NULL", "\\N", "N/A", "#N/A", "<NA>", "NaN", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!")
# Any of these may be a valid text id, so they are null only in a numeric column.
NUMERIC_NULL_MARKERS = ("na", "n/a", "nan", "nat", "none", "null", "-", "?")

_INTEGER_PATTERN = r"^-?(0|[1-9]\d*)(\.0+)?$|^-?\d(\.\d+)?[eE]\+\d+$"
_BINARY_TYPE_CHECKS = (
    pa.types.is_binary,
    pa.types.is_large_binary,
    pa.types.is_binary_view,
    pa.types.is_fixed_size_binary,
)
_SAMPLE_SIZE = 100
"""A check runs on this many leading values first, which rejects most columns cheaply."""
_MAX_DENSE_ID = 1 << 27
_MAX_DENSE_IDS_PER_ROW = 16

_FNV_OFFSET_BASIS = 0xCBF29CE484222325
_FNV_PRIME = 0x100000001B3
_SPLITMIX_FINALIZER = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
"""The shift and the multiplier of each step."""


@dataclass(frozen=True, eq=False)
class EncodedColumn:
    codes: np.ndarray
    """`(rows,)` int32 indices into `ids`, and -1 for a null."""
    ids: pa.Array
    """Distinct strings, sorted by length and then by bytes, which is the numeric order of non-negative integers."""

    def drop_unused_ids(self) -> EncodedColumn:
        """Return the column without the ids that no row has."""
        is_used = _find_used_codes(self.codes, len(self.ids))
        if is_used.all():
            return self
        return EncodedColumn(_compact_codes(self.codes, is_used), self.ids.filter(is_used))

    def is_in(self, values: list[str]) -> np.ndarray:
        """Return a mask of the rows whose id is in `values`."""
        id_mask = to_numpy_mask(pc.is_in(self.ids, pa.array(values, pa.string())))
        return map_codes(self.codes, id_mask, null_value=False)


def encode_column(column: pa.ChunkedArray, name: str, escaped: bool = False) -> EncodedColumn:
    """Normalise and encode the ids in the column called `name`.

    If `escaped`, remove the leading apostrophe that stops a spreadsheet from evaluating an id as a formula.
    """
    if pa.types.is_nested(column.type):
        raise InputError(f"The column {name!r} holds lists or records. Give each event a row of its own.")
    column = decode_bytes(column, name)
    if (dense := _encode_dense_integers(column)) is not None:
        return dense
    if column.type == pa.float16():
        column = column.cast(pa.float32())
    encoded = pc.dictionary_encode(column).combine_chunks()
    text = _format_ids(encoded.dictionary, name)
    if escaped and pc.any(pc.starts_with(text, "'")).as_py():
        text = pc.replace_substring_regex(text, r"^'('*[-=+@])", r"\1")
    return build_encoded_column(fill_nulls(encoded.indices, -1), text)


def normalize_ids(ids: Sequence[object]) -> list[str | None]:
    """Normalise Python values with `encode_column`, as if each were alone in a column. A blank id gives None."""
    values = [_convert_id(value) for value in ids]
    # `encode_column` infers from the whole column whether it is numeric, so each kind of value gets its own column.
    indices_by_kind: dict[tuple[type, bool], list[int]] = {}
    for index, value in enumerate(values):
        is_integer = isinstance(value, str) and re.search(_INTEGER_PATTERN, value) is not None
        indices_by_kind.setdefault((type(value), is_integer), []).append(index)
    normalized: list[str | None] = [None] * len(values)
    for indices in indices_by_kind.values():
        encoded = encode_column(pa.chunked_array([[values[index] for index in indices]]), "item", escaped=True)
        ids_by_code = [*encoded.ids.to_pylist(), None]
        for index, code in zip(indices, encoded.codes, strict=True):
            normalized[index] = ids_by_code[code]
    return normalized


def _convert_id(value: object) -> object:
    """Convert to text, except bytes and floats, whose type determines the decoding and the precision."""
    if hasattr(value, "__array__") and np.ndim(value) == 0:
        value = np.asarray(value)[()]
    return value if isinstance(value, float | np.floating | bytes) else str(value).strip()


def decode_bytes(column: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
    """Cast a binary column to strings, as some Parquet writers store text as bytes."""
    if not any(is_type(column.type) for is_type in _BINARY_TYPE_CHECKS):
        return column
    try:
        return column.cast(pa.string())
    except pa.ArrowException:
        raise InputError(f"The column {name!r} holds bytes that are not UTF-8 text. Store it as text.") from None


def build_encoded_column(codes: np.ndarray, text: pa.Array) -> EncodedColumn:
    """Build a column from `codes`, which are indices into `text`. `text` may hold duplicates and nulls."""
    sort_keys = pa.table({"length": pc.binary_length(text), "text": text})
    order = pc.sort_indices(sort_keys, [("length", "ascending"), ("text", "ascending")]).to_numpy()
    # Nulls sort last.
    order = order[: len(text) - text.null_count]
    sorted_text = text.take(order)
    is_first_occurrence = np.ones(len(order), bool)
    is_first_occurrence[1:] = to_numpy_mask(pc.not_equal(sorted_text[1:], sorted_text[:-1]))
    ranks = np.full(len(text), -1, np.int32)
    ranks[order] = np.cumsum(is_first_occurrence) - 1
    return EncodedColumn(map_codes(codes, ranks), sorted_text.filter(is_first_occurrence))


def map_codes(codes: np.ndarray, values: np.ndarray, null_value: float = -1) -> np.ndarray:
    """Return `values[codes]`, with `null_value` where the code is -1."""
    return np.append(values, np.array(null_value, values.dtype))[codes]


def to_numpy_mask(flags: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return fill_nulls(flags, False)


def fill_nulls(column: pa.Array | pa.ChunkedArray, null_value: int) -> np.ndarray:
    if column.null_count:
        column = column.fill_null(null_value)
    return column.to_numpy(zero_copy_only=False)


def hash_ids(ids: pa.Array, salt: int = 0) -> np.ndarray:
    """Return `(ids,)` uint64 hashes that depend only on the text and `salt`, in any process and version."""
    _, offsets_buffer, text_buffer = ids.buffers()
    offsets = np.frombuffer(offsets_buffer, np.int32)[ids.offset : ids.offset + len(ids) + 1]
    text_bytes = np.frombuffer(text_buffer or b"", np.uint8)
    lengths = np.diff(offsets)
    hashes = np.full(len(ids), _FNV_OFFSET_BASIS + salt, np.uint64)
    rows = np.arange(len(ids))
    for byte_index in range(lengths.max(initial=0)):
        rows = rows[lengths[rows] > byte_index]
        hashes[rows] = (hashes[rows] ^ text_bytes[offsets[rows] + byte_index]) * np.uint64(_FNV_PRIME)
    # FNV-1a alone gives consecutive ids similar hashes, which SplitMix64's finalizer decorrelates.
    for shift, multiplier in _SPLITMIX_FINALIZER:
        hashes = (hashes ^ (hashes >> np.uint64(shift))) * np.uint64(multiplier)
    return hashes


def _find_used_codes(codes: np.ndarray, code_count: int) -> np.ndarray:
    """Return a `(code_count,)` mask of the values that occur in `codes`."""
    # The extra element receives the null code, -1.
    is_used = np.zeros(code_count + 1, bool)
    is_used[codes] = True
    return is_used[:-1]


def _compact_codes(codes: np.ndarray, is_used: np.ndarray) -> np.ndarray:
    return map_codes(codes, np.cumsum(is_used, dtype=np.int32) - 1)


def _encode_dense_integers(column: pa.ChunkedArray) -> EncodedColumn | None:
    """Encode small non-negative integers, as most logs have, without hashing or sorting. Otherwise return None."""
    if column.type == pa.string():
        if not all(pc.all(pc.ascii_is_decimal(sample)).as_py() for sample in (column[:_SAMPLE_SIZE], column)):
            return None
        has_leading_zeros = pc.any(pc.not_equal(column.filter(pc.starts_with(column, "0")), "0")).as_py()
        if has_leading_zeros:
            return None
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.int32())
    if not pa.types.is_integer(column.type):
        return None
    min_id, max_id = pc.min_max(column).as_py().values()
    if min_id is None or min_id < 0 or max_id > min(_MAX_DENSE_IDS_PER_ROW * len(column), _MAX_DENSE_ID):
        return None
    numbers = fill_nulls(column.cast(pa.int32()), -1)
    is_used = _find_used_codes(numbers, max_id + 1)
    ids = pa.array(np.flatnonzero(is_used)).cast(pa.string())
    return EncodedColumn(_compact_codes(numbers, is_used), ids)


def _format_ids(values: pa.Array, name: str) -> pa.Array:
    if pa.types.is_floating(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        is_inexact = np.abs(numbers) >= 2.0 ** (np.finfo(numbers.dtype).nmant + 1)
        if is_inexact.any():
            raise _build_precision_error(name, f"{numbers[is_inexact][0]:g}")
        integer_text = pa.array(np.nan_to_num(numbers).astype(np.int64), mask=np.isnan(numbers)).cast(pa.string())
        return pc.if_else(numbers % 1 > 0, values.cast(pa.string()), integer_text)
    text = pc.utf8_trim_whitespace(values.cast(pa.string()))
    text = pc.if_else(pc.is_in(text, pa.array(NULL_MARKERS)), None, text)
    return _normalize_numeric_ids(text, name) if values.type == pa.string() else text


def _normalize_numeric_ids(text: pa.Array, name: str) -> pa.Array:
    """Restore integer ids that were written as floats, such as "59.0" or "1e+05", if the whole column is numeric."""
    for sample in (text[:_SAMPLE_SIZE], text):
        is_null = pc.is_in(pc.ascii_lower(sample), pa.array(NUMERIC_NULL_MARKERS))
        is_integer = pc.match_substring_regex(sample, _INTEGER_PATTERN)
        if not pc.all(pc.or_(is_null, is_integer)).as_py() or pc.all(is_null).as_py():
            return text
    text = pc.if_else(is_null, None, text)
    is_float = pc.match_substring_regex(text, r"[.+]")
    floats = pc.if_else(is_float, text, None).cast(pa.float64())
    # R writes 100000 as 1e+05, exactly. A spreadsheet uses exponents from 1E+11, and keeps only six digits.
    is_inexact = pc.greater_equal(pc.abs(floats), pc.if_else(pc.match_substring(text, "+"), 1e11, 2.0**53))
    if pc.any(is_inexact).as_py():
        raise _build_precision_error(name, text.filter(is_inexact)[0].as_py())
    return pc.if_else(is_float, _format_ids(floats, name), text) if pc.any(is_float).as_py() else text


def _build_precision_error(name: str, value: str) -> InputError:
    return InputError(
        f"The column {name!r} holds ids as floating-point numbers too large to keep every digit, such as {value}, "
        "so different ids may have become one. Export it again as text or as integers."
    )
