"""How selection bias enters the intervals and the verdict."""

from dataclasses import replace

import numpy as np
import pytest
from private_worlds import get_private_log, get_private_simulator, get_world, remove_correction

from recsimu.evaluation.comparison import Comparison, estimate_gain
from recsimu.evaluation.estimate import Z_95, Estimate
from recsimu.evaluation.replay import MIN_MATCH_COUNT, ReplayCheck, ReplayEstimate, estimate_replay, replay_policies
from recsimu.evaluation.rollouts import run_rollout
from recsimu.evaluation.scenarios import STRENGTHS
from recsimu.evaluation.sensitivity import analyze_sensitivity, describe_sensitivity
from recsimu.evaluation.verdict import build_verdict
from recsimu.policies.baselines import Popular
from recsimu.worlds.outsiders import outside_policies

HORIZON = 5


def build_estimate(value, margin=0.0, **terms):
    """Return an estimate whose symmetric terms have the 95% `margin`."""
    return Estimate(value, np.zeros(2), np.zeros(2), shared_error_std=margin / Z_95, **terms)


def run_popular(world_name):
    simulator = get_private_simulator(world_name)
    return simulator, run_rollout(simulator, Popular(simulator.fitted), episodes=200, horizon=HORIZON)


def test_each_selection_error_widens_only_the_side_that_it_points_to():
    estimate = build_estimate(1.0, margin=0.12, selection_errors=np.array([-0.16, 0.05]))
    assert estimate.interval == pytest.approx((1, 1 - 0.2, 1 + 0.13))
    assert replace(estimate, upper_allowance=0.84).interval == pytest.approx((1, 1 - 0.2, 1 + 0.85))
    assert replace(estimate, value_range=(0.9, 1.1)).interval == pytest.approx((1, 0.9, 1.1))


def test_selection_errors_cancel_in_a_paired_difference():
    first = build_estimate(1.0, selection_errors=np.array([-0.3, 0.1]))
    second = build_estimate(0.5, selection_errors=np.array([-0.2, 0.1]))
    assert (first - second).interval == pytest.approx((0.5, 0.4, 0.5))


def test_replay_estimate_matches_a_worked_example():
    rewards = np.tile([0.0, 1.0], 50)
    estimate = estimate_replay(rewards, np.full(100, 0.7), users=np.arange(100), reward_std=0.0)
    assert (estimate.match_count, estimate.reward, estimate.standard_error) == pytest.approx((100, 0.5, 0.05))
    assert estimate.overestimate == pytest.approx(0.2)
    assert replace(estimate, simulated=0.59).overestimate == 0
    too_few = np.arange(MIN_MATCH_COUNT - 1)
    assert estimate_replay(rewards[too_few], rewards[too_few], too_few, reward_std=0.5) is None


def test_replay_of_a_constant_list_is_the_reward_of_its_random_events():
    simulator = get_private_simulator("private_explored")
    log = get_private_log("private_explored")

    class ConstantPolicy:
        def recommend(self, histories, k):
            return [log.item_ids[:k].to_pylist()] * len(histories)

    replay = replay_policies(simulator, log, {"constant": ConstantPolicy()})
    estimate = replay.estimates["constant"]
    assert estimate.interval.low < log.feedback[log.is_random & (log.item < replay.k)].mean() < estimate.interval.high
    assert estimate.match_count == pytest.approx(replay.event_count * replay.k / len(log.item_ids), rel=0.3)
    assert estimate.simulated == pytest.approx(estimate.reward, abs=0.12)
    assert replay_policies(get_private_simulator("private"), get_private_log("private"), {}) is None


def test_contradicted_recommendation_is_withheld():
    simulator, rollout = run_popular("private_explored")
    shift = 0.4 - estimate_gain(simulator, rollout).value
    rollout = replace(
        rollout, returns=rollout.returns + HORIZON * shift, matched_rewards=rollout.matched_rewards + shift
    )

    def build_verdict_with_replay(real_reward):
        estimate = ReplayEstimate(500, real_reward, 0.01, simulated=0.8, difference_standard_error=0.01)
        replay = ReplayCheck(k=25, event_count=10_000, estimates={"popular": estimate})
        return build_verdict(Comparison(simulator, {"popular": rollout}), replay=replay)

    for real_reward in (0.9, 0.8, 0.75):
        assert build_verdict_with_replay(real_reward).recommended == "popular"
    verdict = build_verdict_with_replay(0.4)
    assert verdict.recommended is None
    assert "random impressions contradict the simulator on popular" in verdict.sentence
    assert "really earn 0.400, not 0.800" in verdict.failed_checks[0]
    assert f"{simulator.fitted.selection.evidence.sample_size:,} random impressions" in verdict.basis
    assert verdict.sensitivity is None


def test_selection_bias_cancels_against_an_equal_control():
    simulator, rollout = run_popular("private")
    assert np.ptp(build_verdict(Comparison(simulator, {"popular": rollout})).sensitivity.gains) > 0.01
    verdict = build_verdict(Comparison(simulator, {"popular": rollout, "ours": rollout}, control="ours"))
    assert not any(verdict.sensitivity.gains)


def test_scenario_shift_at_strength_zero_removes_the_correction():
    simulator = get_private_simulator("private")
    corrected, uncorrected = (
        run_rollout(variant, outside_policies(get_world("private"), get_private_log("private"))["random"], 100, 1)
        for variant in (simulator, remove_correction(simulator))
    )
    shifts = corrected.scenario_shifts.by_strength
    assert shifts[0] == pytest.approx(uncorrected.returns.mean() - corrected.returns.mean(), abs=1e-4)
    assert (np.diff(shifts) < 0).all()


@pytest.fixture(scope="module")
def analyze_gain():
    """Return a function that analyzes a gain which falls by 0.1 per unit of strength."""
    simulator, rollout = run_popular("private")
    assumed_strength = simulator.fitted.selection.evidence.strength
    metric_shifts = rollout.scenario_shifts.metric_shifts.copy()
    # The metrics are skips and clicks.
    metric_shifts[-len(STRENGTHS) :] = np.outer(0.1 * (STRENGTHS - assumed_strength), [1, -1])
    shifts = replace(rollout.scenario_shifts, metric_shifts=metric_shifts)

    def analyze_gain(gain_without_bias, margin=0.0):
        gain = build_estimate(gain_without_bias - 0.1 * assumed_strength, margin)
        return analyze_sensitivity(simulator, "popular", replace(rollout, scenario_shifts=shifts), gain)

    return analyze_gain


@pytest.mark.parametrize(
    ("gain_without_bias", "expected_strength", "expected_text"),
    [
        (0.07, 0.7, "only if the strength of selection bias is below 0.70"),
        (0.5, None, "at every strength"),
        (-0.01, None, "even without selection bias"),
    ],
)
def test_break_even_strength_is_where_the_gain_is_zero(
    analyze_gain, gain_without_bias, expected_strength, expected_text
):
    sensitivity = analyze_gain(gain_without_bias)
    assert sensitivity.break_even_strength == pytest.approx(expected_strength)
    assert expected_text in describe_sensitivity(sensitivity)


def test_smaller_gain_requires_more_random_events(analyze_gain):
    assert analyze_gain(0.09).required_random_events > analyze_gain(0.5).required_random_events
    assert analyze_gain(0.09, margin=0.2).required_random_events is None
