"""Compare the simulator's policy values with real users' responses to uniformly random impressions.

    python benchmarks/kuairand.py --data ~/KuaiRand-Pure --random-rows 10000 --seed 0

Unrecognized flags are passed to `recsimu run`. docs/worlds.md describes the protocol and the metrics.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import batched, pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from console import create_parser, print_header, print_row
from scipy import sparse
from sim_to_real import run_recsimu
from sklearn.decomposition import TruncatedSVD

import recsimu
from recsimu.errors import InputError
from recsimu.worlds.figures import AGENT_KINDS, compute_estimate_metrics
from recsimu.worlds.truth import GroundTruthValue
from recsimu.worlds.world import select_top_columns

CREDIT = "Data: KuaiRand-Pure (Gao et al., CIKM 2022), CC BY-SA 4.0."
STANDARD_FILES = ("log_standard_4_08_to_4_21_pure.csv", "log_standard_4_22_to_5_08_pure.csv")
RANDOM_FILES = ("log_random_4_22_to_5_08_pure.csv",)
COLUMN_NAMES = {
    "user_id": "user_id",
    "video_id": "item_id",
    "time_ms": "timestamp",
    "is_click": "click",
    "is_rand": "is_rand",
}
MAIN_FEED_TAB = 1
TEST_START_MS = int(datetime.fromisoformat("2022-04-25T00:00+08:00").timestamp()) * 1000
USER_BUCKET_COUNT = 1000

SET_SIZE = 50
RECOMMENDED_SET_SIZE = 10
WIDE_SET_DIVISOR = 8
PRIOR_IMPRESSION_COUNT = 20
PRIOR_HISTORY_LENGTH = 5
MAX_SVD_RANK = 48
MIN_WEIGHT_DIVISOR = 10
"""A user's test rows have a total weight of 1, or less if there are fewer than this, which bounds the variance."""
MIN_RANKING_GAP = 3.0
USERS_PER_BATCH = 1000


def read_impressions(files, user_fraction, is_random):
    """Return the main feed's rows of CSV or Parquet `files`, for a fixed `user_fraction` of the users."""
    tables = []
    for file in files:
        if not file.is_file():
            raise InputError(f"{file} is not a file.")
        dataset = ds.dataset(file, format="parquet" if file.suffix == ".parquet" else "csv")
        if missing_columns := sorted({*COLUMN_NAMES, "tab"} - set(dataset.schema.names)):
            raise InputError(f"{file} is not a KuaiRand log: it has no column {missing_columns[0]!r}.")
        if dataset.count_rows(filter=pc.field("is_rand") != int(is_random)):
            flag = "--random" if is_random else "--standard"
            raise InputError(f"Every row of a {flag} file must have is_rand = {is_random:d}, but {file} has others.")
        tables.append(dataset.to_table(list(COLUMN_NAMES), filter=pc.field("tab") == MAIN_FEED_TAB))
    table = pa.concat_tables(tables, promote_options="permissive").rename_columns(COLUMN_NAMES)
    return table.filter(table["user_id"].to_numpy() % USER_BUCKET_COUNT < user_fraction * USER_BUCKET_COUNT)


def split_impressions(standard, random, random_row_count, seed):
    """Return the training rows, which precede `TEST_START_MS`, and the later random rows."""
    is_training = pc.field("timestamp") < TEST_START_MS
    training_rows = standard.filter(is_training)
    early_random_rows = random.filter(is_training)
    if not 0 <= random_row_count <= len(early_random_rows):
        raise InputError(f"--random-rows must be between 0 and {len(early_random_rows)}, not {random_row_count}.")
    if random_row_count:
        indices = np.random.default_rng(seed).choice(len(early_random_rows), random_row_count, replace=False)
        training_rows = pa.concat_tables([training_rows, early_random_rows.take(indices)], promote_options="permissive")
    else:
        training_rows = training_rows.drop_columns("is_rand")
    return training_rows, random.filter(~is_training)


class LoggedHistories:
    """The training log, as the histories that policies read. Matrix columns are indices into `log.item_ids`."""

    def __init__(self, log):
        self.log = log
        self.item_names = log.item_ids.to_numpy(zero_copy_only=False)
        self.column_by_name = {name: column for column, name in enumerate(self.item_names)}
        label_names = np.array(log.classes.names, object)
        events = list(zip(self.item_names[log.item], label_names[log.feedback], strict=True))
        self.histories = [events[start:end] for start, end in pairwise(log.offsets)]
        self.is_production = np.ones(log.events, bool) if log.is_random is None else ~log.is_random
        self.is_click = log.feedback > log.classes.negative

    def encode_item_lists(self, item_lists):
        """Return a sparse `(lists, items)` mask."""
        rows = [[self.column_by_name[name] for name in set(names)] for names in item_lists]
        columns = np.fromiter((column for row in rows for column in row), np.int32)
        offsets = np.cumsum([0, *map(len, rows)])
        return sparse.csr_array((np.ones(len(columns), bool), columns, offsets), (len(rows), len(self.item_names)))

    def encode_histories(self, histories):
        return self.encode_item_lists([name for name, _ in history] for history in histories)

    def compute_production_value(self):
        """Return the mean over users of the click rate of their production impressions."""
        users = self.log.get_event_users()[self.is_production]
        impression_counts = np.bincount(users)
        click_counts = np.bincount(users, self.is_click[self.is_production])
        return np.mean(click_counts[impression_counts > 0] / impression_counts[impression_counts > 0])


