"""`tune.search` and its parts: the searcher, the scheduler, the journal, the sampling and the selection."""

import dataclasses
import json
import math
import os
import signal
import statistics
import sys
import time
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import optuna
import pyarrow as pa
import pytest
import ray
from optuna.trial import TrialState
from scripts import load_example

import tune
from recsimu.data.log import FeedbackLabels, Log, lengths_to_offsets
from recsimu.errors import InputError
from recsimu.registry import Registry
from recsimu.runtime import MAX_RETRIES
from recsimu.settings import SEARCH_SPACE, Settings
from recsimu.storage.tables import write_table
from recsimu.training.dataset import FOLD_COUNT
from recsimu.training.trainer import DivergenceError
from recsimu.worlds.table import table_of
from tune import search_driver
from tune.grid import run_grid
from tune.journal import open_journal
from tune.results import RoundScores, TrialResult, select_best_trial
from tune.sampling import MAX_EVENTS, MIN_EVENTS, choose_sample_size, get_max_sample_size, sample_users
from tune.scheduler import ResumableASHA
from tune.searcher import ResumableOptunaSearch
from tune.space import SearchSpace

# Workers cannot import this module, so its classes and functions are pickled by value.
ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])

SETTINGS = Settings()
DEFAULT_SPACE = SearchSpace.from_entries()
ITEM_COUNT = 30


def generate_log(lengths, seed=0):
    rng = np.random.default_rng(seed)
    offsets = lengths_to_offsets(np.asarray(lengths))
    items = rng.integers(ITEM_COUNT, size=offsets[-1], dtype=np.int32)
    feedback = (rng.random(len(items)) < np.where(items % 2, 0.8, 0.2)).astype(np.int8)
    user_ids = pa.array(map(str, range(len(lengths))))
    item_ids = pa.array(map(str, range(ITEM_COUNT)))
    return Log(offsets, items, feedback, user_ids, item_ids, FeedbackLabels(("skip", "click"), (0.0, 1.0)))


LOG = generate_log([40] * 40)


class FakeTrainer:
    """A trainer whose objective is `compute_objective(settings, round_number)`, plus a penalty for few folds."""

    def __init__(self, compute_objective, settings, fold_count):
        self.compute_objective = compute_objective
        self.penalty = FOLD_COUNT - fold_count
        self.settings = settings
        self.rounds = settings.rounds
        self.round = 0

    def run_round(self):
        self.round += 1

    def train_round(self):
        self.run_round()
        objective = self.compute_objective(self.settings, self.round) + self.penalty
        return SimpleNamespace(objective=objective, feedback_loss=objective, generator_loss=0.0)


@pytest.fixture
def search_objective(monkeypatch, ray_running):
    """Return a `tune.search` that minimizes a function instead of training."""

    def run_search(compute_objective, trial_count, log=LOG, **options):
        monkeypatch.setattr(search_driver, "prepare_trial_data", lambda *_, **__: compute_objective)
        monkeypatch.setattr(search_driver, "TrialTrainer", FakeTrainer)
        return tune.search(log, trial_count, refit=False, **options)

    return run_search


def build_result(number, objective, status="complete", round_count=SETTINGS.rounds, **hyperparameters):
    scores = [RoundScores(objective=objective, feedback_loss=objective, generator_loss=0)] * round_count
    hyperparameters = DEFAULT_SPACE.get_values(SETTINGS) | hyperparameters
    return TrialResult(trial=number, hyperparameters=hyperparameters, seed=0, rounds=scores, status=status)


def build_searcher(trial_count, finished_trials, space=DEFAULT_SPACE, **overrides):
    options = {"fold_counts": [FOLD_COUNT], "has_capacity": lambda _: True, "has_time_for_sampling": lambda: True}
    return ResumableOptunaSearch(SETTINGS, space, trial_count, finished_trials, **options | overrides)


def get_scales(table):
    return {field.name: field.metadata[b"scale"].decode() for field in table.schema if field.metadata}


