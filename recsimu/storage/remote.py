"""Local copies of inputs and output directories at `s3://` URIs. A local path is used directly."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from recsimu.errors import InputError
from recsimu.storage.s3 import S3Prefix, call_with_retries
from recsimu.storage.s3_lease import S3Lease
from recsimu.storage.s3_sync import S3Sync
from recsimu.terminal import print_status


@dataclass(frozen=True)
class WorkingDirectory:
    path: Path
    push_changes: Callable[[], None]
    """Upload the current content of `path`. It does nothing for a local directory."""


def is_remote(location: str | Path) -> bool:
    return str(location).startswith("s3://")


@contextmanager
def fetch_file(location: str | Path) -> Iterator[Path]:
    """Yield a local path to a file or directory. A download keeps the names, which determine formats and partitions."""
    if not is_remote(location):
        yield Path(location)
        return
    with tempfile.TemporaryDirectory(prefix="recsimu-") as directory:
        yield call_with_retries(lambda: _download_uri(str(location), Path(directory)), str(location))


def _download_uri(uri: str, directory: Path) -> Path:
    prefix = S3Prefix(uri)
    if prefix.filesystem.get_file_info(prefix.root).is_file:
        return prefix.download_file("", directory, PurePosixPath(prefix.root).name)
    if not (names := prefix.list_names()):
        raise InputError(f"There is no file or directory at {uri}.")
    for name in names:
        prefix.download_file(name, directory, name)
    return directory


@contextmanager
def open_working_directory(location: str | Path) -> Iterator[WorkingDirectory]:
    """Yield a local directory with the content of the last push to `location`, and push it when the block exits."""
    if not is_remote(location):
        yield WorkingDirectory(Path(location), push_changes=lambda: None)
        return
    uri = str(location)
    prefix = call_with_retries(lambda: S3Prefix(uri), uri)
    with S3Lease(prefix) as lease, ExitStack() as cleanup:
        directory = Path(tempfile.mkdtemp(prefix="recsimu-"))
        cleanup.callback(shutil.rmtree, directory)
        sync = call_with_retries(lambda: S3Sync(prefix, directory), uri, was_reachable=True)

        def push_once() -> None:
            # Each attempt checks the lease, which may have expired during an outage.
            lease.check_ownership()
            sync.push_changes()

        def push_changes() -> None:
            call_with_retries(push_once, uri, was_reachable=True)

        def push_or_keep_directory() -> None:
            try:
                push_changes()
            except BaseException:
                cleanup.pop_all()
                print_status(f"The final push to {uri} failed. The results are kept in {directory}.")
                raise

        try:
            yield WorkingDirectory(directory, push_changes)
        except BaseException:
            with suppress(InputError):
                push_or_keep_directory()
            raise
        push_or_keep_directory()
