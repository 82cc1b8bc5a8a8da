"""Paired confidence intervals over users and seeds.

A metric is represented by its *replicates*, an array of shape `(seeds, 1 + RESAMPLE_COUNT)`: its value on the original
users, followed by its value on each bootstrap resample of the users. All metrics use the same resamples, so the
replicates of a paired difference are the difference of the replicates.
"""

import numpy as np
from scipy import stats

from recsimu.evaluation.estimate import Interval

RESAMPLE_COUNT = 500
ORIGINAL_SAMPLE = 0
RESAMPLES = slice(1, None)


def compute_interval(replicates: np.ndarray) -> Interval:
    """Return the mean over seeds and its 95% interval, whose bounds are NaN if no resample has a finite value.

    There are too few seeds to resample, so their error is drawn from Student's t distribution.
    """
    means = replicates.mean(0)
    value = float(means[ORIGINAL_SAMPLE])
    resampled_means = means[RESAMPLES][np.isfinite(means[RESAMPLES])]
    if not len(resampled_means):
        return Interval(value, np.nan, np.nan)
    quantiles = (np.random.default_rng(0).permutation(len(resampled_means)) + 0.5) / len(resampled_means)
    seed_errors = stats.t.ppf(quantiles, df=len(replicates) - 1) * stats.sem(replicates[:, ORIGINAL_SAMPLE])
    low, high = np.quantile(resampled_means + seed_errors, [0.025, 0.975])
    return Interval(value, float(low), float(high))


class Bootstrap:
    """A fixed set of resamples of the users.

    Each method takes `(events,)` arrays, of which `users` holds each event's user. It returns the replicates of one
    seed, with NaN for a resample on which the metric is undefined.
    """

    def __init__(self, user_count: int) -> None:
        rng = np.random.default_rng(0)
        self.user_count = user_count
        self.user_weights = np.ones((1 + RESAMPLE_COUNT, user_count), dtype=np.uint8)
        """(1 + RESAMPLE_COUNT, users) the number of times that each sample contains each user."""
        for weights in self.user_weights[RESAMPLES]:
            weights[:] = np.bincount(rng.integers(user_count, size=user_count), minlength=user_count)

    def resample_mean(self, users: np.ndarray, values: np.ndarray) -> np.ndarray:
        return self._resample_ratio(users, values, np.ones(len(users)))

    def resample_f1(self, users: np.ndarray, labels: np.ndarray, predictions: np.ndarray) -> np.ndarray:
        true_positives = (labels & predictions).astype(float)
        return self._resample_ratio(users, 2 * true_positives, labels.astype(float) + predictions.astype(float))

    def resample_auc(self, users: np.ndarray, labels: np.ndarray, scores: np.ndarray) -> np.ndarray:
        """Compute `roc_auc_score` with each resample as its sample weights, sorting the scores only once."""
        negative_order = np.argsort(scores[~labels])
        negative_scores = scores[~labels][negative_order]
        negative_users = users[~labels][negative_order]
        positive_users = users[labels]
        lower_counts = np.searchsorted(negative_scores, scores[labels], side="left")
        lower_or_equal_counts = np.searchsorted(negative_scores, scores[labels], side="right")

        concordant_pairs = np.empty(len(self.user_weights))
        total_pairs = np.empty(len(self.user_weights))
        cumulative_weights = np.zeros(len(negative_users) + 1)
        for index, weights in enumerate(self.user_weights):
            np.cumsum(weights[negative_users], dtype=np.float64, out=cumulative_weights[1:])
            positive_weights = weights[positive_users]
            # The mean of the two counts gives a tie half the weight of a concordant pair.
            outranked_weights = (cumulative_weights[lower_counts] + cumulative_weights[lower_or_equal_counts]) / 2
            concordant_pairs[index] = positive_weights @ outranked_weights
            total_pairs[index] = positive_weights.sum() * cumulative_weights[-1]
        return _divide_or_nan(concordant_pairs, total_pairs)

    def _resample_ratio(self, users: np.ndarray, numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
        user_sums = np.array(
            [np.bincount(users, weights=values, minlength=self.user_count) for values in (numerators, denominators)],
            dtype=float,
        )
        # One product per resample avoids a float copy of all of `user_weights`.
        numerator_sums, denominator_sums = np.array([user_sums @ weights for weights in self.user_weights]).T
        return _divide_or_nan(numerator_sums, denominator_sums)


def _divide_or_nan(numerators: np.ndarray, denominators: np.ndarray) -> np.ndarray:
    return np.divide(numerators, denominators, out=np.full(len(numerators), np.nan), where=denominators > 0)
