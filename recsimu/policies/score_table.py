"""A ranker that runs only in batch, as a policy over its table of scores."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recsimu.data.encoded_column import to_numpy_mask
from recsimu.data.log import lengths_to_offsets
from recsimu.data.vocabulary import History
from recsimu.errors import InputError
from recsimu.ingest.scores import read_scores
from recsimu.policies.base import Policy


class ScoreTablePolicy:
    """Serves each user's items in descending order of score. Equal scores keep the order of the table.

    An item that the history has comes after all others, and among those the least recently shown is first. A user whom
    the table lacks gets the default list: the items scored for the most users, and then by mean score.
    """

    def __init__(self, source: Any, *, encoding: str | None = None, delimiter: str | None = None) -> None:
        """`source` is a table of user, item and score, in any form that `read_log` accepts."""
        scores = read_scores(source, encoding=encoding, delimiter=delimiter)
        self.user_ids = scores.users.ids
        self.item_ids = scores.items.ids
        self._user_indices = {user_id: index for index, user_id in enumerate(self.user_ids.to_pylist())}
        self._item_names = self.item_ids.to_numpy(zero_copy_only=False)
        self._offsets = lengths_to_offsets(np.bincount(scores.users.codes))
        self._ranked_items = scores.items.codes[np.lexsort((-scores.values, scores.users.codes))]
        score_sums = np.bincount(scores.items.codes, scores.values)
        self._default_items = np.lexsort((-score_sums, -np.bincount(scores.items.codes)))

    def recommend(
        self,
        histories: Sequence[History],
        k: int = 1,
        allowed: Sequence[str] | None = None,
        *,
        user_ids: Sequence[str],
    ) -> list[list[str]]:
        """Return up to `k` of the `allowed` ids for each history. The default list completes a shorter list."""
        is_allowed = np.ones(len(self.item_ids), bool)
        if allowed is not None:
            is_allowed = to_numpy_mask(pc.is_in(self.item_ids, pa.array(map(str, allowed), self.item_ids.type)))
        default_items = self._default_items[is_allowed[self._default_items]]
        slates = []
        for history, user_id in zip(histories, user_ids, strict=True):
            last_indices = {str(item): index for index, (item, _) in enumerate(history)}
            user_items = self._get_user_items(str(user_id))
            slate = self._select_items(user_items[is_allowed[user_items]], last_indices, k)
            if len(slate) < k:
                slate = list(dict.fromkeys(slate + self._select_items(default_items, last_indices, k)))[:k]
            slates.append(slate)
        return slates

    def check_coverage(self, name: str, user_ids: pa.Array, item_ids: pa.Array) -> None:
        """Raise InputError if the table has none of a log's `user_ids` or `item_ids`. Warn if it lacks some users."""
        for role, log_ids, table_ids in (("user", user_ids, self.user_ids), ("item", item_ids, self.item_ids)):
            if not pc.any(pc.is_in(table_ids, log_ids.cast(pa.string()))).as_py():
                raise InputError(
                    f"No {role} of the score table of {name!r} is in the log. The table has ids such as "
                    f"{table_ids[:3].to_pylist()}, and the log such as {log_ids[:3].to_pylist()}."
                )
        if missing_count := np.count_nonzero(~to_numpy_mask(pc.is_in(user_ids.cast(pa.string()), self.user_ids))):
            warnings.warn(
                f"The score table of {name!r} lacks {missing_count:,} of the log's {len(user_ids):,} users. "
                "They get the items that it scores for the most users.",
                stacklevel=2,
            )

    def _get_user_items(self, user_id: str) -> np.ndarray:
        index = self._user_indices.get(user_id)
        return self._ranked_items[:0] if index is None else self._ranked_items[slice(*self._offsets[index : index + 2])]

    def _select_items(self, ranked_items: np.ndarray, last_indices: dict[str, int], k: int) -> list[str]:
        """`last_indices` has the index of the last event of each item in the history."""
        item_ids = self._item_names[ranked_items[: k + len(last_indices)]].tolist()
        return sorted(item_ids, key=lambda item_id: last_indices.get(item_id, -1))[:k]


def check_score_tables(policies: Mapping[str, Policy], user_ids: pa.Array, item_ids: pa.Array) -> None:
    """Call `check_coverage` on each of `policies` that is a `ScoreTablePolicy`."""
    for name, policy in policies.items():
        if isinstance(policy, ScoreTablePolicy):
            policy.check_coverage(name, user_ids, item_ids)
