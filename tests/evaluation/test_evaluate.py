"""`recsimu.evaluate` and `recsimu.sample`."""

from dataclasses import replace

import numpy as np
import pytest
from simulators import create_policy, get_simulator

import recsimu
from recsimu.errors import InputError
from recsimu.evaluation import sampling
from recsimu.evaluation.comparison import (
    EXTRAPOLATION_STD,
    UNLEARNED_GAIN_FACTOR,
    Comparison,
    estimate_gain,
)
from recsimu.evaluation.estimate import Z_95, Estimate
from recsimu.evaluation.rollouts import Rollout, run_rollout
from recsimu.evaluation.verdict import build_verdict
from recsimu.models.error_model import ErrorModel
from recsimu.simulation import logged_rewards

LOG_SHAPES = ["repeats", "no repeats", "leaving", "slates", "paper"]
POLICY_NAMES = ["dqn", "ddpg", "greedy", "popular", "logger"]
HORIZON = 8


class FunctionPolicy:
    """Wraps a function of `histories` and `k` as a custom policy."""

    def __init__(self, recommend):
        self.recommend = recommend


def create_constant_policy(*items):
    return FunctionPolicy(lambda histories, k: [list(items)] * len(histories))


def evaluate_to_dict(simulator, policies, episodes=40, horizon=HORIZON, seed=0):
    table = recsimu.evaluate(simulator, policies, episodes=episodes, horizon=horizon, seed=seed)
    return {row.pop("policy"): row for row in table.to_pylist()}


@pytest.mark.parametrize("shape", LOG_SHAPES)
def test_rows_are_consistent_and_determined_by_the_seed(shape):
    simulator = get_simulator(shape)
    policies = {name: create_policy(name, simulator) for name in POLICY_NAMES}
    rows = evaluate_to_dict(simulator, policies)
    ranking_column = "reward_per_session" if shape == "leaving" else "reward_per_step"
    best_reward = max(row[ranking_column] for row in rows.values())

    assert list(rows) == POLICY_NAMES
    for row in rows.values():
        assert np.isfinite(list(row.values())).all()
        assert row["low"] < row["reward_per_step"] < row["high"]
        assert row["behind_best"] == pytest.approx(best_reward - row[ranking_column])
        assert row["unknown"] == 0
    assert evaluate_to_dict(simulator, policies) == rows
    assert evaluate_to_dict(simulator, policies, seed=1) != rows


def test_columns_match_a_worked_example(simulator):
    # Episode 0 shows items 1, 1, 2. Episode 1 shows item 3 and an unknown item, and then ends.
    rollout = Rollout(
        user=np.array([0, 1]),
        prefix_lengths=np.array([5, 5]),
        items=np.array([[[1, 3]], [[1, 0]], [[2, 4]]]),
        feedback=np.zeros((3, 1, 2), dtype=np.int8),
        is_active=np.array([[True, True], [True, True], [True, False]]),
        returns=np.array([[1.5, 0.5]]),
        episode_lengths=np.array([[3.0, 2.0]]),
        matched_rewards=np.array([[0.5, 0.25]]),
        reward_weights=simulator.fitted.reward_weights,
        metric_returns=np.array([[[1.5, 1.5], [1.5, 0.5], [0, 0]]]),
        matched_metrics=np.array([[[0.5, 0.75], [0.5, 0.25], [0, 0]]]),
        out_of_support_score=0.25,
        excess_repeat_fraction=0.0,
        unsupported_repeat_fraction=0.0,
        scenario_shifts=None,
    )
    [row] = Comparison(simulator, {"example": rollout}).build_table().to_pylist()
    expected = {
        "reward_per_step": 2 / 5,
        "reward_per_session": 1,
        "session_length": 2.5,
        "behind_best": 0,
        "stray": 0.25,
        "coverage": 3 / len(simulator.item_ids),
        "repeats": 1 / 4,
        "unknown": 1 / 5,
    }
    assert {column: row[column] for column in expected} == pytest.approx(expected)


def test_paired_difference_cancels_common_errors():
    first = Estimate(
        value=2.0, user_errors=np.array([0.3, -0.3]), member_errors=np.array([0.2, -0.2]), shared_error_std=0.1
    )
    second = replace(first, value=1.5, shared_error_std=0.05)
    assert first.standard_error == pytest.approx(np.sqrt(0.18 + 0.08 + 0.01))
    assert (first - second).interval == pytest.approx((0.5, 0.5 - 0.196, 0.5 + 0.196))


