"""An agent's training in a Ray task: polling it, and continuing after its process has died."""

import os
import time
from contextlib import closing, nullcontext

import pytest

from recsimu.app.pipeline.agent_trainer import TrainingUpdate
from recsimu.app.pipeline.training_task import TrainingTask
from recsimu.errors import InputError

POLL_TIMEOUT_SECONDS = 120


def run_polled_task(on_remote_checkpoint):
    """Poll a task that ends with step 2, and return its last update. Its checkpoints are their step counts."""
    driver_pid = os.getpid()

    class CountingTrainer:
        checkpoint = 0

        def iterate_updates(self, build_context=None):
            if os.getpid() != driver_pid:
                yield TrainingUpdate(1, "", checkpoint=1)
                on_remote_checkpoint()
            yield TrainingUpdate(2, f"started at {self.checkpoint}")

    with closing(TrainingTask(CountingTrainer())) as task:
        deadline = time.monotonic() + POLL_TIMEOUT_SECONDS
        while task.poll_checkpoint() != 1:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        for _ in range(10):
            time.sleep(0.1)
            assert task.poll_checkpoint() is None
        return list(task.iterate_updates(nullcontext))[-1]


def test_polling_keeps_the_last_update(ray_running):
    assert run_polled_task(lambda: None) == TrainingUpdate(2, "started at 0")


def test_training_continues_from_the_checkpoint_after_a_crash(ray_running):
    assert run_polled_task(lambda: (time.sleep(0.5), os._exit(1))) == TrainingUpdate(2, "started at 1")


def test_polling_keeps_the_error_of_the_task(ray_running):
    def raise_error():
        raise InputError("lr is invalid.")

    with pytest.raises(InputError, match=r"^lr is invalid\.$"):
        run_polled_task(raise_error)
