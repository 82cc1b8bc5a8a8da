"""The cells of a user table as a policy receives them: values, not tokens."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.log import lengths_to_offsets
from recsimu.data.numeric import replace_null_markers

_INTEGER_PATTERN = r"-?(0|[1-9]\d{0,17})"
"""A leading zero, as in a postal code, keeps a column as text."""
_NUMBER_PATTERNS = {pa.int64(): rf"^{_INTEGER_PATTERN}$", pa.float64(): rf"^{_INTEGER_PATTERN}(\.\d+)?([eE][-+]?\d+)?$"}


def group_user_rows(table: pa.Table, id_column: str, row_users: np.ndarray, is_delimited: bool) -> pa.Array:
    """Return a list of records for each user. `row_users` has the user index of each row of `table`."""
    table = table.drop_columns(id_column).take(np.argsort(row_users, kind="stable"))
    columns = [_infer_type(cells) if is_delimited else cells for cells in table.columns]
    records = pa.StructArray.from_arrays([cells.combine_chunks() for cells in columns], table.column_names)
    return pa.LargeListArray.from_arrays(lengths_to_offsets(np.bincount(row_users)), records)


def _infer_type(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return numbers if every filled cell is one, and otherwise text with null for a blank."""
    filled_cells = replace_null_markers(cells)
    for number_type, pattern in _NUMBER_PATTERNS.items():
        if pc.all(pc.match_substring_regex(filled_cells, pattern)).as_py():
            return filled_cells.cast(number_type)
    text = pc.utf8_trim_whitespace(cells)
    return pc.if_else(pc.equal(text, ""), None, text)
