"""Where a command's Python warnings go: to stderr as `Warning:` lines, or to ray.log."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import recsimu
from recsimu.data.context import UnknownValueWarning
from recsimu.simulation.unknown_items import UnknownItemWarning
from recsimu.terminal import print_status

PACKAGE_DIRECTORY = Path(recsimu.__file__).parent
RAY_LIBRARY_LOGGERS = ("ray.rllib", "ray.tune", "ray.train", "ray.data")


@contextmanager
def print_warnings() -> Iterator[None]:
    """Print each distinct warning of the block on stderr, as one line without its source location."""
    printed_lines = set()

    def print_warning(message: Warning | str, *_: Any, **__: Any) -> None:
        line = f"Warning: {' '.join(str(message).split())}"
        if line not in printed_lines:
            printed_lines.add(line)
            print_status(line)

    with warnings.catch_warnings(action="always", category=UnknownItemWarning):
        warnings.showwarning = print_warning
        yield


@contextmanager
def redirect_library_warnings() -> Iterator[None]:
    """Send the log records of Ray's libraries, and warnings that are not about the input, to the `ray` logger."""
    ray_logger = logging.getLogger("ray")
    show_warning = warnings.showwarning

    def route_warning(message: Warning | str, category: type[Warning], filename: str, lineno: int, *args: Any) -> None:
        is_about_input = issubclass(category, UnknownItemWarning | UnknownValueWarning) or (
            category is UserWarning and Path(filename).is_relative_to(PACKAGE_DIRECTORY)
        )
        if is_about_input:
            show_warning(message, category, filename, lineno, *args)
        else:
            ray_logger.warning("%s", warnings.formatwarning(message, category, filename, lineno))

    with ExitStack() as stack:
        stack.enter_context(patch.object(warnings, "showwarning", route_warning))
        for name in RAY_LIBRARY_LOGGERS:
            logger = logging.getLogger(name)
            stack.enter_context(patch.multiple(logger, handlers=list(ray_logger.handlers), propagate=False))
        yield
