"""A team's own ranker: user ids and raw features, score tables, the control, and the rows of single episodes."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from context_logs import create_user_table, get_context_log, get_context_simulator

import recsimu
from recsimu import InputError, ScoreTablePolicy
from recsimu.data.splits import select_training_events
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.rollouts import run_rollout
from recsimu.evaluation.user_table import USERS_FILE, UserTable, resolve_user_table
from recsimu.evaluation.verdict import build_verdict
from recsimu.policies.baselines import Greedy, Popular
from recsimu.storage.tables import write_table

SCORES = "user,item,score\nann,b,0.5\nann,a,0.5\nann,c,0.9\nbob,d,1\nbob,a,2\nbob,a,2\n"


class RecordingPolicy:
    def recommend(self, histories, k, user_ids, user_features):
        self.request = (histories, user_ids, user_features)
        return [["i1"]] * len(histories)


def write_scores(directory, text):
    (directory / "scores.csv").write_text(text)
    return directory / "scores.csv"


def test_policy_gets_the_id_and_the_raw_features_of_each_history(tmp_path):
    log = get_context_log()
    simulator = get_context_simulator()
    simulator.save(tmp_path / "simulator")
    resolve_user_table(simulator, log).save(tmp_path / USERS_FILE)
    expected_features = {row.pop("user_id"): row for row in create_user_table().to_pylist()}
    for source, options in [(simulator, {"users_from": log}), (tmp_path / "simulator", {})]:
        policy = RecordingPolicy()
        table = recsimu.evaluate(source, {"ours": policy}, episodes=30, horizon=1, by_episode=True, **options)
        assert table["user"].to_pylist() == policy.request[1]
        for history, user_id, features in zip(*policy.request, strict=True):
            start = log.offsets[log.user_ids.index(user_id).as_py()]
            assert [item for item, _ in history] == log.item_ids.take(log.item[start:][: len(history)]).to_pylist()
            assert features == expected_features[user_id]

    (tmp_path / USERS_FILE).write_bytes(b"truncated")
    with pytest.raises(InputError, match="damaged"):
        recsimu.evaluate(tmp_path / "simulator", {"ours": policy})
    (tmp_path / USERS_FILE).unlink()
    with pytest.raises(InputError, match=r"takes user_ids.*0\.1\.0.*users_from"):
        recsimu.evaluate(tmp_path / "simulator", {"ours": policy})


def test_users_with_equal_histories_keep_their_own_ids():
    log = get_context_log()
    # All users have one of three histories, and differ only in their features and context.
    template = log.select_users(np.arange(log.users) % 3)
    log = replace(log, item=template.item, feedback=template.feedback)
    simulator = recsimu.fit(log, members=1, passes=0.1)
    ids = resolve_user_table(simulator, log).ids
    reordered = log.select_users(np.array([log.user_ids.index(user_id).as_py() for user_id in ids]))
    expected = simulator.fitted.vocabulary.encode_log(reordered)
    np.testing.assert_array_equal(simulator.initial_states.context, expected.context)
    np.testing.assert_array_equal(simulator.initial_states.user_features, expected.user_features)


def test_ids_come_from_a_log_whose_training_split_was_fitted(log):
    training_log = select_training_events(log)
    simulator = recsimu.fit(training_log, members=1, passes=0.1)
    assert resolve_user_table(simulator, log).ids.equals(resolve_user_table(simulator, training_log).ids)
    with pytest.raises(InputError, match="not fitted on"):
        resolve_user_table(simulator, log.select_users(np.arange(50)))


def test_text_features_become_numbers_only_where_nothing_is_lost(log, tmp_path):
    text = "user_id,age,score,zip,country,tag\nu0,31,0.5,01234,NA,x\nu1,,2,99999,DE,x\nu1,,2,99999,DE,y\n"
    (tmp_path / "users.csv").write_text(text)
    user_table = UserTable.from_log(log.with_user_features(recsimu.read_users(tmp_path / "users.csv")))
    assert user_table.select_users(np.arange(3)).decode_features() == [
        {"age": 31, "score": 0.5, "zip": "01234", "country": "NA", "tag": "x"},
        {"score": 2.0, "zip": "99999", "country": "DE", "tag": ["x", "y"]},
        {},
    ]


@pytest.mark.parametrize(
    ("user_id", "shown_items", "expected"),
    [
        ("ann", "", "cba"),
        ("ann", "c", "bac"),
        ("ann", "bcab", "cab"),
        ("bob", "", "adc"),
        ("stranger", "", "adc"),
        ("stranger", "a", "dcb"),
    ],
)
def test_score_table_defines_ties_repeats_short_lists_and_missing_users(tmp_path, user_id, shown_items, expected):
    policy = ScoreTablePolicy(write_scores(tmp_path, SCORES))
    history = [(item, "skip") for item in shown_items]
    assert policy.recommend([history], k=3, user_ids=[user_id]) == [list(expected)]


def test_score_table_serves_the_best_unseen_items_of_random_tables():
    rng = np.random.default_rng(0)
    scores = rng.normal(size=(20, 30))
    users, items = rng.permutation(np.indices(scores.shape).reshape(2, -1), axis=1)
    by_score = ScoreTablePolicy({"user_id": users, "item_id": items, "score": scores[users, items]})
    by_rank = ScoreTablePolicy({"user": users, "item": items, "rank": (-scores).argsort(1).argsort(1)[users, items]})
    for user, user_scores in enumerate(scores):
        seen_items = rng.choice(30, rng.integers(20))
        expected = [str(item) for item in np.argsort(-user_scores) if item not in seen_items][:5]
        for policy in (by_score, by_rank):
            assert policy.recommend([[(item, "skip") for item in seen_items]], 5, user_ids=[user]) == [expected]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (SCORES + "bob,d,3\n", "different 'score' for one user and item at line 8"),
        (SCORES + "bob,e,high\n", "no finite number in 'score' at line 8"),
        (SCORES + "bob,,1\n", "no id in 'item' at line 8"),
        ("user,item,weight\nann,a,1\n", "one score column"),
    ],
)
def test_bad_score_table_names_the_fault(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        ScoreTablePolicy(write_scores(tmp_path, text))


def test_score_table_is_evaluated_for_the_right_users(tmp_path):
    log = get_context_log()
    users, items = np.indices((log.users, 80)).reshape(2, -1)
    policies = {}
    for name, offset in [("right", 0), ("wrong", 1)]:
        scores = ((items + users + offset) % 2 == 0) + np.random.default_rng(0).random(len(users))
        table = {"user": [f"member{user}" for user in users], "item": [f"i{item}" for item in items], "score": scores}
        write_table(pa.table(table), tmp_path / "scores.parquet")
        policies[name] = ScoreTablePolicy(tmp_path / "scores.parquet")
    options = {"episodes": 100, "horizon": 4, "users_from": log}
    right, wrong = recsimu.evaluate(get_context_simulator(), policies, control="wrong", **options).to_pylist()
    assert right["reward_per_step"] > 2 * wrong["reward_per_step"]
    assert right["gain"] == pytest.approx(right["reward_per_step"] - wrong["reward_per_step"])
    assert (wrong["gain"], wrong["gain_low"], wrong["gain_high"]) == (0, 0, 0)

    with pytest.raises(InputError, match="No user of the score table of 'ours' is in the log"):
        recsimu.evaluate(get_context_simulator(), {"ours": ScoreTablePolicy(write_scores(tmp_path, SCORES))}, **options)
    partial_policy = ScoreTablePolicy({"user": ["member1"], "item": ["i1"], "score": [1]})
    with pytest.warns(UserWarning, match="lacks 299 of the log's 300 users"):
        recsimu.evaluate(get_context_simulator(), {"ours": partial_policy}, **options)


def test_verdict_is_against_the_control(simulator):
    rollout = run_rollout(simulator, Greedy(simulator.fitted), episodes=200, horizon=10)

    def add_step_reward(reward):
        return replace(rollout, returns=rollout.returns + 10 * reward, matched_rewards=rollout.matched_rewards + reward)

    rollouts = {"ours": add_step_reward(1.0), "greedy": add_step_reward(1.01)}
    assert build_verdict(Comparison(simulator, rollouts)).recommended == "greedy"
    verdict = build_verdict(Comparison(simulator, rollouts, "ours"))
    assert (verdict.recommended, verdict.subject) == (None, "greedy")
    assert "gains +0.010 reward points per impression" in verdict.sentence
    assert "that ours earned" in verdict.sentence
    assert any("the simulator misjudges it" in note for note in verdict.notes)

    rollouts = {"ours": add_step_reward(-2.0), "greedy": add_step_reward(-1.0)}
    assert build_verdict(Comparison(simulator, rollouts, "ours")).recommended == "greedy"
    with pytest.raises(InputError, match="'theirs', but the policies are: greedy"):
        recsimu.evaluate(simulator, {"greedy": Greedy(simulator.fitted)}, control="theirs")


def test_episode_rows_add_up_to_the_table(simulator):
    policies = {"greedy": Greedy(simulator.fitted), "popular": Popular(simulator.fitted)}
    options = {"episodes": 300, "horizon": 8, "control": "popular"}
    expected = recsimu.evaluate(simulator, policies, **options).to_pylist()[0]
    table = recsimu.evaluate(simulator, policies, by_episode=True, **options)
    assert table["policy"].to_pylist() == ["greedy"] * 300 + ["popular"] * 300
    assert "user" not in table.column_names
    means = {name: np.mean(table[name][:300]) for name in ("reward", "gain", "sampled_reward", "sampled_length")}
    assert means["reward"] == pytest.approx(expected["reward_per_session"])
    assert means["gain"] == pytest.approx(expected["gain"])
    assert means["sampled_reward"] == pytest.approx(means["reward"], rel=0.1)
    assert means["sampled_length"] == 8
