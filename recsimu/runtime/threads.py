"""Thread counts for torch and BLAS.

recsimu computes on one thread per process, unless `OMP_NUM_THREADS` allows more, and uses further cores through Ray.
Its tensors are small, so a second thread saves little time. It can cost a lot: OpenMP and OpenBLAS threads spin-wait
for each other after every operation, so one busy core stalls all of them for a scheduler time slice each time. The
count does not follow the load, because floating-point sums, and so the results for a seed, depend on it.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import pyarrow
from threadpoolctl import LibController, ThreadpoolController, threadpool_limits

RAY_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"
"""`ray job submit` sets this environment variable."""


def get_thread_limit() -> int:
    """Return the outermost level of `OMP_NUM_THREADS`, or 1 if that is not a positive integer."""
    value = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return max(int(value), 1) if value.isdecimal() else 1


def get_thread_environment() -> dict[str, str]:
    """Return the environment variables for a process that recsimu owns. Values that are already set take precedence."""
    thread_limit = str(get_thread_limit())
    defaults = {
        # torch reads this one too. OMP_NUM_THREADS would also shrink Arrow's pool, whose idle threads do not spin.
        "MKL_NUM_THREADS": thread_limit,
        "OPENBLAS_NUM_THREADS": thread_limit,
        "OMP_WAIT_POLICY": "PASSIVE",
        # The base-2 logarithm of the cycles for which an idle thread spins; 4 is the minimum.
        "OPENBLAS_THREAD_TIMEOUT": "4",
    }
    return {name: os.environ.get(name, default) for name, default in defaults.items()}


def configure_process_threads() -> None:
    """Apply the thread settings permanently, in a process that recsimu owns. Call it before importing torch."""
    os.environ.update(get_thread_environment())
    # Importing recsimu has already loaded NumPy's BLAS.
    threadpool_limits(get_thread_limit())
    if RAY_JOB_VARIABLE in os.environ:
        # A submitted job inherits OMP_NUM_THREADS=1 from a Ray actor, with which Arrow would read logs on one core.
        pyarrow.set_cpu_count(os.process_cpu_count() or 1)


@contextmanager
def limit_threads() -> Iterator[None]:
    """Lower torch's and BLAS's thread counts to `get_thread_limit()` for a block or a decorated function.

    It works after the libraries have been imported, and restores the host program's counts on exit. A count that is
    within the limit is not touched, so nested and concurrent calls never restore a lowered count.
    """
    thread_limit = get_thread_limit()
    lowered = [(pool, count) for pool in _find_thread_pools() if (count := pool.get_num_threads()) > thread_limit]
    try:
        for pool, _ in lowered:
            pool.set_num_threads(thread_limit)
        yield
    finally:
        for pool, count in lowered:
            pool.set_num_threads(count)


@cache
def _find_thread_pools() -> list[LibController]:
    """Return objects with `get_num_threads` and `set_num_threads`. Cached, because the scan takes milliseconds."""
    import scipy.linalg  # noqa: F401  (loads SciPy's own BLAS before the scan)
    import torch

    return [torch, *ThreadpoolController().select(user_api="blas").lib_controllers]
