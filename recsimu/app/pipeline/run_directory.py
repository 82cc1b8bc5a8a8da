"""A run directory: its layout, its state, and the dependencies between its results.

A stage is complete when its result exists: simulator/, policies/AGENT/ or summary.json. One transaction writes the
result, updates state.json and run.toml, and removes the results that depended on the previous version.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict

from recsimu.app.config import RunConfig, load_config
from recsimu.data.guardrail import Guardrail
from recsimu.errors import InputError
from recsimu.hyperparameters import DEFAULT_HYPERPARAMETER_NAMES, HyperparameterValue
from recsimu.policies.registry import AGENTS, get_agent_names, get_policy_names
from recsimu.storage import artifacts, atomic
from recsimu.storage.remote import open_working_directory
from recsimu.storage.resumable import ResumableDirectory
from recsimu.storage.transaction import Transaction, begin_transaction, replay_redo_log

STATE_FILE = artifacts.RUN_STATE
LOCK_FILE = ".lock"
CONFIG_FILE = "run.toml"
SUMMARY_FILE = "summary.json"
REPORT_FILE = "report.html"
TRIALS_FILE = "trials.parquet"
SIMULATOR_DIRECTORY = "simulator"
SEARCH_DIRECTORY = "search"
CHECKPOINT_PROGRESS_FILE = "lesson.json"
PENDING_SUFFIX = ".pending"
MIN_GAIN_OVER_UNTRAINED = 0.01
"""Relative to the validation return. A smaller gain may only exploit the simulator's errors."""


class TrainingProgress(BaseModel):
    """The training progress of one agent."""

    seed: int
    steps: int = 0
    curve: list[tuple[int, float]] = []
    """Pairs of the total step count and the reward per step since the previous pair."""
    nodes: dict[str, int] = {}
    """The number of sampled steps by node address."""
    validation_curve: list[tuple[int, float]] = []
    """Pairs of the total step count and the validation return."""
    has_converged: bool = False
    """Whether the validation return has stopped improving."""
    hyperparameters: dict[str, HyperparameterValue] | None = None
    """The changes to the agent's config that a search selected. None without a search."""

    @property
    def best_steps(self) -> int:
        """The step count of the policy's weights: those with the highest validation return, or the untrained ones."""
        returns = dict(self.validation_curve)
        if 0 in returns:
            returns[0] += MIN_GAIN_OVER_UNTRAINED * abs(returns[0])
        return max(returns, key=returns.__getitem__, default=self.steps)


class GuardrailTraining(BaseModel):
    guardrails: list[Guardrail]
    """Against the log. Those against a control are converted."""
    reward_weights: tuple[float, ...]
    """The weight of each metric in the reward that the agents train on."""


class RunState(BaseModel):
    """The content of state.json."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    recsimu_run: Literal[1]
    """The format version."""
    data: str
    """The digest of the log and the item features."""
    propensities: str | None = None
    """The digest of the log's propensities. None in a run of release 0.1.0, whose simulator does not depend on them."""
    seconds: dict[str, float] = {}
    """The elapsed time by stage."""
    seed_noise: float | None = None
    fit_fraction: float = 1.0
    """The fraction of the planned passes that the time budget allowed the fit."""
    accuracy: dict[str, Any] = {}
    fidelity: dict[str, Any] = {}
    agents: dict[str, TrainingProgress] = {}
    doubly_robust: dict[str, Any] | None = None
    """A serialized `CrossCheck` of the saved policies, for `evaluate`, which has no log to compute it from."""
    replay: dict[str, Any] | None = None
    """A serialized `ReplayCheck`, likewise."""
    guardrail_training: GuardrailTraining | None = None

    def discard_estimates(self, *policy_names: str) -> None:
        """Remove these policies from every per-policy mapping in `doubly_robust` and `replay`."""
        for value in (*(self.doubly_robust or {}).values(), *(self.replay or {}).values()):
            if isinstance(value, dict):
                for name in policy_names:
                    value.pop(name, None)