def test_example_searches_added_dimensions_with_the_real_trainer(ray_running, log, tmp_path):
    write_table(table_of(log.select_users(np.arange(40))), tmp_path / "events.csv")
    example = load_example("search_space")
    result = example.main(tmp_path / "events.csv", 2, Settings(members=2, passes=1, device="cpu"))

    rows = result.trials.to_pylist()
    assert [(row["trial"], row["repeat"]) for row in rows] == [(0, False), (1, True), (2, True), (3, False)]
    assert [row["learning_rate"] == SETTINGS.learning_rate for row in rows] == [True, True, True, False]
    assert {row["n"] for row in rows} == {10}
    assert len({row["objective"] for row in rows}) == 4
    assert result.noise == pytest.approx(statistics.stdev(row["objective"] for row in rows[:3]))
    assert get_scales(result.trials) == {
        "alpha": "log",
        "beta": "log",
        "lambda": "linear",
        "learning_rate": "log",
        "batch_size": "categorical",
        "model_options.rank": "categorical",
        "model_options.training.weight_decay": "log",
    }
    assert result.simulator.fitted.settings == result.settings


def test_added_dimensions_are_applied_selected_and_resumed(search_objective, tmp_path):
    def compute_objective(settings, round_number):
        return settings.learning_rate + settings.model_options["rank"] + settings.n

    space = {"learning_rate": tune.uniform(0.001, 0.002), "model_options": {"rank": tune.randint(2, 4)}, "n": 7}
    first_result = search_objective(compute_objective, 2, space=space, folder=tmp_path)
    result = search_objective(compute_objective, 3, space=space, folder=tmp_path)

    rows = result.trials.to_pylist()
    assert rows[:4] == first_result.trials.to_pylist()
    assert [row["objective"] for row in rows] == [row["learning_rate"] + row["model_options.rank"] + 7 for row in rows]
    best_row = min(rows, key=lambda row: row["objective"])
    assert best_row["trial"] > 2
    assert result.settings.learning_rate == best_row["learning_rate"]
    assert result.settings.model_options == {
        "rank": best_row["model_options.rank"],
        "training": {"weight_decay": best_row["model_options.training.weight_decay"]},
    }
    assert result.settings.n == 7


def test_search_survives_divergence_a_killed_worker_and_sigint(search_objective, tmp_path):
    def compute_objective(settings, round_number):
        if settings.alpha != SETTINGS.alpha and round_number == 2:
            for failure in ("diverged", "killed"):
                try:
                    (tmp_path / failure).touch(exist_ok=False)
                except FileExistsError:
                    continue
                if failure == "diverged":
                    raise DivergenceError("The loss is not finite.")
                os.kill(os.getpid(), signal.SIGKILL)
        return abs(math.log(settings.alpha / SETTINGS.alpha)) / -100 + 1 / round_number + settings.seed / 1e4

    def interrupt_after_seven_trials(row):
        first_rows.append(row)
        if len(first_rows) == 7:
            signal.raise_signal(signal.SIGINT)

    first_rows = []
    resumed_rows = []
    directory = tmp_path / "search"
    with pytest.raises(KeyboardInterrupt):
        search_objective(compute_objective, 16, folder=directory, on_trial=interrupt_after_seven_trials)
    result = search_objective(compute_objective, 16, folder=directory, on_trial=resumed_rows.append)

    rows = result.trials.to_pylist()
    assert rows == sorted(first_rows + resumed_rows, key=lambda row: row["trial"])
    assert [row["trial"] for row in rows] == list(range(18))
    assert [(row["alpha"], row["status"]) for row in rows[:3]] == [(SETTINGS.alpha, "complete")] * 3
    assert len({row["alpha"] for row in rows[5:]}) == 13
    assert (tmp_path / "killed").exists()
    assert [row["objective"] for row in rows if row["status"] == "failed"] == [None]
    stopped_rounds = [row["rounds"] for row in rows if row["status"] == "stopped"]
    assert SETTINGS.first_adversarial_round < min(stopped_rounds) <= max(stopped_rounds) < SETTINGS.rounds
    best_row = min((row for row in rows if row["status"] == "complete"), key=lambda row: row["objective"])
    assert (result.settings.alpha, result.settings.n) == (best_row["alpha"], best_row["n"])
    assert len(list(directory.glob("tensorboard/*/events*"))) == 18
    assert search_objective(compute_objective, 16, folder=directory, on_trial=pytest.fail).trials == result.trials


