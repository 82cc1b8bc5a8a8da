"""Outcomes: the flags and amounts that an event has beside its feedback class.

The array `outcomes` of a `RowBuffer` is `(rows, outcomes)` float32, with NaN for a missing value.
"""

import numpy as np
import pyarrow as pa

from recsimu.data.log import Log
from recsimu.data.numeric import parse_floats
from recsimu.data.schema import ReadOptions
from recsimu.errors import InputError
from recsimu.ingest.column_inference import has_column, resolve_column
from recsimu.ingest.feedback import parse_class_rewards, parse_reward_assignments
from recsimu.ingest.rows import RowBuffer
from recsimu.ingest.value_parsers import find_filled_cells, parse_flags


def split_rewards(options: ReadOptions, names: tuple[str, ...]) -> tuple[ReadOptions, dict[str, float]]:
    """Return `options` with the assignments of --reward to feedback classes, and those to the outcomes `names`."""
    if not names:
        return options, {}
    class_assignments = []
    outcome_rewards = {}
    for label, reward in parse_reward_assignments(options):
        if has_column(list(names), label):
            outcome_rewards[resolve_column(list(names), label, "--reward")] = reward
        else:
            class_assignments.append(f"{label}={reward}")
    return options.model_copy(update={"reward": class_assignments}), outcome_rewards


def apply_outcome_rewards(log: Log, class_options: ReadOptions, outcome_rewards: dict[str, float]) -> Log:
    """Apply the result of `split_rewards`. A reward with an outcome has its own unit, so it has no default terms."""
    if not outcome_rewards:
        return log
    return log.with_reward(parse_class_rewards(class_options, list(log.classes.names)) | outcome_rewards)


def read_outcomes(rows: RowBuffer, names: tuple[str, ...]) -> None:
    """Set the array `outcomes`, if there are any `names`."""
    if names:
        rows["outcomes"] = np.stack([_parse_outcome(rows, name) for name in names], axis=1)


def _parse_outcome(rows: RowBuffer, name: str) -> np.ndarray:
    cells = rows.get_cells(name)
    if cells.type == pa.string():
        states, is_invalid = parse_flags(cells)
        if not is_invalid.any():
            return np.where(states < 0, np.nan, states).astype(np.float32)
    amounts = parse_floats(cells, name)
    is_invalid = find_filled_cells(cells) & ~(np.abs(amounts) <= np.finfo(np.float32).max)
    if is_invalid.any():
        raise InputError(
            f"--outcomes requires flags or finite amounts, but {name!r} has "
            f"{cells[int(is_invalid.argmax())].as_py()!r} at {rows.format_first_location(is_invalid)}."
        )
    return amounts.astype(np.float32)


def merge_outcomes(rows: RowBuffer, source_indices: np.ndarray, target_indices: np.ndarray) -> None:
    """Merge each source row into its target row, which keeps the value of largest magnitude of each outcome.

    A sum would count twice a value that an export repeats on each row of one event.
    """
    for values in rows["outcomes"].T:
        minimums = values.copy()
        np.fmin.at(minimums, target_indices, values[source_indices])
        np.fmax.at(values, target_indices, values[source_indices])
        np.copyto(values, minimums, where=-minimums > values)


def extract_outcomes(rows: RowBuffer, names: tuple[str, ...], *, is_training: bool) -> dict[str, np.ndarray]:
    """Return `Log.outcomes` for the final `rows`."""
    outcomes = {}
    for index, name in enumerate(names):
        outcomes[name] = np.ascontiguousarray(rows["outcomes"][:, index])
        is_missing = np.isnan(outcomes[name])
        if is_training and is_missing.all():
            raise InputError(f"--outcomes names {name!r}, which is blank in every event.")
        if is_missing.any():
            rows.notes.append(
                f"Events with a blank {name}, taken as unknown and not as 0: {is_missing.sum():,}, "
                f"first at {rows.format_first_location(is_missing)}."
            )
    return outcomes
