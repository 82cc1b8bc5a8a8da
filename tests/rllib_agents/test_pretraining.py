"""Resource allocation and progress metrics for any RLlib algorithm."""

import math

import pytest
from ray.rllib.algorithms.ppo import PPOConfig

from recsimu.runtime import ClusterResources
from rllib_agents import DQNConfig
from rllib_agents.pretraining import SamplingProgress
from rllib_agents.resources import configure_resources


@pytest.mark.parametrize(
    ("cluster", "step_count", "options", "expected"),
    [
        (ClusterResources(cpus=1, gpus=0, nodes=1), 200_000, {}, (0, 0, 0)),
        (ClusterResources(cpus=2, gpus=0, nodes=1), 200_000, {}, (1, 0, 0)),
        (ClusterResources(cpus=2, gpus=0, nodes=1), 10_000, {}, (0, 0, 0)),
        (ClusterResources(cpus=64, gpus=1, nodes=1), 400_000, {}, (4, 0, 0)),
        (ClusterResources(cpus=32, gpus=0, nodes=4), 10**7, {}, (31, 0, 0)),
        (ClusterResources(cpus=32, gpus=2, nodes=4), 10**7, {}, (15, 1 / 8, 0)),
        (ClusterResources(cpus=32, gpus=2, nodes=4), 10**7, {"device": "cpu"}, (31, 0, 0)),
        (ClusterResources(cpus=4, gpus=1, nodes=1), 10**7, {"device": "cuda"}, (3, 1 / 4, 1)),
        (ClusterResources(cpus=2, gpus=0, nodes=1), 10**7, {"runner_count": 0}, (0, 0, 0)),
        (ClusterResources(cpus=2, gpus=0, nodes=1), 10_000, {"runner_count": 3, "learner_count": 40}, (40, 0, 0)),
    ],
)
def test_worker_count_follows_the_cluster_unless_it_is_requested(cluster, step_count, options, expected):
    config = configure_resources(DQNConfig(), cluster, step_count, **options)
    assert (config.num_env_runners, config.num_gpus_per_env_runner, config.num_gpus_per_learner) == expected
    assert config.num_learners == 0


@pytest.mark.parametrize(
    ("cluster", "options", "expected"),
    [
        (ClusterResources(cpus=32, gpus=0, nodes=4), {}, (25, 6, 0)),
        (ClusterResources(cpus=32, gpus=2, nodes=4), {}, (29, 2, 1)),
        (ClusterResources(cpus=4, gpus=1, nodes=1), {"device": "cuda"}, (3, 0, 1)),
        (ClusterResources(cpus=4, gpus=0, nodes=1), {"runner_count": 9, "learner_count": 2}, (2, 2, 0)),
    ],
)
def test_stock_algorithm_fits_into_the_present_cluster(cluster, options, expected):
    config = configure_resources(PPOConfig(), cluster, 10**7, **options)
    assert (config.num_env_runners, config.num_learners, config.num_gpus_per_learner) == expected


def test_automatic_fragment_length_counts_as_one_train_batch():
    config = PPOConfig().training(train_batch_size_per_learner=4000)
    assert configure_resources(config, ClusterResources(cpus=64, gpus=0, nodes=1), 200_000).num_env_runners == 3


@pytest.mark.parametrize(
    ("metrics", "expected"),
    [
        ({"steps_by_node": {"a": 3.0, "b": math.nan, "c": 4.0}, "reward_sum": 2.5}, (7, 2.5)),
        ({"steps_by_node": {"a": math.nan}, "reward_sum": math.nan}, (0, 0.0)),
        ({}, (0, 0.0)),
    ],
)
def test_progress_ignores_nodes_without_samples(metrics, expected):
    progress = SamplingProgress.from_result({"env_runners": metrics})
    assert (progress.step_count, progress.reward_sum) == expected
