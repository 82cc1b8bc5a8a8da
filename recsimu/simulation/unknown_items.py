"""The warning about item ids that are not in a model's catalog."""

import contextlib
import warnings
from pathlib import Path

import numpy as np

from recsimu.data.vocabulary import PADDING_INDEX

PACKAGE_DIRECTORY = Path(__file__).parent.parent
SKIPPED_FILE_PREFIXES = (
    str(PACKAGE_DIRECTORY / "simulation"),
    str(PACKAGE_DIRECTORY / "policies"),
    contextlib.__file__.removesuffix(".py"),  # Its decorators wrap the entry points.
)
"""The warning is attributed to the first frame outside these files, which is the caller's."""


class UnknownItemWarning(UserWarning):
    """Some item ids are not in the catalog."""


def warn_of_unknown_items(rows: np.ndarray, source: str, hint: str = "") -> None:
    """Warn if the vocabulary `rows` of `source` hold PADDING_INDEX.

    The message names no unknown id: Python stores each distinct warning, so a server's memory would grow.
    """
    if unknown_count := np.count_nonzero(rows == PADDING_INDEX):
        message = f"{source}: {unknown_count:,} of {rows.size:,} item ids are not in the catalogue. {hint}".rstrip()
        warnings.warn(message, UnknownItemWarning, skip_file_prefixes=SKIPPED_FILE_PREFIXES)
