"""Compare the simulator with tuned LightGBM on KuaiRand-Pure, with its context, features and outcomes.

    python benchmarks/whole_data.py LOG USERS VIDEOS --out DIRECTORY

LOG holds the standard impressions of all tabs, with the columns user_id, video_id, time_ms, tab, is_click,
play_time_ms, is_like and is_hate. Both models train on the events before --test-from, and score each later event from
its user's earlier events. Neither reads the time, except as the order of the events.
"""

import time
from datetime import datetime, timedelta, timezone
from itertools import product
from pathlib import Path

import lightgbm
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from console import create_parser, print_header, print_row
from scoring import get_positive_mask
from sklearn.metrics import log_loss, roc_auc_score
from trees import PRIOR_COUNT, compute_event_features, compute_item_statistics

import recsimu
from recsimu.paper.bootstrap import ORIGINAL_SAMPLE, RESAMPLES, Bootstrap

FEEDBACK_COLUMN = "is_click"
CONTEXT_COLUMN = "tab"
WATCH_COLUMN = "play_time_ms"
LIKE_COLUMN = "is_like"
OUTCOME_COLUMNS = (WATCH_COLUMN, LIKE_COLUMN, "is_hate")
TIME_ZONE = timezone(timedelta(hours=8))
VALIDATION_DAYS = 4
"""LightGBM's hyperparameters are selected on this many days before the test period."""
MIN_TAB_EVENTS = 1000
FOLD_COUNT = 5
TAB_WINDOWS = (1, 5, 20, np.inf)
CATEGORICAL_PREFIXES = ("onehot_", "music_type")
MAX_TREE_COUNT = 2000
EARLY_STOPPING_ROUNDS = 30
BASE_PARAMETERS = {"objective": "binary", "learning_rate": 0.05, "feature_fraction": 0.5, "seed": 0, "verbose": -1}
PARAMETER_GRID = [
    BASE_PARAMETERS | {"num_leaves": leaf_count, "min_data_in_leaf": min_leaf_rows}
    for min_leaf_rows, leaf_count in product((100, 1000), (63, 15, 255))
]
"""In the order of the search. Last, small trees are tried with splits on sets of categories, which are slow."""


def parse_day(text):
    """Return the start of a day in Beijing, in milliseconds since 1970."""
    return int(1000 * datetime.fromisoformat(text).replace(tzinfo=TIME_ZONE).timestamp())


def select_events_before(log, end_time):
    return log.select_users(
        np.arange(log.users), np.add.reduceat(log.time < end_time, log.offsets[:-1], dtype=np.int64)
    )


def get_tabs(log):
    return log.context[CONTEXT_COLUMN].cast(pa.int64()).to_numpy()


def compute_previous_means(groups, values, window):
    """Average `values` over the previous `window` events of each event's group, with one zero as a prior."""
    order = np.argsort(groups, kind="stable")
    indices = np.arange(len(order))
    lengths = np.minimum(indices - np.searchsorted(groups[order], groups[order]), window).astype(int)
    exclusive_sums = np.cumsum(values[order]) - values[order]
    means = np.empty(len(order))
    means[order] = (exclusive_sums - exclusive_sums[indices - lengths]) / (lengths + 1)
    return means


