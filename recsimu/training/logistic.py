"""Logistic regression with a few coefficients and a Gaussian prior."""

from typing import NamedTuple

import torch
from torch import Tensor

MAX_NEWTON_STEPS = 50
MAX_LOGIT_STEP = 2.0
"""Newton's method can diverge from a start at extreme logits, unless its steps are limited."""
TOLERANCE = 1e-6


class LogisticFit(NamedTuple):
    coefficients: Tensor
    """`(features,)` the posterior mode."""
    covariance: Tensor
    """`(features, features)` of the Laplace approximation."""


def fit_logistic_regression(
    design: Tensor,
    labels: Tensor,
    prior_std: Tensor | float,
    prior_mean: Tensor | float = 0.0,
    *,
    offset: Tensor | float = 0.0,
    weights: Tensor | float = 1.0,
    clusters: Tensor | None = None,
) -> LogisticFit:
    """Fit `labels ~ σ(offset + design @ coefficients)`, for a float64 `(events, features)` `design`.

    With `clusters`, the `(events,)` indices of correlated groups, the covariance is the sandwich estimate.
    """
    coefficients = design.new_zeros(design.shape[1]) + prior_mean
    precision = torch.diag(torch.ones_like(coefficients) / prior_std**2)
    for _ in range(MAX_NEWTON_STEPS):
        probabilities = (offset + design @ coefficients).sigmoid()
        residuals = weights * (labels - probabilities)
        hessian = design.T @ (design * (weights * probabilities * (1 - probabilities))[:, None]) + precision
        step = torch.linalg.solve(hessian, design.T @ residuals - precision @ (coefficients - prior_mean))
        logit_step = float((design @ step).square().sum() / max(len(design), 1)) ** 0.5
        coefficients += step * MAX_LOGIT_STEP / max(logit_step, MAX_LOGIT_STEP)
        if logit_step < TOLERANCE:
            break
    covariance = hessian.inverse()
    if clusters is not None:
        cluster_ids, indices = clusters.unique(return_inverse=True)
        scores = design.new_zeros(len(cluster_ids), design.shape[1]).index_add_(0, indices, design * residuals[:, None])
        covariance = covariance @ (scores.T @ scores + precision) @ covariance
    return LogisticFit(coefficients, covariance)
