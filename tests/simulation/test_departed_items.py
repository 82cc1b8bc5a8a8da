"""Items that left the catalog, in simulation and in serving."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
from scripts import load_example
from simulators import create_policy
from timed_logs import ARTICLE_COUNT, build_table, get_news_log, sample_stationary_events

import recsimu
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.rollouts import run_rollout
from recsimu.evaluation.verdict import build_verdict
from recsimu.models.action_mask import MAX_BLOCK_USERS
from recsimu.policies.baselines import Greedy
from recsimu.policies.export import export
from recsimu.simulation.env import UserEnv, UserVectorEnv

BUILT_IN_KINDS = ["greedy", "popular", "logger", "dqn", "ddpg"]


class FirstArticlePolicy:
    def recommend(self, histories, k=1):
        return [["0"] for _ in histories]


def build_item_table(item_count):
    return pa.table({"item_id": np.arange(item_count), "topic": [f"t{item % 3}" for item in range(item_count)]})


@pytest.fixture(scope="module")
def news_simulator(tmp_path_factory):
    directory = tmp_path_factory.mktemp("news") / "simulator"
    items = recsimu.read_items(build_item_table(ARTICLE_COUNT))
    recsimu.fit(get_news_log(), items=items, members=2, passes=4).save(directory)
    return recsimu.load_simulator(directory)


def get_departed_ids(fitted):
    return set(fitted.vocabulary.decode_items(np.flatnonzero(fitted.calendar.is_departed)))


def test_the_false_gain_from_expired_articles_is_gone(news_simulator):
    def estimate_gain(simulator):
        [row] = recsimu.evaluate(simulator, {"greedy": Greedy(simulator.fitted)}, episodes=300, horizon=4).to_pylist()
        return row

    uncorrected = estimate_gain(replace(news_simulator, fitted=replace(news_simulator.fitted, calendar=None)))
    corrected = estimate_gain(news_simulator)
    assert uncorrected["gain_low"] > 0
    # The best live article is 0.065 above the mean of the live ones.
    assert corrected["gain"] == pytest.approx(0.065, abs=0.04)


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
def test_built_in_policies_show_only_available_items(news_simulator, kind):
    policies = {kind: create_policy(kind, news_simulator)}
    [row] = recsimu.evaluate(news_simulator, policies, episodes=MAX_BLOCK_USERS + 20, horizon=2).to_pylist()
    assert row["unavailable"] == 0
    assert row["empty"] < 0.05


def test_a_small_index_falls_back_to_available_items(news_simulator):
    policy = Greedy(news_simulator.fitted, config={"max_indexed_items": 32, "cluster_tree_depth": 2})
    [row] = recsimu.evaluate(news_simulator, {"greedy": policy}, episodes=50, horizon=2).to_pylist()
    assert row["unavailable"] == 0
    assert row["empty"] < 0.05
    [slate] = policy.recommend([[]], k=5)
    assert len(set(slate) - get_departed_ids(policy.fitted)) == 5


def test_a_custom_policy_earns_nothing_from_an_expired_article(news_simulator):
    rollouts = {"custom": run_rollout(news_simulator, FirstArticlePolicy(), episodes=100, horizon=3)}
    [row] = Comparison(news_simulator, rollouts).build_table().to_pylist()
    assert row["unavailable"] > 0.9
    assert row["reward_per_step"] <= 1 - row["unavailable"] + 1e-6
    departed_count = news_simulator.fitted.calendar.departed_count
    verdict = build_verdict(Comparison(news_simulator, rollouts, control="custom"))
    assert f"{departed_count} of 100 items left the catalogue" in " ".join(verdict.notes)
    assert "of the control's items were not in the catalogue" in verdict.sentence


def test_a_policy_with_an_allowed_parameter_gets_the_items_of_each_period(news_simulator):
    class OldestArticlePolicy:
        def recommend(self, histories, k=1, allowed=None):
            return [[min(allowed, key=int)] for _ in histories]

    [row] = recsimu.evaluate(news_simulator, {"oldest": OldestArticlePolicy()}, episodes=100, horizon=2).to_pylist()
    assert row["unavailable"] == row["empty"] == 0
    assert row["coverage"] > 0.1


def test_a_score_table_keeps_to_the_allowed_items():
    policy = recsimu.ScoreTablePolicy({"user": ["a", "a", "b"], "item": ["1", "2", "3"], "score": [2, 1, 1]})
    assert policy.recommend([[]], k=3, allowed=["2", "3"], user_ids=["a"]) == [["2", "3"]]


@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_the_environment_shows_no_unavailable_item(news_simulator, backend):
    env = UserVectorEnv(news_simulator, 64, horizon=2, expected_reward=True, backend=backend)
    env.reset(seed=0)
    _, rewards, _, _, info = env.step(np.full(64, news_simulator.item_ids.index("50")))
    is_empty = info["item"] == -1
    assert 0.5 < is_empty.mean() < 1
    assert not rewards[is_empty].any()
    assert rewards[~is_empty].any()
    assert not env.action_masks()[is_empty, news_simulator.item_ids.index("50")].any()


def test_embedding_actions_skip_unavailable_items(news_simulator):
    env = UserEnv(news_simulator, action="embedding", backend="torch")
    for seed in range(10):
        env.reset(seed=seed)
        *_, info = env.step(np.ones(env.action_space.shape))
        assert info["item"] >= 0


@pytest.mark.parametrize("kind", BUILT_IN_KINDS)
def test_departed_items_are_served_only_if_allowed(news_simulator, kind, tmp_path):
    create_policy(kind, news_simulator).save(tmp_path)
    policy = recsimu.load_policy(tmp_path)
    departed_ids = get_departed_ids(policy.fitted)
    [slate] = policy.recommend([[]], k=5, exclude=["99"])
    assert len(set(slate) - departed_ids - {"99"}) == 5
    assert "0" in departed_ids
    assert policy.recommend([[]], k=5, allowed=["0"]) == [["0"]]
    assert policy.with_rules(recsimu.Rules(allowed=["0"])).recommend([[]], k=5) == [["0"]]


def test_the_exported_graph_serves_departed_items_only_if_allowed(news_simulator, tmp_path):
    policy = create_policy("greedy", news_simulator)
    export(policy, tmp_path, k=3)
    server = load_example("serve_onnx").Server(tmp_path)
    assert {server.ids[row] for row in server.metadata["departed"]} == get_departed_ids(policy.fitted)
    history = [("90", "click")]
    for filters in ({}, {"exclude": ["95"]}, {"allowed": ["0", "98"]}):
        assert server.recommend(history, **filters) == policy.recommend([history], k=3, **filters)[0]


def test_added_items_are_available(news_simulator):
    fitted = news_simulator.with_items(build_item_table(ARTICLE_COUNT + 1)).fitted
    assert get_departed_ids(fitted) == get_departed_ids(news_simulator.fitted)
    assert not fitted.calendar.flag_unavailable(np.array(ARTICLE_COUNT + 1), np.arange(256)).any()


def test_times_without_departures_change_no_saved_array(tmp_path):
    log = recsimu.read_log(build_table(*sample_stationary_events(0, event_count=3000, item_count=100)))
    for name, times in {"timed": log.time, "untimed": None}.items():
        recsimu.fit(replace(log, time=times), members=1, passes=0.2, device="cpu").save(tmp_path / name)
    timed, untimed = ((tmp_path / name / "arrays.safetensors").read_bytes() for name in ("timed", "untimed"))
    assert timed == untimed
