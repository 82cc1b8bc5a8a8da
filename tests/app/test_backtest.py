"""Holding out a period with --test-from."""

import json
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score
from timed_logs import DAY, START, build_table, get_news_table

import recsimu
from recsimu.app.cli import run_command
from recsimu.app.config import load_config
from recsimu.data import splits
from recsimu.data.random_sample import select_untrained_events
from recsimu.storage.tables import write_table

TEST_FROM = "2024-03-17"
TEST_DAY = 16
TEST_TIME = START + TEST_DAY * DAY
SMALL_CONFIG = "[simulator]\nmembers = 2\npasses = 0.5\n[job]\ntrials = 1\nepisodes = 20\nhorizon = 3\n"


def read_split_log(table):
    return splits.apply_test_from(recsimu.read_log(table), datetime(2024, 3, 17, tzinfo=UTC))


def build_arguments(directory, log_name="events.parquet", out="run"):
    return ["tune", str(directory / log_name), "--out", str(directory / out), "--config", str(directory / "small.toml")]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    path = tmp_path_factory.mktemp("backtest")
    table = get_news_table(user_count=200)
    write_table(table, path / "events.parquet")
    write_table(table.set_column(2, "step", pa.array(np.arange(len(table)))), path / "steps.parquet")
    (path / "small.toml").write_text(SMALL_CONFIG)
    assert run_command([*build_arguments(path), "--test-from", TEST_FROM]) == 0
    assert run_command(["evaluate", str(path / "run")]) == 0
    return path


def test_the_split_is_by_time_and_validation_precedes_it():
    log = read_split_log(get_news_table(user_count=200))
    assert (splits.compute_training_lengths(log) == 0).any()
    validation_mask, test_mask = splits.get_validation_and_test_masks(log)
    np.testing.assert_array_equal(test_mask, log.time >= TEST_TIME)
    assert not (validation_mask & test_mask).any()
    assert validation_mask.sum() == pytest.approx(0.1 * (~test_mask).sum(), rel=0.1)


def test_an_event_at_the_time_is_held_out_with_its_slate():
    days = TEST_DAY + np.array([-2.5, -2, -1, 0, -3.5, -3, 1, 1.5])
    log = read_split_log(build_table(np.array([0, 0, 0, 0, 1, 1, 2, 2]), np.arange(8), days))
    assert splits.compute_training_lengths(replace(log, slot=None)).tolist() == [3, 2, 0]
    assert splits.compute_training_lengths(replace(log, slot=np.arange(8, dtype=np.int16) % 2)).tolist() == [2, 2, 0]


def test_replay_uses_every_random_event_of_the_period():
    log = read_split_log(get_news_table(user_count=200))
    log = replace(log, is_random=log.time >= TEST_TIME)
    events = select_untrained_events(log, splits.compute_training_lengths(log))
    np.testing.assert_array_equal(np.sort(events), np.flatnonzero(log.is_random))


@pytest.mark.parametrize("text", [TEST_FROM, "2024-03-17 01:00+01:00", str(TEST_TIME), str(TEST_TIME // 1000)])
def test_forms_of_the_time(text):
    assert load_config(None, test_from=text).test_from == datetime(2024, 3, 17, tzinfo=UTC)


def test_the_summary_and_the_report_score_the_period(directory):
    log = recsimu.read_log(directory / "events.parquet")
    is_test = log.time >= TEST_TIME
    simulator = recsimu.load_simulator(directory / "run/simulator")
    assert len(simulator.initial_states.item) == (~is_test).sum()
    assert set(simulator.item_ids) == set(log.item_ids.take(log.item[~is_test]).to_pylist())
    assert len(simulator.item_ids) < len(log.item_ids)

    probabilities = simulator.predict_proba(log)[:, 1]
    summary = json.loads((directory / "run/summary.json").read_text())
    assert summary["test_from"] == "2024-03-17T00:00:00+00:00"
    expected_auc = roc_auc_score(log.feedback[is_test], probabilities[is_test])
    assert summary["simulator"]["auc"] == pytest.approx(expected_auc, abs=1e-3)
    assert [row["day"] for row in summary["backtest"]] == [f"2024-03-{day}" for day in range(17, 21)]
    report = (directory / "run/report.html").read_text()
    for day, row in enumerate(summary["backtest"], start=TEST_DAY):
        is_day = (log.time - START) // DAY == day
        assert row["events"] == is_day.sum()
        assert row["observed"] == pytest.approx(log.feedback[is_day].mean())
        assert row["predicted"] == pytest.approx(probabilities[is_day].mean(), abs=1e-4)
        assert row["auc"] == pytest.approx(roc_auc_score(log.feedback[is_day], probabilities[is_day]), abs=1e-3)
        assert row["day"] in report


def test_a_run_resumes_only_with_the_same_time(directory, capsys):
    for flags in ([], ["--test-from", "2024-03-16"]):
        assert run_command([*build_arguments(directory), *flags]) == 2
        assert "--test-from 2024-03-17T00:00:00+00:00" in " ".join(capsys.readouterr().err.split())
    assert run_command([*build_arguments(directory), "--test-from", str(TEST_TIME)]) == 0
    assert "up to date" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("log_name", "text", "message"),
    [
        ("steps.parquet", TEST_FROM, "requires dates or timestamps"),
        ("events.parquet", "2024-02-01", "after the log's first event, at 2024-03-01"),
        ("events.parquet", "2024-04-01", "but is 2024-04-01"),
        ("events.parquet", "2024-03-01T06:00", "Only the events before --test-from count"),
        ("events.parquet", "yesterday", "--test-from takes a time"),
    ],
)
def test_a_bad_time_is_refused(directory, capsys, log_name, text, message):
    assert run_command([*build_arguments(directory, log_name, out="refused"), "--test-from", text]) == 2
    assert message in " ".join(capsys.readouterr().err.split())
    assert not (directory / "refused").exists()
