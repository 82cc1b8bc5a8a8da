"""The format of a file, from its suffix, and the names of the formats that are not read."""

import re
from pathlib import PurePosixPath

from recsimu.errors import InputError

COMPRESSION_SUFFIXES = (".gz", ".bz2", ".zst", ".lz4")
PARQUET_SUFFIXES = (".parquet", ".pq", ".parq")
JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
DELIMITED_SUFFIXES = (".csv", ".tsv", ".tab", ".psv")
TABLE_SUFFIXES = PARQUET_SUFFIXES + JSON_LINES_SUFFIXES + DELIMITED_SUFFIXES
SIGNATURE_BYTE_COUNT = 512

_ARCHIVE_SUFFIXES = (".zip", ".xz", ".7z", ".tar", ".tgz", ".rar")
_UNSUPPORTED_TABLE_SUFFIXES = (
    *(".xlsx", ".xls", ".ods", ".feather", ".arrow", ".orc", ".avro", ".tfrecord", ".dta", ".sav", ".sas7bdat"),
    *(".pkl", ".pickle", ".npz", ".npy", ".pt", ".mat", ".h5", ".hdf5", ".rds", ".rdata"),
)
_TEXT_START = rb"(\xef\xbb\xbf)?\s*"
_UNSUPPORTED_SIGNATURES = {
    "a NumPy .npz archive": rb"PK\x03\x04.*\.npy",
    "a ZIP archive or an Excel workbook": rb"PK\x03\x04",
    "an Excel .xls workbook": rb"\xd0\xcf\x11\xe0",
    "a NumPy .npy array": rb"\x93NUMPY",
    "a Python pickle": rb"\x80[\x02-\x05]",
    "an HDF5 file": rb"\x89HDF",
    "an SQLite database": rb"SQLite format 3\0",
    "a DuckDB database": rb".{8}DUCK[^ -~]",
    "an Arrow or Feather file": rb"ARROW1\0",
    "an Avro file": rb"Obj\x01",
    "an ORC file": rb"ORC[^ -~\t]",
    "an xz or 7z archive": rb"\xfd7zXZ|7z\xbc\xaf",
    "a PDF document": rb"%PDF-",
    "an XML or HTML document": _TEXT_START + rb"(?i:<\?xml|<!doctype|<html)",
    "a JSON array": _TEXT_START + rb'\[\s*(\{\s*"|\[)',
    "a Git LFS pointer, whose data `git lfs pull` downloads": rb"version https://git-lfs",
}
_SIGNATURES_BY_SUFFIX = {
    ".parquet": rb"PAR1[^ -~\t]",
    ".jsonl": _TEXT_START + rb'\{\s*"[^"]*"\s*:',
    ".gz": rb"\x1f\x8b",
    ".bz2": rb"BZh\d1AY&SY",
    ".zst": rb"\x28\xb5\x2f\xfd",
    ".lz4": rb"\x04\x22\x4d\x18",
}
_CONVERSION_HINT = "Extract it, or save it as CSV, Parquet or JSON Lines (one object per line)."


def get_format_suffix(path: str) -> str:
    """Return the suffix of `path`, ignoring a compression suffix."""
    lowercase_path = PurePosixPath(path.lower())
    if lowercase_path.suffix in COMPRESSION_SUFFIXES:
        lowercase_path = lowercase_path.with_suffix("")
    return lowercase_path.suffix


def check_file_format(suffix: str, first_bytes: bytes, label: str) -> None:
    """Raise InputError, naming the format, if it is not read or if `suffix` indicates another one."""
    if suffix in _ARCHIVE_SUFFIXES + _UNSUPPORTED_TABLE_SUFFIXES:
        raise InputError(f"{label} is a {suffix} file, a format that is not read. {_CONVERSION_HINT}")
    for description, signature in _UNSUPPORTED_SIGNATURES.items():
        if re.match(signature, first_bytes, re.DOTALL):
            raise InputError(f"{label} seems to be {description}. {_CONVERSION_HINT}")
    suffix = ".parquet" if suffix in PARQUET_SUFFIXES else ".jsonl" if suffix in JSON_LINES_SUFFIXES else suffix
    for expected_suffix, signature in _SIGNATURES_BY_SUFFIX.items():
        if expected_suffix != suffix and re.match(signature, first_bytes, re.DOTALL):
            raise InputError(f"{label} seems to be a {expected_suffix} file. Make its name end in {expected_suffix}.")