@dataclass(frozen=True)
class SetPolicy:
    """Samples uniformly from each user's set. A set, unlike one item, matches enough random rows for a replay."""

    select_sets: Callable
    """Maps histories to a `(users, items)` mask."""
    item_names: np.ndarray
    rng: np.random.Generator

    def recommend(self, histories, k=1):
        return [
            self.rng.choice(self.item_names[is_member], k, replace=False).tolist()
            for is_member in self.select_sets(histories)
        ]


def select_policy_sets(logged, policy, set_size, histories):
    return logged.encode_item_lists(policy.recommend(histories, k=set_size)).toarray()


def select_top_unseen_sets(logged, compute_scores, set_size, histories):
    seen = logged.encode_histories(histories)
    is_unseen = ~seen.toarray()
    top_columns = select_top_columns(np.where(is_unseen, compute_scores(seen), -np.inf), set_size)
    is_top = np.zeros_like(is_unseen)
    np.put_along_axis(is_top, top_columns, True, axis=1)
    return is_top & is_unseen


def create_reference_selectors(logged):
    """Return the `select_sets` of eight recommenders that are fitted on the training log and repeat no item."""
    item_count = len(logged.item_names)
    items = logged.log.item[logged.is_production]
    is_click = logged.is_click[logged.is_production]
    impression_counts = np.bincount(items, minlength=item_count)
    smoothed_counts = impression_counts + PRIOR_IMPRESSION_COUNT
    click_rates = (
        np.bincount(items, is_click, item_count) + PRIOR_IMPRESSION_COUNT * is_click.mean()
    ) / smoothed_counts

    # The weights keep the most active users and the most shown items from dominating the factors.
    impressions = logged.encode_histories(logged.histories)
    user_weights = (impressions.sum(1) + PRIOR_HISTORY_LENGTH) ** -0.5
    item_weights = smoothed_counts**-0.25
    svd = TruncatedSVD(min(MAX_SVD_RANK, item_count // 10), random_state=0)
    svd.fit(impressions * user_weights[:, None] * item_weights)

    def score_by_svd(seen):
        reconstruction = svd.inverse_transform(svd.transform(seen * item_weights)) / item_weights
        # The second term breaks the ties of an empty history.
        return reconstruction + 1e-9 * impression_counts

    wide_set_size = item_count // WIDE_SET_DIVISOR
    definitions = {
        "uniform": (lambda _: 0.0, item_count),
        "least shown, wide": (lambda _: -impression_counts, wide_set_size),
        "best click rate": (lambda _: click_rates, SET_SIZE),
        "best click rate, wide": (lambda _: click_rates, wide_set_size),
        "most shown": (lambda _: impression_counts, SET_SIZE),
        "most shown, wide": (lambda _: impression_counts, wide_set_size),
        "SVD of impressions": (score_by_svd, SET_SIZE),
        "SVD of impressions, wide": (score_by_svd, wide_set_size),
    }
    return {name: partial(select_top_unseen_sets, logged, *definition) for name, definition in definitions.items()}


class ReplayEvaluator:
    """The click rate of the random rows that fall in a user's set estimates the one-step value of that set."""

    def __init__(self, logged, test_rows):
        log = logged.log
        table = pa.table(
            {
                "user": pc.index_in(test_rows["user_id"].cast(pa.string()), log.user_ids),
                "item": pc.index_in(test_rows["item_id"].cast(pa.string()), log.item_ids),
                "click": test_rows["click"],
            }
        ).drop_null()
        self.histories = logged.histories
        self.users, self.items, self.clicks = (column.to_numpy() for column in table.columns)
        self.weights = 1 / np.maximum(np.bincount(self.users), MIN_WEIGHT_DIVISOR)[self.users]

    def compute_value(self, name, select_sets):
        is_match = np.zeros(len(self.users), bool)
        for batch in batched(np.unique(self.users), USERS_PER_BATCH, strict=False):
            is_member = select_sets([self.histories[user] for user in batch])
            rows = np.flatnonzero(np.isin(self.users, batch))
            is_match[rows] = is_member[np.searchsorted(batch, self.users[rows]), self.items[rows]]
        if not is_match.any():
            raise InputError(f"No random impression is in the sets of {name!r}: raise --user-fraction.")
        weights = self.weights[is_match] / self.weights[is_match].sum()
        value = weights @ self.clicks[is_match]
        # One user's rows are correlated, so the standard error is clustered by user.
        user_residuals = np.bincount(self.users[is_match], weights * (self.clicks[is_match] - value))
        return GroundTruthValue(
            reward_per_step=value,
            standard_error=np.linalg.norm(user_residuals),
            reward_per_session=value,
            session_length=1,
        )


def measure_run(result, log, test_rows, episode_count, seed):
    """Print each policy's simulated and true value, and return the summary metrics."""
    logged = LoggedHistories(log)
    replay = ReplayEvaluator(logged, test_rows)
    reference_selectors = create_reference_selectors(logged)
    selectors = reference_selectors | {
        name: partial(select_policy_sets, logged, policy, SET_SIZE) for name, policy in result.policies.items()
    }
    policies = {
        name: SetPolicy(select_sets, logged.item_names, np.random.default_rng(seed))
        for name, select_sets in selectors.items()
    }
    estimates = result.evaluate(policies, episodes=episode_count, horizon=1, seed=seed)
    truths = {name: replay.compute_value(name, select_sets) for name, select_sets in selectors.items()}
    production_value = logged.compute_production_value()

    print_header("policy", "simulator", "interval", "truth")
    for row in estimates.to_pylist():
        interval = f"{100 * row['low']:.1f} to {100 * row['high']:.1f}"
        print_row(row["policy"], f"{100 * row['reward_per_step']:.1f}", interval, format_truth(truths[row["policy"]]))
    print_row("the production recommender", "", "", f"{100 * production_value:.1f}")

    is_false_recommendation = False
    if result.recommended:
        select_sets = partial(select_policy_sets, logged, result.policies[result.recommended], RECOMMENDED_SET_SIZE)
        truth = replay.compute_value(result.recommended, select_sets)
        is_false_recommendation = truth.reward_per_step + 2 * truth.standard_error < production_value
        print(f"\nRecommended: {result.recommended}, whose top {RECOMMENDED_SET_SIZE} earn {format_truth(truth)}.")
    else:
        print("\nRecommended: the production recommender.")
    true_rates = {name: 100 * truth.reward_per_step for name, truth in truths.items()}
    return {
        **compute_estimate_metrics(estimates, truths, min_ranking_gap=MIN_RANKING_GAP),
        "false_recommendation": float(is_false_recommendation),
        "best_own": max(true_rates[name] for name in result.policies),
        "best_peer": max(true_rates[name] for name in reference_selectors),
        **{name: true_rates[name] for name in AGENT_KINDS},
    }


def format_truth(truth):
    return f"{100 * truth.reward_per_step:.1f} ± {100 * truth.standard_error:.1f}"


def find_files(arguments):
    """Return the files of production impressions, and those of random impressions."""
    if arguments.data and not (arguments.standard or arguments.random):
        # The archive keeps its logs in a subdirectory.
        data_directory = arguments.data / "data"
        directory = data_directory if data_directory.is_dir() else arguments.data
        return [directory / name for name in STANDARD_FILES], [directory / name for name in RANDOM_FILES]
    if arguments.standard and arguments.random and not arguments.data:
        return arguments.standard, arguments.random
    raise InputError("Pass either --data with the directory of KuaiRand-Pure, or both --standard and --random.")


def run_benchmark(arguments, extra_flags, output_directory):
    if not 0 < arguments.user_fraction <= 1:
        raise InputError(f"--user-fraction must be above 0 and at most 1, not {arguments.user_fraction}.")
    standard_files, random_files = find_files(arguments)
    training_rows, test_rows = split_impressions(
        standard=read_impressions(standard_files, arguments.user_fraction, is_random=False),
        random=read_impressions(random_files, arguments.user_fraction, is_random=True),
        random_row_count=arguments.random_rows,
        seed=arguments.seed,
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    log_file = output_directory / "log.parquet"
    pq.write_table(training_rows, log_file)
    flags = ["--seed", str(arguments.seed), *(["--random", "is_rand"] if arguments.random_rows else [])]
    result = run_recsimu(log_file, output_directory / "run", [*flags, *extra_flags])

    metrics = measure_run(result, recsimu.read_log(log_file), test_rows, arguments.episodes, arguments.seed)
    print_header(*metrics)
    print_row(*(f"{value:.2f}" for value in metrics.values()))
    print(f"\nValues are clicks per 100 impressions, ± one standard error. {CREDIT}")


def main():
    parser = create_parser(f"{__doc__}\n{CREDIT}")
    parser.allow_abbrev = False
    parser.add_argument("--data", type=Path, help="the directory of your extracted download of KuaiRand-Pure")
    parser.add_argument("--standard", nargs="+", type=Path, help="CSV or Parquet files of production impressions")
    parser.add_argument("--random", nargs="+", type=Path, help="CSV or Parquet files of random impressions")
    parser.add_argument("--random-rows", type=int, default=0, help="random impressions to add to the training log")
    parser.add_argument("--user-fraction", type=float, default=1.0, help="below 1 for a faster and noisier run")
    parser.add_argument("--out", type=Path, help="keep the log and the run in this new directory")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--episodes", type=int, default=2000)
    arguments, extra_flags = parser.parse_known_args()
    if arguments.out and arguments.out.exists():
        parser.error(f"{arguments.out} already exists: pass another --out")
    with tempfile.TemporaryDirectory() as temporary_directory:
        try:
            run_benchmark(arguments, extra_flags, arguments.out or Path(temporary_directory))
        except InputError as error:
            parser.error(str(error))


if __name__ == "__main__":
    main()
