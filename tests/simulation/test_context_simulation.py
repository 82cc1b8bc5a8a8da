"""Simulators with context and user features: predictions, replay, sampling, evaluation and storage."""

import pickle
from collections import Counter
from dataclasses import replace

import gymnasium
import numpy as np
import pyarrow as pa
import pytest
import torch
from context_logs import (
    SEGMENTS,
    STEP_COUNT,
    TAB_RATES,
    create_event_table,
    get_context_log,
    get_context_simulator,
    get_preferred_topic,
    get_topic,
)
from scripts import load_example
from simulators import get_log

import recsimu
from recsimu.data.splits import compute_training_lengths, get_held_out_mask, select_training_events
from recsimu.evaluation.accuracy import accuracy
from recsimu.evaluation.doubly_robust import doubly_robust
from recsimu.evaluation.fidelity import fidelity
from recsimu.evaluation.replay import replay_policies
from recsimu.features.requests import add_side_inputs
from recsimu.policies.baselines import BehaviorCloningPolicy, Greedy
from recsimu.simulation.context_replay import ContextReplay
from recsimu.simulation.episode_batch import EpisodeBatch
from recsimu.simulation.fitting import fit_dataset
from recsimu.training.dataset import prepare_dataset
from recsimu.training.random_batches import RandomEventLoader
from recsimu.training.side_inputs import drop_unusable_inputs
from tune.journal import compute_data_digest

MEAN_RATE_FACTOR = 1 / 4 + 3 / 4 / 8


class Oracle:
    """Recommends unseen items of the preferred topic."""

    def __init__(self):
        self.requests = []

    def recommend(self, histories, k, user_features, context, history_context):
        self.requests.append((histories, context, history_context))
        slates = []
        for history, features, request in zip(histories, user_features, context, strict=True):
            topic = get_preferred_topic(features["segment"], request["tab"])
            seen_items = dict(history)
            slates.append(sorted((f"i{item}" for item in range(topic, 80, 4)), key=seen_items.__contains__)[:k])
        return slates


def test_held_out_rates_match_in_each_context():
    log = get_context_log()
    simulator = recsimu.fit(select_training_events(log), members=2, passes=6)
    held_out_mask = get_held_out_mask(log, compute_training_lengths(log))
    result = accuracy(simulator, log, held_out_mask)
    tabs = {entry.value: entry for entry in result.by_context if entry.column == "tab"}
    assert result.auc > 0.8
    assert sum(entry.events for entry in tabs.values()) == result.events
    for tab, rate in TAB_RATES.items():
        has_tab = held_out_mask & (np.array(log.context["tab"]) == tab)
        assert tabs[tab].observed == pytest.approx(log.feedback[has_tab].mean())
        assert tabs[tab].predicted == pytest.approx(rate * MEAN_RATE_FACTOR, abs=0.04)

    # Held-out events in only the tab with a low rate: the simulated rate must follow their context.
    tabs = np.where(held_out_mask, "ads", np.array(log.context["tab"]))
    shifted_log = replace(log, context=log.context | {"tab": pa.array(tabs)})
    assert fidelity(simulator, shifted_log, held_out_mask).simulated.positive_rate < 0.08


def test_predictions_without_the_inputs_are_calibrated():
    log = get_context_log()
    with pytest.warns(recsimu.UnknownValueWarning) as caught:
        probabilities = get_context_simulator().predict_proba(replace(log, context={}, user_features=None))[:, 1]
    assert len(caught) == 2
    assert probabilities.mean() == pytest.approx(log.feedback.mean(), abs=0.04)


