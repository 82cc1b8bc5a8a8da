"""The journal: one atomically replaced JSON file with all the state that a search needs to resume."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc
from pydantic import BaseModel, PrivateAttr

from recsimu.data.encoded_column import fill_nulls
from recsimu.data.log import Log
from recsimu.data.splits import compute_training_lengths
from recsimu.data.user_embedding import build_user_tokens
from recsimu.ingest.item_features import ItemFeatures
from recsimu.settings import PAPER_MODEL, Settings
from recsimu.storage.resumable import ResumableDirectory, dump_resume_settings
from tune.results import TrialResult
from tune.space import SearchSpace

JOURNAL_FILE = "journal.json"
LOCK_FILE = "journal.lock"


class Journal(BaseModel):
    format: Literal[1, 2] = 2
    """Format 2 added `space`, and moved the hyperparameters of a trial into one mapping."""
    data: str
    """The digest of the log and the item features."""
    settings: dict[str, Any]
    space: dict[str, str] | None = None
    """`SearchSpace.describe()`. None in format 1, which had only the default space."""
    is_multi_fidelity: bool = False
    """Whether the search has the training dimensions, rungs of sample sizes and a loss on random events. A search of
    the paper's model, or one that release 0.1.0 started, trains its trials on one sample with unchanged settings."""
    events: int | None = None
    """The sample size. It is stored because scores on different samples are not comparable."""
    seconds: float = 0.0
    trials: list[TrialResult] = []
    """The finished trials of every rung, in the order of completion."""

    _directory: ResumableDirectory[Any] | None = PrivateAttr(None)
    _last_save_time: float = PrivateAttr(default_factory=time.monotonic)

    def get_elapsed_seconds(self) -> float:
        """Return the duration of the search, summed over this call and the calls that it resumes."""
        return self.seconds + time.monotonic() - self._last_save_time

    def save(self) -> None:
        self.seconds = self.get_elapsed_seconds()
        self._last_save_time = time.monotonic()
        if self._directory:
            self._directory.write_state(self)


@contextmanager
def open_journal(
    path: Path | None, log: Log, settings: Settings, space: SearchSpace, items: ItemFeatures | None
) -> Iterator[Journal]:
    """Lock the directory `path`, and yield its journal or a new one. If `path` is None, the journal is in memory."""
    journal = Journal(
        data=compute_data_digest(log, items),
        settings=dump_resume_settings(settings),
        space=space.describe(),
        is_multi_fidelity=is_multi_fidelity(None, settings),
    )
    if path is None:
        yield journal
        return
    directory = _get_search_directory(path)
    with directory.acquire_lock():
        if stored := directory.read_state():
            directory.check_same_data(stored.data, journal.data)
            space.check_same_entries(stored.space or SearchSpace.from_entries().describe(), f"The search in {path}")
            directory.check_same_settings(stored.settings, journal.settings)
            journal = stored.model_copy(update={"format": journal.format, "space": journal.space})
        journal._directory = directory
        yield journal


def is_multi_fidelity(path: Path | None, settings: Settings) -> bool:
    """Return `Journal.is_multi_fidelity` of the search in the directory `path`, or else of a new one."""
    if journal := path and _get_search_directory(path).read_state():
        return journal.is_multi_fidelity
    return not settings.paper and settings.model_name != PAPER_MODEL


def read_elapsed_seconds(path: Path) -> float:
    """Return the duration so far of the search in the directory `path`, or 0 if there is none."""
    journal = _get_search_directory(path).read_state()
    return journal.seconds if journal else 0.0


def discard_mismatched_journal(path: Path, log: Log, items: ItemFeatures | None) -> bool:
    """Delete the journal in the directory `path` if it was made on other events. Return whether it was deleted."""
    journal = _get_search_directory(path).read_state()
    if journal is None or journal.data == compute_data_digest(log, items):
        return False
    (path / JOURNAL_FILE).unlink()
    return True


def compute_data_digest(log: Log, items: ItemFeatures | None) -> str:
    """Return the SHA-256 digest by which a resumed job recognizes its log and its feature tables."""
    # Stored runs hold digests of exactly this text, so it must not follow the names in the code.
    labels = log.classes
    label_text = f"Classes(names={labels.names!r}, rewards={labels.rewards!r}, negative={labels.negative!r})"
    item_ids = log.item_ids.to_pylist()
    feature_ids = items and items.ids.to_pylist()
    hasher = hashlib.sha256(f"({label_text}, {item_ids!r}, {feature_ids!r})".encode())
    feature_arrays = () if items is None else (items.offsets, items.tokens)
    # Stored runs hold digests of int8 slots.
    slot = log.slot if log.slot is None or log.slot.max() > np.iinfo(np.int8).max else log.slot.astype(np.int8)
    for array in (log.offsets, log.item, log.feedback, slot, log.session_ended, *feature_arrays):
        hasher.update(b"none" if array is None else np.ascontiguousarray(array).data)
    if log.is_random is not None:
        hasher.update(np.packbits(log.is_random).data)
    if log.test_from is not None:
        # The times are not hashed, but they determine this split.
        hasher.update(compute_training_lengths(log).astype(np.int64).data)
    for name, values in log.context.items():
        encoded = pc.dictionary_encode(values)
        hasher.update(repr((name, encoded.dictionary.to_pylist())).encode())
        hasher.update(np.ascontiguousarray(fill_nulls(encoded.indices, -1)).data)
    for name, weight in log.reward_weights.outcome_weights.items():
        hasher.update(repr((name, weight)).encode())
        hasher.update(np.ascontiguousarray(log.outcomes[name]).data)
    if (users := log.user_features) is not None:
        tokens = build_user_tokens(users, log.user_ids, users.names)
        hasher.update(repr(users.names).encode())
        for array in (tokens.indptr, tokens.indices):
            hasher.update(array.astype(np.int64).data)
    return hasher.hexdigest()


def _get_search_directory(path: Path) -> ResumableDirectory[Journal]:
    return ResumableDirectory(
        path=path, job_kind="search", state_class=Journal, state_file_name=JOURNAL_FILE, lock_file_name=LOCK_FILE
    )
