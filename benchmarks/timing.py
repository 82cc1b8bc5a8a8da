"""Wall-clock measurement. A workload is a function that does some work and returns its step or example count."""

import statistics
import time

TRIAL_COUNT = 7
MIN_CALL_COUNT = 3
SINGLE_THREAD_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
"""The numerical libraries read these variables when they are imported."""


def time_call(function, *arguments, **keywords):
    """Return the result of one call, and its duration in seconds."""
    start_time = time.perf_counter()
    result = function(*arguments, **keywords)
    return result, time.perf_counter() - start_time


def measure_rate(workload, seconds, warm_up=True):
    """Return the units of work per second, over at least `seconds`. With `warm_up`, the first call is not timed."""
    if warm_up:
        workload()
    start_time = time.perf_counter()
    unit_count = 0
    while not unit_count or time.perf_counter() - start_time < seconds:
        unit_count += workload()
    return unit_count / (time.perf_counter() - start_time)


def measure_interleaved_rates(workloads, seconds):
    """Return each workload's median rate. The trials are interleaved, because a shared machine's speed drifts."""
    for workload in workloads:
        measure_rate(workload, seconds / 4)
    trials = [
        [measure_rate(workload, seconds / TRIAL_COUNT, warm_up=False) for workload in workloads]
        for _ in range(TRIAL_COUNT)
    ]
    return [statistics.median(rates) for rates in zip(*trials, strict=True)]


def measure_duration(function, seconds=0.0):
    """Return the median seconds per call after a warm-up call, over at least `seconds` and `MIN_CALL_COUNT` calls."""
    function()
    start_time = time.perf_counter()
    durations = []
    while len(durations) < MIN_CALL_COUNT or time.perf_counter() - start_time < seconds:
        _, duration = time_call(function)
        durations.append(duration)
    return statistics.median(durations)
