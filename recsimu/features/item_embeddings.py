"""The item table: a frozen embedding and statistics for each item, fitted to the training events in closed form.

No network has a parameter per item, so the cost of a training step does not depend on the catalogue size. A row that
was fitted to an event would leak its label, so each event is trained against a table fitted without its fold.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy import sparse

from recsimu.data.context import UNKNOWN_TOKEN
from recsimu.data.log import SESSION_CENSORED, SESSION_ENDED, FeedbackLabels
from recsimu.data.outcomes import compute_class_means
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.features.embedding_layout import (
    CONSTANT_COLUMN,
    FACTOR_COLUMNS,
    FACTOR_COUNT,
    FIRST_LEVEL_COLUMN,
    POPULARITY_COLUMN,
    STATISTICS_COLUMNS,
    UNIT_EMBEDDING,
)
from recsimu.features.factorization import (
    PRIOR_EVENT_COUNT,
    RANK,
    compute_descending_eigenpairs,
    compute_item_factors,
    compute_truncated_svd,
)
from recsimu.features.sparse_ops import SparsityPattern

MIN_POPULARITY = -6.0
"""In standard deviations. If a log shows its items uniformly, one without events would lie dozens below the rest, and
its predictions would depend on weights that the log does not determine."""
MIN_STATISTIC_STD = 0.02
MIN_OUTCOME_DEVIATION = 1e-6
"""Below this, the feedback class determines the outcome."""
BACKFITTING_ITERATIONS = 3
MIN_PRIOR_STRENGTH = 2
MAX_PRIOR_STRENGTH = 1000
TOKEN_RIDGE_DAMPING = 4.0
CONTENT_FACTOR_SCALE = 0.7
"""The norm of the content factors, relative to that of the collaborative factors."""
MAX_ITEM_CONTEXTS = 8
"""An item has its own statistics in this many of the most frequent context tokens."""


@dataclass(frozen=True)
class Events:
    """The events that a table is fitted to. Every field but `context` and `outcome_scores` is `(events,)`."""

    user: np.ndarray
    item: np.ndarray
    feedback: np.ndarray
    slot: np.ndarray
    session_ended: np.ndarray | None
    context: np.ndarray | None = None
    """`(events, columns)` tokens."""
    outcome_scores: np.ndarray | None = None
    """`(events, outcomes)`, with NaN for a missing value."""

    def filter_events(self, mask: np.ndarray) -> Events:
        return Events(
            user=self.user[mask],
            item=self.item[mask],
            feedback=self.feedback[mask],
            slot=self.slot[mask],
            session_ended=None if self.session_ended is None else self.session_ended[mask],
            context=None if self.context is None else self.context[mask],
            outcome_scores=None if self.outcome_scores is None else self.outcome_scores[mask],
        )


class ItemEstimates(NamedTuple):
    """The unnormalised contents of a table."""

    statistics: np.ndarray
    """`(items, statistics)` in the order of STATISTICS_COLUMNS."""
    factors: np.ndarray
    """`(items, factors)` in an arbitrary rotation."""


class ItemEstimator:
    """Estimates the items' statistics and factors from any subset of the events. It is thread-safe."""

    def __init__(
        self,
        item_count: int,
        classes: FeedbackLabels,
        tokens: sparse.csr_array | None,
        frequent_contexts: Sequence[int] = (),
        outcome_count: int = 0,
    ) -> None:
        """`tokens` is any `(items, tokens)` matrix of item features. `frequent_contexts` are context tokens."""
        self.frequent_contexts = frequent_contexts[:MAX_ITEM_CONTEXTS]
        self.outcome_count = outcome_count
        statistic_count = len(classes) - 1 + 2 * (len(self.frequent_contexts) + outcome_count)
        self.column_count = FIRST_LEVEL_COLUMN + statistic_count + FACTOR_COUNT
        self.item_count = item_count
        self.classes = classes
        self.tokens = tokens
        self.content_factors = None if tokens is None else _compute_content_factors(tokens)

    def estimate_items(self, events: Events) -> ItemEstimates:
        is_positive = (events.feedback > self.classes.negative).astype(np.float32)
        item_bias, residuals = _fit_item_effects(events, is_positive, self.item_count, self.tokens)
        event_counts = np.bincount(events.item, minlength=self.item_count)
        statistics = [
            item_bias,
            np.log(event_counts + PRIOR_EVENT_COUNT / 4),
            self._fit_session_end_effects(events),
            *self._fit_level_effects(events, item_bias),
            *self._fit_context_statistics(events, residuals, event_counts),
            *self._fit_outcome_effects(events),
        ]
        factors = self._compute_collaborative_factors(events, residuals)
        if self.content_factors is not None:
            factors = _shrink_towards_content(factors, event_counts, self.content_factors)
        return ItemEstimates(np.column_stack(statistics), factors)

    def _fit_session_end_effects(self, events: Events) -> np.ndarray:
        if events.session_ended is None:
            return np.zeros(self.item_count)
        is_uncensored = events.session_ended != SESSION_CENSORED
        targets = events.session_ended[is_uncensored] == SESSION_ENDED
        return _fit_item_effects(events.filter_events(is_uncensored), targets, self.item_count, tokens=None)[0]

    def _fit_level_effects(self, events: Events, item_bias: np.ndarray) -> list[np.ndarray]:
        """For each feedback level but the last, fit the items' effects on exceeding it, given that it is reached."""
        effects = []
        for level in range(len(self.classes) - 1):
            if level == self.classes.negative == 0:
                # Exceeding this level is then the same as being positive.
                effects.append(item_bias)
                continue
            level_events = events.filter_events(events.feedback >= level)
            targets = level_events.feedback > level
            effects.append(_fit_item_effects(level_events, targets, self.item_count, self.tokens)[0])
        return effects

    def _fit_context_statistics(
        self, events: Events, residuals: np.ndarray, event_counts: np.ndarray
    ) -> list[np.ndarray]:
        """For each frequent context, fit the items' further effects in it, and its share of their impressions."""
        statistics = []
        for token in self.frequent_contexts:
            assert events.context is not None
            has_token = (events.context == token).any(1)
            items = events.item[has_token]
            counts = np.bincount(items, minlength=self.item_count)
            sums = np.bincount(items, residuals[has_token], self.item_count)
            prior_strength = _estimate_prior_strength(sums, counts, residuals[has_token].var() if len(items) else 0.0)
            statistics.append(sums / (counts + prior_strength))
            statistics.append((counts + PRIOR_EVENT_COUNT * has_token.mean()) / (event_counts + PRIOR_EVENT_COUNT))
        return statistics

    def _fit_outcome_effects(self, events: Events) -> list[np.ndarray]:
        """Fit the items' effects on each outcome, given the feedback class, in standard deviations of its score."""
        effects = []
        for outcome, is_positive in product(range(self.outcome_count), (True, False)):
            assert events.outcome_scores is not None
            scores = events.outcome_scores[:, outcome]
            is_used = ((events.feedback > self.classes.negative) == is_positive) & ~np.isnan(scores)
            group = events.filter_events(is_used)
            class_means = compute_class_means(scores[is_used, None], group.feedback, len(self.classes))
            targets = scores[is_used] - class_means[group.feedback, 0]
            if np.abs(targets).max(initial=0) < MIN_OUTCOME_DEVIATION:
                effects.append(np.zeros(self.item_count))
            else:
                effects.append(_fit_item_effects(group, targets / targets.std(), self.item_count, self.tokens)[0])
        return effects

    def _compute_collaborative_factors(self, events: Events, residuals: np.ndarray) -> np.ndarray:
        """Return `(items, 2 * RANK)`: the factors of the impression counts, then those of the feedback residuals."""
        shape = (self.item_count, int(events.user.max(initial=0)) + 1)
        # One complex matrix sums both quantities over a pair's repeats in a single pass.
        matrix = sparse.csr_array((1 + 1j * residuals.astype(np.complex64), (events.item, events.user)), shape)
        pattern = SparsityPattern(matrix)
        sqrt_counts = np.sqrt(matrix.data.real)
        standardized_residuals = matrix.data.imag / sqrt_counts / (residuals.std() + 1e-6)
        impression_factors = compute_item_factors(pattern, sqrt_counts, skip_count=1)
        feedback_factors = compute_item_factors(pattern, standardized_residuals, skip_count=0)
        return np.hstack([impression_factors, feedback_factors])


