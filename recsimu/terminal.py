"""Terminal output. Status and progress go to stderr, results go to stdout, and no text is parsed as markup."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

PROGRESS_INTERVAL_SECONDS = 15
"""The interval between progress lines when stderr is not a terminal, as in a job's log file."""


class ProgressCallback(Protocol):
    def __call__(self, done: float, total: float, note: str = "") -> None: ...


def print_status(line: str) -> None:
    _create_console(stderr=True).print(_escape_control_characters(line), soft_wrap=True)


def print_result(line: str = "") -> None:
    _create_console().print(_escape_control_characters(line), soft_wrap=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_escape_control_characters, row))
    _create_console().print(table)


@contextmanager
def show_progress(title: str) -> Iterator[ProgressCallback]:
    """Show a progress bar while the block runs. On success, print one line with the last note and the duration."""
    console = _create_console(stderr=True)
    columns = TextColumn(title, markup=False), BarColumn(), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, TimeElapsedColumn(), console=console, transient=True, redirect_stdout=False)
    task_id = bar.add_task("", total=None)
    start_time = time.monotonic()
    last_print_time = start_time
    last_note = ""

    def update_progress(done: float, total: float, note: str = "") -> None:
        nonlocal last_print_time, last_note
        bar.update(task_id, completed=done, total=total, description=note)
        last_note = note
        if not console.is_terminal and time.monotonic() - last_print_time > PROGRESS_INTERVAL_SECONDS:
            last_print_time = time.monotonic()
            print_status(f"{title}: {note} ...")

    if console.is_terminal:
        bar.start()
    try:
        yield update_progress
    finally:
        if console.is_terminal:
            bar.stop()
    print_status(f"{title}: {last_note or 'done'} ({time.monotonic() - start_time:.0f} s)")


def _create_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def _escape_control_characters(text: str) -> str:
    """Escape non-printable characters, so that ids and names from a log cannot inject terminal escape sequences."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
