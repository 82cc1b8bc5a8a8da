"""The CUDA path agrees with the CPU path. These tests are skipped without a GPU."""

from typing import NamedTuple

import gymnasium
import numpy as np
import pytest
import torch

import recsimu
import rllib_agents
from recsimu.policies.registry import AGENTS, get_agent_names, get_policy_class, get_policy_names
from recsimu.worlds.catalog import WORLDS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


class DevicePair(NamedTuple):
    """A log, and one simulator that was fitted on it with CUDA, loaded on each device."""

    log: recsimu.Log
    cpu: recsimu.Simulator
    cuda: recsimu.Simulator


@pytest.fixture(scope="module", params=["shop", "leaving", "slates", "choice", "video", "private_explored", "paper"])
def device_pair(request, tmp_path_factory):
    is_paper = request.param == "paper"
    directory = tmp_path_factory.mktemp("cuda") / "simulator"
    log = WORLDS["shop" if is_paper else request.param](seed=0, items=100).log(300, steps=40)
    recsimu.fit(log, device="cuda", paper=is_paper, passes=4).save(directory)
    return DevicePair(log, cpu=recsimu.load_simulator(directory), cuda=recsimu.load_simulator(directory, "cuda"))


def test_predictions_match_across_devices(device_pair):
    log, cpu, cuda = device_pair
    assert cuda.observer.item_embeddings.is_cuda
    np.testing.assert_allclose(cuda.predict_proba(log), cpu.predict_proba(log), atol=2e-3)


@pytest.mark.parametrize("options", [{}, {"action": "embedding"}, {"caution": 1.0, "expected_reward": True}])
def test_env_rewards_match_across_devices(device_pair, options):
    def compute_mean_reward(simulator):
        envs = gymnasium.make_vec("recsimu/User-v0", 256, simulator=simulator, horizon=8, **options)
        envs.action_space.seed(0)
        envs.reset(seed=0)
        return np.mean([envs.step(envs.action_space.sample())[1] for _ in range(20)])

    assert compute_mean_reward(device_pair.cuda) == pytest.approx(compute_mean_reward(device_pair.cpu), abs=0.02)


@pytest.mark.parametrize("kind", get_policy_names())
def test_policy_values_match_across_devices(device_pair, kind):
    def evaluate_policy(simulator):
        torch.manual_seed(0)
        policy_class = get_policy_class(kind)
        policy = policy_class.from_weights(simulator.fitted, policy_class(simulator.fitted).get_weights())
        (recommendations,) = policy.recommend([[(simulator.item_ids[0], "click")]], k=3)
        assert len(set(recommendations)) == 3
        return recsimu.evaluate(simulator, {kind: policy}, horizon=10)["reward_per_step"][0].as_py()

    assert evaluate_policy(device_pair.cuda) == pytest.approx(evaluate_policy(device_pair.cpu), rel=0.1)


def test_sample_on_cuda_returns_every_user(device_pair):
    assert len(recsimu.sample(device_pair.cuda, users=20, steps=5)["user_id"].unique()) == 20


def test_training_loss_matches_across_devices(log):
    def compute_log_loss(device):
        probabilities = recsimu.fit(log, device=device).predict_proba(log)
        return -np.log(probabilities[np.arange(log.events), log.feedback]).mean()

    assert compute_log_loss("cuda") == pytest.approx(compute_log_loss("cpu"), abs=0.01)


def test_rules_and_exploration_match_across_devices(device_pair):
    ids = device_pair.cpu.item_ids
    rules = recsimu.Rules(
        allowed=ids[5:],
        repeat_after=10,
        caps=[recsimu.Cap("genre", 2)],
        categories={"genre": {item: [str(index % 7)] for index, item in enumerate(ids)}},
    )

    def serve_request(simulator):
        policy = get_policy_class("popular")(simulator.fitted).with_rules(rules)
        (slate,) = policy.recommend_with_scores([[(ids[9], "click")]], k=5, exploration_rate=0.5, seed=0)
        return [(item, pytest.approx(propensity)) for item, _, propensity, _ in slate]

    assert serve_request(device_pair.cuda) == serve_request(device_pair.cpu)


@pytest.mark.parametrize("agent", get_agent_names())
def test_agents_learn_as_well_on_cuda(agent, simulator, ray_running):
    def compute_trained_value(gpu_count):
        rllib_agents.register_env(simulator)
        config = AGENTS[agent].create_config().environment("recsimu").debugging(seed=0)
        algorithm = config.learners(num_gpus_per_learner=gpu_count).build_algo()
        try:
            for _ in range(12):
                algorithm.train()
            assert algorithm.env_runner.fitted.rewards.is_cuda == bool(gpu_count)
            policy = algorithm.as_policy()
        finally:
            algorithm.stop()
        return recsimu.evaluate(simulator, {agent: policy.with_bundle(simulator.fitted)})["reward_per_step"][0].as_py()

    assert compute_trained_value(gpu_count=1) == pytest.approx(compute_trained_value(gpu_count=0), rel=0.1)
