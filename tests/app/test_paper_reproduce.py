"""`recsimu reproduce`: its tables and report, its time budget, and its output directory."""

import json
import re
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from recsimu.app.cli import run_command
from recsimu.app.pipeline import reproduction
from recsimu.app.pipeline.reproduction import open_reproduction_directory, run_reproduction
from recsimu.errors import InputError
from recsimu.paper import experiments, models
from recsimu.paper.tables import TABLE_NAMES
from recsimu.paper.training import TrainingResult
from recsimu.settings import Settings
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.table import table_of
from tune import grid

SETTINGS = Settings(passes=0.1, device="cpu")
NEXT_ITEM_RANKS = {"FM": 7, "Wide & Deep": 3, "GRU4Rec": 3, models.LITERAL_MODEL: 1, models.DEFAULT_GENERATOR: 1}


@pytest.fixture(scope="module")
def log():
    log = WORLDS["shop"](items=40).log(40, steps=30)
    return replace(log, classes=replace(log.classes, names=("skip", "<b>click</b>", "purchase")))


def create_known_result(split, settings, spec):
    """Return the serialized result of a model whose metrics are known in advance.

    LR predicts a constant, GAN predicts the opposite of the labels, and the other predictors are perfect. The literal
    generator reproduces the logged order, and the other recommenders rank the positives first.
    """
    labels = split.is_positive[split.test_events]
    if spec.model == "LR":
        probabilities = np.full(len(labels), 0.5)
    else:
        probabilities = np.where(~labels if spec.model == "GAN" else labels, 0.9, 0.1)
    is_literal = spec.model == models.LITERAL_MODEL
    ordering_scores = -split.ordering_events if is_literal else split.is_positive[split.ordering_events]
    result = TrainingResult(
        example_count=spec.example_count,
        training_seconds=1.0,
        validation_auc=spec.learning_rate or 0.0,
        validation_ndcg=-(spec.learning_rate or 0.0),
        threshold=0.5,
        scores=probabilities,
        probabilities=probabilities,
        ordering_scores=ordering_scores.astype(np.float32),
        next_item_ranks=np.full(len(split.next_item_test_events), float(NEXT_ITEM_RANKS.get(spec.model, 1))),
    )
    return result.to_bytes()


def run_trials_in_process(work, jobs, result_writer, device):
    for file_name, spec in jobs.items():
        path = result_writer.directory / file_name
        assert not path.exists()
        path.write_bytes(work(spec))


def use_known_results(monkeypatch):
    monkeypatch.setattr(reproduction, "run_and_serialize", create_known_result)
    monkeypatch.setattr(reproduction, "ray_session", nullcontext)
    monkeypatch.setattr(grid, "ray_session", nullcontext)
    monkeypatch.setattr(grid, "_run_grid_trials", run_trials_in_process)


def forbid_ray(monkeypatch):
    monkeypatch.setattr(reproduction, "ray_session", lambda address: pytest.fail("Ray was started."))


def read_rows(directory, table_name, key_column="model"):
    return {row[key_column]: row for row in pq.read_table(directory / f"{table_name}.parquet").to_pylist()}


@pytest.fixture(scope="module")
def finished_directory(log, tmp_path_factory):
    directory = tmp_path_factory.mktemp("reproduction")
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_known_results(monkeypatch)
        run_reproduction(log, directory, SETTINGS)
    return directory


def test_feedback_table_has_the_known_metrics(finished_directory, log):
    rows = read_rows(finished_directory, "feedback")
    positive_rate = np.mean(log.feedback[log.get_event_positions() >= 27] > 0)
    assert list(rows) == ["Random", "LR", "GRU", "GAN", "GAN-s", "literal RecSimu", "our default"]
    assert [rows[model]["auc"] for model in ("GRU", "LR", "GAN")] == [1, 0.5, 0]
    assert [rows[model]["f1"] for model in ("GRU", "LR", "GAN")] == pytest.approx(
        [1, 2 * positive_rate / (1 + positive_rate), 0]
    )
    assert [rows[model]["log_loss"] for model in ("GRU", "LR", "GAN")] == pytest.approx(-np.log([0.9, 0.5, 0.1]))
    assert (rows["GRU"]["auc_low"], rows["GRU"]["auc_high"]) == (1, 1)
    assert rows["GRU"]["learning_rate"] == max(models.LEARNING_RATES)


def test_ranking_tables_have_the_known_metrics(finished_directory):
    next_item = read_rows(finished_directory, "next_item")
    assert list(next_item) == ["FM", "Wide & Deep", "GRU4Rec", "literal generator", "ours"]
    assert [row["map"] for row in next_item.values()] == pytest.approx([1 / 7, 1 / 3, 1 / 3, 1, 1])
    assert [row["ndcg"] for row in next_item.values()] == pytest.approx([1 / 3, 1 / 2, 1 / 2, 1, 1])
    assert next_item["FM"]["learning_rate"] == min(models.LEARNING_RATES)

    ordering = read_rows(finished_directory, "ordering")
    assert ordering["FM"]["map"] == 1
    assert ordering["FM"]["map_distance"] == pytest.approx(1 - ordering["logged order"]["map"])
    assert ordering["literal generator"]["map_distance"] == 0


def test_findings_follow_from_the_metrics(finished_directory):
    findings = pq.read_table(finished_directory / "findings.parquet").to_pylist()
    differences = {row["difference"]: row["value"] for row in findings}
    assert differences["AUC: GRU − LR"] == 0.5
    assert differences["AUC: GAN-s − GAN"] == 1
    expected_verdicts = dict.fromkeys(range(1, 8), "within noise") | {1: "confirmed", 4: "confirmed"}
    assert {row["finding"]: row["verdict"] for row in findings} == expected_verdicts


