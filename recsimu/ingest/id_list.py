"""Reader for the id lists that `--exclude` and `--allowed` take."""

import csv
import os
from pathlib import Path

from recsimu.errors import InputError


def read_id_list(path: str | os.PathLike[str]) -> list[str]:
    """Read one id per line, optionally CSV-quoted, and skip empty lines.

    The ids are not normalised; `Vocabulary.encode_items` does that.
    """
    try:
        lines = Path(path).expanduser().read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise InputError(f"{path} must be UTF-8 text, with one item id on each line.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    ids = []
    for line_number, line in enumerate(lines, start=1):
        try:
            # Each line is parsed alone, so an unclosed quote cannot consume the lines after it.
            ids += next(csv.reader([line.strip()], delimiter="\0", strict=True))
        except csv.Error:
            raise InputError(f"Line {line_number} of {path} has a misplaced or unclosed quote: {line[:80]}") from None
    return [item_id for item_id in ids if item_id]