@pytest.mark.parametrize("shape", ["repeats", "no repeats", "slates"])
def test_recommend_and_the_tensor_path_give_the_same_reward(shape):
    simulator = get_simulator(shape)
    policy = create_policy("dqn", simulator)
    rows = evaluate_to_dict(simulator, {"built-in": policy, "custom": FunctionPolicy(policy.recommend)})
    assert rows["custom"]["reward_per_step"] == pytest.approx(rows["built-in"]["reward_per_step"], rel=0.01)


def test_custom_policy_receives_copies_of_growing_histories(simulator):
    received = []

    def recommend(histories, k):
        received.append(list(histories[0]))
        histories[0].clear()
        return [[f"i{len(received)}"]] * len(histories)

    evaluate_to_dict(simulator, {"custom": FunctionPolicy(recommend)}, horizon=3)
    initial_history, _, final_history = received
    assert len(initial_history) >= 20
    assert final_history[:-2] == initial_history
    assert [item for item, _ in final_history[-2:]] == ["i1", "i2"]
    assert {feedback for _, feedback in final_history} <= {"skip", "click", "purchase"}


def test_greedy_policy_beats_a_random_policy(simulator):
    rng = np.random.default_rng(0)
    random_policy = FunctionPolicy(lambda histories, k: rng.choice(simulator.item_ids, (len(histories), k)).tolist())
    policies = {"greedy": create_policy("greedy", simulator), "random": random_policy}
    rows = evaluate_to_dict(simulator, policies, episodes=200)
    assert rows["greedy"]["behind_best"] == 0
    assert rows["random"]["behind_low"] > 0


def test_repeated_items_have_no_reward_if_the_log_has_no_repeats():
    simulator = get_simulator("no repeats")
    policies = {"constant": create_constant_policy("i1"), "greedy": create_policy("greedy", simulator)}
    rows = evaluate_to_dict(simulator, policies)
    first_step_rows = evaluate_to_dict(simulator, policies, horizon=1)
    assert rows["constant"]["repeats"] == (HORIZON - 1) / HORIZON
    assert rows["greedy"]["repeats"] == 0
    assert rows["constant"]["reward_per_session"] == pytest.approx(first_step_rows["constant"]["reward_per_session"])


def test_unknown_items_are_counted_and_reported(simulator):
    with pytest.warns(UserWarning, match="no such item"):
        rows = evaluate_to_dict(simulator, {"custom": create_constant_policy("no such item")})
    assert rows["custom"]["unknown"] == 1


@pytest.mark.parametrize(("shape", "ends_early"), [("repeats", False), ("leaving", True)])
def test_episodes_end_early_only_if_the_log_has_sessions(shape, ends_early):
    simulator = get_simulator(shape)
    row = evaluate_to_dict(simulator, {"popular": create_policy("popular", simulator)})["popular"]
    assert (row["session_length"] < HORIZON) == ends_early
    assert row["reward_per_session"] == pytest.approx(row["reward_per_step"] * row["session_length"])


@pytest.mark.parametrize(
    ("policies", "options", "message"),
    [
        ({}, {}, "policies is empty"),
        ({"custom": object()}, {}, "needs a method recommend"),
        ({"custom": create_constant_policy()}, {}, "must give a list of 1 item id"),
        ({"custom": FunctionPolicy(lambda histories, k: None)}, {}, "must give a list of 1 item id"),
        ({"custom": FunctionPolicy(lambda histories, k: ["i1"] * len(histories))}, {}, "must give a list of 1 item id"),
        ({"custom": create_constant_policy("i1")}, {"episodes": 1}, "episodes is 1"),
    ],
)
def test_invalid_evaluation_raises_an_input_error(simulator, policies, options, message):
    with pytest.raises(InputError, match=message):
        evaluate_to_dict(simulator, policies, **options)