def test_promotions_resume_and_decide_the_winner(search_objective, tmp_path):
    def compute_objective(settings, round_number):
        return settings.seed / 1e4 - settings.learning_rate

    log = generate_log([100] * 400)
    result = search_objective(compute_objective, 7, log=log, folder=tmp_path)
    default_row, _, _, *rows = result.trials.to_pylist()
    rows.sort(key=lambda row: row["objective"])
    assert [row["rung"] for row in (default_row, *rows)] == [2, 2, 1, 0, 0, 0, 0]
    assert [row["objective"] - row["rung_objective"] for row in rows[:3]] == pytest.approx([7, 2, 0])
    assert result.settings.learning_rate == rows[0]["learning_rate"] == -rows[0]["rung_objective"]

    journal = json.loads((tmp_path / "journal.json").read_text())
    journal["trials"] = [trial for trial in journal["trials"] if trial["rung"] < 2]
    (tmp_path / "journal.json").write_text(json.dumps(journal))
    resumed = search_objective(compute_objective, 7, log=log, folder=tmp_path, on_trial=pytest.fail)
    assert resumed.settings == result.settings


def test_only_the_default_and_promotions_start_without_time_for_sampling():
    finished_trials = [build_result(0, 1.0), build_result(1, 1.0), build_result(3, 0.5)]
    searcher = build_searcher(16, finished_trials, fold_counts=[3, 8], has_time_for_sampling=lambda: False)
    configs = [searcher.suggest(trial_id) for trial_id in "abc"]
    assert [(config["trial"], config["fold_count"]) for config in configs] == [(2, 3), (0, 8), (3, 8)]
    assert searcher.suggest("d") is None


def test_budget_stops_every_trial_except_the_default(search_objective):
    def compute_objective(settings, round_number):
        time.sleep(0.02 if (settings.seed, settings.learning_rate) == (0, SETTINGS.learning_rate) else 0.5)
        return 1.0

    result = search_objective(compute_objective, 1000, budget=0.01)
    assert result.trials["status"].to_pylist() == ["complete"]
    assert (result.settings, result.noise) == (SETTINGS, None)


def test_trial_gets_the_registries_and_an_unindexed_gpu(search_objective):
    def compute_objective(settings, round_number):
        return Registry("test objective")[settings.device]

    with patch.dict("recsimu.registry._entries_by_kind", {"test objective": {"cuda": 0.25}}):
        result = search_objective(compute_objective, 1, settings=Settings(device="cuda:1"))
    assert result.trials["objective"].to_pylist() == [0.25]
    assert result.settings.device == "cuda:1"


def test_error_in_the_default_trial_is_raised(search_objective):
    def compute_objective(settings, round_number):
        raise InputError("Too few events.")

    with pytest.raises(InputError, match=r"^Too few events\.$"):
        search_objective(compute_objective, 1)


def test_grid_skips_saved_jobs_and_raises_the_error_of_a_job(ray_running, tmp_path):
    def encode_reciprocal(number):
        return str(1 / number).encode()

    (tmp_path / "saved").write_bytes(b"earlier result")
    finished_names = []
    results = run_grid(encode_reciprocal, {"saved": 0, "new": 4}, tmp_path, on_result=finished_names.append)
    assert results == {"saved": b"earlier result", "new": b"0.25"}
    assert finished_names == ["new"]
    with pytest.raises(ZeroDivisionError):
        run_grid(encode_reciprocal, {"failing": 0}, tmp_path)


