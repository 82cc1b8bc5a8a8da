"""The options for reading a log, and the record of how one was read. The field names are keys in saved files."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

FeedbackFormat = Literal["names", "binary", "codes", "rating", "amount", "flags"]


class ReadOptions(BaseModel):
    """How to read a log. Columns with common names need no options."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True)

    user: str | None = None
    """The column of user ids."""
    item: str | None = None
    """The column of item ids."""
    time: str | None = None
    """The column of steps, epoch numbers or dates; DAY,CLOCK for a time kept in two columns."""
    session: str | None = None
    """The column of session ids."""
    feedback: str | None = None
    """The feedback column, or flag columns from weakest to strongest: is_click,long_view,is_like."""
    columns: str | None = None
    """Names for a file without a header: user,item,rating,time."""
    context: str | None = None
    """Columns that are known before the item is chosen, such as the surface: tab,device."""
    outcomes: str | None = None
    """Further results of an event, each a flag or an amount: play_time_ms,is_like."""
    reward: list[str] = Field(default_factory=list)
    """The reward of a feedback class, or per unit of an outcome, as NAME=VALUE. May be repeated. If an outcome is
    named, the classes that are not named earn 0."""
    positive_from: float | None = Field(default=None, allow_inf_nan=False)
    """The lowest rating or amount that counts as positive."""
    negative: str | None = None
    """The feedback that means an impression without a response, in a log with no skips or impressions."""
    funnel: bool | None = None
    """Whether feedback has rows of its own, after the row of its impression. Inferred by default."""
    order: Literal["oldest-first", "newest-first", "unknown"] | None = None
    """The order of rows that have no time, or the same time."""
    dates: Literal["day-first", "month-first"] | None = None
    """How to read a date such as 01/02/2024."""
    anonymous: list[str] = Field(default_factory=list)
    """A user id that all signed-out users share. May be repeated; '' means that only blank ids are anonymous."""
    where: list[str] = Field(default_factory=list)
    """Keep only the rows with COLUMN=VALUE, or without it (COLUMN!=VALUE). May be repeated."""
    sample_users: float | None = Field(default=None, gt=0, le=1)
    """Keep this fraction of the users, with all of their events."""
    encoding: str | None = None
    """The encoding of a text file that is not UTF-8, such as cp1252 or utf-16."""
    delimiter: str | None = None
    """The separator of a text file's cells, of any length, if it is not a comma, a tab, ; | or ::."""
    item_columns: str | None = None
    """Names for an item table without a header: item,title,genres."""
    session_gap: str | None = None
    """A pause longer than this ends a session: 90s, 30m, 2h or 1d."""
    slate: str | None = None
    """The column that is equal for the items that a user was shown at once."""
    position: str | None = None
    """The column of positions within a slate."""
    slate_size: int | None = Field(default=None, ge=1)
    """The number of items in a simulated step: the log's most frequent slate size."""
    propensity: str | None = None
    """The column of probabilities with which the logging policy showed each item."""
    random: str | None = None
    """The flag column that marks the rows whose item was drawn uniformly, whatever the user; '' if there is none."""

    @field_validator("feedback", "columns", "context", "outcomes", "item_columns", "time", mode="before")
    @classmethod
    def _join_names(cls, value: Any) -> Any:
        return ",".join(map(str, value)) if isinstance(value, list | tuple) else value

    @field_validator("reward", "anonymous", "where", mode="before")
    @classmethod
    def _coerce_to_list(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return [f"{name}={entry}" for name, entry in value.items()]
        if value is None:
            return []
        return [value] if isinstance(value, str | int) else value


class ColumnMapping(BaseModel):
    """The column for each role."""

    model_config = ConfigDict(frozen=True)

    user: str | None = None
    item: str
    time: str | None = None
    day: str | None = None
    """The date, where `time` is only a time of day or a step."""
    session: str | None = None
    feedback: tuple[str, ...]
    slate: str | None = None
    position: str | None = None
    propensity: str | None = None
    random: str | None = None
    selected: str | None = None
    """Where `item` holds lists, the one item that the row's feedback is about."""
    context: tuple[str, ...] = ()
    outcomes: tuple[str, ...] = ()

    def get_columns_by_role(self) -> dict[str, tuple[str, ...]]:
        return {role: (names,) if isinstance(names, str) else names for role, names in self if names}

    def list_columns(self) -> list[str]:
        return list(dict.fromkeys(name for names in self.get_columns_by_role().values() for name in names))


class ListFormat(BaseModel):
    """How the rows that hold a list of items were read."""

    model_config = ConfigDict(frozen=True)

    separator: str
    feedback: Literal["parallel", "suffix", "ids", "selected", "row"]

    def describe(self) -> str:
        return {
            "parallel": "feedback from a list of the same length",
            "suffix": "feedback from the suffix of each id",
            "ids": "feedback on the items whose ids are listed beside them",
            "selected": "each row's feedback on its selected item, and none on the others",
            "row": "each row's feedback on all of its items",
        }[self.feedback]


class DroppedRows(BaseModel):
    """The rows that were dropped for one cause."""

    model_config = ConfigDict(frozen=True)

    cause: str
    rows: int
    first: str
    """The source location of the first, such as "line 17"."""


class LogSchema(BaseModel):
    """How a log was read: enough to report it, and to read a later file the same way."""

    model_config = ConfigDict(frozen=True)

    roles: ColumnMapping
    unused: tuple[str, ...] = ()
    """The columns without a role."""
    options: ReadOptions = ReadOptions()
    """The options that a later file inherits."""
    clock: Literal["rows", "steps", "days", "clock"] = "rows"
    """What orders the events: the row order, step numbers, dates, or timestamps."""
    form: FeedbackFormat
    mapping: dict[str, str] = Field(default_factory=dict)
    """The class of each feedback value or flag column."""
    positive_from: float | None = None
    list_format: ListFormat | None = None
    funnel: bool = False
    classes: tuple[str, ...]
    rewards: tuple[float, ...]
    outcome_rewards: dict[str, float] = Field(default_factory=dict)
    negative: int = 0
    chosen: bool = False
    """Whether users selected the items, as with ratings, rather than being shown them."""
    rows: int = 0
    drops: tuple[DroppedRows, ...] = ()
    duplicates: int = 0
    credited: int = 0
    """The number of a funnel's feedback rows that were attributed to an impression."""
    filtered: int = 0
    """The number of rows excluded by `where` and `sample_users`."""
    random_count: int = 0
    """The number of events whose item was drawn uniformly."""
    notes: tuple[str, ...] = Field(default=(), exclude=True)
    """Messages about skipped files, skipped lines and the like. They are not saved, as a file name may hold an id."""

    @property
    def dropped(self) -> int:
        return sum(drop.rows for drop in self.drops)

    def describe(self) -> list[str]:
        """Return sentences for the terminal and the report."""
        roles = "; ".join(f"{role} = {', '.join(names)}" for role, names in self.roles.get_columns_by_role().items())
        rewards = ", ".join(f"{name} ({reward:g})" for name, reward in zip(self.classes, self.rewards, strict=True))
        lines = [
            f"Columns: {roles}.",
            f"Unused columns: {', '.join(self.unused) or 'none'}.",
            self._describe_order(),
        ]
        if self.roles.user is None:
            lines.append("There is no user column, so each session counts as a user.")
        if self.options.session_gap and self.clock == "clock":
            lines.append(f"A pause of more than {self.options.session_gap} ends a session.")
        lines.append(f"Feedback: {self._describe_feedback_format()}. Classes and rewards, weakest first: {rewards}.")
        if self.roles.outcomes:
            weights = ", ".join(f"{name} ({self.outcome_rewards.get(name, 0):g})" for name in self.roles.outcomes)
            lines.append(f"Outcomes and their rewards per unit: {weights}.")
        if self.funnel:
            lines.append(
                f"Read as a funnel: {_format_row_count(self.credited)} of feedback went to the latest earlier "
                "impression."
            )
        if self.roles.random:
            lines.append(
                f"Events that {self.roles.random} marks as drawn uniformly at random: {self.random_count:,}."
                + (" If they were not, pass --random ''." if self.random_count and not self.options.random else "")
            )
        if self.chosen:
            lines.append("Users chose these items, so the simulator describes how people respond to what they pick.")
        if self.options.anonymous and self.roles.session:
            lines.append("Anonymous rows count under their session.")
        if self.filtered:
            lines.append(f"Left out {_format_row_count(self.filtered)} to keep {self._describe_filters()}.")
        if self.duplicates:
            lines.append(f"Merged {_format_row_count(self.duplicates)} with the same user, item and time as another.")
        lines += self.notes
        for drop in self.drops:
            lines.append(f"Dropped {_format_row_count(drop.rows)} with {drop.cause}, first at {drop.first}.")
        return lines

    def _describe_filters(self) -> str:
        filters = list(self.options.where)
        if self.options.sample_users:
            filters.append(f"{self.options.sample_users * 100:g}% of users")
        return ", ".join(filters) or "some"

    def _describe_order(self) -> str:
        order = self.options.order
        by_rows = f"the order of the rows, {(order or 'oldest-first').replace('-', ' ')}"
        by_hash = "a hash of the item"
        if self.clock == "rows":
            return f"Order: there is no time column, so events go by {by_hash if order == 'unknown' else by_rows}."
        sort_key = {"steps": "step numbers", "days": "days", "clock": "dates and times, in UTC"}[self.clock]
        date_order = f" ({self.options.dates.replace('-', ' ')})" if self.options.dates else ""
        if order in ("oldest-first", "newest-first"):
            tie_breaker = by_rows
        elif self.roles.position:
            tie_breaker = "position"
        else:
            tie_breaker = by_hash
        return f"Order: by {sort_key}{date_order}; ties go by {tie_breaker}."

    def _describe_feedback_format(self) -> str:
        if self.positive_from is not None:
            return f"{'ratings' if self.form == 'rating' else 'amounts'}, positive from {self.positive_from:g}"
        if self.form == "flags":
            return "the strongest flag that is set"
        renamed = ", ".join(f"{value} is {name}" for value, name in self.mapping.items() if value != name)
        format_name = {"binary": "yes or no", "codes": "codes"}.get(self.form, "names")
        return f"{format_name} ({renamed})" if renamed else format_name


def _format_row_count(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"
