"""Fitting the outcome model, after the response model and on the same cross-fitted batches."""

import math
from collections.abc import Iterable, Iterator
from itertools import islice, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, one_hot

from recsimu.data.outcomes import compute_class_means
from recsimu.features.outcome_history import OutcomeHistory
from recsimu.models.outcome_model import MAGNITUDE, OCCURRENCE, OutcomeConfig, OutcomeModel
from recsimu.training.batches import LEAKAGE_GAP, Batch
from recsimu.training.dataset import FOLD_COUNT, RESERVED_FOLD, Dataset
from recsimu.training.logistic import fit_logistic_regression
from recsimu.training.trainer import Trainer

LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.2
PASS_FRACTION = 0.7
"""Of the response model's passes."""
STEPS_PER_BATCH = 8
"""The outcome histories of a batch's users are summarized once, for this many steps."""
HISTORY_MODE_PROBABILITIES = (0.5, 0.3, 0.2)
"""Of an example that has the user's earlier outcomes, as in `predict`; all others, as in an episode; or none, as in a
policy."""
CALIBRATION_EXAMPLE_COUNT = 65_536
CALIBRATION_ITERATIONS = 8
SCALE_PRIOR_STD = 0.3
SELECTION_PRIOR_STD = 0.15
MAX_LOGIT = 30.0
POISSON_SCALE = 1e4


class OutcomeExamples(NamedTuple):
    """Predicted events. The last dimension of every tensor is the events."""

    outputs: Tensor
    """`(members, parts, classes, outcomes, 1, events)`"""
    values: Tensor
    """`(outcomes, events)`, with NaN for a missing value."""
    feedback: Tensor
    user: Tensor

    def select_logged_class(self) -> Tensor:
        """Return the `(members, parts, outcomes, events)` outputs for each event's own class."""
        outputs = self.outputs[..., 0, :]
        return outputs.gather(2, self.feedback.expand(*outputs.shape[:2], 1, *outputs.shape[3:]))[:, :, 0]


def fit_outcome_model(trainer: Trainer) -> OutcomeModel | None:
    """Return a frozen model with the members and the bagging of `trainer`, or None if its log has no outcomes."""
    dataset = trainer.batches.dataset
    if dataset.vocabulary.outcomes is None:
        return None
    member_count = len(trainer.bagging_mask)
    model = OutcomeModel(
        trainer.observer, dataset.vocabulary.outcomes, member_count, OutcomeConfig(), trainer.settings.seed
    )
    rates, means = _compute_class_statistics(dataset, model.offsets)
    is_amount = ~torch.tensor(dataset.vocabulary.outcomes.is_flag, device=rates.device)
    model.offsets[OCCURRENCE] = rates.logit().clamp(-MAX_LOGIT, MAX_LOGIT)
    model.offsets[MAGNITUDE] = torch.where(is_amount & (rates > 0), (means / rates).log(), 0.0)
    # An outcome that a class determines, and the magnitude of a flag, stay constant.
    model.scales[OCCURRENCE] = (rates > 0) & (rates < 1)
    model.scales[MAGNITUDE] = is_amount & (rates > 0)

    batches = _iterate_batches(trainer, model)
    _train_network(model, trainer, batches)
    model.requires_grad_(False)
    example_count = min(CALIBRATION_EXAMPLE_COUNT, trainer.batches.examples)
    calibration_batches = list(islice(batches, math.ceil(example_count / trainer.batch_size)))
    model.mean_profile.copy_(torch.cat([batch.profile for batch, _ in calibration_batches], 1).mean(1))
    _shrink_outputs(model, _predict_batches(model, calibration_batches), is_out_of_bag=1 - trainer.bagging_mask)
    _match_class_means(model, _predict_batches(model, calibration_batches), rates, means)
    _fit_magnitude_ratios(model, _predict_batches(model, calibration_batches))
    return model


def predict_as_simulator(model: OutcomeModel, dataset: Dataset, batches: Iterable[Batch]) -> OutcomeExamples:
    """Predict each event from all of its user's other outcomes."""
    return _predict_batches(model, ((batch, _summarize_histories(model, dataset, batch)[1]) for batch in batches))


