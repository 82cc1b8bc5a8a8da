"""Ground-truth values, the sim-to-real metrics, and the benchmark that reports them."""

import copy
import runpy
from dataclasses import asdict, dataclass
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scripts import ROOT

from recsimu.errors import InputError
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.figures import BUILT_IN_POLICY_KINDS, compute_sim_to_real_metrics
from recsimu.worlds.truth import MIN_LOGGED_STEPS, GroundTruthValue, true_values


@dataclass
class ConstantPolicy:
    slate: list
    initial_histories: list | None = None

    def recommend(self, histories, k=1):
        if self.initial_histories is None:
            self.initial_histories = copy.deepcopy(histories)
        return [self.slate for _ in histories]


@pytest.fixture(scope="module")
def benchmark():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(ROOT / "benchmarks")
        return SimpleNamespace(runpy.run_path(str(ROOT / "benchmarks" / "sim_to_real.py")))


@pytest.mark.parametrize(("name", "has_sessions"), [("shop", False), ("leaving", True)])
def test_all_policies_start_from_the_same_users(name, has_sessions):
    policies = {"first": ConstantPolicy(["i3"]), "second": ConstantPolicy(["i3"])}
    values = true_values(WORLDS[name](), policies, episodes=30, horizon=10)
    assert list(values) == ["first", "second", "production", "oracle"]
    assert values["first"] == values["second"]
    assert policies["first"].initial_histories == policies["second"].initial_histories
    assert min(map(len, policies["first"].initial_histories)) >= MIN_LOGGED_STEPS
    assert (values["first"].session_length < 10) == has_sessions


@pytest.mark.parametrize(
    ("name", "slate", "message"),
    [
        ("custom", ["unknown"], "'unknown', which is not in the world's item_ids"),
        ("custom", ["i1", "i2"], "1 distinct item ids"),
        ("oracle", ["i1"], "'oracle' is also in insiders"),
    ],
)
def test_invalid_policy_is_rejected(name, slate, message):
    with pytest.raises(InputError, match=message):
        true_values(WORLDS["shop"](), {name: ConstantPolicy(slate)}, episodes=2)


def test_metrics_match_a_worked_example():
    true_rewards = {"custom": 0.2, "greedy": 1.2, "dqn": 1.0, "production": 0.8, "oracle": 1.6}
    truths = {
        name: GroundTruthValue(reward_per_step=reward, standard_error=0.06, reward_per_session=0, session_length=0)
        for name, reward in true_rewards.items()
    }
    estimated_rewards = np.array([0.6, 1.2, 1.3])
    estimates = pa.table(
        {
            "policy": ["custom", "greedy", "dqn"],
            "reward_per_step": estimated_rewards,
            "low": estimated_rewards - 0.2,
            "high": estimated_rewards + 0.2,
        }
    )
    expected = {
        "mean_error": 35 / 3,
        "pair_agreement": 2 / 3,
        "overclaim": 15,
        "interval_hits": 2 / 3,
        "interval_width": 20,
        "gain": 10,
        "regret": 10,
        "production": 40,
        "oracle": 80,
        "greedy": 60,
        "dqn": 50,
        "ddpg": np.nan,
        "greedy_share": 0.5,
        "dqn_share": 0.25,
        "ddpg_share": np.nan,
    }
    metrics = compute_sim_to_real_metrics(estimates, truths, recommended="dqn", k=2)
    assert metrics == pytest.approx(expected, nan_ok=True)


def test_benchmark_reports_only_sampling_error_for_an_exact_simulator(benchmark, tmp_path, capsys):
    world = WORLDS["leaving"](seed=3)

    def evaluate_in_world(policies, episodes, horizon):
        values = true_values(world, policies, episodes=episodes, horizon=horizon, seed=1, insiders=())
        return pa.Table.from_pylist(
            [
                asdict(value)
                | {"policy": name, "low": value.reward_per_step - 0.15, "high": value.reward_per_step + 0.15}
                for name, value in values.items()
            ]
        )

    def run_fake_pipeline(log_file, run_directory, flags):
        assert pq.read_table(log_file).num_rows == 5000
        assert flags == ["--seed", "3", "--session", "session", "--paper"]
        policies = {kind: ConstantPolicy([f"i{index}"]) for index, kind in enumerate(BUILT_IN_POLICY_KINDS)}
        return benchmark.RunResult(policies=policies, recommended=None, evaluate=evaluate_in_world)

    rows = benchmark.measure_world(
        world,
        tmp_path / "leaving",
        user_count=50,
        episode_count=100,
        extra_flags=["--paper"],
        run_pipeline=run_fake_pipeline,
    )
    assert rows[""]["mean_error"] < 8
    assert rows[""]["interval_hits"] == 1
    assert rows[", per session"]["gain"] == 0
    benchmark.print_metrics(rows)
    assert "| world | mean_error | pair_agreement |" in capsys.readouterr().out


def test_sardine_users_are_deep_copied_for_each_policy(benchmark):
    pytest.importorskip("sardine")
    policies = {"first": ConstantPolicy(["i3"]), "second": ConstantPolicy(["i3"])}
    values = true_values(benchmark.SardineWorld("bored", seed=0), policies, episodes=12, horizon=30)
    assert values["first"] == values["second"]
    assert values["oracle"].reward_per_step > values["production"].reward_per_step
