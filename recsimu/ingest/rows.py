"""The working set of a log's rows, the filters on it, and the accounting of every row that is removed."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import NULL_MARKERS, decode_bytes, to_numpy_mask
from recsimu.data.numeric import Column
from recsimu.data.schema import DroppedRows
from recsimu.errors import InputError
from recsimu.ingest.column_inference import resolve_column
from recsimu.ingest.sources import Source
from recsimu.ingest.value_parsers import strip_zero_decimals

MAX_INVALID_FRACTION = 0.05
_MAX_CHUNK_ROWS = 10_000_000


class RowBuffer:
    """Named arrays of equal length, which are filtered and reordered together.

    The parsing steps add one array per role, such as `user` or `time`. The array `row` holds indices into `table`.
    """

    def __init__(self, source: Source, table: pa.Table) -> None:
        self.source = source
        self.table = pa.table({name: decode_bytes(table[name], name) for name in table.column_names})
        """The unparsed cells of all source rows."""
        self.total_count = len(table)
        """The number of source rows, without empty lines and repeated headers."""
        self.filtered_count = 0
        """The number of rows removed at the user's request."""
        self.drops: list[DroppedRows] = []
        self.notes: list[str] = []
        self._arrays: dict[str, np.ndarray] = {"row": np.arange(len(table), dtype=np.int32)}
        self._source_rows: np.ndarray | None = None
        """The source row of each row of `table`, once `repeat_rows` has made them differ."""
        self._invalid_drops: list[tuple[DroppedRows, str]] = []

    def __len__(self) -> int:
        return len(self._arrays["row"])

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __getitem__(self, name: str) -> np.ndarray:
        return self._arrays[name]

    def __setitem__(self, name: str, values: np.ndarray) -> None:
        self._arrays[name] = values

    def pop_array(self, name: str) -> np.ndarray:
        return self._arrays.pop(name)

    def get_array(self, name: str) -> np.ndarray | None:
        return self._arrays.get(name)

    def get_arrays(self, *names: str) -> list[np.ndarray]:
        """Return the arrays with the given names, omitting those that are not set."""
        return [self._arrays[name] for name in names if name in self._arrays]

    def get_cells(self, column_name: str) -> pa.ChunkedArray:
        """Return the unparsed cells of the remaining rows. Valid only before the rows are reordered."""
        column = self.table[column_name]
        return column if len(self) == len(column) else column.take(self["row"])

    def release_cells(self) -> None:
        """Free the unparsed cells, to reduce the peak memory of sorting."""
        self.table = pa.table({})

    def format_first_location(self, mask: np.ndarray) -> str:
        """Format the source location of the first row in `mask`."""
        return self.source.format_location(int(self._get_source_rows()[mask].min()))

    def read_other_columns(self, names: list[str]) -> pa.Table:
        """Read the cells of the remaining rows in columns that `table` lacks."""
        return self.source.read_columns(names).take(self._get_source_rows())

    def _get_source_rows(self) -> np.ndarray:
        return self["row"] if self._source_rows is None else self._source_rows[self["row"]]

    def repeat_rows(self, indices: np.ndarray, columns: dict[str, pa.ChunkedArray]) -> None:
        """Replace the rows with those at the ascending `indices`. `columns` adds or replaces cells of the new rows."""
        self.total_count += len(indices) - len(self)
        self.reorder_rows(indices)
        self._source_rows = self["row"]
        self["row"] = np.arange(len(indices), dtype=np.int32)
        # One chunk holds at most 2 GiB of text.
        batches = np.array_split(self._source_rows, len(indices) // _MAX_CHUNK_ROWS + 1)
        repeated_columns = {
            name: pa.chunked_array([self.table[name].take(batch).combine_chunks() for batch in batches])
            for name in self.table.column_names
            if name not in columns
        }
        self.table = pa.table(repeated_columns | columns)

    def reorder_rows(self, order: np.ndarray) -> None:
        for name, values in self._arrays.items():
            self._arrays[name] = values[order]

    def reorder_subset(self, indices: np.ndarray, order: np.ndarray) -> None:
        """Permute the rows at `indices` among themselves by `order`."""
        for name, values in self._arrays.items():
            # Arrays that share Arrow's memory are read-only.
            self._arrays[name] = values if values.flags.writeable else values.copy()
            self._arrays[name][indices] = values[indices[order]]

    def keep_rows(self, mask: np.ndarray) -> None:
        """Keep the rows in `mask`. The caller accounts for the others."""
        if not mask.all():
            for name, values in self._arrays.items():
                self._arrays[name] = values[mask]

    def ignore_rows(self, mask: np.ndarray) -> None:
        """Remove rows that are not data, such as empty lines, and exclude them from `total_count`."""
        self.total_count -= int(mask.sum())
        self.keep_rows(~mask)

    def filter_rows(self, mask: np.ndarray) -> None:
        """Keep the rows in `mask`, and add the others to `filtered_count`."""
        self.filtered_count += int((~mask).sum())
        self.keep_rows(mask)

    def drop_rows(self, mask: np.ndarray, cause: str) -> None:
        """Remove valid rows that give no event, and record them in `drops`."""
        if mask.any():
            self._record_drop(mask, cause)
            self._check_remaining_rows()

    def drop_invalid_rows(self, mask: np.ndarray, cause: str, hint: str = "Correct or remove those rows.") -> None:
        """Remove invalid rows and record them in `drops`. Raise InputError past `MAX_INVALID_FRACTION` in total."""
        if mask.any():
            self._invalid_drops.append((self._record_drop(mask, cause), hint))
            self._check_remaining_rows()

    def _record_drop(self, mask: np.ndarray, cause: str) -> DroppedRows:
        drop = DroppedRows(cause=cause, rows=int(mask.sum()), first=self.format_first_location(mask))
        self.drops.append(drop)
        self.keep_rows(~mask)
        return drop

    def _check_remaining_rows(self) -> None:
        invalid_count = sum(drop.rows for drop, _ in self._invalid_drops)
        selected_count = self.total_count - self.filtered_count
        if invalid_count > MAX_INVALID_FRACTION * selected_count:
            causes = "; ".join(
                f"{drop.rows:,} with {drop.cause}, first at {drop.first}" for drop, _ in self._invalid_drops
            )
            _, hint = max(self._invalid_drops, key=lambda drop_and_hint: drop_and_hint[0].rows)
            raise InputError(
                f"{invalid_count:,} of {selected_count:,} rows cannot be used, more than {MAX_INVALID_FRACTION:.0%}: "
                f"{causes}. {hint}"
            )
        if not len(self):
            raise InputError(f"No events are left after dropping the rows with {self.drops[-1].cause}.")


def remove_malformed_rows(rows: RowBuffer, item_column: str) -> None:
    """Remove empty lines, headers repeated by concatenating files, and rows with more cells than the header."""
    is_overlong = np.zeros(len(rows), bool)
    is_overlong[rows.source.overlong_rows] = True
    is_ignored = _find_empty_and_header_rows(rows.table, item_column)
    rows.ignore_rows(is_ignored)
    if not len(rows):
        raise InputError("The log has a header and no rows.")
    rows.drop_invalid_rows(
        is_overlong[~is_ignored], "more cells than the header", "Quote the cells that hold a delimiter."
    )


def _find_empty_and_header_rows(table: pa.Table, item_column: str) -> np.ndarray:
    # For speed, the item column selects the candidates, and only those are compared in the other columns.
    item_cells = table[item_column]
    is_candidate = item_cells.is_null(nan_is_null=True)
    if item_cells.type == pa.string():
        is_blank_or_name = pc.or_(pc.utf8_is_space(item_cells), pc.is_in(item_cells, pa.array(["", item_column])))
        is_candidate = pc.or_kleene(is_candidate, is_blank_or_name)
    candidates = np.flatnonzero(to_numpy_mask(is_candidate))
    mask = np.zeros(len(table), bool)
    if not len(candidates):
        return mask

    is_empty = np.ones(len(candidates), bool)
    is_header = np.ones(len(candidates), bool)
    for name in table.column_names:
        if not pa.types.is_nested(table[name].type):
            text = _cast_to_text(table[name].take(candidates))
            is_empty &= to_numpy_mask(pc.is_in(text, pa.array(["", "nan"])))
            is_header &= to_numpy_mask(pc.equal(pc.utf8_ltrim(text, "\N{BYTE ORDER MARK}"), name))
    mask[candidates] = is_empty | is_header
    return mask


@dataclass(frozen=True)
class Condition:
    """One `--where` expression."""

    column: str
    value: str
    is_negated: bool

    def resolve_column(self, columns: list[str]) -> Condition:
        return replace(self, column=resolve_column(columns, self.column, "--where"))


def parse_condition(expression: str) -> Condition:
    match = re.fullmatch(r"(?P<column>.+?)(?P<operator>!=|==?)(?P<value>.*)", expression)
    if not match:
        raise InputError(f"--where takes COLUMN=VALUE or COLUMN!=VALUE, such as tab=1, not {expression!r}.")
    return Condition(column=match["column"].strip(), value=match["value"].strip(), is_negated=match["operator"] == "!=")


def apply_conditions(rows: RowBuffer, conditions: list[Condition]) -> None:
    """Keep the rows that satisfy the conditions of every column. Equalities on one column are alternatives."""
    for name in dict.fromkeys(condition.column for condition in conditions):
        if pa.types.is_nested(rows.table[name].type):
            raise InputError(f"--where cannot compare {name!r}, which holds lists or records.")
        encoded = pc.dictionary_encode(rows.get_cells(name), null_encoding="encode").combine_chunks()
        values = _cast_to_text(encoded.dictionary)
        column_conditions = [condition for condition in conditions if condition.column == name]
        included = [_match_value(values, entry.value) for entry in column_conditions if not entry.is_negated]
        excluded = [_match_value(values, entry.value) for entry in column_conditions if entry.is_negated]
        is_kept = np.any(included, axis=0) if included else np.ones(len(values), bool)
        is_kept &= ~np.any(excluded, axis=0)
        if not is_kept.any():
            examples = ", ".join(map(repr, values[:10].to_pylist()))
            raise InputError(f"--where leaves no rows. The column {name!r} holds values such as {examples}.")
        rows.filter_rows(is_kept[encoded.indices.to_numpy()])


def _match_value(values: pa.Array, requested_value: str) -> np.ndarray:
    """Return the mask of `values` equal to `requested_value`. Formats differ in how they write 1, true and null."""
    if not requested_value:
        return to_numpy_mask(pc.is_in(values, pa.array([*NULL_MARKERS, "nan"])))
    requested = strip_zero_decimals(pc.utf8_lower(pa.array([requested_value])))
    return to_numpy_mask(pc.is_in(strip_zero_decimals(pc.utf8_lower(values)), requested))


def _cast_to_text(cells: Column) -> Column:
    return pc.utf8_trim_whitespace(cells.cast(pa.string(), safe=False)).fill_null("")
