"""From ranked candidates to slates, one position at a time, under caps and with exploration. It must stay traceable."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.models.action_mask import ActionMask
from recsimu.models.bundle import ModelBundle
from recsimu.models.candidate_index import select_top_k

CANDIDATES_PER_CAPPED_POSITION = 8
"""Under caps, this many candidates are ranked for each position of a slate."""


class Slates(NamedTuple):
    """Items in the order of their positions or ranks. Every tensor is (users, count)."""

    items: Tensor
    """Rows of the vocabulary, with PADDING_INDEX for no item."""
    scores: Tensor
    """The policy's scores. NaN for an item that the policy did not score."""
    propensities: Tensor
    """The probability of the item at its position, given the items before it."""
    is_random: Tensor

    @classmethod
    def from_scores(cls, items: Tensor, scores: Tensor) -> Slates:
        """Return slates without exploration."""
        return cls(items, scores, torch.ones_like(scores), torch.zeros_like(items, dtype=torch.bool))

    @classmethod
    def create_empty(cls, user_count: int, count: int) -> Slates:
        return cls.from_scores(torch.full((user_count, count), PADDING_INDEX), torch.zeros(user_count, count))

    @classmethod
    def concatenate_parts(cls, parts: Sequence[Slates], dim: int) -> Slates:
        return parts[0] if len(parts) == 1 else cls(*(torch.cat(tensors, dim) for tensors in zip(*parts, strict=True)))

    def select_users(self, users: slice) -> Slates:
        return Slates(*(tensor[users] for tensor in self))

    def resize_columns(self, count: int) -> Slates:
        """Truncate or pad the slates to `count` columns."""
        missing_count = count - int(self.items.shape[1])
        if missing_count > 0:
            return Slates(*(torch.cat([tensor, tensor.new_zeros(len(tensor), missing_count)], 1) for tensor in self))
        return Slates(*(tensor[:, :count] for tensor in self)) if missing_count else self

    def move_padding_last(self) -> Slates:
        count = self.items.shape[1]
        # The keys are distinct, because ONNX has no stable sort.
        order = (torch.arange(count, device=self.items.device) + (self.items == PADDING_INDEX) * count).argsort(1)
        return Slates(*(tensor.gather(1, order) for tensor in self))

    def drop_items(self, items: Tensor) -> Slates:
        """Remove each user's (users, count) `items`."""
        is_dropped = (self.items[:, :, None] == items[:, None]).any(2)
        return self._replace(items=self.items.masked_fill(is_dropped, PADDING_INDEX)).move_padding_last()


class Exploration(NamedTuple):
    """Each position is drawn uniformly from the eligible items with probability `rate`."""

    rate: float
    noise: Tensor
    """(users, positions, 2) float64, uniform on [0, 1). The first decides whether to explore, the second the item."""


def get_ranking_length(k: int, action_mask: ActionMask) -> int:
    """Return the number of ranked candidates from which `build_slates` can build a slate of `k`."""
    return k if action_mask.caps is None or k == 1 else CANDIDATES_PER_CAPPED_POSITION * k


def build_slates(
    fitted: ModelBundle,
    ranking: Slates,
    action_mask: ActionMask,
    k: int,
    exploration: Exploration | None = None,
    first_items: Tensor | None = None,
) -> Slates:
    """Return slates of `k`, from a `ranking` of candidates that are eligible at the first position.

    Each position takes the best candidate that is eligible after the earlier positions. If the caps leave none, it
    takes the eligible item of the catalog with the highest logged reward. With `first_items`, (users, count), the
    slates continue those.
    """
    if action_mask.caps is None and exploration is None:
        return ranking.resize_columns(k)
    if first_items is not None:
        action_mask = action_mask.append_slates(first_items)
    blocks = []
    for users, block_mask in action_mask.split_users(len(ranking.items), len(fitted.vocabulary)):
        builder = _SlateBuilder(fitted, ranking.select_users(users), block_mask, counts_items=exploration is not None)
        block_exploration = None if exploration is None else Exploration(exploration.rate, exploration.noise[users])
        blocks.append(builder.fill_positions(k, block_exploration).resize_columns(k))
    return Slates.concatenate_parts(blocks, dim=0)


