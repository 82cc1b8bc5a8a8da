"""Every way to query a simulator with an active correction gives the same response."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from private_worlds import WORLD_NAMES, get_private_log, get_private_simulator, remove_correction
from scripts import load_example
from simulators import build_histories, create_policy, get_log

import recsimu
from recsimu.models.selection import MILLS_FEATURE
from recsimu.policies.export import export
from recsimu.simulation.env import UserVectorEnv
from recsimu.simulation.episode_batch import EpisodeBatch


@pytest.fixture(scope="module", params=WORLD_NAMES)
def world_name(request):
    return request.param


@pytest.fixture(scope="module")
def simulator(world_name):
    simulator = get_private_simulator(world_name)
    assert simulator.fitted.active_selection is not None
    return simulator


def run_steps(simulator, num_envs=8, backend="torch"):
    """Return the expected rewards of random actions, over two automatic resets."""
    envs = UserVectorEnv(simulator, num_envs=num_envs, horizon=3, expected_reward=True, caution=1.0, backend=backend)
    assert envs.episode_batch.executor.uses_onnx == (backend == "auto")
    envs.action_space.seed(0)
    envs.reset(seed=0)
    return np.stack([envs.step(envs.action_space.sample())[1] for _ in range(9)])


def start_episodes(simulator, **options):
    episode_batch = EpisodeBatch(simulator, size=50, user_split="test", horizon=30, **options)
    episode_batch.reset(np.random.default_rng(0), users=np.arange(50), logged=np.full(50, 20))
    return episode_batch


def sample_items(simulator, seed):
    return np.random.default_rng(seed).integers(1, len(simulator.fitted.vocabulary), (1, 50))


def test_basis_follows_the_log(world_name, simulator):
    expected_basis = {"private": "assumption", "private_explored": "random"}[world_name]
    assert simulator.fitted.selection.evidence.basis == expected_basis


def test_predict_corrects_only_the_events_that_are_marked_random(world_name, simulator):
    log = get_private_log(world_name).select_users(np.arange(40), np.full(40, 30))
    is_random = np.arange(log.events) % 2 == 0
    items = np.random.default_rng(0).integers(len(log.item_ids), size=log.events, dtype=np.int32)
    log = replace(log, item=np.where(is_random, items, log.item), is_random=is_random)
    uncorrected = np.array(remove_correction(simulator).predict(log)["p_click"])
    corrected = np.array(simulator.predict(log)["p_click"])
    np.testing.assert_allclose(corrected[~is_random], uncorrected[~is_random], atol=1e-5)
    assert corrected[is_random].mean() < uncorrected[is_random].mean() - 0.03
    np.testing.assert_array_equal(simulator.predict(replace(log, is_random=None))["p_click"], uncorrected)


def test_only_forced_items_outside_the_logged_prefix_are_corrected(simulator):
    def predict_clicks(simulator, items, **options):
        return start_episodes(simulator, **options).step(items).probabilities[:, -1]

    uncorrected_simulator = remove_correction(simulator)
    items = sample_items(simulator, seed=0)
    uncorrected = predict_clicks(uncorrected_simulator, items)
    assert predict_clicks(simulator, items).mean() < uncorrected.mean() - 0.03
    np.testing.assert_array_equal(predict_clicks(simulator, items, forced=False), uncorrected)

    initial_states = simulator.initial_states
    first_events = initial_states.offsets[:50]
    is_chosen = ~np.isin(first_events, initial_states.random_events)
    logged_items = initial_states.item[None, first_events]
    np.testing.assert_allclose(
        predict_clicks(simulator, logged_items)[..., is_chosen],
        predict_clicks(uncorrected_simulator, logged_items)[..., is_chosen],
        atol=1e-5,
    )


def test_policy_cannot_raise_exposure_within_an_episode(simulator):
    items = sample_items(simulator, seed=0)
    episode_batch = start_episodes(simulator)
    initial_query = episode_batch.compute_logging_query()
    initial_mills_ratios = episode_batch.step(items).selection_features[MILLS_FEATURE - 1]
    for _ in range(10):
        result = episode_batch.step(items)
    assert initial_mills_ratios.mean() > 0.5
    assert not np.allclose(episode_batch.compute_logging_query(), initial_query, atol=1e-3)
    np.testing.assert_array_equal(result.selection_features[MILLS_FEATURE - 1], initial_mills_ratios)


def test_reset_slots_replaces_only_their_logging_queries(simulator):
    episode_batch = start_episodes(simulator)
    expected = episode_batch.compute_logging_query()
    episode_batch.step(sample_items(simulator, seed=0))
    slots = np.array([3, 7])
    episode_batch.reset_slots(slots)
    expected[:, slots] = episode_batch.compute_logging_query()[:, slots]
    np.testing.assert_allclose(episode_batch.logging_query, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("num_envs", [8, 1100])
def test_onnx_runtime_matches_torch(simulator, num_envs):
    np.testing.assert_allclose(run_steps(simulator, num_envs, "auto"), run_steps(simulator, num_envs), atol=1e-4)


@pytest.mark.parametrize("shape", ["slates", "leaving"])
def test_random_events_correct_a_simulator_of_slates_or_sessions(shape):
    log = get_log(shape)
    is_random = np.random.default_rng(0).permutation(log.events) < 400
    # No marked event has a positive, so the correction must lower the reward.
    log = replace(log, is_random=is_random, feedback=np.where(is_random, 0, log.feedback).astype(np.int8))
    simulator = recsimu.fit(log, members=2, passes=1)
    np.testing.assert_allclose(run_steps(simulator, backend="auto"), run_steps(simulator), atol=1e-4)
    policies = {"popular": create_policy("popular", simulator)}
    [corrected], [uncorrected] = (
        recsimu.evaluate(variant, policies, episodes=40, horizon=5).to_pylist()
        for variant in (simulator, remove_correction(simulator))
    )
    assert corrected["low"] < corrected["reward_per_step"] < 0.95 * uncorrected["reward_per_step"]


@pytest.mark.parametrize(("world_name", "kind"), [("private", "greedy"), ("private_explored", "dqn")], scope="module")
def test_exported_graph_matches_recommend(simulator, kind, tmp_path):
    policy = create_policy(kind, simulator)
    histories = build_histories(simulator)[:6]
    expected = policy.recommend(histories, k=5)
    assert create_policy(kind, remove_correction(simulator)).recommend(histories, k=5) != expected

    export(policy, tmp_path / "served", k=5)
    server = load_example("serve_onnx").Server(tmp_path / "served")
    assert [server.recommend(history) for history in histories] == expected
    policy.save(tmp_path / "policy")
    assert recsimu.load_policy(tmp_path / "policy").recommend(histories, k=5) == expected


def test_saving_and_pickling_keep_the_selection_and_error_models(simulator, tmp_path):
    simulator.save(tmp_path)
    fitted = simulator.fitted
    assert fitted.error_model != type(fitted.error_model)()
    for restored in (recsimu.load_simulator(tmp_path), pickle.loads(pickle.dumps(simulator))):
        assert restored.fitted.error_model == fitted.error_model
        assert restored.fitted.selection.evidence == fitted.selection.evidence
        np.testing.assert_equal(restored.fitted.selection.to_arrays(), fitted.selection.to_arrays())
        np.testing.assert_array_equal(restored.initial_states.random_events, simulator.initial_states.random_events)
        np.testing.assert_array_equal(run_steps(restored), run_steps(simulator))
