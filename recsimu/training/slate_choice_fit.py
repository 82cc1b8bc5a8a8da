"""Fitting the `SlateChoiceModel` by maximum likelihood, to cross-fitted predictions for whole logged slates."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from recsimu.data.log import concatenate_ranges
from recsimu.data.slate_sizes import build_spline_basis, compute_slate_sizes
from recsimu.models.bundle import ModelBundle
from recsimu.models.selection import compute_user_logits
from recsimu.models.slate_choice import (
    MAX_POSITIVE_COUNT,
    SlateChoiceModel,
    SlateDistribution,
    compute_positive_logits,
    pad_slates,
)
from recsimu.training.batches import BatchLoader, split_into_chunks
from recsimu.training.logistic import fit_logistic_regression
from recsimu.training.shrinkage import SIGNIFICANCE_Z

MAX_SLATE_COUNT = 15_000
MAX_EVENT_COUNT = 300_000
MAX_ITERATIONS = 150
MAX_OVERFULL_FRACTION = 0.01
"""If more slates than this have over MAX_POSITIVE_COUNT positives, the items stay independent."""
MIN_DIVERSION_RATIO = 0.1
"""With a lower ratio and one slate size, the items stay independent."""
LINEAR_PRIOR_STD = 5.0
SPLINE_PRIOR_STD = 0.3
LINEAR_BOUNDS = {
    "item_slope": (0, 3),
    "user_slope": (-3, 3),
    "normalization": (0, 1),
    "log_position": (-3, 3),
    "intercept": (-20, 20),
    "log_size": (-3, 3),
    "no_positive": (-20, 20),
    "several_positives": (-20, 20),
    "log_count_factorial": (-5, 1),
}
"""A `log_count_factorial` of 1 gives the number of positives a geometric tail. A heavier one would diverge."""


class SlateExamples(NamedTuple):
    """The events of whole slates, in the log's order. All fields are `(events,)`."""

    logits: Tensor
    user_logits: Tensor
    is_positive: Tensor
    slots: np.ndarray


class _PaddedSlates(NamedTuple):
    logits: Tensor
    user_logits: Tensor
    is_shown: Tensor
    is_positive: Tensor

    def build_distribution(self, model: SlateChoiceModel) -> SlateDistribution:
        return model.build_distribution(self.logits, self.user_logits, self.is_shown.sum(0), self.is_shown)


def fit_slate_choice(bundle: ModelBundle, loader: BatchLoader, bagging_mask: Tensor) -> SlateChoiceModel | None:
    """Return None if the log has no slates, or if their items are independent and their sizes do not matter.

    `bagging_mask`, `(members, users)`, is 0 where a member did not train on a user.
    """
    dataset = loader.dataset
    if not dataset.slot.any():
        return None
    is_positive = dataset.histories.feedback > dataset.vocabulary.classes.negative
    positive_counts = np.add.reduceat(is_positive, np.flatnonzero(dataset.slot == 0), dtype=np.int64)
    if np.mean(positive_counts > MAX_POSITIVE_COUNT) > MAX_OVERFULL_FRACTION:
        return None
    return fit_choice_model(
        _predict_logged_slates(bundle, loader, member_weights=bagging_mask if bagging_mask.all() else 1 - bagging_mask),
        slate_size=bundle.log_statistics.slate_size,
        max_size=int(dataset.slot.max()) + 1,
        # A policy may earn more positives than any logged slate, unless the log never has two.
        max_positive_count=min(2 * int(positive_counts.max()) - 1, MAX_POSITIVE_COUNT),
    )


