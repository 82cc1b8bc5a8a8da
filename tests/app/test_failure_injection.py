"""No command removes or rewrites a result until its replacement is complete."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest

import recsimu
from recsimu.app.cli import run_command
from recsimu.app.pipeline.run_directory import CHECKPOINT_PROGRESS_FILE, open_run
from recsimu.errors import InputError
from recsimu.storage import atomic
from recsimu.storage.tables import write_table
from recsimu.storage.transaction import REDO_LOG, begin_transaction
from recsimu.worlds.table import table_of

CONFIG = """
items = "items.csv"
[simulator]
members = 2
passes = 0.3
[job]
trials = 1
agent_steps = 4000
episodes = 4
horizon = 2
"""
RUN_COMMAND = "run log.csv --config config.toml --out run"
TUNE_COMMAND = "tune log.csv --config config.toml --out run"
CROSS_CHECK_HEADING = "Do off-policy estimates agree?"

SAVE_ARTIFACT = "safetensors.numpy.save"
COMMIT = "recsimu.storage.transaction.RedoLog.model_dump_json"
EVALUATION_STAGES = [
    "recsimu.app.pipeline.evaluate_stage.parallel_map",
    "recsimu.app.pipeline.evaluate_stage.render",
    COMMIT,
]
PRETRAINING_STAGES = [
    "recsimu.app.pipeline.job.ray_session",
    "rllib_agents.off_policy.OffPolicy.train",
    "recsimu.app.pipeline.agent_checkpoint.AgentCheckpoint.save",
    SAVE_ARTIFACT,
    COMMIT,
]
TUNING_STAGES = [
    "recsimu.app.pipeline.tune_stage.fit_dataset",
    "recsimu.app.pipeline.tune_stage.accuracy",
    SAVE_ARTIFACT,
    COMMIT,
]
STAGES_BY_COMMAND = {
    f"{RUN_COMMAND} --policy ours={__name__}:ConstantPolicy": [
        "recsimu.app.pipeline.evaluate_stage.doubly_robust",
        *EVALUATION_STAGES,
    ],
    f"{TUNE_COMMAND} --trials 2": ["recsimu.app.pipeline.job.ray_session", "recsimu.app.pipeline.tune_stage.search"],
    f"{TUNE_COMMAND} --budget 1h": TUNING_STAGES,
    "pretrain run --agent dqn --agent-steps 8000": [
        *PRETRAINING_STAGES,
        "recsimu.app.pipeline.pretrain_stage.load_checkpoint",
    ],
    "pretrain run --agent ddpg --seed 5": PRETRAINING_STAGES,
    "evaluate run --episodes 9": EVALUATION_STAGES,
    "fit log.csv --config config.toml --seed 1 --out standalone": ["recsimu.fit", SAVE_ARTIFACT, "os.fsync"],
    "add-items standalone new_items.csv --out standalone": [SAVE_ARTIFACT, "os.fsync"],
}


class ConstantPolicy:
    def recommend(self, histories, k=1):
        return [["i1"] for _ in histories]


def run_cli(command_line):
    return run_command(command_line.split())


def raise_disk_full(*_, **__):
    raise OSError(errno.ENOSPC, "injected failure")


def read_files(directory):
    files = (path for path in Path(directory).rglob("*") if path.is_file() and path.name not in (".lock", "ray.log"))
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in files}


def read_state():
    return json.loads(Path("run/state.json").read_text())


def read_results():
    """All files but the resume data that a failed command may advance: timings and same-seed training progress."""
    progress = ("run/state.json", "run/checkpoints/dqn/", "run/tensorboard/dqn/", "run/checkpoints/ddpg.pending/")
    files = {name: content for name, content in read_files(".").items() if not name.startswith(progress)}
    return files | {"state": read_state() | {"seconds": None}}


def mark_fit_as_shortened():
    """A fit that a budget shortened is the one that `tune` replaces without a search."""
    with Path("run/run.toml").open("a") as file:
        file.write("passes = 0.1\n")


@pytest.fixture(scope="module")
def template_directory(ray_running, tmp_path_factory, log):
    directory = tmp_path_factory.mktemp("template")
    table = table_of(log.select_users(np.arange(60)))
    assert "propensity" in table.column_names
    write_table(table, directory / "log.csv")
    for name, indices in {"items.csv": range(100), "new_items.csv": range(100, 104)}.items():
        items = {"item_id": [f"i{index}" for index in indices], "genre": ["abcd"[index % 4] for index in indices]}
        write_table(pa.table(items), directory / name)
    (directory / "config.toml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        assert run_cli(RUN_COMMAND) == 0
    shutil.copytree(directory / "run/simulator", directory / "standalone")
    return directory


@pytest.fixture
def finished_run(template_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(template_directory, tmp_path / "copy"))


@pytest.mark.parametrize(
    ("command_line", "stage"), [(command, stage) for command, stages in STAGES_BY_COMMAND.items() for stage in stages]
)
def test_failed_command_preserves_results(finished_run, monkeypatch, capsys, command_line, stage):
    mark_fit_as_shortened()
    expected = read_results()
    with monkeypatch.context() as patch:
        patch.setattr(stage, raise_disk_full)
        assert run_cli(command_line) == 2
    assert "injected failure" in capsys.readouterr().err
    assert read_results() == expected
    assert run_cli(RUN_COMMAND) == 0
    assert read_results() == expected


@pytest.fixture
def crash_snapshots(tmp_path, monkeypatch):
    """Return a function that runs `action` and copies `directory` after each rename, as SIGKILL would leave it."""

    def collect_snapshots(directory, action):
        snapshots = []

        def add_snapshot(rename):
            def rename_and_copy(source, target):
                rename(source, target)
                snapshots.append(shutil.copytree(directory, tmp_path / f"snapshot-{len(snapshots)}"))

            return rename_and_copy

        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", add_snapshot(os.rename))
            patch.setattr(os, "replace", add_snapshot(os.replace))
            action()
        return snapshots

    return collect_snapshots


@pytest.mark.parametrize(
    "command_line", [f"{TUNE_COMMAND} --budget 1h", "pretrain run --agent ddpg --seed 5", "evaluate run --episodes 9"]
)
def test_crash_at_any_rename_recovers_to_old_or_new_results(finished_run, crash_snapshots, monkeypatch, command_line):
    mark_fit_as_shortened()
    old_results = read_results()
    snapshots = crash_snapshots(Path.cwd(), lambda: run_cli(command_line))
    new_results = read_results()
    assert new_results["run/run.toml"] != old_results["run/run.toml"] or "run/summary.json" not in new_results
    outcomes = []
    for snapshot in snapshots:
        monkeypatch.chdir(snapshot)
        visible = {name: content for name, content in read_results().items() if "/." not in name}
        if visible.get("run/summary.json") == old_results["run/summary.json"]:
            assert visible == old_results
        with open_run("run"):
            outcomes.append([old_results, new_results].index(read_results()))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_crash_during_directory_swap_leaves_a_loadable_artifact(simulator, tmp_path, crash_snapshots):
    parent = tmp_path / "parent"
    simulator.save(parent / "simulator")
    snapshots = crash_snapshots(parent, lambda: simulator.save(parent / "simulator"))
    assert not (snapshots[0] / "simulator").exists()
    for snapshot in snapshots:
        assert recsimu.load_simulator(snapshot / "simulator").examples == simulator.examples
        simulator.save(snapshot / "simulator")
        assert not list(snapshot.glob(f"*{atomic.BACKUP_SUFFIX}"))


def test_content_is_flushed_before_the_rename_and_the_parent_after(tmp_path, monkeypatch):
    target = tmp_path / "result"
    # The flushed inodes, by whether the target existed at the time.
    flushed = {False: set(), True: set()}
    monkeypatch.setattr(os, "fsync", lambda descriptor: flushed[target.exists()].add(os.fstat(descriptor).st_ino))
    with atomic.atomic_directory(target) as temporary_directory:
        (temporary_directory / "file").write_text("content")
    assert flushed[False] >= {target.stat().st_ino, (target / "file").stat().st_ino}
    assert flushed[True] == {tmp_path.stat().st_ino}


def test_redo_log_cannot_name_a_path_outside_its_directory(tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "notes.txt").write_text("unrelated")
    with pytest.raises(InputError, match=f"{REDO_LOG} is damaged"), begin_transaction(tmp_path / "run") as transaction:
        transaction.remove_paths(tmp_path / "run/../notes.txt")
    assert (tmp_path / "notes.txt").exists()


@pytest.mark.parametrize("command_line", [TUNE_COMMAND, "pretrain run --agent dqn"])
def test_repeated_command_changes_nothing(finished_run, command_line):
    expected = read_files("run")
    assert run_cli(command_line) == 0
    assert read_files("run") == expected


def test_repeated_tune_with_a_budget_changes_nothing(finished_run):
    assert run_cli(f"{TUNE_COMMAND.replace('--out run', '--out other')} --budget 1s") == 0
    expected = read_files("other")
    assert run_cli(f"{TUNE_COMMAND.replace('--out run', '--out other')} --budget 1s") == 0
    assert read_files("other") == expected


def test_new_simulator_invalidates_agents_and_estimates(finished_run):
    mark_fit_as_shortened()
    assert run_cli(f"{TUNE_COMMAND} --budget 1h") == 0
    assert sorted(os.listdir("run/policies")) == ["greedy", "logger", "popular"]
    assert (read_state()["agents"], read_state()["doubly_robust"]) == ({}, None)


def test_new_seed_replaces_the_checkpoint_with_the_policy(finished_run):
    assert run_cli("pretrain run --agent ddpg --seed 5") == 0
    assert sorted(os.listdir("run/checkpoints")) == ["ddpg", "dqn"]
    assert json.loads(Path("run/checkpoints/ddpg", CHECKPOINT_PROGRESS_FILE).read_text())["seed"] == 5


def test_evaluate_keeps_the_estimates_of_unchanged_policies(finished_run):
    estimates = read_state()["doubly_robust"]["estimates"]
    assert set(estimates) == {"dqn", "ddpg", "greedy", "popular", "logger"}
    assert run_cli("evaluate run --episodes 9") == 0
    report = Path("run/report.html").read_text()
    assert CROSS_CHECK_HEADING in report and f"{estimates['greedy'][0]:.3f}" in report

    assert run_cli("pretrain run --agent dqn --agent-steps 8000") == 0
    assert run_cli("evaluate run") == 0
    del estimates["dqn"]
    assert read_state()["doubly_robust"]["estimates"] == estimates


@pytest.mark.parametrize(
    "command_line",
    [
        "fit log.csv --config config.toml --out run/simulator",
        "add-items run/simulator new_items.csv --out run/simulator",
        "add-items run/policies/dqn new_items.csv --out run/policies/dqn",
    ],
)
def test_saving_over_an_artifact_of_a_run_is_refused(finished_run, capsys, command_line):
    expected = read_files("run")
    assert run_cli(command_line) == 2
    assert "belongs to the run" in capsys.readouterr().err
    assert read_files("run") == expected


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
@pytest.mark.parametrize(
    ("pattern", "command_line", "message"),
    [
        ("run.toml", "evaluate run", "run.toml"),
        ("trials.parquet", "evaluate run", "trials.parquet is missing or damaged"),
        ("checkpoints/dqn/*.safetensors", "pretrain run --agent dqn --agent-steps 8000", "is damaged"),
    ],
)
def test_truncated_file_is_reported(finished_run, capsys, pattern, command_line, message, kept_fraction):
    for file in Path("run").glob(pattern):
        os.truncate(file, int(kept_fraction * file.stat().st_size))
    expected = read_results()
    assert run_cli(command_line) == 2
    assert message in capsys.readouterr().err
    assert read_results() == expected


def test_tune_rebuilds_the_trials_table_and_a_baseline_and_keeps_the_agents(finished_run):
    expected_policies = read_files("run/policies")
    expected_trials = pyarrow.parquet.read_table("run/trials.parquet")
    os.truncate("run/trials.parquet", 100)
    shutil.rmtree("run/policies/popular")
    assert run_cli(TUNE_COMMAND) == 0
    assert pyarrow.parquet.read_table("run/trials.parquet") == expected_trials
    assert read_files("run/policies") == expected_policies


@pytest.mark.parametrize(
    ("metadata_file", "load"),
    [("run/policies/greedy/policy.json", recsimu.load_policy), ("standalone/simulator.json", recsimu.load_simulator)],
)
def test_edited_metadata_is_refused_and_reformatted_metadata_is_not(finished_run, metadata_file, load):
    file = Path(metadata_file)
    metadata = json.loads(file.read_text())
    file.write_text(json.dumps(metadata, indent=4))
    assert load(file.parent).fitted.settings.members == 2
    metadata["classes"]["rewards"][-1] += 1
    file.write_text(json.dumps(metadata))
    with pytest.raises(InputError, match=f"{file.name} does not match its checksum"):
        load(file.parent)
