"""Delimited text: inference of the header and the delimiter, parsing of cells, and validation of quotes."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recsimu.errors import InputError

DELIMITERS = (",", "\t", ";", "|", "::")
SAMPLE_ROW_COUNT = 60
MIN_KNOWN_HEADER_NAMES = 2
"""A row is recognised as a header if it has this many known column names."""

_SAMPLE_BYTE_COUNT = 1 << 18
_PARSE_BLOCK_SIZE = 1 << 22
_LINE_COUNT_BLOCK_SIZE = 1 << 20
_UNIT_SEPARATOR = "\x1f"
_COMMENT_PATTERN = re.compile(r"^ *(#+|%+|//|-- )")
_QUOTED_TEXT_PATTERN = r'(?:[^"]|"")*+'

type NamePredicate = Callable[[str], bool]
"""Returns whether a cell is a column name that is expected in a header."""


@dataclass(frozen=True)
class TextFile:
    open_stream: Callable[[], pa.NativeFile]
    """Opens a new stream of the decompressed bytes."""
    encoding: str
    label: str
    """The file's name in messages."""


@dataclass(frozen=True)
class LayoutHints:
    is_known_name: NamePredicate
    column_names: list[str]
    """If not empty, these replace the header, or name the columns of a file that has none."""
    names_flag: str
    """The flag that gave `column_names`."""
    delimiter: str | None
    """It is preferred to the standard delimiters, which remain candidates: a log and its item table may differ."""


@dataclass(frozen=True)
class Layout:
    """The structure of a delimited file, as inferred from its first rows."""

    delimiter: str
    column_names: list[str]
    skipped_line_count: int
    """The number of lines above the first data row."""
    mean_line_length: float
    sample_rows: list[list[str]]
    """The cells of the first data rows."""
    notes: list[str]
    """Messages that account for the lines that are not rows. `read_cells` appends to them."""


@dataclass(frozen=True)
class _SampleRow:
    cells: list[str]
    start_line: int
    """Zero-based index of the row's first line."""
    end_line: int
    """Exclusive. A row with a quoted line break spans several lines."""

    @property
    def filled_cell_count(self) -> int:
        return sum(map(bool, self.cells))


def infer_layout(file: TextFile, hints: LayoutHints) -> Layout | None:
    """Infer the layout of `file`, or return None if it is empty.

    The header is the row with the most known names, or else the first full row.
    """
    with file.open_stream() as stream:
        sample = codecs.getincrementaldecoder(file.encoding)().decode(stream.read(_SAMPLE_BYTE_COUNT))
    sample = sample.removeprefix("\N{BYTE ORDER MARK}")
    if "\0" in sample.partition("\n")[0]:
        # UTF-16 without a byte-order mark is valid UTF-8, and would give corrupt ids.
        raise UnicodeError("The first line holds a NUL character.")
    lines = io.StringIO(sample, newline="").readlines()
    comment_line_count = _count_comment_lines(lines)
    candidates = dict.fromkeys([hints.delimiter, *DELIMITERS] if hints.delimiter else DELIMITERS)
    rows_by_delimiter = {
        delimiter: rows for delimiter in candidates if (rows := _split_rows(lines, comment_line_count, delimiter))
    }
    if not rows_by_delimiter:
        return None

    header = _find_header(rows_by_delimiter, hints.is_known_name)
    delimiter, start_index = header or _find_first_full_row(rows_by_delimiter, hints)
    rows = rows_by_delimiter[delimiter]
    has_header = header is not None or not hints.column_names
    if (
        header is None
        and not hints.column_names
        and (row := _find_commented_header(lines[:comment_line_count], rows, delimiter, hints))
    ):
        rows = [row, *rows]
        start_index = 0
        comment_line_count = row.start_line
    first_row = rows[start_index]
    column_count = len(first_row.cells)

    notes = (
        [f"Skipped lines 1 to {comment_line_count} of {file.label}, which are comments."] if comment_line_count else []
    )
    if any(row.end_line - row.start_line > 1 for row in rows[: start_index + 1]):
        notes += _check_quotes(file, delimiter, column_count, comment_line_count)
    # A title is not data, but a line that fills most of the columns may be.
    if any(row.filled_cell_count > column_count / 2 for row in rows[:start_index]):
        notes.append(
            f"Skipped lines 1 to {first_row.start_line} of {file.label}, which precede the start of the table."
        )
    column_names = hints.column_names
    if column_names and (len(column_names) > column_count or any(first_row.cells[len(column_names) :])):
        raise InputError(
            f"{hints.names_flag} gives {len(column_names)} names, but line {first_row.start_line + 1} has "
            f"{column_count} cells. If their separator is not {delimiter!r}, name it with --delimiter."
        )

    data_index = start_index + 1 if has_header else start_index
    unnamed_columns = [""] * (column_count - len(column_names))
    return Layout(
        delimiter=delimiter,
        column_names=column_names + unnamed_columns if column_names else first_row.cells,
        skipped_line_count=first_row.end_line if has_header else first_row.start_line,
        mean_line_length=len(sample) / max(sample.count("\n"), sample.count("\r"), 1),
        sample_rows=[row.cells for row in rows[data_index:]],
        notes=notes,
    )