def _predict_logged_slates(bundle: ModelBundle, loader: BatchLoader, member_weights: Tensor) -> SlateExamples:
    """Predict all training events of a random sample of users, with `(members, users)` `member_weights`.

    They must select out-of-bag members. Any other has memorized part of each slate's number of positives, which would
    look like an effect of its items.
    """
    dataset = loader.dataset
    histories = dataset.histories
    negative = dataset.vocabulary.classes.negative
    event_count = min(MAX_EVENT_COUNT, MAX_SLATE_COUNT * compute_slate_sizes(dataset.slot).mean())
    users = np.random.default_rng(0).permutation(np.flatnonzero(member_weights.sum(0).cpu().numpy()))
    users = users[: np.searchsorted(dataset.training_lengths[users].cumsum(), event_count) + 1]
    events = concatenate_ranges(histories.offsets[users], dataset.training_lengths[users])

    discriminator = bundle.model.discriminator
    logits, user_logits = np.zeros((2, len(dataset.slot)), np.float32)
    for chunk_users in split_into_chunks(histories, users):
        for batch_events, batch in loader.iterate_user_events(chunk_users):
            encoded = batch.encode_users(discriminator, simulated=True)
            probabilities = discriminator.predict_proba(encoded, batch.compute_logged_candidates(), batch.slot)
            weights = member_weights[:, None, None, batch.user]
            probabilities = (weights * probabilities).sum(0, keepdim=True) / weights.sum(0)
            logits[batch_events] = compute_positive_logits(probabilities, negative)[0, 0].cpu()
            user_logits[batch_events] = compute_user_logits(bundle.observer, batch.profile).cpu()
    return SlateExamples(
        logits=torch.from_numpy(logits[events]).double(),
        user_logits=torch.from_numpy(user_logits[events]).double(),
        is_positive=torch.from_numpy(histories.feedback[events] > negative),
        slots=dataset.slot[events],
    )


def fit_choice_model(
    examples: SlateExamples, slate_size: int, max_size: int, max_positive_count: int
) -> SlateChoiceModel | None:
    """Return the posterior mode, or None unless its BIC is below that of independent items. It runs on the CPU."""
    groups = []
    is_used = torch.zeros_like(examples.is_positive)
    for events, is_shown in pad_slates(examples.slots, examples.logits.device):
        is_positive = examples.is_positive[events] & is_shown
        is_kept = is_positive.sum(0) <= max_positive_count
        slates = (examples.logits[events], examples.user_logits[events[0]], is_shown, is_positive)
        groups.append(_PaddedSlates(*(tensor[..., is_kept] for tensor in slates)))
        is_used[events[is_shown & is_kept]] = True
    sizes = compute_slate_sizes(examples.slots)
    basis = torch.from_numpy(build_spline_basis(max_size, slate_size))
    mean_logit = float(examples.logits.mean())

    def build_model(parameters: Tensor) -> SlateChoiceModel:
        linear, position_spline, size_spline = parameters.split([len(LINEAR_BOUNDS), *[basis.shape[1]] * 2])
        terms = dict(zip(LINEAR_BOUNDS, linear, strict=True))
        log_ratios = (torch.arange(1, max_size + 1).double() / sizes.mean()).log()
        counts = torch.arange(max_positive_count + 1).double()
        # These offsets keep the mean weight nearly constant when a slope changes, which speeds up convergence.
        utility_offset = -terms["item_slope"] * mean_logit - math.log(sizes.mean())
        weight_offset = terms["intercept"] + mean_logit + math.log(sizes.mean())
        return SlateChoiceModel(
            item_slope=terms["item_slope"],
            user_slope=terms["user_slope"],
            normalization=terms["normalization"],
            position_logits=terms["log_position"] * log_ratios + basis @ position_spline + utility_offset,
            size_logits=(terms["log_size"] + terms["normalization"]) * log_ratios + basis @ size_spline + weight_offset,
            count_logits=terms["no_positive"] * (counts == 0)
            + terms["several_positives"] * (counts > 1)
            + (terms["log_count_factorial"] - terms["normalization"]) * (counts + 1).lgamma(),
            diversion_ratio=parameters.new_zeros(()),
        )

    def compute_loss(parameters: Tensor) -> Tensor:
        model = build_model(parameters)
        return -torch.stack(
            [group.build_distribution(model).compute_log_likelihood(group.is_positive) for group in groups]
        ).sum()

    find_mode = partial(_find_posterior_mode, compute_loss, 2 * basis.shape[1], len(sizes))
    parameters = find_mode(LINEAR_BOUNDS)
    loss = float(compute_loss(parameters))
    if _compute_independent_loss(examples, is_used) - loss <= len(LINEAR_BOUNDS) * math.log(len(sizes)) / 2:
        return None
    may_be_independent = sizes.min() == sizes.max() and max_positive_count > 1
    if may_be_independent and _measure_diversion_ratio(build_model(parameters), groups) < MIN_DIVERSION_RATIO:
        return None
    # Every gain of a policy rests on better items raising the number of positives, so the log must show that they do.
    normalized_parameters = find_mode(LINEAR_BOUNDS | {"normalization": (1, 1)}, initial_parameters=parameters)
    if float(compute_loss(normalized_parameters)) - loss < SIGNIFICANCE_Z**2 / 2:
        parameters = normalized_parameters
    model = build_model(parameters)
    return model._replace(diversion_ratio=_measure_diversion_ratio(model, groups))


