"""Local rounds and the averaging of their weight changes, with all workers in one process."""

import numpy as np
import pytest

import rllib_agents
from rllib_agents.runner import ArrayRunner
from rllib_agents.worker import RoundReport, RoundRequest, Worker, average_weight_changes, run_remote_round


@pytest.fixture
def create_runner(ray_running, simulator):
    rllib_agents.register_env(simulator, "worker")

    def create(worker_index, **training):
        config = rllib_agents.DQNConfig().environment("worker").debugging(seed=0).training(**training)
        return ArrayRunner(config=config.env_runners(num_envs_per_env_runner=8), worker_index=worker_index)

    return create


def create_weights(runner):
    return runner.config.build_learner(spaces=runner.get_spaces()).get_weight_vector()


def create_request(weights, merged_round_count=0, worker_count=2):
    return RoundRequest(weights, 0, worker_count, np.full(3, merged_round_count))


def test_stale_changes_get_less_weight():
    def create_report(change, round_index):
        return RoundReport(np.array([change]), round_index, 0, 1, {}, [])

    assert average_weight_changes([create_report(1.0, 20), create_report(4.0, 17)], 20) == pytest.approx([2.5])
    assert average_weight_changes([create_report(1.0, 20), create_report(6.0, 8)], 20) == pytest.approx([2.0])


@pytest.mark.parametrize("is_merged", [False, True])
def test_round_starts_from_the_shared_weights_plus_its_own_unmerged_change(create_runner, is_merged):
    runner = create_runner(1)
    weights = create_weights(runner)
    first_report = run_remote_round(runner, create_request(weights))
    second_report = run_remote_round(runner, create_request(2 * weights, merged_round_count=int(is_merged)))
    assert np.abs(first_report.weight_change).max() > 1e-3
    expected = 2 * weights + (0 if is_merged else first_report.weight_change) + second_report.weight_change
    np.testing.assert_allclose(runner.worker.learner.get_weight_vector(), expected, atol=1e-6)


def test_workers_sample_different_episodes(create_runner):
    runners = [create_runner(index) for index in (1, 1, 2)]
    request = create_request(create_weights(runners[0]))
    first, same, other = (run_remote_round(runner, request).weight_change for runner in runners)
    np.testing.assert_array_equal(first, same)
    assert not np.allclose(first, other)


@pytest.mark.parametrize(("worker_count", "expected_scale"), [(1, 1), (4, 2), (32, 4)])
def test_step_size_grows_with_the_root_of_the_worker_count(create_runner, worker_count, expected_scale):
    """The round has one gradient step, and Adam's first step has the size of the learning rate."""
    runner = create_runner(0, lr=0.01)
    worker = Worker(runner, runner.config.build_learner(spaces=runner.get_spaces()))
    report = worker.run_round(create_request(worker.learner.get_weight_vector(), worker_count=worker_count))
    assert np.abs(report.weight_change).max() == pytest.approx(0.01 * expected_scale, rel=1e-3)
