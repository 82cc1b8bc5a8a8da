"""Fitting the selection model: a prior from the log's visible selection, updated with its random events, if any."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recsimu.models.base import Discriminator, UserContext
from recsimu.models.gan import create_torch_generator
from recsimu.models.layers import ALL_MEMBERS
from recsimu.models.selection import (
    CONSTANT_FEATURE,
    FEATURE_COUNT,
    MILLS_FEATURE,
    USER_LOGIT_ROW,
    Basis,
    Correction,
    ExposureEstimator,
    SelectionEvidence,
    SelectionModel,
    build_strength_coefficients,
    clip_logit_feature,
    compute_level_logits,
    compute_logit_shifts,
)
from recsimu.training.batches import Batch
from recsimu.training.logistic import fit_logistic_regression

FULL_STRENGTH = 0.45
"""The assumed strength under a personalized logging policy that does not explore. docs/selection.md has the data."""
FULL_PERSONALIZATION = 0.25
"""In nats. Below it, the assumed strength falls linearly to 0, as hidden selection is tied to visible selection."""
VISIBLE_DROP_RANGE = (0.15, 0.25)
"""Of the exploration rate times the logged slope. Over this range the assumed strength falls to 0, as exploration
shows how users respond to forced items. Below it, the generator's own errors may be what looks like exploration."""
SIGNIFICANCE_Z = 3.0
STRENGTH_RELATIVE_STD = 0.35
"""That of a log-normal distribution whose 95% range is from half to twice its median."""
PRIOR_STDS = (0.2, 0.4, 0.3, 0.07, 0.15, 0.25)
"""Of each coefficient around the assumed one, before the random events are seen."""
CROSS_FIT_FOLD_COUNT = 5
MAX_SHIFT_QUANTILE = 0.99


class Examples(NamedTuple):
    """Events with the inputs of the correction."""

    logits: Tensor
    """`(members, levels, events)` logged logits."""
    pair_features: Tensor
    """`(FEATURE_COUNT - 1, events)`"""
    feedback: Tensor
    user: Tensor

    def select_events(self, mask: Tensor) -> Examples:
        return Examples(*(tensor[..., mask] for tensor in self))

    def build_design(self, logits: Tensor) -> Tensor:
        """Return `(events, FEATURE_COUNT)` for `(events,)` `logits`."""
        return torch.cat([clip_logit_feature(logits) * self.pair_features[:1], self.pair_features]).T.double()


def concatenate_examples(parts: Iterable[Examples]) -> Examples:
    return Examples(*(torch.cat(tensors, -1) for tensors in zip(*parts, strict=True)))


def describe_batch(
    batch: Batch, discriminator: Discriminator, estimator: ExposureEstimator, *, simulated: bool
) -> Examples:
    """Predict `batch` as the simulator would or, unless `simulated`, from earlier events only."""
    state_batch = batch.state_batch
    context = discriminator.build_context(state_batch)
    if simulated:
        context = UserContext(
            state_batch=state_batch,
            user_embedding=discriminator.embed_user(batch.profile),
            uses_future_events=batch.uses_future_events,
            members=ALL_MEMBERS,
            exposure_logit=batch.exposure_logit,
            simulated=True,
        )
    return describe_events(
        discriminator, estimator, context, item=batch.item, slot=batch.slot, feedback=batch.feedback, user=batch.user
    )


def describe_events(
    discriminator: Discriminator,
    estimator: ExposureEstimator,
    context: UserContext,
    *,
    item: Tensor,
    slot: Tensor | None,
    feedback: Tensor,
    user: Tensor,
) -> Examples:
    """Predict one event for each user of `context`. The keyword arguments are as in `Batch`."""
    candidates = context.state_batch.compute_candidate_features(item[None])
    probabilities = discriminator.predict_proba(discriminator.encode(context), candidates, slot)
    pair_features = estimator.describe_logged_candidates(context.state_batch, candidates)
    return Examples(compute_level_logits(probabilities)[:, :, 0], pair_features[:, 0], feedback, user)


def measure_evidence(
    batches: Sequence[Batch],
    estimator: ExposureEstimator,
    *,
    basis: Basis,
    sample_size: int,
    mean_history_length: float,
) -> SelectionEvidence:
    """Measure the visible selection on shuffled logged `batches`, and derive the assumed strength from it."""
    parts = []
    for batch in batches:
        state_batch = batch.state_batch
        observer = state_batch.observer
        encoded_users = estimator.encode_users(state_batch)
        items = torch.stack([batch.item, batch.item.roll(1)])
        embeddings = observer.lookup_embeddings(items)
        own, other = estimator.compute_log_probabilities(encoded_users, items, embeddings)
        mills_ratio = estimator.compute_pair_features(encoded_users, items, embeddings)[MILLS_FEATURE - 1, 0]
        is_positive = batch.feedback > observer.classes.negative
        # `other.roll(-1)` has the same items as `own`, so their popularity cancels in every difference.
        parts.append(
            torch.stack([own - other.roll(-1), own, mills_ratio, encoded_users[USER_LOGIT_ROW], is_positive.float()])
        )
    lifts, log_probabilities, mills_ratio, user_logits, labels = torch.cat(parts, 1).double()

    design = torch.column_stack([mills_ratio, user_logits, torch.ones_like(labels)])
    slope = float(fit_logistic_regression(design, labels, prior_std=10.0).coefficients[0])
    exploration_rate = float(estimator.generator.get_exploration_rate())
    personalization = _compute_lower_bound(lifts)
    concentration = _compute_lower_bound(log_probabilities + lifts.new_tensor(estimator.generator.catalog_size).log())

    unexplained_fraction = float(np.interp(-slope * exploration_rate, VISIBLE_DROP_RANGE, (1, 0)))
    strength = FULL_STRENGTH * min(personalization / FULL_PERSONALIZATION, 1) * unexplained_fraction
    # Any departure from a uniform logging policy could hide selection, even where none is assumed.
    possible_strength = FULL_STRENGTH * min(max(personalization, concentration) / FULL_PERSONALIZATION, 1)
    return SelectionEvidence(
        basis=basis,
        sample_size=sample_size,
        strength=strength,
        strength_range=(strength / 2, strength + possible_strength),
        personalization=personalization,
        exploration_rate=exploration_rate,
        logged_slope=slope,
        mean_history_length=mean_history_length,
    )


