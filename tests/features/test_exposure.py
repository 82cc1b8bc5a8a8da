"""The exposure model's hand-derived gradients, its negative sampling and its fit."""

import threading
from concurrent.futures import CancelledError

import numpy as np
import pytest
import torch
from scipy import sparse

from recsimu.features import exposure
from recsimu.features.exposure import (
    BIAS_COLUMN,
    PRIOR_PRECISION,
    ExposureParameters,
    ImpressionCounts,
    compute_gradients,
    fit_exposure,
    sample_negative_blocks,
)


def compute_loss(parameters, counts, pair_weights):
    """The negative log posterior from dense `(items, users)` matrices, up to a constant."""
    item_vectors, user_vectors, log_floor, log_popularity = parameters
    rates_above_floor = log_popularity.exp()[:, None] * (item_vectors @ user_vectors.T).sigmoid()
    expected_counts = counts.sum(0) * (log_floor.exp() + pair_weights * rates_above_floor)
    log_likelihood = (counts * (log_floor.exp() + rates_above_floor).log() - expected_counts).sum()
    user_biases = user_vectors[:, BIAS_COLUMN]
    squared_norm = item_vectors.square().sum() + user_vectors[:, :BIAS_COLUMN].square().sum()
    return PRIOR_PRECISION / 2 * (squared_norm + (user_biases - user_biases.mean()).square().sum()) - log_likelihood


def compute_pair_weights(blocks, shape):
    pair_weights = torch.zeros(shape, dtype=torch.float64)
    for block in blocks:
        pair_weights[block.items[:, :, None], block.users[:, None]] += block.weight
    return pair_weights


@pytest.mark.parametrize(
    ("item_count", "user_count", "pair_chunk_size"),
    [(20, 15, 1 << 18), (801, 100, 1 << 18), (801, 100, 3000)],
    ids=["all pairs", "sampled", "sampled in chunks"],
)
def test_gradients_equal_autograd(monkeypatch, item_count, user_count, pair_chunk_size):
    monkeypatch.setattr(exposure, "PAIR_CHUNK_SIZE", pair_chunk_size)
    generator = torch.Generator().manual_seed(0)
    counts = torch.poisson(torch.full((item_count, user_count), 0.3), generator)
    parameters = ExposureParameters(
        item_vectors=torch.randn(item_count, 5, generator=generator),
        user_vectors=torch.randn(user_count, 5, generator=generator),
        log_floor=torch.tensor(-6.0),
        log_popularity=torch.randn(item_count, generator=generator) - 5,
    )
    parameters.item_vectors[:, BIAS_COLUMN] = 1
    blocks = list(sample_negative_blocks(item_count, user_count, generator))
    pair_weights = compute_pair_weights(blocks, counts.shape)
    assert pair_weights.sum().item() == pytest.approx(item_count * user_count)

    leaves = [parameter.double().requires_grad_() for parameter in parameters]
    expected = ExposureParameters(*torch.autograd.grad(compute_loss(leaves, counts.double(), pair_weights), leaves))
    # The constant column is not trained.
    expected.item_vectors[:, BIAS_COLUMN] = 0
    actual = compute_gradients(parameters, ImpressionCounts(sparse.csr_array(counts.numpy())), blocks)
    torch.testing.assert_close(actual._asdict(), expected._asdict(), check_dtype=False, atol=1e-3, rtol=1e-4)


def test_logits_generalize_to_unlogged_items_of_the_users_cluster():
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(200), 20)
    items = 2 * rng.integers(50, size=len(users)) + users % 2
    model = fit_exposure(users, items, user_count=200, item_count=100)

    all_items, all_users = np.indices((100, 200))
    logits = model.compute_logits(np.arange(200), all_items)
    is_unlogged = np.ones(logits.shape, bool)
    is_unlogged[items, users] = False
    is_same_cluster = all_items % 2 == all_users % 2
    assert np.median(logits[is_unlogged & is_same_cluster]) > np.quantile(logits[~is_same_cluster], 0.9)

    new_item_logits = model.with_new_items(1).compute_logits(np.arange(200), np.full((1, 200), 100))
    np.testing.assert_array_equal(new_item_logits[0], model.users[:, BIAS_COLUMN])


def test_a_cancelled_fit_stops():
    cancelled = threading.Event()
    cancelled.set()
    with pytest.raises(CancelledError):
        fit_exposure(np.arange(50), np.arange(50), user_count=50, item_count=50, cancelled=cancelled)
