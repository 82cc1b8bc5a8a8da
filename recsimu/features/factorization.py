"""Item factors from the truncated SVD of a sparse matrix."""

import math

import numpy as np
import torch
from torch import Tensor

from recsimu.features.sparse_ops import SparsityPattern

RANK = 16
OVERSAMPLING_RANK = 8
"""Components computed beyond RANK. They speed up convergence, and the smallest estimates the noise level."""
ITERATIONS = 8
EXTRA_ITERATIONS_PER_DOUBLING = 2.5
"""For each doubling of the columns beyond BASE_COLUMN_COUNT, as a random basis then holds less of the signal."""
BASE_COLUMN_COUNT = 16_384
PRIOR_EVENT_COUNT = 10.0
"""Added to the event count of a user or an item, to shrink the estimates of those with few events."""
MIN_RELATIVE_EIGENVALUE = 1e-6
"""Smaller eigenvalues of a float32 Gram matrix are rounding errors."""


def compute_item_factors(pattern: SparsityPattern, values: np.ndarray, skip_count: int) -> np.ndarray:
    """Return `(items, RANK)` factors of a degree-normalised item-by-user matrix, each shrunk by the noise level.

    The `skip_count` leading components are dropped. In a matrix of counts, the first only reflects the degrees.
    """
    item_scales = (pattern.row_lengths + PRIOR_EVENT_COUNT).rsqrt()
    user_scales = (pattern.column_lengths + PRIOR_EVENT_COUNT).rsqrt()
    entry_scales = item_scales.index_select(0, pattern.rows).mul_(user_scales.index_select(0, pattern.columns))
    vectors, singular_values = compute_truncated_svd(
        pattern, entry_scales.numpy() * values, rank=skip_count + RANK + OVERSAMPLING_RANK
    )
    components = slice(skip_count, skip_count + RANK)
    signal_variances = np.maximum(singular_values[components] ** 2 - singular_values[-1] ** 2, 0)
    return vectors[:, components] * np.sqrt(signal_variances * len(values)) * item_scales.numpy()[:, None]


def compute_truncated_svd(pattern: SparsityPattern, values: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the left singular vectors and the singular values, by subspace iteration.

    Components beyond the matrix's rank are zero.
    """
    row_major_values = torch.as_tensor(values, dtype=torch.float32)
    column_major_values = pattern.to_column_major(row_major_values)
    column_count = pattern.shape[1]
    doubling_count = math.log2(max(column_count / BASE_COLUMN_COUNT, 1))
    basis = torch.from_numpy(np.random.default_rng(0).standard_normal((column_count, rank), dtype=np.float32))
    for _ in range(ITERATIONS + round(EXTRA_ITERATIONS_PER_DOUBLING * doubling_count)):
        projection = pattern.matmul(row_major_values, basis)
        basis = _orthogonalize_columns(pattern.transposed_matmul(column_major_values, projection))[0]
    vectors, singular_values = _orthogonalize_columns(pattern.matmul(row_major_values, basis))
    return vectors.numpy(), singular_values


def compute_descending_eigenpairs(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the eigenvalues of a symmetric matrix, largest first, and its eigenvectors as columns."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvalues[::-1], eigenvectors[:, ::-1]


def _orthogonalize_columns(matrix: Tensor) -> tuple[Tensor, np.ndarray]:
    """Return a tall matrix's left singular vectors and singular values, from its small Gram matrix."""
    eigenvalues, eigenvectors = compute_descending_eigenpairs((matrix.T @ matrix).double().numpy())
    is_nonzero = eigenvalues > MIN_RELATIVE_EIGENVALUE * eigenvalues[0]
    singular_values = np.sqrt(np.where(is_nonzero, eigenvalues, 0))
    rotation = eigenvectors / np.where(is_nonzero, singular_values, np.inf)
    return matrix @ matrix.new_tensor(rotation), singular_values.astype(np.float32)
