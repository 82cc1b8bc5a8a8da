"""Atomic changes to several paths of one directory, through a redo log.

New versions are staged beside their targets and flushed. Writing the redo log is the commit point: a crash before it
changes no result, and `replay_redo_log` completes the changes after a crash that follows it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from recsimu.errors import InputError
from recsimu.storage import atomic

REDO_LOG = ".transaction.json"


class RedoLog(BaseModel):
    """All paths are relative to the directory that holds the log."""

    removals: list[Path] = []
    """Applied first, so that a dependent result is never visible beside a new version of its input."""
    renames: list[tuple[Path, Path]] = []
    """(source, target) pairs, applied in order."""


@dataclass
class Transaction:
    """The pending changes of one `begin_transaction` block."""

    directory: Path
    redo_log: RedoLog = field(default_factory=RedoLog)
    staged_paths: list[Path] = field(default_factory=list)

    def stage_path(self, target: Path) -> Path:
        """Return the temporary path at which the caller must write the new version of `target`."""
        target.parent.mkdir(parents=True, exist_ok=True)
        staged_path = atomic.get_temporary_path(target)
        self.staged_paths.append(staged_path)
        self.rename_path(staged_path, target)
        return staged_path

    def stage_text(self, target: Path, text: str) -> None:
        self.stage_path(target).write_text(text, encoding="utf-8")

    def rename_path(self, source: Path, target: Path) -> None:
        self.redo_log.renames.append((source.relative_to(self.directory), target.relative_to(self.directory)))

    def remove_paths(self, *paths: Path) -> None:
        self.redo_log.removals.extend(path.relative_to(self.directory) for path in paths)


@contextmanager
def begin_transaction(directory: Path) -> Iterator[Transaction]:
    """Commit the block's changes unless it raises an exception. The caller must hold the lock of `directory`."""
    transaction = Transaction(directory)
    try:
        yield transaction
        for staged_path in transaction.staged_paths:
            atomic.fsync_tree(staged_path)
        atomic.write_file_atomically(directory / REDO_LOG, transaction.redo_log.model_dump_json())
    finally:
        if not (directory / REDO_LOG).exists():
            for staged_path in transaction.staged_paths:
                atomic.delete_tree(staged_path)
    replay_redo_log(directory)


def replay_redo_log(directory: Path) -> None:
    """Apply the committed transaction in `directory`, if there is one. Idempotent."""
    log_file = directory / REDO_LOG
    if not log_file.exists():
        return
    redo_log = _read_redo_log(log_file)
    for path in redo_log.removals:
        atomic.remove_path(directory / path)
    # A removed path may also be a rename target, and a second replay must not remove its new version.
    atomic.write_file_atomically(log_file, RedoLog(renames=redo_log.renames).model_dump_json())
    for source, target in redo_log.renames:
        if (directory / source).exists():
            atomic.replace_path(directory / source, directory / target)
    atomic.remove_path(log_file)


def _read_redo_log(log_file: Path) -> RedoLog:
    try:
        redo_log = RedoLog.model_validate_json(log_file.read_bytes())
    except ValidationError:
        raise InputError(f"{log_file} is damaged: it is not a valid redo log.") from None
    for path in (*redo_log.removals, *(path for rename in redo_log.renames for path in rename)):
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise InputError(f"{log_file} is damaged: {path} is not inside {log_file.parent}.")
    return redo_log
