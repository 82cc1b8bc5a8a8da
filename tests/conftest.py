import os
import signal

import pytest

import recsimu
from recsimu.runtime import ray_session
from recsimu.runtime.threads import configure_process_threads
from recsimu.worlds.catalog import WORLDS

# The command line makes the same call. tests/runtime/test_threads.py covers host programs, which do not.
configure_process_threads()
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A shell starts background jobs with SIGINT ignored. Some tests send SIGINT to subprocesses, which would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def ray_running():
    with ray_session():
        yield


@pytest.fixture(scope="session")
def world():
    return WORLDS["shop"](seed=0, items=100)


@pytest.fixture(scope="session")
def log(world):
    return world.log(400, steps=60)


@pytest.fixture(scope="session")
def simulator(log):
    return recsimu.fit(log, members=2, passes=6)
