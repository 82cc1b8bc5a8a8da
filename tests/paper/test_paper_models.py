"""The split, the models and the plan of the paper's experiments."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import safetensors.numpy
from sklearn.metrics import roc_auc_score

from recsimu.data.log import FeedbackLabels, Log, lengths_to_offsets
from recsimu.errors import InputError
from recsimu.paper import split as split_module
from recsimu.paper.experiments import MODELS, SEED_COUNT, get_min_example_count, measure_cost, run_experiments
from recsimu.paper.models import (
    ABLATIONS,
    DEFAULT_MODEL,
    LITERAL_GENERATOR,
    LITERAL_MODEL,
    TrainingSpec,
    build_model,
    list_candidate_specs,
)
from recsimu.paper.split import split_log
from recsimu.paper.tables import build_tables
from recsimu.paper.training import TrainingResult, run_training
from recsimu.settings import Settings
from recsimu.worlds.catalog import WORLDS

SETTINGS = Settings(device="cpu")
USER_COUNT = 60
GROUP_COUNT = 4
GROUP_SIZE = 10
FIRST_TEST_POSITION = 36


def build_planted_log(step_count=40):
    """Return a log that shows each user one group of equally popular items. Every fourth item is usually clicked."""
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(USER_COUNT) % GROUP_COUNT, step_count)
    items = (groups * GROUP_SIZE + rng.integers(GROUP_SIZE, size=len(groups))).astype(np.int32)
    click_probabilities = np.where(items % 4 == 1, 0.9, 0.05)
    return Log(
        offsets=lengths_to_offsets(np.full(USER_COUNT, step_count)),
        item=items,
        feedback=(rng.random(len(items)) < click_probabilities).astype(np.int8),
        user_ids=pa.array(map(str, range(USER_COUNT))),
        item_ids=pa.array(map(str, range(GROUP_COUNT * GROUP_SIZE))),
        classes=FeedbackLabels(("skip", "click"), (0.0, 1.0)),
    )


def train_model(split, model, steps_per_round=1, learning_rate=0.01, weight=1.0, **fields):
    example_count = steps_per_round * get_min_example_count(split.dataset)
    spec = TrainingSpec(model, example_count, seed=0, learning_rate=learning_rate, weight=weight, **fields)
    return run_training(split, SETTINGS, spec)


@pytest.fixture(scope="module")
def split():
    return split_log(build_planted_log())


@pytest.fixture
def last_event_split(monkeypatch):
    monkeypatch.setattr(split_module, "MIN_USERS_FOR_LAST_EVENT_TEST", USER_COUNT)
    return split_log(build_planted_log(step_count=8))


@pytest.mark.parametrize(
    ("model", "learning_rate", "weight"),
    [
        ("LR", 0.1, None),
        ("GRU", 0.01, None),
        ("GAN", 0.003, None),
        ("GAN-s", 0.01, 10.0),
        (LITERAL_MODEL, 0.01, 10.0),
        (DEFAULT_MODEL, 0.01, 10.0),
    ],
)
def test_predictor_learns_item_effects_and_corrects_for_upsampling(split, model, learning_rate, weight):
    result = train_model(split, model, steps_per_round=5, learning_rate=learning_rate, weight=weight, n=2)
    labels = split.is_positive[split.test_events]
    assert roc_auc_score(labels, result.scores) > 0.8
    assert result.probabilities.mean() == pytest.approx(labels.mean(), abs=0.12)
    assert result.example_count == pytest.approx(5 * get_min_example_count(split.dataset), rel=0.15)


@pytest.mark.parametrize("model", ["FM", "Wide & Deep", "GRU4Rec", LITERAL_MODEL, DEFAULT_MODEL])
def test_recommender_learns_the_item_group_of_each_user(split, model):
    result = train_model(split, model, steps_per_round=5, weight=10.0, n=4, is_recommender=True)
    # A random ranking has a mean rank of 20.5, and the optimal one 5.5.
    assert result.next_item_ranks.mean() < 12


def test_training_and_selection_do_not_depend_on_test_events(split):
    log = build_planted_log()
    is_test = log.get_event_positions() >= FIRST_TEST_POSITION
    np.testing.assert_array_equal(split.test_events, np.flatnonzero(is_test))
    items = np.where(is_test, log.item[::-1], log.item)
    feedback = np.where(is_test, 1 - log.feedback, log.feedback)
    modified_split = split_log(replace(log, item=items, feedback=feedback))
    for model in (LITERAL_MODEL, DEFAULT_MODEL, "GAN-s", "FM"):
        expected = train_model(split, model, n=2, is_recommender=True)
        actual = train_model(modified_split, model, n=2, is_recommender=True)
        for field_name in ("validation_auc", "validation_ndcg", "threshold"):
            assert getattr(actual, field_name) == getattr(expected, field_name)


def test_last_event_is_predicted_from_earlier_events_only(last_event_split):
    log = build_planted_log(step_count=8)
    last_events = log.offsets[1:] - 1
    np.testing.assert_array_equal(last_event_split.test_events, last_events)
    assert not np.isin(last_event_split.validation_events, last_events).any()

    feedback = log.feedback.copy()
    feedback[last_events] ^= 1
    actual = train_model(split_log(replace(log, feedback=feedback)), DEFAULT_MODEL)
    assert actual.scores == pytest.approx(train_model(last_event_split, DEFAULT_MODEL).scores, abs=1e-5)


def test_slates_are_held_out_whole_and_scored():
    log = WORLDS["slates"]().log(30, steps=20)
    split = split_log(log)
    assert (log.slot[split.test_events].reshape(-1, 4) == np.arange(4)).all()
    result = train_model(split, DEFAULT_MODEL, is_recommender=True)
    assert len(result.scores) == len(split.test_events)
    assert len(result.ordering_scores) == len(split.ordering_events)
    assert not result.diverged


def test_split_rejects_test_events_of_one_class():
    log = build_planted_log()
    feedback = np.where(log.get_event_positions() < FIRST_TEST_POSITION, log.feedback, 0).astype(np.int8)
    with pytest.raises(InputError, match="test events must include a positive and a negative"):
        split_log(replace(log, feedback=feedback))


def test_each_ablation_changes_one_setting_of_the_literal_model(split):
    def get_settings(model):
        spec = TrainingSpec(model, example_count=1000, seed=0, learning_rate=0.001, weight=1.0)
        return build_model(spec, split.dataset, SETTINGS).trainer.settings.model_dump()

    literal_settings = get_settings(LITERAL_MODEL)
    changes = [
        {name: value for name, value in get_settings(ablation).items() if value != literal_settings[name]}
        for ablation in ABLATIONS
    ]
    assert literal_settings["paper"]
    assert changes == [{"fake_classes": "one"}, {"beta": 0.0}, {"unsupervised": False}]


def test_models_have_equal_grids_and_are_selected_on_validation_metrics():
    assert {len(set(list_candidate_specs(model, 100, SETTINGS))) for model in MODELS if model != "Random"} == {4}

    def run_specs(specs):
        # A higher weight gives a better predictor and a worse recommender.
        scores = {spec: spec.weight or spec.learning_rate or 0.0 for spec in specs}
        return {
            spec: TrainingResult(100, training_seconds=0.0, validation_auc=score, validation_ndcg=-score)
            for spec, score in scores.items()
        }

    plan, results = run_experiments(run_specs, 100, SETTINGS)
    literal_specs = plan.predictors[LITERAL_MODEL]
    assert [(spec.weight, spec.seed) for spec in literal_specs] == [(100.0, seed) for seed in range(SEED_COUNT)]
    assert plan.recommenders[LITERAL_GENERATOR][0].weight == 1.0
    assert plan.windows[20] == plan.lambdas[0.3] == literal_specs
    assert set(plan.specs) <= set(results)


def test_training_length_fills_the_budget(split):
    seconds_by_spec = {}

    def run_specs(specs):
        seconds_by_spec.update({spec: spec.example_count / 1000 * spec.n / 20 for spec in specs})
        return {
            spec: TrainingResult(spec.example_count, seconds_by_spec[spec], validation_auc=0.5, validation_ndcg=0.5)
            for spec in specs
        }

    cost = measure_cost(run_specs, split.dataset, SETTINGS)
    seconds_by_spec.clear()
    run_experiments(run_specs, cost.get_max_example_count(2000), SETTINGS)
    assert 1700 < sum(seconds_by_spec.values()) <= 2000
    assert cost.get_max_example_count(1) == get_min_example_count(split.dataset)


def test_stored_trainings_keep_the_file_names_and_keys_of_format_1():
    spec = TrainingSpec("GAN-s", example_count=160, seed=1, learning_rate=0.005, weight=3.0)
    assert spec.key == "6553f1af1ec4f8ba"

    stored_arrays = {
        "examples": np.array(160),
        "training_seconds": np.array(1.0),
        "predicting_seconds": np.array(2.0),
        "ranking_seconds": np.array(4.0),
        "diverged": np.array(False),
        "score": np.array([1.0]),
        "chance": np.array([0.5]),
        "list_scores": np.array([2.0]),
        "ranks": np.array([3.0]),
    }
    result = TrainingResult.from_bytes(safetensors.numpy.save(stored_arrays))
    assert (result.example_count, result.total_seconds) == (160, 7.0)
    assert [*result.scores, *result.probabilities, *result.ordering_scores, *result.next_item_ranks] == [1, 0.5, 2, 3]
    assert safetensors.numpy.load(result.to_bytes()).keys() == stored_arrays.keys()


def test_other_findings_are_reported_if_no_user_has_a_list_to_order(last_event_split):
    result = train_model(last_event_split, DEFAULT_MODEL, is_recommender=True)
    plan, results = run_experiments(lambda specs: dict.fromkeys(specs, result), 100, SETTINGS)
    verdicts = {row["finding"]: row["verdict"] for row in build_tables(last_event_split, plan, results)["findings"]}
    assert verdicts == dict.fromkeys(range(1, 8), "within noise") | {4: "not measurable"}
