"""The exposure model: a vector for each logged user and item, fitted to the impressions without their feedback.

An impression is evidence that the user likes the item whenever the logging policy has information that the log lacks.
A model trained on logged impressions absorbs that selection bias, and overestimates every item that was not shown. So
the discriminator receives the logit `user · item` of this model as a feature, and learns its coefficient.

    impressions of an item to a user ~ Poisson(the user's event count · (floor + popularity · σ(user · item)))
"""

import math
import threading
import warnings
from collections.abc import Iterable, Iterator
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import pad

from recsimu.features.factorization import PRIOR_EVENT_COUNT, compute_item_factors
from recsimu.features.sparse_ops import SparsityPattern

TRAINING_STEPS = 100
"""With 40 the fit is faster, but the simulator overestimates policies more."""
LEARNING_RATE = 0.15
ADAM_BETAS = (0.8, 0.95)
NEGATIVE_SAMPLE_COUNT = 256
"""Each step pairs a user with about this many items, as a sample of the whole catalogue."""
MIN_USERS_PER_ITEM = 32
"""It pairs each item with at least this many users, if the log has that many."""
PAIR_CHUNK_SIZE = 1 << 18
PRIOR_PRECISION = 0.5
"""Of the zero-mean Gaussian prior on the vectors. The prior on the user biases is centred on their mean."""
BIAS_COLUMN = -1
"""It holds the user's bias in a user vector, and the constant 1 in an item vector."""


@dataclass(frozen=True)
class ExposureModel:
    users: np.ndarray
    """`(users, rank + 1)`"""
    items: np.ndarray
    """`(items, rank + 1)`"""

    def compute_logits(self, users: np.ndarray, items: np.ndarray) -> np.ndarray:
        """From `(users,)` and `(candidates, users)` indices to `(candidates, users)` exposure logits."""
        return np.vecdot(self.users.take(users, 0), self.items.take(items, 0))

    def with_new_items(self, count: int) -> ExposureModel:
        """Append `count` items at the prior mean, whose logit is the user's bias."""
        new_items = np.zeros((count, self.items.shape[1]), np.float32)
        new_items[:, BIAS_COLUMN] = 1
        return ExposureModel(self.users, np.vstack([self.items, new_items]))


class ExposureParameters(NamedTuple):
    """The parameters of the fit, or their gradients."""

    item_vectors: Tensor
    """`(items, rank + 1)`"""
    user_vectors: Tensor
    """`(users, rank + 1)`"""
    log_floor: Tensor
    """A scalar."""
    log_popularity: Tensor
    """`(items,)`"""


class NegativeBlock(NamedTuple):
    """A sample of all (item, user) pairs: every item of a group with every user of the same group."""

    items: Tensor
    """`(groups, items_per_group)`"""
    users: Tensor
    """`(groups, users_per_group)`"""
    weight: float
    """The inverse of the probability that a pair is sampled in a step."""


class ImpressionCounts:
    """The number of impressions of each (item, user) pair that has any."""

    def __init__(self, matrix: sparse.csr_array) -> None:
        """`matrix` is `(items, users)` float32."""
        item_count, user_count = matrix.shape
        self.pattern = SparsityPattern(matrix)
        self.values = torch.from_numpy(matrix.data)
        self.item_totals = torch.bincount(self.pattern.rows, self.values, item_count)
        self.user_totals = torch.bincount(self.pattern.columns, self.values, user_count)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch warns that sparse CSR is in beta.
            self.csr_tensor = torch.sparse_csr_tensor(
                self.pattern.row_offsets, self.pattern.columns, self.values, matrix.shape
            )


def fit_exposure(
    users: np.ndarray,
    items: np.ndarray,
    *,
    user_count: int,
    item_count: int,
    cancelled: threading.Event | None = None,
) -> ExposureModel:
    """Fit the model to `(events,)` user and item indices. Raise `CancelledError` once `cancelled` is set."""
    counts = ImpressionCounts(
        sparse.csr_array((np.ones(len(items), np.float32), (items, users)), (item_count, user_count))
    )
    parameters = _initialize_parameters(counts)
    optimizer = torch.optim.AdamW(parameters, betas=ADAM_BETAS, weight_decay=0, fused=True)
    generator = torch.Generator().manual_seed(0)
    for step in range(TRAINING_STEPS):
        if cancelled is not None and cancelled.is_set():
            raise CancelledError
        gradients = compute_gradients(parameters, counts, sample_negative_blocks(item_count, user_count, generator))
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        # Constant for the first half of the steps, and then a linear decay.
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(1, 2 * (1 - step / TRAINING_STEPS))
        optimizer.step()
    return ExposureModel(users=parameters.user_vectors.numpy(), items=parameters.item_vectors.numpy())


