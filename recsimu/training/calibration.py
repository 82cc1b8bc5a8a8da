"""What is estimated after training, from the finished networks' out-of-sample predictions."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from recsimu.data.log import Log
from recsimu.models.bundle import ModelBundle
from recsimu.models.discriminator import compute_class_probabilities
from recsimu.models.error_model import ErrorModel
from recsimu.models.gan import create_torch_generator
from recsimu.models.generator import SoftmaxGenerator
from recsimu.models.outcome_model import compute_expected_metrics, get_mills_ratios
from recsimu.models.selection import ExposureEstimator, SelectionModel
from recsimu.training import error_fit, outcome_fit, selection_fit
from recsimu.training.batches import Batch, BatchLoader
from recsimu.training.outcome_fit import OutcomeExamples
from recsimu.training.random_batches import RandomEventLoader, StartPointSampler
from recsimu.training.selection_fit import Examples

LOGGED_EXAMPLE_COUNT = 40_000
LOGGED_BATCH_COUNT = 8
HYPOTHETICAL_BATCH_COUNT = 2


@torch.no_grad()
def calibrate_bundle(
    bundle: ModelBundle, loader: BatchLoader, training_log: Log, full_log: Log, sample_start_points: StartPointSampler
) -> ModelBundle:
    """Return `bundle` with its selection model and its error model. See `RandomEventLoader` for the arguments."""
    generator = bundle.model.generator
    if not isinstance(generator, SoftmaxGenerator):
        return bundle
    positive_level = bundle.vocabulary.classes.negative
    mean_history_length = training_log.events / training_log.users
    estimator = ExposureEstimator(generator, bundle.observer, bundle.negative_sampler, mean_history_length)

    def describe_batches(batches: Sequence[Batch], *, simulated: bool) -> Examples:
        return selection_fit.concatenate_examples(
            selection_fit.describe_batch(batch, bundle.model.discriminator, estimator, simulated=simulated)
            for batch in batches
        )

    def predict_outcomes(batches: Sequence[Batch]) -> OutcomeExamples | None:
        model = bundle.outcome_model
        return None if model is None else outcome_fit.predict_as_simulator(model, loader.dataset, batches)

    batch_size = min(LOGGED_EXAMPLE_COUNT, loader.examples) // LOGGED_BATCH_COUNT + 1
    logged_batches = list(islice(loader.iterate_training(batch_size, future_events_fraction=1.0), LOGGED_BATCH_COUNT))
    logged = describe_batches(logged_batches, simulated=True)
    logged_outcomes = predict_outcomes(logged_batches)
    predicted, observed = _compute_rewards(bundle, logged, logged_outcomes)
    errors = error_fit.measure_calibration_errors(logged, predicted, observed)

    random_loader = RandomEventLoader(loader.dataset, bundle.observer, bundle.settings.n, training_log, full_log)
    reserved_batches = list(random_loader.iterate_reserved())
    random_batches = [*reserved_batches, *random_loader.iterate_held_out()]
    if random_loader.basis == "assumption":
        random_batches = _randomize_items(logged_batches[:HYPOTHETICAL_BATCH_COUNT], bundle)
    evidence = selection_fit.measure_evidence(
        logged_batches,
        estimator,
        basis=random_loader.basis,
        sample_size=sum(map(len, random_batches)),
        mean_history_length=mean_history_length,
    )
    serving_examples = describe_batches(random_batches, simulated=False)
    if evidence.basis == "assumption":
        selection = selection_fit.assume_selection(evidence, serving_examples, positive_level)
    else:
        episode_batches = [*reserved_batches, *random_loader.iterate_held_out(sample_start_points)]
        examples = describe_batches(episode_batches, simulated=True)
        simulation = selection_fit.fit_correction(examples, evidence.strength, positive_level)
        serving = selection_fit.fit_correction(serving_examples, evidence.strength, positive_level, weigh_users=False)
        evidence = evidence.model_copy(update={"max_shifts": selection_fit.compute_max_shifts(examples, simulation)})
        selection = SelectionModel(evidence, simulation, serving, sample_uncertainty=simulation.uncertainty)
        outcomes = predict_outcomes(episode_batches)
        if bundle.outcome_model is not None and outcomes is not None:
            outcome_fit.fit_outcome_selection(bundle.outcome_model, outcomes, get_mills_ratios(examples.pair_features))
        corrected = examples._replace(
            logits=selection_fit.cross_fit_logits(examples, evidence.strength, positive_level)
        )
        random_rewards = _compute_rewards(bundle, corrected, outcomes, is_forced=True)
        errors = errors.maximum(error_fit.measure_calibration_errors(examples, *random_rewards))

    earlier, _ = _compute_rewards(bundle, describe_batches(logged_batches, simulated=False), logged_outcomes)
    reward_error, *metric_errors = errors.tolist()
    error_model = ErrorModel(
        calibration_error=reward_error / (bundle.reward_std or 1.0),
        metric_errors=tuple(metric_errors),
        unlearned_fraction=error_fit.measure_unlearned_fraction(predicted[0], earlier[0]),
    )
    return replace(bundle, selection=selection, error_model=error_model)


def _compute_rewards(
    bundle: ModelBundle, examples: Examples, outcomes: OutcomeExamples | None, *, is_forced: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the predicted and the observed `(1 + metrics, events)` values: the reward, and then each metric."""
    observed = one_hot(examples.feedback, len(bundle.rewards)).T.float()
    outcome_means = None
    if bundle.outcome_model is not None and outcomes is not None:
        pair_features = examples.pair_features[:, None] if is_forced else None
        outcome_means = bundle.outcome_model.convert_outputs(outcomes.outputs, pair_features).means[:, :, :, 0]
        outcome_means = outcome_means.mean(0, keepdim=True)
        imputed_values = (observed[:, None] * outcome_means[0]).sum(0)
        observed = torch.cat([observed, torch.where(outcomes.values.isnan(), imputed_values, outcomes.values)])
    predicted = compute_expected_metrics(compute_class_probabilities(examples.logits.sigmoid()), outcome_means).mean(0)
    weights = predicted.new_tensor([bundle.reward_weights.values])
    return torch.cat([weights @ predicted, predicted]), torch.cat([weights @ observed, observed])


def _randomize_items(batches: Sequence[Batch], bundle: ModelBundle) -> list[Batch]:
    random = create_torch_generator(bundle.rewards, 0)
    item_count = len(bundle.vocabulary)
    return [replace(batch, item=batch.item.clone().random_(1, item_count, generator=random)) for batch in batches]
