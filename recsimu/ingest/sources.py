"""Table sources: files, directories or a data frame, as named columns that are read on demand."""

import codecs
import csv
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet
from pyarrow.fs import FileInfo, FileSelector, FileSystem, FileType, LocalFileSystem

from recsimu.errors import InputError
from recsimu.ingest.delimited import (
    MIN_KNOWN_HEADER_NAMES,
    SAMPLE_ROW_COUNT,
    LayoutHints,
    NamePredicate,
    TextFile,
    build_sample_table,
    infer_layout,
    read_cells,
)
from recsimu.ingest.file_formats import (
    JSON_LINES_SUFFIXES,
    PARQUET_SUFFIXES,
    SIGNATURE_BYTE_COUNT,
    TABLE_SUFFIXES,
    check_file_format,
    get_format_suffix,
)
from recsimu.ingest.nested import extract_field, iterate_field_paths
from recsimu.ingest.paths import FetchedPaths, sort_naturally

_CHECKSUM_SUFFIXES = (".crc", ".md5", ".sha1", ".sha256", ".sha512", ".sig", ".asc")
_MAX_LISTED_NOTES = 5
_MAX_LISTED_FILES = 10
_NO_ROWS = np.empty(0, np.int64)


@dataclass
class SourcePart:
    """One file or data frame."""

    label: str
    """The part's name in messages."""
    column_names: list[str]
    row_count: int
    """For delimited text, an estimate from the file size."""
    read_columns: Callable[[list[int]], tuple[pa.Table, np.ndarray]]
    """Returns the columns at the given indices, and the indices of the rows that have more cells than the header."""
    read_sample: Callable[[], pa.Table]
    """Returns the first rows of every column."""
    first_line_number: int | None = None
    """The line of the first data row. None unless the part is delimited text."""
    partition_values: dict[str, str | None] = field(default_factory=dict)
    """The columns given by the `key=value` directories of the file's path."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_delimited(self) -> bool:
        return self.first_line_number is not None


class Source:
    """A table that is the concatenation of one or more parts."""

    def __init__(self, parts: list[SourcePart], skipped_files: list[str]) -> None:
        self._parts = parts
        self._skipped_files = skipped_files
        self._part_offsets = np.zeros(1, np.int64)
        stored_names = parts[0].column_names
        self.column_names = stored_names + [name for name in parts[0].partition_values if name not in stored_names]
        self.row_count = sum(part.row_count for part in parts)
        """For delimited text, an estimate."""
        self.is_delimited = all(part.is_delimited for part in parts)
        self.overlong_rows = _NO_ROWS
        """The indices of the rows that have more cells than the header. Set by `read_columns`."""

    def read_columns(self, names: list[str]) -> pa.Table:
        tables, overlong_rows = zip(*(_read_part(part, names) for part in self._parts), strict=True)
        self._part_offsets = np.cumsum([0, *map(len, tables[:-1])])
        self.overlong_rows = np.concatenate(
            [indices + offset for indices, offset in zip(overlong_rows, self._part_offsets, strict=True)]
        )
        with _translate_errors("the files as one table"):
            return pa.concat_tables(tables, promote_options="permissive")

    def sample_columns(self) -> dict[str, pa.ChunkedArray]:
        """Return the first cells of each of the common columns."""
        first_part = self._parts[0]
        common_columns = self.list_common_columns()
        return {
            name: normalize_string_type(column)
            for name, column in zip(first_part.column_names, first_part.read_sample().columns, strict=True)
            if name in common_columns
        }

    def list_common_columns(self) -> list[str]:
        """Return the names of the columns that every part has exactly once."""
        return [
            name
            for name in self.column_names
            if name and all(part.column_names.count(name) == 1 or name in part.partition_values for part in self._parts)
        ]

    def list_notes(self) -> list[str]:
        """Return the messages that account for the files and lines that gave no rows."""
        notes = list(dict.fromkeys(note for part in self._parts for note in part.notes))
        if (omitted_count := len(notes) - _MAX_LISTED_NOTES) > 0:
            notes[_MAX_LISTED_NOTES:] = [f"Further messages about lines of other files: {omitted_count:,}."]
        if self._skipped_files:
            notes.append(f"Files that were not read: {_format_file_names(self._skipped_files)}.")
        return notes

    def format_location(self, row_index: int) -> str:
        """Format a row's location, such as "line 17". Files are numbered, as a partition name may hold a user id."""
        part_index = int(np.searchsorted(self._part_offsets, row_index, side="right")) - 1
        index_in_part = row_index - int(self._part_offsets[part_index])
        first_line_number = self._parts[part_index].first_line_number
        if first_line_number is None:
            location = f"row {index_in_part + 1}"
        else:
            location = f"line {index_in_part + first_line_number}"
        return location if len(self._parts) == 1 else f"{location} of file {part_index + 1}"


