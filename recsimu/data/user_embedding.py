"""The mapping from user features to the frozen vector that an observation holds."""

import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from recsimu.data.encoded_column import fill_nulls
from recsimu.data.item_features import UserFeatures

_CATEGORY_SEPARATOR = re.compile(r"(?<![<>])=")


@dataclass(frozen=True, eq=False)
class UserFeatureEmbedding:
    """A user's vector is the sum of their tokens' weights. It is zero for a user without features."""

    names: list[str]
    """The tokens, as in `UserFeatures.names`."""
    weights: np.ndarray
    """`(tokens, dim)` float32. The last column is 1, and so counts the user's tokens."""

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(parse_token(name)[0] for name in self.names))

    @cached_property
    def token_columns(self) -> np.ndarray:
        """`(tokens,)` indices into `columns`."""
        return np.array([self.columns.index(parse_token(name)[0]) for name in self.names])

    def embed_tokens(self, tokens: sparse.csr_array) -> np.ndarray:
        """From `(users, tokens)` to `(users, dim)`."""
        return tokens @ self.weights

    def decode_tokens(self, tokens: sparse.csr_array) -> list[dict[str, object]]:
        """Return features that have each row of `tokens`. A bin gives a number in it, and several tags give a list."""
        entries = [parse_token(name) for name in self.names]
        for index, (column, edge) in enumerate(entries):
            if edge == -math.inf:
                edges = [value for name, value in entries if name == column and value != edge]
                entries[index] = column, math.nextafter(float(min(edges, default=0.0)), edge)
        users = []
        for row_tokens in np.split(tokens.indices, tokens.indptr[1:-1]):
            values_by_column: dict[str, list[object]] = {}
            for column, value in map(entries.__getitem__, row_tokens.tolist()):
                values_by_column.setdefault(column, []).append(value)
            users.append({name: values if len(values) > 1 else values[0] for name, values in values_by_column.items()})
        return users


def parse_token(name: str) -> tuple[str, str | float]:
    """Return a token's column, and its category or the lower edge of its bin."""
    if separator := _CATEGORY_SEPARATOR.search(name):
        return name[: separator.start()], name[separator.end() :]
    column, _, edge = name.rpartition(">=")
    return column, float(edge)


def describe_tokens(names: list[str]) -> dict[int, tuple[str, str]]:
    """Return the column and a label of the value by index into `names`, sorted by column and then by value."""
    entries = [parse_token(name) for name in names]
    indices = sorted(range(len(names)), key=entries.__getitem__)
    labels = {}
    for index, next_index in zip_longest(indices, indices[1:]):
        column, value = entries[index]
        if isinstance(value, str):
            label = value
        elif next_index is None or entries[next_index][0] != column:
            label = f"{value:g} or more"
        else:
            upper_edge = entries[next_index][1]
            label = f"under {upper_edge:g}" if value == -math.inf else f"{value:g} to under {upper_edge:g}"
        labels[index] = column, label
    return labels


def is_bin(name: str) -> bool:
    return isinstance(parse_token(name)[1], float)


def build_user_tokens(features: UserFeatures, user_ids: pa.Array, names: list[str]) -> sparse.csr_array:
    """Return the binary `(users, names)` matrix of `user_ids`. A user whom `features` lacks has an empty row."""
    # Another table than the fit's has its own bins, and lacks the values that are rare in it.
    if not set(filter(is_bin, features.names)) <= set(names) <= set(features.names):
        features = features.retokenize(names=names)
    # The extra, empty row represents the missing users.
    offsets = np.append(features.offsets, features.offsets[-1])
    shape = (len(features.ids) + 1, len(features.names))
    matrix = sparse.csr_array((np.ones(len(features.tokens), np.float32), features.tokens, offsets), shape)
    rows = fill_nulls(pc.index_in(user_ids.cast(pa.string()), features.ids.cast(pa.string())), len(features.ids))
    columns = pc.index_in(pa.array(names, pa.string()), pa.array(features.names, pa.string())).to_numpy()
    return matrix[rows][:, columns]
