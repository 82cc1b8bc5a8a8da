"""How many remote env runners and learners an algorithm gets, and which processes use a GPU."""

import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from recsimu.runtime import ClusterResources
from rllib_agents.off_policy import OffPolicyConfig

MIN_FRAGMENTS_PER_PROCESS = 16
"""Fewer fragments would neither amortize the startup of a process nor give an agent enough consecutive updates."""
RUNNERS_PER_LEARNER = 4


def configure_resources(
    config: AlgorithmConfig,
    cluster: ClusterResources,
    step_count: int,
    device: str = "auto",
    runner_count: int | None = None,
    learner_count: int | None = None,
) -> AlgorithmConfig:
    """Set the remote env runners and learners of `config` for sampling `step_count` steps on `cluster`, and return it.

    A count of None is chosen automatically. With a count of 0, the driver does that work. The driver uses a GPU only
    if `device` names one. With "auto", remote processes use the GPUs of a cluster that has several nodes.
    """
    # A fragment length of "auto" depends on the number of env runners.
    config.env_runners(num_env_runners=0)
    steps_per_fragment = config.num_envs_per_env_runner * config.get_rollout_fragment_length()
    max_process_count = max(step_count, 0) // (MIN_FRAGMENTS_PER_PROCESS * steps_per_fragment)
    if device == "auto" and cluster.nodes == 1:
        device = "cpu"
    config.learners(num_learners=0, num_gpus_per_learner=0)
    if device.startswith("cuda"):
        config.learners(num_gpus_per_learner=1, local_gpu_idx=torch.device(device).index or 0)

    if isinstance(config, OffPolicyConfig):
        requested_counts = [count for count in (runner_count, learner_count) if count is not None]
        gpu_fraction = cluster.get_gpu_fraction(device)
        # The driver is a worker too. A requested count may exceed the cluster, which then grows if it autoscales.
        automatic_count = max(min(max_process_count, cluster.count_task_slots(gpu_fraction)) - 1, 0)
        return config.env_runners(
            num_env_runners=max(requested_counts, default=automatic_count), num_gpus_per_env_runner=gpu_fraction
        )
    gpu_count = 0 if device == "cpu" else cluster.gpus
    return _configure_stock_algorithm(config, cluster, gpu_count, max_process_count, runner_count, learner_count)


def _configure_stock_algorithm(
    config: AlgorithmConfig,
    cluster: ClusterResources,
    gpu_count: int,
    max_runner_count: int,
    runner_count: int | None,
    learner_count: int | None,
) -> AlgorithmConfig:
    """RLlib's own algorithms wait for all their actors, so the counts are limited to the present cluster."""
    # One CPU is reserved for the driver.
    worker_cpu_count = max(cluster.cpus - 1, 0)
    if learner_count is None:
        learner_count = min(
            worker_cpu_count // (RUNNERS_PER_LEARNER + 1),
            max_runner_count // RUNNERS_PER_LEARNER,
            gpu_count or worker_cpu_count,
        )
        # Remote learners rendezvous on a port that is open on every interface, which a single-node run must not have.
        # A single remote CPU learner is no faster than the driver, and adds the transfer of each batch.
        if cluster.nodes == 1 or (learner_count == 1 and not gpu_count):
            learner_count = 0
    learner_count = min(learner_count, cluster.cpus)
    if learner_count:
        config.learners(
            num_learners=learner_count,
            num_cpus_per_learner=1,
            num_gpus_per_learner=1 if learner_count <= gpu_count else 0,
            local_gpu_idx=0,
        )

    if runner_count is None:
        runner_count = min(max_runner_count, max(worker_cpu_count - learner_count, 0))
    return config.env_runners(num_env_runners=min(runner_count, cluster.cpus - learner_count))
