"""Simulators, policies and runs that release 0.1.0 saved still load, give the same outputs and resume."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest

import recsimu
from recsimu.app.cli import run_command
from recsimu.simulation.episode_batch import EpisodeBatch

CASES = ("repeats", "no_repeats", "sessions", "slates", "item_features", "paper")
POLICY_KINDS = ("dqn", "ddpg", "greedy", "popular", "logger")
SIMULATORS = [*(f"simulators/{case}" for case in CASES), "runs/finished/simulator"]
POLICIES = [*(f"policies/{case}" for case in CASES), *(f"runs/finished/policies/{kind}" for kind in POLICY_KINDS)]


@pytest.fixture(scope="module")
def fixture_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("format_1")
    with tarfile.open(Path(__file__).parent / "fixtures" / "format_1.tar.xz") as archive:
        archive.extractall(directory)
    return directory


@pytest.fixture(scope="module")
def expected(fixture_directory):
    return json.loads((fixture_directory / "expected.json").read_text())


def read_json(path):
    return json.loads(path.read_text())


def resume_run(fixture_directory, run_directory):
    config = fixture_directory / "runs" / f"{run_directory.name}.toml"
    return run_command(
        ["run", f"{fixture_directory}/logs/repeats.csv", "--out", str(run_directory), "--config", str(config)]
    )


@pytest.mark.parametrize("round_trip", [False, True])
@pytest.mark.parametrize("name", SIMULATORS)
def test_simulator_reproduces_the_released_predictions(fixture_directory, expected, tmp_path, name, round_trip):
    case = expected["simulators"][name]
    simulator = recsimu.load_simulator(fixture_directory / name)
    if round_trip:
        simulator.save(tmp_path / "simulator")
        simulator = recsimu.load_simulator(tmp_path / "simulator")
    log = recsimu.read_log(fixture_directory / "logs" / f"{case['log']}.csv", **case["read_options"])
    predictions = simulator.predict(log).slice(0, 120).to_pydict()
    assert predictions.keys() == case["predictions"].keys()
    for column, values in case["predictions"].items():
        assert predictions[column] == (pytest.approx(values, abs=1e-4) if column.startswith("p_") else values)
    observations = simulator.observer.observe(simulator.fitted.vocabulary.encode(case["histories"])).state.T
    np.testing.assert_allclose(observations, case["observations"], atol=1e-4)


@pytest.mark.parametrize("name", SIMULATORS)
def test_simulator_reproduces_the_released_transitions(fixture_directory, expected, name):
    case = expected["simulators"][name]
    simulator = recsimu.load_simulator(fixture_directory / name)
    users = np.arange(8)
    episodes = EpisodeBatch(simulator, len(users), "test", 10, evaluate_all_members=True)
    history_lengths = np.minimum(simulator.initial_states.histories.lengths[users], 12)
    episodes.reset(np.random.default_rng(0), users, history_lengths)
    outcomes = [episodes.step(items) for items in np.array(case["step_items"])]
    np.testing.assert_allclose([outcome.probabilities for outcome in outcomes], case["step_probabilities"], atol=1e-4)
    hazards = [outcome.hazard for outcome in outcomes if outcome.hazard is not None]
    np.testing.assert_allclose(hazards, case["step_hazards"], atol=1e-4)


@pytest.mark.parametrize("round_trip", [False, True])
@pytest.mark.parametrize("name", POLICIES)
def test_policy_reproduces_the_released_recommendations(fixture_directory, expected, tmp_path, name, round_trip):
    case = expected["policies"][name]
    directory = fixture_directory / name
    if round_trip:
        recsimu.load_policy(directory).save(tmp_path / "policy")
        directory = tmp_path / "policy"
    for k, recommendations in case["recommendations"].items():
        assert recsimu.load_policy(directory).recommend(case["histories"], k=int(k)) == recommendations


def test_item_features_still_embed_new_items(fixture_directory, tmp_path):
    (tmp_path / "items.csv").write_text("item_id,title,genre,price\nnew,New title,genre1,3.0\n")
    policy = recsimu.load_policy(fixture_directory / "policies/item_features").with_items(tmp_path / "items.csv")
    assert policy.recommend([[]], allowed=["new"]) == [["new"]]


@pytest.mark.usefixtures("ray_running")
def test_finished_run_is_unchanged_and_can_be_continued(fixture_directory, tmp_path):
    run_directory = shutil.copytree(fixture_directory / "runs/finished", tmp_path / "finished")
    summary = read_json(run_directory / "summary.json")
    assert resume_run(fixture_directory, run_directory) == 0
    assert read_json(run_directory / "summary.json") == summary

    curve = read_json(run_directory / "checkpoints/ddpg/lesson.json")["curve"]
    assert run_command(["pretrain", str(run_directory), "--agent", "ddpg", "--agent-steps", "8000"]) == 0
    assert read_json(run_directory / "checkpoints/ddpg/lesson.json")["curve"][: len(curve)] == curve
    assert run_command(["evaluate", str(run_directory)]) == 0
    updated_summary = read_json(run_directory / "summary.json")
    assert updated_summary["agent_steps"] == {
        "dqn": summary["agent_steps"]["dqn"],
        "ddpg": 2 * summary["agent_steps"]["ddpg"],
    }
    assert updated_summary["simulator"] == summary["simulator"]
    assert updated_summary["policies"]["dqn"]["reward_per_step"] == pytest.approx(
        summary["policies"]["dqn"]["reward_per_step"], abs=1e-3
    )


@pytest.mark.usefixtures("ray_running")
def test_run_interrupted_in_training_resumes_from_its_checkpoint(fixture_directory, tmp_path):
    run_directory = shutil.copytree(fixture_directory / "runs/interrupted_agent", tmp_path / "interrupted_agent")
    progress = read_json(run_directory / "checkpoints/dqn/lesson.json")
    assert resume_run(fixture_directory, run_directory) == 0
    summary = read_json(run_directory / "summary.json")
    assert set(summary["policies"]) == set(POLICY_KINDS)
    assert summary["agent_steps"]["dqn"] == progress["steps"]
    assert read_json(run_directory / "checkpoints/dqn/lesson.json") == progress


@pytest.mark.usefixtures("ray_running")
def test_run_interrupted_in_the_search_keeps_its_trials(fixture_directory, tmp_path):
    run_directory = shutil.copytree(fixture_directory / "runs/interrupted_search", tmp_path / "interrupted_search")
    trial = read_json(run_directory / "search/journal.json")["trials"][0]
    assert resume_run(fixture_directory, run_directory) == 0
    trial_rows = pyarrow.parquet.read_table(run_directory / "trials.parquet").to_pylist()
    objectives = {row["trial"]: row["objective"] for row in trial_rows}
    assert objectives[trial["trial"]] == trial["rounds"][-1]["objective"]
    assert read_json(run_directory / "summary.json")["trials"] == 3