@pytest.mark.parametrize(
    ("default_objectives", "objective", "status", "other_trial_count", "expected_trial"),
    [
        pytest.param((1.0, 0.99, 1.01), 0.995, "complete", 0, 0, id="within the seed noise"),
        pytest.param((1.0, 0.99, 1.01), 0.98, "complete", 0, 3, id="beyond the seed noise"),
        pytest.param((1.0, 0.99, 1.01), 0.5, "stopped", 0, 0, id="stopped early"),
        pytest.param((1.02, 1.0, 1.0), 0.999, "complete", 0, 0, id="default worse than its repeats"),
        pytest.param((1.0, 0.99, 1.01), 0.98, "complete", 28, 0, id="threshold grows with the trial count"),
    ],
)
def test_winner_selection(default_objectives, objective, status, other_trial_count, expected_trial):
    results = [build_result(number, value) for number, value in enumerate(default_objectives)]
    results.append(build_result(3, objective, status))
    results += [build_result(4 + index, 1.1) for index in range(other_trial_count)]
    assert select_best_trial(results, rung_count=1).trial == expected_trial


def test_default_space_gives_the_suggestions_of_release_0_1_0():
    searcher = build_searcher(16, [build_result(number, 1.0) for number in range(3)])
    suggestions = []
    for number in range(3, 18):
        values = searcher.suggest("trial")["hyperparameters"]
        suggestions.append(list(values.values()))
        objective = math.log(values["alpha"]) + values["lambda"]
        report = {"objective": objective, "trial_result": build_result(number, objective).model_dump_json()}
        searcher.on_trial_complete("trial", report)
    # The first suggestion is a random sample, and the last is from the TPE model.
    assert suggestions[0] == pytest.approx([9.08546138778666, 54.840063582321314, 0.3305599883353171, 20])
    assert suggestions[-1] == pytest.approx([8.927300026180388, 0.5570871358372628, 0.01977541320634077, 40])


def test_optuna_records_stopped_and_failed_trials_as_pruned():
    finished_trials = [
        build_result(0, 1.0),
        build_result(1, 1.1),
        build_result(3, 0.2, "stopped", round_count=3),
        build_result(4, 0.1, "failed"),
    ]
    storage = optuna.storages.InMemoryStorage()
    searcher = build_searcher(10, finished_trials, storage=storage)
    assert [searcher.suggest(trial_id)["trial"] for trial_id in "abc"] == [2, 5, 6]
    for trial_id, result in {"b": build_result(5, 0.3, "stopped"), "c": build_result(6, 0.9)}.items():
        report = {"objective": result.final_objective, "trial_result": result.model_dump_json()}
        searcher.on_trial_complete(trial_id, report)
    study = optuna.load_study(study_name=None, storage=storage)
    expected_states = [TrialState.COMPLETE, *[TrialState.PRUNED] * 3, TrialState.COMPLETE]
    assert [trial.state for trial in study.trials] == expected_states
    assert study.best_value == 0.9


def test_failed_trial_is_retried_with_the_same_config_up_to_the_limit():
    searcher = build_searcher(2, [build_result(number, 1.0) for number in range(3)])
    configs = []
    while (config := searcher.suggest("failing")) != searcher.FINISHED:
        assert searcher.suggest("next") is None
        searcher.on_trial_complete("failing", error=True)
        configs.append(config)
    assert configs == [configs[0]] * MAX_RETRIES + [configs[0] | {"is_last_attempt": True}]


@pytest.mark.parametrize(
    ("entries", "default_values"),
    [
        ({}, {"alpha": SEARCH_SPACE["alpha"][1] * 2}),
        ({"n": tune.qrandint(8, 32, 8)}, {"n": 20}),
        ({"passes": tune.uniform(1, 2)}, {"passes": None}),
    ],
)
def test_default_settings_may_be_outside_the_space(entries, default_values):
    searcher = build_searcher(4, [build_result(0, 1.0, **default_values)], SearchSpace.from_entries(entries))
    assert searcher.suggest("next")["trial"] == 1


