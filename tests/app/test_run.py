"""The full pipeline and its stages, on one run directory."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import filelock
import numpy as np
import pyarrow.parquet
import pytest
from cluster.fake_aws import start_fake_aws

import recsimu
from recsimu.app.cli import run_command
from recsimu.app.pipeline import agent_trainer, pretrain_stage, tune_stage
from recsimu.app.pipeline.budget import TimeBudget
from recsimu.data import splits
from recsimu.evaluation.accuracy import accuracy
from recsimu.storage.tables import write_table
from recsimu.worlds.table import table_of
from rllib_agents.off_policy import OffPolicy

FRAGMENT_STEPS = 4352
POLICIES = {"dqn", "ddpg", "greedy", "popular", "logger"}
SMALL_CONFIG = """
[simulator]
members = 2
passes = 0.5
[search]
learning_rate = { loguniform = [0.005, 0.02] }
model_options.generator.rank = { choice = [8, 12] }
n = 10
[job]
agent_steps = 4000
episodes = 20
horizon = 5
"""
AGENT_PLUGIN = """
from recsimu.policies.agents import DQNAgent
from recsimu.policies.registry import register_agent
from rllib_agents import DQNConfig

class MyopicAgent(DQNAgent):
    kind = "myopic"

def create_config():
    config = DQNConfig().training(gamma=0.0)
    config.agent_class = MyopicAgent
    return config