def open_source(
    source: Any,
    is_known_name: NamePredicate,
    encoding: str | None = None,
    column_names: str | list[str] | None = None,
    *,
    delimiter: str | None = None,
    names_flag: str = "--columns",
) -> Source:
    """Open `FetchedPaths`, an Arrow table, a dict of columns, or a pandas or Polars data frame.

    `is_known_name` identifies the header of delimited text. `column_names` replaces the names of the columns, or
    provides them for a file without a header; `names_flag` is their flag in messages.
    """
    try:
        encoding = codecs.lookup(encoding or "utf-8").name
    except LookupError:
        raise InputError(f"--encoding {encoding} is not a known encoding, such as cp1252 or utf-16.") from None
    # A shell passes '\t' as two characters.
    delimiter = delimiter and delimiter.replace(r"\t", "\t")
    if delimiter and re.search(r'["\r\n\0]', delimiter):
        raise InputError(f"--delimiter cannot hold a quote or a line break, but is {delimiter!r}.")
    if isinstance(column_names, str):
        column_names = [name.strip() for name in column_names.split(",")]
    if isinstance(source, FetchedPaths):
        hints = LayoutHints(is_known_name, column_names or [], names_flag, delimiter)
        parts, skipped_files = _open_paths(source, lambda filesystem: _FileOpener(filesystem, encoding, hints))
    else:
        parts = [_open_frame(source)]
        skipped_files = []
    for part in parts:
        if column_names and not part.is_delimited:
            if len(column_names) != len(part.column_names):
                raise InputError(f"{names_flag} gives {len(column_names)} names for {len(part.column_names)} columns.")
            part.column_names = column_names
    return Source(parts, skipped_files)


def _read_part(part: SourcePart, names: list[str]) -> tuple[pa.Table, np.ndarray]:
    for name in names:
        if name not in part.column_names and name not in part.partition_values:
            raise InputError(
                f"{part.label} has no column {name!r}, unlike the first file. All files must have the same columns."
            )
        if part.column_names.count(name) > 1:
            raise InputError(f"{part.label} has two columns named {name!r}. Rename them with --columns.")
    stored_names = [name for name in names if name in part.column_names]
    table, overlong_rows = part.read_columns([part.column_names.index(name) for name in stored_names])
    columns = {
        name: normalize_string_type(table.column(stored_names.index(name)))
        if name in stored_names
        else pa.repeat(pa.scalar(part.partition_values[name], pa.string()), len(table))
        for name in names
    }
    return pa.table(columns), overlong_rows


def _flatten_records(part: SourcePart, schema: pa.Schema) -> SourcePart:
    """Replace each column of records with a column for each of its leaf fields."""
    leaves = [(index, path) for index, field in enumerate(schema) for path in iterate_field_paths(field.type)]
    if not any(path for _, path in leaves):
        return part
    column_names = [".".join((part.column_names[index], *path)) for index, path in leaves]

    def read_columns(leaf_indices: list[int]) -> tuple[pa.Table, np.ndarray]:
        selected_leaves = [leaves[leaf_index] for leaf_index in leaf_indices]
        column_indices = sorted({index for index, _ in selected_leaves})
        table, overlong_rows = part.read_columns(column_indices)
        columns = [extract_field(table.column(column_indices.index(index)), path) for index, path in selected_leaves]
        return pa.table(columns, [column_names[leaf_index] for leaf_index in leaf_indices]), overlong_rows

    def read_sample() -> pa.Table:
        table = part.read_sample()
        return pa.table([extract_field(table.column(index), path) for index, path in leaves], column_names)

    return replace(part, column_names=column_names, read_columns=read_columns, read_sample=read_sample)


