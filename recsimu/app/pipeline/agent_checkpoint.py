"""An agent's checkpoint in a run directory: its progress as JSON, and its arrays as safetensors."""

import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic import ValidationError
from safetensors import SafetensorError

from recsimu.app.pipeline.run_directory import CHECKPOINT_PROGRESS_FILE, RunDirectory, TrainingProgress
from recsimu.errors import InputError
from recsimu.policies.registry import load_policy
from recsimu.storage import artifacts, atomic
from recsimu.storage.remote import is_remote

type Arrays = dict[str, np.ndarray]

ARRAY_FIELDS = ("module_state", "optimizer_state", "best_module_state")
"""Each is stored as FIELD.safetensors."""
FORMAT_1_MODULE_FILE = "learner_group/learner/rl_module/default_policy/module_state.pkl"
ALLOWED_PICKLE_GLOBALS = {
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.numeric", "_frombuffer"),
}


@dataclass
class AgentCheckpoint:
    """What training resumes from. The replay buffers are not kept."""

    progress: TrainingProgress
    module_state: Arrays = field(default_factory=dict)
    """The latest weights of the RLModule."""
    optimizer_state: Arrays = field(default_factory=dict)
    best_module_state: Arrays = field(default_factory=dict)
    """The weights with the highest validation return. Empty before the first validation."""

    def save(self, directory: Path) -> None:
        with atomic.atomic_directory(directory) as temporary_path:
            for name in ARRAY_FIELDS:
                (temporary_path / f"{name}.safetensors").write_bytes(safetensors.numpy.save(getattr(self, name)))
            (temporary_path / CHECKPOINT_PROGRESS_FILE).write_text(self.progress.model_dump_json())


def read_progress(directory: Path) -> TrainingProgress | None:
    progress_file = directory / CHECKPOINT_PROGRESS_FILE
    if not progress_file.exists():
        return None
    try:
        return TrainingProgress.model_validate_json(progress_file.read_bytes())
    except ValidationError:
        raise create_damaged_checkpoint_error(directory) from None


def load_checkpoint(run_directory: RunDirectory, agent: str, directory: Path, seed: int) -> AgentCheckpoint:
    """Return the checkpoint in `directory`, or an empty one if there is none with `seed`."""
    progress = read_progress(directory)
    if progress is None or progress.seed != seed:
        return AgentCheckpoint(TrainingProgress(seed=seed))
    is_format_1 = (directory / FORMAT_1_MODULE_FILE).exists()
    if is_format_1 and is_remote(run_directory.storage.location):
        return _convert_saved_policy(run_directory, agent, seed)
    try:
        if is_format_1:
            with (directory / FORMAT_1_MODULE_FILE).open("rb") as file:
                return AgentCheckpoint(progress, module_state=_ArrayUnpickler(file).load())
        arrays = {name: safetensors.numpy.load_file(directory / f"{name}.safetensors") for name in ARRAY_FIELDS}
    except (SafetensorError, pickle.UnpicklingError, EOFError, FileNotFoundError) as error:
        raise create_damaged_checkpoint_error(directory) from error
    return AgentCheckpoint(progress, **arrays)


def create_damaged_checkpoint_error(directory: Path) -> InputError:
    return InputError(f"The checkpoint in {directory} is damaged. Delete it to train from scratch.")


def _convert_saved_policy(run_directory: RunDirectory, agent: str, seed: int) -> AgentCheckpoint:
    """A pickle from a bucket is never read. The saved policy, if there is one, has the weights without a pickle."""
    progress = run_directory.state.agents.get(agent)
    policy_path = run_directory.get_policy_path(agent)
    if progress is None or progress.seed != seed or not artifacts.is_intact(policy_path, "policy"):
        return AgentCheckpoint(TrainingProgress(seed=seed))
    policy: Any = load_policy(policy_path)
    weights = policy.network.state_dict()
    module_state = {f"{prefix}.{name}": weights[name].numpy() for prefix in ("network", "target") for name in weights}
    return AgentCheckpoint(progress.model_copy(deep=True), module_state)


class _ArrayUnpickler(pickle.Unpickler):
    """Reads the weights that release 0.1.0 pickled. It builds a dict of NumPy arrays, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) not in ALLOWED_PICKLE_GLOBALS:
            raise pickle.UnpicklingError(f"{module}.{name} is not part of a dict of NumPy arrays.")
        return super().find_class(module, name)
