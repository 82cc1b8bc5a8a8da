"""The behavior that is specific to DQN and DDPG. test_contract.py covers what they share with other agents."""

import os
import signal
import tarfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.core import DEFAULT_MODULE_ID
from scripts import ROOT

import recsimu
import rllib_agents
from recsimu.policies.networks import LOGIT_SCALE
from recsimu.policies.registry import AGENTS
from rllib_agents.learner import select_next_slate

ENV_NAME = "shop"
TIMEOUT_SECONDS = 180
STORED_CRITIC_KEYS = [
    "state.weight",
    "state.bias",
    "item.weight",
    "head.1.weight",
    "head.1.bias",
    "head.3.weight",
    "head.3.bias",
]


@pytest.fixture(scope="module")
def env_name(ray_running, simulator):
    rllib_agents.register_env(simulator, ENV_NAME)
    return ENV_NAME


@contextmanager
def open_algorithm(config):
    algorithm = config.build_algo()
    try:
        yield algorithm
    finally:
        algorithm.stop()


def get_learner(algorithm):
    return algorithm.worker.learner


def sample_batch(algorithm, size):
    replay_buffer = algorithm.worker.replay_buffer
    replay_buffer.add_rows(algorithm.env_runner.sample())
    return replay_buffer.sample(size)


def set_constant_residual(critic, residual):
    """Make Q(s, item) equal the item's predicted reward plus `residual`."""
    torch.nn.init.zeros_(critic.head[-1].weight)
    torch.nn.init.constant_(critic.head[-1].bias, residual)


def test_next_slate_has_the_highest_unmasked_q_values():
    batch = {
        "slate": torch.zeros(1, 2, 1),
        "next_state": None,
        "next_candidates": torch.tensor([[[1.0], [9.0], [3.0], [2.0]]]),
        "next_candidate_mask": torch.tensor([[True, False, True, True]]),
    }
    assert select_next_slate(lambda state, features: features[..., 0], batch).tolist() == [[[3.0], [2.0]]]


def test_target_network_moves_towards_the_network_by_tau(env_name):
    with open_algorithm(rllib_agents.DDPGConfig().environment(env_name).training(tau=0.25)) as algorithm:
        learner = get_learner(algorithm)
        critic = learner.agent_module.network.critics[1]
        target_critic = learner.agent_module.target.critics[1]
        set_constant_residual(critic, 10.0)
        set_constant_residual(target_critic, 2.0)
        learner.update_target_network()
    assert (critic.head[-1].bias.item(), target_critic.head[-1].bias.item()) == (10.0, 4.0)


@pytest.mark.parametrize(
    ("agent", "target_residuals", "loss_name"), [("dqn", [2.0], "q_loss"), ("ddpg", [5.0, 2.0], "critic_loss")]
)
def test_td_loss_bootstraps_from_the_lowest_target_network(env_name, agent, target_residuals, loss_name):
    with open_algorithm(AGENTS[agent].create_config().environment(env_name)) as algorithm:
        learner = get_learner(algorithm)
        module = learner.agent_module
        critics = getattr(module.network, "critics", [module.network])
        target_critics = getattr(module.target, "critics", [module.target])
        for critic, target_critic, residual in zip(critics, target_critics, target_residuals, strict=True):
            set_constant_residual(critic, 0.5)
            set_constant_residual(target_critic, residual)
        if agent == "ddpg":
            set_constant_residual(module.target.actor.scorer, 0.0)
            # The online actor differs, so only the target actor gives the expected loss.
            torch.nn.init.normal_(module.network.actor.scorer.candidate_layer.weight)
        batch = sample_batch(algorithm, 64)
        losses = learner.train_minibatch(batch)

    next_rewards = batch["next_candidates"][..., 0].masked_fill(~batch["next_candidate_mask"], -torch.inf)
    next_reward = next_rewards.amax(1)
    if agent == "ddpg":
        next_reward = ((LOGIT_SCALE * next_rewards).softmax(1) * batch["next_candidates"][..., 0]).sum(1)
    target_q_values = batch["reward"] + batch["discount"] * (next_reward + 2.0)
    q_values = batch["slate"][:, 0, 0] + 0.5
    expected_loss = len(critics) * (q_values - target_q_values).square().mean()
    assert losses[loss_name].item() == pytest.approx(expected_loss.item(), rel=1e-5)


