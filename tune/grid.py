"""A fixed list of jobs as Ray Tune trials, with one result file for each job."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ray.tune
from ray.exceptions import RayTaskError

from recsimu.runtime import MAX_RETRIES, ray_session
from recsimu.storage.atomic import write_file_atomically
from tune.runner import DriverCallback, SharedDataTrainable, get_max_concurrent_trials, read_trial_error, run_experiment


def run_grid[Job](
    work: Callable[[Job], bytes],
    jobs: Mapping[str, Job],
    directory: Path,
    *,
    device: str = "cpu",
    on_result: Callable[[str], None] | None = None,
) -> dict[str, bytes]:
    """Return `work(job)` for each job, by name. `work` may hold data: it is put in the object store once.

    Each result is written to `directory / name` as it arrives, and then `on_result(name)` is called. A job whose file
    exists is skipped. An exception in `work` ends the grid. A job whose worker dies is retried `MAX_RETRIES` times.
    """
    directory.mkdir(parents=True, exist_ok=True)

    def get_pending_jobs() -> dict[str, Job]:
        return {name: job for name, job in jobs.items() if not (directory / name).exists()}

    for _ in range(1 + MAX_RETRIES):
        if pending_jobs := get_pending_jobs():
            with ray_session():
                _run_grid_trials(work, pending_jobs, ResultWriter(directory, on_result), device)
    if failed_jobs := list(get_pending_jobs().values()):
        raise RuntimeError(f"The worker for {failed_jobs[0]} died {1 + MAX_RETRIES} times. It may be out of memory.")
    return {name: (directory / name).read_bytes() for name in jobs}


class GridTrainable(SharedDataTrainable):
    def step(self) -> dict[str, Any]:
        work, jobs = self.shared_data
        return {"content": work(jobs[self.config["job"]]), "done": True}


class ResultWriter(DriverCallback):
    def __init__(self, directory: Path, on_result: Callable[[str], None] | None) -> None:
        super().__init__()
        self.directory = directory
        self.on_result = on_result

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        with self.capture_error():
            name = trial.config["job"]
            write_file_atomically(self.directory / name, trial.last_result.pop("content"))
            if self.on_result:
                self.on_result(name)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        with self.capture_error():
            error = read_trial_error(trial)
            if isinstance(error, RayTaskError):
                raise error.cause from error


def _run_grid_trials[Job](
    work: Callable[[Job], bytes], jobs: dict[str, Job], result_writer: ResultWriter, device: str
) -> None:
    run_experiment(
        GridTrainable,
        shared_data=(work, jobs),
        callback=result_writer,
        device=device,
        config={"job": ray.tune.grid_search(list(jobs))},
        max_concurrent_trials=max(get_max_concurrent_trials(device), 1),
    )
