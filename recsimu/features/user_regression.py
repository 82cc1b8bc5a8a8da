"""Fitting the embedding of user features: ridge regressions from a user's tokens to summaries of their events.

The networks read the predictions, never the tokens, so their size does not depend on the number of distinct values.
A user's own events would leak labels into the prediction, so training uses predictions from the other users.
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from recsimu.data.item_features import UserFeatures, check_id_coverage
from recsimu.data.log import SESSION_ENDED, FeedbackLabels, Log
from recsimu.data.user_embedding import UserFeatureEmbedding, build_user_tokens, is_bin, parse_token
from recsimu.errors import InputError
from recsimu.features.embedding_layout import FACTOR_COLUMNS, ITEM_BIAS_COLUMN
from recsimu.features.factorization import PRIOR_EVENT_COUNT, compute_descending_eigenpairs
from recsimu.features.item_embeddings import Events, compute_context_residuals

MIN_USERS_PER_TOKEN = 10
"""A rarer value may identify its users, and a saved policy lists the values."""
MAX_TOKENS = 2048
MAX_COLUMNS = 256
"""The quantile bins of this many columns fit into MAX_TOKENS."""
USER_FOLD_COUNT = 5
RIDGE_PENALTIES = (10.0, 100.0, 1000.0, 10_000.0, 100_000.0)
"""In users. Cross-validation selects one for each group of targets."""
RATE_RANK = 4
IMPRESSION_RANK = 8
PREFERENCE_RANK = 12


@dataclass(frozen=True, eq=False)
class _TargetGroup:
    values: np.ndarray
    """`(users, targets)`"""
    rank: int
    """The number of principal components of the predictions that are kept."""


def select_user_tokens(features: UserFeatures, log: Log) -> list[str]:
    """Return the tokens that enough users of `log` have. Raise InputError if there are none."""
    check_id_coverage(features.ids, log.user_ids, features.ROLE)
    if (column_count := len({parse_token(name)[0] for name in features.names})) > MAX_COLUMNS:
        raise InputError(f"--user-features takes at most {MAX_COLUMNS} feature columns, but has {column_count:,}.")
    user_counts = build_user_tokens(features, log.user_ids, features.names).sum(0)
    if not (user_counts >= MIN_USERS_PER_TOKEN).any():
        raise InputError(
            f"No value in the user table (--user-features) is shared by {MIN_USERS_PER_TOKEN} users of the log. "
            "Group the values, or omit the table."
        )
    # A bin is always kept, because its edge also bounds the bin below it.
    priorities = np.where(list(map(is_bin, features.names)), np.inf, user_counts)
    token_count = min(np.count_nonzero(priorities >= MIN_USERS_PER_TOKEN), MAX_TOKENS)
    return [features.names[index] for index in np.sort(np.argsort(-priorities, kind="stable")[:token_count])]


def fit_user_embedding(
    names: list[str], tokens: sparse.csr_array, events: Events, table: np.ndarray, classes: FeedbackLabels
) -> tuple[UserFeatureEmbedding, np.ndarray]:
    """Return the embedding, and `(users, dim)` vectors that were each fitted without their user.

    `tokens` is `(users, names)`, and `table` is the item table of `events`.
    """
    user_count = tokens.shape[0]
    token_counts = tokens.sum(1)
    users = np.flatnonzero((token_counts > 0) & (np.bincount(events.user, minlength=user_count) > 0))
    groups = _compute_targets(events, table, classes, user_count)
    regression = _CenteredRidge(names, tokens[users].astype(np.float64))
    targets = np.hstack([group.values[users] for group in groups])
    targets = (targets - targets.mean(0)) / (targets.std(0) + 1e-9)

    bounds = np.cumsum([0, *(group.values.shape[1] for group in groups)])
    errors = [
        np.square(regression.predict_out_of_fold(targets, penalty) - targets).sum(0) for penalty in RIDGE_PENALTIES
    ]
    weight_groups, prediction_groups = [], []
    for group, start, stop in zip(groups, bounds[:-1], bounds[1:], strict=True):
        penalty = RIDGE_PENALTIES[np.argmin([error[start:stop].sum() for error in errors])]
        predictions = regression.predict_out_of_fold(targets[:, start:stop], penalty)
        # The components keep their scale, so features that predict nothing give a vector near zero.
        axes = compute_descending_eigenpairs(predictions.T @ predictions)[1][:, : group.rank]
        weight_groups.append(regression.fit_weights(targets[:, start:stop], penalty) @ axes)
        prediction_groups.append(predictions @ axes)

    embedding = UserFeatureEmbedding(names, np.hstack([*weight_groups, np.ones((len(names), 1))], dtype=np.float32))
    vectors = embedding.embed_tokens(tokens)
    vectors[users, :-1] = np.hstack(prediction_groups)
    return embedding, vectors


class _CenteredRidge:
    """Each column's weights have a mean of zero over the users, so a column that is left out predicts the mean."""

    def __init__(self, names: list[str], tokens: sparse.csr_array) -> None:
        self._tokens = tokens
        _, columns = np.unique([parse_token(name)[0] for name in names], return_inverse=True)
        frequencies = (columns[:, None] == columns) * (tokens.sum(0) + 1e-9)
        self._centering = np.eye(len(names)) - frequencies / frequencies.sum(1, keepdims=True)
        user_folds = np.arange(tokens.shape[0]) % USER_FOLD_COUNT
        self._fold_masks = [user_folds == fold for fold in range(USER_FOLD_COUNT)]
        self._fold_grams = [
            self._centering.T @ ((tokens[mask].T @ tokens[mask]) @ self._centering) for mask in self._fold_masks
        ]
        self._gram = np.sum(self._fold_grams, 0)

    def fit_weights(self, targets: np.ndarray, penalty: float, excluded_fold: int | None = None) -> np.ndarray:
        """From `(users, targets)` to `(tokens, targets)` weights."""
        gram = self._gram
        if excluded_fold is not None:
            gram = gram - self._fold_grams[excluded_fold]
            targets = targets * ~self._fold_masks[excluded_fold][:, None]
        factorization = linalg.cho_factor(gram + penalty * np.eye(len(gram)))
        return self._centering @ linalg.cho_solve(factorization, self._centering.T @ (self._tokens.T @ targets))

    def predict_out_of_fold(self, targets: np.ndarray, penalty: float) -> np.ndarray:
        predictions = np.empty_like(targets)
        for fold, mask in enumerate(self._fold_masks):
            predictions[mask] = self._tokens[mask] @ self.fit_weights(targets, penalty, fold)
        return predictions


