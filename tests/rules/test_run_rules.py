"""The flags and the config of rules, from `run` to the saved policies."""

import json
import tomllib

import pyarrow.csv
import pytest
from simulators import get_log

import recsimu
from recsimu import Cap
from recsimu.app.cli import run_command
from recsimu.worlds.table import table_of

RULE_FLAGS = ["--items", "items.csv", "--allowed", "allowed.txt", "--repeat-after", "5", "--cap", "genre:2/6"]
SMALL_CONFIG = """
[simulator]
members = 2
passes = 0.3
[job]
trials = 1
episodes = 10
horizon = 5
"""


@pytest.fixture(autouse=True)
def write_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyarrow.csv.write_csv(table_of(get_log("repeats")), "events.csv")
    (tmp_path / "items.csv").write_text("item_id,genre\n" + "".join(f"i{item},g{item % 7}\n" for item in range(100)))
    (tmp_path / "allowed.txt").write_text("".join(f"i{item}\n" for item in range(40)))
    (tmp_path / "small.toml").write_text(SMALL_CONFIG)


def tune_run(*flags):
    return run_command(["tune", "events.csv", "--out", "run", "--config", "small.toml", *flags])


@pytest.mark.usefixtures("ray_running")
def test_a_run_saves_its_rules_and_refuses_others(tmp_path, capsys):
    assert tune_run(*RULE_FLAGS) == 0
    stored = tomllib.loads((tmp_path / "run/run.toml").read_text())["rules"]
    assert stored == {"allowed": "allowed.txt", "repeat_after": 5, "caps": ["genre:2/6"]}
    rules = recsimu.load_policy("run/policies/greedy").rules
    assert (len(rules.allowed), rules.repeat_after, rules.caps) == (40, 5, (Cap("genre", 2, 6),))
    assert rules == recsimu.load_simulator("run/simulator").fitted.rules
    assert run_command(["tune", "events.csv", "--out", "run", "--config", "run/run.toml"]) == 0

    (tmp_path / "scores.csv").write_text("user,item,score\n" + "".join(f"u{user},i77,1\n" for user in range(150)))
    (tmp_path / "allowed.txt").write_text("i3\ni77\n")
    control_flags = ["--policy", "ours=scores.csv", "--control", "ours", "--exempt-control"]
    assert run_command(["evaluate", "run", "--allowed", "allowed.txt", *control_flags]) == 0
    summary = json.loads((tmp_path / "run/summary.json").read_text())
    assert summary["notes"][:2] == [
        "Rules: only 1 allowed items; no repeat within 5 events; at most 2 of each genre in any 6 events.",
        "100% of the items of ours broke the rules. It is exempt, so they were shown.",
    ]
    greedy, ours = (summary["policies"][name] for name in ("greedy", "ours"))
    assert (greedy["violations"], greedy["unknown"], ours["violations"], ours["empty"]) == (0, 0, 1, 0)
    assert greedy["empty"] >= 0.8

    for flags in (RULE_FLAGS, RULE_FLAGS[:2]):
        capsys.readouterr()
        assert tune_run(*flags) != 0
        assert "other rules" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--cap", "genre:2"], "--items"),
        (["--items", "items.csv", "--cap", "brand:2"], "--cap names 'brand'"),
        (["--repeat-after", "soon"], "repeat_after"),
        (["--allowed", "small.toml"], "allow no item"),
    ],
)
def test_invalid_rules_are_refused_before_anything_is_written(flags, message, tmp_path, capsys):
    assert tune_run(*flags) != 0
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()
