"""Features of a user's logged outcomes, for the outcome model.

They are no part of an observation, because a policy's history has only items and feedback. Each compares the user's
total with what the feedback classes of the same events would give on average, so all are 0 without known outcomes.
"""

import numpy as np
from pydantic import BaseModel, ConfigDict
from scipy.signal import lfilter

from recsimu.data.vocabulary import Histories, Vocabulary

GROUP_COUNT = 2
"""The positive events, and the others."""


class OutcomeHistoryConfig(BaseModel):
    """The field names are stored keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    decays: tuple[float, ...] = (0.0, 0.7, 0.95)
    """Per event, of the sums over recent events."""
    prior_score: float = 0.5
    """Added to both sides of each ratio. For a flag, its unit is one occurrence."""
    evidence_scale: float = 0.3

    def get_feature_count(self, outcome_count: int) -> int:
        return outcome_count * (2 * GROUP_COUNT + len(self.decays) + 1)


class OutcomeHistory:
    """Summarizes ranges of `histories`. A result is `(features, queries)`, and a position counts a user's events."""

    def __init__(self, histories: Histories, vocabulary: Vocabulary, config: OutcomeHistoryConfig) -> None:
        assert vocabulary.outcomes is not None and histories.outcomes is not None
        self.offsets = histories.offsets
        self.config = config
        scores = vocabulary.outcomes.compute_scores(histories.outcomes).T
        expected_scores = np.array(vocabulary.outcomes.class_scores, np.float32).T[:, histories.feedback]
        is_known = ~np.isnan(scores)
        # The leading event makes the sums exclusive: column i covers the events before i.
        self._terms = np.pad(np.where(is_known, [scores, expected_scores], 0), ((0, 0), (0, 0), (1, 0)))
        """`(2, outcomes, 1 + events)` the observed and the expected scores."""
        self._is_known = np.pad(is_known, ((0, 0), (1, 0)))
        is_positive = np.pad(histories.feedback > vocabulary.classes.negative, (1, 0))
        grouped_terms = np.concatenate([self._terms * is_positive, self._terms * ~is_positive], 1)
        self._sums = grouped_terms.cumsum(2, dtype=np.float64)

    def summarize_earlier_events(self, users: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Summarize the events before `positions`, and the most recent of them."""
        starts = self.offsets[users]
        ends = starts + positions
        recent_features = [self._is_known[:, ends] & (positions > 0)]
        for decay in self.config.decays:
            sums = lfilter([1], [1, -decay], self._terms) if decay else self._terms
            recent_features.append(self._compute_log_ratios(sums[..., ends] - decay**positions * sums[..., starts]))
        totals = self._sums[..., ends] - self._sums[..., starts]
        return np.concatenate([self._describe_totals(totals), *recent_features], dtype=np.float32)

    def summarize_all_events(
        self, users: np.ndarray, gap_positions: np.ndarray | int = 0, gap_length: int = 0
    ) -> np.ndarray:
        """Summarize all events but `gap_length` from `gap_positions` on. The features of recent events are 0."""
        starts = self.offsets[users]
        ends = self.offsets[users + 1]
        gap_starts = np.minimum(starts + gap_positions, ends)
        gap_ends = np.minimum(gap_starts + gap_length, ends)
        sums = self._sums
        features = self._describe_totals(
            sums[..., ends] - sums[..., gap_ends] + sums[..., gap_starts] - sums[..., starts]
        )
        recent_count = self.config.get_feature_count(len(self._is_known)) - len(features)
        return np.pad(features, ((0, recent_count), (0, 0))).astype(np.float32)

    def _describe_totals(self, totals: np.ndarray) -> np.ndarray:
        return np.concatenate([self._compute_log_ratios(totals), self.config.evidence_scale * np.log1p(totals[1])])

    def _compute_log_ratios(self, sums: np.ndarray) -> np.ndarray:
        observed, expected = sums + self.config.prior_score
        return np.log(observed / expected)
