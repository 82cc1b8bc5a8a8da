"""From a dated log with features and a score table to the report that a launch is decided from."""

import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pytest
from context_logs import ITEM_COUNT, USER_COUNT, create_event_table, create_user_table

import recsimu
from recsimu.app.cli import run_command
from recsimu.storage.tables import write_table

CONFIG = "[simulator]\nmembers = 2\npasses = 3\n[job]\ntrials = 1\nhorizon = 6\n"
INPUT_FLAGS = "--items items.csv --user-features users.csv --context tab --config config.toml"
MARKUP = "<script>x</script>"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("launch")
    events = create_event_table()
    times = np.datetime64("2024-03-01T00:00", "s") + np.array(events["step"]) * np.timedelta64(6, "h")
    write_table(events.set_column(1, "timestamp", [times]), directory / "events.csv")
    user_table = create_user_table()
    write_table(
        user_table.append_column("plan", [np.where(np.arange(USER_COUNT) < 150, MARKUP, "free")]),
        directory / "users.csv",
    )
    item_ids = np.array([f"i{item}" for item in range(ITEM_COUNT)])
    write_table(
        pa.table({"item_id": item_ids, "genre": np.resize([MARKUP, "drama"], ITEM_COUNT)}), directory / "items.csv"
    )
    users, items = np.indices((USER_COUNT, ITEM_COUNT)).reshape(2, -1)
    scores = {"user": [f"member{user}" for user in users], "item": item_ids[items], "score": items % 2}
    write_table(pa.table(scores), directory / "scores.csv")
    (directory / "config.toml").write_text(CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        assert run_command(f"tune events.csv --out run {INPUT_FLAGS} --guardrail skip:max=+5%".split()) == 0
        assert run_command(["evaluate", "run", "--policy", "ours=scores.csv", "--control", "ours"]) == 0
    return directory


def test_summary_has_the_data_of_the_decision(directory):
    summary = json.loads((directory / "run/summary.json").read_text())
    assert (summary["recommended"], summary["control"], summary["unit"]) == ("greedy", "ours", "clicks per impression")
    assert summary["dates"] == ["2024-03-01", "2024-03-10"]
    rewards = {name: row["reward_per_step"] for name, row in summary["policies"].items()}
    launch = summary["launch"]
    size = launch["ab_test"]["estimate"]
    assert size["effect"] == summary["policies"]["greedy"]["gain"] == pytest.approx(rewards["greedy"] - rewards["ours"])
    assert (size["days"], size["traffic"]["users"], size["traffic"]["units_per_user"]) == (1, USER_COUNT, 4)
    assert launch["changes"]["click"]["greedy"]["change"] == pytest.approx(size["effect"])
    assert [summary["guardrails"][name][0]["status"] for name in ("greedy", "popular")] == ["kept", "unproven"]
    # The control shows only the odd items, which parents prefer.
    gains = {segment["value"]: segment["gain"] for segment in launch["segments"]}
    assert gains["students"] > gains["parents"] + 0.1
    shifts = {shift["value"]: shift for shift in launch["item_shifts"]}
    assert shifts["drama"]["baseline_share"] > 0.95
    assert shifts["drama"]["share"] == pytest.approx(0.5, abs=0.15)


def test_report_opens_with_the_decision_and_names_no_user(directory):
    html = (directory / "run/report.html").read_text()
    header = html[html.index("<header") : html.index("</header>")]
    for text in (
        "Put greedy into an A/B test",
        "Today, with ours",
        "1 March 2024 to 10 March 2024",
        "1 day of traffic",
        "Guardrail kept",
    ):
        assert text in header
    assert {"changes", "segments", "items", "ab-test"} <= set(re.findall(r'<section id="(.*?)"', html))
    assert "<script" not in html
    assert not re.search(r"member\d|secret\d", html + (directory / "run/summary.json").read_text())


def test_ids_are_in_the_run_but_in_no_artifact(directory):
    for path in [*directory.glob("run/simulator/*"), *directory.glob("run/policies/*/*")]:
        assert b"member1" not in path.read_bytes()
    policies = {"ours": recsimu.ScoreTablePolicy(directory / "scores.csv")}
    table = recsimu.evaluate(directory / "run/simulator", policies, episodes=5, horizon=1, by_episode=True)
    assert all(user_id.startswith("member") for user_id in table["user"].to_pylist())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--guardrail like:min=-2%", "skip, click"),
        ("--control theirs", "the policies are: "),
        ("--policy ours=scores", "NAME=FILE"),
        ("--policy a=items.csv", "one user column"),
    ],
)
def test_bad_flag_keeps_the_report(directory, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(directory)
    assert run_command(["evaluate", "run", *flags.split()]) == 2
    assert message in capsys.readouterr().err
    assert (directory / "run/report.html").exists()


def test_other_guardrails_can_be_checked_but_not_resumed_with(directory, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(directory, tmp_path / "copy"))
    assert run_command(["evaluate", "run", "--guardrail", "skip:min=-1%"]) == 0
    assert "but it breaks a guardrail: skip may fall by at most 1%" in capsys.readouterr().out
    assert run_command(f"tune events.csv --out run {INPUT_FLAGS}".split()) == 2
    assert "other guardrails: skip:max=+5%" in capsys.readouterr().err