def test_non_finite_gradients_skip_the_optimizer_step(env_name):
    with open_algorithm(rllib_agents.DQNConfig().environment(env_name)) as algorithm:
        initial_weights = algorithm.as_policy().get_weights()
        batch = sample_batch(algorithm, 8)
        batch["reward"][0] = torch.nan
        get_learner(algorithm).train_minibatch(batch)
        np.testing.assert_equal(algorithm.as_policy().get_weights(), initial_weights)


def test_grad_clip_limits_the_gradients(env_name):
    config = rllib_agents.DQNConfig().environment(env_name).training(grad_clip=1e-4, grad_clip_by="value")
    with open_algorithm(config) as algorithm:
        algorithm.train()
        parameters = get_learner(algorithm).agent_module.network.parameters()
        assert max(parameter.grad.abs().max().item() for parameter in parameters) == pytest.approx(1e-4)


def test_fragment_uses_the_configured_n_step_and_gamma(env_name):
    config = rllib_agents.DQNConfig().environment(env_name).training(n_step=2, gamma=0.5)
    with open_algorithm(config.env_runners(num_envs_per_env_runner=2, rollout_fragment_length=3)) as algorithm:
        fragment = algorithm.env_runner.sample()
    assert fragment["n_step_length"].tolist() == [2, 2, 1, 0] * 2
    assert fragment["discount"].tolist() == [0.25, 0.25, 0.5, 0.0] * 2


def test_model_config_sets_the_saved_network_sizes(env_name, tmp_path):
    config = rllib_agents.DDPGConfig().environment(env_name).rl_module(model_config={"hidden_dims": [8, 6, 4]})
    with open_algorithm(config) as algorithm:
        algorithm.train()
        policy = algorithm.as_policy()
    policy.save(tmp_path / "policy")
    loaded = recsimu.load_policy(tmp_path / "policy")
    assert loaded.get_config()["hidden_dims"] == [8, 6, 4]
    assert loaded.get_weights()["agent.critics.1.head.3.weight"].shape == (4, 6)
    np.testing.assert_equal(loaded.get_weights(), policy.get_weights())


@pytest.mark.parametrize(
    ("agent", "prefixes"), [("dqn", [""]), ("ddpg", ["actor.preference.", "critics.0.", "critics.1."])]
)
def test_stored_array_keys_are_those_of_format_1(simulator, agent, prefixes):
    expected_keys = [f"agent.{prefix}{key}" for prefix in prefixes for key in STORED_CRITIC_KEYS]
    assert list(AGENTS[agent].policy_class(simulator.fitted).get_weights()) == expected_keys


@pytest.mark.parametrize("agent", ["dqn", "ddpg"])
def test_released_checkpoint_restores_weights_and_optimizer_state(ray_running, agent, tmp_path):
    with tarfile.open(ROOT / "tests/fixtures/format_1.tar.xz") as archive:
        archive.extractall(tmp_path)
    run_directory = tmp_path / "runs/finished"
    rllib_agents.register_env(run_directory / "simulator")
    algorithm = Algorithm.from_checkpoint(str(run_directory / "checkpoints" / agent))
    try:
        expected_weights = recsimu.load_policy(run_directory / "policies" / agent).get_weights()
        np.testing.assert_equal(algorithm.as_policy().get_weights(), expected_weights)
        learner = get_learner(algorithm)
        for _ in range(2):
            for _, optimizer in learner.get_optimizers_for_module(DEFAULT_MODULE_ID):
                for parameter in optimizer.param_groups[0]["params"]:
                    state = optimizer.state[parameter]
                    assert state["exp_avg"].shape == parameter.shape
                    # An iteration takes 34 gradient steps, and the checkpoint has one iteration.
                    assert state["step"] == 34 * algorithm.iteration
            algorithm.train()
    finally:
        algorithm.stop()


