"""Compare the default simulator with tuned LightGBM at predicting a positive in the last tenth of each history.

    python benchmarks/trees.py LOG

Both are trained on the first nine tenths, and score each event from its user's earlier events.
"""

from itertools import product
from typing import NamedTuple

import lightgbm
import numpy as np
from console import create_parser, print_header, print_row
from scipy import sparse
from scoring import get_positive_mask, predict_positive_probability
from sklearn.decomposition import TruncatedSVD
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.preprocessing import normalize

import recsimu
from recsimu.data.splits import get_validation_and_test_masks, select_training_events
from recsimu.evaluation.accuracy import compute_calibration_bins, compute_calibration_error
from recsimu.paper.bootstrap import ORIGINAL_SAMPLE, RESAMPLES, Bootstrap

FOLD_COUNT = 10
SVD_RANK = 16
PRIOR_COUNT = 10
RESIDUAL_WINDOWS = (1, 2, 3, 5, 10, 20, np.inf)
SIMILARITY_WINDOWS = (5, np.inf)
MAX_TREE_COUNT = 2000
EARLY_STOPPING_ROUNDS = 30
BASE_PARAMETERS = {"objective": "binary", "learning_rate": 0.05, "feature_fraction": 0.7, "seed": 0, "verbose": -1}
PARAMETER_GRID = [
    BASE_PARAMETERS | {"num_leaves": leaf_count, "min_data_in_leaf": min_leaf_rows}
    for leaf_count, min_leaf_rows in product((7, 15, 31, 63), (50, 300))
]


class ItemStatistics(NamedTuple):
    positive_rates: np.ndarray
    """`(items,)` smoothed toward the global rate."""
    event_counts: np.ndarray
    embeddings: np.ndarray
    """`(items, SVD_RANK)` unit vectors."""


def compute_item_statistics(log, event_mask):
    item_count = len(log.item_ids)
    items = log.item[event_mask]
    users = log.get_event_users()[event_mask]
    is_positive = get_positive_mask(log)[event_mask]
    event_counts = np.bincount(items, minlength=item_count)
    positive_counts = np.bincount(items[is_positive], minlength=item_count)
    matrix = sparse.csr_array((np.where(is_positive, 1.5, 0.5), (items, users)), shape=(item_count, log.users))
    return ItemStatistics(
        positive_rates=(positive_counts + PRIOR_COUNT * is_positive.mean()) / (event_counts + PRIOR_COUNT),
        event_counts=event_counts,
        embeddings=normalize(TruncatedSVD(SVD_RANK, random_state=0).fit_transform(matrix)),
    )


def compute_event_features(log, item_statistics):
    """Return `(events, features)` features of each event's item and of its user's earlier events."""
    labels = get_positive_mask(log).astype(np.float64)
    item_rates = item_statistics.positive_rates[log.item]
    embeddings = item_statistics.embeddings[log.item]
    residuals = labels - item_rates
    history_lengths = log.get_event_positions()

    def compute_window_mean(values, window=np.inf):
        """Average `values` over the user's previous `window` events, with one zero as a prior."""
        exclusive_sums = np.cumsum(values, axis=0) - values
        lengths = np.minimum(history_lengths, window).astype(int)
        window_sums = exclusive_sums - exclusive_sums[np.arange(log.events) - lengths]
        return (window_sums.T / (lengths + 1)).T

    columns = [
        item_rates,
        item_statistics.event_counts[log.item],
        history_lengths,
        compute_window_mean(item_rates),
        compute_window_mean(np.eye(len(log.classes))[log.feedback]),
        *(compute_window_mean(residuals, window) for window in RESIDUAL_WINDOWS),
    ]
    for weights, window in product((labels, 1 - labels, residuals, np.ones(log.events)), SIMILARITY_WINDOWS):
        profiles = compute_window_mean(embeddings * weights[:, None], window)
        columns.append(np.vecdot(profiles, embeddings))
    return np.column_stack(columns)


def compute_cross_fitted_features(log, test_mask):
    """A training event's item statistics come from the other folds' users, so that its label does not leak."""
    features = compute_event_features(log, compute_item_statistics(log, ~test_mask))
    event_folds = log.get_event_users() % FOLD_COUNT
    for fold in range(FOLD_COUNT):
        fold_mask = event_folds == fold
        fold_log = log.select_users(np.arange(fold, log.users, FOLD_COUNT))
        fold_features = compute_event_features(fold_log, compute_item_statistics(log, ~test_mask & ~fold_mask))
        features[fold_mask & ~test_mask] = fold_features[~test_mask[fold_mask]]
    return features


def predict_with_lightgbm(log, validation_mask, test_mask):
    """Return the test events' probabilities. The size and number of the trees are selected on validation events."""
    features = compute_cross_fitted_features(log, test_mask)
    labels = get_positive_mask(log)

    def build_dataset(event_mask):
        return lightgbm.Dataset(features[event_mask], labels[event_mask])

    boosters = [
        lightgbm.train(
            parameters,
            build_dataset(~validation_mask & ~test_mask),
            num_boost_round=MAX_TREE_COUNT,
            valid_sets=[build_dataset(validation_mask)],
            callbacks=[lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
        )
        for parameters in PARAMETER_GRID
    ]
    best_index = np.argmin([booster.best_score["valid_0"]["binary_logloss"] for booster in boosters])
    final_booster = lightgbm.train(
        PARAMETER_GRID[best_index], build_dataset(~test_mask), num_boost_round=boosters[best_index].best_iteration
    )
    return final_booster.predict(features[test_mask])


def main():
    parser = create_parser(__doc__)
    parser.add_argument("log")
    log = recsimu.read_log(parser.parse_args().log)
    validation_mask, test_mask = get_validation_and_test_masks(log)
    labels = get_positive_mask(log)[test_mask]
    predictions = {
        "recsimu": predict_positive_probability(recsimu.fit(select_training_events(log)), log, test_mask),
        "LightGBM": predict_with_lightgbm(log, validation_mask, test_mask),
    }
    print_header("Model", "AUC", "Log loss", "Calibration error")
    for name, probabilities in predictions.items():
        metrics = (
            roc_auc_score(labels, probabilities),
            log_loss(labels, probabilities),
            compute_calibration_error(compute_calibration_bins(labels, probabilities)),
        )
        print_row(name, *(f"{metric:.4f}" for metric in metrics))

    bootstrap = Bootstrap(log.users)
    users = log.get_event_users()[test_mask]
    aucs = {name: bootstrap.resample_auc(users, labels, probabilities) for name, probabilities in predictions.items()}
    gains = aucs["recsimu"] - aucs["LightGBM"]
    low, high = np.quantile(gains[RESAMPLES], [0.025, 0.975])
    print(f"\nAUC gain {gains[ORIGINAL_SAMPLE]:+.4f}; 95% interval over users {low:+.4f} to {high:+.4f}")


if __name__ == "__main__":
    main()
