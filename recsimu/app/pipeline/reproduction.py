"""`recsimu reproduce`: runs the paper's experiments on a log as Tune trials, and writes their tables and report."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel, ConfigDict, Field
from safetensors import SafetensorError

from recsimu.app.report.reproduction_report import Reproduction, render_reproduction
from recsimu.data.log import Log
from recsimu.errors import InputError
from recsimu.models.gan import resolve_device
from recsimu.models.registry import resolve_model_config
from recsimu.paper.experiments import TrainingResults, get_full_example_count, measure_cost, run_experiments
from recsimu.paper.models import TrainingSpec
from recsimu.paper.split import ExperimentSplit, split_log
from recsimu.paper.tables import TABLE_NAMES, Row, build_tables
from recsimu.paper.training import TrainingResult, run_and_serialize
from recsimu.runtime import get_cluster_resources, ray_session
from recsimu.settings import Settings
from recsimu.storage.atomic import check_replaceable, is_temporary_path, write_file_atomically
from recsimu.storage.resumable import ResumableDirectory, dump_resume_settings
from tune.devices import get_worker_settings
from tune.grid import run_grid
from tune.journal import compute_data_digest

STATE_FILE = "reproduce.json"
LOCK_FILE = "reproduce.lock"
REPORT_FILE = "report.html"
TRAININGS_DIRECTORY = "trainings"
OWNED_NAMES = {STATE_FILE, LOCK_FILE, REPORT_FILE, TRAININGS_DIRECTORY, *(f"{name}.parquet" for name in TABLE_NAMES)}

REPORT_RESERVE_SECONDS = 10.0
"""The part of the budget that is reserved for the bootstrap and the report."""
CPU_UTILIZATION = 0.9
"""The fraction of the time in which a core runs a trial. It is idle while the last trials of a stage finish."""
STAGE_COUNT = 2


class ReproductionState(BaseModel):
    """The content of reproduce.json, whose keys are the aliases."""

    model_config = ConfigDict(validate_by_name=True)

    format: Literal[1] = 1
    data_digest: str = Field(validation_alias="data", serialization_alias="data")
    settings: dict[str, Any]
    example_count: int | None = Field(default=None, validation_alias="examples", serialization_alias="examples")
    """The length of every training. It is stored because trainings of different lengths are not comparable."""


def run_reproduction(
    log: Log,
    output_directory: Path,
    settings: Settings,
    *,
    budget: float | None = None,
    address: str | None = None,
    print_status: Callable[[str], None] = print,
) -> None:
    """Run or resume the experiments in `output_directory`.

    Args:
        log: The events to train and test on.
        output_directory: A new or empty directory, or that of a reproduction with the same `log` and `settings`.
        settings: Those of the default model. Their `device`, `seed` and `passes` apply to every model.
        budget: Wall-clock seconds. It determines the training length once, and a resumed run keeps that length.
        address: The address of a Ray cluster.
        print_status: Receives each progress message.
    """
    deadline = math.inf if budget is None else time.monotonic() + budget
    if settings.paper:
        # The experiments always include the literal model, so "our default" keeps its own networks and settings.
        settings = Settings(seed=settings.seed, device=settings.device, passes=settings.passes)
    resolve_model_config(settings)
    if address is None:
        resolve_device(settings.device)
    directory = open_reproduction_directory(output_directory)
    new_state = ReproductionState(data_digest=compute_data_digest(log, None), settings=dump_resume_settings(settings))
    # Validate the inputs before the first write, so that an input error leaves the file system unchanged.
    _load_state(directory, new_state)
    split = split_log(log)

    with directory.acquire_lock():
        state = _load_state(directory, new_state)
        directory.write_state(state)
        with ExitStack() as exit_stack:
            runner = TrialRunner(
                split=split,
                settings=settings,
                directory=output_directory / TRAININGS_DIRECTORY,
                print_status=print_status,
                ensure_ray=lambda: exit_stack.enter_context(ray_session(address)),
            )
            if state.example_count is None:
                state.example_count = _choose_example_count(runner, deadline)
                directory.write_state(state)
                print_status(f"Every model trains on {state.example_count:,} examples.")
            else:
                print_status(
                    f"Resuming with {state.example_count:,} examples for every model. "
                    "Another length needs a new output directory."
                )
            plan, results = run_experiments(runner.run_specs, state.example_count, settings)
        tables = build_tables(split, plan, results)
        reproduction = Reproduction(
            log=log, split=split, settings=settings, example_count=state.example_count, tables=tables
        )
        _write_outputs(output_directory, reproduction)

    for row in reproduction.finding_verdicts:
        print_status(f"({row['finding']}) {row['claim']}: {row['verdict']}")
    print_status(f"Tables and plots: {output_directory / REPORT_FILE}")


def open_reproduction_directory(path: Path) -> ResumableDirectory[ReproductionState]:
    """Raise an `InputError` if `path` holds files that no reproduction wrote. This writes nothing."""
    temporary_names = {file.name for file in path.glob(".*") if is_temporary_path(file)}
    if (path / STATE_FILE).exists():
        check_replaceable(path, OWNED_NAMES | temporary_names, STATE_FILE)
    else:
        # A reproduction creates its lock file before its state file, and can be interrupted between the two.
        check_replaceable(path, {LOCK_FILE} | temporary_names, LOCK_FILE)
    return ResumableDirectory(
        path=path,
        job_kind="reproduction",
        state_class=ReproductionState,
        state_file_name=STATE_FILE,
        lock_file_name=LOCK_FILE,
    )


@dataclass(frozen=True)
class TrialRunner:
    """Runs training specs as Tune trials. Ray starts only if `directory` lacks the result of one of them."""

    split: ExperimentSplit
    settings: Settings
    directory: Path
    print_status: Callable[[str], None]
    ensure_ray: Callable[[], None]

    def run_specs(self, specs: list[TrainingSpec]) -> TrainingResults:
        # The longest windows start first, so that no long trial is left running alone at the end.
        specs_by_file = {f"{spec.key}.safetensors": spec for spec in sorted(specs, key=lambda spec: -spec.n)}
        pending_files = {name for name in specs_by_file if not (self.directory / name).exists()}

        def report_progress(file_name: str) -> None:
            pending_files.discard(file_name)
            spec = specs_by_file[file_name]
            finished_count = len(specs_by_file) - len(pending_files)
            self.print_status(f"{finished_count}/{len(specs_by_file)}  {spec.model}, seed {spec.seed}")

        if pending_files:
            self.ensure_ray()
        contents = run_grid(
            partial(run_and_serialize, self.split, get_worker_settings(self.settings)),
            specs_by_file,
            self.directory,
            device=self.settings.device,
            on_result=report_progress,
        )
        results = {specs_by_file[name]: self._decode_result(name, content) for name, content in contents.items()}
        return {spec: results[spec] for spec in specs}

    def _decode_result(self, file_name: str, content: bytes) -> TrainingResult:
        try:
            return TrainingResult.from_bytes(content)
        except SafetensorError, TypeError:
            raise InputError(
                f"{self.directory / file_name} is damaged. Delete it, and run the command again."
            ) from None


def _load_state(directory: ResumableDirectory[ReproductionState], new_state: ReproductionState) -> ReproductionState:
    """Return the stored state, or else `new_state`. Raise an `InputError` if their logs or settings differ."""
    stored_state = directory.read_state()
    if stored_state is None:
        return new_state
    directory.check_same_data(stored_state.data_digest, new_state.data_digest)
    directory.check_same_settings(stored_state.settings, new_state.settings)
    return stored_state


def _choose_example_count(runner: TrialRunner, deadline: float) -> int:
    """Return the full training length, or the longest with which all trainings are estimated to end by `deadline`."""
    full_example_count = get_full_example_count(runner.split.dataset, runner.settings)
    if deadline == math.inf:
        return full_example_count

    runner.print_status("Timing each model, to fit the budget.")
    runner.ensure_ray()
    start_time = time.monotonic()
    cost = measure_cost(runner.run_specs, runner.split.dataset, runner.settings)
    cluster = get_cluster_resources()
    slot_count = max(cluster.count_task_slots(cluster.get_gpu_fraction(runner.settings.device)), 1)
    effective_cores = CPU_UTILIZATION * slot_count
    # Each stage starts new workers, which takes as long as it did for the measurement.
    startup_seconds = max(time.monotonic() - start_time - cost.measurement_seconds / effective_cores, 0)
    reserved_seconds = REPORT_RESERVE_SECONDS + STAGE_COUNT * startup_seconds
    available_core_seconds = (deadline - time.monotonic() - reserved_seconds) * effective_cores

    example_count = min(cost.get_max_example_count(available_core_seconds), full_example_count)
    required_core_seconds = cost.estimate_seconds(example_count)
    if required_core_seconds > available_core_seconds:
        required_seconds = required_core_seconds / effective_cores + reserved_seconds
        runner.print_status(
            f"The budget is too small for even the shortest trainings, which take about {required_seconds:.0f} s more."
        )
    return example_count


def _write_outputs(output_directory: Path, reproduction: Reproduction) -> None:
    # Render every file before the first write, so that a rendering error replaces no result.
    contents: dict[str, str | bytes] = {
        f"{name}.parquet": _encode_parquet(rows) for name, rows in reproduction.tables.items()
    }
    contents[REPORT_FILE] = render_reproduction(reproduction)
    for file_name, content in contents.items():
        write_file_atomically(output_directory / file_name, content)


def _encode_parquet(rows: list[Row]) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue().to_pybytes()
