"""Rules, scores and propensities in `recommend` and in the exported graph."""

import math
import pickle
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from rule_checker import count_violations, draw_rules, list_permitted
from scripts import load_example
from simulators import build_histories, create_policy, get_simulator

import recsimu
from recsimu.data.rules import Cap, Rules
from recsimu.errors import InputError
from recsimu.policies.export import export
from recsimu.policies.registry import get_policy_names

pytestmark = pytest.mark.filterwarnings("ignore:.*item ids are not in")

Server = load_example("serve_onnx").Server
UNLIMITED = {"has_repeats": True, "repeat_budget": 1.0, "max_recent_impressions": None}


def build_policy(kind, log_type="repeats", limits=UNLIMITED, config=None):
    """By default the log's repeat limits are lifted, so that the rules alone determine what is eligible."""
    policy = create_policy(kind, get_simulator(log_type))
    fitted = replace(policy.fitted, log_statistics=replace(policy.fitted.log_statistics, **limits))
    return policy.from_weights(fitted, policy.get_weights(), config)


def list_items(history):
    return [item for item, _ in history]


@pytest.mark.parametrize("kind", get_policy_names())
@pytest.mark.parametrize(("log_type", "config"), [("repeats", None), ("slates", {"max_indexed_items": 40})])
def test_a_list_obeys_the_rules_and_is_short_only_if_nothing_is_eligible(kind, log_type, config):
    simulator = get_simulator(log_type)
    histories = build_histories(simulator)
    base_policy = build_policy(kind, log_type, config=config)
    short_count = 0
    for seed in range(16):
        rules = draw_rules(seed, simulator.item_ids)
        k = (1, 3, 10)[seed % 3]
        for history, slate in zip(histories, base_policy.with_rules(rules).recommend(histories, k=k), strict=True):
            assert len(set(slate)) == len(slate) <= k
            assert count_violations(rules, list_items(history), slate) == 0
            if len(slate) < k:
                short_count += 1
                assert list_permitted(rules, list_items(history), slate, simulator.item_ids) == []
    assert 0 < short_count < 16 * len(histories) / 2


