"""The joint distribution of the positives in a slate, given each item's prediction from the response model.

It is a nested logit over the subsets of the slate, with one nest for each number of positives. Independent items and
the multinomial logit are special cases, and docs/slates.md has the equations.
All sums over subsets are exact, at a cost of O(slate size · positives).
Tensors have the shape `(..., slate, slates)`, and are float64 because the products of weights have a wide range.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

MIN_PROBABILITY = 1e-6
MAX_LOG_WEIGHT = 12.0
"""With up to MAX_POSITIVE_COUNT positives, a sum of products of weights then fits into float64."""
MAX_POSITIVE_COUNT = 32
IMPOSSIBLE_LOGIT_PENALTY = 1e4
STORAGE_PREFIX = "slate_choice."


class SlateDistribution(NamedTuple):
    """P(positives = S) = count_weights[|S|] · Π_{i ∈ S} weights[i]"""

    weights: Tensor
    """`(..., slate, slates)`"""
    count_weights: Tensor
    """`(..., counts, slates)` from no positive."""

    def compute_log_likelihood(self, is_positive: Tensor) -> Tensor:
        """Return the total for the `(slate, slates)` mask."""
        count_weights = self.count_weights.gather(0, is_positive.sum(0, keepdim=True))
        return count_weights.log().sum() + self.weights[is_positive].log().sum()

    def _compute_tail_sums(self) -> list[Tensor]:
        """Return `(..., slate + 1, slates)` for each count m of positives so far, from 0 to the most that is possible.

        Row i is the total weight of all outcomes of the items from i on.
        """
        weights = self.weights
        count_weights = self.count_weights.unsqueeze(-2).unbind(-3)
        tail_sums = [count_weights[-1] + pad(torch.zeros_like(weights), (0, 0, 0, 1))]
        for count_weight in count_weights[-2::-1]:
            next_positive_sums = (weights * tail_sums[-1][..., 1:, :]).flip(-2).cumsum(-2).flip(-2)
            tail_sums.append(count_weight + pad(next_positive_sums, (0, 0, 0, 1)))
        return tail_sums[::-1]

    def compute_marginals(self) -> Tensor:
        """Return the probability that each item gets a positive."""
        tail_sums = self._compute_tail_sums()[1:]
        marginals = torch.zeros_like(self.weights)
        for head, tail in zip(_compute_head_sums(self.weights, len(tail_sums)), tail_sums, strict=True):
            marginals = marginals + head * tail[..., 1:, :]
        return marginals

    def sample_positives(self, uniform_noise: Tensor) -> Tensor:
        """Return a `(slate, slates)` mask. `weights` and the noise, which is in [0, 1), must have that shape."""
        weights = self.weights
        slate_size = len(weights)
        positions = torch.arange(slate_size, device=weights.device)[:, None]
        is_positive = torch.zeros_like(weights) > 0
        first_open = torch.zeros_like(weights[:1]).long()
        for count, tail_sums in enumerate(self._compute_tail_sums()[:-1]):
            # A tail sum drops at each item by the mass of that item being the next positive. The rest is for none.
            threshold = tail_sums.gather(0, first_open) * uniform_noise[count].double()
            next_positive = (tail_sums[1:] > threshold).sum(0, keepdim=True).maximum(first_open)
            is_positive = is_positive | (positions == next_positive)
            first_open = (next_positive + 1).clamp(max=slate_size)
        return is_positive


class SlateChoiceModel(NamedTuple):
    """The field names are stored keys."""

    item_slope: Tensor
    """The coefficient of the response model's logit."""
    user_slope: Tensor
    """The coefficient of the logit of the user's positive rate. It separates who clicks from what is shown."""
    normalization: Tensor
    """From 0 to 1, the correlation within a nest. At 1, the items decide which of them get a positive, but not how many
    do."""
    position_logits: Tensor
    """`(max_slate_size,)`"""
    size_logits: Tensor
    """`(max_slate_size,)` from the size 1."""
    count_logits: Tensor
    """`(1 + max_positive_count,)` from no positive."""
    diversion_ratio: Tensor
    """In logged slates, the fraction of an item's additional positives that the other items lose."""

    def to_arrays(self) -> dict[str, np.ndarray]:
        return {STORAGE_PREFIX + name: tensor.cpu().numpy() for name, tensor in self._asdict().items()}

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray], device: torch.device) -> SlateChoiceModel | None:
        if STORAGE_PREFIX + cls._fields[0] not in arrays:
            return None
        return cls(*(torch.tensor(arrays[STORAGE_PREFIX + name], device=device) for name in cls._fields))

    def build_distribution(
        self, logits: Tensor, user_logits: Tensor, sizes: Tensor, is_eligible: Tensor
    ) -> SlateDistribution:
        """`user_logits` and `sizes` are `(slates,)`. No item outside the `(slate, slates)` mask gets a positive.

        Positions and sizes beyond the log's get the terms of its last.
        """
        last_index = len(self.size_logits) - 1
        positions = torch.arange(len(is_eligible), device=logits.device).clamp(max=last_index)
        utilities = self.item_slope * logits + self.position_logits[positions, None]
        weights = utilities.clamp(-MAX_LOG_WEIGHT, MAX_LOG_WEIGHT).exp() * is_eligible.double()

        count_logits = self.count_logits[: len(is_eligible) + 1, None]
        subset_sums = [sums.sum(-2) for sums in _compute_head_sums(weights, len(count_logits) - 1)]
        totals = torch.stack([torch.ones_like(subset_sums[0]), *subset_sums], -2)
        is_possible = totals > 0
        totals = torch.where(is_possible, totals, torch.ones_like(totals))
        slate_terms = self.size_logits[(sizes - 1).clamp(max=last_index)] + self.user_slope * user_logits.double()
        counts = torch.arange(len(count_logits), device=logits.device).double()[:, None]
        count_logits = count_logits + counts * slate_terms + (1 - self.normalization) * totals.log()
        count_probabilities = (count_logits - IMPOSSIBLE_LOGIT_PENALTY * (~is_possible).double()).softmax(-2)
        return SlateDistribution(weights, count_probabilities / totals)

    def predict_ragged(self, logits: Tensor, user_logits: Tensor, slots: np.ndarray) -> Tensor:
        """Return the marginals for `(..., events)` `logits` of whole slates. The other arguments are `(events,)`."""
        marginals = torch.zeros_like(logits)
        for events, is_shown in pad_slates(slots, logits.device):
            distribution = self.build_distribution(
                logits[..., events], user_logits[events[0]], is_shown.sum(0), is_shown
            )
            marginals[..., events[is_shown]] = distribution.compute_marginals()[..., is_shown]
        return marginals


