"""The search for a `LockoutRule` in a log: the one that best explains a drop in the positive rate.

A rule is scored by a linear regression of the positives on its lockouts, after controlling for smooth functions of the
history like those that the networks already read. A log without a sharp threshold therefore gets no rule.
"""

import math
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from recsimu.data.vocabulary import Histories
from recsimu.features.config import DEFAULT_ENCODER_CONFIG, LockoutRule
from recsimu.features.embedding_layout import ITEM_BIAS_COLUMN, UNIT_EMBEDDING
from recsimu.features.fatigue import FATIGUE_SUM_COUNT, compute_logged_fatigue, sample_histories

LAG_COUNT = DEFAULT_ENCODER_CONFIG.window_steps
MAX_WINDOW = 24
MIN_THRESHOLD = 2
SCREENING_WINDOWS = (3, 5, 8, 12, 18)
SCREENING_THRESHOLD_FRACTIONS = (0.3, 0.5, 0.7, 1.0)
DEFAULT_SIMILARITY = 0.5
SIMILARITIES = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8)
CONTROL_DECAYS = (0.0, 0.7, 0.92, 1.0)
MIN_Z_SCORE = 8.0
"""High, because the search compares thousands of rules, and a user's events are correlated."""
MIN_EXPLAINED_FRACTION = 0.015
"""Of the residual variance. Smooth effects that the controls miss explain up to 0.01 in the built-in worlds."""
SCREENING_FACTOR = 0.5
"""The full search runs only if a trigger of the coarse grid has this fraction of the required z-score."""


class _Trigger(NamedTuple):
    """The fields of a `LockoutRule` but its duration. One pass over the events scores every duration."""

    counts_positives: bool
    window: int
    threshold: int
    min_similarity: float = DEFAULT_SIMILARITY


class _Effect(NamedTuple):
    z_score: float
    """Positive for a drop."""
    duration: int


def find_lockout_rule(table: np.ndarray, histories: Histories, negative_class: int) -> LockoutRule | None:
    """Return the rule with the most significant drop, or None if that is small. `table` is the item table."""
    sample = sample_histories(histories)
    required_z_score = max(MIN_Z_SCORE, math.sqrt(MIN_EXPLAINED_FRACTION * len(sample.item)))
    estimate_effect = cache(_LockoutRegression(table, sample, negative_class).estimate_effect)
    screened_triggers = [
        _Trigger(counts_positives, window, max(round(fraction * window), MIN_THRESHOLD))
        for counts_positives, window, fraction in product(
            (False, True), SCREENING_WINDOWS, SCREENING_THRESHOLD_FRACTIONS
        )
    ]
    if max(map(estimate_effect, screened_triggers)).z_score < SCREENING_FACTOR * required_z_score:
        return None
    # The z-score has narrow peaks, which a local search misses.
    triggers = [
        _Trigger(counts_positives, window, threshold)
        for counts_positives, window in product((False, True), range(MIN_THRESHOLD, MAX_WINDOW + 1))
        for threshold in range(MIN_THRESHOLD, window + 1)
    ]
    best = max(triggers, key=estimate_effect)
    best = max([best, *(best._replace(min_similarity=value) for value in SIMILARITIES)], key=estimate_effect)
    z_score, duration = estimate_effect(best)
    return LockoutRule(**best._asdict(), duration=duration) if z_score >= required_z_score else None


class _LockoutRegression:
    """Arrays over the history are `(LAG_COUNT, events)`, and start with the event before."""

    def __init__(self, table: np.ndarray, histories: Histories, negative_class: int) -> None:
        is_positive = histories.feedback > negative_class
        positions = np.arange(len(is_positive)) - histories.offsets[histories.get_event_users()]
        has_event = np.arange(LAG_COUNT)[:, None] < positions
        embeddings = np.ascontiguousarray(table[histories.item, UNIT_EMBEDDING].T)
        self.similarities = np.einsum("dle,de->le", _stack_lags(embeddings), embeddings) * has_event
        self.was_positive = _stack_lags(is_positive) & has_event
        self.count_matches = cache(self._count_matches)

        is_repeat = (_stack_lags(histories.item) == histories.item) & has_event
        lag_weights = np.array(CONTROL_DECAYS, np.float32)[:, None] ** np.arange(LAG_COUNT, dtype=np.float32)
        signals = [self.similarities, self.similarities * self.was_positive, has_event, self.was_positive, is_repeat]
        decayed_sums = np.vstack([lag_weights @ signal.astype(np.float32, copy=False) for signal in signals])
        fatigue = compute_logged_fatigue(table, histories)[:FATIGUE_SUM_COUNT].numpy()
        controls = np.vstack([decayed_sums, fatigue, table[histories.item, ITEM_BIAS_COLUMN]])
        controls = np.vstack([np.ones(len(is_positive), np.float32), controls, np.sqrt(np.abs(controls))]).astype(float)
        variances, axes = np.linalg.eigh(controls @ controls.T)
        is_kept = variances > 1e-9 * variances[-1]
        basis = controls.T @ (axes[:, is_kept] / np.sqrt(variances[is_kept]))
        residuals = is_positive - basis @ (is_positive @ basis)
        self.residual_std = residuals.std()
        self.columns = torch.tensor(np.column_stack([np.ones(len(basis)), residuals, basis]), dtype=torch.float32)
        """`(events, columns)`: 1, the residual, and an orthonormal basis of the controls."""

    def _count_matches(self, counts_positives: bool, min_similarity: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the mask of the earlier events that count, and its cumulative sums over the lags, from 0."""
        matches = self.similarities > min_similarity
        if counts_positives:
            matches &= self.was_positive
        return matches, np.pad(matches, ((1, 0), (0, 0))).cumsum(0, dtype=np.uint8)

    def estimate_effect(self, trigger: _Trigger) -> _Effect:
        """Return the effect of `trigger` at its most significant duration."""
        matches, cumulative_counts = self.count_matches(trigger.counts_positives, trigger.min_similarity)
        window_counts = cumulative_counts[trigger.window :] - cumulative_counts[: -trigger.window]
        max_duration = len(window_counts)
        is_triggered = (window_counts >= trigger.threshold) & matches[:max_duration]
        recency = (is_triggered.view(np.uint8) * np.arange(max_duration, 0, -1, np.uint8)[:, None]).max(0)
        events = torch.from_numpy(np.flatnonzero(recency))
        lags = max_duration - torch.from_numpy(recency)[events].long()
        # Row d has the sums over the events that a lockout of duration d + 1 covers.
        sums = self.columns.new_zeros(max_duration, self.columns.shape[1]).index_add_(0, lags, self.columns[events])
        sums = sums.double().cumsum(0).numpy()
        # By the Frisch-Waugh theorem, only the part of the lockout indicator that the controls do not explain counts.
        variances = np.maximum(sums[:, 0] - np.square(sums[:, 2:]).sum(1), 1)
        z_scores = -sums[:, 1] / np.sqrt(variances) / (self.residual_std + 1e-9)
        index = int(z_scores.argmax())
        return _Effect(float(z_scores[index]), duration=index + 1)


def _stack_lags(values: np.ndarray) -> np.ndarray:
    """From `(..., events)` to a `(..., LAG_COUNT, events)` view of the values before each event, newest first."""
    padded = np.concatenate([np.zeros_like(values, shape=(*values.shape[:-1], LAG_COUNT)), values[..., :-1]], -1)
    return sliding_window_view(padded, values.shape[-1], axis=-1)[..., ::-1, :]
