"""ONNX Runtime must give torch's results, and must not run code or weights that have since changed."""

import pickle
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from simulators import get_simulator

from recsimu.models.discriminator import GatedDiscriminator
from recsimu.simulation import executor
from recsimu.simulation.env import UserVectorEnv


def copy_simulator(log_type):
    return pickle.loads(pickle.dumps(get_simulator(log_type)))


def run_steps(envs, step_count=6):
    """Return the observations, rewards and termination flags of all steps as one array."""
    envs.action_space.seed(0)
    envs.reset(seed=0)
    steps = [envs.step(envs.action_space.sample())[:3] for _ in range(step_count)]
    return np.concatenate([array.ravel() for step in steps for array in step])


@pytest.mark.parametrize("num_envs", [1, 300])
@pytest.mark.parametrize("log_type", ["repeats", "no repeats", "leaving", "slates"])
def test_onnx_runtime_matches_torch(log_type, num_envs):
    options = {"num_envs": num_envs, "horizon": 4, "expected_reward": True, "caution": 1.0}
    onnx_envs = UserVectorEnv(get_simulator(log_type), **options)
    torch_envs = UserVectorEnv(get_simulator(log_type), backend="torch", **options)
    assert onnx_envs.episode_batch.executor.uses_onnx
    assert not torch_envs.episode_batch.executor.uses_onnx
    np.testing.assert_allclose(run_steps(onnx_envs), run_steps(torch_envs), atol=1e-4)


@pytest.mark.parametrize("max_constant_bytes", [0, executor.MAX_CONSTANT_BYTES], ids=["inputs", "constants"])
def test_changed_weights_take_effect_at_the_next_reset(max_constant_bytes, monkeypatch):
    monkeypatch.setattr(executor, "MAX_CONSTANT_BYTES", max_constant_bytes)
    simulator = copy_simulator("repeats")
    envs = UserVectorEnv(simulator, num_envs=4, expected_reward=True)
    before = run_steps(envs)
    with torch.no_grad():
        simulator.fitted.model.discriminator.scale_item_effects(0.0)
    after = run_steps(envs)
    expected = run_steps(UserVectorEnv(simulator, num_envs=4, expected_reward=True, backend="torch"))
    assert abs(after - before).max() > 0.01
    np.testing.assert_allclose(after, expected, atol=1e-4)


def test_a_subclass_of_the_default_model_runs_on_torch():
    class SwitchableDiscriminator(GatedDiscriminator):
        forced_class = 0

        def predict_proba(self, encoded, candidates, slot=None):
            probabilities = torch.zeros_like(super().predict_proba(encoded, candidates, slot))
            probabilities[:, self.forced_class] = 1
            return probabilities

    simulator = copy_simulator("repeats")
    simulator.fitted.model.discriminator.__class__ = SwitchableDiscriminator
    envs = UserVectorEnv(simulator, num_envs=2)
    envs.reset(seed=0)
    for feedback in (0, 1):
        SwitchableDiscriminator.forced_class = feedback
        assert envs.step([3, 4])[4]["feedback"].tolist() == [feedback, feedback]


def test_envs_of_one_simulator_share_a_graph(monkeypatch):
    trace_spy = Mock(wraps=executor.trace_to_onnx)
    monkeypatch.setattr(executor, "trace_to_onnx", trace_spy)
    simulator = copy_simulator("repeats")
    for _ in range(2):
        run_steps(UserVectorEnv(simulator, num_envs=2, horizon=2))
    assert trace_spy.call_count == 1
