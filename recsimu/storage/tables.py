"""Atomic output of a table as CSV or Parquet."""

import os
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from recsimu.errors import InputError
from recsimu.storage.atomic import replace_atomically

PathLike = str | os.PathLike[str]

TABLE_EXTENSIONS = (".csv", ".csv.gz", ".parquet")
FORMULA_PATTERN = r"^('*[-=+@]|\s+[-=+@]|[\t\r])"
NEGATIVE_NUMBER_PATTERN = r"^-\d+(\.\d+)?$"


def check_table_path(path: PathLike, inputs: Iterable[PathLike] = ()) -> Path:
    """Return `path` expanded, or raise the InputError that `write_table` would. Call it before any costly work."""
    path = Path(path).expanduser()
    if not path.name.lower().endswith(TABLE_EXTENSIONS):
        raise InputError(f"Cannot infer the format of {path}. End the name in .csv, .csv.gz or .parquet.")
    if path.is_dir():
        raise InputError(f"{path} is a directory. Pass a file name.")
    for source in (Path(source).expanduser() for source in inputs):
        if source.is_dir() and path.resolve().is_relative_to(source.resolve()):
            raise InputError(f"{path} is inside {source}, which this command reads. Choose another output path.")
        if path.exists() and source.exists() and path.samefile(source):
            raise InputError(f"{path} is a file that this command reads. Choose another output path.")
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK):
        raise InputError(f"Cannot write {path}: {directory} is not a writable directory.")
    return path


def write_table(table: pa.Table, path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Write `table` in the format of the extension of `path`, which must not be one of `inputs` or inside one."""
    path = check_table_path(path, inputs)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replace_atomically(path) as temporary_path:
            if path.suffix.lower() == ".parquet":
                pyarrow.parquet.write_table(table, temporary_path)
            else:
                _write_csv(table, temporary_path, compression="gzip" if path.suffix.lower() == ".gz" else None)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}.") from None


def _write_csv(table: pa.Table, path: Path, compression: str | None) -> None:
    column_names = _escape_formulas(pa.array(table.column_names, pa.string())).to_pylist()
    columns = [_escape_formulas(column) for column in table.columns]
    with pa.output_stream(path, compression=compression) as stream:
        pyarrow.csv.write_csv(pa.table(columns, column_names), stream)


def _escape_formulas(column: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula.

    Text that already looks escaped gets another apostrophe, so the reader can always strip exactly one.
    """
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if column.type not in (pa.string(), pa.large_string(), pa.string_view()):
        return column
    column = column.cast(pa.string())
    is_formula = pc.and_not(
        pc.match_substring_regex(column, FORMULA_PATTERN), pc.match_substring_regex(column, NEGATIVE_NUMBER_PATTERN)
    )
    return pc.if_else(is_formula, pc.binary_join_element_wise("'", column, ""), column)
