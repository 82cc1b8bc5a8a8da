"""Saved simulators and policies: directories of JSON and safetensors files with checksums. See docs/format.md.

An artifact is written atomically, and replaces only a directory that recsimu wrote.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors.numpy

from recsimu.errors import InputError
from recsimu.storage.atomic import atomic_directory, check_replaceable, get_backup_path
from recsimu.storage.migrations import migrate_artifact

FORMAT_VERSION = 2
ARRAYS_FILE = "arrays.safetensors"
ITEM_IDS_FILE = "items.json"
DATA_FILES = (ARRAYS_FILE, ITEM_IDS_FILE)
RUN_STATE = "state.json"
"""The file that identifies a run directory."""

PathLike = str | os.PathLike[str]


def check_artifact_replaceable(directory: Path, kind: str) -> None:
    """Raise InputError if `directory` holds anything but a saved artifact of this `kind`."""
    check_replaceable(directory, {f"{kind}.json", *DATA_FILES}, f"{kind}.json")


def check_artifact_target(directory: PathLike, kind: str) -> None:
    """Raise InputError unless `save_artifact` may write to `directory`.

    A run's state, summary and report describe its simulator and policies, so only the run may replace those. It saves
    them under hidden temporary names.
    """
    path = Path(directory).resolve()
    artifact_root = path.parent if path.parent.name == "policies" and not path.name.startswith(".") else path
    state_file = artifact_root.parent / RUN_STATE
    is_reserved = artifact_root.name in ("simulator", "policies")
    if is_reserved and state_file.is_file() and b'"recsimu_run"' in state_file.read_bytes():
        raise InputError(
            f"{directory} belongs to the run in {state_file.parent}, whose other results depend on it. "
            f"Save the {kind} to another directory."
        )
    check_artifact_replaceable(Path(directory), kind)


def save_artifact(
    directory: PathLike, kind: str, metadata: dict[str, Any], ids: pa.Array, arrays: Mapping[str, np.ndarray]
) -> None:
    """Write an artifact. `{kind}.json` holds `metadata`, the format version and the checksums of all three files."""
    check_artifact_target(directory, kind)
    metadata_file = f"{kind}.json"
    contiguous_arrays = {key: np.asarray(array, order="C") for key, array in arrays.items()}
    with atomic_directory(Path(directory)) as temporary_directory:
        (temporary_directory / ARRAYS_FILE).write_bytes(safetensors.numpy.save(contiguous_arrays))
        (temporary_directory / ITEM_IDS_FILE).write_text(json.dumps(ids.to_pylist()))
        checksums = {name: hash_file(temporary_directory / name) for name in DATA_FILES}
        manifest = {"format": FORMAT_VERSION, **metadata, "sha256": checksums}
        checksums[metadata_file] = _hash_metadata(manifest)
        (temporary_directory / metadata_file).write_text(json.dumps(manifest, indent=1))


@contextmanager
def open_artifact(directory: PathLike, kind: str) -> Iterator[tuple[dict[str, Any], pa.Array, dict[str, np.ndarray]]]:
    """Yield the verified metadata, item ids and arrays of an artifact, migrated to the current format.

    An error that invalid contents cause inside the block is also raised as an `InputError` about a damaged artifact.
    """
    directory = Path(directory)
    metadata_file = f"{kind}.json"
    if not directory.exists() and (backup := get_backup_path(directory.resolve())).exists():
        directory = backup
    if not (directory / metadata_file).is_file():
        raise InputError(f"{directory} is not a saved {kind}: it has no {metadata_file}.")
    try:
        metadata = json.loads((directory / metadata_file).read_bytes())
        if metadata["format"] > FORMAT_VERSION:
            raise InputError(
                f"{directory} has format {metadata['format']}, and this recsimu reads up to {FORMAT_VERSION}. "
                "Upgrade recsimu."
            )
        _verify_checksums(directory, metadata_file, metadata)
        ids = pa.array(json.loads((directory / ITEM_IDS_FILE).read_bytes()), pa.string())
        metadata, arrays = migrate_artifact(metadata, safetensors.numpy.load_file(directory / ARRAYS_FILE))
        yield metadata, ids, arrays
    except InputError:
        raise
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error).partition("\n")[0]
        raise InputError(f"The {kind} in {directory} is damaged: {cause}.") from error


def is_intact(directory: Path, kind: str) -> bool:
    """Return whether `directory` holds a saved artifact of this `kind` that matches its checksums."""
    try:
        with open_artifact(directory, kind):
            return True
    except InputError:
        return False


def hash_file(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_metadata(manifest: dict[str, Any]) -> str:
    """Return the SHA-256 of all entries but the checksums. It ignores whitespace, but not the order of keys."""
    entries = {key: value for key, value in manifest.items() if key != "sha256"}
    return hashlib.sha256(json.dumps(entries).encode()).hexdigest()


def _verify_checksums(directory: Path, metadata_file: str, metadata: dict[str, Any]) -> None:
    checksums = metadata["sha256"]
    # Artifacts saved by recsimu 0.1.0 have no metadata checksum.
    has_metadata_checksum = metadata["format"] > 1 or metadata_file in checksums
    if has_metadata_checksum and checksums[metadata_file] != _hash_metadata(metadata):
        raise ValueError(f"{metadata_file} does not match its checksum")
    for name in DATA_FILES:
        if hash_file(directory / name) != checksums[name]:
            raise ValueError(f"{name} does not match its checksum")
