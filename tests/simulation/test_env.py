import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from simulators import get_simulator

import recsimu
from recsimu.data.log import SESSION_ENDED
from recsimu.errors import InputError

LOG_TYPES = ["repeats", "no repeats", "leaving", "slates", "paper"]


def create_vector_env(simulator, size=32, seed=0, **options):
    envs = gymnasium.make_vec("recsimu/User-v0", num_envs=size, simulator=simulator, **options)
    envs.action_space.seed(seed)
    return envs, envs.reset(seed=seed)[0]


def get_logged_histories(envs):
    episode_batch = envs.unwrapped.episode_batch
    return episode_batch.initial_states.decode_histories(
        episode_batch.fitted.vocabulary, episode_batch.user, episode_batch.logged
    )


def recompute_observations(simulator, histories):
    return simulator.observer.observe(simulator.fitted.vocabulary.encode(histories)).state.T.numpy()


@pytest.mark.parametrize("action", ["item", "embedding"])
@pytest.mark.parametrize("log_type", LOG_TYPES)
def test_passes_the_gymnasium_env_checker(log_type, action):
    env = gymnasium.make("recsimu/User-v0", simulator=get_simulator(log_type), action=action)
    check_env(env.unwrapped)
    env.reset(seed=0)
    assert env.step(env.action_space.sample())[0] in env.observation_space


@pytest.mark.parametrize("action", ["item", "embedding"])
@pytest.mark.parametrize("log_type", LOG_TYPES)
def test_episodes_are_determined_by_the_seed(log_type, action):
    def run_steps(seed):
        envs, first = create_vector_env(get_simulator(log_type), 8, seed, horizon=4, action=action, caution=1.0)
        steps = [envs.step(envs.action_space.sample())[:4] for _ in range(12)]
        assert all(step[0] in envs.observation_space for step in steps)
        return np.concatenate([first.ravel(), *(array.ravel() for step in steps for array in step)])

    assert np.array_equal(run_steps(1), run_steps(1))
    assert not np.array_equal(run_steps(1), run_steps(2))


@pytest.mark.parametrize("log_type", ["repeats", "no repeats", "slates", "paper"])
def test_the_observation_equals_its_recomputation_from_the_history(log_type):
    simulator = get_simulator(log_type)
    ids = simulator.item_ids
    names = simulator.fitted.vocabulary.classes.names
    envs, observations = create_vector_env(simulator, 8, horizon=150)
    histories = get_logged_histories(envs)
    for step in range(150):
        if step % 37 < 2:
            np.testing.assert_allclose(observations, recompute_observations(simulator, histories), atol=2e-4)
        observations, _, _, _, info = envs.step(envs.action_space.sample())
        for history, items, feedback in zip(histories, info["item"], info["feedback"], strict=True):
            history += [
                (ids[item], names[class_index]) for item, class_index in zip(items.flat, feedback.flat, strict=True)
            ]


def test_the_observation_size_is_independent_of_n():
    short_window = get_simulator("paper")
    long_window = get_simulator("repeats")
    assert short_window.observer.n < long_window.observer.n
    assert create_vector_env(short_window)[1].shape == create_vector_env(long_window)[1].shape


def test_the_step_after_the_horizon_only_resets(simulator):
    envs, _ = create_vector_env(simulator, horizon=3)
    steps = [envs.step(envs.action_space.sample()) for _ in range(8)]
    assert [step[3].all() for step in steps] == [False, False, True, False] * 2
    assert not any(step[2].any() for step in steps)
    assert not steps[3][1].any()
    np.testing.assert_allclose(steps[7][0], recompute_observations(simulator, get_logged_histories(envs)), atol=2e-4)


def test_a_session_end_terminates_and_autoresets_on_the_next_step():
    simulator = get_simulator("leaving")
    envs, _ = create_vector_env(simulator, 64, horizon=1000)
    ended = np.zeros(64, bool)
    termination_count = 0
    for _ in range(40):
        observations, rewards, terminated, truncated, info = envs.step(envs.action_space.sample())
        assert not (rewards[ended].any() or terminated[ended].any() or truncated.any())
        assert np.array_equal(info["_feedback"], ~ended)
        np.testing.assert_allclose(
            observations[ended], recompute_observations(simulator, get_logged_histories(envs))[ended], atol=2e-4
        )
        ended = terminated
        termination_count += terminated.sum()
    logged_rate = np.mean(simulator.initial_states.session_ended == SESSION_ENDED)
    # Each termination is followed by a step that only resets.
    assert termination_count / (64 * 40 - termination_count) == pytest.approx(logged_rate, rel=0.5)


@pytest.mark.parametrize(("log_type", "has_repeats"), [("repeats", True), ("no repeats", False)])
def test_a_repeat_gets_the_lowest_class_only_if_the_log_has_no_repeats(log_type, has_repeats):
    simulator = get_simulator(log_type)
    assert simulator.fitted.log_statistics.has_repeats == has_repeats
    envs, _ = create_vector_env(simulator, 200)
    actions = envs.action_space.sample()
    logged = np.array([simulator.item_ids.index(history[0][0]) for history in get_logged_histories(envs)])
    first, repeated, previously_logged = (envs.step(items)[4]["feedback"] for items in (actions, actions, logged))
    assert first.any()
    assert repeated.any() == previously_logged.any() == has_repeats


def test_embedding_actions_follow_the_repeat_rule():
    simulator = get_simulator("no repeats")
    envs, _ = create_vector_env(simulator, 8, action="embedding")
    actions = envs.action_space.sample()
    histories = get_logged_histories(envs)
    shown = np.stack([envs.step(actions)[4]["item"] for _ in range(20)], 1)
    for history, items in zip(histories, shown, strict=True):
        assert len({simulator.item_ids[item] for item in items} - {item for item, _ in history}) == 20