def _count_comment_lines(lines: list[str]) -> int:
    """Count the lines up to the last comment above the rows. If every line has a marker, it is part of the ids."""
    comment_line_count = 0
    for line_count, line in enumerate(lines, start=1):
        if _COMMENT_PATTERN.match(line):
            comment_line_count = line_count
        elif line.strip():
            return comment_line_count
    return 0


def _find_commented_header(
    comment_lines: list[str], rows: list[_SampleRow], delimiter: str, hints: LayoutHints
) -> _SampleRow | None:
    """Return the last comment that has a known name and as many cells as `rows`, as `numpy.savetxt` writes."""
    width = _compute_modal_width(rows)
    for line_index, line in reversed(list(enumerate(comment_lines))):
        for row in _split_rows([_COMMENT_PATTERN.sub("", line)], 0, delimiter):
            if len(row.cells) == width > 1 and any(map(hints.is_known_name, row.cells)):
                return _SampleRow(row.cells, line_index, len(comment_lines))
    return None


def _split_rows(lines: list[str], first_line_index: int, delimiter: str) -> list[_SampleRow]:
    """Parse the first non-empty rows from `first_line_index`."""
    character = _get_delimiter_character(delimiter)
    text = "".join(lines[first_line_index:])[: csv.field_size_limit()].replace(delimiter, character)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=character)
    rows = []
    start_line = first_line_index
    for raw_cells in reader:
        cells = [cell.replace(character, delimiter).strip() for cell in raw_cells]
        end_line = first_line_index + reader.line_num
        if any(cells):
            rows.append(_SampleRow(cells, start_line, end_line))
        if len(rows) == SAMPLE_ROW_COUNT:
            break
        start_line = end_line
    return rows


def _get_delimiter_character(delimiter: str) -> str:
    """Return the character that the parsers split on, as they accept only one byte."""
    return delimiter if len(delimiter.encode()) == 1 else _UNIT_SEPARATOR


def _substitute_delimiter(file: TextFile, delimiter: str) -> TextFile:
    """Return a view of `file` with `_get_delimiter_character(delimiter)` for each delimiter."""
    character = _get_delimiter_character(delimiter)
    if character == delimiter:
        return file

    def open_stream() -> pa.NativeFile:
        with file.open_stream() as stream:
            text = stream.read().decode(file.encoding)
        return pa.BufferReader(text.replace(delimiter, character).encode())

    return TextFile(open_stream, "utf-8", file.label)


def _find_header(
    rows_by_delimiter: dict[str, list[_SampleRow]], is_known_name: NamePredicate
) -> tuple[str, int] | None:
    """Return the delimiter and the index of the row with the most known names, if it has enough of them."""
    known_name_counts = {
        (delimiter, row_index): sum(map(is_known_name, row.cells))
        for delimiter, rows in rows_by_delimiter.items()
        for row_index, row in enumerate(rows)
    }
    best_candidate = max(known_name_counts, key=known_name_counts.__getitem__)
    return best_candidate if known_name_counts[best_candidate] >= MIN_KNOWN_HEADER_NAMES else None


def _find_first_full_row(rows_by_delimiter: dict[str, list[_SampleRow]], hints: LayoutHints) -> tuple[str, int]:
    """Return the delimiter that splits the rows most consistently, and the index of the first row of full width."""
    delimiter = max(
        rows_by_delimiter, key=lambda candidate: _score_delimiter(candidate, rows_by_delimiter[candidate], hints)
    )
    rows = rows_by_delimiter[delimiter]
    width = _compute_modal_width(rows)
    for row_index, row in enumerate(rows):
        if len(row.cells) >= width and row.filled_cell_count >= min(2, width):
            return delimiter, row_index
    return delimiter, 0


