"""The one call of Ray Tune's loop, for the search and for the paper's grid.

Results return in the trials' reports and the driver stores them, so the nodes need no shared file system.
"""

import logging
import math
import os
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray.tune
from ray import cloudpickle

from recsimu.registry import RegistrySnapshot
from recsimu.runtime import get_cluster_resources

OVERSUBSCRIPTION_FACTOR = 1.25
"""Trials per task slot. The excess trials are pending, which makes an autoscaler add nodes."""
# The driver's files replace Tune's logs and snapshots, and `get_max_concurrent_trials` its limit on pending trials.
TUNE_ENVIRONMENT = {
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1000000",
    "TUNE_MAX_PENDING_TRIALS_PG": "1000000",
}


class SharedDataTrainable(ray.tune.Trainable):
    """A trainable whose actor receives `shared_data` once and is reused for several trials."""

    def setup(self, config: dict[str, Any], payload: tuple[RegistrySnapshot, Any]) -> None:
        _, self.shared_data = payload
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        return True


class DriverCallback(ray.tune.Callback, ray.tune.Stopper):
    """A callback that stops the experiment at its first error, which `run_experiment` then raises.

    Tune treats an exception in a callback as a failure of the trial and continues. Subclasses therefore wrap their
    hooks in `capture_error`.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        """The `Stopper` hook for a single trial."""
        return False

    def __getstate__(self) -> dict[str, Any]:
        """Tune pickles its stopper into a snapshot that is never read, and a user's callback may not be picklable."""
        return {}

    def stop_all(self) -> bool:
        return self.error is not None

    @contextmanager
    def capture_error(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = self.error or error


def read_trial_error(trial: Any) -> BaseException | None:
    """Return the exception that ended `trial`. It is a `RayTaskError` if the trainable raised it."""
    if not trial.pickled_error_file:
        return None
    return cloudpickle.loads(Path(trial.pickled_error_file).read_bytes())


def get_max_concurrent_trials(device: str) -> int:
    """Return the limit for the cluster's current nodes."""
    cluster = get_cluster_resources()
    slot_count = cluster.count_task_slots(cluster.get_gpu_fraction(device))
    return math.floor(OVERSUBSCRIPTION_FACTOR * slot_count)


def run_experiment(
    trainable_class: type[SharedDataTrainable],
    shared_data: Any,
    callback: DriverCallback,
    device: str,
    **tune_options: Any,
) -> None:
    """Run trials on one CPU each, and on a fraction of a GPU if `device` and the cluster allow it.

    `shared_data` is put in the object store once. `tune_options` are passed to `ray.tune.run`.
    """
    # Tune unpickles separate parameters in no fixed order, and `shared_data` may need the registries.
    payload = (RegistrySnapshot(), shared_data)
    with (
        tempfile.TemporaryDirectory() as storage_path,
        patch.dict(os.environ, TUNE_ENVIRONMENT),
        # This logger would warn about every result file that TUNE_ENVIRONMENT disables.
        patch.object(logging.getLogger("ray.tune.analysis.experiment_analysis"), "disabled", True),
        _defer_keyboard_interrupt(callback),
    ):
        ray.tune.run(
            ray.tune.with_parameters(trainable_class, payload=payload),
            callbacks=[callback],
            stop=callback,
            resources_per_trial={"cpu": 1, "gpu": get_cluster_resources().get_gpu_fraction(device)},
            reuse_actors=True,
            raise_on_failed_trial=False,
            storage_path=storage_path,
            trial_dirname_creator=lambda trial: trial.trial_id,
            verbose=0,
            **tune_options,
        )
    if callback.error:
        raise callback.error


@contextmanager
def _defer_keyboard_interrupt(callback: DriverCallback) -> Iterator[None]:
    """Store the first SIGINT as the error of `callback`, so that Tune releases its workers before it is raised."""
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not has_default_handler or threading.current_thread() is not threading.main_thread():
        yield
        return

    def handle_interrupt(*_: object) -> None:
        callback.error = KeyboardInterrupt()
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, handle_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