@pytest.mark.parametrize("shape", LOG_SHAPES)
def test_sample_is_deterministic_and_readable_as_a_log(shape, monkeypatch):
    monkeypatch.setattr(sampling, "USER_CHUNK_SIZE", 40)
    simulator = get_simulator(shape)
    table = recsimu.sample(simulator, users=60, steps=10)
    assert table == recsimu.sample(simulator, users=60, steps=10)
    assert table != recsimu.sample(simulator, users=60, steps=10, seed=1)

    read_options = {"slate": "step"} if shape == "slates" else {}
    log = recsimu.read_log(table, **read_options)
    max_event_count = 60 * 10 * simulator.fitted.log_statistics.slate_size
    assert log.users == 60
    if shape == "leaving":
        assert log.events < max_event_count
    else:
        assert log.events == max_event_count
    assert (log.slot is not None) == (shape == "slates")
    assert set(log.item_ids.to_pylist()) <= set(simulator.item_ids)
    if shape == "no repeats":
        assert table.group_by(["user_id", "item_id"]).aggregate([]).num_rows == log.events


def test_sample_matches_the_positive_rate_of_the_log(simulator, log):
    feedback = np.array(recsimu.sample(simulator, users=500, steps=20)["feedback"])
    assert (feedback != "skip").mean() == pytest.approx((log.feedback > 0).mean(), abs=0.1)


@pytest.mark.parametrize(("name", "value"), [("users", 0), ("steps", 0), ("users", 10**9)])
def test_invalid_sample_size_raises_an_input_error(simulator, name, value):
    with pytest.raises(InputError, match=f"{name} is {value:,}"):
        recsimu.sample(simulator, **{name: value})


def test_margins_follow_the_error_model_and_the_repeats(simulator):
    rollout = run_rollout(simulator, create_policy("greedy", simulator), episodes=40, horizon=2)
    rollout = replace(rollout, excess_repeat_fraction=0.0, scenario_shifts=None)

    def compute_margins(calibration_error=0.0, unlearned_fraction=0.0, **rollout_changes):
        error_model = ErrorModel(calibration_error=calibration_error, unlearned_fraction=unlearned_fraction)
        modified = replace(simulator, fitted=replace(simulator.fitted, error_model=error_model))
        value, low, high = Comparison(modified, {"": replace(rollout, **rollout_changes)}).values[""].interval
        return value - low, high - value

    margin, _ = compute_margins()
    gain = estimate_gain(simulator, rollout).value
    assert gain > 0
    unlearned_margin = Z_95 * UNLEARNED_GAIN_FACTOR * 0.125 * gain
    assert compute_margins(unlearned_fraction=0.125) == pytest.approx((margin, np.hypot(margin, unlearned_margin)))
    headroom = max(simulator.fitted.vocabulary.classes.rewards) - rollout.returns.mean() / rollout.horizon
    assert compute_margins(unsupported_repeat_fraction=0.5) == pytest.approx((margin, np.hypot(margin, headroom / 2)))
    for changes, relative_std in [
        ({"calibration_error": 0.05}, 0.05),
        ({"excess_repeat_fraction": 0.25}, 0.5 * EXTRAPOLATION_STD),
    ]:
        expected_margin = np.hypot(margin, Z_95 * relative_std * simulator.fitted.reward_std)
        assert compute_margins(**changes) == pytest.approx((expected_margin, expected_margin))


@pytest.mark.parametrize("shape", ["repeats", "slates"])
def test_logged_reward_starts_at_the_start_points_of_the_episodes(shape, monkeypatch):
    monkeypatch.setattr(logged_rewards, "PRIOR_WEIGHT", 1e-9)
    # The copy has none of the cached estimates of the shared simulator.
    simulator = replace(get_simulator(shape))
    histories = simulator.initial_states.histories
    slate_size = simulator.fitted.log_statistics.slate_size
    rollout = run_rollout(simulator, create_policy("popular", simulator), episodes=30, horizon=4)
    rewards = np.array(simulator.fitted.vocabulary.classes.rewards)[histories.feedback]

    step_rewards = []
    for user, prefix_length in zip(rollout.user, rollout.prefix_lengths, strict=True):
        later_rewards = rewards[histories.offsets[user] + prefix_length : histories.offsets[user + 1]]
        step_rewards.append(slate_size * later_rewards[: rollout.horizon * slate_size].mean())
    assert build_verdict(Comparison(simulator, {"popular": rollout})).logged_per_step == pytest.approx(
        np.mean(step_rewards)
    )
