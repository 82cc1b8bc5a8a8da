"""A simulator with outcomes: its predictions, samples, environment, estimates and policies."""

from dataclasses import replace

import gymnasium
import numpy as np
import pyarrow as pa
import pytest
from outcome_logs import WORLD, get_video_log, get_video_simulator
from scripts import load_example
from sklearn.metrics import r2_score, roc_auc_score

import recsimu
from recsimu.errors import InputError
from recsimu.evaluation.accuracy import accuracy
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.doubly_robust import doubly_robust
from recsimu.evaluation.rollouts import run_rollout
from recsimu.policies.baselines import Greedy, Popular
from recsimu.policies.export import export
from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.truth import true_values

GUARDED_REWARD = {"watch_seconds": 1, "is_hate": -400}


@pytest.fixture
def simulator():
    return get_video_simulator()


def test_optimizing_watch_time_earns_it_and_the_simulator_predicts_that(simulator):
    rewards = {"watch": {"watch_seconds": 1}, "click": {"click": 1}, "guarded": GUARDED_REWARD}
    policies = {name: Greedy(simulator.fitted.with_reward(weights)) for name, weights in rewards.items()}
    truths = true_values(WORLD, policies, episodes=300, horizon=10, insiders=())
    watch, click, guarded = (truth.outcomes_per_step for truth in truths.values())
    assert watch["watch_seconds"] > 2 * click["watch_seconds"]
    assert truths["click"].reward_per_step > 1.15 * truths["watch"].reward_per_step
    assert guarded["is_hate"] < 0.5 * watch["is_hate"]
    for row in recsimu.evaluate(simulator, policies, episodes=300, horizon=10).to_pylist():
        true_seconds = truths[row["policy"]].outcomes_per_step["watch_seconds"]
        assert row["watch_seconds_per_step"] == pytest.approx(row["reward_per_step"])
        assert row["reward_per_step"] == pytest.approx(true_seconds, rel=0.2)
        assert row["low"] < true_seconds < row["high"]


def test_retrieval_finds_the_most_watched_items_of_each_context(simulator):
    policy = Greedy(simulator.fitted)
    durations = {
        setting: WORLD.durations[[WORLD.item_index_by_name[item] for item in items]].mean()
        for setting in ("commute", "evening")
        for items in policy.recommend([[]], k=5, context={"setting": setting})
    }
    assert durations["evening"] > 2 * np.median(WORLD.durations) > durations["commute"]


def test_predictions_are_accurate_for_new_users_and_use_only_earlier_outcomes(simulator):
    log = WORLD.log(200, steps=60)
    table = simulator.predict(log)
    seconds = table["expected_watch_seconds"].to_numpy()
    scores = accuracy(simulator, log, np.ones(log.events, bool)).outcomes
    assert scores["watch_seconds"].predicted == pytest.approx(seconds.mean(), rel=1e-4)
    assert scores["watch_seconds"].predicted == pytest.approx(scores["watch_seconds"].observed, rel=0.1)
    assert scores["watch_seconds"].r_squared == pytest.approx(r2_score(log.outcomes["watch_seconds"], seconds), 1e-3)
    assert scores["is_hate"].auc == pytest.approx(roc_auc_score(log.outcomes["is_hate"], table["expected_is_hate"]))
    assert scores["is_hate"].auc > 0.7

    is_late = log.get_event_positions() >= 30
    changed = replace(log, outcomes=log.outcomes | {"watch_seconds": log.outcomes["watch_seconds"] * (1 + 3 * is_late)})
    changed_seconds = simulator.predict(changed)["expected_watch_seconds"].to_numpy()
    is_affected = log.get_event_positions() > 30
    assert changed_seconds[~is_affected] == pytest.approx(seconds[~is_affected], rel=1e-4)
    assert changed_seconds[is_affected].mean() > 1.1 * seconds[is_affected].mean()
    without_outcomes = simulator.predict(replace(log, outcomes={}))["expected_watch_seconds"].to_numpy()
    assert without_outcomes.mean() == pytest.approx(seconds.mean(), rel=0.1)


def test_samples_have_the_zeros_and_the_tail_of_the_log(simulator):
    log = get_video_log()
    table = recsimu.sample(simulator, users=500, steps=30)
    assert set(table["is_hate"].to_pylist()) == {0, 1}
    for class_index, name in enumerate(log.classes.names):
        real = log.outcomes["watch_seconds"][log.feedback == class_index]
        sampled = table["watch_seconds"].to_numpy()[np.array(table["feedback"]) == name]
        assert np.mean(sampled == 0) == pytest.approx(np.mean(real == 0), abs=0.02)
        assert np.quantile(sampled, [0.7, 0.99]) == pytest.approx(np.quantile(real, [0.7, 0.99]), rel=0.15)


