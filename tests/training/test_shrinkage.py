"""The calibration slope of item effects, on labels whose true slope is known."""

import pytest
import torch

from recsimu.training.shrinkage import estimate_item_scale, fit_calibration_slope

EVENT_COUNT = 40_000


def create_examples(true_slope):
    """Return the logits of the logged item and of three reference items, labels, and a mask of all events."""
    random = torch.Generator().manual_seed(0)
    logits = torch.randn(1, 1, 4, EVENT_COUNT, generator=random)
    labels = torch.rand(1, EVENT_COUNT, generator=random) < (true_slope * logits[0, :, 0] - 1).sigmoid()
    return logits, labels, torch.ones(1, 1, EVENT_COUNT, dtype=torch.bool)


def test_the_regression_recovers_the_slope():
    logits, labels, mask = create_examples(true_slope=0.3)
    slope, standard_error = fit_calibration_slope(logits[:, :, 0], logits[:, :, 1], labels, mask)
    assert slope == pytest.approx(0.3, abs=0.03)
    assert standard_error == pytest.approx((0.2 * EVENT_COUNT) ** -0.5, rel=0.1)


@pytest.mark.parametrize(("true_slope", "expected"), [(0.0, 0.0), (0.2, pytest.approx(0.2, abs=0.04)), (0.8, 1.0)])
def test_only_effects_with_a_low_slope_are_shrunk(true_slope, expected):
    logits, labels, mask = create_examples(true_slope)
    assert estimate_item_scale(logits.sigmoid(), labels, mask) == expected


def test_nothing_is_shrunk_without_out_of_bag_events():
    logits, labels, mask = create_examples(true_slope=0.0)
    assert estimate_item_scale(logits.sigmoid(), labels, ~mask) == 1.0