def compute_gradients(
    parameters: ExposureParameters, counts: ImpressionCounts, negative_blocks: Iterable[NegativeBlock]
) -> ExposureParameters:
    """Return the gradients of the negative log posterior, with the sum of all rates estimated on `negative_blocks`.

    They are derived by hand, as autograd would store several floats for every pair that a step reads.
    """
    item_vectors, user_vectors, log_floor, log_popularity = parameters
    pattern = counts.pattern
    item_count = len(item_vectors)
    floor = log_floor.exp()
    popularity = log_popularity.exp()

    # The term -count · log(rate), over the logged pairs.
    sigmoids = torch.sparse.sampled_addmm(counts.csr_tensor, item_vectors, user_vectors.T, beta=0).values().sigmoid_()
    rates_above_floor = popularity.index_select(0, pattern.rows).mul_(sigmoids)
    counts_over_rates = counts.values / (rates_above_floor + floor)
    counts_above_floor = rates_above_floor.mul_(counts_over_rates)
    logit_gradients = sigmoids.sub_(1).mul_(counts_above_floor)
    gradients = ExposureParameters(
        item_vectors=pattern.matmul(logit_gradients, user_vectors),
        user_vectors=pattern.transposed_matmul(pattern.to_column_major(logit_gradients), item_vectors),
        # The floor's part of the sum of all rates has a closed form.
        log_floor=floor * (counts.user_totals.sum() * item_count - counts_over_rates.sum()),
        log_popularity=-torch.bincount(pattern.rows, counts_above_floor, item_count),
    )

    # The prior.
    gradients.item_vectors.add_(item_vectors, alpha=PRIOR_PRECISION)
    gradients.user_vectors.add_(user_vectors, alpha=PRIOR_PRECISION)
    gradients.user_vectors[:, BIAS_COLUMN] -= PRIOR_PRECISION * user_vectors[:, BIAS_COLUMN].mean()

    for block in negative_blocks:
        _add_rate_gradients_(gradients, parameters, popularity, counts.user_totals, block)
    gradients.item_vectors[:, BIAS_COLUMN] = 0
    return gradients


def sample_negative_blocks(item_count: int, user_count: int, generator: torch.Generator) -> Iterator[NegativeBlock]:
    """Partition the items and the users into equally many random groups, and yield their pairs in chunks."""
    group_count = max(min(item_count // NEGATIVE_SAMPLE_COUNT, user_count // MIN_USERS_PER_ITEM), 1)

    def partition_indices(count: int) -> Tensor:
        return torch.randperm(count, generator=generator)[: count // group_count * group_count].view(group_count, -1)

    items = partition_indices(item_count)
    users = partition_indices(user_count)
    items_per_group = items.shape[1]
    weight = item_count * user_count / (items.numel() * users.shape[1])
    for user_chunk in users.split(max(PAIR_CHUNK_SIZE // items_per_group, 1), 1):
        groups_per_chunk = max(PAIR_CHUNK_SIZE // (items_per_group * user_chunk.shape[1]), 1)
        for start in range(0, group_count, groups_per_chunk):
            groups = slice(start, start + groups_per_chunk)
            yield NegativeBlock(items[groups], user_chunk[groups], weight)


def _initialize_parameters(counts: ImpressionCounts) -> ExposureParameters:
    """Start from the SVD of the counts, with each user at the shrunk mean of their items."""
    pattern = counts.pattern
    factors = compute_item_factors(pattern, np.sqrt(counts.values.numpy()), skip_count=1)
    item_vectors = torch.tensor(factors / (np.sqrt((factors**2).sum(1).mean()) + 1e-9), dtype=torch.float32)
    user_sums = pattern.transposed_matmul(pattern.to_column_major(counts.values), item_vectors)
    user_vectors = user_sums / (counts.user_totals[:, None] + PRIOR_EVENT_COUNT)
    return ExposureParameters(
        item_vectors=pad(1.5 * item_vectors, (0, 1), value=1.0),
        user_vectors=pad(3 * user_vectors, (0, 1), value=-1.0),
        log_floor=torch.tensor(-2.0 - math.log(len(item_vectors))),
        log_popularity=((counts.item_totals + 1) / counts.item_totals.sum()).log() + 1,
    )


def _add_rate_gradients_(
    gradients: ExposureParameters,
    parameters: ExposureParameters,
    popularity: Tensor,
    user_totals: Tensor,
    block: NegativeBlock,
) -> None:
    """Add the gradients of `block.weight · Σ user_total · popularity · σ(user · item)` over the block's pairs."""
    flat_items = block.items.flatten()
    flat_users = block.users.flatten()
    item_vectors = parameters.item_vectors.index_select(0, flat_items).view(*block.items.shape, -1)
    user_vectors = parameters.user_vectors.index_select(0, flat_users).view(*block.users.shape, -1)
    item_weights = popularity[block.items][:, :, None] * block.weight
    user_weights = user_totals[block.users][:, :, None]

    sigmoids = (item_vectors @ user_vectors.mT).sigmoid_()
    gradients.log_popularity[block.items] += (item_weights * (sigmoids @ user_weights))[:, :, 0]
    derivatives = sigmoids.addcmul_(sigmoids, sigmoids, value=-1)
    item_gradients = (derivatives @ (user_vectors * user_weights)).mul_(item_weights)
    user_gradients = (derivatives.mT @ (item_vectors * item_weights)).mul_(user_weights)
    gradients.item_vectors.index_add_(0, flat_items, item_gradients.flatten(0, 1))
    gradients.user_vectors.index_add_(0, flat_users, user_gradients.flatten(0, 1))