def _compute_targets(events: Events, table: np.ndarray, classes: FeedbackLabels, user_count: int) -> list[_TargetGroup]:
    """Return each user's rates, the mean of the items that they were shown, and that of the items that they prefer."""
    event_counts = np.bincount(events.user, minlength=user_count)
    scales = 1 / (event_counts + PRIOR_EVENT_COUNT)

    def average_values(values: np.ndarray) -> np.ndarray:
        return scales * np.bincount(events.user, values, user_count)

    def average_rows(weights: np.ndarray, rows: np.ndarray) -> np.ndarray:
        matrix = sparse.csr_array((weights.astype(np.float32), (events.user, events.item)), (user_count, len(rows)))
        return scales[:, None] * (matrix @ rows)

    residuals = [compute_context_residuals(events, events.feedback > level) for level in range(len(classes) - 1)]
    rates = [np.log1p(event_counts), *map(average_values, residuals)]
    if events.session_ended is not None:
        rates.append(average_values(compute_context_residuals(events, events.session_ended == SESSION_ENDED)))
    positive_residuals = residuals[classes.negative]
    item_residuals = positive_residuals - average_values(positive_residuals)[events.user]
    return [
        _TargetGroup(np.column_stack(rates), RATE_RANK),
        _TargetGroup(average_rows(np.ones(len(events.item)), table[:, ITEM_BIAS_COLUMN:]), IMPRESSION_RANK),
        _TargetGroup(average_rows(item_residuals, table[:, FACTOR_COLUMNS]), PREFERENCE_RANK),
    ]