class _SlateBuilder:
    """The eligible items of a block of users, as their slates grow. Tensors of one position are (users, 1)."""

    def __init__(self, fitted: ModelBundle, ranking: Slates, action_mask: ActionMask, counts_items: bool) -> None:
        self.fitted = fitted
        # The last column is selected if no candidate is eligible.
        self.candidates = pad(ranking.items, (0, 1), value=PADDING_INDEX)
        self.scores = pad(ranking.scores, (0, 1), value=torch.nan)
        self.ranks = torch.arange(self.candidates.shape[1], device=self.candidates.device)
        self.caps = action_mask.caps
        self.is_available = action_mask.flag_available(len(self.candidates), fitted.is_known_item)
        """(users, items) eligible but for the caps."""
        self.group_sizes: Tensor | None = None
        """(users, groups) the number of available items in each group of `caps`, or in all without caps."""
        if counts_items and self.caps is None:
            self.group_sizes = self.is_available.sum(1, keepdim=True)
        elif counts_items and self.caps is not None:
            groups = self.caps.table.item_groups.expand_as(self.is_available)
            self.group_sizes = torch.zeros_like(self.caps.is_group_full, dtype=torch.int64)
            self.group_sizes = self.group_sizes.scatter_add(1, groups, self.is_available.long())

    def fill_positions(self, k: int, exploration: Exploration | None) -> Slates:
        """Return at most `k` columns. Outside a trace, work that cannot change the result is skipped."""
        is_tracing = torch.jit.is_tracing()
        if exploration is not None:
            is_random = exploration.noise[..., 0] < exploration.rate
            any_random = is_random.any(0).tolist()
        best_items, shown_items, columns, eligible_counts = [], [], [], []
        for position in range(k):
            column = self._find_best_candidate()
            items = self.candidates.gather(1, column)
            is_exhausted = False
            if is_tracing or not items.all():
                items = torch.where(items == PADDING_INDEX, self._find_best_in_catalog(), items)
                is_exhausted = not (is_tracing or items.any())
            columns.append(column)
            best_items.append(items)
            if exploration is not None:
                eligible_counts.append(self._count_eligible())
                if is_tracing or any_random[position]:
                    random_items = self._draw_eligible(exploration.noise[:, position, 1:], eligible_counts[-1])
                    items = torch.where(is_random[:, position, None], random_items, items)
            shown_items.append(items)
            if is_exhausted or position == k - 1:
                break
            self._record_items(items)

        slates = Slates.from_scores(torch.cat(shown_items, 1), self.scores.gather(1, torch.cat(columns, 1)))
        if exploration is None:
            return slates
        is_best = slates.items == torch.cat(best_items, 1)
        uniform_probabilities = exploration.rate / torch.cat(eligible_counts, 1).clamp(min=1).float()
        return Slates(
            items=slates.items,
            scores=slates.scores.masked_fill(~is_best, torch.nan),
            propensities=uniform_probabilities + (1 - exploration.rate) * is_best.float(),
            is_random=is_random[:, : len(shown_items)] & (slates.items != PADDING_INDEX),
        )

    def _find_best_candidate(self) -> Tensor:
        is_eligible = self.is_available.gather(1, self.candidates)
        if self.caps is not None:
            is_eligible = is_eligible & ~self.caps.flag_capped(self.candidates)
        return torch.where(is_eligible, self.ranks, self.ranks[-1]).amin(1, keepdim=True)

    def _flag_eligible(self) -> Tensor:
        if self.caps is None:
            return self.is_available
        return self.is_available & ~self.caps.flag_capped_catalog()

    def _find_best_in_catalog(self) -> Tensor:
        """PADDING_INDEX is the first of equal scores, so it is the result if no item is eligible."""
        _, items = select_top_k(torch.where(self._flag_eligible(), self.fitted.item_reward_ranks, 0.0), 1)
        return items

    def _count_eligible(self) -> Tensor:
        assert self.group_sizes is not None
        if self.caps is None:
            return self.group_sizes
        return self.group_sizes.masked_fill(self.caps.is_group_full, 0).sum(1, keepdim=True)

    def _draw_eligible(self, noise: Tensor, eligible_counts: Tensor) -> Tensor:
        """Inverse transform sampling from the uniform distribution over the eligible items."""
        ordinals = torch.minimum((noise * eligible_counts.double()).long(), eligible_counts - 1)
        return (self._flag_eligible().long().cumsum(1) <= ordinals).sum(1, keepdim=True)

    def _record_items(self, items: Tensor) -> None:
        is_shown = items != PADDING_INDEX
        self.is_available = self.is_available.scatter_(1, items, torch.zeros_like(is_shown))
        if self.group_sizes is not None:
            groups = torch.zeros_like(items) if self.caps is None else self.caps.table.item_groups[items]
            self.group_sizes = self.group_sizes.scatter_add(1, groups, -is_shown.long())
        if self.caps is not None:
            self.caps = self.caps.append_items(items, is_shown)
