"""The ids and the raw features of a simulator's users. A run stores them; no simulator or policy does."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from recsimu.data.log import Log
from recsimu.data.splits import select_training_events
from recsimu.errors import InputError
from recsimu.simulation.simulator import Simulator
from recsimu.storage.artifacts import PathLike

USERS_FILE = "users.parquet"
"""In a run directory."""


@dataclass(frozen=True, eq=False)
class UserTable:
    ids: pa.Array
    """`(users,)` strings."""
    features: pa.Array | None = None
    """`(users,)` each user's rows of the table of user features, as a list of records."""

    @classmethod
    def from_log(cls, log: Log) -> UserTable:
        """Return the users of `log`, in its order."""
        ids = log.user_ids.cast(pa.string())
        if log.user_features is None:
            return cls(ids)
        return cls(ids, log.user_features.read_rows().take(pc.index_in(ids, log.user_features.ids)))

    def select_users(self, users: np.ndarray) -> UserTable:
        return UserTable(self.ids.take(users), None if self.features is None else self.features.take(users))

    def decode_features(self) -> list[dict[str, object]]:
        """Return each user's values by column, without blanks. Rows that differ in a column give a list."""
        assert self.features is not None
        return [_merge_rows(rows or []) for rows in self.features.to_pylist()]

    def save(self, path: Path) -> None:
        columns = {"user": self.ids} | ({} if self.features is None else {"features": self.features})
        pyarrow.parquet.write_table(pa.table(columns), path, write_page_checksum=True)


def order_like_simulator(simulator: Simulator, log: Log) -> np.ndarray:
    """Return the index in `log` of each of the simulator's users. `log` must be the one that it was fitted on.

    Users with equal histories keep the order of the log, as they did in the fit.
    """
    return simulator.initial_states.find_users(simulator.fitted.vocabulary.encode_events(log)).argsort()


def resolve_user_table(simulator: Simulator, source: Log | PathLike) -> UserTable | None:
    """Return the simulator's users from its log or its run directory. Return None if the run stores none."""
    if isinstance(source, Log):
        if source.events != len(simulator.initial_states.item):
            source = select_training_events(source)
        return UserTable.from_log(source).select_users(order_like_simulator(simulator, source))
    path = Path(source).expanduser() / USERS_FILE
    if not path.exists():
        return None
    with suppress(pa.ArrowException, OSError):
        table = pyarrow.parquet.read_table(path, page_checksum_verification=True)
        if len(table) == len(simulator.initial_states.histories) and table.column_names[0] == "user":
            return UserTable(*(column.combine_chunks() for column in table.columns))
    raise InputError(f"{path} is damaged, or belongs to another simulator. Restore it, or delete it to go without ids.")


def _merge_rows(rows: list[dict[str, Any]]) -> dict[str, object]:
    values_by_column: dict[str, list[object]] = {}
    for row in rows:
        for column, value in row.items():
            if value is not None and value not in values_by_column.setdefault(column, []):
                values_by_column[column].append(value)
    return {column: values if len(values) > 1 else values[0] for column, values in values_by_column.items()}
