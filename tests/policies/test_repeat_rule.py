"""The repeat rule: its limits, a reference implementation, and every caller."""

import math
from collections import Counter
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import gymnasium
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scripts import load_example
from simulators import create_policy, get_simulator

import recsimu
from recsimu.data.log import lengths_to_offsets
from recsimu.data.vocabulary import PADDING_INDEX, Histories
from recsimu.evaluation.rollouts import run_rollout
from recsimu.features.repeat_rule import compute_repeat_limits, encode_events, find_ineligible_pairs
from recsimu.policies.export import export
from recsimu.policies.registry import get_policy_names
from recsimu.simulation.episode_batch import EpisodeBatch

pytestmark = pytest.mark.filterwarnings("ignore:.*item ids are not in")


@cache
def fit_simulator():
    """From a log with 3% repeats, three feedback classes and a few items that everyone clicks."""
    rng = np.random.default_rng(0)
    items = np.stack([rng.permutation(150)[:67] for _ in range(150)])
    items[:, [20, 45]] = items[:, [3, 30]]
    feedback = np.where(items < 8, "click", rng.choice(["dislike", "skip", "click"], items.shape, p=[0.1, 0.7, 0.2]))
    users, steps = np.indices(items.shape).reshape(2, -1)
    table = pa.table({"user_id": users, "step": steps, "item_id": items.ravel(), "feedback": feedback.ravel()})
    return recsimu.fit(recsimu.read_log(table), members=2, passes=1)


def with_limits(simulator, **limits):
    return replace(
        simulator, fitted=replace(simulator.fitted, log_statistics=replace(simulator.fitted.log_statistics, **limits))
    )


def get_logged_histories(simulator, count):
    users = np.arange(count)
    initial_states = simulator.initial_states
    lengths = np.minimum(initial_states.histories.lengths[users], 3 * users)
    return initial_states.decode_histories(simulator.fitted.vocabulary, users, lengths)


def group_pairs(pairs, user_count):
    users, items = (tensor.numpy() for tensor in pairs)
    return [set(items[users == user].tolist()) - {PADDING_INDEX} for user in range(user_count)]


def find_ineligible_rows(fitted, histories, k):
    encoded = fitted.vocabulary.encode(histories)
    observer = fitted.observer
    events = encode_events(observer, fitted.log_statistics, encoded)
    return group_pairs(
        find_ineligible_pairs(fitted.log_statistics, observer.observe(encoded), events, k), len(histories)
    )


def compute_expected_ids(history, k, budget, cap):
    """The documented rule, in plain Python."""
    items = [item for item, _ in history]
    is_repeat = [item in items[:index] and item != "unknown" for index, item in enumerate(items)][-24:]
    quota = min(math.floor(budget * (len(is_repeat) + k)) - sum(is_repeat), math.ceil(budget * k))
    ineligible = {item for item, feedback in history if feedback == "dislike"}
    ineligible |= {item for item, count in Counter(items[-64:]).items() if count >= cap}
    if quota < k:
        last_feedback = dict(reversed(history[-64:]))
        last_feedback.update(history[-64:])
        candidates = [item for item in reversed(last_feedback) if last_feedback[item] == "click" and item != "unknown"]
        ineligible |= set(items) - set(candidates[: max(quota, 0)])
    return ineligible - {"unknown"}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    item_count=st.sampled_from([5, 40, 150]),
    k=st.sampled_from([1, 2, 10]),
    budget=st.sampled_from([0.0625, 0.25, 0.75, 1.0]),
    cap=st.sampled_from([1, 2, 5, 64, 65]),
)
def test_the_rule_matches_its_reference_implementation(seed, item_count, k, budget, cap):
    fitted = with_limits(fit_simulator(), repeat_budget=budget, max_recent_impressions=cap).fitted
    rng = np.random.default_rng(seed)
    ids = ["unknown", *map(str, range(item_count))]
    histories = [
        [*zip(rng.choice(ids, length).tolist(), rng.choice(["dislike", "skip", "click"], length).tolist(), strict=True)]
        for length in [0, *rng.integers(150, size=3), *rng.integers(30, size=3)]
    ]
    expected = [
        set(fitted.vocabulary.encode_items(compute_expected_ids(history, k, budget, cap))) for history in histories
    ]
    assert find_ineligible_rows(fitted, histories, k) == expected


@pytest.mark.parametrize(
    ("item_lists", "expected"),
    [
        ([[1, 2, 3], [1, 2, 3]], (False, 0.0, 3)),
        ([[1, 2, 3, 1, 4], [4, 1, 5, 6, 6]], (True, 2 / 3, 6)),
        ([[1, 1, 1], [1, 2]], (True, 1.0, 9)),
        # The second impression of item 1 is a repeat, but lies outside the first one's window of 64 events.
        ([[*range(1, 101), 1]], (False, 2 / 99, 3)),
    ],
)
def test_limits_are_derived_from_the_log(item_lists, expected):
    items = np.concatenate(item_lists)
    histories = Histories(lengths_to_offsets(np.array([len(row) for row in item_lists])), items, items)
    assert tuple(compute_repeat_limits(histories, slate_size=1)) == pytest.approx(expected)


