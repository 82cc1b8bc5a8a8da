"""Rules in the environments, in training and in evaluation."""

from dataclasses import replace

import gymnasium
import numpy as np
import pyarrow as pa
import pytest
import torch
from rule_checker import StepRecorder, draw_rules, is_permitted
from simulators import create_policy, get_log, get_simulator

import recsimu
from recsimu import Cap, Rules
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.rollouts import RuleViolationWarning, compute_sampled_rewards, run_rollout
from recsimu.evaluation.verdict import build_verdict
from recsimu.policies.registry import get_policy_names
from recsimu.simulation.episode_batch import NO_ITEM, EpisodeBatch


@pytest.fixture
def recorder(monkeypatch):
    return StepRecorder(monkeypatch)


def create_envs(log_type, seed, **options):
    simulator = get_simulator(log_type)
    rules = draw_rules(seed, simulator.item_ids)
    envs = gymnasium.make_vec("recsimu/User-v0", 6, simulator=simulator, rules=rules, horizon=8, **options)
    envs.action_space.seed(seed)
    envs.reset(seed=seed)
    return envs


@pytest.mark.parametrize("log_type", ["leaving", "slates"])
def test_a_raw_action_is_shown_exactly_if_it_obeys_the_rules(log_type, recorder):
    for seed in range(8):
        options = {"expected_reward": True, "caution": 1} if seed % 2 else {}
        envs = create_envs(log_type, seed, backend="auto" if seed == 2 else "torch", **options)
        observations, _ = envs.reset(seed=seed)
        for _ in range(12):
            previous_observations = observations
            observations, rewards, _, _, info = envs.step(envs.action_space.sample())
            if info:
                is_idle = (info["item"].reshape(6, -1) == NO_ITEM).all(1) & info["_item"]
                assert (rewards[is_idle] == 0).all()
                np.testing.assert_array_equal(observations[is_idle], previous_observations[is_idle])
    assert 0.2 < recorder.violation_count / recorder.given_count < 0.9