def compute_tab_features(log, statistics_log, statistics_mask):
    """Return each event's tab, its item's statistics in that tab, and its user's earlier feedback in that tab."""
    tab_count = get_tabs(statistics_log).max() + 1
    known_tabs = get_tabs(statistics_log)[statistics_mask]
    known_items = statistics_log.item[statistics_mask].astype(np.int64)
    known_labels = get_positive_mask(statistics_log)[statistics_mask]
    tab_rates = (np.bincount(known_tabs, known_labels, tab_count) + 0.5) / (
        np.bincount(known_tabs, None, tab_count) + 1
    )
    shape = (len(log.item_ids), tab_count)
    pairs = known_items * tab_count + known_tabs
    counts = np.bincount(pairs, None, np.prod(shape)).reshape(shape)
    sums = np.bincount(pairs, known_labels - tab_rates[known_tabs], np.prod(shape)).reshape(shape)

    tabs = get_tabs(log)
    item_effects = (sums.sum(1) / (counts.sum(1) + PRIOR_COUNT))[log.item]
    pair_effects = (sums / (counts + PRIOR_COUNT))[log.item, tabs]
    pair_shares = (counts / (counts.sum(1, keepdims=True) + 1))[log.item, tabs]
    residuals = get_positive_mask(log) - tab_rates[tabs] - pair_effects
    users = log.get_event_users()
    user_tabs = users * tab_count + tabs
    user_items = users * len(log.item_ids) + log.item
    ones = np.ones(log.events)
    columns = [tabs, tab_rates[tabs], item_effects, pair_effects, pair_shares]
    columns += [
        compute_previous_means(groups, residuals, window) for groups in (users, user_tabs) for window in TAB_WINDOWS
    ]
    columns += [compute_previous_means(users, tab_rates[tabs], window) for window in TAB_WINDOWS]
    columns += [compute_previous_means(groups, ones, np.inf) for groups in (user_tabs, user_items)]
    columns.append(compute_previous_means(user_items, residuals, np.inf))
    return np.column_stack(columns)


def compute_outcome_features(log, statistics_log, statistics_mask):
    """For each outcome, return the item's means, and the user's earlier values: in all events and in the clicks."""
    users = log.get_event_users()
    user_tabs = users * (get_tabs(statistics_log).max() + 1) + get_tabs(log)
    is_click = get_positive_mask(log)
    known_items = statistics_log.item[statistics_mask]
    known_clicks = get_positive_mask(statistics_log)[statistics_mask]
    columns = []
    for name in OUTCOME_COLUMNS:
        # The square root shortens the tail of the watch time, and leaves a flag as it is.
        known_scores = np.sqrt(statistics_log.outcomes[name][statistics_mask], dtype=np.float64)
        item_means = []
        for mask in (slice(None), known_clicks, ~known_clicks):
            prior_count = PRIOR_COUNT / np.mean(known_scores[mask] > 0) ** 0.5
            sums = np.bincount(known_items[mask], known_scores[mask], len(log.item_ids))
            counts = np.bincount(known_items[mask], None, len(log.item_ids))
            item_means.append(((sums + prior_count * known_scores[mask].mean()) / (counts + prior_count))[log.item])
        scores = np.sqrt(log.outcomes[name], dtype=np.float64)
        residuals = scores - np.where(is_click, item_means[1], item_means[2])
        columns += item_means
        columns += [compute_previous_means(users, scores, window) for window in TAB_WINDOWS]
        columns += [compute_previous_means(users, residuals * mask, np.inf) for mask in (is_click, ~is_click)]
        columns.append(compute_previous_means(user_tabs, scores, np.inf))
    return np.column_stack(columns)


def compute_history_features(log, training_mask):
    """A training event's item statistics come from the other folds' users, so that its label does not leak."""

    def compute_features(scored_log, statistics_mask):
        event_features = compute_event_features(scored_log, compute_item_statistics(log, statistics_mask))
        tab_features = compute_tab_features(scored_log, log, statistics_mask)
        outcome_features = compute_outcome_features(scored_log, log, statistics_mask)
        return np.hstack([tab_features, event_features, outcome_features], dtype=np.float32)

    features = compute_features(log, training_mask)
    event_folds = log.get_event_users() % FOLD_COUNT
    for fold in range(FOLD_COUNT):
        fold_mask = event_folds == fold
        fold_log = log.select_users(np.arange(fold, log.users, FOLD_COUNT))
        fold_features = compute_features(fold_log, training_mask & ~fold_mask)
        features[fold_mask & training_mask] = fold_features[training_mask[fold_mask]]
    return features