class TableNormalizer:
    """Turns estimates into tables that share the principal axes and scales of the estimates from all events."""

    def __init__(self, reference: ItemEstimates, event_counts: np.ndarray) -> None:
        """Every mean and variance weights an item by its entry in `event_counts`, `(items,)`."""
        self._sqrt_weights = np.sqrt(event_counts / event_counts.sum()).astype(np.float32)[:, None]
        weights = self._sqrt_weights**2
        self._reference_factors = self._center_factors(reference.factors) * self._sqrt_weights
        variances, axes = compute_descending_eigenpairs(self._reference_factors.T @ self._reference_factors)
        self._axes = axes[:, :FACTOR_COUNT]
        self._factor_stds = np.sqrt(np.maximum(variances[:FACTOR_COUNT], 0) + 1e-3 * variances[0] + 1e-12)
        self._statistic_means = (weights * reference.statistics).sum(0)
        statistic_variances = (weights * (reference.statistics - self._statistic_means) ** 2).sum(0)
        self._statistic_stds = np.sqrt(statistic_variances) + MIN_STATISTIC_STD

    def write_table(self, estimates: ItemEstimates, table: np.ndarray) -> None:
        """Fill every column of `table`, `(items, columns)`."""
        factors = self._center_factors(estimates.factors)
        # The orthogonal Procrustes rotation onto the reference factors.
        left_vectors, _, right_vectors = np.linalg.svd((factors * self._sqrt_weights).T @ self._reference_factors)
        aligned_factors = factors @ (left_vectors @ right_vectors @ self._axes)

        table[:, UNIT_EMBEDDING] = normalize_rows(aligned_factors[:, UNIT_EMBEDDING])
        table[PADDING_INDEX, UNIT_EMBEDDING] = 0
        table[:, CONSTANT_COLUMN] = 1
        table[:, STATISTICS_COLUMNS] = (estimates.statistics - self._statistic_means) / self._statistic_stds
        table[:, POPULARITY_COLUMN] = table[:, POPULARITY_COLUMN].clip(MIN_POPULARITY)
        table[:, FACTOR_COLUMNS] = aligned_factors / self._factor_stds

    def _center_factors(self, factors: np.ndarray) -> np.ndarray:
        return factors - self._sqrt_weights[:, 0] ** 2 @ factors


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Scale each row to unit length. A zero row stays zero."""
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-9)


def fit_context_effects(context: np.ndarray, targets: np.ndarray, token_count: int) -> np.ndarray:
    """Return the shrunk, additive effect of each token of `context`, `(events, columns)`, on centered `targets`."""
    effects = np.zeros(token_count)
    residuals = targets.astype(np.float64)
    for _ in range(BACKFITTING_ITERATIONS if context.shape[1] > 1 else 1):
        for tokens in context.T.astype(np.intp):
            residuals += effects[tokens]
            counts = np.bincount(tokens, minlength=token_count)
            sums = np.bincount(tokens, residuals, token_count)
            counts[UNKNOWN_TOKEN] = 0
            prior_strength = _estimate_prior_strength(sums, counts, residuals.var() if len(residuals) else 0.0)
            effects = np.where(counts > 0, sums / (counts + prior_strength), effects)
            residuals -= effects[tokens]
    return effects


def compute_context_residuals(events: Events, targets: np.ndarray) -> np.ndarray:
    """Return the `(events,)` `targets` minus their mean, and minus the effects of any context."""
    centered_targets = targets - targets.mean()
    return centered_targets - _predict_context_effects(events, centered_targets)


def _predict_context_effects(events: Events, targets: np.ndarray) -> np.ndarray | float:
    if events.context is None:
        return 0.0
    effects = fit_context_effects(events.context, targets, token_count=int(events.context.max(initial=0)) + 1)
    return effects[events.context].sum(1)


def _fit_item_effects(
    events: Events, targets: np.ndarray, item_count: int, tokens: sparse.csr_array | None
) -> tuple[np.ndarray, np.ndarray]:
    """Fit `target = slot + context + user + item` with shrunk effects. Return the item effects and the residuals.

    With `tokens`, an item's effect is shrunk towards a ridge regression on its features, rather than towards zero.
    """
    slot_means = np.bincount(events.slot, targets) / np.maximum(np.bincount(events.slot), 1)
    centered_targets = slot_residuals = targets - slot_means[events.slot]
    # NumPy would otherwise convert the indices on every use.
    items = events.item.astype(np.intp)
    users = events.user.astype(np.intp)
    item_event_counts = np.bincount(items, minlength=item_count)
    user_event_counts = np.bincount(users)
    item_effects = np.zeros(item_count)
    prior_means = np.zeros(item_count)
    user_effects = np.zeros(len(user_event_counts))
    for _ in range(BACKFITTING_ITERATIONS):
        if events.context is not None:
            other_effects = user_effects.take(users) + item_effects.take(items)
            centered_targets = slot_residuals - _predict_context_effects(events, slot_residuals - other_effects)
        user_sums = np.bincount(users, centered_targets - item_effects.take(items))
        user_effects = user_sums / (user_event_counts + PRIOR_EVENT_COUNT / 2)
        partial_residuals = centered_targets - user_effects.take(users)
        item_sums = np.bincount(items, partial_residuals, item_count)
        prior_strength = _estimate_prior_strength(
            sums=item_sums - item_event_counts * prior_means,
            counts=item_event_counts,
            noise_variance=partial_residuals.var() if len(partial_residuals) else 0.0,
        )
        if tokens is not None:
            weights = np.sqrt(item_event_counts / (item_event_counts + prior_strength))
            item_means = item_sums / np.maximum(item_event_counts, 1)
            token_effects = sparse.linalg.lsqr(
                tokens * weights[:, None], item_means * weights, damp=TOKEN_RIDGE_DAMPING, iter_lim=30
            )[0]
            prior_means = tokens @ token_effects
        item_effects = (item_sums + prior_strength * prior_means) / (item_event_counts + prior_strength)
    return item_effects, (partial_residuals - item_effects.take(items)).astype(np.float32)


def _estimate_prior_strength(sums: np.ndarray, counts: np.ndarray, noise_variance: float) -> float:
    """Return the prior's weight in events: the noise variance over a moment estimate of the effects' variance."""
    has_events = counts > 0
    sum_of_squares = np.sum(sums[has_events] ** 2 / counts[has_events])
    effect_variance = (sum_of_squares - noise_variance * has_events.sum()) / max(counts.sum(), 1)
    return float(np.clip(noise_variance / max(effect_variance, 1e-9), MIN_PRIOR_STRENGTH, MAX_PRIOR_STRENGTH))


def _compute_content_factors(tokens: sparse.csr_array) -> np.ndarray:
    """Return the `(items, RANK)` components of the item features after the first, with a mean squared norm of 1."""
    vectors, singular_values = compute_truncated_svd(SparsityPattern(tokens), tokens.data, RANK + 1)
    factors = (vectors * singular_values)[:, 1:]
    return factors / (np.sqrt((factors**2).sum(1).mean()) + 1e-9)


def _shrink_towards_content(factors: np.ndarray, event_counts: np.ndarray, content_factors: np.ndarray) -> np.ndarray:
    """Impute the factors of items with few events from `content_factors`, and append those."""
    confidence = (event_counts / (event_counts + PRIOR_EVENT_COUNT)).astype(np.float32)[:, None]
    design = content_factors * confidence
    gram_matrix = (content_factors * confidence).T @ design
    coefficients = np.linalg.solve(gram_matrix + np.eye(RANK), design.T @ factors)
    imputed_factors = factors + (1 - confidence) * (content_factors @ coefficients)
    rms_norm = np.sqrt((event_counts * (factors**2).sum(1)).sum() / max(event_counts.sum(), 1))
    return np.hstack([imputed_factors, CONTENT_FACTOR_SCALE * rms_norm * content_factors], dtype=np.float32)
