"""Encoding the context and the user features of requests, which arrive as Python mappings."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pyarrow as pa

from recsimu.data.context import Context, warn_of_unknown_values
from recsimu.data.user_embedding import UserFeatureEmbedding, build_user_tokens
from recsimu.data.vocabulary import Histories, Vocabulary
from recsimu.errors import InputError
from recsimu.ingest.item_features import read_users

ROW_COLUMN = "__row__"

type Rows = Context | Iterable[Context | None]
"""One mapping from column names to values for all histories, or one for each. None is unknown."""


def add_side_inputs(
    vocabulary: Vocabulary,
    histories: Histories,
    *,
    user_features: Rows | None = None,
    context: Rows | None = None,
    history_context: Iterable[Rows | None] | None = None,
) -> Histories:
    """Return `histories` with the keyword arguments of `BuiltInPolicy.recommend` encoded."""
    if user_features is not None:
        if vocabulary.user_embedding is None:
            raise InputError("user_features is given, but the fit had none. Fit with --user-features, or omit it.")
        rows = _list_rows(user_features, len(histories), "user_features", "histories")
        histories = replace(histories, user_features=embed_user_rows(vocabulary.user_embedding, rows))
    if context is None and history_context is None:
        return histories
    if vocabulary.context is None:
        raise InputError("A context is given, but the fit had none. Fit with --context, or omit it.")
    if context is not None:
        rows = _list_rows(context, len(histories), "context", "histories")
        histories = replace(histories, next_context=vocabulary.context.encode_requests(rows))
    if history_context is not None:
        entries = list(history_context) if isinstance(history_context, Iterable) else []
        if isinstance(history_context, Mapping) or len(entries) != len(histories):
            raise InputError(f"history_context must hold one list for each of the {len(histories)} histories.")
        event_rows = chain.from_iterable(
            _list_rows({} if entry is None else entry, length, f"history_context[{index}]", "events")
            for index, (entry, length) in enumerate(zip(entries, histories.lengths.tolist(), strict=True))
        )
        histories = replace(histories, context=vocabulary.context.encode_requests(list(event_rows)))
    return histories


def embed_user_rows(embedding: UserFeatureEmbedding, rows: Sequence[Context]) -> np.ndarray:
    """Return `(rows, dim)`. The values are parsed by the reader of user tables, so that both give the same tokens."""
    given_columns = {name for row in rows for name in row}
    if given_columns - set(embedding.columns):
        warn_of_unknown_values(
            f"user_features has columns that the fit did not use. They are ignored. It used: "
            f"{', '.join(embedding.columns)}."
        )
    cells = {
        name: [_format_cell(embedding, name, row.get(name)) for row in rows]
        for name in embedding.columns
        if name in given_columns
    }
    if not cells:
        return np.zeros((len(rows), embedding.weights.shape[1]), np.float32)
    row_ids = pa.array(np.arange(len(rows))).cast(pa.string())
    table = pa.table({ROW_COLUMN: row_ids} | {name: pa.array(values, pa.string()) for name, values in cells.items()})
    tokens = build_user_tokens(read_users(table, ROW_COLUMN, names=embedding.names), row_ids, embedding.names)

    has_token = np.zeros((len(rows), len(embedding.columns)), bool)
    row_indices, token_indices = tokens.nonzero()
    has_token[row_indices, embedding.token_columns[token_indices]] = True
    for name, values in cells.items():
        if has_token[:, embedding.columns.index(name)].sum() < sum(map(bool, values)):
            warn_of_unknown_values(
                f"The user feature {name!r} has values that were rare or absent in training. They are ignored."
            )
    return embedding.embed_tokens(tokens)


def _list_rows(rows: Rows, count: int, name: str, unit: str) -> list[Context]:
    """Validate `rows`, which were passed as the parameter `name` for `count` of `unit`."""
    if isinstance(rows, Mapping):
        return [rows] * count
    entries = list(rows) if isinstance(rows, Iterable) else [rows]
    if len(entries) != count or not all(entry is None or isinstance(entry, Mapping) for entry in entries):
        raise InputError(f"{name} must map column names to values, or hold one mapping for each of the {count} {unit}.")
    return [entry or {} for entry in entries]


def _format_cell(embedding: UserFeatureEmbedding, column: str, value: object) -> str | None:
    if isinstance(value, bool | np.bool_):
        spellings = (str(value).lower(), str(value), str(value).upper(), str(int(value)))
        return next((text for text in spellings if f"{column}={text}" in embedding.names), spellings[0])
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return "|".join(map(str, value))
    # NaN is the only value that differs from itself.
    return None if value is None or value != value else str(value)
