"""Named extension points: response models, agents and input features.

A saved artifact stores only names. It never causes an import, so loading one runs no code that the user did not
install or name.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from importlib.metadata import entry_points
from typing import Any

import cloudpickle

from recsimu.errors import InputError

ENTRY_POINT_GROUP = "recsimu.plugins"

_entries_by_kind: dict[str, dict[str, Any]] = {}


class Registry[Entry](Mapping[str, Entry]):
    """The entries of one `kind`, by name, in the order of registration."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._entries: dict[str, Entry] = _entries_by_kind.setdefault(kind, {})

    def add_entry(self, name: str, entry: Entry) -> None:
        """Add `entry`, or replace the one called `name`, as when a notebook cell runs again."""
        self._entries[name] = entry

    def get_entry(self, name: str) -> Entry:
        """Return the entry called `name`. Raise an `InputError` that says how to register it if there is none."""
        if name not in self:
            raise InputError(
                f"No {self.kind} is registered as {name!r}; the registered ones are {', '.join(self) or 'none'}. "
                "Import the module that registers it, or pass --plugin MODULE."
            )
        return self[name]

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            load_installed_plugins()
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


@cache
def load_installed_plugins() -> None:
    """Import every module that an installed package lists in the entry point group `recsimu.plugins`."""
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        entry_point.load()


class RegistrySnapshot:
    """Carries this process's entries to a worker: unpickling it registers those that the worker lacks.

    Pickle it before anything that looks a name up while it is being unpickled.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        # Entries may be lambdas or classes of `__main__`, which the caller's pickler need not support.
        return _restore_entries, (cloudpickle.dumps(_entries_by_kind),)


def _restore_entries(payload: bytes) -> RegistrySnapshot:
    for kind, entries in cloudpickle.loads(payload).items():
        registered = _entries_by_kind.setdefault(kind, {})
        registered |= entries | registered
    return RegistrySnapshot()