class RunInputs(NamedTuple):
    """What a new run starts from."""

    data_digest: str
    propensity_digest: str
    config: RunConfig


@dataclass
class RunDirectory:
    """A locked run directory. `run_directory / name` is a path in it."""

    storage: ResumableDirectory[RunState]
    state: RunState
    config: RunConfig
    """The content of run.toml."""
    push_changes: Callable[[], None]

    @property
    def path(self) -> Path:
        return self.storage.path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    def get_policy_path(self, name: str) -> Path:
        return self.path / "policies" / name

    def get_checkpoint_path(self, agent: str) -> Path:
        return self.path / "checkpoints" / agent

    def get_pending_checkpoint(self, agent: str) -> Path:
        """Return the checkpoint path for training with a new seed, until its policy replaces the saved one."""
        return self.get_checkpoint_path(f"{agent}{PENDING_SUFFIX}")

    def save_state(self) -> None:
        self.storage.write_state(self.state)

    @contextmanager
    def commit_results(self, sizes: dict[str, Any], **config_changes: Any) -> Iterator[Transaction]:
        """Yield a transaction that also writes `state`, and run.toml with `sizes` under [job] and `config_changes`.

        It removes the summary and the report, which describe every other result.
        """
        job_config = self.config.job.model_copy(update=sizes)
        config = self.config.model_copy(update={"job": job_config, **config_changes})
        with begin_transaction(self.path) as transaction:
            transaction.remove_paths(self / SUMMARY_FILE, self / REPORT_FILE)
            state_file = transaction.stage_path(self / STATE_FILE)
            transaction.stage_text(self / CONFIG_FILE, config.to_toml())
            yield transaction
            state_file.write_text(self.state.model_dump_json(), encoding="utf-8")
        self.config = config
        self.push_changes()

    def check_replaceable(self) -> None:
        """Raise InputError if the directory of the simulator or of a policy holds files that recsimu did not write."""
        artifacts.check_artifact_replaceable(self / SIMULATOR_DIRECTORY, "simulator")
        for name in get_policy_names():
            artifacts.check_artifact_replaceable(self.get_policy_path(name), "policy")

    def check_agents_registered(self) -> None:
        """Raise InputError if the run has a policy or a checkpoint of an agent that is not registered.

        Without the agent's plugin, a new summary would omit it, and a new simulator would not invalidate it.
        """
        progress_files = self.path.glob(f"checkpoints/*/{CHECKPOINT_PROGRESS_FILE}")
        names = {file.parent.name.removesuffix(PENDING_SUFFIX) for file in progress_files}
        names |= {name for name in self.state.agents if self.get_policy_path(name).exists()}
        for name in sorted(names):
            try:
                AGENTS.get_entry(name)
            except InputError as error:
                raise InputError(f"The run in {self.storage.location} has the agent {name!r}. {error}") from None

    def invalidate_simulator_dependents(self, transaction: Transaction) -> None:
        """Remove all policies, checkpoints, reward curves and off-policy estimates in `transaction`."""
        self.check_replaceable()
        transaction.remove_paths(*map(self.get_policy_path, get_policy_names()))
        for agent in get_agent_names():
            transaction.remove_paths(
                self.get_checkpoint_path(agent), self.get_pending_checkpoint(agent), self / f"tensorboard/{agent}"
            )
        self.state.agents = {}
        self.state.doubly_robust = None
        self.state.replay = None
        self.state.guardrail_training = None


