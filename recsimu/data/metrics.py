"""Metrics, and rewards as weighted sums of them.

An event has one metric for each feedback class, which is 1 for its own class and otherwise 0, and then one for each
outcome. Every array with a metrics axis has that order.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from recsimu.errors import InputError

type Weights = Mapping[str, float] | MetricWeights
"""Metrics that a mapping does not name have the weight 0."""


@dataclass(frozen=True)
class MetricWeights:
    """A reward. The weights `{name: 1}` select one metric."""

    names: tuple[str, ...]
    values: tuple[float, ...]
    class_count: int

    @property
    def class_weights(self) -> tuple[float, ...]:
        return self.values[: self.class_count]

    @property
    def outcome_weights(self) -> dict[str, float]:
        return dict(zip(self.names[self.class_count :], self.values[self.class_count :], strict=True))

    @property
    def uses_outcomes(self) -> bool:
        return any(self.values[self.class_count :])

    def with_weights(self, weights: Weights) -> MetricWeights:
        """Return other weights of the same metrics. A name that a class and an outcome share denotes the outcome."""
        if isinstance(weights, MetricWeights):
            if weights.names != self.names:
                raise InputError(f"The weights are for the metrics {weights.names}, not for {self.names}.")
            return weights
        indices = {name: index for index, name in enumerate(self.names)}
        values = [0.0] * len(self.names)
        for name, weight in weights.items():
            if name not in indices:
                raise InputError(f"{name!r} is no feedback class or outcome: expected one of {', '.join(indices)}.")
            if not math.isfinite(weight):
                raise InputError(f"The weight of {name!r} must be finite, not {weight}.")
            values[indices[name]] = float(weight)
        return replace(self, values=tuple(values))

    def compute_rewards(self, feedback: np.ndarray, outcomes: np.ndarray | None) -> np.ndarray:
        """Return the reward of each element of `feedback`. `outcomes` has a further, last axis, and no NaN."""
        rewards = np.array(self.class_weights)[feedback]
        if self.uses_outcomes:
            assert outcomes is not None
            rewards += outcomes @ np.array(self.values[self.class_count :])
        return rewards

    def describe(self) -> str:
        """Return the sum as text, such as `0.001 × play_time_ms + 5 × is_like`."""
        terms = [f"{value:g} × {name}" for name, value in zip(self.names, self.values, strict=True) if value]
        return " + ".join(terms).replace(" + -", " − ") or "0"


@dataclass(frozen=True, eq=False)
class MetricStatistics:
    """The distribution of the metrics of one logged event."""

    class_frequencies: np.ndarray
    outcome_means: np.ndarray
    """`(classes, outcomes)` given the class."""
    outcome_products: np.ndarray
    """`(outcomes, outcomes)` the mean product of each pair."""
    outcome_limits: np.ndarray
    """`(classes, outcomes)` the highest expected value that the model predicts."""

    @property
    def means(self) -> np.ndarray:
        """`(metrics,)`"""
        return np.concatenate([self.class_frequencies, self.class_frequencies @ self.outcome_means])

    def compute_class_rewards(self, weights: MetricWeights) -> np.ndarray:
        """Return the `(classes,)` mean reward given the class."""
        return weights.compute_rewards(np.arange(weights.class_count), self.outcome_means)

    def compute_class_std(self, weights: MetricWeights) -> float:
        """Return the standard deviation of one event's mean reward given its class."""
        class_rewards = self.compute_class_rewards(weights)
        return math.sqrt(self.class_frequencies @ (class_rewards - self.class_frequencies @ class_rewards) ** 2)

    def compute_std(self, weights: MetricWeights) -> float:
        """Return the standard deviation of one event's reward."""
        frequencies = self.class_frequencies
        outcome_weights = np.array(weights.values[weights.class_count :])
        covariance_within_classes = self.outcome_products - (self.outcome_means.T * frequencies) @ self.outcome_means
        variance_within_classes = max(outcome_weights @ covariance_within_classes @ outcome_weights, 0)
        return math.sqrt(self.compute_class_std(weights) ** 2 + variance_within_classes)

    def compute_range(self, weights: MetricWeights) -> tuple[float, float]:
        """Return the lowest and the highest expected reward of one event."""
        class_weights, outcome_weights = np.split(np.array(weights.values), [weights.class_count])
        extremes = self.outcome_limits * outcome_weights
        lowest = class_weights + extremes.clip(max=0).sum(1)
        highest = class_weights + extremes.clip(min=0).sum(1)
        return float(lowest.min()), float(highest.max())
