"""`parallel_map`, and the resources that its tasks request."""

import os
import signal

import numpy as np
import pytest

from recsimu.errors import InputError
from recsimu.registry import Registry
from recsimu.runtime import ClusterResources, get_node_address, parallel_map

REGISTRY_KIND = "parallel_map test entry"


@pytest.mark.parametrize("in_process", [False, True])
def test_results_are_in_job_order(ray_running, in_process):
    callback_arguments = []
    results = parallel_map(
        lambda values, index: int(values[index]),
        jobs=[2, 0, 1],
        shared=np.arange(5, 8),
        in_process=in_process,
        on_result=lambda *arguments: callback_arguments.append(arguments),
    )
    assert results == [(value, get_node_address()) for value in (7, 5, 6)]
    assert sorted(callback_arguments) == sorted(results)


def test_job_is_retried_after_its_process_is_killed(ray_running, tmp_path):
    def kill_first_attempt(marker_file, job):
        if not marker_file.exists():
            marker_file.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return job

    assert parallel_map(kill_first_attempt, ["done"], tmp_path / "killed") == [("done", get_node_address())]


def test_input_error_in_a_job_keeps_its_message(ray_running):
    def raise_input_error(shared, job):
        raise InputError("No such column.")

    with pytest.raises(InputError, match=r"^No such column\.$"):
        parallel_map(raise_input_error, [0], None)


def test_registry_entries_arrive_before_shared_is_unpickled(ray_running):
    class LookupOnUnpickle:
        def __reduce__(self):
            return lambda: Registry(REGISTRY_KIND).get_entry("answer"), ()

    Registry(REGISTRY_KIND).add_entry("answer", 42)
    assert parallel_map(lambda shared, job: shared, [0], LookupOnUnpickle()) == [(42, get_node_address())]


@pytest.mark.parametrize(
    ("cpus", "gpus", "device", "expected_fraction", "expected_slot_count"),
    [
        (8, 0, "auto", 0, 8),
        (8, 2, "cpu", 0, 8),
        (8, 2, "auto", 1 / 4, 8),
        (64, 1, "cuda", 1 / 8, 8),
        (2, 4, "auto", 1, 2),
    ],
)
def test_gpus_are_divided_among_the_cpus(cpus, gpus, device, expected_fraction, expected_slot_count):
    cluster = ClusterResources(cpus, gpus, nodes=1)
    assert cluster.get_gpu_fraction(device) == expected_fraction
    assert cluster.count_task_slots(expected_fraction) == expected_slot_count