def _compute_modal_width(rows: list[_SampleRow]) -> int:
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width))


def _score_delimiter(delimiter: str, rows: list[_SampleRow], hints: LayoutHints) -> tuple[float, ...]:
    width = _compute_modal_width(rows)
    consistent_fraction = sum(len(row.cells) == width for row in rows) / len(rows)
    return (
        width > 1,
        delimiter == hints.delimiter,
        round(consistent_fraction, 1),
        width == len(hints.column_names),
        width,
    )


def read_cells(file: TextFile, layout: Layout, column_indices: list[int]) -> tuple[pa.Table, np.ndarray]:
    """Return the requested columns as strings, and the indices of the rows that have more cells than the header."""
    character = _get_delimiter_character(layout.delimiter)
    if character != layout.delimiter:
        substituted_file = _substitute_delimiter(file, layout.delimiter)
        table, overlong_rows = read_cells(substituted_file, replace(layout, delimiter=character), column_indices)
        # A quoted cell may hold the delimiter.
        columns = [pc.replace_substring(column, character, layout.delimiter) for column in table.columns]
        return pa.table(columns, table.column_names), overlong_rows

    column_count = len(layout.column_names)
    ragged_rows: list[pyarrow.csv.InvalidRow] = []
    try:
        table = _parse_rows(file, layout, column_indices, ragged_rows, skip_ragged_rows=False)
    except pa.ArrowInvalid:
        layout.notes.extend(_check_quotes(file, layout.delimiter, column_count, layout.skipped_line_count))
        if not ragged_rows:
            raise
        return _read_ragged_file(file, layout, column_indices)
    # The quote check runs in Python, so it is reserved for files in which some row spans several lines.
    if layout.skipped_line_count + len(table) != _count_lines(file):
        layout.notes.extend(_check_quotes(file, layout.delimiter, column_count, layout.skipped_line_count))
    return table, np.empty(0, np.int64)


def _parse_rows(
    file: TextFile,
    layout: Layout,
    column_indices: list[int],
    ragged_rows: list[pyarrow.csv.InvalidRow],
    *,
    skip_ragged_rows: bool,
) -> pa.Table:
    """Parse `file`, and append to `ragged_rows` the rows whose cell count differs from the header's."""

    def handle_ragged_row(row: pyarrow.csv.InvalidRow) -> str:
        ragged_rows.append(row)
        return "skip" if skip_ragged_rows else "error"

    requested_names = [str(index) for index in column_indices]
    read_options = pyarrow.csv.ReadOptions(
        # Only the single-threaded parser reports the row numbers of ragged rows.
        use_threads=not skip_ragged_rows,
        block_size=_PARSE_BLOCK_SIZE,
        skip_rows=layout.skipped_line_count,
        column_names=[str(index) for index in range(len(layout.column_names))],
        encoding=file.encoding,
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=layout.delimiter,
        newlines_in_values=True,
        # Empty lines are kept, so that a row index determines the line number.
        ignore_empty_lines=False,
        invalid_row_handler=handle_ragged_row,
    )
    convert_options = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(requested_names, pa.string()),
        include_columns=requested_names,
        null_values=[""],
        strings_can_be_null=True,
    )
    with file.open_stream() as stream:
        return pyarrow.csv.read_csv(stream, read_options, parse_options, convert_options)


def _read_ragged_file(file: TextFile, layout: Layout, column_indices: list[int]) -> tuple[pa.Table, np.ndarray]:
    """Implement `read_cells` for a file with ragged rows. Short rows are padded with nulls, long ones truncated."""
    ragged_rows: list[pyarrow.csv.InvalidRow] = []
    regular_table = _parse_rows(file, layout, column_indices, ragged_rows, skip_ragged_rows=True)
    ragged_indices = np.array([row.number - layout.skipped_line_count - 1 for row in ragged_rows])
    ragged_cells = [next(csv.reader([row.text], delimiter=layout.delimiter), []) for row in ragged_rows]
    ragged_table = pa.table(
        [[_get_cell(cells, index) for cells in ragged_cells] for index in column_indices], schema=regular_table.schema
    )
    ragged_ranks = np.arange(len(ragged_rows))
    file_order = np.insert(
        np.arange(len(regular_table)), ragged_indices - ragged_ranks, len(regular_table) + ragged_ranks
    )
    is_overlong = [any(cell.strip() for cell in cells[len(layout.column_names) :]) for cells in ragged_cells]
    return pa.concat_tables([regular_table, ragged_table]).take(file_order), ragged_indices[is_overlong]


