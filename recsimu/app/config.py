"""The configuration of a command, in the form that `--config` reads and run.toml records."""

import re
import tomllib
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Literal

import tomli_w
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from recsimu.data.schema import ReadOptions
from recsimu.errors import InputError
from recsimu.hyperparameters import HyperparameterValue, flatten_names
from recsimu.settings import Settings, apply_overrides

DURATION_PATTERN = re.compile(r"(?P<amount>\d+(?:\.\d+)?) ?(?P<unit>[smh]?)")
SECONDS_PER_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600}


class JobConfig(BaseModel):
    """The amount of work in each stage. A value of None is resolved when its stage starts."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    budget: float | None = Field(default=None, gt=0)
    """In seconds. A string may have a unit, as in "10m"."""
    trials: int | None = Field(default=None, ge=1)
    agent_steps: int | None = Field(default=None, ge=1)
    agent_trials: int | None = Field(default=None, ge=1)
    env_runners: int | None = Field(default=None, ge=0)
    learners: int | None = Field(default=None, ge=0)
    episodes: int | None = Field(default=None, ge=2)
    horizon: int | None = Field(default=None, ge=1)

    @field_validator("budget", mode="before")
    @classmethod
    def _parse_duration(cls, value: Any) -> Any:
        if not isinstance(value, str):
            return value
        match = DURATION_PATTERN.fullmatch(value.strip().lower())
        if not match:
            raise ValueError(f"expected a duration such as 90s, 10m or 2h, but got {value!r}")
        return float(match["amount"]) * SECONDS_PER_UNIT[match["unit"]]


class RulesConfig(BaseModel):
    """The business rules, as docs/rules.md describes them."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    allowed: str | None = None
    """The path of a file with one item id on each line."""
    repeat_after: int | Literal["never"] | None = None
    caps: list[str] | None = None
    """Each as `Cap.from_text` reads it."""

    @field_validator("repeat_after", mode="before")
    @classmethod
    def _check_repeat_after(cls, value: Any) -> Any:
        if value is not None and not re.fullmatch(r"never|[1-9]\d*", str(value)):
            raise ValueError(f'expected "never" or a number of events from 1, but got {value!r}')
        return value


class RunConfig(BaseModel):
    """The tables of a TOML config."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    items: str | None = None
    user_features: str | None = None
    test_from: datetime | None = None
    """`run` and `tune` hold out the events from this time on. Without a time zone it is in UTC, as the log's are."""
    guardrails: list[str] | None = None
    """Each as `Guardrail.from_text` reads it."""
    rules: RulesConfig | None = None
    log: ReadOptions = ReadOptions()
    simulator: Settings = Settings()
    search: dict[str, Any] = {}
    """Entries of the search space. `tune.space.SearchSpace` validates them, because that needs Ray."""
    agent_search: dict[str, Any] | None = None
    """Entries of the search space of the agents."""
    job: JobConfig = JobConfig()
    winner: dict[str, HyperparameterValue] = {}
    """The hyperparameters that a search selected. `fit` applies them to `simulator`."""

    @field_validator("test_from")
    @classmethod
    def _convert_to_utc(cls, value: datetime | None) -> datetime | None:
        return value and value.replace(tzinfo=value.tzinfo or UTC).astimezone(UTC)

    @field_validator("search", "winner", mode="before")
    @classmethod
    def _flatten_names(cls, value: Any) -> Any:
        return flatten_names(value) if isinstance(value, Mapping) else value

    def with_guardrails(self, guardrails: list[str] | None) -> RunConfig:
        """Return the config with the values of `--guardrail`, if there are any, in place of its own."""
        return self.model_copy(update={"guardrails": guardrails}) if guardrails else self

    def with_rules(self, **flags: Any) -> RunConfig:
        """Return the config with these fields of `RulesConfig` replaced. A flag that is None is ignored."""
        given_flags = {name: value for name, value in flags.items() if value is not None}
        if not given_flags:
            return self
        return self.model_copy(update={"rules": apply_overrides(RulesConfig, self.rules, given_flags)})

    def to_toml(self) -> str:
        return tomli_w.dumps(self.model_dump(by_alias=True, exclude_none=True))


def load_config(
    file: Path | None,
    items: str | None = None,
    user_features: str | None = None,
    test_from: str | None = None,
    **flags_by_table: dict[str, Any],
) -> RunConfig:
    """Return the config in `file`, overridden by the other arguments. A flag that is None is ignored."""
    tables = _read_toml(file) if file else {}
    for table_name, flags in flags_by_table.items():
        table = tables.setdefault(table_name, {})
        if isinstance(table, dict):
            table |= {name: value for name, value in flags.items() if value is not None}
    if items:
        tables["items"] = items
    if user_features:
        tables["user_features"] = user_features
    if test_from is not None:
        tables["test_from"] = _parse_test_from(test_from)
    return apply_overrides(RunConfig, None, tables)


def _parse_test_from(text: str) -> datetime:
    try:
        return TypeAdapter(datetime).validate_python(text)
    except ValidationError:
        raise InputError(
            f"--test-from takes a time such as 2024-01-31, 2024-01-31T18:30+01:00 or a Unix time, not {text!r}."
        ) from None


def _read_toml(file: Path) -> dict[str, Any]:
    try:
        tables = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is not valid TOML: {error}.") from None
    if unknown_keys := tables.keys() - RunConfig.model_fields.keys():
        raise InputError(
            f"{file} has the unknown top-level key {min(unknown_keys)!r}. "
            "Settings belong under [simulator], [search], [agent_search], [log], [rules] or [job]."
        )
    return tables
