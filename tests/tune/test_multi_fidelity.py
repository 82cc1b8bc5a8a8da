"""The parts of a multi-fidelity search that need no Ray: its space, its promotions and its objective."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from recsimu.data.random_sample import select_reserved_events
from recsimu.models.config import ModelConfig
from recsimu.models.registry import MODELS
from recsimu.settings import Settings
from recsimu.training.dataset import RESERVED_FOLD
from recsimu.training.validation import estimate_ensemble_loss
from recsimu.worlds.catalog import WORLDS
from tune.promotion import choose_fold_counts, find_pending_promotions
from tune.results import RoundScores, TrialResult, select_best_trial
from tune.search_driver import resolve_space
from tune.space import RANK, WEIGHT_DECAY, SearchSpace
from tune.trial_data import EXCLUDED_FOLD, prepare_trial_data
from tune.trial_trainer import TrialTrainer, scale_settings

FOLD_COUNTS = [1, 3, 8]


def build_result(trial, rung, objective):
    scores = RoundScores(objective=objective, feedback_loss=objective, generator_loss=0)
    return TrialResult(trial=trial, rung=rung, hyperparameters={}, seed=0, rounds=[scores], status="complete")


@pytest.fixture(scope="module")
def random_log():
    """Half of its events are marked as random, which is more than a fit reserves. None of those is positive."""
    log = WORLDS["private"](items=100).log(200, steps=30)
    is_random = np.arange(log.events) % 2 == 0
    return replace(log, is_random=is_random, feedback=log.feedback * ~is_random)


@pytest.mark.parametrize(
    ("settings", "entries", "expected_names"),
    [
        (Settings(), {}, {"learning_rate", "passes", WEIGHT_DECAY, RANK}),
        (Settings(passes=2, model_options={"rank": 4}), {}, {"learning_rate", WEIGHT_DECAY}),
        (Settings(), {"learning_rate": 0.01, RANK: 16}, {"passes", WEIGHT_DECAY}),
        (Settings(model="plain"), {}, {"learning_rate", "passes", WEIGHT_DECAY}),
        (Settings(paper=True), {}, set()),
    ],
)
def test_training_dimensions_are_those_that_the_model_has_and_the_user_left_unset(
    random_log, monkeypatch, settings, entries, expected_names
):
    monkeypatch.setitem(MODELS._entries, "plain", replace(MODELS["gan"], config_class=ModelConfig))
    space = resolve_space(SearchSpace.from_entries(entries), settings, random_log, None)
    assert space.distributions.keys() == {"alpha", "beta", "lambda", "n"} | expected_names
    space.check_values(settings)


@pytest.mark.parametrize(("event_count", "max_passes"), [(10_000, 12), (200_000, 7.5), (1_000_000, 3)])
def test_passes_exceed_the_default_only_in_a_small_log(event_count, max_passes):
    space = SearchSpace.from_entries().add_training_dimensions(Settings(), event_count)
    assert space.distributions["passes"].high == max_passes
    assert len(space.starting_points) == 2
    assert all(space.contains_values(space.get_values(Settings()) | point) for point in space.starting_points)


def test_scaled_settings_keep_the_passes_and_the_weight_decay_per_pass():
    settings = scale_settings(Settings(), example_count=100_000, full_event_count=1_000_000)
    assert (settings.members, settings.passes) == (2, 3)
    assert settings.model_options["training"]["weight_decay"] == pytest.approx(0.2)


def test_rungs_with_too_few_events_are_omitted():
    assert [choose_fold_counts(count, 10_000) for count in (10_000, 20_000, 40_000)] == [[8], [3, 8], FOLD_COUNTS]


@pytest.mark.parametrize("seed", range(20))
def test_promotions_do_not_depend_on_the_order_of_completion(seed):
    rng = np.random.default_rng(seed)
    trials = [0, *range(3, 18)]
    objectives = rng.random((len(FOLD_COUNTS), 18))
    results = []
    unfinished_keys = {(trial, 0) for trial in trials}
    while unfinished_keys:
        trial, rung = sorted(unfinished_keys)[rng.integers(len(unfinished_keys))]
        unfinished_keys.remove((trial, rung))
        results.append(build_result(trial, rung, objectives[rung, trial]))
        unfinished_count = sum(trial != 0 and rung == 0 for trial, rung in unfinished_keys)
        unfinished_keys |= set(find_pending_promotions(results, unfinished_count, len(FOLD_COUNTS)))

    second_rung = {0, *sorted(trials[1:], key=lambda trial: objectives[0, trial])[:3]}
    best_trial = min(second_rung, key=lambda trial: objectives[1, trial])
    assert {result.trial for result in results if result.rung == 1} == second_rung
    assert {result.trial for result in results if result.rung == 2} == ({0, best_trial} if best_trial else set())


@pytest.mark.parametrize(
    ("top_objectives", "expected_trial"),
    [
        ({0: 0.8, 1: 0.801, 2: 0.799, 3: 0.797}, 3),
        ({0: 0.8, 1: 0.801, 2: 0.799, 3: 0.7995}, 0),
        ({0: 0.8, 3: 0.1}, 0),
        ({3: 0.1}, 0),
        ({}, 0),
    ],
)
def test_winner_must_beat_the_default_on_the_top_rung(top_objectives, expected_trial):
    results = [build_result(trial, 0, objective) for trial, objective in enumerate([1.0, 0.99, 1.01, 0.5])]
    results += [build_result(0, 1, 0.9), build_result(3, 1, 0.5)]
    results += [build_result(trial, 2, objective) for trial, objective in top_objectives.items()]
    assert select_best_trial(results, len(FOLD_COUNTS)).trial == expected_trial


@pytest.mark.parametrize(("objective", "expected_keys"), [(0.7, [(1, 1), (2, 1)]), (0.9, [])])
def test_repeats_reach_the_top_rung_only_if_the_default_is_beaten_there(objective, expected_keys):
    results = [build_result(trial, 0, value) for trial, value in enumerate([1.0, 0.99, 1.01, 0.5])]
    results += [build_result(0, 1, 0.8), build_result(3, 1, objective)]
    assert find_pending_promotions(results, unfinished_trial_count=0, rung_count=2) == expected_keys


def test_two_members_estimate_the_loss_of_six():
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(50_000, generator=generator)
    feedback = torch.bernoulli(logits.sigmoid(), generator=generator).long()
    rates = (logits + 0.5 * torch.randn(6, len(logits), generator=generator)).sigmoid()
    probabilities = torch.stack([1 - rates, rates], 1)
    expected_loss = estimate_ensemble_loss(probabilities, feedback, 6).mean().item()
    assert estimate_ensemble_loss(probabilities[:2], feedback, 2).mean() > expected_loss + 0.005
    assert estimate_ensemble_loss(probabilities[:2], feedback, 6).mean() == pytest.approx(expected_loss, abs=0.0015)


def test_objective_has_random_events_but_not_those_that_the_final_fit_reserves(random_log):
    settings = Settings(passes=1, rounds=4, device="cpu")
    data = prepare_trial_data(random_log, None, settings, random_log.events, is_multi_fidelity=True)
    fold = data.dataset.fold
    assert set(np.flatnonzero(fold == EXCLUDED_FOLD)) == set(select_reserved_events(random_log))
    assert random_log.is_random[fold == RESERVED_FOLD].sum() == (fold == RESERVED_FOLD).sum() == 600

    trainer = TrialTrainer(data, settings, fold_count=3)
    assert trainer.batches.examples == np.isin(fold, [1, 2, 3]).sum()
    *_, score = (trainer.train_round() for _ in range(settings.rounds))
    # Only the selection correction can tell the random events from the others.
    assert score.random_loss < 0.5 * score.feedback_loss
    expected_loss = (2000 * score.feedback_loss + 600 * score.random_loss) / 2600
    assert score.objective == pytest.approx(expected_loss + 0.01 * score.generator_loss)