def fit_outcome_selection(model: OutcomeModel, examples: OutcomeExamples, mills_ratios: Tensor) -> None:
    """Set `model.selection_coefficients` to their posterior mode, given random `examples`."""
    outputs = examples.select_logged_class().mean(0)
    class_indicators = one_hot(examples.feedback, model.offsets.shape[1])
    for part, outcome in product(range(len(outputs)), range(len(examples.values))):
        is_free = model.scales[part, :, outcome] > 0
        design = class_indicators * is_free * mills_ratios[:, None]
        model.selection_coefficients[part, :, outcome] = _fit_regression(
            part, outputs[part, outcome], examples.values[outcome], design, SELECTION_PRIOR_STD
        )


def _compute_class_statistics(dataset: Dataset, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `(classes, outcomes)` rates of a value above 0, and the means, over the events that are trained on."""
    assert dataset.histories.outcomes is not None
    is_trained = dataset.fold > RESERVED_FOLD
    values = dataset.histories.outcomes[is_trained]
    rates, means = (
        like.new_tensor(compute_class_means(terms, dataset.histories.feedback[is_trained], like.shape[1]))
        for terms in (np.sign(values), values)
    )
    return rates, means


def _summarize_histories(model: OutcomeModel, dataset: Dataset, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
    """Return the features of each event's earlier outcomes, and of all outcomes outside its leakage gap."""
    assert batch.position is not None
    users, indices = np.unique(batch.user.cpu().numpy(), return_inverse=True)
    histories = dataset.histories.select_users(users, dataset.training_lengths[users])
    history = OutcomeHistory(histories, dataset.vocabulary, model.config.history)
    positions = np.minimum(batch.position.cpu().numpy(), histories.lengths[indices])
    gap_length = dataset.log_statistics.slate_size + LEAKAGE_GAP
    return history.summarize_earlier_events(indices, positions), history.summarize_all_events(
        indices, positions, gap_length
    )


def _iterate_batches(trainer: Trainer, model: OutcomeModel) -> Iterator[tuple[Batch, np.ndarray]]:
    """Yield training batches indefinitely, each with its `(features, events)` outcome history."""
    loader = trainer.batches
    size = trainer.batch_size
    step_count = min(max(loader.examples // (FOLD_COUNT * size), 1), STEPS_PER_BATCH)
    for batch in loader.iterate_training(step_count * size):
        modes = loader.rng.choice(len(HISTORY_MODE_PROBABILITIES), len(batch), p=HISTORY_MODE_PROBABILITIES)
        features = np.choose(modes, [*_summarize_histories(model, loader.dataset, batch), np.float32(0)])
        for start in range(0, len(batch), size):
            yield batch[start : start + size], features[:, start : start + size]


def _predict_batch(model: OutcomeModel, batch: Batch, history_features: np.ndarray) -> OutcomeExamples:
    assert batch.outcomes is not None
    embeddings = batch.state_batch.observer.lookup_embeddings(batch.item[None])
    outputs = model(model.embed_users(batch.profile, history_features), batch.state_batch.context, embeddings)
    return OutcomeExamples(outputs, batch.outcomes, batch.feedback, batch.user)


def _predict_batches(model: OutcomeModel, batches: Iterable[tuple[Batch, np.ndarray]]) -> OutcomeExamples:
    parts = [_predict_batch(model, batch, features) for batch, features in batches]
    return OutcomeExamples(*(torch.cat(tensors, -1) for tensors in zip(*parts, strict=True)))


def _train_network(model: OutcomeModel, trainer: Trainer, batches: Iterator[tuple[Batch, np.ndarray]]) -> None:
    step_count = math.ceil(PASS_FRACTION * trainer.rounds * trainer.steps_per_round)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, step_count)
    for batch, history_features in islice(batches, step_count):
        examples = _predict_batch(model, batch, history_features)
        losses = compute_hurdle_loss(examples.select_logged_class(), examples.values).sum(1)
        (losses * trainer.bagging_mask.index_select(1, batch.user)).mean(1).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def compute_hurdle_loss(outputs: Tensor, values: Tensor) -> Tensor:
    """Map `(members, parts, outcomes, events)` outputs to `(members, outcomes, events)` losses; 0 for a missing value.

    The magnitude has the Gamma deviance. Unlike a loss on logarithms, its minimum is at the mean for any distribution.
    """
    logits, log_magnitudes = outputs.unbind(1)
    is_nonzero = (values > 0).float()
    occurrence_loss = binary_cross_entropy_with_logits(logits, is_nonzero.expand_as(logits), reduction="none")
    magnitude_loss = values.nan_to_num() * (-log_magnitudes.clamp(min=-MAX_LOGIT)).exp() + is_nonzero * log_magnitudes
    return occurrence_loss * ~values.isnan() + magnitude_loss


def _fit_regression(part: int, outputs: Tensor, values: Tensor, design: Tensor, prior_std: Tensor | float) -> Tensor:
    """Return the coefficients of `(events, features)` `design` that best correct the `(events,)` `outputs`."""
    is_used = values >= 0 if part == OCCURRENCE else values > 0
    outputs, values, design = (tensor[is_used].double() for tensor in (outputs, values, design))
    if part == OCCURRENCE or not len(values):
        return fit_logistic_regression(design, values.sign(), prior_std, offset=outputs).coefficients
    # A quasi-Poisson regression, which preserves the total. It is the limit of a logistic one for rare events.
    magnitudes = outputs.exp()
    scale = POISSON_SCALE * magnitudes.mean()
    dispersion = ((values - magnitudes).square().sum() + magnitudes.mean().square()) / magnitudes.sum()
    return fit_logistic_regression(
        design, values / scale, prior_std, offset=outputs - scale.log(), weights=scale / dispersion
    ).coefficients


def _shrink_outputs(model: OutcomeModel, examples: OutcomeExamples, is_out_of_bag: Tensor) -> None:
    """Scale each output by its calibration slope on the members' out-of-bag users, if that is below 1."""
    members, events = is_out_of_bag.index_select(1, examples.user).nonzero(as_tuple=True)
    outputs = examples.select_logged_class()[members, :, :, events]
    feedback = examples.feedback[events]
    class_indicators = one_hot(feedback, model.offsets.shape[1])
    prior_stds = outputs.new_tensor([SCALE_PRIOR_STD] + [1.0] * class_indicators.shape[1])
    for part, outcome in product(range(outputs.shape[1]), range(outputs.shape[2])):
        part_outputs = outputs[:, part, outcome]
        design = torch.column_stack([part_outputs - model.offsets[part, feedback, outcome], class_indicators])
        slope_change = _fit_regression(part, part_outputs, examples.values[outcome, events], design, prior_stds)[0]
        model.scales[part, :, outcome] *= (1 + slope_change).clamp(0, 1)


def _match_class_means(model: OutcomeModel, examples: OutcomeExamples, rates: Tensor, means: Tensor) -> None:
    """Shift the outputs so that their mean predictions are the `(classes, outcomes)` `rates` and `means`.

    Those are from all training events, so a rare flag or a long tail does not add the noise of `examples`.
    """
    outputs = examples.select_logged_class()
    weights = one_hot(examples.feedback, len(rates)).T[:, None] * ~examples.values.isnan()
    is_free = (model.scales > 0) & weights.any(2)
    weights = weights / weights.sum(2, keepdim=True).clamp(min=1)
    shifts = torch.zeros_like(model.offsets)
    for _ in range(CALIBRATION_ITERATIONS):
        logits, log_magnitudes = (outputs + shifts[:, examples.feedback].transpose(1, 2)).unbind(1)
        predicted_rates = (weights * logits.sigmoid().mean(0)).sum(2)
        predicted_means = (weights * (logits.sigmoid() * log_magnitudes.exp()).mean(0)).sum(2)
        errors = [rates.logit() - predicted_rates.logit(), (means / rates * predicted_rates / predicted_means).log()]
        shifts += torch.where(is_free, torch.stack(errors), 0.0).nan_to_num(0.0, 0.0, 0.0)
    model.offsets += shifts


def _fit_magnitude_ratios(model: OutcomeModel, examples: OutcomeExamples) -> None:
    """Set each ratio to the mean of one of equally large groups of the sorted residual ratios."""
    magnitudes = examples.select_logged_class()[:, MAGNITUDE].exp().mean(0)
    ratios = (examples.values / magnitudes).cpu().numpy()
    feedback = examples.feedback.cpu().numpy()
    for class_index, outcome in np.ndindex(model.offsets.shape[1:]):
        sample = np.sort(ratios[outcome, (feedback == class_index) & (ratios[outcome] > 0)])
        if len(sample):
            bounds = np.linspace(0, len(sample), model.config.quantile_count + 1)
            sums = np.diff(np.interp(bounds, np.arange(len(sample) + 1), np.append(0, sample.astype(float).cumsum())))
            model.magnitude_ratios[class_index, outcome] = magnitudes.new_tensor(sums / sums.mean())