@contextmanager
def open_run(uri: str, inputs: RunInputs | None = None) -> Iterator[RunDirectory]:
    """Lock the run at `uri` and recover it from any crash. With `inputs`, create the run if there is none."""
    with open_working_directory(uri) as working_directory:
        storage = ResumableDirectory(
            path=working_directory.path.expanduser().resolve(),
            job_kind="run",
            state_class=RunState,
            state_file_name=STATE_FILE,
            lock_file_name=LOCK_FILE,
            uri=uri,
        )
        # These checks precede the lock, so that no lock file is left in a directory that is not a run's.
        if storage.read_state() is None:
            if inputs is None:
                raise InputError(f"{uri} is not a run directory. Create one with `recsimu run` or `recsimu tune`.")
            _check_empty(storage)
        with storage.acquire_lock():
            _recover_from_crash(storage.path)
            state = storage.read_state()
            # A run without results, for example after a bad setting, may restart with other inputs.
            if inputs and (state is None or not _has_results(storage.path)):
                state = _initialize_run(storage, inputs)
            if state is None:
                raise InputError(f"The {STATE_FILE} in {uri} was deleted while the run was being opened.")
            config = _read_config(storage)
            if inputs:
                _check_same_test_from(storage, config, inputs.config)
                storage.check_same_data(state.data, inputs.data_digest)
                storage.check_same_data(state.propensities or inputs.propensity_digest, inputs.propensity_digest)
            run_directory = RunDirectory(storage, state, config, working_directory.push_changes)
            run_directory.check_agents_registered()
            yield run_directory


def _check_same_test_from(storage: ResumableDirectory[RunState], stored: RunConfig, requested: RunConfig) -> None:
    if stored.test_from != requested.test_from:
        flag = f"with --test-from {stored.test_from.isoformat()}" if stored.test_from else "without --test-from"
        raise InputError(f"The run in {storage.location} was started {flag}. Resume it so, or use another --out.")


def _has_results(path: Path) -> bool:
    result_names = (SIMULATOR_DIRECTORY, f"{SEARCH_DIRECTORY}/journal.json", SUMMARY_FILE)
    return any((path / name).exists() for name in result_names)


def _initialize_run(storage: ResumableDirectory[RunState], inputs: RunInputs) -> RunState:
    state = RunState(recsimu_run=1, data=inputs.data_digest, propensities=inputs.propensity_digest)
    storage.write_state(state)
    config = inputs.config.model_copy(update={"winner": {}})
    atomic.write_file_atomically(storage.path / CONFIG_FILE, config.to_toml())
    return state


def _recover_from_crash(path: Path) -> None:
    replay_redo_log(path)
    for directory in (path, path / "policies", path / "checkpoints", path / "tensorboard"):
        atomic.recover_interrupted_writes(directory)
    for directory in path.glob("tensorboard/*/"):
        atomic.recover_interrupted_writes(directory)


def _read_config(storage: ResumableDirectory[RunState]) -> RunConfig:
    """Read run.toml. A truncated file can be valid TOML, so the keys that every run writes are required."""
    try:
        config = load_config(storage.path / CONFIG_FILE)
    except InputError as error:
        raise InputError(
            f"The {CONFIG_FILE} in {storage.location} is damaged. {error} Restore it, or use another --out."
        ) from None
    missing_keys = [f"[{table}]" for table in ("simulator", "job") if table not in config.model_fields_set]
    if (storage.path / SIMULATOR_DIRECTORY).exists():
        missing_keys += [f"winner.{name}" for name in DEFAULT_HYPERPARAMETER_NAMES if name not in config.winner]
    if missing_keys:
        raise InputError(
            f"The {CONFIG_FILE} in {storage.location} is damaged: it lacks {missing_keys[0]}. "
            "Restore it, or use another --out."
        )
    return config


def _check_empty(storage: ResumableDirectory[RunState]) -> None:
    """A run that was killed before it wrote state.json leaves the lock file and a temporary file, which are allowed."""
    path = storage.path
    if not path.exists():
        return
    if not path.is_dir() or any(
        not (entry.name == LOCK_FILE or atomic.is_temporary_path(entry)) for entry in path.iterdir()
    ):
        raise InputError(f"{storage.location} holds files that are not a run's. Choose a new or empty directory.")
