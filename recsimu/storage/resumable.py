"""Locking and resuming, for every job that keeps its progress in a directory: runs, searches and reproductions."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
from pydantic import BaseModel, ValidationError

from recsimu.errors import InputError
from recsimu.settings import Settings
from recsimu.storage.atomic import write_file_atomically


def dump_resume_settings(settings: Settings) -> dict[str, Any]:
    """Return the settings that a resumed job must repeat, as JSON values. `device` may differ between calls."""
    return settings.model_dump(mode="json", exclude={"device"})


@dataclass(frozen=True, kw_only=True)
class ResumableDirectory[State: BaseModel]:
    """A directory with a lock file and a JSON state file, from which an interrupted job resumes."""

    path: Path
    job_kind: str
    """The noun for the job in error messages, such as "search"."""
    state_class: type[State]
    state_file_name: str
    lock_file_name: str
    uri: str | None = None
    """The location in error messages, if the user gave one other than `path`."""

    @property
    def location(self) -> str:
        return self.uri or str(self.path)

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create the directory and hold its exclusive lock. Raise InputError at once if another job holds it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = filelock.FileLock(self.path / self.lock_file_name).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(
                f"Another {self.job_kind} is running in {self.location}. "
                "Wait for it to finish, or use another output directory."
            ) from None
        except OSError as error:
            raise InputError(f"The {self.job_kind} cannot use {self.location}: {error.strerror}.") from error
        with lock:
            yield

    def read_state(self) -> State | None:
        """Return the stored state, or None if there is no state file. It writes nothing and needs no lock."""
        state_file = self.path / self.state_file_name
        if not state_file.is_file():
            return None
        try:
            return self.state_class.model_validate_json(state_file.read_bytes())
        except ValidationError:
            raise InputError(
                f"The {self.state_file_name} in {self.location} is damaged, of a newer format, or not recsimu's. "
                "Restore it, or use another output directory."
            ) from None

    def write_state(self, state: State) -> None:
        write_file_atomically(self.path / self.state_file_name, state.model_dump_json(by_alias=True))

    def check_same_data(self, stored_digest: str, requested_digest: str) -> None:
        """Raise InputError unless the two digests of a log and its item features are equal."""
        if stored_digest != requested_digest:
            raise InputError(
                f"The {self.job_kind} in {self.location} was started on another log, or other item features. "
                "The --random, --propensity and --outcomes columns and --reward count as part of the log. "
                "Use another output directory."
            )

    def check_same_settings(self, stored: Mapping[str, Any], requested: Mapping[str, Any]) -> None:
        """Raise InputError if a setting differs. Both mappings have the form of `dump_resume_settings`.

        A field of `Settings` that an earlier release did not store had its default value. Other keys are compared only
        if both mappings have them.
        """
        stored = dump_resume_settings(Settings()) | dict(stored)
        changed = {
            "lambda" if name == "lam" else name: stored[name]
            for name, value in requested.items()
            if name in stored and stored[name] != value
        }
        if changed:
            stored_values = ", ".join(f"{name} = {value}" for name, value in changed.items())
            raise InputError(
                f"The {self.job_kind} in {self.location} was started with other settings ({', '.join(changed)}). "
                f"Pass {stored_values}, or use another output directory."
            )
