"""Agents train without breaking a rule: recsimu's own, and the masked algorithms of other libraries."""

import gymnasium
import pytest
from rule_checker import StepRecorder
from simulators import get_simulator

from recsimu import Cap, Rules


@pytest.fixture
def recorder(monkeypatch):
    return StepRecorder(monkeypatch)


def build_rules(simulator):
    """Some item is always eligible under these rules."""
    categories = {"genre": {item: str(index % 10) for index, item in enumerate(simulator.item_ids)}}
    caps = [Cap("genre", 2, window=8), Cap("genre", 1)]
    return Rules(allowed=simulator.item_ids[13:], repeat_after=10, caps=caps, categories=categories)


@pytest.mark.usefixtures("ray_running")
@pytest.mark.parametrize(("config_name", "log_type"), [("DQNConfig", "slates"), ("DDPGConfig", "repeats")])
def test_an_agent_trains_under_the_rules_and_keeps_them(config_name, log_type, recorder):
    import rllib_agents

    simulator = get_simulator(log_type)
    rules = build_rules(simulator)
    rllib_agents.register_env(simulator, "ruled", rules=rules, backend="torch", horizon=8)
    config = getattr(rllib_agents, config_name)().environment("ruled").debugging(seed=0)
    algorithm = config.env_runners(num_envs_per_env_runner=8).training(epsilon=0.5).build_algo()
    algorithm.train()
    assert algorithm.as_policy().rules == rules
    algorithm.stop()
    assert recorder.given_count > 100 and recorder.violation_count == 0


def test_candidate_actions_obey_the_rules(recorder):
    from rllib_agents.candidate_env import CandidateVectorEnv

    simulator = get_simulator("slates")
    rules = build_rules(simulator)
    envs = CandidateVectorEnv(
        gymnasium.make_vec("recsimu/User-v0", 4, simulator=simulator, rules=rules, backend="torch")
    )
    envs.action_space.seed(0)
    envs.reset(seed=0)
    for _ in range(6):
        envs.step(envs.action_space.sample())
    assert (recorder.given_count, recorder.violation_count) == (96, 0)


def test_maskable_ppo_uses_the_mask(recorder):
    from sb3_contrib import MaskablePPO

    simulator = get_simulator("repeats")
    env = gymnasium.make("recsimu/User-v0", simulator=simulator, rules=build_rules(simulator), backend="torch")
    MaskablePPO("MlpPolicy", env, n_steps=64, n_epochs=1, seed=0, device="cpu").learn(64)
    assert (recorder.given_count, recorder.violation_count) == (64, 0)


@pytest.mark.usefixtures("ray_running")
def test_the_masking_module_of_rllib_uses_the_mask(recorder):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec
    from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

    import rllib_agents

    simulator = get_simulator("repeats")
    rllib_agents.register_env(simulator, "masked", rules=build_rules(simulator), action_mask=True, backend="torch")
    config = PPOConfig().environment("masked", disable_env_checking=True).debugging(seed=0)
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=8, gym_env_vectorize_mode="vector_entry_point")
    config.training(train_batch_size_per_learner=128, minibatch_size=64, num_epochs=1)
    algorithm = config.rl_module(rl_module_spec=RLModuleSpec(module_class=ActionMaskingTorchRLModule)).build_algo()
    algorithm.train()
    algorithm.stop()
    assert recorder.given_count >= 128 and recorder.violation_count == 0