def read_table_features(path, ids):
    """Return `(ids, columns)` numbers from a table whose first column is the id, and which columns are categories."""
    table = pyarrow.csv.read_csv(path)
    table = table.take(pc.index_in(ids, table[0].cast(pa.string()).combine_chunks())).remove_column(0)
    columns = []
    is_categorical = []
    for name, cells in zip(table.column_names, table.columns, strict=True):
        is_text = cells.type == pa.string() or pa.types.is_date(cells.type)
        is_categorical.append(is_text or name.startswith(CATEGORICAL_PREFIXES))
        values = pc.dictionary_encode(cells).combine_chunks().indices if is_categorical[-1] else cells
        columns.append(values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False))
    return np.column_stack(columns), is_categorical


def build_features(log, table_paths, training_mask):
    """Return `(events, features)`, the indices of the tables' categories, and the index of the tab."""
    user_features, is_user_category = read_table_features(table_paths[0], log.user_ids)
    item_features, is_item_category = read_table_features(table_paths[1], log.item_ids)
    table_features = np.hstack([user_features[log.get_event_users()], item_features[log.item]])
    features = np.hstack([table_features, compute_history_features(log, training_mask)])
    return features, np.flatnonzero(is_user_category + is_item_category).tolist(), table_features.shape[1]


def search_parameters(features, labels, candidates, training_mask, validation_mask, budget_seconds):
    """Return the best of `candidates` and its tree count. None is started after `budget_seconds` of CPU time."""
    deadline = time.process_time() + budget_seconds
    results = []
    for categories, parameters in candidates:
        dataset = lightgbm.Dataset(features[training_mask], labels[training_mask], categorical_feature=categories)
        booster = lightgbm.train(
            parameters,
            dataset,
            MAX_TREE_COUNT,
            valid_sets=[dataset.create_valid(features[validation_mask], labels[validation_mask])],
            callbacks=[lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)],
        )
        loss = booster.best_score["valid_0"]["binary_logloss"]
        results.append((loss, categories, parameters, booster.best_iteration))
        print(f"Validation log loss {loss:.5f}: {booster.best_iteration} trees, {parameters}", flush=True)
        if time.process_time() > deadline:
            break
    return min(results, key=lambda result: result[0])[1:]


def predict_with_lightgbm(log, table_paths, validation_mask, test_mask, budget_seconds):
    """Return the test events' probabilities of each of `get_labels`.

    The validation events select the size and number of the trees, and whether the tables' categories are split as sets
    or as ordered codes. They are scored with statistics of earlier events, as the test events are.
    """
    early_mask = ~validation_mask & ~test_mask
    features, table_categories, tab_index = build_features(log, table_paths, early_mask)
    candidates = [([tab_index], parameters) for parameters in PARAMETER_GRID]
    candidates.append(([*table_categories, tab_index], PARAMETER_GRID[1]))
    labels = get_labels(log)
    winners = {
        name: search_parameters(features, values, candidates, early_mask, validation_mask, budget_seconds)
        for name, values in labels.items()
    }
    features, _, _ = build_features(log, table_paths, ~test_mask)
    predictions = {}
    for name, (categories, parameters, tree_count) in winners.items():
        dataset = lightgbm.Dataset(features[~test_mask], labels[name][~test_mask], categorical_feature=categories)
        predictions[name] = lightgbm.train(parameters, dataset, tree_count).predict(features[test_mask])
    return predictions


def get_labels(log):
    return {FEEDBACK_COLUMN: get_positive_mask(log), LIKE_COLUMN: log.outcomes[LIKE_COLUMN] > 0}


