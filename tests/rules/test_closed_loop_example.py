"""examples/closed_loop.py, on a small log."""

import json

import pytest
from scripts import load_example

SMALL_CONFIG = """
[simulator]
members = 2
[job]
trials = 1
agent_steps = 4000
episodes = 100
"""


@pytest.mark.usefixtures("ray_running")
def test_the_second_run_measures_the_bias_that_the_first_assumed(tmp_path):
    (tmp_path / "small.toml").write_text(SMALL_CONFIG)
    errors, values = load_example("closed_loop").main(
        tmp_path, "--config", str(tmp_path / "small.toml"), users=400, items=1000, steps=50, episodes=100
    )
    summaries = [json.loads((tmp_path / name / "summary.json").read_text()) for name in ("first", "second")]
    assert [summary["selection"]["basis"] for summary in summaries] == ["assumption", "random"]
    assert errors[1] < errors[0]
    # Each value has a standard error of about 0.02.
    assert values[1] > values[0] - 0.04
