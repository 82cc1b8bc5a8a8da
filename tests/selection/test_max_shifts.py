"""The correction does not extrapolate to an increase that the random events do not show."""

import pytest
import torch

from recsimu.models.selection import CONSTANT_FEATURE, FEATURE_COUNT, MILLS_FEATURE, Correction, correct_probabilities
from recsimu.training.selection_fit import Examples, compute_max_shifts, cross_fit_logits


def build_features(mills_ratios):
    features = torch.zeros(FEATURE_COUNT - 1, len(mills_ratios))
    features[CONSTANT_FEATURE - 1] = 1
    features[MILLS_FEATURE - 1] = mills_ratios
    return features


@pytest.mark.parametrize(("intercept", "expected_max_shift"), [(1.5, 0.0), (2.3, 0.29)])
def test_a_popular_item_is_raised_no_more_than_the_sampled_rare_ones(intercept, expected_max_shift):
    coefficients = torch.zeros(1, 1, FEATURE_COUNT)
    coefficients[..., CONSTANT_FEATURE] = intercept
    coefficients[..., MILLS_FEATURE] = -0.5
    users = torch.arange(101)
    examples = Examples(torch.zeros(1, 1, 101), build_features(torch.linspace(4, 6, 101)), users % 2, users)
    max_shifts = compute_max_shifts(examples, Correction(coefficients, coefficients))
    assert max_shifts == pytest.approx((expected_max_shift,), abs=1e-4)

    features = build_features(torch.tensor([1.0, 5.0]))[:, None]
    corrected = correct_probabilities(torch.full((1, 2, 1, 2), 0.5), features, coefficients, max_shifts)
    expected_shifts = torch.tensor([expected_max_shift, intercept - 2.5])
    torch.testing.assert_close(corrected[0, 1, 0], expected_shifts.sigmoid(), atol=1e-4, rtol=0)


def test_cross_fitted_logits_are_limited_too():
    mills_ratios = torch.cat([torch.linspace(4, 6, 5000), torch.tensor([0.0])])
    noise = torch.rand(len(mills_ratios), generator=torch.Generator().manual_seed(0))
    feedback = (noise < (1.5 - 0.5 * mills_ratios).sigmoid()).long()
    examples = Examples(torch.zeros(1, 1, 5001), build_features(mills_ratios), feedback, torch.arange(5001))
    logits = cross_fit_logits(examples, strength=0.45, positive_level=0)[0, 0]
    assert logits[-1] == 0
    assert logits[:-1].mean() == pytest.approx(-1, abs=0.1)
