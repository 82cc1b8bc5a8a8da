"""The numerical parts of the selection model, on synthetic inputs with known answers."""

import numpy as np
import pytest
import torch
from scipy.stats import norm

from recsimu.models.selection import (
    CONSTANT_FEATURE,
    FEATURE_COUNT,
    MILLS_FEATURE,
    build_strength_coefficients,
    compute_inverse_mills_ratio,
    compute_lower_probabilities,
    correct_probabilities,
)
from recsimu.training.logistic import fit_logistic_regression

TRUE_COEFFICIENTS = torch.tensor([-0.5, 1.0, -0.3], dtype=torch.float64)
DISLIKE_SKIP_CLICK_PROBABILITIES = torch.tensor([0.2, 0.4, 0.4]).reshape(1, 3, 1, 1)


def sample_events(event_count, rng, offset=0.0):
    """Return a design whose first column is constant, and labels that follow TRUE_COEFFICIENTS."""
    design = torch.tensor(np.column_stack([np.ones(event_count), rng.normal(size=(event_count, 2))]))
    labels = torch.tensor(rng.random(event_count)) < (offset + design @ TRUE_COEFFICIENTS).sigmoid()
    return design, labels.double()


def build_pair_features(mills_ratio):
    features = torch.zeros(FEATURE_COUNT, 1, 1)
    features[CONSTANT_FEATURE] = 1
    features[MILLS_FEATURE] = mills_ratio
    return features[CONSTANT_FEATURE:]


def test_inverse_mills_ratio_matches_scipy():
    probabilities = np.geomspace(1e-6, 0.9999, 500)
    expected = norm.pdf(norm.ppf(probabilities)) / probabilities
    actual = compute_inverse_mills_ratio(torch.tensor(-np.log(probabilities))).numpy()
    np.testing.assert_allclose(actual[probabilities <= 0.9], expected[probabilities <= 0.9], rtol=0.03)
    np.testing.assert_allclose(actual[probabilities > 0.9], expected[probabilities > 0.9], atol=0.01)


def test_strength_lowers_the_positive_level_and_keeps_the_dislike_probability():
    coefficients = build_strength_coefficients(torch.tensor([0.5]), level_count=2, positive_level=1)
    corrected = correct_probabilities(DISLIKE_SKIP_CLICK_PROBABILITIES, build_pair_features(2.0), coefficients)
    expected_click_probability = 0.8 / (1 + np.exp(0.5 * 2.0))
    expected = [0.2, 0.8 - expected_click_probability, expected_click_probability]
    np.testing.assert_allclose(corrected.ravel(), expected, atol=1e-6)


def test_pair_with_zero_features_keeps_its_probabilities():
    features = torch.zeros_like(build_pair_features(2.0))
    corrected = correct_probabilities(DISLIKE_SKIP_CLICK_PROBABILITIES, features, torch.ones(1, 2, FEATURE_COUNT))
    np.testing.assert_allclose(corrected, DISLIKE_SKIP_CLICK_PROBABILITIES, atol=1e-6)


def test_lower_bound_adds_independent_directions_in_quadrature():
    uncertainty = build_strength_coefficients(torch.tensor([0.3, -0.4]), level_count=2, positive_level=1)
    lower = compute_lower_probabilities(DISLIKE_SKIP_CLICK_PROBABILITIES, build_pair_features(1.0), uncertainty)
    assert lower[0, 2].item() == pytest.approx(0.8 / (1 + np.exp(0.5)), abs=1e-6)


@pytest.mark.parametrize("prior_mean", [0.0, 8.0])
def test_logistic_regression_recovers_known_coefficients(prior_mean):
    rng = np.random.default_rng(0)
    offset = torch.tensor(rng.normal(1, 1, 20_000))
    design, labels = sample_events(20_000, rng, offset)
    fit = fit_logistic_regression(design, labels, prior_std=10.0, prior_mean=prior_mean, offset=offset)
    np.testing.assert_allclose(fit.coefficients, TRUE_COEFFICIENTS, atol=0.06)


def test_logistic_regression_without_events_returns_the_prior():
    design, labels = sample_events(0, np.random.default_rng(0))
    fit = fit_logistic_regression(design, labels, prior_std=0.5, prior_mean=2.0)
    np.testing.assert_allclose(fit.coefficients, 2)
    np.testing.assert_allclose(fit.covariance, 0.25 * np.eye(3))


@pytest.mark.parametrize(
    ("copy_count", "uses_clusters", "expected_coverage"),
    # Four copies of each event halve the unclustered standard error, so 1.96 of them cover 67%.
    [(1, False, 0.95), (4, True, 0.95), (4, False, 0.67)],
)
def test_logistic_covariance_has_the_expected_coverage(copy_count, uses_clusters, expected_coverage):
    rng = np.random.default_rng(0)
    clusters = torch.arange(300).repeat(copy_count)
    is_covered = []
    for _ in range(300):
        design, labels = sample_events(300, rng)
        fit = fit_logistic_regression(
            design[clusters], labels[clusters], prior_std=10.0, clusters=clusters if uses_clusters else None
        )
        is_covered.append((fit.coefficients - TRUE_COEFFICIENTS).abs() < 1.96 * fit.covariance.diag().sqrt())
    assert np.mean(is_covered) == pytest.approx(expected_coverage, abs=0.035)