@pytest.mark.parametrize(("slate_size", "size", "backend"), [(1, 3, "auto"), (1, 300, "auto"), (4, 3, "torch")])
def test_episodes_replay_the_logged_context_and_observe_like_serving(slate_size, size, backend):
    simulator = get_context_simulator(slate_size)
    logged = simulator.initial_states.histories
    episode_batch = EpisodeBatch(simulator, size, "train", horizon=5, backend=backend)
    start = STEP_COUNT - 2 * slate_size
    episode_batch.reset(np.random.default_rng(0), np.arange(size), np.full(size, start))
    history = logged.select_users(np.array([1]), np.array([start]))
    for step in range(4):
        # After two steps, the replay continues with the user's first.
        expected_tokens = logged.context[logged.offsets[:size] + (start + step * slate_size) % STEP_COUNT]
        assert (episode_batch.context == expected_tokens).all()
        served_state = simulator.observer.observe(replace(history, next_context=expected_tokens[[1]])).state
        torch.testing.assert_close(episode_batch.state[:, [1]], served_state, atol=1e-4, rtol=1e-4)
        items = np.arange(slate_size)[:, None].repeat(size, 1) + 1 + step * slate_size
        feedback = episode_batch.step(items).feedback
        history = replace(
            history,
            offsets=history.offsets + np.array([0, slate_size]),
            item=np.append(history.item, items[:, 1]),
            feedback=np.append(history.feedback, feedback[:, 1]),
            context=np.vstack([history.context, expected_tokens[[1] * slate_size]]),
        )


def test_replay_cycles_within_a_session():
    initial_states = get_context_simulator().initial_states
    events = np.arange(len(initial_states.item))
    replay = ContextReplay(replace(initial_states, session_ended=events % 10 == 9, context=events[:, None]), size=2)
    replay.reset_slots(slice(None), users=np.array([0, 1]), logged_counts=np.array([20, STEP_COUNT]))
    assert replay.get_tokens(np.array([[0], [9], [10]]))[..., 0].tolist() == [[20, 70], [29, 79], [20, 70]]


def test_observations_stay_in_their_space_across_resets():
    envs = gymnasium.make_vec(
        "recsimu/User-v0", num_envs=8, simulator=get_context_simulator(), horizon=3, backend="torch"
    )
    envs.reset(seed=0)
    envs.reset(options={"reset_mask": np.arange(8) < 4})
    for step in range(6):
        assert envs.step(np.full(8, step))[0] in envs.observation_space


def test_sample_has_the_context_and_its_rates():
    table = recsimu.sample(get_context_simulator(), users=400, steps=8)
    assert table.column_names == ["user_id", "step", "item_id", "feedback", "tab", "battery"]
    log = recsimu.read_log(table, context="tab")
    for tab, rate in TAB_RATES.items():
        assert log.feedback[np.array(log.context["tab"]) == tab].mean() == pytest.approx(
            rate * MEAN_RATE_FACTOR, abs=0.07
        )


def test_generator_imitates_a_logger_that_reads_the_context_and_the_features():
    table = create_event_table()
    segments = [SEGMENTS[int(user.removeprefix("member")) % 2] for user in table["user_id"].to_pylist()]
    topics = map(get_preferred_topic, segments, table["tab"].to_pylist(), strict=True)
    items = [f"i{4 * (index * 7 % 20) + topic}" for index, topic in enumerate(topics)]
    log = recsimu.read_log(table.set_column(2, "item_id", [items]), context="tab")
    simulator = recsimu.fit(log.with_user_features(get_context_log().user_features), members=1, passes=6)
    policy = BehaviorCloningPolicy(simulator.fitted)
    for segment, tab in [("students", "home"), ("parents", "search")]:
        slates = policy.recommend([[]] * 200, user_features={"segment": segment}, context={"tab": tab})
        assert Counter(get_topic(slate[0]) for slate in slates)[get_preferred_topic(segment, tab)] > 130