def normalize_string_type(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Decode dictionaries, and cast Arrow's other string types and its null type to `pa.string()`."""
    if pa.types.is_dictionary(column.type):
        chunks = [normalize_string_type(chunk.dictionary).take(chunk.indices) for chunk in column.chunks]
        return pa.chunked_array(chunks, None if chunks else pa.string())
    return column.cast(pa.string()) if column.type in (pa.large_string(), pa.string_view(), pa.null()) else column


@contextmanager
def _translate_errors(label: str, encoding: str = "utf-8") -> Iterator[None]:
    """Convert the errors of pyarrow and the standard library to InputError."""
    try:
        yield
    except (UnicodeError, pa.ArrowException, OSError, csv.Error) as error:
        message = str(error)
        if isinstance(error, UnicodeError) or re.search(r"invalid (utf8|encoding)", message, re.IGNORECASE):
            raise InputError(
                f"{label} is not {encoding.upper()} text. "
                "Specify its encoding, such as --encoding cp1252 or --encoding utf-16."
            ) from None
        if re.search("Empty CSV|Could not skip initial", message):
            raise InputError(f"{label} has a header and no rows.") from None
        raise InputError(f"Cannot read {label}: {message.splitlines()[0][:200]}") from None


# Files and directories


@dataclass(frozen=True)
class _FileOpener:
    """Opens the files of one source with the same options."""

    filesystem: FileSystem
    encoding: str
    hints: LayoutHints

    def open_file(self, file: FileInfo, label: str) -> SourcePart | None:
        """Open `file` in the format that its suffix indicates. Return None for delimited text without rows."""
        suffix = get_format_suffix(file.path)
        with self.filesystem.open_input_stream(file.path) as stream:
            check_file_format(suffix, stream.read(SIGNATURE_BYTE_COUNT), label)
        if suffix in PARQUET_SUFFIXES:
            return self._open_parquet(file, label)
        if suffix in JSON_LINES_SUFFIXES:
            return self._open_json_lines(file, label)
        return self._open_delimited(file, label)

    def is_probable_table(self, file: FileInfo) -> bool:
        """Return whether `file` has a table suffix inside its name, as events.csv.1 has, or has a known header."""
        if any(suffix in TABLE_SUFFIXES for suffix in re.findall(r"\.[a-z]+", file.base_name.lower())):
            return True
        with suppress(InputError, UnicodeError, pa.ArrowException, OSError):
            part = self.open_file(file, file.base_name)
            return part is not None and sum(map(self.hints.is_known_name, part.column_names)) >= MIN_KNOWN_HEADER_NAMES
        return False

    def _open_parquet(self, file: FileInfo, label: str) -> SourcePart:
        with pyarrow.parquet.ParquetFile(file.path, filesystem=self.filesystem) as parquet:
            schema = parquet.schema_arrow
            row_count = parquet.metadata.num_rows

        def read_columns(column_indices: list[int]) -> tuple[pa.Table, np.ndarray]:
            with _translate_errors(label), pyarrow.parquet.ParquetFile(file.path, filesystem=self.filesystem) as reader:
                return reader.read([schema.names[index] for index in column_indices]), _NO_ROWS

        def read_sample() -> pa.Table:
            with _translate_errors(label), pyarrow.parquet.ParquetFile(file.path, filesystem=self.filesystem) as reader:
                return pa.Table.from_batches(islice(reader.iter_batches(SAMPLE_ROW_COUNT), 1), schema)

        part = SourcePart(
            label=label,
            column_names=[name.strip() for name in schema.names],
            row_count=row_count,
            read_columns=read_columns,
            read_sample=read_sample,
        )
        return _flatten_records(part, schema)

    def _open_json_lines(self, file: FileInfo, label: str) -> SourcePart:
        with (
            _translate_errors(f"{label} as JSON Lines (one object per line)", self.encoding),
            self.filesystem.open_input_stream(file.path) as stream,
        ):
            table = pyarrow.json.read_json(pa.transcoding_input_stream(stream, self.encoding, "utf-8"))
        if len(table) == 1 and all(map(pa.types.is_nested, table.schema.types)):
            raise InputError(f"{label} seems to be one JSON object. Save it as JSON Lines, with one object per row.")
        return _wrap_arrow_table(table, label)

    def _open_delimited(self, file: FileInfo, label: str) -> SourcePart | None:
        text_file = TextFile(lambda: self.filesystem.open_input_stream(file.path), self.encoding, label)
        layout = infer_layout(text_file, self.hints)
        if layout is None:
            return None

        def read_columns(column_indices: list[int]) -> tuple[pa.Table, np.ndarray]:
            with _translate_errors(label, self.encoding):
                return read_cells(text_file, layout, column_indices)

        return SourcePart(
            label=label,
            column_names=layout.column_names,
            row_count=int(file.size / layout.mean_line_length),
            read_columns=read_columns,
            read_sample=lambda: build_sample_table(layout),
            first_line_number=layout.skipped_line_count + 1,
            notes=layout.notes,
        )


def _open_paths(
    paths: FetchedPaths, build_opener: Callable[[FileSystem], _FileOpener]
) -> tuple[list[SourcePart], list[str]]:
    """Return the parts at `paths`, and the relative paths of the directories' files that are not read."""
    parts = []
    skipped_files = []
    for path, location in paths.locations.items():
        path_parts, other_files = _open_path(path, location, build_opener)
        parts += path_parts
        skipped_files += other_files if path_parts else [*other_files, f"{path} (empty)"]
    if not parts:
        raise InputError(f"{_format_file_names(list(paths.locations))} is empty.")
    if len(paths.locations) > 1:
        # As in a directory, the `key=value` directories below the common parent are columns.
        parent = next(
            (
                str(parent)
                for parent in Path(parts[0].label).parents
                if all(Path(part.label).is_relative_to(parent) for part in parts)
            ),
            "",
        )
        for part in parts:
            part.partition_values |= _parse_partition_values(str(Path(part.label)).removeprefix(parent))
    return parts, skipped_files


def _open_path(
    path: str, location: str, build_opener: Callable[[FileSystem], _FileOpener]
) -> tuple[list[SourcePart], list[str]]:
    with _translate_errors(path):
        filesystem, root = _resolve_location(location)
        if root.type == FileType.Directory:
            table_files, other_files = _list_directory(filesystem, root.path, path)
        else:
            table_files = {"": root}
            other_files = {}

    opener = build_opener(filesystem)
    unread_tables = [
        relative_path
        for relative_path, file in other_files.items()
        if not _is_hidden(relative_path) and opener.is_probable_table(file)
    ]
    if unread_tables:
        raise InputError(
            f"{path} has files that seem to hold rows but lack a table extension: {_format_file_names(unread_tables)}. "
            "To read one, make its name end in .csv, .tsv, .parquet or .jsonl. To skip it, start its name with _."
        )

    parts = []
    for relative_path, file in table_files.items():
        label = f"{path.rstrip('/')}/{relative_path}" if relative_path else path
        with _translate_errors(label, opener.encoding):
            part = opener.open_file(file, label) if file.size else None
        if part:
            part.partition_values = _parse_partition_values(relative_path)
            parts.append(part)
    return parts, sorted(other_files)


def _resolve_location(location: str) -> tuple[FileSystem, FileInfo]:
    if "://" in location:
        filesystem, resolved_path = FileSystem.from_uri(location)
    else:
        filesystem = LocalFileSystem()
        resolved_path = Path(location).expanduser().resolve().as_posix()
    file_info = filesystem.get_file_info(resolved_path)
    if file_info.type == FileType.NotFound:
        raise InputError(f"There is no file or directory at {location}.")
    return filesystem, file_info


def _list_directory(
    filesystem: FileSystem, directory: str, label: str
) -> tuple[dict[str, FileInfo], dict[str, FileInfo]]:
    """Return, by relative path, the table files in reading order and the other files but empty ones and checksums."""
    entries = filesystem.get_file_info(FileSelector(directory, recursive=True))
    files = {entry.path.removeprefix(directory).lstrip("/"): entry for entry in entries if entry.is_file}
    table_paths = [path for path in files if get_format_suffix(path) in TABLE_SUFFIXES and not _is_hidden(path)]
    if not table_paths:
        raise InputError(f"The directory {label} holds no .csv, .tsv, .parquet or .jsonl files.")
    table_files = {path: files[path] for path in sort_naturally(table_paths)}
    other_files = {
        path: file
        for path, file in files.items()
        if path not in table_files and file.size and not path.lower().endswith(_CHECKSUM_SUFFIXES)
    }
    return table_files, other_files


def _parse_partition_values(relative_path: str) -> dict[str, str | None]:
    """Parse the Hive-style `key=value` directories of `relative_path`."""
    *directories, _ = relative_path.split("/")
    pairs = (directory.split("=", 1) for directory in directories if "=" in directory)
    return {key: None if "HIVE_DEFAULT" in value else unquote(value) for key, value in pairs}


def _is_hidden(relative_path: str) -> bool:
    return re.search(r"(^|/)[._]", relative_path) is not None


def _format_file_names(names: list[str]) -> str:
    listed_names = ", ".join(sorted(names)[:_MAX_LISTED_FILES])
    omitted_count = len(names) - _MAX_LISTED_FILES
    return f"{listed_names} and {omitted_count:,} more" if omitted_count > 0 else listed_names


# In-memory tables


def _open_frame(frame: Any) -> SourcePart:
    # pandas and Polars are not dependencies, so their frames are recognised by attribute.
    if hasattr(frame, "iloc") and hasattr(frame, "columns"):
        return _wrap_pandas_frame(frame)
    if hasattr(frame, "collect_schema") and hasattr(frame, "collect"):
        frame = frame.collect()
    if not hasattr(frame, "__arrow_c_stream__") and not isinstance(frame, dict):
        raise InputError(
            f"source must be a path, a list of paths, an Arrow table or a data frame, not {type(frame).__name__}."
        )
    with _translate_errors("the table"):
        return _wrap_arrow_table(frame if isinstance(frame, pa.Table) else pa.table(frame), "the table")


def _wrap_arrow_table(table: pa.Table, label: str) -> SourcePart:
    part = SourcePart(
        label=label,
        column_names=[name.strip() for name in table.column_names],
        row_count=len(table),
        read_columns=lambda column_indices: (table.select(column_indices), _NO_ROWS),
        read_sample=lambda: table[:SAMPLE_ROW_COUNT],
    )
    return _flatten_records(part, table.schema)


def _wrap_pandas_frame(frame: Any) -> SourcePart:
    index_levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    if index_levels:
        frame = frame.reset_index(index_levels)
    column_names = [str(name).strip() for name in frame.columns]

    def convert_column(index: int, row_count: int | None = None) -> pa.Array:
        series = frame.iloc[:row_count, index]
        try:
            return pa.array(series, from_pandas=True)
        except pa.ArrowException, OverflowError:
            # An id column may hold Python objects of several types, such as 7 and "guest".
            return pa.array(series.astype("string"), from_pandas=True)

    def read_columns(column_indices: list[int]) -> tuple[pa.Table, np.ndarray]:
        return pa.table({str(index): convert_column(index) for index in column_indices}), _NO_ROWS

    def read_sample() -> pa.Table:
        return pa.table([convert_column(index, SAMPLE_ROW_COUNT) for index in range(len(column_names))], column_names)

    part = SourcePart(
        label="the frame",
        column_names=column_names,
        row_count=len(frame),
        read_columns=read_columns,
        read_sample=read_sample,
    )
    return _flatten_records(part, read_sample().schema)
