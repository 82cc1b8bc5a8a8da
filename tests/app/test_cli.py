"""The commands that need no Ray, and the input validation of all commands."""

import json
import logging
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pyarrow.csv
import pyarrow.parquet
import pytest

import recsimu
from recsimu.app.cli import policy_commands, run_command
from recsimu.app.config import load_config
from recsimu.app.warning_output import print_warnings, redirect_library_warnings
from recsimu.policies.baselines import Greedy
from recsimu.simulation.unknown_items import UnknownItemWarning
from recsimu.storage.tables import write_table
from recsimu.worlds.table import table_of

SMALL_CONFIG = "[simulator]\nmembers = 1\npasses = 0.3\n"


def run_cli(*arguments):
    return run_command([str(argument) for argument in arguments])


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory, log, simulator):
    directory = tmp_path_factory.mktemp("data_directory")
    write_table(table_of(log.select_users(np.arange(60))), directory / "log.csv")
    (directory / "small.toml").write_text(SMALL_CONFIG)
    simulator.save(directory / "simulator")
    Greedy(simulator.fitted).save(directory / "greedy")
    return directory


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr("recsimu.app.pipeline.job.Job.ensure_ray", lambda _: pytest.fail("Ray was started."))


@pytest.fixture
def assert_rejected(capsys):
    def check_rejection(message, *arguments):
        assert run_cli(*arguments) == 2
        stdout, stderr = capsys.readouterr()
        assert not stdout
        assert f"\n{stderr}".count("\nError: ") == 1
        assert message in stderr.partition("Error: ")[2]

    return check_rejection


