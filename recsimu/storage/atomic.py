"""Atomic, durable replacement of files and directories."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recsimu.errors import InputError

BACKUP_SUFFIX = ".recsimu-backup"
TEMPORARY_NAME_PATTERN = re.compile(r"\..+\.\d+\.(draft|old)|\.[0-9a-f]{32}\.tmp")
"""Names that an interrupted write or removal leaves behind. Stored directories contain them, so they are fixed."""


def get_temporary_path(path: Path) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.draft")


def is_temporary_path(path: Path) -> bool:
    return TEMPORARY_NAME_PATTERN.fullmatch(path.name) is not None


def get_backup_path(path: Path) -> Path:
    return path.with_name(f".{path.name}{BACKUP_SUFFIX}")


def _fsync_path(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def fsync_tree(path: Path) -> None:
    """Flush the file or directory tree at `path`, and its entry in the parent directory."""
    for entry in (*path.rglob("*"), path, path.parent):
        _fsync_path(entry)


def delete_tree(path: Path) -> None:
    """Delete a file, symlink or directory tree if it exists. Not atomic: use `remove_path` for a result."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_path(path: Path) -> None:
    """Atomically remove `path` if it exists, so that a crash leaves no partial directory under its name."""
    if path.exists():
        tombstone = path.with_name(f".{path.name}.{os.getpid()}.old")
        delete_tree(tombstone)
        path.rename(tombstone)
        _fsync_path(path.parent)
        delete_tree(tombstone)


def replace_path(source: Path, target: Path) -> None:
    """Rename `source`, which must already be flushed, over `target`.

    A directory takes two renames. After a crash between them, the previous version is at its backup path, where
    `open_artifact` reads it and from where `recover_interrupted_writes` moves it back.
    """
    backup = get_backup_path(target)
    try:
        if source.is_dir() and target.exists():
            remove_path(backup)
            target.rename(backup)
        source.replace(target)
    finally:
        if backup.exists() and not target.exists():
            backup.rename(target)
    _fsync_path(target.parent)
    remove_path(backup)


def recover_interrupted_writes(directory: Path) -> None:
    """Restore the backups and delete the temporary paths in `directory`. The caller must be the only writer."""
    for backup in directory.glob(f".*{BACKUP_SUFFIX}/"):
        target = backup.with_name(backup.name.removeprefix(".").removesuffix(BACKUP_SUFFIX))
        if target.exists():
            remove_path(backup)
        else:
            backup.rename(target)
    for path in list(directory.glob(".*")):
        if is_temporary_path(path):
            delete_tree(path)


@contextmanager
def replace_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path, which durably replaces `target` if the block raises no exception."""
    temporary_path = get_temporary_path(target)
    delete_tree(temporary_path)
    try:
        yield temporary_path
        fsync_tree(temporary_path)
        replace_path(temporary_path, target)
    finally:
        delete_tree(temporary_path)


def write_file_atomically(path: Path, content: str | bytes) -> None:
    with replace_atomically(path) as temporary_path:
        temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)


def check_replaceable(directory: Path, owned_names: set[str], marker_file: str) -> None:
    """Raise InputError unless `directory` is missing, is empty, or holds `marker_file` and only `owned_names`."""
    if not directory.exists():
        return
    if directory.is_dir():
        entry_names = {path.name for path in directory.iterdir()}
        if not entry_names or (marker_file in entry_names and entry_names <= owned_names):
            return
    raise InputError(f"{directory} holds files that recsimu did not write there. Choose a new or empty directory.")


@contextmanager
def atomic_directory(directory: Path) -> Iterator[Path]:
    """Yield an empty temporary directory, which durably replaces `directory` if the block raises no exception."""
    with replace_atomically(directory.resolve()) as temporary_directory:
        temporary_directory.mkdir(parents=True)
        yield temporary_directory
