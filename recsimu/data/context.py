"""The mapping from the values of context columns to tokens: one for each frequent category or quantile bin."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BaseModel, ConfigDict

from recsimu.data.encoded_column import EncodedColumn, build_encoded_column, decode_bytes, fill_nulls, map_codes
from recsimu.data.item_features import has_categorical_name
from recsimu.data.log import Log, lengths_to_offsets
from recsimu.data.numeric import parse_floats
from recsimu.errors import InputError

UNKNOWN_TOKEN = 0
"""The token of a column that was not given."""
MAX_COLUMNS = 16
MAX_CATEGORIES = 2000
"""For each column. The tokens of MAX_COLUMNS columns fit into int16."""
MIN_CATEGORY_EVENTS = 20
MIN_CATEGORY_USERS = 5
"""A value of fewer users may identify them, and a saved policy lists the values."""
MAX_NUMERIC_CATEGORIES = 32
"""A numeric column with more distinct values is binned."""
BIN_COUNT = 8
MIN_NUMERIC_FRACTION = 0.8
"""Of the distinct values, for a column to be numeric."""
MAX_MIXED_SLATE_FRACTION = 0.05

type Context = Mapping[str, object]
"""The value of each context column. None is a blank cell, and a column that is left out is unknown."""


class UnknownValueWarning(UserWarning):
    """A context or a user has a column or a value that the fit did not have, or lacks a column that it had."""


class ContextColumn(BaseModel):
    """Its tokens are the categories or bins, and then one for all other values."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: str
    categories: tuple[str, ...] = ()
    edges: tuple[float, ...] = ()
    """The lower edge of each bin. The first bin also holds all lower values."""
    has_other: bool = False
    """Whether the training log has blanks or rare values. Otherwise such a value is treated as unknown."""

    @classmethod
    def fit(cls, name: str, values: pa.Array, event_users: np.ndarray) -> ContextColumn:
        column = _encode_labels(values, name)
        if len(column.ids) > MAX_NUMERIC_CATEGORIES and not has_categorical_name(name):
            numbers = parse_floats(column.ids, name)
            if np.isfinite(numbers).mean() >= MIN_NUMERIC_FRACTION:
                event_numbers = map_codes(column.codes, numbers, np.nan)
                edges = np.unique(np.nanquantile(event_numbers, np.arange(BIN_COUNT) / BIN_COUNT, method="higher"))
                if len(edges) == 1:
                    # Nearly all events have the minimum, so the other values form one bin.
                    edges = np.unique(numbers)[:2]
                has_other = np.isnan(event_numbers).sum() >= MIN_CATEGORY_EVENTS
                return cls(name=name, edges=tuple(edges.tolist()), has_other=bool(has_other))

        has_value = column.codes >= 0
        category_count = len(column.ids)
        event_counts = np.bincount(column.codes[has_value], minlength=category_count)
        user_category_pairs = np.unique(event_users[has_value] * category_count + column.codes[has_value])
        user_counts = np.bincount(user_category_pairs % max(category_count, 1), minlength=category_count)
        min_user_count = min(MIN_CATEGORY_USERS, int(event_users[-1]) + 1)
        event_counts[(event_counts < MIN_CATEGORY_EVENTS) | (user_counts < min_user_count)] = 0
        kept_codes = np.sort(
            np.argsort(-event_counts, kind="stable")[: min(np.count_nonzero(event_counts), MAX_CATEGORIES)]
        )
        if not len(kept_codes):
            raise InputError(
                f"--context names {name!r}, but none of its values occurs in {MIN_CATEGORY_EVENTS} training events of "
                f"{min_user_count} users. Group its values, or omit the column."
            )
        has_other = len(values) - event_counts[kept_codes].sum() >= MIN_CATEGORY_EVENTS
        return cls(name=name, categories=tuple(column.ids.take(kept_codes).to_pylist()), has_other=bool(has_other))

    @property
    def values(self) -> list[str | float | None]:
        """A value that has each token: the category, the bin's lower edge, or None."""
        return [*self.categories, *self.edges, None]

    @property
    def labels(self) -> list[str]:
        """A description of each token."""
        if not self.edges:
            return [*self.categories, "(other)"]
        edges = [f"{edge:g}" for edge in self.edges[1:]]
        inner_bins = [f"{lower} to under {upper}" for lower, upper in pairwise(edges)]
        return [f"under {edges[0]}", *inner_bins, f"{edges[-1]} or more", "(other)"]

    def encode_values(self, values: pa.Array) -> np.ndarray:
        """Return an index into `self.values` for each of `values`, or -1 if it is unknown."""
        column = _encode_labels(values, self.name)
        if self.edges:
            numbers = parse_floats(column.ids, self.name)
            indices = np.where(np.isnan(numbers), -1, np.searchsorted(self.edges[1:], numbers, side="right"))
        else:
            indices = fill_nulls(pc.index_in(column.ids, pa.array(self.categories, pa.string())), -1)
        if self.has_other:
            other_index = len(self.categories) + len(self.edges)
            return map_codes(column.codes, np.where(indices < 0, other_index, indices), other_index)
        if (indices < 0).any():
            expected = "numbers" if self.edges else f"values such as {', '.join(self.categories[:5])}"
            # The message names no value: Python stores each distinct warning, so a server's memory would grow.
            warn_of_unknown_values(
                f"The context column {self.name!r} has values that were rare or absent in training. They are treated "
                f"as unknown. The fit had {expected}."
            )
        return map_codes(column.codes, indices)