def print_scores(name, users, labels, predictions):
    """Print each model's metrics for the column `name`, and the simulator's AUC gain over LightGBM."""
    print_header(name, "AUC", "Log loss")
    for model, probabilities in predictions.items():
        print_row(model, f"{roc_auc_score(labels, probabilities):.4f}", f"{log_loss(labels, probabilities):.4f}")

    bootstrap = Bootstrap(users.max() + 1)
    simulator_aucs = bootstrap.resample_auc(users, labels, predictions["recsimu"])
    gains = simulator_aucs - bootstrap.resample_auc(users, labels, predictions["LightGBM"])
    low, high = np.quantile(gains[RESAMPLES], [0.025, 0.975])
    print(f"\nAUC gain {gains[ORIGINAL_SAMPLE]:+.4f}; 95% interval over users {low:+.4f} to {high:+.4f}")


def print_means(tabs, columns):
    """Print the mean of each of `columns` over all events, and in each frequent tab."""
    print_header("Tab", "Events", *columns)
    masks = {tab: tabs == tab for tab in np.flatnonzero(np.bincount(tabs) >= MIN_TAB_EVENTS)}
    for tab, mask in ({"all": tabs >= 0} | masks).items():
        print_row(tab, f"{np.count_nonzero(mask):,}", *(f"{values[mask].mean():.3f}" for values in columns.values()))


def main():
    parser = create_parser(__doc__)
    parser.add_argument("log")
    parser.add_argument("users")
    parser.add_argument("videos")
    parser.add_argument("--test-from", type=parse_day, default="2022-04-22")
    parser.add_argument("--test-until", type=parse_day, help="Drop the events from this day on.")
    parser.add_argument("--sample-users", type=float, help="The fraction of users to keep.")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--search-seconds", type=float, default=120, help="LightGBM's CPU budget for each column.")
    parser.add_argument("--out", type=Path, required=True, help="The directory that caches LightGBM's predictions.")
    arguments = parser.parse_args()
    log = recsimu.read_log(
        arguments.log,
        feedback=FEEDBACK_COLUMN,
        context=[CONTEXT_COLUMN],
        outcomes=OUTCOME_COLUMNS,
        sample_users=arguments.sample_users,
    ).with_user_features(recsimu.read_users(arguments.users))
    if arguments.test_until:
        log = select_events_before(log, arguments.test_until)
    test_mask = log.time >= arguments.test_from
    validation_mask = ~test_mask & (
        log.time >= arguments.test_from - timedelta(VALIDATION_DAYS) / timedelta(milliseconds=1)
    )
    print(f"{np.count_nonzero(~test_mask):,} training events, {np.count_nonzero(test_mask):,} test events", flush=True)

    arguments.out.mkdir(parents=True, exist_ok=True)
    cache_path = arguments.out / f"lightgbm_{log.events}_{arguments.test_from}_{arguments.search_seconds:g}.npz"
    if not cache_path.exists():
        table_paths = (arguments.users, arguments.videos)
        predictions = predict_with_lightgbm(log, table_paths, validation_mask, test_mask, arguments.search_seconds)
        np.savez(cache_path, **predictions)
    tree_predictions = np.load(cache_path)

    training_log = select_events_before(log, arguments.test_from)
    simulator = recsimu.fit(training_log, items=recsimu.read_items(arguments.videos), seed=arguments.seed)
    metrics = simulator.predict_metrics(log, test_mask).T
    predictions = dict(zip((FEEDBACK_COLUMN, *OUTCOME_COLUMNS), metrics[1:], strict=True))
    for name, labels in get_labels(log).items():
        model_predictions = {"recsimu": predictions[name], "LightGBM": tree_predictions[name]}
        print_scores(name, log.get_event_users()[test_mask], labels[test_mask], model_predictions)
    print_means(
        get_tabs(log)[test_mask],
        {
            "Real click rate": get_positive_mask(log)[test_mask],
            "recsimu": predictions[FEEDBACK_COLUMN],
            "LightGBM": tree_predictions[FEEDBACK_COLUMN],
            "Real seconds watched": log.outcomes[WATCH_COLUMN][test_mask] / 1000,
            "Predicted": predictions[WATCH_COLUMN] / 1000,
        },
    )


if __name__ == "__main__":
    main()
