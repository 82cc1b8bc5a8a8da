"""Sparse products and the truncated SVD, against SciPy and NumPy."""

import numpy as np
import pytest
import torch
from scipy import sparse

from recsimu.features.factorization import compute_item_factors, compute_truncated_svd
from recsimu.features.sparse_ops import SparsityPattern


@pytest.mark.parametrize("density", [0.0, 0.05, 0.5])
def test_sparse_products_equal_scipy(density):
    matrix = sparse.random_array((40, 30), density=density, format="csr", dtype=np.float32, rng=0)
    pattern = SparsityPattern(matrix)
    values = torch.tensor(matrix.data)
    dense = torch.rand(40, 5, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(pattern.matmul(values, dense[:30]), matrix @ dense[:30].numpy(), atol=1e-5)
    transposed_product = pattern.transposed_matmul(pattern.to_column_major(values), dense)
    np.testing.assert_allclose(transposed_product, matrix.T @ dense.numpy(), atol=1e-5)


def test_singular_values_equal_numpy_and_are_zero_beyond_the_rank():
    rng = np.random.default_rng(0)
    dense = (rng.normal(size=(40, 3)) @ rng.normal(size=(3, 30))).astype(np.float32)
    matrix = sparse.csr_array(dense)
    _, singular_values = compute_truncated_svd(SparsityPattern(matrix), matrix.data, rank=5)
    np.testing.assert_allclose(singular_values, [*np.linalg.svdvals(dense)[:3], 0, 0], rtol=1e-4)


def test_weakly_separated_clusters_are_recovered_with_many_users():
    user_count = item_count = 200_000
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(user_count), 8)
    clusters = (users + (rng.random(len(users)) < 0.22)) % 2
    items = 2 * rng.integers(item_count // 2, size=len(users)) + clusters
    matrix = sparse.csr_array((np.ones(len(users), np.float32), (items, users)))
    first_factor = compute_item_factors(SparsityPattern(matrix), matrix.data, skip_count=1)[:, 0]
    assert abs(np.corrcoef(first_factor, np.arange(item_count) % 2)[0, 1]) > 0.65
