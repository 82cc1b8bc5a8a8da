"""The split and the replay estimates of benchmarks/kuairand.py, on synthetic files with KuaiRand's columns."""

import runpy
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pytest
from scripts import ROOT

import recsimu
from recsimu.errors import InputError
from recsimu.worlds.figures import BUILT_IN_POLICY_KINDS

USER_COUNT = 300
ITEM_COUNT = 200
CLICKED_ITEM_COUNT = 50
"""Every user clicks exactly the items whose id is below this."""
TEST_START_MS = 1_650_816_000_000
ROW_COUNT = 12_000


@pytest.fixture(scope="module")
def benchmark():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(ROOT / "benchmarks")
        return SimpleNamespace(runpy.run_path(str(ROOT / "benchmarks" / "kuairand.py")))


@pytest.fixture
def files(tmp_path):
    """In each file, half of the rows precede the test period and a quarter are outside the main feed."""
    rng = np.random.default_rng(0)
    paths = [tmp_path / "standard.csv", tmp_path / "random.csv"]
    for is_random, path in enumerate(paths):
        items = rng.integers(ITEM_COUNT, size=ROW_COUNT)
        columns = {
            "user_id": rng.integers(USER_COUNT, size=ROW_COUNT),
            "video_id": items,
            "time_ms": TEST_START_MS + 1000 * (np.arange(ROW_COUNT) - ROW_COUNT // 2),
            "is_click": (items < CLICKED_ITEM_COUNT).astype(int),
            "is_rand": np.full(ROW_COUNT, is_random),
            "tab": np.resize([1, 1, 1, 0], ROW_COUNT),
        }
        pyarrow.csv.write_csv(pa.table(columns), path)
    return paths


def split_files(benchmark, files, random_row_count):
    standard_file, random_file = files
    standard = benchmark.read_impressions([standard_file], user_fraction=1, is_random=False)
    random = benchmark.read_impressions([random_file], user_fraction=1, is_random=True)
    return benchmark.split_impressions(standard, random, random_row_count, seed=0)


def test_training_rows_precede_the_test_rows(benchmark, files):
    training_rows, test_rows = split_files(benchmark, files, random_row_count=100)
    assert np.bincount(training_rows["is_rand"]).tolist() == [4500, 100]
    assert np.bincount(test_rows["is_rand"]).tolist() == [0, 4500]
    assert np.max(training_rows["timestamp"]) < TEST_START_MS == np.min(test_rows["timestamp"])


def test_replay_recovers_known_policy_values(benchmark, files, capsys):
    def create_policy(first_item):
        return SimpleNamespace(
            recommend=lambda histories, k: [[str(first_item + rank) for rank in range(k)] for _ in histories]
        )

    def evaluate_exactly(policies, episodes, horizon, seed):
        slates = [policy.recommend([[]] * episodes) for policy in policies.values()]
        values = np.mean(np.array(slates).astype(int) < CLICKED_ITEM_COUNT, axis=(1, 2))
        return pa.table({"policy": list(policies), "reward_per_step": values, "low": values, "high": values + 0.1})

    training_rows, test_rows = split_files(benchmark, files, random_row_count=0)
    policies = dict(zip(BUILT_IN_POLICY_KINDS, map(create_policy, [100, 100, 0, 25, 150]), strict=True))
    result = SimpleNamespace(policies=policies, recommended="ddpg", evaluate=evaluate_exactly)
    metrics = benchmark.measure_run(result, recsimu.read_log(training_rows), test_rows, episode_count=500, seed=0)
    assert [metrics["greedy"], metrics["ddpg"], metrics["false_recommendation"]] == pytest.approx([100, 0, 1])
    assert metrics["dqn"] == pytest.approx(50, abs=4)
    assert "| greedy | 100.0 | 100.0 to 110.0 | 100.0 ± 0.0 |" in capsys.readouterr().out


def test_swapped_files_are_rejected(benchmark, files):
    with pytest.raises(InputError, match=r"--standard file must have is_rand = 0, but .*random\.csv"):
        split_files(benchmark, files[::-1], random_row_count=0)


def test_too_many_random_rows_are_rejected(benchmark, files):
    with pytest.raises(InputError, match="--random-rows must be between 0 and 4500, not 5000"):
        split_files(benchmark, files, random_row_count=5000)
