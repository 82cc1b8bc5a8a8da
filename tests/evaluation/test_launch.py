"""Gains by segment, shifts between kinds of item, the traffic of a log, and the size of an A/B test."""

from dataclasses import replace

import numpy as np
import pytest
from context_logs import ITEM_COUNT, TOPIC_COUNT, get_context_simulator, get_topic
from scipy import stats
from simulators import get_simulator

import recsimu
from recsimu.data.user_embedding import describe_tokens
from recsimu.evaluation.ab_test import MIN_USERS_PER_ARM, plan_ab_test
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.item_shifts import compute_item_shifts
from recsimu.evaluation.rollouts import run_rollout
from recsimu.evaluation.segments import estimate_segment_gains
from recsimu.evaluation.traffic import MILLISECONDS_PER_DAY, TrafficWindow, measure_traffic
from recsimu.policies.baselines import Greedy, Popular
from recsimu.worlds.truth import simulate_episodes


class EvenTopicPolicy:
    """Shows the topics that students prefer, and so none that parents do."""

    def recommend(self, histories, k):
        even_items = [f"i{item}" for item in range(0, ITEM_COUNT, 2)]
        return [sorted(even_items, key=dict(history).__contains__)[:k] for history in histories]


@pytest.fixture(scope="module")
def comparison():
    simulator = get_context_simulator()
    policies = {"even": EvenTopicPolicy(), "greedy": Greedy(simulator.fitted)}
    return Comparison(simulator, {name: run_rollout(simulator, policy, 400, 6) for name, policy in policies.items()})


def test_segments_separate_the_users_who_gain_from_those_who_lose(comparison):
    segments = {(segment.feature, segment.value): segment for segment in estimate_segment_gains(comparison, "even")}
    # The log shows a preferred topic in a quarter of the events: the policy doubles that for students, and ends it for
    # parents. A preferred topic adds 0.496 clicks.
    for value, expected_gain in [("students", 0.124), ("parents", -0.124)]:
        segment = segments["segment", value]
        assert segment.gain == pytest.approx(expected_gain, abs=0.05)
        assert segment.low < expected_gain < segment.high
    assert segments["segment", "students"].users + segments["segment", "parents"].users == 75
    assert [value.split()[0] for feature, value in segments if feature == "activity"] == ["new", "regular", "heavy"]
    assert not any(feature == "email" for feature, _ in segments)


def test_segment_gains_over_a_control_average_to_the_whole_gain(comparison):
    comparison = Comparison(comparison.simulator, comparison.rollouts, control="even")
    is_selected = np.arange(400) < 100
    parts = [comparison.estimate_subset_gain("greedy", mask) for mask in (is_selected, ~is_selected)]
    assert 0.25 * parts[0].value + 0.75 * parts[1].value == pytest.approx(comparison.gains["greedy"].value)


def test_item_shifts_are_shares_of_impressions(comparison):
    item_ids = comparison.simulator.item_ids
    items = recsimu.read_items({"item_id": item_ids, "parity": [f"p{get_topic(item) % 2}" for item in item_ids]})
    shifts = compute_item_shifts(comparison, "even", items)
    assert [(shift.feature, shift.value) for shift in (shifts[0], shifts[-1])] == [("parity", "p0"), ("parity", "p1")]
    assert (shifts[0].share, shifts[-1].share) == pytest.approx((1, 0))
    assert shifts[0].baseline_share == pytest.approx(2 / TOPIC_COUNT, abs=0.03)
    assert compute_item_shifts(Comparison(comparison.simulator, comparison.rollouts, "even"), "even", items) == []


def test_bins_are_labelled_by_their_range():
    labels = describe_tokens(["age>=-inf", "age>=100.0", "age>=20.0", "plan=a>=b"])
    assert list(labels.items()) == [
        (0, ("age", "under 20")),
        (2, ("age", "20 to under 100")),
        (1, ("age", "100 or more")),
        (3, ("plan", "a>=b")),
    ]


def test_traffic_counts_distinct_users_and_their_variance(simulator):
    # Each of 400 users has 60 events: 30 on one of the first seven days, and 30 a week later.
    users, positions = np.indices((400, 60))
    times = (users % 7 + 7 * (positions >= 30)).ravel() * MILLISECONDS_PER_DAY
    windows = {window.days: window for window in measure_traffic(simulator, times)}
    assert list(windows) == [1, 2, 3, 4, 5, 7, 10, 14]
    assert [windows[days].users for days in (1, 7, 14)] == pytest.approx([400 / 7, 400, 400])
    assert [windows[days].units_per_user for days in (1, 7, 14)] == [30, 30, 60]
    rewards = np.array(simulator.fitted.vocabulary.classes.rewards)[simulator.initial_states.feedback]
    assert windows[14].variance == pytest.approx(rewards.reshape(400, 60).mean(1).var())
    assert windows[7].variance == pytest.approx(rewards.reshape(800, 30).mean(1).var())


def test_plan_takes_the_shortest_window_with_enough_users(comparison):
    traffic = [TrafficWindow(1, 90, 6, 0.02), TrafficWindow(2, 150, 6, 0.02), TrafficWindow(7, 1000, 6, 0.01)]
    plan = plan_ab_test(comparison, "greedy", traffic)
    assert (plan["estimate"].users_per_arm, plan["estimate"].days) == (MIN_USERS_PER_ARM, 2)
    assert plan["estimate"].power > 0.99
    small = plan["small"]
    assert small.effect == pytest.approx(0.02 * comparison.logged_reward)
    assert small.power == pytest.approx(0.8, abs=0.001)
    assert small.is_extrapolated
    assert small.days == pytest.approx(7 * 2 * small.users_per_arm / 1000, abs=1)


def test_plan_ignores_the_variance_of_expected_rewards(comparison):
    rollout = comparison.rollouts["greedy"]
    flat_rollout = replace(rollout, returns=np.full_like(rollout.returns, rollout.returns.mean()))
    flat_plan = plan_ab_test(Comparison(comparison.simulator, {"greedy": flat_rollout}), "greedy")
    assert flat_plan["small"] == plan_ab_test(comparison, "greedy")["small"]


def test_plan_counts_sessions_if_users_leave():
    simulator = get_simulator("leaving")
    comparison = Comparison(simulator, {"popular": run_rollout(simulator, Popular(simulator.fitted), 100, 50)})
    session_count = np.count_nonzero(simulator.initial_states.session_ended)
    assert plan_ab_test(comparison, "popular")["small"].traffic.units_per_user == pytest.approx(session_count / 150)


def test_plan_has_its_stated_power_and_level_among_real_users(world, simulator):
    horizon = 10
    rollout = run_rollout(simulator, Greedy(simulator.fitted), 400, horizon)
    size = plan_ab_test(Comparison(simulator, {"greedy": rollout}), "greedy")["small"]
    episodes = simulate_episodes(world, {"greedy": Greedy(simulator.fitted)}, 2000, horizon, insiders=["production"])
    rng = np.random.default_rng(0)
    control, other_control, treatment = (
        rng.choice(returns - returns.mean(), (600, size.users_per_arm)) / horizon
        for returns in (episodes[name].returns for name in ("production", "production", "greedy"))
    )
    false_positive_rate, power = (
        np.mean(stats.ttest_ind(arm, control, axis=1, equal_var=False).pvalue < size.level)
        for arm in (other_control, treatment + size.effect)
    )
    assert false_positive_rate <= 0.08
    assert power == pytest.approx(size.power, abs=0.1)
