"""Tables of item and user features, as a sparse bag of tokens for each id."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.log import Log
from recsimu.errors import InputError

_CATEGORICAL_NAME_PATTERN = re.compile(
    r"(?i:(^|[\W_])ids?|type|status|code|categor(y|ies)|tags?|genres?|topics?|:token\w*)$|[a-z]I[dD]$"
)


@dataclass(frozen=True, eq=False)
class ItemFeatures:
    """Item `i` has the tokens `tokens[offsets[i]:offsets[i + 1]]`."""

    ROLE: ClassVar[str] = "item"

    ids: pa.Array
    """(items,) strings, formatted as in the log."""
    titles: pa.Array | None
    """(items,) strings, null for an item without a title."""
    offsets: np.ndarray
    """(items + 1,) int64."""
    tokens: np.ndarray
    """int32 indices into `names`, ascending within an item."""
    names: list[str]
    """Such as "genres=Drama", or "price>=20.0" for the bin that starts at 20."""
    notes: tuple[str, ...] = ()
    """Messages that account for the rows, cells and columns that produced no tokens."""

    def describe(self, log: Log | None = None) -> list[str]:
        """Describe how the table was read and, given `log`, how many of its ids the table lacks."""
        lines = [f"Read {len(self.names):,} features of {len(self.ids):,} {self.ROLE}s.", *self.notes]
        if log is not None:
            lines += check_id_coverage(self.ids, log.item_ids if self.ROLE == "item" else log.user_ids, self.ROLE)
        return lines


@dataclass(frozen=True, eq=False)
class UserFeatures(ItemFeatures):
    """The same layout, with a row for each user. `titles` is None."""

    ROLE = "user"

    retokenize: Callable[..., UserFeatures] = field(kw_only=True, repr=False)
    """Returns the same table with the tokens `names=` of a fit."""
    read_rows: Callable[[], pa.Array] = field(kw_only=True, repr=False)
    """Returns `(users,)` lists of records: each user's rows as the source has them."""


def has_categorical_name(column_name: str) -> bool:
    """Return whether a column of numbers holds categories, such as ids, according to its name."""
    return _CATEGORICAL_NAME_PATTERN.search(column_name) is not None


def check_id_coverage(table_ids: pa.Array, log_ids: pa.Array, role: str) -> list[str]:
    """Return messages that count the ids in only one of the two. Raise InputError if they have no id in common."""
    table_ids = table_ids.cast(pa.string())
    log_ids = log_ids.cast(pa.string())
    log_only = log_ids.filter(pc.invert(pc.is_in(log_ids, table_ids)))
    table_only = table_ids.filter(pc.invert(pc.is_in(table_ids, log_ids)))
    if len(log_only) == len(log_ids):
        flag = "--items" if role == "item" else "--user-features"
        raise InputError(
            f"No id of the {role} table ({flag}) is in the log. The table has ids such as {table_ids[:3].to_pylist()}, "
            f"and the log such as {log_ids[:3].to_pylist()}. Use the same ids in both."
        )
    comparisons = (
        (f"{role.capitalize()}s of the log that the {role} table lacks", log_only, log_ids),
        (f"{role.capitalize()}s of the {role} table that the log lacks", table_only, table_ids),
    )
    return [
        f"{subject}: {len(unmatched):,} of {len(ids):,}, such as {unmatched[0].as_py()!r}."
        for subject, unmatched, ids in comparisons
        if len(unmatched)
    ]