@pytest.mark.parametrize("kind", get_policy_names())
@pytest.mark.parametrize("log_type", ["repeats", "no repeats", "slates"])
def test_a_long_list_starts_with_the_slate_that_is_scored(kind, log_type):
    simulator = get_simulator(log_type)
    slate_size = simulator.fitted.log_statistics.slate_size
    users = np.arange(60)
    histories = simulator.initial_states.decode_histories(simulator.fitted.vocabulary, users, users // 2)
    for rules in (Rules(), draw_rules(3, simulator.item_ids)):
        # Each call has a new policy, so that `logger` draws the same random numbers.
        lists = {
            k: build_policy(kind, log_type, {"repeat_budget": 0.2}).with_rules(rules).recommend(histories, k=k)
            for k in {1, slate_size, 10}
        }
        assert [slate[:1] for slate in lists[10]] == lists[1]
        assert [slate[:slate_size] for slate in lists[10]] == lists[slate_size]


@pytest.mark.parametrize("seed", range(8))
def test_the_propensities_match_the_eligible_items(seed):
    simulator = get_simulator("slates" if seed % 2 else "repeats")
    rules = draw_rules(seed, simulator.item_ids)
    policy = build_policy("dqn", "slates" if seed % 2 else "repeats").with_rules(rules)
    histories = build_histories(simulator)
    lists = policy.recommend_with_scores(histories, k=6, exploration_rate=0.4, seed=seed)
    for history, recommendations in zip(histories, lists, strict=True):
        items = [recommendation.item for recommendation in recommendations]
        for position, (item, _, propensity, is_random) in enumerate(recommendations):
            permitted = list_permitted(rules, list_items(history), items[:position], simulator.item_ids)
            assert item in permitted
            is_best = propensity == pytest.approx(0.6 + 0.4 / len(permitted))
            assert is_best or (is_random and propensity == pytest.approx(0.4 / len(permitted)))


def assert_propensities_match_frequencies(lists, rate):
    """The product of a list's propensities is its probability, so the distinct lists sum to 1."""
    counts = Counter(tuple(item for item, *_ in entries) for entries in lists)
    probabilities = {
        tuple(item for item, *_ in entries): math.prod(propensity for _, _, propensity, _ in entries)
        for entries in lists
    }
    assert len(counts) > 15
    assert sum(probabilities.values()) == pytest.approx(1, abs=1e-5)
    for items, probability in probabilities.items():
        assert abs(counts[items] - probability * len(lists)) < 4.5 * math.sqrt(probability * len(lists))
    assert np.mean([is_random for entries in lists for *_, is_random in entries]) == pytest.approx(rate, abs=0.03)


def test_the_propensities_match_the_frequencies_in_python_and_in_the_graph(tmp_path):
    ids = get_simulator("repeats").item_ids[:7]
    genres = dict(zip(ids, ["a", "a", ["a", "b"], "b", "c", "c", "d"], strict=True))
    rules = Rules(allowed=ids, repeat_after=2, caps=[Cap("genre", 1)], categories={"genre": genres})
    policy = build_policy("greedy").with_rules(rules)
    history = [(ids[0], "click"), (ids[6], "click"), ("i99", "skip")]
    lists = policy.recommend_with_scores([history] * 3000, k=2, exploration_rate=0.6, seed=0)
    assert_propensities_match_frequencies(lists, 0.6)

    export(policy, tmp_path, k=2, exploration_rate=0.6)
    server = Server(tmp_path)
    server.rng = np.random.default_rng(1)
    assert_propensities_match_frequencies([server.recommend_with_scores(history) for _ in range(1200)], 0.6)


@pytest.mark.parametrize(
    ("kind", "log_type", "seed", "rate", "limits"),
    [
        ("popular", "repeats", 7, 0.3, UNLIMITED),
        ("greedy", "slates", 2, 0.0, UNLIMITED),
        ("dqn", "repeats", 11, 0.3, {"repeat_budget": 0.2}),
        ("dqn", "no repeats", 4, 0.3, {}),
        ("ddpg", "slates", 5, 0.3, {}),
    ],
)
def test_the_graph_obeys_the_rules_and_matches_python(kind, log_type, seed, rate, limits, tmp_path):
    simulator = get_simulator(log_type)
    rules = draw_rules(seed, simulator.item_ids)
    policy = build_policy(kind, log_type, limits).with_rules(rules)
    export(policy, tmp_path, k=6, exploration_rate=rate)
    server = Server(tmp_path)
    for index, history in enumerate(3 * build_histories(simulator)):
        allowed = simulator.item_ids[index % 3 :: index % 3 + 1]
        server.rng = np.random.default_rng(index)
        served = server.recommend_with_scores(history, allowed=allowed)
        (expected,) = policy.recommend_with_scores([history], k=6, allowed=allowed, exploration_rate=rate, seed=index)
        items = [item for item, *_ in served]
        assert items == [recommendation.item for recommendation in expected]
        assert count_violations(rules, list_items(history), items) == 0 and set(items) <= set(allowed)
        np.testing.assert_allclose([row[1:] for row in served], [row[1:] for row in expected], rtol=1e-3, atol=1e-4)


def test_scores_without_exploration_describe_the_list_of_recommend():
    simulator = get_simulator("repeats")
    policy = build_policy("popular")
    (recommendations,) = policy.recommend_with_scores([[]], k=5)
    totals = dict(zip(simulator.item_ids, simulator.fitted.item_reward_totals[1:], strict=True))
    assert recommendations == [(item, totals[item], 1.0, False) for item in policy.recommend([[]], k=5)[0]]


def test_exploration_applies_to_each_allowed_set_and_seeds_repeat():
    policy = build_policy("greedy")
    ids = get_simulator("repeats").item_ids
    allowed = [ids[:4], ids[50:52], [], ids[:4]]
    lists = policy.recommend_with_scores([[]] * 4, allowed=allowed, exploration_rate=1, seed=3)
    assert [[entry.propensity for entry in entries] for entries in lists] == [[0.25], [0.5], [], [0.25]]
    repeated = policy.recommend_with_scores([[]] * 4, allowed=allowed, exploration_rate=1, seed=3)
    assert repr(repeated) == repr(lists)


@pytest.mark.parametrize(
    ("kind", "rate", "message"),
    [("logger", 0.1, "samples its items"), *(("dqn", rate, "from 0 to 1") for rate in (5, -0.1, math.nan, "0.1"))],
)
def test_undefined_propensities_are_an_input_error(kind, rate, message):
    with pytest.raises(InputError, match=message):
        build_policy(kind).recommend_with_scores([[]], exploration_rate=rate)


def test_a_saved_or_pickled_policy_keeps_its_rules(tmp_path):
    simulator = get_simulator("repeats")
    rules = draw_rules(7, simulator.item_ids)
    policy = build_policy("dqn").with_rules(rules)
    policy.save(tmp_path)
    histories = build_histories(simulator)
    for restored in (recsimu.load_policy(tmp_path), pickle.loads(pickle.dumps(policy))):
        assert restored.rules == rules
        assert restored.recommend(histories, k=5) == policy.recommend(histories, k=5)