def test_the_observation_after_a_partly_empty_slate_is_that_of_the_served_history():
    simulator = get_simulator("slates").with_rules(allowed=["i1", "i3"])
    vocabulary = simulator.fitted.vocabulary
    episode_batch = EpisodeBatch(simulator, 2, "train", horizon=5)
    episode_batch.reset(np.random.default_rng(0))
    histories = simulator.initial_states.decode_histories(vocabulary, episode_batch.user, episode_batch.logged)
    feedback = episode_batch.step(vocabulary.encode_items(["i0", "i1", "i2", "i3"])[:, None].repeat(2, 1)).feedback
    for history, names in zip(histories, vocabulary.decode_feedback(feedback.T), strict=True):
        history += [("i1", names[1]), ("i3", names[3])]
    expected = simulator.observer.observe(vocabulary.encode(histories)).state
    torch.testing.assert_close(episode_batch.state, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("log_type", ["repeats", "slates"])
def test_embedding_actions_obey_the_rules(log_type, recorder):
    for seed in range(4):
        envs = create_envs(log_type, seed, action="embedding", backend="torch")
        for _ in range(6):
            envs.step(envs.action_space.sample())
    assert recorder.given_count > 100 and recorder.violation_count == 0


def test_the_action_mask_holds_exactly_the_permitted_items(recorder):
    simulator = get_simulator("repeats")
    statistics = replace(simulator.fitted.log_statistics, repeat_budget=1.0, max_recent_impressions=None)
    simulator = replace(simulator, fitted=replace(simulator.fitted, log_statistics=statistics))
    for seed in range(8):
        rules = draw_rules(seed, simulator.item_ids)
        env = gymnasium.make("recsimu/User-v0", simulator=simulator, rules=rules, action_mask=True, backend="torch")
        observation, _ = env.reset(seed=seed)
        env.action_space.seed(seed)
        for _ in range(6):
            (history,) = recorder.get_histories(env.unwrapped.batch.episode_batch)
            expected = [is_permitted(rules, history, [], item) for item in simulator.item_ids]
            assert observation["action_mask"].tolist() == env.unwrapped.action_masks().tolist() == expected
            observation, *_ = env.step(env.action_space.sample(np.array(expected, np.int8)))


@pytest.mark.parametrize("kind", get_policy_names())
@pytest.mark.parametrize("log_type", ["no repeats", "slates"])
def test_a_built_in_policy_obeys_the_rules_in_evaluation_as_it_does_when_served(kind, log_type, recorder):
    simulator = get_simulator(log_type)
    policy = create_policy(kind, simulator)
    for seed in (1, 6, 11):
        rules = draw_rules(seed, simulator.item_ids)
        rollout = run_rollout(simulator.with_rules(rules), policy, episodes=5, horizon=6)
    assert recorder.given_count > 30 and recorder.violation_count == 0
    if kind != "logger":
        served_policy = policy.with_rules(rules)
        # An overridden `recommend` is called with histories, as in serving.
        served_policy.recommend = policy.with_rules(rules).recommend
        np.testing.assert_array_equal(run_rollout(simulator, served_policy, episodes=5, horizon=6).items, rollout.items)


class FixedList:
    def __init__(self, *items):
        self.items = list(items)

    def recommend(self, histories, k):
        self.histories = histories
        return [self.items for _ in histories]


def test_a_custom_policy_earns_nothing_from_a_violation_unless_it_is_exempt():
    simulator = get_simulator("repeats")
    policy = FixedList("i5")
    restricted = simulator.with_rules(allowed=["i1", "i2"])
    with pytest.warns(RuleViolationWarning, match="100% of the items of FixedList"):
        rollout = run_rollout(restricted, policy, episodes=4, horizon=5)
    assert not rollout.metric_returns.any() and not compute_sampled_rewards(rollout).any()
    assert list(map(len, policy.histories)) == rollout.prefix_lengths.tolist()

    exempt_rollout = run_rollout(restricted, policy, episodes=4, horizon=5, is_exempt=True)
    assert exempt_rollout.violation_fraction == 1
    np.testing.assert_array_equal(exempt_rollout.returns, run_rollout(simulator, policy, episodes=4, horizon=5).returns)

    for control, is_refused in ((rollout, True), (exempt_rollout, False)):
        verdict = build_verdict(Comparison(restricted, {"ours": control}, control="ours"))
        assert ("--exempt-control" in verdict.sentence) == is_refused


@pytest.mark.filterwarnings("error")
def test_a_custom_policy_may_take_allowed_and_give_a_short_list():
    class AllAllowed:
        def recommend(self, histories, k, allowed):
            return [allowed for _ in histories]

    simulator = get_simulator("slates").with_rules(allowed=["i1", "i2"])
    rollout = run_rollout(simulator, AllAllowed(), episodes=4, horizon=3)
    assert (rollout.is_shown == np.array([True, True, False, False])[:, None]).all()


def test_a_sample_imitates_the_log_whatever_the_rules():
    simulator = get_simulator("repeats")
    assert recsimu.sample(simulator.with_rules(allowed=["i1"]), 5, 5) == recsimu.sample(simulator, 5, 5)


def test_a_live_system_never_receives_a_forbidden_item():
    simulator = get_simulator("repeats")
    shown_items = []

    class Shop(recsimu.LiveEnv):
        def meet(self):
            return [("i1", "click")]

        def show(self, items):
            shown_items.extend(items)
            return ["click"], False, False

    live = Shop(simulator.with_rules(Rules(allowed=["i1", "i2"], repeat_after=1)))
    live.reset()
    assert np.array(simulator.item_ids)[live.action_masks()].tolist() == ["i2"]
    rewards = [live.step(simulator.item_ids.index(item))[1] for item in ("i1", "i3", "i2", "i2", "i1")]
    assert (shown_items, rewards) == (["i2", "i1"], [0, 0, 1, 0, 1])


def test_new_items_get_their_categories_and_are_allowed_only_if_listed():
    log = get_log("repeats")
    table = pa.table({"item_id": log.item_ids, "color": ["red", "blue"] * 50, "shop": ["x"] * 100})
    simulator = recsimu.fit(log, items=recsimu.read_items(table), members=1, passes=0.1)
    categories = recsimu.read_categories(table, "shop")
    rules = Rules(allowed=["i0", "new x", "new y"], caps=[Cap("shop", 1)], categories=categories)
    with pytest.warns(recsimu.UnknownItemWarning, match="allowed: 2 of 3"):
        policy = create_policy("popular", simulator).with_rules(rules)
    new_table = pa.table({"item_id": ["new x", "new y", "new z"], "color": ["red"] * 3, "shop": ["x", "y", "z"]})
    assert policy.with_items(new_table).recommend([[]], k=4) == [["i0", "new y"]]
    with pytest.raises(recsimu.InputError, match="'shop'"):
        policy.with_items(new_table.drop_columns("shop"))