def test_help_and_inspect_import_neither_torch_nor_ray(data_directory):
    program = f"""
import sys
from recsimu.app.cli import run_command
assert run_command(["--help"]) == run_command(["run", "--help"]) == 0
assert run_command(["inspect", {str(data_directory / "log.csv")!r}]) == 0
assert not {{"torch", "ray"}} & set(sys.modules)
"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
    assert "--no-funnel" in process.stdout and "3,600 events" in process.stdout


def test_json_goes_to_stdout_and_the_schema_to_stderr(data_directory, capsys):
    assert (
        run_cli(
            "inspect", data_directory / "log.csv", "--json", "--no-funnel", "--anonymous", "", "--reward", "click=3"
        )
        == 0
    )
    stdout, stderr = capsys.readouterr()
    summary = json.loads(stdout)
    assert (summary["events"], summary["users"], summary["rewards"]["click"]) == (3600, 60, 3)
    assert "user = user_id" in stderr


def test_markup_and_escape_sequences_in_a_log_are_printed_literally(tmp_path, capsys):
    (tmp_path / "log.csv").write_text("user,item,feedback,[bold]x\x1b[2J\na,1,skip,0\na,2,click,0\n")
    assert run_cli("inspect", tmp_path / "log.csv") == 0
    assert "[bold]x\\x1b[2J" in capsys.readouterr().out


def test_winner_and_flags_override_the_simulator_table(data_directory, tmp_path, capsys):
    winner = "model_options.hidden_dim = 8\n[winner]\nlambda = 0.7\nn = 5\nmodel_options.generator.rank = 4\n"
    (tmp_path / "run.toml").write_text(f"{SMALL_CONFIG}seed = 1\nlambda = 0.5\n{winner}")
    flags = "--config", tmp_path / "run.toml", "--seed", 4, "--json"
    assert run_cli("fit", data_directory / "log.csv", "--out", tmp_path / "sim", *flags) == 0
    loaded = recsimu.load_simulator(tmp_path / "sim")
    assert json.loads(capsys.readouterr().out)["examples"] == loaded.examples > 0
    assert (loaded.fitted.settings.lam, loaded.fitted.settings.n, loaded.fitted.settings.seed) == (0.7, 5, 4)
    assert loaded.fitted.settings.model_options == {"hidden_dim": 8, "generator": {"rank": 4}}


def test_paper_defaults_apply_only_to_unset_settings(tmp_path):
    (tmp_path / "some.toml").write_text("[simulator]\nalpha = 3\n")
    settings = load_config(tmp_path / "some.toml", simulator={"paper": True, "seed": None}).simulator
    assert (settings.alpha, settings.beta, settings.members) == (3, 1, 1)


def test_predict_and_sample_write_tables(data_directory, tmp_path):
    assert (
        run_cli("predict", data_directory / "simulator", data_directory / "log.csv", "--out", tmp_path / "p.parquet")
        == 0
    )
    table = pyarrow.parquet.read_table(tmp_path / "p.parquet")
    assert len(table) == 3600
    assert np.allclose(sum(table[f"p_{name}"].to_numpy() for name in ("skip", "click", "purchase")), 1, atol=1e-4)
    assert run_cli("sample", data_directory / "simulator", "--users", 7, "--steps", 3, "--out", tmp_path / "s.csv") == 0
    assert len(pyarrow.csv.read_csv(tmp_path / "s.csv")) == 21


def test_predict_does_not_inherit_the_training_encoding(data_directory, tmp_path, assert_rejected, capsys):
    text = (data_directory / "log.csv").read_text().replace('"i1"', '"café"')
    (tmp_path / "old.csv").write_text(text, encoding="cp1252")
    (tmp_path / "new.csv").write_text(text, encoding="utf-8")
    flags = "--encoding", "cp1252", "--config", data_directory / "small.toml"
    assert run_cli("fit", tmp_path / "old.csv", "--out", tmp_path / "sim", *flags) == 0
    assert run_cli("predict", tmp_path / "sim", tmp_path / "new.csv", "--out", tmp_path / "p.parquet") == 0
    assert "café" in pyarrow.parquet.read_table(tmp_path / "p.parquet")["item"].to_pylist()
    capsys.readouterr()
    assert_rejected("--encoding", "predict", tmp_path / "sim", tmp_path / "old.csv", "--out", tmp_path / "p.parquet")


def test_batched_recommend_matches_the_policy(data_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(policy_commands, "USER_BATCH_SIZE", 25)
    allowed_ids = [f"i{number}" for number in range(30)]
    (tmp_path / "allowed.txt").write_text("\n".join(allowed_ids))
    (tmp_path / "exclude.txt").write_text("i3\ni4\n")
    flags = "-k", 3, "--allowed", tmp_path / "allowed.txt", "--exclude", tmp_path / "exclude.txt"
    assert (
        run_cli(
            "recommend", data_directory / "greedy", data_directory / "log.csv", "--out", tmp_path / "next.csv", *flags
        )
        == 0
    )

    histories = {}
    slates = {}
    for row in pyarrow.csv.read_csv(data_directory / "log.csv").to_pylist():
        histories.setdefault(row["user_id"], []).append((row["item_id"], row["feedback"]))
    for row in pyarrow.csv.read_csv(tmp_path / "next.csv").to_pylist():
        slates.setdefault(row["user"], []).append(row["item"])
        assert row["rank"] == len(slates[row["user"]])
    expected = recsimu.load_policy(data_directory / "greedy").recommend(
        list(histories.values()), 3, ["i3", "i4"], allowed_ids
    )
    assert slates == dict(zip(histories, expected, strict=True))


@pytest.mark.parametrize("name", ["fit", "run", "tune"])
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("user_id,step,feedback\na,0,click\na,1,skip\n", "item"),
        ("user_id,item_id,feedback\na,x,click\nb,y,click\n", "only click"),
        ("user_id,item_id,feedback\na,x,click\nb,y,skip\n", "too small"),
    ],
)
def test_invalid_log_is_rejected_without_output(tmp_path, assert_rejected, name, text, message):
    (tmp_path / "log.csv").write_text(text)
    assert_rejected(message, name, tmp_path / "log.csv", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--budget", "soon"], "10m"),
        (["--trials", "0"], "trials"),
        (["--sample-users", "3"], "--sample-users"),
        (["--device", "abacus"], "abacus"),
        (["--config", "nowhere.toml"], "nowhere.toml"),
        (["--policy", "ours"], "NAME=MODULE:OBJECT"),
        (["--policy", "dqn=json:loads"], "another name"),
        (["--policy", "ours=no_such_module:policy"], "no_such_module"),
        (["--policy", "ours=math:pi"], "recommend"),
        (["--plugin", "no_such_module"], "Cannot import --plugin no_such_module"),
        (["--plugin", "models/mine.py"], "a module name"),
        (["--model", "no_such_model"], "--plugin MODULE"),
        (["--bogus"], "--bogus"),
    ],
)
def test_invalid_flag_is_rejected_without_output(data_directory, tmp_path, assert_rejected, flags, message):
    assert_rejected(message, "run", data_directory / "log.csv", "--out", tmp_path / "out", *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("text", "message"), [("alpha = 1", "[simulator]"), ("[simulator]\nn = 999", "simulator.n"), ("[", "TOML")]
)
def test_invalid_config_is_rejected(data_directory, tmp_path, assert_rejected, text, message):
    (tmp_path / "bad.toml").write_text(text)
    assert_rejected(
        message, "fit", data_directory / "log.csv", "--out", tmp_path / "out", "--config", tmp_path / "bad.toml"
    )


def test_damaged_or_newer_simulator_is_rejected(data_directory, tmp_path, assert_rejected):
    copy = shutil.copytree(data_directory / "simulator", tmp_path / "sim")
    arguments = "predict", copy, data_directory / "log.csv", "--out", tmp_path / "p.csv"
    (copy / "arrays.safetensors").write_bytes(b"truncated")
    assert_rejected("damaged", *arguments)
    metadata = json.loads((copy / "simulator.json").read_text())
    (copy / "simulator.json").write_text(json.dumps(metadata | {"format": 99}))
    assert_rejected("Upgrade", *arguments)


def test_foreign_files_and_inputs_are_not_overwritten(data_directory, tmp_path, assert_rejected):
    (tmp_path / "run.toml").write_text("mine")
    for name in ("fit", "run", "tune"):
        assert_rejected("empty directory", name, data_directory / "log.csv", "--out", tmp_path)
    assert_rejected("not a run directory", "evaluate", tmp_path)
    assert_rejected(
        "reads",
        "predict",
        data_directory / "simulator",
        data_directory / "log.csv",
        "--out",
        data_directory / "log.csv",
    )
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"run.toml": "mine"}


@pytest.mark.parametrize(
    "command_line",
    [
        "demo",
        "run log.csv --out out",
        "tune log.csv --out out",
        "pretrain run --agent dqn",
        "evaluate run",
        "fit log.csv --out out",
        "predict simulator log.csv --out out.csv",
        "sample simulator --out out.csv",
        "recommend policy log.csv --out out.csv",
        "export policy --out out",
        "add-items policy items.csv --out out",
        "reproduce log.csv --out out",
    ],
)
def test_command_imports_plugins_from_the_working_directory(tmp_path, monkeypatch, assert_rejected, command_line):
    (tmp_path / "failing_plugin.py").write_text("raise RuntimeError('no license file')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    message = "Cannot import --plugin failing_plugin: RuntimeError: no license file."
    assert_rejected(message, *command_line.split(), "--plugin", "json", "--plugin", "failing_plugin")


def test_unknown_agent_is_rejected_with_the_registered_names(assert_rejected):
    assert_rejected("dqn, ddpg", "pretrain", "run", "--agent", "ppo")


def test_invalid_search_table_is_rejected_without_output(data_directory, tmp_path, assert_rejected):
    (tmp_path / "config.toml").write_text("[search]\nn = { choice = [5, 999] }")
    flags = "--config", tmp_path / "config.toml", "--out", tmp_path / "out"
    assert_rejected("n = 999", "tune", data_directory / "log.csv", *flags)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("command", "artifact"), [("predict", "simulator"), ("recommend", "greedy")])
def test_unknown_items_print_one_warning_line(data_directory, tmp_path, capsys, command, artifact):
    (tmp_path / "log.csv").write_text((data_directory / "log.csv").read_text().replace('"i1"', '"unknown"'))
    assert run_cli(command, data_directory / artifact, tmp_path / "log.csv", "--out", tmp_path / "out.csv") == 0
    [line] = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert line.startswith("Warning: ")
    assert str((tmp_path / "log.csv").read_text().count('"unknown"')) in line


def test_only_library_warnings_go_to_the_ray_log(capsys, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("ray"), "handlers", [caplog.handler])
    with print_warnings(), redirect_library_warnings():
        for _ in range(2):
            warnings.warn("3 item ids\nare unknown.", UnknownItemWarning, stacklevel=1)
        warnings.warn("A library API will change.", FutureWarning, stacklevel=1)
    assert capsys.readouterr().err == "Warning: 3 item ids are unknown.\n"
    assert "A library API will change." in caplog.text
    assert "item ids" not in caplog.text
