"""The scripts in examples/. tests/policies covers serve_onnx.py."""

import gymnasium
import numpy as np
import pytest
from scripts import ROOT, load_example
from simulators import build_histories, write_run

import recsimu
import tune
from recsimu.app.cli.custom_policies import load_custom_policies
from recsimu.data.schema import ReadOptions


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory, log, simulator):
    return write_run(tmp_path_factory.mktemp("examples"), log, simulator)


def get_rewards(table):
    return dict(zip(table["policy"].to_pylist(), table["reward_per_step"].to_pylist(), strict=True))


def evaluate_reward(simulator, policy):
    return get_rewards(recsimu.evaluate(simulator, {"policy": policy}))["policy"]


def record_results(monkeypatch, module, name):
    """Return a list that receives the result of every later call to the function `name` of `module`."""
    function = getattr(module, name)
    results = []

    def call_and_record(*arguments, **options):
        results.append(function(*arguments, **options))
        return results[-1]

    monkeypatch.setattr(module, name, call_and_record)
    return results


def test_custom_policy_is_evaluated_with_the_saved_policies(run_directory, simulator):
    example = load_example("your_recommender")
    rewards = get_rewards(example.main(run_directory))
    assert set(rewards) == {"ours", "dqn", "ddpg", "greedy", "popular", "logger"}
    assert rewards["ours"] == pytest.approx(evaluate_reward(simulator, example.ours))
    assert rewards["ours"] < max(rewards.values())


def test_custom_policy_loads_from_its_command_line_reference(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    policy = load_custom_policies(["ours=examples.your_recommender:ours"], ReadOptions())["ours"]
    assert policy.recommend([[("i50", "click"), ("i60", "skip")]], k=2) == [["i50", "i0"]]


def test_stable_baselines_policy_serves_the_trained_models_actions(run_directory, simulator, monkeypatch):
    example = load_example("sb3_ppo")
    policies = record_results(monkeypatch, example, "AsPolicy")
    rewards = get_rewards(example.main(run_directory, steps=512))
    (policy,) = policies
    assert policy.model.num_timesteps == 512
    assert rewards["ppo"] == pytest.approx(evaluate_reward(simulator, policy))

    histories = build_histories(simulator)
    observations = simulator.observer.observe(simulator.fitted.vocabulary.encode(histories)).state.T.numpy()
    actions, _ = policy.model.predict(observations, deterministic=True)
    assert policy.recommend(histories) == [[simulator.item_ids[action]] for action in actions]


@pytest.mark.usefixtures("ray_running")
def test_stock_ppo_starts_at_the_return_of_a_random_policy(run_directory, simulator):
    envs = gymnasium.make_vec("recsimu/User-v0", 256, simulator=simulator, action="embedding")
    envs.action_space.seed(0)
    envs.reset(seed=0)
    random_return = sum(envs.step(envs.action_space.sample())[1].mean() for _ in range(50))

    returns = load_example("rllib_ppo").main(run_directory / "simulator", iterations=2, batch=512)
    assert len(returns) == 2
    # Each iteration completes only about ten episodes.
    assert np.mean(returns) == pytest.approx(random_return, rel=0.35)


@pytest.mark.usefixtures("ray_running")
def test_ray_program_returns_the_reward_of_the_saved_policy(run_directory, tmp_path, monkeypatch):
    search_results = record_results(monkeypatch, tune, "search")
    reward = load_example("own_ray_program").main(
        log=run_directory.parent / "events.csv",
        out=tmp_path,
        trials=2,
        iterations=1,
        settings=recsimu.Settings(members=2, passes=1, rounds=4),
    )
    (result,) = search_results
    assert reward == pytest.approx(evaluate_reward(result.simulator, recsimu.load_policy(tmp_path)), abs=1e-3)


@pytest.mark.usefixtures("ray_running")
def test_pretrained_agent_outperforms_stock_dqn_in_a_live_system():
    click_rates = load_example("go_live").main(users=400, iterations=3, live_steps=600, members=2, passes=3)
    assert click_rates["pretrained"] > 2 * click_rates["from nothing"]
