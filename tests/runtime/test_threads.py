"""Thread counts in a host program, in the command line's process and in Ray's workers."""

import importlib
import os
import subprocess
import sys

import gymnasium
import pytest
import torch
from simulators import get_simulator
from threadpoolctl import ThreadpoolController, threadpool_limits

from recsimu.runtime import parallel_map
from recsimu.runtime.threads import get_thread_environment, get_thread_limit, limit_threads
from recsimu.simulation.episode_batch import EpisodeBatch

HOST_THREAD_COUNT = 3


def get_thread_counts():
    blas_pools = ThreadpoolController().select(user_api="blas").info()
    return {torch.get_num_threads(), *(pool["num_threads"] for pool in blas_pools)}


def record_thread_counts(function, thread_counts):
    def record_and_call(*args):
        thread_counts.append(get_thread_counts())
        return function(*args)

    return record_and_call


@pytest.fixture
def host_program(monkeypatch):
    """A process that chose its own thread counts before calling recsimu."""
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    # SciPy has a separate BLAS. If it were loaded later, it would take its thread count from the environment.
    importlib.import_module("scipy.linalg")
    original_count = torch.get_num_threads()
    with threadpool_limits(HOST_THREAD_COUNT, user_api="blas"):
        torch.set_num_threads(HOST_THREAD_COUNT)
        yield
        torch.set_num_threads(original_count)


@pytest.mark.parametrize(("value", "expected"), [("4", 4), ("4,2", 4), (" 2 ", 2), ("", 1), ("0", 1), ("many", 1)])
def test_limit_follows_omp_num_threads(monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_thread_limit() == expected


def test_counts_are_lowered_in_nested_blocks_and_restored_after_an_exception(host_program):
    with pytest.raises(KeyError), limit_threads():
        with limit_threads():
            assert get_thread_counts() == {1}
        assert get_thread_counts() == {1}
        raise KeyError
    assert get_thread_counts() == {HOST_THREAD_COUNT}


@pytest.mark.parametrize(("value", "expected"), [("2", 2), ("8", HOST_THREAD_COUNT)])
def test_explicit_limit_is_used_and_never_raises_a_count(host_program, monkeypatch, value, expected):
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    with limit_threads():
        assert get_thread_counts() == {expected}


def test_explicit_wait_policy_is_kept(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "ACTIVE")
    assert get_thread_environment()["OMP_WAIT_POLICY"] == "ACTIVE"


def test_environment_resets_and_steps_on_one_thread(host_program, monkeypatch):
    with limit_threads():
        env = gymnasium.make("recsimu/User-v0", simulator=get_simulator("repeats"))
    thread_counts = []
    for name in ("reset", "step"):
        monkeypatch.setattr(EpisodeBatch, name, record_thread_counts(getattr(EpisodeBatch, name), thread_counts))
    env.reset(seed=0)
    env.step(0)
    assert thread_counts == [{1}, {1}]
    assert get_thread_counts() == {HOST_THREAD_COUNT}


def test_command_line_limits_libraries_that_load_before_and_after_it_starts():
    program = """
import os, sys
from recsimu.app.cli import main

try:
    main()
finally:
    import scipy.linalg, threadpoolctl, torch
    counts = {torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())}
    print(counts, os.environ["OMP_WAIT_POLICY"], file=sys.stderr)
"""
    thread_variables = {"OMP_NUM_THREADS", *get_thread_environment()}
    environment = {name: value for name, value in os.environ.items() if name not in thread_variables}
    result = subprocess.run([sys.executable, "-c", program, "--help"], env=environment, capture_output=True, text=True)
    assert result.stderr.strip() == "{1} PASSIVE"


def test_ray_workers_keep_the_drivers_niceness(ray_running):
    [(niceness, _)] = parallel_map(lambda shared, job: os.nice(0), [0], None)
    assert niceness == os.nice(0)
