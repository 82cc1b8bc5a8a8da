"""The context of one command on a run directory: its config, its time budget and its Ray session."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from recsimu.app.config import RunConfig
from recsimu.app.pipeline.budget import TimeBudget
from recsimu.app.pipeline.run_directory import RunDirectory
from recsimu.app.warning_output import redirect_library_warnings
from recsimu.data.rules import Rules
from recsimu.runtime import ray_session

RAY_LOG_FILE = "ray.log"
STARTUP_STAGE = "start-up"
"""The stage that counts imports, reading the log, and starting Ray and RLlib."""
DEFAULT_JOB_SIZES = {"trials": 16, "agent_steps": 200_000, "episodes": 400, "horizon": 50}
BUDGETED_JOB_SIZES = DEFAULT_JOB_SIZES | {"trials": 32, "agent_steps": 400_000}
STDERR_DESCRIPTOR = 2


@dataclass
class Job:
    run_directory: RunDirectory
    requested_config: RunConfig
    """The config of this command. That of the saved results is `run_directory.config`."""
    address: str | None
    time_budget: TimeBudget
    rules: Rules = field(default_factory=Rules)
    """The rules that a new simulator gets."""
    _session: ExitStack | None = None

    @property
    def seed(self) -> int:
        """The seed that was passed to this command, else the one in run.toml."""
        is_seed_set = "seed" in self.requested_config.simulator.model_fields_set
        config = self.requested_config if is_seed_set else self.run_directory.config
        return config.simulator.seed

    def resolve_size(self, name: str) -> int:
        """Return the `[job]` value that was passed to this command, else the one in run.toml, else the default."""
        defaults = BUDGETED_JOB_SIZES if self.time_budget.is_limited else DEFAULT_JOB_SIZES
        requested_size = getattr(self.requested_config.job, name)
        stored_size = getattr(self.run_directory.config.job, name)
        return requested_size or stored_size or defaults[name]

    def save_state(self, stage: str) -> None:
        """Add the time since the previous call to `stage`, then write state.json and push the directory."""
        seconds_by_stage = self.run_directory.state.seconds
        seconds_by_stage[stage] = round(seconds_by_stage.get(stage, 0.0) + self.time_budget.record_interval(), 2)
        self.run_directory.save_state()
        self.run_directory.push_changes()

    def ensure_ray(self) -> None:
        """Start or join Ray until `close`. Call it again after importing RLlib, which adds a handler to its logger."""
        if self._session is None:
            self._session = ExitStack()
            self._session.enter_context(ray_session(self.address, self.run_directory / RAY_LOG_FILE))
            self.save_state(STARTUP_STAGE)
        self._session.enter_context(redirect_library_warnings())

    @contextmanager
    def start_algorithm(self) -> Iterator[None]:
        """Build an RLlib algorithm in this block: its warnings go to ray.log, and its time counts as startup."""
        self.ensure_ray()
        # Ray's C++ core writes its warnings to the file descriptor.
        original_descriptor = os.dup(STDERR_DESCRIPTOR)
        try:
            with (self.run_directory / RAY_LOG_FILE).open("ab") as log_file:
                os.dup2(log_file.fileno(), STDERR_DESCRIPTOR)
                yield
        finally:
            os.dup2(original_descriptor, STDERR_DESCRIPTOR)
            os.close(original_descriptor)
        self.save_state(STARTUP_STAGE)

    def close(self) -> None:
        if self._session is not None:
            self._session.close()
