"""`Rules` as tensors over the rows of a vocabulary. Everything that runs per request must stay traceable."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from recsimu.data.log import concatenate_ranges
from recsimu.data.rules import Cap, Rules
from recsimu.data.vocabulary import PADDING_INDEX, Vocabulary
from recsimu.errors import InputError
from recsimu.features.repeat_rule import EventBatch

NO_LIMIT = np.iinfo(np.int64).max
"""The limit of category 0, which pads the categories of an item."""


class EncodedRules:
    def __init__(self, rules: Rules, vocabulary: Vocabulary, device: torch.device) -> None:
        is_forbidden = np.full(len(vocabulary), rules.allowed is not None)
        if rules.allowed is not None:
            rows = vocabulary.encode_items(rules.allowed)
            is_forbidden[rows[rows != PADDING_INDEX]] = False
        tables = {cap: _encode_categories(cap, rules.categories[cap.column], vocabulary) for cap in rules.caps}
        for cap in [cap for cap in tables if cap.limit == 0]:
            is_forbidden |= tables.pop(cap).any(1)
        if is_forbidden[1:].all():
            raise InputError(
                f"The rules allow no item of the catalog, whose ids are like {vocabulary.ids[0].as_py()!r}. "
                "Check --allowed."
            )
        self.is_forbidden = torch.as_tensor(is_forbidden, device=device) if is_forbidden.any() else None
        """(items,) True for the items that no user may be shown."""
        self.cap_table = CapTable(tables, device) if tables else None


class CapTable:
    """The categories of all caps. A group is the items with the same categories, so a cap costs O(groups) per user."""

    def __init__(self, tables: Mapping[Cap, np.ndarray], device: torch.device) -> None:
        """`tables` has each cap's (items, width) categories, numbered from 1 and padded with 0."""
        limits = [NO_LIMIT]
        columns = []
        column_caps: list[Cap] = []
        for cap, table in tables.items():
            columns.append(np.where(table > 0, table + len(limits) - 1, 0))
            limits += [cap.limit] * int(table.max())
            column_caps += [cap] * table.shape[1]
        group_categories, item_groups = np.unique(np.hstack(columns), axis=0, return_inverse=True)
        self.item_groups = torch.as_tensor(item_groups, device=device)
        """(items,) Group 0 has no category."""
        self.group_categories = torch.as_tensor(group_categories, device=device)
        """(groups, columns)"""
        self.limits = torch.tensor(limits, device=device)
        """(categories,)"""
        spans = [(cap.window or 1) - 1 for cap in column_caps]
        self.history_length = max(spans)
        self.spans = torch.tensor(spans, device=device)
        """(columns,) the number of events that share a window with the next one."""
        self.is_per_slate = torch.tensor([cap.window is None for cap in column_caps], device=device)

    def create_state(self, events: EventBatch | None, user_count: int) -> CapState:
        """Return the state at the start of a slate. `events` may be None if no cap has a window."""
        # The extra column receives the events outside every window.
        width = self.history_length + 1
        groups = self.item_groups.new_zeros(user_count * width)
        if events is not None and self.history_length:
            columns = torch.where(events.lag < 0, self.history_length, events.lag.clamp(max=self.history_length))
            groups = groups.scatter(0, events.user * width + columns, self.item_groups.index_select(0, events.item))
        return CapState(self, groups.view(user_count, width), self.spans.expand(user_count, -1))


@dataclass(frozen=True, eq=False)
class CapState:
    """The events that count against the caps at each user's next slate position."""

    table: CapTable
    groups: Tensor
    """(users, events) the groups of the preceding items, newest first."""
    spans: Tensor
    """(users, columns) how many of those events count against each column's cap."""

    def __getitem__(self, users: slice) -> CapState:
        return CapState(self.table, self.groups[users], self.spans[users])

    @cached_property
    def is_group_full(self) -> Tensor:
        """(users, groups) True where one more item of the group would exceed a cap."""
        table = self.table
        user_count, event_count = self.groups.shape
        categories = embedding(self.groups, table.group_categories)
        is_counted = torch.arange(event_count, device=categories.device)[:, None] < self.spans[:, None]
        counts = categories.new_zeros(user_count, len(table.limits))
        counts = counts.scatter_add(1, categories.flatten(1), is_counted.flatten(1).long())
        is_full = (counts >= table.limits).index_select(1, table.group_categories.flatten())
        return is_full.view(user_count, -1, len(table.spans)).any(2)

    def flag_capped(self, items: Tensor) -> Tensor:
        """Return (users, count), True where an item would exceed a cap. `items` is (count,) or (users, count)."""
        groups = self.table.item_groups[items]
        return self.is_group_full.index_select(1, groups) if items.dim() == 1 else self.is_group_full.gather(1, groups)

    def flag_capped_catalog(self) -> Tensor:
        """Return `flag_capped` for all items."""
        return self.is_group_full.index_select(1, self.table.item_groups)

    def append_items(self, items: Tensor, is_shown: Tensor) -> CapState:
        """Return the state after one slate position. Both arguments are (users, 1)."""
        groups = self.table.item_groups[items]
        return replace(
            self,
            groups=torch.where(is_shown, torch.cat([groups, self.groups], 1), torch.cat([self.groups, groups], 1)),
            spans=self.spans + (is_shown & self.table.is_per_slate).long(),
        )


def _encode_categories(cap: Cap, column: Mapping[str, Sequence[str]], vocabulary: Vocabulary) -> np.ndarray:
    """Return the (items, width) categories that `cap` limits, numbered from 1 and padded with 0."""
    rows = vocabulary.encode_items(column)
    if (rows == PADDING_INDEX).all():
        raise InputError(
            f"No item of the catalog has a category in the column {cap.column!r} of the cap {cap}. "
            f"The catalog's ids are like {vocabulary.ids[0].as_py()!r}."
        )
    name_lists = [[name for name in names if cap.category in (None, name)] for names in column.values()]
    lengths = np.array([len(names) for names in name_lists])
    _, codes = np.unique(list(chain.from_iterable(name_lists)), return_inverse=True)
    table = np.zeros((len(vocabulary), lengths.max()), np.int64)
    table[np.repeat(rows, lengths), concatenate_ranges(np.zeros_like(lengths), lengths)] = codes + 1
    table[PADDING_INDEX] = 0
    return table
