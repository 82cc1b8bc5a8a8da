"""Accuracy, fidelity and the doubly robust estimate: the checks of a simulator against held-out events."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import f1_score, roc_auc_score

import recsimu
from recsimu.data import splits
from recsimu.data.log import FeedbackLabels
from recsimu.errors import InputError
from recsimu.evaluation import accuracy as accuracy_module
from recsimu.evaluation import checks
from recsimu.evaluation.accuracy import (
    Accuracy,
    accuracy,
    compute_calibration_bins,
    compute_calibration_error,
    find_best_threshold,
)
from recsimu.evaluation.doubly_robust import DoublyRobustTerms, compute_doubly_robust_interval, doubly_robust
from recsimu.evaluation.fidelity import NO_EVENT, Fidelity, compute_behavior_statistics, fidelity
from recsimu.policies.baselines import BehaviorCloningPolicy, Popular

SKIP, CLICK, PURCHASE = range(3)


class ConstantPolicy:
    def __init__(self, item_id):
        self.item_id = item_id
        self.received_histories = []

    def recommend(self, histories, k=1):
        self.received_histories = histories
        return [[self.item_id] for _ in histories]


@pytest.fixture(scope="module")
def held_out_mask(log):
    return splits.get_held_out_mask(log, splits.compute_training_lengths(log))


@pytest.fixture(scope="module")
def simulator(log):
    """Unlike the shared fixture, this simulator is fitted on the training events only."""
    return recsimu.fit(splits.select_training_events(log), members=2, passes=3)


def replace_feedback(log, event_mask, feedback):
    return replace(log, feedback=np.where(event_mask, feedback, log.feedback).astype(np.int8))


def test_accuracy_scores_the_held_out_events(simulator, log, held_out_mask):
    result = accuracy(simulator, log, held_out_mask)
    probabilities = 1 - simulator.predict_proba(log, held_out_mask)[:, SKIP]
    labels = log.feedback[held_out_mask] > SKIP
    assert result.auc == pytest.approx(roc_auc_score(labels, probabilities), abs=1e-4)
    assert result.auc > 0.55
    # The threshold is selected on training events, so it is not the best one for the held-out events.
    assert result.f1 < f1_score(labels, probabilities >= find_best_threshold(labels, probabilities))
    assert result.calibration_error < 0.1
    assert list(result.calibration) == list(log.classes.names)
    for bins in result.calibration.values():
        assert sum(calibration_bin.events for calibration_bin in bins) == held_out_mask.sum()
    assert checks.check_item_signal(result) is None
    assert result.model_dump()["positive_share"] == labels.mean()
    assert Accuracy.model_validate_json(result.model_dump_json()) == result


def test_undefined_metrics_are_none(simulator, log, held_out_mask):
    assert accuracy(simulator, log, np.zeros_like(held_out_mask)) == Accuracy()
    result = accuracy(simulator, replace_feedback(log, held_out_mask, SKIP), held_out_mask)
    assert (result.auc, result.f1) == (None, None)
    assert result.calibration_error > 0.1


def test_large_log_is_scored_on_a_sample_of_users(simulator, log, held_out_mask, monkeypatch):
    full_result = accuracy(simulator, log, held_out_mask)
    monkeypatch.setattr(accuracy_module, "MAX_EVENTS", 1000)
    sampled_result = accuracy(simulator, log, held_out_mask)
    assert 1000 <= sampled_result.events < 1010
    assert sampled_result.auc == pytest.approx(full_result.auc, abs=0.05)


def test_threshold_and_calibration_error_match_worked_examples():
    assert find_best_threshold(np.array([0, 1, 0, 1, 1]), np.array([0.1, 0.2, 0.3, 0.4, 0.5])) == 0.2
    # Each of the ten bins has two events, of which one is positive.
    bins = compute_calibration_bins(np.arange(20) % 2, np.repeat([0.2, 0.6], 10))
    assert compute_calibration_error(bins) == pytest.approx((0.3 + 0.1) / 2)


def test_behavior_statistics_do_not_cross_user_boundaries():
    feedback = np.array([[1, 0, 1, 1], [1, 0, NO_EVENT, NO_EVENT]])[:, :, None]
    statistics = compute_behavior_statistics(feedback, FeedbackLabels(("skip", "click"), (0, 1)), step_count=3)
    assert statistics.streaks == pytest.approx([2 / 3, 1 / 3, 0, 0, 0])
    assert statistics.by_step == [[0, 1], [1, 0], [0, 1]]
    assert statistics.positive_rate == pytest.approx(4 / 6)
    assert statistics.after_positive == pytest.approx(1 / 3)
    assert statistics.user_rate_std == statistics.model_dump()["spread"] == 0.125
    assert statistics.class_frequencies == statistics.model_dump()["shares"] == [2 / 6, 4 / 6]


def test_simulation_matches_held_out_feedback_without_reading_it(simulator, log, held_out_mask):
    result = fidelity(simulator, log, held_out_mask)
    assert result.events == held_out_mask.sum()
    assert result.real.positive_rate == pytest.approx((log.feedback[held_out_mask] > SKIP).mean())
    assert result.simulated.positive_rate == pytest.approx(result.real.positive_rate, abs=0.1)
    assert Fidelity.model_validate_json(result.model_dump_json()) == result

    modified = fidelity(simulator, replace_feedback(log, held_out_mask, CLICK), held_out_mask)
    assert modified.simulated == result.simulated
    assert modified.real.positive_rate - modified.simulated.positive_rate > 10 * modified.rate_error


@pytest.mark.parametrize(
    ("training_lengths", "expected_step_count"), [([30] * 5 + [60] * 55, None), ([30] * 5 + [57] * 54 + [0], 3)]
)
def test_fidelity_omits_steps_with_too_few_users(log, training_lengths, expected_step_count):
    users = np.arange(60)
    small_log = log.select_users(users)
    simulator = recsimu.fit(small_log.select_users(users, np.array(training_lengths)), members=1, passes=0.1)
    result = fidelity(simulator, small_log, splits.get_held_out_mask(small_log, np.array(training_lengths)))
    assert (result.real and len(result.real.by_step)) == expected_step_count


def test_fidelity_rejects_other_training_events(simulator, log, held_out_mask):
    with pytest.raises(InputError, match="not fitted on"):
        fidelity(simulator, log, np.zeros_like(held_out_mask))


def test_doubly_robust_estimate_corrects_a_wrong_simulator(simulator, log, held_out_mask):
    # The held-out events show items 0 and 1 at random. Unlike in training, item 1 is always purchased, and 0 never.
    items = log.item.copy()
    items[held_out_mask] = np.random.default_rng(0).permutation(held_out_mask.sum()) % 2
    randomized_log = replace(
        replace_feedback(log, held_out_mask, np.where(items == 1, PURCHASE, SKIP)),
        item=items,
        propensity=np.full(log.events, 0.5, dtype=np.float32),
    )
    policies = {
        "skipped": ConstantPolicy(log.item_ids[0].as_py()),
        "purchased": ConstantPolicy(log.item_ids[1].as_py()),
        "unknown": ConstantPolicy("no such item"),
    }
    result = doubly_robust(simulator, randomized_log, held_out_mask, policies)

    purchase_reward = log.classes.rewards[PURCHASE]
    assert result.logged == pytest.approx(purchase_reward / 2, abs=0.01)
    for name, true_value in [("skipped", 0), ("purchased", purchase_reward)]:
        _, low, high = result.estimates[name]
        assert low < true_value < high < low + 0.25
    _, low, high = result.estimates["unknown"]
    assert high - low > 1
    history_lengths = sorted(map(len, policies["skipped"].received_histories))
    assert history_lengths == sorted(log.get_event_positions()[held_out_mask])


def test_doubly_robust_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)
    event_count, propensity, true_value, prediction = 2000, 0.02, 0.3, 0.6
    covered_count = 0
    for _ in range(200):
        is_match = rng.random(event_count) < propensity
        rewards = rng.random(event_count) < true_value
        terms = DoublyRobustTerms(
            predicted_rewards=np.full(event_count, prediction),
            residuals=rewards - prediction,
            importance_weights=is_match / propensity,
            users=np.arange(event_count) // 4,
        )
        interval = compute_doubly_robust_interval(terms)
        covered_count += interval.low < true_value < interval.high
    assert covered_count >= 184


def test_doubly_robust_interval_allows_unsupported_actions_any_reward(simulator, log, held_out_mask):
    # A deterministic logging policy shows item 0 in 30% of the events, so 70% of the constant policy is unsupported.
    rng = np.random.default_rng(0)
    items = np.where(rng.random(log.events) < 0.3, 0, 1).astype(np.int32)
    propensities = np.where(rng.random(log.events) < 0.5, 1, np.nan).astype(np.float32)
    policies = {"constant": ConstantPolicy(log.item_ids[0].as_py())}
    result = doubly_robust(simulator, replace(log, item=items, propensity=propensities), held_out_mask, policies)
    _, low, high = result.estimates["constant"]
    assert result.overlaps["constant"] == pytest.approx(0.3, abs=0.04)
    assert high - low > 0.66 * max(log.classes.rewards)
    assert result.missing_propensity_count == np.isnan(propensities[held_out_mask]).sum()


def test_doubly_robust_is_deterministic_and_needs_propensities_and_no_slates(simulator, log, held_out_mask):
    event_mask = held_out_mask & (log.get_event_users() < 40)
    policies = {"logger": BehaviorCloningPolicy(simulator.fitted), "popular": Popular(simulator.fitted)}
    result = doubly_robust(simulator, log, event_mask, policies)
    assert list(result.estimates) == ["logger", "popular"]
    assert doubly_robust(simulator, log, event_mask, policies) == result
    assert doubly_robust(simulator, replace(log, propensity=None), event_mask, policies) is None
    assert doubly_robust(simulator, replace(log, slot=np.zeros(log.events, np.int8)), event_mask, policies) is None
