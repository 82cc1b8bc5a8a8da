"""The items that may not be recommended to a batch of users."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from recsimu.data.item_calendar import ItemCalendar
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.models.encoded_rules import CapState

MAX_BLOCK_USERS = 512
MAX_BLOCK_SCORES = 4_400_000
"""With MAX_BLOCK_USERS, limits a block of a search so that its scores stay in the CPU cache."""


@dataclass(frozen=True, eq=False)
class Availability:
    """The items that are in the catalog for each user of a batch."""

    calendar: ItemCalendar
    periods: np.ndarray
    """(users,)"""

    def __getitem__(self, users: slice) -> Availability:
        return Availability(self.calendar, self.periods[users])

    def flag_unavailable(self, items: Tensor) -> Tensor:
        """Return (users, count). `items` is (count,) or (users, count)."""
        is_unavailable = self.calendar.flag_unavailable(items.cpu().numpy(), self.periods[:, None])
        return torch.as_tensor(is_unavailable, device=items.device)


@dataclass(frozen=True)
class ActionMask:
    pairs: tuple[Tensor, Tensor] | None = None
    """The batch indices and items, both (pairs,), of the exclusions that apply to one user."""
    items: Tensor | None = None
    """(items,) True for the items that are excluded for all users."""
    caps: CapState | None = None
    """Excludes the items whose categories are at their caps. Unlike the others, it changes within a slate."""
    availability: Availability | None = None
    """Excludes the items that had left, or not yet arrived, at the start of each simulated episode."""

    @property
    def differs_by_user(self) -> bool:
        return not (self.pairs is None and self.caps is None and self.availability is None)

    def fill_capped_and_unavailable(self, scores: Tensor, items: Tensor, value: float) -> Tensor:
        """Return the (users, count) `scores` of `items`, with `value` where `caps` or `availability` exclude one."""
        if self.caps is not None:
            scores = scores.masked_fill(self.caps.flag_capped(items), value)
        if self.availability is not None:
            scores = scores.masked_fill(self.availability.flag_unavailable(items), value)
        return scores

    def with_pairs(self, users: Tensor, items: Tensor) -> ActionMask:
        """Return a mask that also excludes `items[i]` for `users[i]`."""
        if self.pairs is not None:
            masked_users, masked_items = self.pairs
            users = torch.cat([masked_users, users])
            items = torch.cat([masked_items, items])
        return replace(self, pairs=(users, items))

    def with_user_items(self, items: Tensor) -> ActionMask:
        """Return a mask that also excludes each user's row of the (users, count) `items`."""
        users = torch.arange(len(items), device=items.device)[:, None].expand_as(items)
        return self.with_pairs(users.flatten(), items.flatten())

    def with_items(self, is_excluded: Tensor) -> ActionMask:
        """Return a mask that also excludes the items of the (items,) mask for all users."""
        return replace(self, items=is_excluded if self.items is None else self.items | is_excluded)

    def append_slates(self, slates: Tensor) -> ActionMask:
        """Return the mask of the positions that follow the (users, count) `slates`."""
        caps = self.caps
        if caps is not None:
            for items in slates.split(1, dim=1):
                caps = caps.append_items(items, items != PADDING_INDEX)
        return replace(self.with_user_items(slates), caps=caps)

    def flag_available(self, user_count: int, is_known: Tensor) -> Tensor:
        """Return (users, items), True where `is_known`, (items,), and nothing but `caps` excludes the item."""
        is_available = (is_known if self.items is None else is_known & ~self.items).repeat(user_count)
        if self.pairs is not None:
            users, items = self.pairs
            is_available = is_available.scatter_(0, users * len(is_known) + items, torch.zeros_like(items).bool())
        is_available = is_available.view(user_count, -1)
        if self.availability is not None:
            is_available &= ~self.availability.flag_unavailable(torch.arange(len(is_known), device=is_known.device))
        return is_available

    def search(
        self, search_block: Callable[[ActionMask, Tensor], Tensor], states: Tensor, scores_per_user: int
    ) -> Tensor:
        """Concatenate `search_block(block_mask, block_states)` over blocks of `states`, (features, users)."""
        blocks = self.split_users(states.shape[1], scores_per_user)
        return torch.cat([search_block(mask, states[:, users]) for users, mask in blocks])

    def split_users(self, user_count: int, scores_per_user: int) -> list[tuple[slice, ActionMask]]:
        """Return the blocks of a batch, each with a mask whose batch indices are relative to that block."""
        block_size = min(MAX_BLOCK_USERS, max(MAX_BLOCK_SCORES // scores_per_user, 1))
        blocks = [slice(start, start + block_size) for start in range(0, user_count, block_size)]
        if len(blocks) == 1:
            return [(blocks[0], self)]
        block_pairs: list[tuple[Tensor, Tensor] | None] = [None] * len(blocks)
        if self.pairs is not None:
            users, items = self.pairs
            pair_blocks = users // block_size
            pair_indices = pair_blocks.argsort(stable=True).split(pair_blocks.bincount(minlength=len(blocks)).tolist())
            block_pairs = [
                (users.index_select(0, indices) - block.start, items.index_select(0, indices))
                for block, indices in zip(blocks, pair_indices, strict=True)
            ]
        return [
            (block, replace(self._select_states(block), pairs=pairs))
            for block, pairs in zip(blocks, block_pairs, strict=True)
        ]

    def _select_states(self, users: slice) -> ActionMask:
        caps = None if self.caps is None else self.caps[users]
        return replace(self, caps=caps, availability=None if self.availability is None else self.availability[users])