@torch.enable_grad()
def _find_posterior_mode(
    compute_loss: Callable[[Tensor], Tensor],
    spline_parameter_count: int,
    slate_count: int,
    linear_bounds: dict[str, tuple[int, int]],
    initial_parameters: Tensor | None = None,
) -> Tensor:
    """Minimize `compute_loss` under Gaussian priors around independent items, for which only `item_slope` is not 0."""
    prior_stds = torch.tensor([LINEAR_PRIOR_STD] * len(LINEAR_BOUNDS) + [SPLINE_PRIOR_STD] * spline_parameter_count)
    prior_means = torch.eye(len(prior_stds)).double()[0]

    def compute_objective(values: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(values, requires_grad=True)
        penalty = ((parameters - prior_means) / prior_stds).square().sum() / 2
        objective = (compute_loss(parameters) + penalty) / slate_count
        return objective.item(), torch.autograd.grad(objective, parameters)[0].numpy()

    result = minimize(
        compute_objective,
        (prior_means if initial_parameters is None else initial_parameters).numpy(),
        method="L-BFGS-B",
        jac=True,
        bounds=[*linear_bounds.values(), *[(None, None)] * spline_parameter_count],
        options={"maxiter": MAX_ITERATIONS, "maxcor": len(prior_means), "ftol": 1e-7},
    )
    return torch.from_numpy(result.x)


def _measure_diversion_ratio(model: SlateChoiceModel, groups: list[_PaddedSlates]) -> Tensor:
    """Raise the logit of one random item in each slate, and compare the other items' loss with that item's gain."""
    random = torch.Generator().manual_seed(0)
    own_gain = total_gain = torch.zeros(()).double()
    for group in groups:
        positions = (torch.rand(group.is_shown.shape[1], generator=random) * group.is_shown.sum(0)).long()
        is_raised = torch.arange(len(group.is_shown))[:, None] == positions
        raised = group._replace(logits=group.logits + 0.1 * is_raised)
        before, after = (slates.build_distribution(model).compute_marginals() for slates in (group, raised))
        own_gain = own_gain + (after - before)[is_raised].sum()
        total_gain = total_gain + (after - before).sum()
    return (own_gain - total_gain) / own_gain.clamp(min=1e-12)


def _compute_independent_loss(examples: SlateExamples, mask: Tensor) -> float:
    """Return the negative log-likelihood of the events in `mask` as independent ones, after a recalibration."""
    design = torch.column_stack([examples.logits, examples.user_logits, torch.ones_like(examples.logits)])[mask]
    labels = examples.is_positive[mask].double()
    logits = design @ fit_logistic_regression(design, labels, LINEAR_PRIOR_STD).coefficients
    return float(torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, reduction="sum"))