@pytest.mark.parametrize(("number", "expected_decision"), [(0, "CONTINUE"), (1, "CONTINUE"), (5, "STOP")])
def test_asha_uses_finished_trials_and_never_stops_the_default(number, expected_decision):
    scheduler = ResumableASHA(SETTINGS, [build_result(3, 0.5), build_result(4, 0.6)])
    trial = SimpleNamespace(trial_id="worst", config={"trial": number, "rung": 0, "is_stoppable": number > 2})
    scheduler.on_trial_add(None, trial)
    decisions = [
        scheduler.on_trial_result(None, trial, {"training_iteration": round_number, "objective": 9.0})
        for round_number in range(1, SETTINGS.first_adversarial_round + 2)
    ]
    assert decisions == ["CONTINUE"] * SETTINGS.first_adversarial_round + [expected_decision]


def test_toml_entries_and_tune_domains_define_the_same_space():
    toml_entries = {"lambda": {"quniform": [0, 1, 0.25]}, "n": {"randint": [4, 9]}, "fake_classes": {"choice": ["one"]}}
    domains = {"lam": tune.quniform(0, 1, 0.25), "n": tune.randint(4, 9), "fake_classes": tune.choice(["one"])}
    expected = {
        "alpha": "log-uniform from 1.0 to 100.0",
        "beta": "log-uniform from 0.1 to 100.0",
        "lambda": "uniform from 0.0 to 1.0 in steps of 0.25",
        "n": "uniform from 4 to 8 in steps of 1",
        "fake_classes": "a choice of ['one']",
    }
    assert SearchSpace.from_entries(toml_entries).describe() == expected
    assert SearchSpace.from_entries(domains).describe() == expected


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"learning_rte": tune.uniform(0.1, 1)}, "unknown name 'learning_rte'.*learning_rate"),
        ({"seed": tune.randint(0, 9)}, "seed cannot be in the search space"),
        ({"model_options.depht": 2}, "model_options.depht"),
        ({"model_options.generator.depth": tune.randint(1, 3)}, "no option model_options.generator.depth"),
        ({"model_options.rank": tune.randint(0, 3)}, "model_options.rank = 0"),
        ({"n": tune.choice([5, 999])}, "n = 999"),
        ({"n": [5, 10]}, "use choice"),
        ({"n": tune.choice([5, "ten"])}, "one type"),
        ({"n": "5"}, "Write it as 5"),
        ({"batch_size": tune.loguniform(64, 512)}, "batch_size is an integer"),
        ({"alpha": {"loguniform": [0, 1]}}, "invalid distribution for alpha"),
        ({"alpha": {"uniform": [2, 1]}}, "invalid distribution for alpha"),
        ({"alpha": {"low": 1, "high": 2}}, "expected one of uniform"),
        ({"alpha": ray.tune.randn(5, 1)}, "invalid distribution for alpha"),
    ],
)
def test_invalid_space_is_rejected_before_anything_is_written(tmp_path, space, message):
    with pytest.raises(InputError, match=message):
        tune.search(LOG, space=space, folder=tmp_path / "search")
    assert not (tmp_path / "search").exists()


def test_space_without_a_distribution_is_rejected():
    with pytest.raises(InputError, match="nothing to search"):
        tune.search(LOG, settings=Settings(paper=True), space={"alpha": 1, "beta": 1, "lambda": 0, "n": 5})