def test_a_slate_reward_sums_its_items_and_duplicates_get_the_lowest_class():
    simulator = get_simulator("slates")
    envs, _ = create_vector_env(simulator, 200)
    assert envs.single_action_space.shape == (4,)
    _, rewards, _, _, info = envs.step(np.tile([1, 2, 1, 3], (200, 1)))
    assert info["feedback"].any(0).tolist() == [True, True, False, True]
    assert np.array_equal(rewards, np.array(simulator.fitted.vocabulary.classes.rewards)[info["feedback"]].sum(1))


def test_expected_reward_is_unbiased_and_caution_lowers_it(simulator):
    def collect_rewards(**options):
        envs, _ = create_vector_env(simulator, 2000, **options)
        return np.stack([envs.step(envs.action_space.sample())[1] for _ in range(5)])

    sampled = collect_rewards()
    expected = collect_rewards(expected_reward=True)
    penalized = collect_rewards(expected_reward=True, caution=1.0)
    assert expected.mean() == pytest.approx(sampled.mean(), abs=0.02)
    assert expected.std() < sampled.std()
    assert penalized.mean() < expected.mean()


def test_train_and_test_users_are_disjoint(simulator):
    train, test = (
        set(create_vector_env(simulator, 500, users=split)[0].unwrapped.episode_batch.user)
        for split in ("train", "test")
    )
    assert len(test) > 50 and not train & test


def test_a_loaded_simulator_reproduces_the_episodes(simulator, tmp_path):
    simulator.save(tmp_path)
    original, loaded = (create_vector_env(source)[0] for source in (simulator, str(tmp_path)))
    for _ in range(5):
        actions = original.action_space.sample()
        assert np.array_equal(original.step(actions)[0], loaded.step(actions)[0])


@pytest.mark.parametrize("options", [{"action": "slate"}, {"users": "all"}, {"horizon": 0}, {"backend": "onnx"}])
def test_an_invalid_option_is_an_input_error(simulator, options):
    (name,) = options
    with pytest.raises(InputError, match=name):
        gymnasium.make("recsimu/User-v0", simulator=simulator, **options)


@pytest.mark.parametrize(
    ("action", "actions"),
    [
        ("item", [-1, 0]),
        ("item", [0, 10**6]),
        ("item", [0.5, 1]),
        ("item", [0]),
        ("embedding", [1.0]),
        ("embedding", [np.nan] * 24),
    ],
)
def test_an_invalid_action_is_an_input_error(simulator, action, actions):
    with pytest.raises(InputError, match="actions must"):
        create_vector_env(simulator, 2, action=action)[0].step(np.array(actions))


def test_live_env_observations_equal_the_encoded_history(simulator):
    history = [("i3", "click"), ("never seen", "skip")]

    class PurchasingEnv(recsimu.LiveEnv):
        def meet(self):
            return history

        def show(self, items):
            history.append((items[0], "purchase"))
            return ["purchase"], len(history) == 4, False

    env = PurchasingEnv(simulator)
    env.reset()
    assert env.step(5)[1:4] == (2.0, False, False)
    observation, _, terminated, _, _ = env.step(6)
    assert terminated and history[-1][0] == simulator.item_ids[6]
    np.testing.assert_allclose(observation, recompute_observations(simulator, [history])[0], atol=1e-5)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("log_type", ["repeats", "no repeats", "slates"])
def test_reset_mask_restarts_only_the_selected_users(log_type, seed):
    simulator = get_simulator(log_type)
    envs, _ = create_vector_env(simulator, 8, horizon=3)
    for _ in range(2):
        before = envs.step(envs.action_space.sample())[0]
    mask = np.arange(8) % 3 == 0
    after = envs.reset(seed=seed, options={"reset_mask": mask})[0]
    np.testing.assert_array_equal(after[~mask], before[~mask])
    np.testing.assert_allclose(
        after[mask], recompute_observations(simulator, get_logged_histories(envs))[mask], atol=1e-4
    )
    np.testing.assert_array_equal(envs.step(envs.action_space.sample())[3], ~mask)


def test_reset_mask_cancels_the_pending_autoreset():
    envs, _ = create_vector_env(get_simulator("repeats"), 4, horizon=1)
    envs.step(envs.action_space.sample())
    mask = np.array([True, False, False, True])
    envs.reset(options={"reset_mask": mask})
    np.testing.assert_array_equal(envs.step(envs.action_space.sample())[4]["_item"], mask)


def test_an_invalid_or_premature_reset_mask_is_rejected():
    envs = gymnasium.make_vec("recsimu/User-v0", num_envs=2, simulator=get_simulator("repeats"))
    for mask in ([0, 1], [True]):
        with pytest.raises(InputError, match=r"dtype bool and shape \(2,\)"):
            envs.reset(options={"reset_mask": mask})
    with pytest.raises(gymnasium.error.ResetNeeded):
        envs.reset(options={"reset_mask": [True, False]})


@pytest.mark.parametrize("make", [gymnasium.make, gymnasium.make_vec])
def test_render_mode_none_is_accepted(make):
    env = make("recsimu/User-v0", simulator=get_simulator("repeats"), render_mode=None)
    assert env.render_mode is None
    assert env.reset(seed=0)[0] in env.observation_space


def test_another_render_mode_is_rejected():
    with pytest.raises(InputError, match="render_mode must be None, not 'human'"):
        gymnasium.make_vec("recsimu/User-v0", simulator=get_simulator("repeats"), render_mode="human")
