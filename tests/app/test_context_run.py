"""The whole pipeline on a log with context and user features."""

from context_logs import create_event_table, create_user_table

import recsimu
from recsimu.app.cli import run_command
from recsimu.policies.registry import get_policy_names
from recsimu.storage.tables import write_table

SMALL_CONFIG = (
    "[simulator]\nmembers = 2\npasses = 0.5\n[job]\ntrials = 2\nagent_steps = 4000\nepisodes = 20\nhorizon = 5\n"
)


def test_run_uses_both_inputs_and_resumes_only_with_the_same(ray_running, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_table(create_event_table().slice(0, 4000), tmp_path / "events.csv")
    write_table(create_user_table(), tmp_path / "users.csv")
    (tmp_path / "small.toml").write_text(SMALL_CONFIG)
    arguments = ["run", "events.csv", "--out", str(tmp_path / "run"), "--config", "small.toml"]
    arguments += ["--user-features", "users.csv", "--context"]
    assert run_command([*arguments, "tab"]) == 0
    assert "tab: search" in (tmp_path / "run/report.html").read_text()
    for name in get_policy_names():
        policy = recsimu.load_policy(tmp_path / "run/policies" / name)
        assert len(policy.recommend([[]], k=2, user_features={"age": 30}, context={"tab": "ads"})[0]) == 2
    assert run_command([*arguments, "tab"]) == 0
    assert "Resuming the run" in capsys.readouterr().err
    assert run_command([*arguments, "battery"]) == 2
