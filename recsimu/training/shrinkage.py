"""Shrinkage of the item effects that out-of-bag events do not confirm.

Every policy's gain comes from item effects, and on a log with little signal the networks fit them to noise. Each
ensemble member excludes some users from training. A regression of their labels on the member's item effects gives a
calibration slope, which is near 1 for real effects and near 0 for noise.
"""

import copy
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recsimu.data.log import SESSION_CENSORED, SESSION_ENDED
from recsimu.models.base import Discriminator
from recsimu.models.gan import RecSimu
from recsimu.models.session_end import SessionEndModel
from recsimu.training.batches import Batch
from recsimu.training.logistic import fit_logistic_regression

REFERENCE_ITEM_COUNT = 3
"""The number of random items against which the effect of the logged item is measured."""
FULL_SCALE_SLOPE = 0.5
"""From this slope on, nothing is shrunk: single members are overconfident even where their mean is calibrated."""
SIGNIFICANCE_Z = 3.0
"""Higher than usual, because members share events and the standard error ignores that."""
PRIOR_STD = 10.0

type ItemScales = dict[Discriminator | SessionEndModel, float]


class FrozenWeights(NamedTuple):
    """Entries of a parameter that must keep their values while the others are trained."""

    parameter: Tensor
    mask: Tensor
    values: Tensor

    @torch.no_grad()
    def restore_values(self) -> None:
        self.parameter[self.mask] = self.values


@torch.no_grad()
def estimate_item_scales(model: RecSimu, batches: Sequence[Batch], bagging_mask: Tensor) -> ItemScales:
    """Return the scale of the discriminator, and of the session-end model if there is one.

    `bagging_mask`, `(members, users)`, is 0 where a member did not train on a user.
    """
    feedback_probabilities, session_end_probabilities = [], []
    for batch in batches:
        # Batches are shuffled, so the item of a neighboring event is a random logged item.
        items = torch.stack([batch.item.roll(shift) for shift in range(1 + REFERENCE_ITEM_COUNT)])
        candidates = batch.state_batch.compute_candidate_features(items)
        feedback_probabilities.append(batch.predict_proba(model.discriminator, candidates))
        if model.session_end is not None:
            logits = model.session_end(batch.state_batch, candidates, batch.session_step)
            session_end_probabilities.append(logits.gather(1, batch.feedback.expand_as(logits[:, :1])).sigmoid())

    is_out_of_bag = bagging_mask[:, None, torch.cat([batch.user for batch in batches])] == 0
    feedback = torch.cat([batch.feedback for batch in batches])
    tail_probabilities = torch.cat(feedback_probabilities, 3).flip(1).cumsum(1).flip(1)
    # P(feedback > k | feedback ≥ k)
    level_probabilities = tail_probabilities[:, 1:] / tail_probabilities[:, :-1].clamp(min=1e-12)
    levels = torch.arange(level_probabilities.shape[1], device=feedback.device)[:, None]
    scales: ItemScales = {
        model.discriminator: estimate_item_scale(
            level_probabilities, labels=feedback > levels, mask=(feedback >= levels) & is_out_of_bag
        )
    }
    if model.session_end is not None:
        session_ended = torch.cat([batch.session_ended for batch in batches if batch.session_ended is not None])[None]
        scales[model.session_end] = estimate_item_scale(
            torch.cat(session_end_probabilities, 3),
            labels=session_ended == SESSION_ENDED,
            mask=(session_ended != SESSION_CENSORED) & is_out_of_bag,
        )
    return scales


@torch.no_grad()
def apply_item_scales(scales: ItemScales) -> list[FrozenWeights]:
    """Scale the item effects of each network in place, and return the weights that hold those effects."""
    frozen_weights = []
    for network, scale in scales.items():
        # The weights of item effects are those that a scale of 0 changes.
        zeroed_network = copy.deepcopy(network)
        zeroed_network.scale_item_effects(0.0)
        parameters = list(network.parameters())
        masks = [weights != zeroed for weights, zeroed in zip(parameters, zeroed_network.parameters(), strict=True)]
        network.scale_item_effects(scale)
        for parameter, mask in zip(parameters, masks, strict=True):
            frozen_weights.append(FrozenWeights(parameter, mask, parameter[mask]))
    return frozen_weights


def estimate_item_scale(probabilities: Tensor, labels: Tensor, mask: Tensor) -> float:
    """Return the factor, from 0 to 1, by which item effects should be multiplied.

    Args:
        probabilities: `(members, outputs, candidates, events)`, for the logged item and then for random items.
        labels: `(outputs, events)`.
        mask: `(members, outputs, events)`, true for the known labels that a member did not train on.
    """
    if not mask.any():
        return 1.0
    logits = probabilities.logit(1e-6)
    # The logged item is part of the mean, so that the noise of the reference is not mistaken for a user effect.
    reference_logits = logits.mean(2)
    slope, standard_error = fit_calibration_slope(logits[:, :, 0] - reference_logits, reference_logits, labels, mask)
    if slope <= SIGNIFICANCE_Z * standard_error:
        return 0.0
    slope *= 1 - (SIGNIFICANCE_Z * standard_error / slope) ** 2  # The positive-part James-Stein estimate.
    # The scale equals the slope near 0, where the effects are noise, and is continuous at FULL_SCALE_SLOPE.
    return min(slope + (1 - FULL_SCALE_SLOPE) * (slope / FULL_SCALE_SLOPE) ** 4, 1.0)


def fit_calibration_slope(
    effects: Tensor, reference_logits: Tensor, labels: Tensor, mask: Tensor
) -> tuple[float, float]:
    """Return the coefficient of `effects`, and its standard error, in a logistic regression with `reference_logits`."""
    output_indices = mask.nonzero()[:, 1]
    intercepts = torch.eye(mask.shape[1], device=mask.device)[output_indices]
    design = torch.column_stack([effects[mask], reference_logits[mask], intercepts]).double()
    fit = fit_logistic_regression(design, labels.expand_as(mask)[mask].double(), PRIOR_STD)
    return float(fit.coefficients[0]), float(fit.covariance[0, 0].sqrt())