def test_evaluate_gives_the_inputs_to_policies_that_name_them():
    simulator = get_context_simulator()
    greedy = Greedy(simulator.fitted)

    class Wrapper:
        def recommend(self, histories, k, user_features, context, history_context):
            return greedy.recommend(
                histories, k, user_features=user_features, context=context, history_context=history_context
            )

    class Blind:
        def recommend(self, histories, k):
            return greedy.recommend(histories, k)

    oracle = Oracle()
    policies = {"oracle": oracle, "greedy": greedy, "wrapper": Wrapper(), "blind": Blind()}
    table = recsimu.evaluate(simulator, policies, episodes=150, horizon=4)
    rewards = dict(zip(policies, table["reward_per_step"].to_pylist(), strict=True))
    assert rewards["oracle"] == pytest.approx(np.mean(list(TAB_RATES.values())), abs=0.1)
    assert rewards["wrapper"] == pytest.approx(rewards["greedy"], abs=1e-3)
    assert rewards["greedy"] > 1.2 * rewards["blind"]
    (_, context, _), (histories, _, history_context) = oracle.requests[:2]
    assert [contexts[-1] for contexts in history_context] == context
    assert list(map(len, history_context)) == list(map(len, histories))


def test_off_policy_estimate_uses_the_logged_context():
    log = get_context_log()
    log = replace(log, propensity=np.full(log.events, 1 / 80, np.float32))
    oracle = Oracle()
    doubly_robust(get_context_simulator(), log, log.get_event_positions() == 7, {"oracle": oracle})
    ((histories, context, _),) = oracle.requests
    tabs = np.array(log.context["tab"])[log.get_event_positions() == 7]
    assert Counter(request["tab"] for request in context) == Counter(tabs)
    assert set(map(len, histories)) == {7}


def test_selection_correction_follows_the_context():
    log = get_context_log()
    log = replace(log, is_random=np.arange(log.events) % 4 == 0)
    training_log = select_training_events(log)
    dataset = prepare_dataset(training_log, validation=0.0)
    simulator = fit_dataset(training_log, dataset, recsimu.Settings(members=1, passes=1), None, None, log)
    assert simulator.fitted.selection.evidence.basis == "random"

    loader = RandomEventLoader(dataset, simulator.observer, 20, training_log, log)
    (batch,) = loader.iterate_held_out(lambda users, _: np.full(len(users), 3))
    tokens = torch.tensor(loader.full_histories.context[loader.held_out_events]).long()
    assert torch.equal(batch.state_batch.context.T, simulator.observer.embed_context(tokens))
    assert all(batch.state_batch.context.any(0).all() for batch in loader.iterate_reserved())

    episode_batch = EpisodeBatch(simulator, 20, "train", horizon=5)
    episode_batch.reset(np.random.default_rng(0))
    start_context, start_query = episode_batch.context, episode_batch.logging_query
    episode_batch.step(np.ones((1, 20), np.int64))
    assert not np.allclose(episode_batch.logging_query, start_query)
    episode_batch.set_context(start_context)
    np.testing.assert_allclose(episode_batch.logging_query, start_query)

    estimates = replay_policies(simulator, log, {"oracle": Oracle()}).estimates
    assert estimates["oracle"].reward == pytest.approx(np.mean(list(TAB_RATES.values())), abs=0.12)


def test_saved_simulator_is_the_same_and_holds_no_user_id(tmp_path):
    simulator = get_context_simulator()
    simulator.save(tmp_path / "simulator")
    log = get_context_log().select_users(np.arange(5))
    for copy in (recsimu.load_simulator(tmp_path / "simulator"), pickle.loads(pickle.dumps(simulator))):
        assert np.array_equal(copy.predict_proba(log), simulator.predict_proba(log))
        assert recsimu.sample(copy, users=5, steps=3) == recsimu.sample(simulator, users=5, steps=3)
        assert copy.fitted.has_same_encoding(simulator.fitted)
    content = b"".join(path.read_bytes() for path in (tmp_path / "simulator").iterdir())
    assert b"segment=students" in content
    assert b"member1" not in content and b"secret" not in content


