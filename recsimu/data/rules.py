"""Business rules, in terms of item ids. docs/rules.md defines them, and `EncodedRules` is their tensor form."""

import re
import reprlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from numbers import Integral
from typing import Any, Final, Literal

from recsimu.errors import InputError

NEVER: Final = "never"
MAX_CAP_WINDOW = 10_000
CAP_PATTERN = re.compile(r"(?P<column>[^=]+?)(=(?P<category>.+))?:(?P<limit>\d+)(/(?P<window>\d+))?")

type Categories = Mapping[str, Mapping[str, Sequence[str]]]
"""For each column of an item table, the categories of each item id."""


@dataclass(frozen=True)
class Cap:
    """At most `limit` items of each category of `column` in a slate, or in any `window` consecutive events."""

    column: str
    limit: int
    window: int | None = None
    category: str | None = None
    """If it is given, only this category is capped."""

    def __post_init__(self) -> None:
        _check_integer("A cap's limit", self.limit, minimum=int(self.category is None))
        object.__setattr__(self, "limit", int(self.limit))
        if self.window is not None:
            _check_integer(f"The window of a cap with limit {self.limit}", self.window, minimum=self.limit + 1)
            if self.window > MAX_CAP_WINDOW:
                raise InputError(f"A cap's window must be at most {MAX_CAP_WINDOW:,} events, not {self.window:,}.")
            object.__setattr__(self, "window", int(self.window))

    def __str__(self) -> str:
        category = "" if self.category is None else f"={self.category}"
        window = "" if self.window is None else f"/{self.window}"
        return f"{self.column}{category}:{self.limit}{window}"

    @classmethod
    def from_text(cls, text: str) -> Cap:
        """Parse the form that `str` gives."""
        match = CAP_PATTERN.fullmatch(text.strip())
        if not match:
            raise InputError(
                f"--cap takes COLUMN[=CATEGORY]:LIMIT[/WINDOW], such as genre:2 or genre:3/10, not {text!r}."
            )
        window = None if match["window"] is None else int(match["window"])
        return cls(match["column"], int(match["limit"]), window, match["category"])

    def describe(self) -> str:
        subject = f"of each {self.column}" if self.category is None else f"with {self.column} {self.category}"
        scope = "a slate" if self.window is None else f"any {self.window:,} events"
        return f"at most {self.limit:,} {subject} in {scope}"


@dataclass(frozen=True)
class Rules:
    """What a policy may show. The default restricts nothing, and is false.

    Args:
        allowed: The ids of the only items that may be shown.
        repeat_after: An item among the user's last `repeat_after` events may not be shown. With "never", no item of
            the history may.
        caps: The limits on categories.
        categories: The result of `recsimu.read_categories` for the columns of `caps`.
    """

    allowed: Collection[str] | None = field(default=None, repr=False)
    repeat_after: int | Literal["never"] | None = None
    caps: Sequence[Cap] = ()
    categories: Categories = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.allowed is not None:
            ids = list(self.allowed) if is_collection(type(self.allowed)) else None
            if ids is None or any(map(is_collection, set(map(type, ids)))):
                raise InputError(f"allowed takes one collection of item ids, not {reprlib.repr(self.allowed)}.")
            object.__setattr__(self, "allowed", frozenset(map(str, ids)))
        if self.repeat_after not in (None, NEVER):
            _check_integer(f"repeat_after, unless it is {NEVER!r},", self.repeat_after, minimum=1)
            object.__setattr__(self, "repeat_after", int(self.repeat_after))
        if not isinstance(self.caps, Sequence) or not all(isinstance(cap, Cap) for cap in self.caps):
            raise InputError(f"caps takes a list of recsimu.Cap, not {self.caps!r}.")
        object.__setattr__(self, "caps", tuple(sorted(set(self.caps), key=str)))
        object.__setattr__(self, "categories", {cap.column: self._normalize_column(cap) for cap in self.caps})

    def _normalize_column(self, cap: Cap) -> dict[str, tuple[str, ...]]:
        """Return the sorted categories of each item that has any in the column of `cap`."""
        if cap.column not in self.categories:
            raise InputError(f"The cap {cap} needs categories=recsimu.read_categories(ITEM_TABLE, {cap.column!r}).")
        column = {
            str(item_id): tuple(sorted(set(map(str, names)))) if is_collection(type(names)) else (str(names),)
            for item_id, names in self.categories[cap.column].items()
            if names is not None
        }
        known_names = set().union(*column.values())
        if cap.category is not None and cap.category not in known_names:
            examples = ", ".join(sorted(known_names)[:5])
            raise InputError(f"The cap {cap} names a category that no item has. {cap.column!r} has such as {examples}.")
        return {item_id: names for item_id, names in column.items() if names}

    def __bool__(self) -> bool:
        return self.allowed is not None or self.repeat_after is not None or bool(self.caps)

    @property
    def needs_history(self) -> bool:
        return self.repeat_after is not None or any(cap.window for cap in self.caps)

    def intersect_rules(self, other: Rules) -> Rules:
        """Return the rules that permit only what both `self` and `other` permit."""
        if not other or self == other:
            return self
        allowed_sets = [frozenset(rules.allowed) for rules in (self, other) if rules.allowed is not None]
        gaps = [rules.repeat_after for rules in (self, other) if rules.repeat_after is not None]
        categories: dict[str, dict[str, list[str]]] = {}
        for name, column in (*self.categories.items(), *other.categories.items()):
            for item_id, names in column.items():
                categories.setdefault(name, {}).setdefault(item_id, []).extend(names)
        return Rules(
            allowed=frozenset.intersection(*allowed_sets) if allowed_sets else None,
            repeat_after=NEVER if NEVER in gaps else max(gaps, default=None),
            caps=[*self.caps, *other.caps],
            categories=categories,
        )

    def with_categories(self, categories: Categories, item_ids: Sequence[str]) -> Rules:
        """Return rules in which the items `item_ids` have the categories that `categories` gives them."""
        updated = {
            name: {**column, **{item_id: categories[name].get(item_id, ()) for item_id in item_ids}}
            for name, column in self.categories.items()
        }
        return replace(self, categories=updated)

    def describe(self) -> list[str]:
        """Return one phrase for each rule."""
        phrases = [] if self.allowed is None else [f"only {len(self.allowed):,} allowed items"]
        if self.repeat_after == NEVER:
            phrases.append("no repeats")
        elif self.repeat_after is not None:
            phrases.append(f"no repeat within {self.repeat_after:,} events")
        return phrases + [cap.describe() for cap in self.caps]

    def to_metadata(self) -> dict[str, Any]:
        return {
            "allowed": None if self.allowed is None else sorted(self.allowed),
            "repeat_after": self.repeat_after,
            "caps": [asdict(cap) for cap in self.caps],
            "categories": self.categories,
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Rules:
        caps = [Cap(**cap) for cap in metadata["caps"]]
        return cls(metadata["allowed"], metadata["repeat_after"], caps, metadata["categories"])


def is_collection(value_type: type) -> bool:
    return issubclass(value_type, Iterable) and not issubclass(value_type, str | bytes)


def _check_integer(name: str, value: Any, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