def _compute_head_sums(weights: Tensor, max_count: int) -> Iterator[Tensor]:
    """Yield, for m from 1 to `max_count`, the total weight of the subsets of m items that end with each item."""
    head_sums = weights
    for _ in range(max_count - 1):
        yield head_sums
        head_sums = weights * pad(head_sums.cumsum(-2), (0, 0, 1, 0))[..., :-1, :]
    yield head_sums


def pad_slates(slots: np.ndarray, device: torch.device) -> Iterator[tuple[Tensor, Tensor]]:
    """Group slates whose sizes differ by less than a factor of 2. Yield `(slate, slates)` event indices and masks."""
    starts = np.flatnonzero(slots == 0)
    sizes = np.diff(starts, append=len(slots))
    groups = np.ceil(np.log2(sizes))
    for group in np.unique(groups):
        group_sizes = sizes[groups == group]
        positions = np.arange(group_sizes.max())[:, None]
        is_shown = positions < group_sizes
        events = starts[groups == group] + positions * is_shown
        yield torch.as_tensor(events, device=device), torch.as_tensor(is_shown, device=device)


def compute_positive_logits(probabilities: Tensor, negative: int) -> Tensor:
    """Map `(members, classes, ...)` probabilities to the `(members, ...)` logits of a class above `negative`."""
    positive = probabilities[:, negative + 1 :].sum(1).clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    return (positive / (1 - positive)).log().double()


def replace_positive_probability(probabilities: Tensor, positive: Tensor, negative: int) -> Tensor:
    """Give the classes above `negative` the total `positive`, `(members, ...)`, and keep the ratios on each side."""
    positive = positive[:, None].float().clamp(max=1)
    lower = probabilities[:, : negative + 1] + MIN_PROBABILITY**2
    upper = probabilities[:, negative + 1 :] + MIN_PROBABILITY**2
    lower = lower / lower.sum(1, keepdim=True)
    upper = upper / upper.sum(1, keepdim=True)
    return torch.cat([lower * (1 - positive), upper * positive], 1)