@dataclass(frozen=True)
class ContextVocabulary:
    """Tokens are numbered from 1, column by column."""

    columns: tuple[ContextColumn, ...]

    @classmethod
    def from_log(cls, log: Log) -> ContextVocabulary | None:
        """Return None if `log` has no context."""
        if not log.context:
            return None
        if len(log.context) > MAX_COLUMNS:
            raise InputError(f"--context takes at most {MAX_COLUMNS} columns, but names {len(log.context)}.")
        event_users = log.get_event_users()
        vocabulary = cls(tuple(ContextColumn.fit(name, values, event_users) for name, values in log.context.items()))
        vocabulary._check_slates(log)
        return vocabulary

    def __len__(self) -> int:
        return int(self.token_offsets[-1])

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @cached_property
    def token_offsets(self) -> np.ndarray:
        """`(columns + 1,)` the first token of each column, then the number of tokens."""
        return UNKNOWN_TOKEN + 1 + lengths_to_offsets(np.array([len(column.values) for column in self.columns]))

    def encode_log(self, log: Log) -> np.ndarray:
        """Return `(events, columns)` tokens. All events of a slate get those of its first."""
        if missing_names := [name for name in self.names if name not in log.context]:
            warn_of_unknown_values(
                f"The log lacks context columns of the fit, so they are unknown: {', '.join(missing_names)}. "
                "Read it with --context."
            )
        tokens = self._encode_events(log)
        return tokens if log.slot is None else tokens[np.arange(log.events) - log.slot]

    def encode_requests(self, contexts: Sequence[Context | None]) -> np.ndarray:
        """Return `(contexts, columns)` tokens."""
        mappings = [context or {} for context in contexts]
        if unknown_names := {name for context in mappings for name in context} - set(self.names):
            raise InputError(
                f"The context has the column {min(map(str, unknown_names))!r}, but the fit had only: "
                f"{', '.join(self.names)}."
            )
        tokens = np.full((len(mappings), len(self.columns)), UNKNOWN_TOKEN, np.int16)
        for column_index, name in enumerate(self.names):
            rows = [row for row, context in enumerate(mappings) if name in context]
            if rows:
                tokens[rows, column_index] = self._encode_column(
                    column_index, _to_text(mappings[row][name] for row in rows)
                )
        return tokens

    def decode_tokens(self, tokens: np.ndarray) -> list[dict[str, object]]:
        """Return a context that has each row of `tokens`, `(contexts, columns)`."""
        entries = [None, *((column.name, value) for column in self.columns for value in column.values)]
        return [dict(filter(None, map(entries.__getitem__, row))) for row in tokens.tolist()]

    def decode_columns(self, tokens: np.ndarray) -> dict[str, pa.Array]:
        """Return a value that has each of `tokens`, `(events, columns)`, by column. It is null for other values."""
        return {
            column.name: pa.array(column.values).take(pa.array(indices, mask=indices < 0))
            for column, indices in zip(self.columns, (tokens - self.token_offsets[:-1]).T, strict=True)
        }

    def _encode_events(self, log: Log) -> np.ndarray:
        tokens = np.full((log.events, len(self.columns)), UNKNOWN_TOKEN, np.int16)
        for column_index, name in enumerate(self.names):
            if name in log.context:
                tokens[:, column_index] = self._encode_column(column_index, log.context[name])
        return tokens

    def _encode_column(self, column_index: int, values: pa.Array) -> np.ndarray:
        indices = self.columns[column_index].encode_values(values)
        return np.where(indices < 0, UNKNOWN_TOKEN, indices + self.token_offsets[column_index])

    def _check_slates(self, log: Log) -> None:
        """Raise InputError for a column that varies within slates, as a position or an item's property does."""
        if log.slot is None:
            return
        with ignore_unknown_values():
            tokens = self._encode_events(log)
        slate_starts = np.flatnonzero(log.slot == 0)
        is_mixed = np.logical_or.reduceat(tokens != tokens[np.arange(log.events) - log.slot], slate_starts)
        for name, fraction in zip(self.names, is_mixed.mean(0), strict=True):
            if fraction > MAX_MIXED_SLATE_FRACTION:
                raise InputError(
                    f"--context takes columns that are known before a slate is chosen, but {name!r} varies within "
                    f"{fraction:.0%} of the slates. Give the properties of items with --items."
                )


def warn_of_unknown_values(message: str) -> None:
    warnings.warn(message, UnknownValueWarning, stacklevel=2)


def ignore_unknown_values() -> warnings.catch_warnings:
    """For encoding values that the caller did not supply, or whose rare ones are expected."""
    return warnings.catch_warnings(action="ignore", category=UnknownValueWarning)


def _to_text(values: Iterable[object]) -> pa.Array:
    """None and NaN, which is the only value that differs from itself, become null."""
    return pa.array([None if value is None or value != value else str(value) for value in values], pa.string())


def _encode_labels(values: pa.Array, name: str) -> EncodedColumn:
    """Encode `values` as text that does not depend on their type: 1.0 is "1", and "True" is "true"."""
    encoded = pc.dictionary_encode(decode_bytes(pa.chunked_array([values]), name)).combine_chunks()
    text = pc.utf8_trim_whitespace(encoded.dictionary.cast(pa.string()))
    text = pc.replace_substring_regex(text, r"^(-?\d+)\.0+$", r"\1")
    text = pc.if_else(pc.match_substring_regex(text, "(?i)^(true|false)$"), pc.ascii_lower(text), text)
    return build_encoded_column(fill_nulls(encoded.indices, -1), text)