register_agent("myopic", description="DQN with gamma = 0", policy_class=MyopicAgent, config_factory=create_config)
"""


class ConstantPolicy:
    def recommend(self, histories, k=1):
        return [["i1"] for _ in histories]


def run_cli(*arguments):
    return run_command([str(argument) for argument in arguments])


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, log):
    directory = tmp_path_factory.mktemp("data_directory")
    write_table(table_of(log.select_users(np.arange(80))), directory / "log.csv")
    (directory / "small.toml").write_text(SMALL_CONFIG)
    return directory


@pytest.fixture(scope="module")
def input_arguments(data_directory):
    return data_directory / "log.csv", "--config", data_directory / "small.toml"


@pytest.fixture(scope="module")
def finished_run(ray_running, data_directory, input_arguments):
    flags = "--trials", 2, "--policy", f"ours={__name__}:ConstantPolicy"
    assert run_cli("run", *input_arguments, "--out", data_directory / "run", *flags) == 0
    return data_directory / "run"


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_run_writes_every_result(finished_run):
    summary = read_summary(finished_run)
    assert set(summary["policies"]) == POLICIES | {"ours"}
    assert all(row["low"] < row["reward_per_step"] < row["high"] for row in summary["policies"].values())
    assert summary["trials"] == 2
    assert set(summary["seconds"]) == {"start-up", "search", "fit", "dqn", "ddpg", "evaluate", "report"}
    assert summary["nodes"] == {"127.0.0.1": {"trials": 4, "agent_steps": 2 * FRAGMENT_STEPS, "episodes": 7 * 20}}
    assert len(pyarrow.parquet.read_table(finished_run / "trials.parquet")) == 4
    assert "ours" in (finished_run / "report.html").read_text()
    assert b"reward_per_step" in next((finished_run / "tensorboard/dqn").glob("*tfevents*")).read_bytes()
    for name in POLICIES:
        assert len(recsimu.load_policy(finished_run / "policies" / name).recommend([[]], k=2)[0]) == 2


def test_summary_scores_the_saved_simulator_on_the_held_out_events(finished_run, data_directory):
    log = recsimu.read_log(data_directory / "log.csv")
    held_out_mask = splits.get_held_out_mask(log, splits.compute_training_lengths(log))
    expected = accuracy(recsimu.load_simulator(finished_run / "simulator"), log, held_out_mask)
    assert read_summary(finished_run)["simulator"]["auc"] == pytest.approx(expected.auc, abs=1e-4)


def test_search_dimensions_are_in_the_table_the_winner_and_the_summary(finished_run):
    names = ["alpha", "beta", "lambda", "n", "learning_rate", "model_options.generator.rank"]
    training_names = ["model_options.rank", "model_options.training.weight_decay"]
    trials = pyarrow.parquet.read_table(finished_run / "trials.parquet")
    assert [field.name for field in trials.schema if field.metadata] == [
        name for name in [*names, *training_names] if name != "n"
    ]
    assert trials.schema.field("learning_rate").metadata == {b"role": b"hyperparameter", b"scale": b"log"}
    assert trials["n"].to_pylist() == [10] * 4
    winner = tomllib.loads((finished_run / "run.toml").read_text())["winner"]
    assert winner.keys() >= set(names)
    assert winner in trials.select(list(winner)).to_pylist()
    assert read_summary(finished_run)["best"] == winner


def test_agent_search_sets_the_hyperparameters_of_a_new_training(run_copy, tmp_path, capsys):
    (tmp_path / "agent.toml").write_text("[agent_search]\nhidden_dim = 8")
    arguments = "pretrain", run_copy, "--agent", "dqn", "--agent-trials", 2, "--config", tmp_path / "agent.toml"
    assert run_cli(*arguments) == 2
    assert "Pass another --seed" in capsys.readouterr().err
    assert run_cli(*arguments, "--seed", 1) == 0
    assert recsimu.load_policy(run_copy / "policies/dqn").hidden_dims == (8, 4)
    rows = [json.loads(path.read_text()) for path in run_copy.glob("search/dqn-*/*.json")]
    assert sorted(row["seed"] for row in rows) == [1, 1, 2, 3]
    assert all(row["return"] > 0 for row in rows)


def test_another_search_space_is_refused(run_copy, data_directory, tmp_path, capsys):
    expected_files = read_files(run_copy)
    (tmp_path / "other.toml").write_text(SMALL_CONFIG.replace("n = 10", "n = 5"))
    assert run_cli("tune", data_directory / "log.csv", "--config", tmp_path / "other.toml", "--out", run_copy) == 2
    assert "another search space: n was 10 and is now 5" in capsys.readouterr().err
    assert read_files(run_copy) == expected_files


def test_simulator_has_all_members_and_no_held_out_events(finished_run):
    simulator = recsimu.load_simulator(finished_run / "simulator")
    assert simulator.fitted.settings.members == 2 and len(simulator.initial_states.item) == 80 * 54


def test_run_toml_fits_the_winner_again(finished_run, data_directory, tmp_path):
    assert (
        run_cli("fit", data_directory / "log.csv", "--config", finished_run / "run.toml", "--out", tmp_path / "sim")
        == 0
    )
    settings = recsimu.load_simulator(tmp_path / "sim").fitted.settings
    assert settings == recsimu.load_simulator(finished_run / "simulator").fitted.settings
    assert settings.n == 10


def test_repeated_run_prints_the_summary_and_changes_nothing(run_copy, input_arguments, data_directory, capsys):
    expected_files = read_files(run_copy)
    assert run_cli("run", *input_arguments, "--out", run_copy, "--budget", "1h", "--device", "cpu") == 0
    assert capsys.readouterr().out.splitlines()[-1] == read_summary(run_copy)["verdict"]
    assert run_cli("run", data_directory / "log.csv", "--out", run_copy, "--config", run_copy / "run.toml") == 0
    assert run_cli("tune", *input_arguments, "--out", run_copy, "--trials", 2) == 0
    assert read_files(run_copy) == expected_files


def test_more_trials_with_the_same_winner_keep_the_simulator_and_the_agents(run_copy, input_arguments, monkeypatch):
    expected = [read_files(run_copy / name) for name in ("simulator", "policies", "checkpoints")]
    saved_winner = tomllib.loads((run_copy / "run.toml").read_text())["winner"]
    monkeypatch.setattr(tune_stage, "_get_winner", lambda *_: saved_winner)
    assert run_cli("tune", *input_arguments, "--out", run_copy, "--trials", 3) == 0
    assert [read_files(run_copy / name) for name in ("simulator", "policies", "checkpoints")] == expected
    assert (
        len(pyarrow.parquet.read_table(run_copy / "trials.parquet")) == 5 and not (run_copy / "summary.json").exists()
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 5], "seed = 0"),
        (["--trials", 3], "trials = 2"),
        (["--reward", "click=0.5"], "another log"),
        (["--sample-users", 0.8], "another log"),
    ],
)
def test_resume_with_other_inputs_is_refused(run_copy, input_arguments, capsys, flags, message):
    expected_files = read_files(run_copy)
    assert run_cli("run", *input_arguments, "--out", run_copy, *flags) == 2
    assert message in capsys.readouterr().err and read_files(run_copy) == expected_files


def test_concurrent_run_is_refused(run_copy, capsys):
    with filelock.FileLock(run_copy / ".lock"):
        assert run_cli("evaluate", run_copy) == 2
    assert "Another run" in capsys.readouterr().err


def test_repeated_stage_invalidates_its_dependents(run_copy, input_arguments):
    (run_copy / "policies/notes.txt").write_text("unrelated")
    assert run_cli("pretrain", run_copy, "--agent", "dqn", "--agent-steps", 8000) == 0
    assert not (run_copy / "summary.json").exists() and not (run_copy / "report.html").exists()
    assert run_cli("evaluate", run_copy) == 0
    assert read_summary(run_copy)["agent_steps"] == {"dqn": 2 * FRAGMENT_STEPS, "ddpg": FRAGMENT_STEPS}

    shutil.rmtree(run_copy / "simulator")
    assert run_cli("tune", *input_arguments, "--out", run_copy) == 0
    assert {path.name for path in (run_copy / "policies").iterdir()} == {"greedy", "popular", "logger", "notes.txt"}
    assert not (run_copy / "summary.json").exists() and not any((run_copy / "checkpoints").iterdir())


def test_agent_resumes_from_its_checkpoint_after_a_full_disk(run_copy, input_arguments, monkeypatch, capsys):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(agent_trainer, "CHECKPOINT_SECONDS", 0)
        patch.setattr(pretrain_stage, "write_curves", raise_disk_full)
        assert run_cli("pretrain", run_copy, "--agent", "dqn", "--agent-steps", 12_000) == 2
    assert "No space left" in capsys.readouterr().err and (run_copy / "policies/dqn").exists()
    checkpoint_steps = json.loads((run_copy / "checkpoints/dqn/lesson.json").read_text())["steps"]
    iterations = []
    train = OffPolicy.train
    monkeypatch.setattr(OffPolicy, "train", lambda self: iterations.append(self.iteration) or train(self))
    assert run_cli("pretrain", run_copy, "--agent", "dqn", "--agent-steps", 12_000) == 0
    steps = json.loads((run_copy / "state.json").read_text())["agents"]["dqn"]["steps"]
    assert (checkpoint_steps, iterations, steps) == (2 * FRAGMENT_STEPS, [0], 3 * FRAGMENT_STEPS)


def test_agent_keeps_its_best_weights_and_stops_unless_steps_are_requested(run_copy, monkeypatch):
    validation_returns = iter([1.0, 9.0, 2.0, 3.0, 4.0, 5.0])
    validated_weights = []

    def return_next_value(env, policy, seed):
        assert env.episode_batch.members == env.simulator.get_member_slice("train")
        validated_weights.append(policy.get_weights())
        return next(validation_returns)

    def assert_result(fragment_count):
        assert json.loads((run_copy / "state.json").read_text())["agents"]["dqn"]["steps"] // 4200 == fragment_count
        np.testing.assert_equal(recsimu.load_policy(run_copy / "policies/dqn").get_weights(), validated_weights[1])

    monkeypatch.setattr("rllib_agents.validation.compute_validation_return", return_next_value)
    monkeypatch.setattr(agent_trainer, "MIN_VALIDATION_INTERVAL", 1)
    config_file = run_copy / "run.toml"
    config_file.write_text(config_file.read_text().replace("agent_steps = 4000", "agent_steps = 50000"))
    for _ in range(2):
        assert run_cli("pretrain", run_copy, "--agent", "dqn", "--seed", 7) == 0
        assert_result(fragment_count=3)
    assert run_cli("pretrain", run_copy, "--agent", "dqn", "--seed", 7, "--agent-steps", 20_000) == 0
    assert_result(fragment_count=5)


def test_concurrent_agents_equal_sequential_ones(run_copy, input_arguments, monkeypatch):
    expected = [read_files(run_copy / name) for name in ("policies/dqn", "policies/ddpg", "checkpoints")]
    for name in ("policies/dqn", "policies/ddpg", "checkpoints"):
        shutil.rmtree(run_copy / name)
    monkeypatch.setattr(pretrain_stage, "_can_train_concurrently", lambda *_: True)
    assert run_cli("run", *input_arguments, "--out", run_copy) == 0
    assert [read_files(run_copy / name) for name in ("policies/dqn", "policies/ddpg", "checkpoints")] == expected


def test_interrupted_run_keeps_the_checkpoint_of_the_agent_in_another_process(run_copy, input_arguments, monkeypatch):
    def wait_for_remote_checkpoint(*_):
        deadline = time.monotonic() + 300
        while not (run_copy / "checkpoints/dqn").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
            yield agent_trainer.TrainingUpdate(0, "")
        raise KeyboardInterrupt

    expected = read_files(run_copy / "checkpoints/dqn")
    for name in ("policies/dqn", "policies/ddpg", "checkpoints"):
        shutil.rmtree(run_copy / name)
    monkeypatch.setattr(pretrain_stage, "_can_train_concurrently", lambda *_: True)
    monkeypatch.setattr(agent_trainer.AgentTrainer, "iterate_updates", wait_for_remote_checkpoint)
    assert run_cli("run", *input_arguments, "--out", run_copy) == 130
    assert read_files(run_copy / "checkpoints/dqn") == expected


def test_budget_reduces_the_passes_and_the_agent_steps(ray_running, data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(tune_stage, "MIN_EXAMPLES", 5000)
    (tmp_path / "long.toml").write_text("[simulator]\nmembers = 1\npasses = 10000\n[job]\nepisodes = 10\nhorizon = 2\n")
    flags = "--config", tmp_path / "long.toml", "--trials", 1, "--budget", "3s"
    assert run_cli("run", data_directory / "log.csv", "--out", tmp_path / "run", *flags) == 0
    assert tomllib.loads((tmp_path / "run/run.toml").read_text())["winner"]["passes"] < 100
    assert all(0 < steps < 100_000 for steps in read_summary(tmp_path / "run")["agent_steps"].values())


def test_agents_divide_the_time_that_is_not_reserved_for_evaluation():
    assert TimeBudget(limit=300).get_agent_seconds(2) == pytest.approx(120, abs=1)
    assert TimeBudget(limit=10).get_agent_seconds(1) == pytest.approx(6, abs=1)
    assert TimeBudget().get_agent_seconds(2) == np.inf


def test_demo_reports_the_ground_truth(ray_running, data_directory, tmp_path, capsys):
    assert (
        run_cli("demo", "--out", tmp_path, "--users", 80, "--trials", 1, "--config", data_directory / "small.toml") == 0
    )
    assert set(read_summary(tmp_path)["truth"]) >= POLICIES | {"production"}
    assert "truth" in capsys.readouterr().out


def test_log_and_run_directory_may_be_on_s3(data_directory):
    boto3 = pytest.importorskip("boto3")
    with start_fake_aws():
        s3 = boto3.client("s3")
        s3.create_bucket(Bucket="tuning")
        s3.upload_file(str(data_directory / "log.csv"), "tuning", "log.csv")
        arguments = "tune", "s3://tuning/log.csv", "--out", "s3://tuning/run", "--config", data_directory / "small.toml"
        assert run_cli(*arguments, "--trials", 1) == 0
        assert s3.head_object(Bucket="tuning", Key="run/simulator/simulator.json")["ContentLength"]
        assert run_cli(*arguments, "--seed", 1) == 2


def test_sigint_leaves_no_process_and_training_resumes(run_copy):
    import psutil

    program = Path(sys.executable).with_name("recsimu")
    progress_file = run_copy / "checkpoints/dqn/lesson.json"
    child = subprocess.Popen(
        [program, "pretrain", run_copy, "--agent", "dqn", "--agent-steps", "100000000"],
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    try:
        deadline = time.monotonic() + 180
        descendants = set()
        while not any(
            process in descendants and "ArrayRunner" in str(process.info["cmdline"])
            for process in psutil.process_iter(["cmdline"])
        ):
            assert time.monotonic() < deadline and child.poll() is None
            time.sleep(0.2)
            descendants = set(psutil.Process(child.pid).children(recursive=True))
        child.send_signal(signal.SIGINT)
        assert child.communicate(timeout=60)[1].splitlines()[-1:] == ["Interrupted."] and child.returncode == 130
    finally:
        child.kill()
    _, remaining_processes = psutil.wait_procs(descendants, timeout=1)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in remaining_processes)

    initial_steps = json.loads(progress_file.read_text())["steps"]
    assert run_cli("pretrain", run_copy, "--agent", "dqn", "--agent-steps", initial_steps + 1) == 0
    assert json.loads(progress_file.read_text())["steps"] == initial_steps + FRAGMENT_STEPS


def test_plugin_agent_is_trained_and_the_run_then_requires_its_plugin(run_copy, input_arguments, tmp_path, capsys):
    (tmp_path / "myopic_plugin.py").write_text(AGENT_PLUGIN)
    # A subprocess keeps the agent out of this process's registry.
    command = [Path(sys.executable).with_name("recsimu"), "run", *input_arguments]
    process = subprocess.run(
        [*command, "--out", run_copy, "--plugin", "myopic_plugin"], cwd=tmp_path, capture_output=True, timeout=300
    )
    assert process.returncode == 0, process.stderr.decode()
    summary = read_summary(run_copy)
    assert set(summary["policies"]) == POLICIES | {"myopic"}
    assert summary["agent_steps"] == dict.fromkeys(["dqn", "ddpg", "myopic"], FRAGMENT_STEPS)

    expected_files = read_files(run_copy)
    for arguments in (["evaluate", run_copy], ["tune", *input_arguments, "--out", run_copy, "--trials", 3]):
        assert run_cli(*arguments) == 2
        message = capsys.readouterr().err.partition("Error: ")[2]
        assert "has the agent 'myopic'" in message
        assert "--plugin MODULE" in message
    assert read_files(run_copy) == expected_files