def test_checkpoint_has_no_simulator_and_rebuilds_the_algorithm(env_name, tmp_path):
    with open_algorithm(rllib_agents.DQNConfig().environment(env_name)) as algorithm:
        algorithm.train()
        algorithm.save_to_path(tmp_path)
        expected_weights = algorithm.as_policy().get_weights()
    assert Path.home() / "ray_results" not in Path(algorithm.logdir).parents
    assert not Path(algorithm.logdir).exists()

    content = b"".join(file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    for forbidden_name in (b"ObjectRef", b"object_ref", b"recsimu.simulation"):
        assert forbidden_name not in content
    restored = Algorithm.from_checkpoint(str(tmp_path))
    try:
        np.testing.assert_equal(restored.as_policy().get_weights(), expected_weights)
        assert restored.train()["training_iteration"] == 2
    finally:
        restored.stop()


def call_remote_runners(algorithm, function):
    """Return the healthy runners' results. An actor runs its calls in order, so all earlier requests are complete."""
    return algorithm.env_runner_group.foreach_env_runner(function, local_env_runner=False)


def train_until(algorithm, condition):
    """Every iteration must sample, whatever the remote workers do."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert algorithm.train()["env_runners"]["num_env_steps_sampled"] > 0
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_remote_worker_contributes_and_may_stall_or_die(env_name, tmp_path):
    resume_file = tmp_path / "resume"

    def wait_for_resume_file(runner):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not resume_file.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return resume_file.exists()

    # A learner is a worker. The fragments are short, because the driver trains while it waits.
    config = rllib_agents.DQNConfig().environment(env_name).learners(num_learners=1)
    with open_algorithm(config.env_runners(num_envs_per_env_runner=16)) as algorithm:
        group = algorithm.env_runner_group
        (first_pid,) = call_remote_runners(algorithm, lambda _: os.getpid())
        train_until(algorithm, lambda: algorithm.merged_round_counts[1] >= 3)

        group.foreach_env_runner_async(wait_for_resume_file, tag="stall")
        last_iteration = algorithm.iteration + 5
        train_until(algorithm, lambda: algorithm.iteration == last_iteration)
        resume_file.touch()
        assert group.fetch_ready_async_reqs(tags="stall", timeout_seconds=None) == [(1, True)]

        os.kill(first_pid, signal.SIGKILL)
        # A new process counts its rounds from 1 again.
        train_until(algorithm, lambda: algorithm.merged_round_counts[1] < 3)
        train_until(algorithm, lambda: algorithm.merged_round_counts[1] >= 3)


def test_worker_that_the_cluster_cannot_schedule_does_not_block_training(env_name):
    config = rllib_agents.DQNConfig().environment(env_name).env_runners(num_env_runners=1, num_cpus_per_env_runner=999)
    with open_algorithm(config) as algorithm:
        assert algorithm.train()["env_runners"]["num_env_steps_sampled"] == 256 * 17


@pytest.mark.parametrize(
    ("options", "env_config", "expected"),
    [
        ({}, {}, (1.0, True)),
        ({"caution": 0, "expected_reward": False}, {}, (0.0, False)),
        ({"caution": 0}, {"caution": 1.0}, (1.0, True)),
    ],
)
def test_env_config_overrides_registered_options_which_override_defaults(
    ray_running, simulator, options, env_config, expected
):
    rllib_agents.register_env(simulator, "precedence", **options)
    with open_algorithm(rllib_agents.DQNConfig().environment("precedence", env_config=env_config)) as algorithm:
        vector_env = algorithm.env_runner.env.unwrapped
    assert (vector_env.caution, vector_env.expected_reward) == expected
