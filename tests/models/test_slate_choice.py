"""The slate choice model against brute force, and its fit to slates from known distributions."""

from itertools import product

import numpy as np
import pytest
import torch

from recsimu.data.slate_sizes import compute_size_factors
from recsimu.models.slate_choice import SlateChoiceModel
from recsimu.training.slate_choice_fit import SlateExamples, fit_choice_model


@pytest.mark.parametrize("seed", range(8))
def test_marginals_and_samples_match_an_enumeration_of_subsets(seed):
    rng = np.random.default_rng(seed)
    size = rng.integers(1, 6)
    count_logits = rng.normal(size=rng.integers(2, 7))
    logits = rng.normal(size=size)
    is_eligible = rng.random(size) < 0.8
    normalization = rng.random()
    zeros = torch.zeros(1).double()
    model = SlateChoiceModel(zeros + 1, zeros, zeros + normalization, zeros, zeros, torch.tensor(count_logits), zeros)
    subsets = np.array(list(product([False, True], repeat=size)))
    counts = subsets.sum(1)
    products = np.where(subsets, np.exp(logits) * is_eligible, 1).prod(1)
    nest_totals = np.bincount(counts, products).clip(min=1e-30)
    expected = np.pad(np.exp(count_logits), (0, size))[counts] * products * nest_totals[counts] ** -normalization
    expected /= expected.sum()

    noise = torch.tensor(rng.random((size, 20_000), np.float32))
    distribution = model.build_distribution(
        torch.tensor(logits)[:, None].expand_as(noise), zeros, torch.tensor([size]), torch.tensor(is_eligible)[:, None]
    )
    assert distribution.compute_marginals()[:, 0].numpy() == pytest.approx(expected @ subsets)
    codes = 2 ** np.arange(size)[::-1] @ distribution.sample_positives(noise).numpy()
    frequencies = np.bincount(codes, minlength=len(subsets)) / len(codes)
    assert frequencies == pytest.approx(expected, abs=0.015)
    assert not frequencies[expected == 0].any()


def fit_to_clicks(logits, is_clicked):
    """Both arguments are (slates, size)."""
    slate_count, size = logits.shape
    examples = SlateExamples(
        logits=torch.tensor(logits.ravel()),
        user_logits=torch.zeros(logits.size).double(),
        is_positive=torch.tensor(is_clicked.ravel()),
        slots=np.tile(np.arange(size), slate_count),
    )
    return fit_choice_model(examples, size, size, max_positive_count=2 * is_clicked.sum(1).max() - 1)


def test_independent_clicks_give_no_model():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1.5, 1, (4000, 5))
    assert fit_to_clicks(logits, logits + rng.logistic(size=logits.shape) > 0) is None


def test_a_multinomial_logit_is_recovered():
    rng = np.random.default_rng(0)
    logits = rng.normal(-2, 1, (6000, 5))
    utilities = np.pad(logits, ((0, 0), (0, 1))) + rng.gumbel(size=(6000, 6))
    model = fit_to_clicks(logits, utilities.argmax(1)[:, None] == np.arange(5))
    marginals = model.predict_ragged(torch.zeros(5).double(), torch.zeros(5), np.arange(5))
    assert marginals.numpy() == pytest.approx(1 / 6, abs=0.025)
    assert float(model.diversion_ratio) == pytest.approx(0.42, abs=0.08)


def test_several_clicks_whose_number_ignores_the_items_are_fully_diverted():
    rng = np.random.default_rng(0)
    logits = rng.normal(-1.5, 1, (4000, 8))
    ranks = (-logits - rng.gumbel(size=logits.shape)).argsort(1).argsort(1)
    model = fit_to_clicks(logits, ranks < rng.poisson(1.2, (4000, 1)))
    assert float(model.diversion_ratio) == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(("exponent", "slate_size"), [(0, 5), (0.5, 12), (1, 30)])
def test_size_factors_rescale_every_size_to_the_simulated_one(exponent, slate_size):
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 60, 20_000)
    counts = rng.poisson(0.5 * sizes**exponent)
    factors, relative_error = compute_size_factors(counts, sizes, slate_size)
    assert 0 < relative_error < 0.06
    for is_selected in (sizes < 8, sizes >= 32):
        assert (factors * counts)[is_selected].mean() == pytest.approx(
            0.5 * slate_size**exponent, rel=3 * relative_error
        )