def _get_cell(cells: list[str], index: int) -> str | None:
    return cells[index] if index < len(cells) and cells[index] else None


def build_sample_table(layout: Layout) -> pa.Table:
    """Return the sample rows of full width as a table of strings."""
    column_count = len(layout.column_names)
    full_rows = [cells for cells in layout.sample_rows if len(cells) >= column_count]
    columns = [pa.array([_get_cell(cells, index) for cells in full_rows], pa.string()) for index in range(column_count)]
    return pa.table(columns, layout.column_names)


def _count_lines(file: TextFile) -> int:
    line_feed_count = 0
    carriage_return_count = 0
    last_byte = b"\n"
    with file.open_stream() as stream:
        utf8_stream = pa.transcoding_input_stream(stream, file.encoding, "utf-8")
        while block := utf8_stream.read(_LINE_COUNT_BLOCK_SIZE):
            byte_values = np.frombuffer(block, np.uint8)
            line_feed_count += np.count_nonzero(byte_values == ord("\n"))
            carriage_return_count += np.count_nonzero(byte_values == ord("\r"))
            last_byte = block[-1:]
    terminated_line_count = max(line_feed_count, carriage_return_count)
    return terminated_line_count if last_byte in b"\r\n" else terminated_line_count + 1


def _check_quotes(file: TextFile, delimiter: str, column_count: int, skipped_line_count: int) -> list[str]:
    """Reject a stray quote, and return the message that accounts for valid multi-line cells, if there are any."""
    file = _substitute_delimiter(file, delimiter)
    with file.open_stream() as stream:
        # Only the quotes and delimiters matter here, and a column that is not read may hold any bytes.
        lines = io.TextIOWrapper(stream, file.encoding, errors="replace")
        numbered_lines = islice(enumerate(lines, start=1), skipped_line_count, None)
        line_numbers = _find_continuation_lines(
            numbered_lines, _get_delimiter_character(delimiter), column_count, file.label
        )
    if not line_numbers:
        return []
    return [
        f"Lines of {file.label} that continue a quoted cell: {len(line_numbers):,}, first at line {line_numbers[0]}."
    ]


def _find_continuation_lines(
    numbered_lines: Iterable[tuple[int, str]], delimiter: str, column_count: int, label: str
) -> list[int]:
    """Return the numbers of the lines that continue a quoted cell. Raise InputError if its opening quote is stray."""
    escaped_delimiter = re.escape(delimiter)
    complete_cell = rf'(?:"{_QUOTED_TEXT_PATTERN}"|(?!"))[^{escaped_delimiter}]*+{escaped_delimiter}'
    ends_inside_quotes = re.compile(rf'(?:{complete_cell})*+"{_QUOTED_TEXT_PATTERN}').fullmatch
    closes_inside_cell = re.compile(rf'{_QUOTED_TEXT_PATTERN}" *+[^{escaped_delimiter}\n]').match

    continuation_lines = []
    opening_line_number = None
    row_signature = None
    for line_number, line in numbered_lines:
        if opening_line_number is None:
            if '"' in line and ends_inside_quotes(line):
                opening_line_number = line_number
                row_signature = _compute_row_signature(line, delimiter, column_count)
            continue
        # Two stray quotes are valid CSV, so the only evidence is that the lines between them are shaped like rows.
        is_row = row_signature is not None and row_signature == _compute_row_signature(line, delimiter, column_count)
        if is_row or closes_inside_cell(line):
            break
        continuation_lines.append(line_number)
        if not ends_inside_quotes('"' + line):
            opening_line_number = None
    if opening_line_number is not None:
        raise InputError(
            f'Line {opening_line_number} of {label} has a stray quote ("), which would merge the following rows into '
            'one cell. Remove the quote, or quote the whole cell and write each quote inside it as "".'
        )
    return continuation_lines


def _compute_row_signature(line: str, delimiter: str, column_count: int) -> list[tuple[bool, bool]] | None:
    """Return whether each cell but the last has a digit and a space, or None if `line` is not a full row.

    The signature distinguishes rows from prose.
    """
    cells = line.split(delimiter)
    if len(cells) != column_count or column_count < 3:
        return None
    return [(any(map(str.isdigit, cell)), " " in cell) for cell in cells[:-1]]
