"""Finding a log's random events, and what they may and may not affect."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import chisquare

import recsimu
from recsimu.data import splits
from recsimu.data.log import FeedbackLabels, Log, lengths_to_offsets
from recsimu.data.random_sample import MIN_SAMPLE_SIZE, estimate_support, find_random_sample
from recsimu.data.vocabulary import Vocabulary
from recsimu.settings import Settings
from recsimu.simulation.fitting import fit_dataset
from recsimu.simulation.initial_states import InitialStateSampler
from recsimu.simulation.logged_rewards import LoggedRewards
from recsimu.training.dataset import prepare_dataset

ITEM_COUNT = 20
HISTORY_LENGTH = 40
UNIFORM_PROBABILITIES = np.full(ITEM_COUNT, 1 / ITEM_COUNT)


def build_log(user_count, item_probabilities=UNIFORM_PROBABILITIES):
    """Return a log without marks or propensities, whose odd items have the higher click rate."""
    rng = np.random.default_rng(2)
    items = rng.choice(ITEM_COUNT, user_count * HISTORY_LENGTH, p=item_probabilities).astype(np.int32)
    return Log(
        offsets=lengths_to_offsets(np.full(user_count, HISTORY_LENGTH)),
        item=items,
        feedback=(rng.random(len(items)) < np.where(items % 2, 0.6, 0.2)).astype(np.int8),
        user_ids=pa.array(map(str, range(user_count))),
        item_ids=pa.array(map(str, range(ITEM_COUNT))),
        classes=FeedbackLabels(("skip", "click"), (0.0, 1.0)),
    )


def build_propensity_log(user_count, exploration_rate):
    """Return the log of an ε-greedy policy that exploits the first four items."""
    probabilities = exploration_rate / ITEM_COUNT + (1 - exploration_rate) * (np.arange(ITEM_COUNT) < 4) / 4
    log = build_log(user_count, probabilities)
    return replace(log, propensity=probabilities[log.item].astype(np.float32))


def mark_events(log, count):
    return replace(log, is_random=np.random.default_rng(1).permutation(log.events) < count)


def test_marked_events_are_the_sample_in_random_order():
    log = mark_events(build_log(100), MIN_SAMPLE_SIZE)
    source, events = find_random_sample(log)
    assert source == "random"
    np.testing.assert_array_equal(np.sort(events), np.flatnonzero(log.is_random))
    assert abs(np.corrcoef(events, np.arange(len(events)))[0, 1]) < 0.25


def test_log_without_enough_marks_has_no_sample():
    assert find_random_sample(build_log(100)) is None
    assert find_random_sample(mark_events(build_log(100), MIN_SAMPLE_SIZE - 1)) is None


@pytest.mark.parametrize(("mark_count", "expected_source"), [(MIN_SAMPLE_SIZE, "random"), (10, "propensities")])
def test_enough_marks_take_precedence_over_propensities(mark_count, expected_source):
    assert find_random_sample(mark_events(build_propensity_log(100, 0.2), mark_count)).source == expected_source


@pytest.mark.parametrize("exploration_rate", [0.2, 0.005])
def test_rejection_sample_is_uniform_over_the_catalog(exploration_rate):
    log = build_propensity_log(3000, exploration_rate)
    source, events = find_random_sample(log)
    assert source == "propensities"
    assert len(np.unique(events)) == len(events) == pytest.approx(exploration_rate * log.events, rel=0.15)
    assert chisquare(np.bincount(log.item[events], minlength=ITEM_COUNT)).pvalue > 0.001


def test_propensities_without_full_support_give_no_sample():
    log = build_propensity_log(100, exploration_rate=0.0)
    assert estimate_support(log) == pytest.approx(4 / ITEM_COUNT)
    assert find_random_sample(log) is None


def test_events_without_a_propensity_are_not_sampled():
    log = build_log(100)
    has_propensity = np.arange(log.events) % 4 == 0
    propensities = np.where(has_propensity, 1 / ITEM_COUNT, np.nan).astype(np.float32)
    events = find_random_sample(replace(log, propensity=propensities)).events
    np.testing.assert_array_equal(np.sort(events), np.flatnonzero(has_propensity))


@pytest.mark.parametrize(("marked_fraction", "expected_reward"), [(0, 0.75), (0.25, 1), (1, 0.75)])
def test_random_events_are_no_part_of_the_logged_reward_unless_all_are_random(marked_fraction, expected_reward):
    log = build_log(400)
    # The skipped events are the first quarter to be marked.
    log = replace(log, feedback=(~mark_events(log, log.events / 4).is_random).astype(np.int8))
    log = mark_events(log, marked_fraction * log.events)
    initial_states = InitialStateSampler.from_log(log, Vocabulary.from_log(log), seed=0)
    logged_rewards = LoggedRewards(
        initial_states, np.take(log.classes.rewards, log.feedback), slate_size=1, has_sessions=False
    )
    values = logged_rewards.estimate_values(np.arange(log.users), np.full(log.users, 20), 50)
    assert np.average(values.rewards, weights=values.weights) == pytest.approx(expected_reward, abs=0.02)


def test_feedback_on_random_events_does_not_affect_the_item_tables():
    log = mark_events(build_log(100), 300)
    inverted_log = replace(log, feedback=log.feedback ^ log.is_random)
    dataset = prepare_dataset(log, validation=0.0)
    np.testing.assert_array_equal(prepare_dataset(inverted_log, validation=0.0).tables, dataset.tables)
    assert not np.allclose(
        prepare_dataset(replace(inverted_log, is_random=None), validation=0.0).tables, dataset.tables
    )


def test_uniform_logging_policy_gets_no_correction():
    fitted = recsimu.fit(build_log(300), members=2, passes=2).fitted
    assert (fitted.selection.evidence.basis, fitted.selection.evidence.strength) == ("assumption", 0)
    assert fitted.active_selection is None


def test_wholly_random_log_is_corrected_by_little():
    log = build_log(300)
    random_log = mark_events(log, log.events)
    simulator = recsimu.fit(random_log, members=2, passes=2)
    assert simulator.fitted.selection.evidence.basis == "random"
    assert simulator.predict_proba(random_log)[:, 1].mean() == pytest.approx(log.feedback.mean(), abs=0.03)


def fit_with_held_out_marks(training_mark_count, held_out_mark_count):
    """Return the selection evidence of a fit on the training events, as the `run` command makes it."""
    log = build_log(100)
    is_held_out = splits.get_held_out_mask(log, splits.compute_training_lengths(log))
    is_random = np.zeros(log.events, bool)
    rng = np.random.default_rng(0)
    for mask, count in [(~is_held_out, training_mark_count), (is_held_out, held_out_mark_count)]:
        is_random[rng.choice(np.flatnonzero(mask), count, replace=False)] = True
    log = replace(log, is_random=is_random)
    training_log = splits.select_training_events(log)
    dataset = prepare_dataset(training_log, validation=0.0)
    simulator = fit_dataset(training_log, dataset, Settings(members=1, passes=0.2), None, None, full_log=log)
    return simulator.fitted.selection.evidence


@pytest.mark.parametrize("training_mark_count", [0, 300])
def test_held_out_random_events_correct_the_simulator(training_mark_count):
    evidence = fit_with_held_out_marks(training_mark_count, held_out_mark_count=250)
    assert (evidence.basis, evidence.sample_size) == ("random", training_mark_count + 250)


def test_correction_is_never_fitted_to_less_than_the_minimum_sample():
    evidence = fit_with_held_out_marks(MIN_SAMPLE_SIZE - 10, held_out_mark_count=20)
    assert evidence.basis == "assumption" or evidence.sample_size >= MIN_SAMPLE_SIZE
