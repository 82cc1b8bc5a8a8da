"""The commands on a log with outcomes."""

import json

import pyarrow.parquet
import pytest
from outcome_logs import WORLD

from recsimu.app.cli import run_command
from recsimu.storage.tables import write_table
from recsimu.worlds.table import table_of

SMALL_CONFIG = "[simulator]\nmembers = 2\npasses = 0.5\n"


def test_tune_evaluate_and_predict_carry_the_outcomes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = WORLD.log(100, steps=40)
    write_table(table_of(log), tmp_path / "events.csv")
    (tmp_path / "small.toml").write_text(SMALL_CONFIG)
    arguments = ["tune", "events.csv", "--out", "run", "--config", "small.toml", "--trials", "1"]
    arguments += ["--outcomes", "watch_seconds,is_hate", "--reward"]
    assert run_command([*arguments, "watch_seconds=0.5"]) == 0
    assert run_command([*arguments, "watch_seconds=1"]) == 2
    assert run_command(["evaluate", "run", "--episodes", "20", "--horizon", "5"]) == 0

    summary = json.loads((tmp_path / "run/summary.json").read_text())
    greedy = summary["policies"]["greedy"]
    assert greedy["reward_per_step"] == pytest.approx(greedy["watch_seconds_per_step"] / 2)
    real_seconds = log.outcomes["watch_seconds"][log.get_event_positions() >= 36].mean()
    assert summary["simulator"]["outcomes"]["watch_seconds"]["observed"] == pytest.approx(real_seconds)
    report = (tmp_path / "run/report.html").read_text()
    assert "Does it predict each outcome?" in report
    assert "0.5 × watch_seconds" in report

    assert run_command(["predict", "run/simulator", "events.csv", "--out", "predictions.parquet"]) == 0
    columns = pyarrow.parquet.read_table(tmp_path / "predictions.parquet").column_names
    assert columns[-2:] == ["expected_watch_seconds", "expected_is_hate"]