def test_paper_model_reads_the_context():
    log = get_context_log().select_users(np.arange(100))
    probabilities = recsimu.fit(log, passes=2, learning_rate=0.01, paper=True, n=3).predict_proba(log)[:, 1]
    is_ads = np.array(log.context["tab"]) == "ads"
    assert probabilities[is_ads].mean() < 0.5 * probabilities[~is_ads].mean()


def test_custom_model_retrieves_by_the_features_and_the_context():
    load_example("attention_model")
    fitted = recsimu.fit(get_context_log(), model="attention", members=1, n=2, passes=4).fitted
    discriminator = fitted.model.discriminator
    keys = discriminator.compute_retrieval_keys(fitted.observer.item_embeddings[1:].T)
    for segment, tab in [("students", "home"), ("parents", "search")]:
        inputs = {"user_features": {"segment": segment}, "context": {"tab": tab}}
        histories = add_side_inputs(fitted.vocabulary, fitted.vocabulary.encode([[]]), **inputs)
        context = discriminator.build_context(fitted.observer.observe(histories))
        top_indices = (discriminator.compute_retrieval_query(context, context).T @ keys).topk(10).indices[0]
        topics = [get_topic(item) for item in fitted.vocabulary.decode_items(top_indices.numpy() + 1)]
        assert topics.count(get_preferred_topic(segment, tab)) >= 8


def test_search_sample_drops_only_the_inputs_that_are_too_rare_in_it():
    log = get_context_log()
    log = replace(log, context=log.context | {"page_id": pa.array(np.arange(log.events) % 200)})
    assert list(drop_unusable_inputs(log).context) == ["tab", "battery", "page_id"]
    assert drop_unusable_inputs(log).user_features is log.user_features
    sample = drop_unusable_inputs(log.select_users(np.arange(8)))
    assert (list(sample.context), sample.user_features) == (["tab", "battery"], None)


def test_session_ends_are_fitted_with_either_input_alone():
    log = get_log("leaving")
    users = recsimu.read_users({"user": log.user_ids, "plan": np.arange(log.users) % 2})
    context = {"tab": pa.array(np.arange(log.events) % 2)}
    for side_log in (log.with_user_features(users), replace(log, context=context)):
        simulator = recsimu.fit(side_log, members=1, passes=0.3)
        table = recsimu.evaluate(simulator, {"greedy": Greedy(simulator.fitted)}, episodes=10, horizon=20)
        assert 1 < table["session_length"][0].as_py() < 20


def test_live_env_observes_the_inputs():
    fitted = get_context_simulator().fitted

    class Shop(recsimu.LiveEnv):
        tabs = iter(["search", "ads"])

        def meet(self):
            return [("i1", "click")]

        def show(self, items):
            return ["skip"], False, False

        def get_user_features(self):
            return {"segment": "parents"}

        def get_history_context(self):
            return [{"tab": "home"}]

        def get_context(self):
            return {"tab": next(self.tabs)}

    shop = Shop(get_context_simulator())
    shop.reset()
    observation = shop.step(2)[0]
    histories = add_side_inputs(
        fitted.vocabulary,
        fitted.vocabulary.encode([[("i1", "click"), (fitted.vocabulary.ids[2].as_py(), "skip")]]),
        user_features={"segment": "parents"},
        context={"tab": "ads"},
        history_context=[[{"tab": "home"}, {"tab": "search"}]],
    )
    np.testing.assert_allclose(observation, fitted.observer.observe(histories).state[:, 0], atol=1e-5)


def test_resuming_detects_other_context_or_user_features():
    log = get_context_log()
    other_users = recsimu.read_users({"user": log.user_ids, "segment": np.arange(log.users) % 3})
    variants = [
        log,
        log.with_user_features(None),
        log.with_user_features(other_users),
        replace(log, context={"tab": log.context["tab"]}),
        replace(log, context=log.context | {"tab": log.context["tab"][::-1]}),
    ]
    assert len({compute_data_digest(variant, None) for variant in variants}) == len(variants)
    assert compute_data_digest(log.select_users(np.arange(log.users)), None) == compute_data_digest(log, None)