@pytest.mark.parametrize("size", [500, 1100])
def test_the_reward_of_the_environment_is_the_weighted_sum_of_its_info(simulator, size):
    simulator = simulator.with_reward(GUARDED_REWARD | {"click": 3})
    means = []
    for expected_reward in (False, True):
        envs = gymnasium.make_vec(
            "recsimu/User-v0", size, simulator=simulator, expected_reward=expected_reward, backend="torch"
        )
        envs.reset(seed=0)
        steps = [envs.step((np.arange(size) + step) % 100) for step in range(20)]
        means.append(np.mean([rewards for _, rewards, *_ in steps]))
        _, rewards, _, _, info = steps[-1]
        weighted_sums = info["outcomes"]["watch_seconds"] - 400 * info["outcomes"]["is_hate"] + 3 * info["feedback"]
        assert np.allclose(rewards, weighted_sums) != expected_reward
    assert means[0] == pytest.approx(means[1], abs=1)


def test_one_rollout_gives_the_estimates_of_any_metric(simulator):
    policy = Popular(simulator.fitted)
    comparison = Comparison(simulator, {"popular": run_rollout(simulator, policy, 100, 5)}).with_reward({"is_hate": 1})
    [expected] = recsimu.evaluate(simulator.with_reward({"is_hate": 1}), {"popular": policy}, 100, 5).to_pylist()
    assert comparison.gains["popular"].interval == pytest.approx(
        [expected[f"gain{end}"] for end in ("", "_low", "_high")]
    )
    assert comparison.values["popular"].value == pytest.approx(expected["is_hate_per_step"])
    assert comparison.logged_reward == pytest.approx(get_video_log().outcomes["is_hate"].mean(), rel=0.3)


def test_the_doubly_robust_estimate_is_in_the_unit_of_the_reward(simulator):
    log = get_video_log()
    is_held_out = log.get_event_positions() == 10
    result = doubly_robust(simulator, log, is_held_out, {"greedy": Greedy(simulator.fitted)})
    assert result.logged == pytest.approx(log.outcomes["watch_seconds"][is_held_out].mean())
    assert result.estimates["greedy"][0] > result.logged


def test_a_policy_keeps_its_own_reward_when_saved_and_exported(simulator, tmp_path):
    simulator.save(tmp_path / "simulator")
    loaded = recsimu.load_simulator(tmp_path / "simulator")
    assert recsimu.sample(loaded, 20, 5).equals(recsimu.sample(simulator, 20, 5))
    Greedy(simulator.fitted.with_reward(GUARDED_REWARD)).save(tmp_path / "policy")
    policy = recsimu.load_policy(tmp_path / "policy")
    export(policy, tmp_path / "served", k=5)
    server = load_example("serve_onnx").Server(tmp_path / "served")
    context = {"setting": "evening"}
    for history in ([], [("i3", "click"), ("i4", "skip")]):
        [items] = policy.recommend([history], k=5, context=context)
        assert server.recommend(history, context=context) == items
        assert Greedy(simulator.fitted).recommend([history], k=5, context=context) != [items]


def test_a_live_system_must_report_the_outcomes_of_the_reward(simulator):
    class Feed(recsimu.LiveEnv):
        def meet(self):
            return []

        def show(self, items):
            return ["click"], False, False

    feed = Feed(simulator)
    feed.reset()
    with pytest.raises(InputError, match="get_outcomes"):
        feed.step(0)
    feed.get_outcomes = lambda: {"watch_seconds": [12.5]}
    assert feed.step(0)[1] == 12.5


def test_random_events_correct_an_outcome_given_the_feedback():
    log = WORLDS["private_explored"](items=300).log(200, steps=60)
    noise = np.random.default_rng(0).exponential(1, log.events)
    seconds = (log.feedback * np.where(log.is_random, 10, 30) * noise).astype(np.float32)
    simulator = recsimu.fit(replace(log, outcomes={"seconds": seconds}), members=1, passes=1)
    _, clicks, predicted_seconds = simulator.predict_metrics(log).T
    assert predicted_seconds[~log.is_random].sum() / clicks[~log.is_random].sum() == pytest.approx(30, rel=0.1)
    assert predicted_seconds[log.is_random].sum() / clicks[log.is_random].sum() < 20


@pytest.mark.parametrize("options", [{"passes": 3}, {"paper": True, "n": 3, "passes": 1}], ids=["gan", "paper"])
def test_item_features_give_new_items_their_outcomes_in_slates(options):
    log = WORLDS["slates"](items=100).log(60, steps=12)
    is_long = np.arange(100) % 2 == 1
    seconds = np.where(log.feedback, np.where(is_long[log.item], 50, 10), np.nan).astype(np.float32)
    seconds[::5] = np.nan
    items = recsimu.read_items(pa.table({"item_id": log.item_ids, "length": np.where(is_long, "long", "short")}))
    simulator = recsimu.fit(replace(log, outcomes={"seconds": seconds}), items=items, members=1, **options)
    simulator = simulator.with_items(pa.table({"item_id": ["film", "clip"], "length": ["long", "short"]}))
    new_log = replace(log, item=log.item % 2, item_ids=pa.array(["clip", "film"]))
    _, clicks, predicted_seconds = simulator.predict_metrics(new_log).T
    clip, film = np.bincount(new_log.item, predicted_seconds) / np.bincount(new_log.item, clicks)
    assert film > 2 * clip
    table = recsimu.sample(simulator, 20, 3)
    assert np.array_equal(table["seconds"].to_numpy() > 0, np.array(table["feedback"]) == "click")