def test_report_shows_the_tables_and_escapes_class_names(finished_directory):
    page = (finished_directory / "report.html").read_text(encoding="utf-8")
    assert "7 findings on this log: 5 within noise and 2 confirmed." in page
    assert re.search(r"<th>FM</th>\s*<td>0\.1429<small>0\.1429 to 0\.1429</small>", page)
    assert "under-trained" in page
    assert page.count("<svg") == 13
    element_ids = re.findall(r' id="([^"]*)"', page)
    assert len(element_ids) == len(set(element_ids))
    assert "&lt;b&gt;click" in page
    assert "<script" not in page
    assert " src=" not in page


def test_finished_reproduction_resumes_without_training(finished_directory, log, monkeypatch):
    forbid_ray(monkeypatch)
    state = json.loads((finished_directory / "reproduce.json").read_text())
    assert list(state) == ["format", "data", "settings", "examples"]
    expected_files = {path: path.read_bytes() for path in finished_directory.glob("*.parquet")}
    assert {path.stem for path in expected_files} == set(TABLE_NAMES)

    messages = []
    run_reproduction(log, finished_directory, SETTINGS, budget=3600, print_status=messages.append)
    assert messages[0].startswith(f"Resuming with {state['examples']} examples")
    assert messages[1] == "(1) GRU beats LR: confirmed"
    assert {path: path.read_bytes() for path in expected_files} == expected_files


def test_command_passes_its_flags_to_the_reproduction(log, tmp_path, monkeypatch):
    use_known_results(monkeypatch)
    log = replace(log, classes=replace(log.classes, names=("skip", "click", "purchase")))
    pyarrow.csv.write_csv(table_of(log), tmp_path / "events.csv")
    assert run_command(["reproduce", str(tmp_path / "events.csv"), "--out", str(tmp_path / "out"), "--seed", "5"]) == 0
    assert set(read_rows(tmp_path / "out", "trainings", key_column="seed")) == {5, 6, 7}
    assert read_rows(tmp_path / "out", "feedback")["LR"]["auc"] == 0.5


@pytest.mark.usefixtures("ray_running")
def test_interrupted_reproduction_resumes_with_its_finished_trainings(log, tmp_path, monkeypatch):
    log = log.select_users(np.arange(15))
    monkeypatch.setattr(experiments, "list_candidate_specs", lambda *args: models.list_candidate_specs(*args)[:1])
    monkeypatch.setattr(experiments, "SEED_COUNT", 2)

    def interrupt_after_three_trainings(message):
        if message.startswith("3/"):
            raise InterruptedError

    with pytest.raises(InterruptedError):
        run_reproduction(log, tmp_path, SETTINGS, budget=1, print_status=interrupt_after_three_trainings)
    assert 3 <= len(list((tmp_path / "trainings").iterdir())) < len(experiments.MODELS)
    assert not (tmp_path / "report.html").exists()

    # Running the remaining stages on Ray would only add the startup time of its workers.
    monkeypatch.setattr(grid, "_run_grid_trials", run_trials_in_process)
    messages = []
    run_reproduction(log, tmp_path, SETTINGS, budget=1, print_status=messages.append)
    assert "budget is too small" in messages[1]
    assert messages[2] == "Every model trains on 160 examples."
    literal_auc = read_rows(tmp_path, "ablations")[models.LITERAL_MODEL]["auc"]
    assert read_rows(tmp_path, "n", key_column="n")[20]["auc"] == literal_auc
    assert read_rows(tmp_path, "lambda", key_column="lambda")[0.3]["auc"] == literal_auc


def test_damaged_training_is_named_in_the_error(log, tmp_path, monkeypatch):
    use_known_results(monkeypatch)
    monkeypatch.setattr(reproduction, "run_and_serialize", lambda split, settings, spec: b"truncated")
    with pytest.raises(InputError, match=r"\.safetensors is damaged"):
        run_reproduction(log, tmp_path, SETTINGS)


def test_directory_with_foreign_files_is_rejected_and_unchanged(log, tmp_path, monkeypatch):
    forbid_ray(monkeypatch)
    (tmp_path / "report.html").write_text("foreign content")
    with pytest.raises(InputError, match="did not write"):
        run_reproduction(log, tmp_path, SETTINGS)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["foreign content"]


def test_unknown_model_is_rejected_before_any_write(log, tmp_path, monkeypatch):
    forbid_ray(monkeypatch)
    with pytest.raises(InputError, match="no such model"):
        run_reproduction(log, tmp_path / "out", Settings(model="no such model"))
    assert not (tmp_path / "out").exists()


def test_locked_directory_is_rejected(log, tmp_path, monkeypatch):
    forbid_ray(monkeypatch)
    with open_reproduction_directory(tmp_path).acquire_lock(), pytest.raises(InputError, match="is running"):
        run_reproduction(log, tmp_path, SETTINGS)


def test_directory_of_another_log_or_other_settings_is_rejected(finished_directory, log, monkeypatch):
    forbid_ray(monkeypatch)
    with pytest.raises(InputError, match="another log"):
        run_reproduction(replace(log, feedback=log.feedback[::-1]), finished_directory, SETTINGS)
    with pytest.raises(InputError, match=r"other settings \(seed\)"):
        run_reproduction(log, finished_directory, SETTINGS.model_copy(update={"seed": 1}))


def test_directory_of_a_newer_format_is_rejected(log, tmp_path, monkeypatch):
    forbid_ray(monkeypatch)
    (tmp_path / "reproduce.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(InputError, match="newer format"):
        run_reproduction(log, tmp_path, SETTINGS)
