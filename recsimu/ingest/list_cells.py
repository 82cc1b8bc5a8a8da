"""Cells that hold lists: Arrow lists, or text such as `[504, 506]` or `504|506`."""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import NULL_MARKERS, fill_nulls, to_numpy_mask
from recsimu.data.feedback_names import split_words
from recsimu.data.log import concatenate_ranges, lengths_to_offsets
from recsimu.data.numeric import Column
from recsimu.errors import InputError
from recsimu.ingest.nested import is_list_type
from recsimu.ingest.sources import normalize_string_type

SEPARATORS = "|;, "
BRACKETS = "[]"
"""Stands for the separator of an Arrow list or of a list in brackets."""

_SAMPLE_SIZE = 2000
_MIN_LIST_FRACTION = 0.2
_LIST_COLUMN_WORDS = frozenset(
    ("ids", "items", "list", "slate", "impression", "impressions", "products", "articles", "skus", "inview", "shown")
)
_BRACKETED_LIST_PATTERN = re.compile(r"\[[^\[\]]*\]|\[\s*[\[{].*\]|\{.*[,:].*\}|c?\([^()]*,[^()]*\)", re.DOTALL)
_ENCLOSED_PATTERN = r"(?s)^(?:\[(.*)\]|\{(.*)\}|c?\((.*?),?\))$"


@dataclass(frozen=True, eq=False)
class Lists:
    lengths: np.ndarray
    """`(rows,)` int64. A blank cell is an empty list."""
    elements: pa.ChunkedArray
    """The elements of all rows, in order."""

    def get_row_indices(self) -> np.ndarray:
        """Return the row of each element."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def get_positions(self) -> np.ndarray:
        """Return the index of each element in its list."""
        return concatenate_ranges(np.zeros_like(self.lengths), self.lengths)

    def resize_lists(self, lengths: np.ndarray) -> pa.ChunkedArray:
        """Return elements for lists of `lengths`. Those of a row whose own length differs are null."""
        is_mismatched = self.lengths != lengths
        if not is_mismatched.any():
            return self.elements
        indices = concatenate_ranges(lengths_to_offsets(self.lengths)[:-1], lengths)
        return self.elements.take(pa.array(indices, mask=np.repeat(is_mismatched, lengths)))


def infer_separator(cells: Column, name: str) -> str | None:
    """Return the separator if the id column `name` holds lists, as opposed to ids, titles or composite keys."""
    if is_list_type(cells.type):
        return BRACKETS
    if cells.type != pa.string():
        return None
    # Evenly spaced slices are cheap, whereas `take` concatenates the chunks of the whole column.
    slice_length = _SAMPLE_SIZE // 10
    starts = range(0, len(cells), max(slice_length, len(cells) // 10))
    sample = list(
        {cell.strip() for start in starts for cell in cells[start : start + slice_length].to_pylist() if cell}
    )
    min_list_count = _MIN_LIST_FRACTION * len(sample)
    if sum(map(bool, map(_BRACKETED_LIST_PATTERN.fullmatch, sample))) > min_list_count:
        return BRACKETS
    for separator in SEPARATORS:
        candidates = [cell for cell in sample if separator in cell]
        if len(candidates) > min_list_count and _are_id_lists(candidates, separator, name):
            return separator
    return None


def _are_id_lists(cells: list[str], separator: str, column_name: str) -> bool:
    lists = [[element.strip() for element in cell.split(separator)] for cell in cells]
    all_have_digits = all(re.search(r"\d", element) for elements in lists for element in elements if element)
    has_list_name = bool(_LIST_COLUMN_WORDS.intersection(split_words(column_name)))
    may_be_titles = separator == " " and not all_have_digits
    if has_list_name != may_be_titles:
        return has_list_name
    if all_have_digits and sum(map(len, lists)) >= 4 * len(lists):
        return True
    # Any item can be at any index of a list, whereas the parts of a composite key have disjoint sets of values.
    first_elements = {elements[0] for elements in lists}
    second_elements = {elements[1] for elements in lists}
    return len(first_elements & second_elements) > max(len(first_elements), len(second_elements), 6) / 2


def split_cells(cells: pa.ChunkedArray, name: str, separator: str, *, is_exact: bool = False) -> Lists:
    """Split each cell into a list. A cell that is not a list is its only element.

    Text without `separator` is split on another one, unless it `is_exact`.
    """
    if cells.type == pa.string():
        cells = _split_text(cells, name, separator, is_exact=is_exact)
    if not is_list_type(cells.type):
        is_filled = ~to_numpy_mask(cells.is_null(nan_is_null=True))
        lists = Lists(is_filled.astype(np.int64), cells.filter(is_filled))
    else:
        lengths = fill_nulls(pc.list_value_length(cells), 0).astype(np.int64)
        lists = Lists(lengths, normalize_string_type(pc.list_flatten(cells)))
    if pa.types.is_nested(lists.elements.type):
        raise InputError(f"The column {name!r} holds lists of lists. Write one row for each list of items shown.")
    return lists


def _split_text(text: pa.ChunkedArray, name: str, separator: str, *, is_exact: bool) -> pa.ChunkedArray:
    def has_match(pattern: str) -> bool:
        return bool(pc.any(pc.match_substring_regex(text, pattern)).as_py())

    text = pc.utf8_trim_whitespace(text)
    is_enclosed = has_match(_ENCLOSED_PATTERN) and (separator == BRACKETS or not is_exact)
    if is_enclosed:
        if has_match(r"""^\[\s*[\[{]|^\{\s*["'][^"']*["']\s*:"""):
            raise InputError(
                f"The column {name!r} holds nested lists or records as text. Save the log as JSON Lines or Parquet."
            )
        text = pc.utf8_trim_whitespace(pc.replace_substring_regex(text, _ENCLOSED_PATTERN, r"\1\2\3"))
    text = pc.if_else(pc.is_in(text, pa.array([*NULL_MARKERS, "nan", "None", "null"])), None, text)
    if is_enclosed and pc.all(pc.match_substring_regex(text, r"""(?s)^["'].*["']$""")).as_py():
        # A quoted element may hold a separator.
        return pc.split_pattern_regex(pc.utf8_slice_codeunits(text, 1, -1), r"""["']\s*[,\s]\s*["']""")
    if is_enclosed:
        # PostgreSQL quotes only the elements that need it.
        text = pc.replace_substring(text, '"', "")
    if is_enclosed or not is_exact:
        candidates = (",", *SEPARATORS) if is_enclosed else (separator, *SEPARATORS)
        separator = next((entry for entry in candidates if pc.any(pc.match_substring(text, entry)).as_py()), " ")
    if separator == " ":
        return pc.ascii_split_whitespace(text)
    if pc.all(pc.ends_with(text, separator)).as_py():
        text = pc.utf8_slice_codeunits(text, 0, -1)
    return pc.split_pattern(text, separator)
