"""A policy's reward under other values of the selection model's coefficients.

The shown items and the sampled feedback stay as they were, so these are the direct effects of a coefficient.
"""

from dataclasses import dataclass

import numpy as np
import torch

from recsimu.data.metrics import MetricWeights
from recsimu.evaluation.estimate import Z_95
from recsimu.models.discriminator import compute_class_probabilities
from recsimu.models.outcome_model import compute_expected_metrics
from recsimu.models.selection import build_strength_coefficients, compute_level_logits, compute_logit_shifts
from recsimu.simulation.episode_batch import EpisodeBatch, StepResult
from recsimu.simulation.transition import compute_selection_features

STRENGTHS = np.array([0.0, 0.1, 0.2, 0.3, 0.45, 0.6, 0.75, 0.9, 1.2, 1.6, 2.2, 3.0])
"""The strengths of hidden selection that are evaluated. Others are interpolated."""


@dataclass(frozen=True)
class ScenarioShifts:
    """Changes of the reward per step."""

    metric_shifts: np.ndarray
    """(scenarios, metrics) first the scenarios of `by_direction`, then those of `by_strength`."""
    direction_count: int
    reward_weights: MetricWeights

    @property
    def by_direction(self) -> np.ndarray:
        """At both 95% bounds of each direction in `SelectionModel.sample_uncertainty`."""
        return self.metric_shifts[: self.direction_count] @ self.reward_weights.values

    @property
    def by_strength(self) -> np.ndarray:
        """At each of STRENGTHS. Empty unless the correction rests on an assumption."""
        return self.metric_shifts[self.direction_count :] @ self.reward_weights.values

    def interpolate_strengths(self, strengths: tuple[float, ...]) -> np.ndarray:
        return np.interp(strengths, STRENGTHS, self.by_strength)


class ScenarioEvaluator:
    """Accumulates `ScenarioShifts` over steps of an `EpisodeBatch` that has just been reset."""

    def __init__(self, episode_batch: EpisodeBatch) -> None:
        self.episode_batch = episode_batch
        fitted = episode_batch.fitted
        selection = fitted.selection
        assert selection is not None
        directions = Z_95 * selection.sample_uncertainty
        strengths = STRENGTHS if selection.evidence.basis == "assumption" else STRENGTHS[:0]
        strength_changes = build_strength_coefficients(
            directions.new_tensor(strengths - selection.evidence.strength),
            level_count=directions.shape[1],
            positive_level=fitted.vocabulary.classes.negative,
        )
        self.changes = torch.cat([directions, -directions, strength_changes])
        self.direction_count = 2 * len(directions)
        self.logging_query = directions.new_tensor(episode_batch.compute_logging_query())
        self.total_shifts = np.zeros((len(self.changes), len(fitted.reward_weights.names)))
        self.total_weight = 0.0

    def record_step(self, result: StepResult, weights: np.ndarray) -> None:
        """Add a step, with (episodes,) `weights`."""
        items = result.items
        fitted = self.episode_batch.fitted
        features = result.selection_features
        if features is None:
            was_logged = torch.as_tensor(self.episode_batch.find_logged_pairs(items), device=self.changes.device)
            rows = fitted.observer.to_index_tensor(items)
            embeddings = fitted.observer.lookup_embeddings(rows)
            features = compute_selection_features(fitted, self.logging_query, was_logged, rows, embeddings)
        probabilities = self.changes.new_tensor(result.probabilities.mean(0, keepdims=True))
        logits = compute_level_logits(probabilities)
        changed = compute_class_probabilities((logits + compute_logit_shifts(self.changes, logits, features)).sigmoid())
        outcome_means = None
        if result.outcome_means is not None:
            outcome_means = self.changes.new_tensor(result.outcome_means.mean(0, keepdims=True))
        shifts = compute_expected_metrics(changed - probabilities, outcome_means)
        if result.is_empty is not None:
            shifts = shifts * shifts.new_tensor(~result.is_empty)
        self.total_shifts += shifts.sum(2).cpu().numpy() @ weights
        self.total_weight += float(weights.sum())

    def get_shifts(self) -> ScenarioShifts:
        fitted = self.episode_batch.fitted
        shifts = self.total_shifts / self.total_weight
        if fitted.slate_choice is not None:
            # The shifts are those of independent items. What a competing item loses, the others partly gain.
            shifts *= 1 - float(fitted.slate_choice.diversion_ratio)
        return ScenarioShifts(shifts, self.direction_count, fitted.reward_weights)
