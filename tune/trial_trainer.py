"""A trial's training, which estimates the final fit at a fraction of its cost, and its objective."""

import math
from dataclasses import replace
from functools import cached_property

import torch

from recsimu.hyperparameters import apply_hyperparameters
from recsimu.models.discriminator import compute_class_probabilities
from recsimu.models.generator import SoftmaxGenerator
from recsimu.models.registry import resolve_model_config
from recsimu.models.selection import ExposureEstimator, compute_logit_shifts
from recsimu.runtime.threads import limit_threads
from recsimu.settings import Settings
from recsimu.training import selection_fit
from recsimu.training.batches import Batch
from recsimu.training.dataset import FOLD_COUNT, MAX_TRAINING_EXAMPLES, RESERVED_FOLD
from recsimu.training.random_batches import RandomEventLoader
from recsimu.training.trainer import MIN_STEPS_PER_EPOCH, DivergenceError, Trainer
from recsimu.training.validation import ValidationScore, estimate_ensemble_loss
from tune.space import WEIGHT_DECAY, get_default_passes
from tune.trial_data import TrialData

TRIAL_MEMBER_COUNT = 2
"""The fewest from which the ensemble's loss can be estimated. A single member prefers too much regularization."""
HALF_WEIGHT_RANDOM_EVENTS = 2000
"""With this many random events, their loss and that of the validation events have the same weight."""


class TrialTrainer(Trainer):
    """Trains on `fold_count` folds of `data`. `settings` are those of the final fit."""

    def __init__(self, data: TrialData, settings: Settings, fold_count: int = FOLD_COUNT) -> None:
        dataset = data.select_folds(fold_count)
        trial_settings = settings
        if data.full_event_count is not None:
            example_count = int(((dataset.fold > 0) & (dataset.fold <= fold_count)).sum())
            trial_settings = scale_settings(settings, example_count, data.full_event_count)
        super().__init__(dataset, trial_settings)
        self.data = data
        self.ensemble_size = settings.members

    def compute_validation_score(self) -> ValidationScore:
        score = super().compute_validation_score()
        if not self._random_batches:
            return score
        event_count = sum(map(len, self._random_batches))
        random_weight = event_count / (event_count + HALF_WEIGHT_RANDOM_EVENTS)
        random_loss = self._compute_random_loss()
        if not math.isfinite(random_loss):
            raise DivergenceError(f"The loss on random events is not finite after round {self.round}.")
        return replace(score, random_loss=random_loss, random_weight=random_weight)

    @limit_threads()
    @torch.no_grad()
    def _compute_random_loss(self) -> float:
        """Return the simulator's loss on the random events, after a selection correction that is fitted to them.

        The correction's few coefficients lower the loss of every trial by about the same amount.
        """
        model = self.model.eval()
        assert isinstance(model.generator, SoftmaxGenerator)
        mean_history_length = float(self.data.dataset.training_lengths.mean())
        estimator = ExposureEstimator(model.generator, self.observer, self.negative_sampler, mean_history_length)
        examples = selection_fit.concatenate_examples(
            selection_fit.describe_batch(batch, model.discriminator, estimator, simulated=True)
            for batch in self._random_batches
        )
        model.train()
        correction = selection_fit.fit_correction(
            examples, strength=0.0, positive_level=self.observer.classes.negative, weigh_users=False
        )
        logits = examples.logits[:, :, None]
        shifts = compute_logit_shifts(correction.coefficients, logits, examples.pair_features[:, None])
        probabilities = compute_class_probabilities((logits + shifts).sigmoid())[:, :, 0]
        return estimate_ensemble_loss(probabilities, examples.feedback, self.ensemble_size).mean().item()

    @cached_property
    def _random_batches(self) -> list[Batch]:
        """Empty unless the objective has random events, and the model has a selection correction."""
        data = self.data
        has_random_events = data.full_event_count is not None and (data.dataset.fold == RESERVED_FOLD).any()
        if not has_random_events or not isinstance(self.model.generator, SoftmaxGenerator):
            return []
        loader = RandomEventLoader(data.dataset, self.observer, self.settings.n, data.sample, data.sample)
        return list(loader.iterate_reserved())


def scale_settings(settings: Settings, example_count: int, full_event_count: int) -> Settings:
    """Return the settings under which `example_count` examples are trained like `full_event_count` under `settings`.

    The number of passes stays that of the full size. The weight decay per pass does too, so it is higher per step.
    """

    def count_steps_per_epoch(event_count: int) -> float:
        return max(min(event_count, MAX_TRAINING_EXAMPLES) / settings.batch_size, MIN_STEPS_PER_EPOCH)

    step_ratio = count_steps_per_epoch(full_event_count) / count_steps_per_epoch(example_count)
    changes = {
        "members": min(settings.members, TRIAL_MEMBER_COUNT),
        "passes": settings.passes or get_default_passes(settings, full_event_count),
        WEIGHT_DECAY: resolve_model_config(settings).training.weight_decay * step_ratio,
    }
    return apply_hyperparameters(settings, changes)