def assume_selection(evidence: SelectionEvidence, uniform_examples: Examples, positive_level: int) -> SelectionModel:
    """Return the model for a log without random events.

    `uniform_examples` have uniformly random items in logged states. With feedback from the assumed model, they stand in
    for the random events that the log could have had.
    """
    logits, pair_features, _, _ = uniform_examples
    member_count, level_count, _ = logits.shape
    coefficients = build_strength_coefficients(logits.new_tensor([evidence.strength]), level_count, positive_level)
    correction = Correction(coefficients.repeat(member_count, 1, 1), STRENGTH_RELATIVE_STD * coefficients)

    level_probabilities = (logits.mean(0) + coefficients[0, :, CONSTANT_FEATURE:] @ pair_features).sigmoid()
    noise = torch.rand(level_probabilities.shape, generator=create_torch_generator(logits, 0), device=logits.device)
    feedback = (noise < level_probabilities).long().cumprod(0).sum(0)
    planned = fit_correction(uniform_examples._replace(feedback=feedback), evidence.strength, positive_level)
    return SelectionModel(evidence, simulation=correction, serving=correction, sample_uncertainty=planned.uncertainty)


def fit_correction(examples: Examples, strength: float, positive_level: int, *, weigh_users: bool = True) -> Correction:
    """Return each member's posterior mode given random `examples`, and the posterior's spread around it.

    Episodes draw users uniformly, so with `weigh_users` all users weigh the same, whatever their number of events.
    """
    member_count, level_count, _ = examples.logits.shape
    prior_means = build_strength_coefficients(examples.logits.new_tensor([strength]), level_count, positive_level)[0]
    prior_stds = prior_means.new_tensor(PRIOR_STDS)
    coefficients = prior_means.repeat(member_count, 1, 1)
    uncertainty = prior_means.new_zeros(level_count, FEATURE_COUNT, level_count, FEATURE_COUNT)
    for level in range(level_count):
        reached = examples.select_events(examples.feedback >= level)
        labels = (reached.feedback > level).double()
        weights = _compute_user_weights(reached.user) if weigh_users else 1.0
        corrected_logits = []
        for member, logits in enumerate(reached.logits[:, level]):
            design = reached.build_design(logits)
            fit = fit_logistic_regression(
                design, labels, prior_stds, prior_means[level], offset=logits, weights=weights
            )
            coefficients[member, level] = fit.coefficients
            corrected_logits.append(logits + design @ fit.coefficients)
        # The uncertainty is applied to corrected predictions, so it is expressed in their features.
        mean_logits = torch.stack(corrected_logits).mean(0)
        design = reached.build_design(mean_logits)
        fit = fit_logistic_regression(
            design, labels, prior_stds, offset=mean_logits, weights=weights, clusters=reached.user
        )
        uncertainty[level, :, level] = torch.linalg.cholesky(fit.covariance).T
    return Correction(coefficients, uncertainty.flatten(0, 1))


def compute_max_shifts(examples: Examples, correction: Correction) -> tuple[float, ...]:
    """Return `SelectionEvidence.max_shifts`: a high quantile of the random events' own shifts, and at least 0.

    Selection only raises the logged response. In a large catalog nearly all random items are rare, and the fitted line
    would otherwise extrapolate to a large increase for the popular ones.
    """
    shifts = compute_logit_shifts(correction.coefficients, examples.logits[:, :, None], examples.pair_features[:, None])
    return tuple(shifts.mean(0)[:, 0].quantile(MAX_SHIFT_QUANTILE, 1).clamp(min=0).tolist())


def cross_fit_logits(examples: Examples, strength: float, positive_level: int) -> Tensor:
    """Return `(1, levels, events)` corrected logits of the ensemble's mean, each fitted to other users' events.

    As in the simulator, the shifts are limited by `compute_max_shifts`.
    """
    examples = examples._replace(logits=examples.logits.mean(0, keepdim=True))
    logits = examples.logits.clone()
    folds = examples.user % CROSS_FIT_FOLD_COUNT
    for fold in folds.unique():
        other_examples = examples.select_events(folds != fold)
        correction = fit_correction(other_examples, strength, positive_level)
        shifts = compute_logit_shifts(
            correction.coefficients, examples.logits[:, :, None], examples.pair_features[:, None]
        )[:, :, 0]
        if len(other_examples.user):
            shifts = shifts.minimum(shifts.new_tensor(compute_max_shifts(other_examples, correction))[:, None])
        logits += torch.where(folds == fold, shifts, 0.0)
    return logits


def _compute_user_weights(users: Tensor) -> Tensor:
    """Return weights that are equal in total for each user, and that sum to their effective sample size."""
    _, indices, counts = users.unique(return_inverse=True, return_counts=True)
    weights = 1 / counts[indices].double()
    return weights * weights.sum() / weights.square().sum()


def _compute_lower_bound(values: Tensor) -> float:
    """Return the mean less SIGNIFICANCE_Z standard errors, and at least 0."""
    return max(float(values.mean() - SIGNIFICANCE_Z * values.std() / len(values) ** 0.5), 0.0)
