"""Measuring the `ErrorModel` on events that the item tables were not fitted to."""

import torch
from torch import Tensor

from recsimu.models.selection import CONSTANT_FEATURE
from recsimu.training.selection_fit import Examples

GROUP_COUNT = 10
MAX_UNLEARNED_FRACTION = 0.5


def measure_calibration_errors(examples: Examples, predicted: Tensor, observed: Tensor) -> Tensor:
    """Return the root mean square error of the mean prediction over deciles, for the worst of several orderings.

    `predicted` and `observed` are `(rewards, events)`, and the result is `(rewards,)`.

    Policies differ in the predicted reward, exposure, popularity and logged rate of their items, so the events are
    ordered by each. Sampling noise is not subtracted: what the events cannot exclude counts as error.
    """
    residuals = observed - predicted
    errors = []
    for values in (predicted, *examples.pair_features[CONSTANT_FEATURE:]):
        groups = residuals.gather(1, values.argsort(stable=True).expand_as(residuals)).tensor_split(GROUP_COUNT, 1)
        errors.append(torch.stack([group.mean(1) for group in groups if group.numel()]).square().mean(0).sqrt())
    return torch.stack(errors).amax(0)


def measure_unlearned_fraction(rewards_from_all_events: Tensor, rewards_from_earlier_events: Tensor) -> float:
    """Return `ErrorModel.unlearned_fraction`. What a doubling of the events adds approximates what all further add."""
    added_variance = (rewards_from_all_events - rewards_from_earlier_events).var()
    return min(float(added_variance / rewards_from_all_events.var().clamp(min=1e-12)), MAX_UNLEARNED_FRACTION)
