"""Reading outcomes and rewards, their statistics, and the features of a user's earlier outcomes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from outcome_logs import WORLD, get_video_log, get_video_simulator

import recsimu
from recsimu.data.outcomes import check_outcomes
from recsimu.data.summary import summarize_log
from recsimu.data.vocabulary import Vocabulary
from recsimu.errors import InputError
from recsimu.features.outcome_history import OutcomeHistory, OutcomeHistoryConfig
from tune.journal import compute_data_digest

COLUMNS = {
    "user": ["a", "a", "b", "b"],
    "item": ["x", "y", "x", "y"],
    "step": [0, 1, 0, 1],
    "feedback": ["skip", "click", "click", "purchase"],
    "play_ms": [0, 2000, None, 4000],
    "is_like": [0, 1, 0, 1],
}


def read_columns(columns=COLUMNS, **options):
    return recsimu.read_log(pa.table(columns), feedback="feedback", outcomes="play_ms,is_like", **options)


@pytest.mark.parametrize(
    ("reward", "expected_weights", "expected_mean"),
    [
        (None, (0, 1, 2, 0, 0), 1),
        ("purchase=6", (0, 1, 6, 0, 0), 2),
        ("play_ms=0.001,is_like=5", (0, 0, 0, 0.001, 5), 4.5),
        (["Play_MS=0.001", "buy=-4"], (0, 0, -4, 0.001, 0), 1),
    ],
)
def test_a_reward_with_an_outcome_has_only_the_stated_terms(reward, expected_weights, expected_mean):
    log = read_columns(reward=reward)
    assert log.reward_weights.values == expected_weights
    assert summarize_log(log)["reward_per_event"] == pytest.approx(expected_mean)
    assert recsimu.read_log(pa.table(COLUMNS), reference_schema=log.reading).reward_weights == log.reward_weights


def test_unknown_names_are_refused():
    with pytest.raises(InputError, match="must also be in --outcomes"):
        read_columns(reward="dwell=1")
    with pytest.raises(InputError, match="'dwell' is no feedback class or outcome"):
        read_columns().with_reward({"dwell": 1})


@pytest.mark.parametrize(
    ("values", "message"),
    [([0, -5, 1, 1], "negative in 1 events"), ([0, 0, None, 0], "0 or blank in every"), ([None] * 3 + [7], None)],
)
def test_values_that_cannot_be_fitted_are_refused(values, message):
    log = read_columns(COLUMNS | {"play_ms": values}, reward="play_ms=1")
    if message is None:
        assert Vocabulary.from_log(log).outcomes.class_means == ((0, 0), (0, 0.5), (7, 1))
        return
    with pytest.raises(InputError, match=message):
        check_outcomes(log)


def test_blanks_that_probably_mean_zero_are_refused_in_a_reward():
    log = WORLD.log(20)
    revenue = np.where(np.arange(log.events) % 10, np.nan, 9.99).astype(np.float32)
    log = replace(log, outcomes={"revenue": revenue})
    check_outcomes(log)
    with pytest.raises(InputError, match="replace them with 0"):
        check_outcomes(log.with_reward({"revenue": 1}))


def test_the_digest_covers_values_and_weights():
    logs = [read_columns(reward=reward) for reward in ("play_ms=1", "play_ms=2")]
    logs.append(read_columns(COLUMNS | {"is_like": [1, 1, 0, 1]}, reward="play_ms=1"))
    assert len({compute_data_digest(log, None) for log in logs}) == 3


@pytest.mark.parametrize("seed", range(3))
def test_the_statistics_give_the_moments_of_any_reward(seed):
    fitted = get_video_simulator().fitted
    values = np.random.default_rng(seed).normal(0, [1, 10, 1, 100])
    weights = fitted.reward_weights.with_weights(dict(zip(fitted.reward_weights.names, values, strict=True)))
    rewards = fitted.vocabulary.compute_event_rewards(fitted.vocabulary.encode_log(get_video_log()), weights)
    assert fitted.metric_statistics.means @ values == pytest.approx(rewards.mean())
    assert fitted.metric_statistics.compute_std(weights) == pytest.approx(rewards.std())


def test_history_features_equal_those_of_the_selected_events_alone():
    log = WORLD.log(6, steps=30)
    log.outcomes["is_hate"][::4] = 1
    log.outcomes["watch_seconds"][::7] = np.nan
    vocabulary = Vocabulary.from_log(log)
    histories = vocabulary.encode_log(log)
    users = np.arange(6)
    positions = np.array([0, 1, 8, 15, 29, 30])

    def build_history(histories):
        return OutcomeHistory(histories, vocabulary, OutcomeHistoryConfig())

    earlier = build_history(histories).summarize_earlier_events(users, positions)
    for user in users:
        prefix = build_history(histories.select_users(users[[user]], positions[[user]]))
        assert earlier[:, [user]] == pytest.approx(prefix.summarize_earlier_events([0], positions[[user]]), abs=1e-5)
    assert not earlier[:, 0].any()

    offsets = log.get_event_positions() - positions.repeat(30)
    blanked = np.where(((offsets >= 0) & (offsets < 5))[:, None], np.nan, histories.outcomes)
    expected = build_history(replace(histories, outcomes=blanked)).summarize_all_events(users)
    assert build_history(histories).summarize_all_events(users, positions, 5) == pytest.approx(expected, abs=1e-5)
