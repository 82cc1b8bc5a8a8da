"""The paths of a source: one path, a glob pattern, an `s3://` URI, or a list of them."""

import glob
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from recsimu.errors import InputError
from recsimu.storage.remote import fetch_file, is_remote


@dataclass(frozen=True)
class FetchedPaths:
    locations: dict[str, str]
    """Where to read each file or directory, by the path that the user gave, in reading order."""


@contextmanager
def fetch_source(source: Any) -> Iterator[Any]:
    """Yield the `FetchedPaths` of `source`, whose downloads last until the block exits, or else `source` itself."""
    entries = source if isinstance(source, list | tuple) else [source]
    if not entries or not all(isinstance(entry, str | os.PathLike) for entry in entries):
        yield source
        return
    with ExitStack() as downloads:
        yield FetchedPaths(
            {
                path: str(downloads.enter_context(fetch_file(path))) if is_remote(path) else path
                for path in expand_paths(entries)
            }
        )


def expand_paths(entries: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Replace each local glob pattern with its matches. Raise InputError for a path that is listed twice."""
    paths = [path for entry in entries for path in _expand_pattern(os.fspath(entry))]
    seen_locations = set()
    for path in paths:
        location = path if "://" in path else Path(path).expanduser().resolve()
        if location in seen_locations:
            raise InputError(f"{path} is listed twice.")
        seen_locations.add(location)
    # A shell expands a pattern in lexicographic order.
    return sort_naturally(paths) if paths == sorted(paths) else paths


def _expand_pattern(path: str) -> list[str]:
    if "://" in path or not re.search(r"[*?[]", path) or Path(path).expanduser().exists():
        return [path]
    pattern = str(Path(path).expanduser())
    if not (matches := glob.glob(pattern, recursive=True)):
        raise InputError(f"No file or directory matches {path}.")
    # `**` matches a directory together with its files.
    return sort_naturally(match for match in matches if "**" not in pattern or Path(match).is_file())


def sort_naturally(paths: Iterable[str]) -> list[str]:
    """Sort part-9 before part-10. Without a time column, the order of the files is the order of events."""
    return sorted(paths, key=lambda path: re.sub(r"\d+", lambda digits: digits[0].zfill(20), path))
