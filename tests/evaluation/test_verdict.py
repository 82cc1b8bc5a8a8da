"""The verdict compares matched samples, and recommends nothing if no policy has a gain or if a check fails."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

import recsimu
from recsimu.data import splits
from recsimu.data.log import SESSION_CENSORED, SESSION_CONTINUED, SESSION_ENDED, FeedbackLabels, Log, lengths_to_offsets
from recsimu.data.vocabulary import Vocabulary
from recsimu.evaluation import checks
from recsimu.evaluation.accuracy import Accuracy, accuracy
from recsimu.evaluation.comparison import Comparison, estimate_gain
from recsimu.evaluation.rollouts import run_rollout
from recsimu.evaluation.verdict import build_verdict
from recsimu.policies.baselines import BehaviorCloningPolicy, Greedy, Popular
from recsimu.policies.registry import AGENTS
from recsimu.simulation.initial_states import InitialStateSampler
from recsimu.simulation.logged_rewards import LoggedRewards, standardize_slate_rewards

ITEM_COUNT = 50


def build_null_log(lengths, click_rate=0.25, seed=0, **columns):
    """Return a log in which the item has no effect on feedback."""
    rng = np.random.default_rng(seed)
    event_count = int(np.sum(lengths))
    return Log(
        offsets=lengths_to_offsets(np.asarray(lengths)),
        item=rng.integers(ITEM_COUNT, size=event_count, dtype=np.int32),
        feedback=(rng.random(event_count) < click_rate).astype(np.int8),
        user_ids=pa.array(map(str, range(len(lengths)))),
        item_ids=pa.array(map(str, range(ITEM_COUNT))),
        classes=FeedbackLabels(("skip", "click"), (0.0, 1.0)),
        **columns,
    )


def build_session_log(sessions_per_user, user_count=6000):
    """Return a null log whose sessions have a mean length of 5. With None, each user is censored at 30 events."""
    rng = np.random.default_rng(0)
    if sessions_per_user is None:
        session_labels = np.where(rng.random((user_count, 30)) < 0.2, SESSION_ENDED, SESSION_CONTINUED).astype(np.int8)
        session_labels[:, -1] = SESSION_CENSORED
        return build_null_log([30] * user_count, session_ended=session_labels.ravel())
    lengths = rng.geometric(0.2, (user_count, sessions_per_user))
    session_labels = np.full(lengths.sum(), SESSION_CONTINUED, np.int8)
    session_labels[lengths.cumsum() - 1] = SESSION_ENDED
    return build_null_log(lengths.sum(1), session_ended=session_labels)


def estimate_logged_values(log, horizon=50):
    """Return the mean logged reward and the mean step count, per session or per step."""
    initial_states = InitialStateSampler.from_log(log, Vocabulary.from_log(log), seed=0)
    users = np.arange(log.users)
    logged_rewards = LoggedRewards(
        initial_states, np.take(log.classes.rewards, log.feedback), 1, log.session_ended is not None
    )
    prefix_lengths = initial_states.sample_start_points(users, np.random.default_rng(1))
    values = logged_rewards.estimate_values(users, prefix_lengths, horizon)
    return np.average([values.rewards, values.step_counts], axis=1, weights=values.weights)


@pytest.mark.parametrize("sessions_per_user", [1, 3, None])
def test_split_keeps_the_session_end_rate(sessions_per_user):
    log = build_session_log(sessions_per_user)
    training = splits.select_training_events(log)
    observed_labels = training.session_ended[training.session_ended != SESSION_CENSORED]
    assert np.mean(observed_labels == SESSION_ENDED) == pytest.approx(0.2, abs=0.005)
    assert training.events == pytest.approx(0.9 * log.events, rel=0.03)


@pytest.mark.parametrize("horizon", [3, 50])
@pytest.mark.parametrize("sessions_per_user", [1, 3, None])
def test_logged_session_reward_is_unbiased(sessions_per_user, horizon):
    expected_length = (1 - 0.8**horizon) / 0.2
    actual = estimate_logged_values(splits.select_training_events(build_session_log(sessions_per_user)), horizon)
    np.testing.assert_allclose(actual, [0.25 * expected_length, expected_length], rtol=0.05)


def test_logged_step_reward_weights_users_equally():
    lengths = np.repeat([2, 60], [9000, 1000])
    log = build_null_log(lengths, np.repeat(np.where(lengths > 10, 0.45, 0.05), lengths))
    assert estimate_logged_values(log)[0] == pytest.approx(0.9 * 0.05 + 0.1 * 0.45, abs=0.006)


def test_slates_are_standardized_to_the_simulated_size():
    # Slates of sizes 2, 1 and 3. Position 0 has a mean of 2/3, and position 1 of 1/2.
    rewards = standardize_slate_rewards(np.array([1.0, 1, 0, 1, 0, 1]), np.array([0, 2, 3]), slate_size=2)
    np.testing.assert_allclose(rewards, [2, 2 / 3 + 1 / 2 + 2 * (0 - 2 / 3), 1])


@pytest.mark.parametrize("seed", [0, 1])
def test_no_policy_gains_on_a_null_log(seed):
    log = build_null_log([30] * 400, seed=seed)
    simulator = recsimu.fit(splits.select_training_events(log), members=4)
    rollouts = {
        policy_class.kind: run_rollout(simulator, policy_class(simulator.fitted), episodes=200, horizon=20)
        for policy_class in (Greedy, Popular, BehaviorCloningPolicy)
    }
    verdict = build_verdict(Comparison(simulator, rollouts))
    assert verdict.recommended is None
    assert verdict.sentence.startswith("Keep what you have")
    for rollout in rollouts.values():
        assert rollout.returns.mean() / 20 == pytest.approx(0.25, abs=0.03)
    scores = accuracy(simulator, log, splits.get_held_out_mask(log, splits.compute_training_lengths(log)))
    assert "model without items" in checks.check_item_signal(scores)


@pytest.mark.parametrize(("auc", "is_accepted"), [(None, False), (0.48, False), (0.51, False), (0.6, True)])
def test_signal_check_of_a_format_1_run_uses_its_auc(auc, is_accepted):
    assert (checks.check_item_signal(Accuracy(events=2000, auc=auc, positive_rate=0.2)) is None) == is_accepted


def test_training_checks_name_the_undertrained_component():
    assert checks.check_agent_training({"dqn": 200_000, "ddpg": 20_000}) is None
    assert "ddpg had 4,352" in checks.check_agent_training({"dqn": 200_000, "ddpg": 4352})
    assert checks.check_simulator_training(0.8) is None
    assert "17%" in checks.check_simulator_training(1 / 6)


@pytest.fixture(scope="module")
def rollout(simulator):
    return run_rollout(simulator, Greedy(simulator.fitted), episodes=200, horizon=10)


def set_gain(simulator, rollout, z_score):
    """Return `rollout` with its gain at `z_score` standard errors."""
    gain = estimate_gain(simulator, rollout)
    shift = z_score * gain.standard_error - gain.value
    return replace(rollout, returns=rollout.returns + 10 * shift, matched_rewards=rollout.matched_rewards + shift)


def test_best_of_several_policies_needs_a_larger_gain(simulator, rollout):
    marginal = set_gain(simulator, rollout, 2.2)
    assert build_verdict(Comparison(simulator, {"greedy": marginal})).recommended == "greedy"
    others = dict.fromkeys("abc", set_gain(simulator, rollout, 0))
    assert build_verdict(Comparison(simulator, {"greedy": marginal, **others})).recommended is None
    assert (
        build_verdict(Comparison(simulator, {"greedy": set_gain(simulator, rollout, 3), **others})).recommended
        == "greedy"
    )


def test_a_gain_must_hold_both_on_logged_steps_and_over_whole_episodes(simulator, rollout):
    no_gain = set_gain(simulator, rollout, 0)
    large_gain = set_gain(simulator, rollout, 20)
    for mixed in (replace(large_gain, returns=no_gain.returns), replace(no_gain, returns=large_gain.returns)):
        assert estimate_gain(simulator, mixed).value < estimate_gain(simulator, large_gain).value / 2


def test_failed_check_withholds_the_recommendation(simulator, rollout):
    rollouts = {"greedy": set_gain(simulator, rollout, 8), "dqn": set_gain(simulator, rollout, 20)}
    verdict = build_verdict(Comparison(simulator, rollouts), ["the reason"])
    assert (verdict.recommended, verdict.rl_beats_greedy) == (None, None)
    assert verdict.sentence == "This run cannot tell which policy is best: the reason."

    assert (
        build_verdict(Comparison(simulator, rollouts | {"logger": set_gain(simulator, rollout, 1)})).recommended
        == "dqn"
    )
    verdict = build_verdict(Comparison(simulator, rollouts | {"logger": set_gain(simulator, rollout, 3)}))
    assert verdict.recommended is None
    assert "too optimistic" in verdict.sentence


def test_plugin_agent_is_compared_with_greedy(simulator, rollout, monkeypatch):
    rollouts = {"greedy": set_gain(simulator, rollout, 3), "plugin": set_gain(simulator, rollout, 20)}
    assert build_verdict(Comparison(simulator, rollouts)).rl_beats_greedy is None

    monkeypatch.setitem(AGENTS._entries, "plugin", AGENTS["dqn"])
    verdict = build_verdict(Comparison(simulator, rollouts))
    assert verdict.rl_beats_greedy is True
    assert "plugin beats greedy" in verdict.notes[0]


def test_verdict_quotes_the_intervals_of_the_table(simulator):
    policies = {"dqn": Popular(simulator.fitted), "greedy": Greedy(simulator.fitted)}
    dqn_row, greedy_row = recsimu.evaluate(simulator, policies, episodes=200, horizon=10).to_pylist()
    verdict = build_verdict(
        Comparison(simulator, {name: run_rollout(simulator, policy, 200, 10) for name, policy in policies.items()})
    )
    assert f"({greedy_row['gain_low']:+.3f} to {greedy_row['gain_high']:+.3f})" in verdict.sentence
    assert f"({dqn_row['behind_low']:+.3f} to {dqn_row['behind_high']:+.3f})" in verdict.notes[0]


def test_stored_histories_do_not_follow_the_order_of_user_ids(log, simulator):
    stored_order = simulator.initial_states.find_users(simulator.fitted.vocabulary.encode_log(log))
    assert abs(np.corrcoef(stored_order, np.arange(log.users))[0, 1]) < 0.2
    np.testing.assert_array_equal(simulator.initial_states.histories.select_users(stored_order).feedback, log.feedback)


def test_predict_counts_unknown_items(simulator):
    with pytest.warns(UserWarning, match="60 of 60 item ids"):
        simulator.predict(build_null_log([30, 30]))
