"""Context: the columns of an event that are known before its item is chosen."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import NULL_MARKERS
from recsimu.errors import InputError
from recsimu.ingest.rows import RowBuffer


def read_context(rows: RowBuffer, names: tuple[str, ...]) -> dict[str, pa.ChunkedArray]:
    """Return the cells of every source row in their source type, with text trimmed and blanks as nulls."""
    context = {}
    for name in names:
        cells = rows.table[name]
        if pa.types.is_nested(cells.type):
            raise InputError(f"--context requires one value in each row, but {name!r} holds lists or records.")
        if cells.type == pa.string():
            cells = pc.utf8_trim_whitespace(cells)
            cells = pc.if_else(pc.is_in(cells, pa.array(NULL_MARKERS)), None, cells)
        elif pa.types.is_floating(cells.type):
            cells = pc.if_else(pc.is_nan(cells), None, cells)
        context[name] = cells
    return context


def select_context(context: dict[str, pa.ChunkedArray], source_rows: np.ndarray) -> dict[str, pa.Array]:
    return {name: cells.take(source_rows).combine_chunks() for name, cells in context.items()}