def test_directory_rejects_a_concurrent_search_and_other_inputs(tmp_path):
    with open_journal(tmp_path, LOG, SETTINGS, DEFAULT_SPACE, None) as journal:
        journal.save()
        with pytest.raises(InputError, match="Another search"):
            tune.search(LOG, folder=tmp_path)
    journal_file = tmp_path / "journal.json"
    saved_text = journal_file.read_text()
    with pytest.raises(InputError, match="another log"):
        tune.search(generate_log([40] * 40, seed=1), folder=tmp_path)
    with pytest.raises(InputError, match=r"other settings \(seed\)"):
        tune.search(LOG, folder=tmp_path, settings=Settings(seed=9))
    with pytest.raises(InputError, match="another search space: passes was not searched and is now uniform from 1"):
        tune.search(LOG, folder=tmp_path, space={"passes": tune.uniform(1, 2)})
    assert journal_file.read_text() == saved_text
    journal_file.write_text(json.dumps(json.loads(saved_text) | {"format": 3}))
    with pytest.raises(InputError, match="newer format"):
        tune.search(LOG, folder=tmp_path)


@pytest.mark.parametrize("is_random", [None, np.arange(LOG.events) % 4 == 1], ids=["no flags", "other flags"])
def test_resume_with_other_random_flags_is_refused(tmp_path, is_random):
    marked_log = dataclasses.replace(LOG, is_random=np.arange(LOG.events) % 4 == 0)
    for _ in range(2):
        with open_journal(tmp_path, marked_log, SETTINGS, DEFAULT_SPACE, None) as journal:
            journal.save()
    with pytest.raises(InputError, match="another log"):
        tune.search(dataclasses.replace(LOG, is_random=is_random), folder=tmp_path)


def test_format_1_journal_resumes_only_with_the_default_space(tmp_path):
    with open_journal(None, LOG, SETTINGS, DEFAULT_SPACE, None) as journal:
        content = journal.model_dump(include={"data", "settings"})
    trial = {"trial": 3, "alpha": 2.0, "beta": 3.0, "lam": 0.5, "n": 40, "seed": 0, "status": "failed"}
    (tmp_path / "journal.json").write_text(json.dumps(content | {"format": 1, "trials": [trial]}))
    with pytest.raises(InputError, match=r"n was a choice of \[5, 10, 20, 40, 64\] and is now 20"):
        tune.search(LOG, folder=tmp_path, space={"n": 20})
    for _ in range(2):
        with open_journal(tmp_path, LOG, SETTINGS, DEFAULT_SPACE, None) as journal:
            assert journal.trials[0].hyperparameters == {"alpha": 2.0, "beta": 3.0, "lambda": 0.5, "n": 40}
            assert not journal.is_multi_fidelity
            journal.save()


def test_sample_selects_whole_users_and_truncates_long_histories():
    log = generate_log([50_000, *[100] * 500])
    users, lengths = sample_users(log, 20_000, seed=0)
    assert 19_000 <= lengths.sum() <= 20_000
    assert set(lengths) <= {100, 1000}
    np.testing.assert_array_equal(users, sample_users(log, 20_000, seed=0)[0])
    assert sample_users(LOG, 20_000, seed=0)[1].sum() == LOG.events


def test_maximum_sample_size_grows_with_the_trial_count():
    sizes = [get_max_sample_size(trial_count, is_multi_fidelity=True) for trial_count in (2, 16, 1000)]
    assert sizes == [60_000, 120_000, 1_500_000]
    assert get_max_sample_size(1000, is_multi_fidelity=False) == 60_000


@pytest.mark.parametrize(("seconds", "expected_count"), [(1, MIN_EVENTS), (50, 50_000), (1e6, MAX_EVENTS)])
def test_sample_size_is_the_largest_within_the_budget(seconds, expected_count):
    log = generate_log([1000] * 200)
    assert choose_sample_size(log, MAX_EVENTS, seconds, lambda event_count: event_count / 1000) == expected_count


def test_sample_size_grows_for_a_rare_feedback_class():
    log = generate_log([1000] * 300)
    log = dataclasses.replace(log, feedback=(np.arange(log.events) % 1000 == 0).astype(np.int8))
    assert choose_sample_size(log, MAX_EVENTS, 1, pytest.fail) == 200_000
