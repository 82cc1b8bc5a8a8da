"""The losses on validation events, from which the hyperparameter search takes its objective."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from recsimu.models.base import NegativeSampler
from recsimu.models.gan import RecSimu, create_torch_generator
from recsimu.training import losses
from recsimu.training.batches import Batch

GENERATOR_WEIGHT = 0.01
"""The weight of the generator's loss in the objective."""
VALIDATION_SAMPLE_COUNT = 512
"""The size of the item sample for the generator's normalizer."""
MAX_GENERATOR_EVENTS = 4096
"""The generator's loss costs the most and weighs the least, so it is measured on at most about this many events."""


@dataclass(frozen=True)
class ValidationScore:
    """Mean losses on validation events."""

    feedback_loss: float
    """The cross-entropy of the ensemble's mean prediction."""
    generator_loss: float
    """L_G_sup"""
    random_loss: float | None = None
    """The cross-entropy on random events, after the selection correction."""
    random_weight: float = 0.0
    """The weight that `random_loss` takes from `feedback_loss`."""

    @property
    def objective(self) -> float:
        response_loss = (1 - self.random_weight) * self.feedback_loss + self.random_weight * (self.random_loss or 0.0)
        return response_loss + GENERATOR_WEIGHT * self.generator_loss


@torch.no_grad()
def compute_validation_score(
    model: RecSimu, batches: Sequence[Batch], negative_sampler: NegativeSampler, ensemble_size: int
) -> ValidationScore:
    # A fixed seed gives every round and every trial the same item samples.
    random = create_torch_generator(negative_sampler.probabilities, 0)
    stride = math.ceil(sum(map(len, batches)) / MAX_GENERATOR_EVENTS)
    feedback_losses, generator_losses = [], []
    for batch in batches:
        probabilities = batch.predict_proba(model.discriminator, batch.compute_logged_candidates())[:, :, 0]
        feedback_losses.append(estimate_ensemble_loss(probabilities, batch.feedback, ensemble_size))
        sampled_items = negative_sampler(VALIDATION_SAMPLE_COUNT, random)
        subset = batch[::stride]
        generator_output = model.generator.forward_train(subset.state_batch, subset.item, sampled_items)
        generator_losses.append(generator_output.supervised_loss)
    return ValidationScore(
        feedback_loss=torch.cat(feedback_losses).mean().item(),
        generator_loss=torch.cat(generator_losses).mean().item(),
    )


def estimate_ensemble_loss(probabilities: Tensor, feedback: Tensor, ensemble_size: int) -> Tensor:
    """Return the `(events,)` loss of `ensemble_size` members, from the `(members, classes, events)` output of fewer.

    The loss of the mean of m members exceeds its limit by a variance term, which is proportional to 1 / m.
    """
    member_count = len(probabilities)
    loss = losses.feedback_loss(probabilities.mean(0, keepdim=True), feedback)[0]
    if member_count in (1, ensemble_size):
        return loss
    variance_term = (losses.feedback_loss(probabilities, feedback).mean(0) - loss) / (1 - 1 / member_count)
    return loss - variance_term * (1 / member_count - 1 / ensemble_size)