@pytest.mark.parametrize("kind", get_policy_names())
class TestEveryPolicy:
    @pytest.mark.parametrize("limits", [{}, {"repeat_budget": 1.0, "max_recent_impressions": None}])
    def test_excludes_disliked_items_outside_the_history_window(self, kind, limits):
        policy = create_policy(kind, with_limits(fit_simulator(), **limits))
        history = [("0", "dislike"), *[(str(item), "skip") for item in range(20, 120)], ("0", "click")]
        history.append(("1", "dislike"))
        assert policy.recommend([history], k=5, allowed=["0", "1", "2"]) == [["2"]]

    def test_stays_within_the_repeat_budget_in_a_rollout(self, kind):
        simulator = fit_simulator()
        rollout = run_rollout(simulator, create_policy(kind, simulator), episodes=40, horizon=50)
        impression_counts = [Counter(episode) for episode in rollout.items[:, 0].T.tolist()]
        assert simulator.fitted.log_statistics.repeat_budget == pytest.approx(4 / 63, rel=0.15)
        assert (rollout.items != PADDING_INDEX).all()
        assert max(50 - len(counts) for counts in impression_counts) <= 2

    def test_keeps_a_top_ten_within_the_budget(self, kind):
        history = [(str(item), "click") for item in range(30)]
        (slate,) = create_policy(kind, fit_simulator()).recommend([history], k=10, allowed=range(39))
        assert len(slate) == 10
        assert sorted(map(int, slate))[1:] == list(range(30, 39))

    def test_respects_the_frequency_cap(self, kind):
        simulator = with_limits(get_simulator("repeats"), repeat_budget=1.0, max_recent_impressions=3)
        rollout = run_rollout(simulator, create_policy(kind, simulator), episodes=20, horizon=50)
        assert max(np.bincount(episode).max() for episode in rollout.items[:, 0].T) == 3


@pytest.mark.parametrize("log_type", ["dislikes", "no repeats", "slates"])
def test_the_episode_action_mask_matches_serving(log_type):
    simulator = fit_simulator() if log_type == "dislikes" else get_simulator(log_type)
    simulator = with_limits(simulator, repeat_budget=0.4, max_recent_impressions=4)
    fitted = simulator.fitted
    vocabulary = fitted.vocabulary
    slate_size = fitted.log_statistics.slate_size
    rng = np.random.default_rng(0)
    episode_batch = EpisodeBatch(simulator, size=6, user_split="train", horizon=40)
    episode_batch.reset(rng)
    histories = simulator.initial_states.decode_histories(vocabulary, episode_batch.user, episode_batch.logged)
    for step in range(40):
        items = rng.integers(len(vocabulary), size=(slate_size, 6))
        feedback = episode_batch.step(items).feedback
        for history, rows, classes in zip(histories, items.T, feedback.T, strict=True):
            history.extend(zip(vocabulary.decode_items(rows), vocabulary.decode_feedback(classes), strict=True))
        if step % 9 == 8:
            episode_batch.reset_slots(np.array([2]))
            histories[2] = simulator.initial_states.decode_histories(
                vocabulary, episode_batch.user, episode_batch.logged
            )[2]
        if step >= 3:
            assert group_pairs(episode_batch.build_action_mask().pairs, 6) == find_ineligible_rows(
                fitted, histories, slate_size
            )


def test_the_live_env_action_mask_matches_serving():
    from rllib_agents.runner import ArrayRunner

    simulator = fit_simulator()
    histories = get_logged_histories(simulator, 12)[1::5]

    class ScriptedLiveEnv(recsimu.LiveEnv):
        def __init__(self, history):
            super().__init__(simulator)
            self.history = history

        def meet(self):
            return self.history

        def show(self, items):
            self.history.append((items[0], "dislike" if len(self.history) % 2 else "click"))
            return [self.history[-1][1]], False, False

    envs = gymnasium.vector.SyncVectorEnv([lambda history=history: ScriptedLiveEnv(history) for history in histories])
    envs.reset()
    for item in (4, 9, 12):
        runner = SimpleNamespace(env=envs, fitted=simulator.fitted, observations=envs.step([item] * 3)[0])
        assert group_pairs(ArrayRunner._get_action_mask(runner).pairs, 3) == find_ineligible_rows(
            simulator.fitted, histories, 1
        )


@pytest.mark.parametrize(("kind", "k", "budget"), [("popular", 1, 0.07), ("dqn", 10, 0.07), ("greedy", 5, 0.5)])
def test_the_exported_graph_applies_the_rule(kind, k, budget, tmp_path):
    simulator = with_limits(fit_simulator(), repeat_budget=budget, max_recent_impressions=2)
    policy = create_policy(kind, simulator)
    export(policy, tmp_path, k=k)
    server = load_example("serve_onnx").Server(tmp_path)
    for history in get_logged_histories(simulator, 25):
        # Mostly items of the history, so that the rule determines the result.
        allowed = [*(item for item, _ in history), "149"]
        assert server.recommend(history, allowed=allowed) == policy.recommend([history], k=k, allowed=allowed)[0]


def test_the_budget_does_not_starve_a_user_who_has_seen_the_catalog(tmp_path):
    simulator = get_simulator("slates")
    statistics = replace(simulator.fitted.log_statistics, has_repeats=True, repeat_budget=0.1)
    simulator = replace(simulator, fitted=replace(simulator.fitted, log_statistics=statistics))
    policy = create_policy("popular", simulator)
    # These episodes have over three times as many positions as the catalog has items.
    assert run_rollout(simulator, policy, episodes=4, horizon=80).is_shown.mean() > 0.9

    history = [(item, "skip") for item in 2 * simulator.item_ids]
    (slate,) = policy.recommend([history], k=statistics.slate_size)
    assert len(slate) == statistics.slate_size
    export(policy, tmp_path, k=statistics.slate_size)
    assert load_example("serve_onnx").Server(tmp_path).recommend(history) == slate
