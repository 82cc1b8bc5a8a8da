"""A parallel map over Ray tasks."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from typing import Any

from recsimu.registry import RegistrySnapshot
from recsimu.runtime.cluster import get_cluster_resources, get_node_address
from recsimu.runtime.connection import ray_session

MAX_RETRIES = 3
"""How many times work is restarted after its process or its node fails."""


def parallel_map[Shared, Job, Result](
    function: Callable[[Shared, Job], Result],
    jobs: Sequence[Job],
    shared: Shared,
    *,
    device: str = "cpu",
    in_process: bool = False,
    on_result: Callable[[Result, str], None] | None = None,
) -> list[tuple[Result, str]]:
    """Run `function(shared, job)` on one CPU per job. Return `(result, node_address)` pairs in the order of `jobs`.

    Args:
        function: Runs in a worker that has this process's registered models, features and agents.
        jobs: One argument per task.
        shared: Sent once to each node. Its NumPy arrays arrive read-only.
        device: Unless it is "cpu", each job also requests a fraction of a GPU, if the cluster has one.
        in_process: Run the jobs sequentially in this process, without starting Ray.
        on_result: Called with `(result, node_address)` when a job completes.
    """
    if in_process:
        completed_jobs = _run_local_jobs(function, jobs, shared)
    else:
        completed_jobs = _run_remote_jobs(function, jobs, shared, device)
    results = {}
    with closing(completed_jobs):
        for index, (result, node_address) in completed_jobs:
            results[index] = result, node_address
            if on_result:
                on_result(result, node_address)
    return [results[index] for index in range(len(jobs))]


def map_over_cluster(function: Callable[[Any, Any], Any], jobs: Sequence[Any], shared: Any) -> list[Any]:
    """The `ParallelMap` of Ray tasks."""
    return [result for result, _ in parallel_map(function, jobs, shared)]


def _run_local_jobs[Shared, Job, Result](
    function: Callable[[Shared, Job], Result], jobs: Sequence[Job], shared: Shared
) -> Generator[tuple[int, tuple[Result, str]]]:
    for index, job in enumerate(jobs):
        yield index, (function(shared, job), get_node_address())


def _run_remote_jobs[Shared, Job, Result](
    function: Callable[[Shared, Job], Result], jobs: Sequence[Job], shared: Shared, device: str
) -> Generator[tuple[int, tuple[Result, str]]]:
    """Yield each job's index with its `(result, node_address)`, in the order of completion."""
    import ray

    with ray_session():
        task = ray.remote(_run_task).options(
            num_cpus=1,
            num_gpus=get_cluster_resources().get_gpu_fraction(device),
            max_retries=MAX_RETRIES,
            scheduling_strategy="SPREAD",
        )
        # The snapshot is first, because unpickling the other values can look up registered names.
        context_ref = ray.put((RegistrySnapshot(), function, shared))
        pending_indices = {task.remote(context_ref, job): index for index, job in enumerate(jobs)}
        try:
            while pending_indices:
                (result_ref,), _ = ray.wait(list(pending_indices))
                yield pending_indices.pop(result_ref), ray.get(result_ref)
        except ray.exceptions.RayTaskError as error:
            # Ray's wrapper adds a traceback to the message, which an InputError must not have.
            raise error.cause from error
        finally:
            for result_ref in pending_indices:
                ray.cancel(result_ref, force=True)


def _run_task[Shared, Job, Result](
    context: tuple[RegistrySnapshot, Callable[[Shared, Job], Result], Shared], job: Job
) -> tuple[Result, str]:
    _, function, shared = context
    return function(shared, job), get_node_address()
