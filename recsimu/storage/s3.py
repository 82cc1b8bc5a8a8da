"""S3 access: opening a URI, reading and writing objects, and retrying after transient errors."""

import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from pyarrow import fs

from recsimu.errors import InputError
from recsimu.terminal import print_status

MAX_COPY_BYTES = 5 * 10**9
"""S3's CopyObject rejects a larger source object."""
RETRY_TIMEOUT_SECONDS = 300.0
INITIAL_DELAY_SECONDS = 1.0
MAX_DELAY_SECONDS = 15.0
# Arrow raises a plain OSError, with the AWS error code in its message only.
SERVER_ERROR = re.compile(r"AWS Error (SERVICE_UNAVAILABLE|SLOW_DOWN|INTERNAL_FAILURE|THROTTLING)|HTTP status 5\d\d")
NETWORK_ERROR = re.compile(r"AWS Error (NETWORK_CONNECTION|REQUEST_TIMEOUT)")


def open_s3(uri: str) -> tuple[fs.FileSystem, str]:
    """Return the file system of `uri` and its path, `BUCKET/KEY`. `AWS_ENDPOINT_URL` selects a store other than AWS."""
    path = uri.removeprefix("s3://").strip("/")
    if not path or "//" in path:
        raise InputError(f"{uri} is not of the form s3://BUCKET/PATH.")
    if endpoint := os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL"):
        return fs.S3FileSystem(endpoint_override=endpoint), path
    bucket = path.partition("/")[0]
    return fs.S3FileSystem(region=fs.resolve_s3_region(bucket)), path


def call_with_retries[Result](operation: Callable[[], Result], uri: str, *, was_reachable: bool = False) -> Result:
    """Call the idempotent `operation` with exponential backoff, and raise its final OSError as an InputError.

    Network errors are retried only if `uri` `was_reachable` earlier, so that a wrong endpoint fails at once.
    """
    deadline = None
    delay_seconds = INITIAL_DELAY_SECONDS
    while True:
        try:
            return operation()
        except OSError as error:
            is_transient = SERVER_ERROR.search(str(error)) or (was_reachable and NETWORK_ERROR.search(str(error)))
            if is_transient and deadline is None:
                deadline = time.monotonic() + RETRY_TIMEOUT_SECONDS
                print_status(f"{uri} is unavailable. Retrying for up to {RETRY_TIMEOUT_SECONDS:.0f} s.")
            if not is_transient or deadline is None or time.monotonic() >= deadline:
                raise InputError(f"Cannot use {uri}: {error}") from error
        time.sleep(delay_seconds)
        delay_seconds = min(2 * delay_seconds, MAX_DELAY_SECONDS)


class S3Prefix:
    """The objects under one URI, addressed by their names relative to it."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.filesystem, self.root = open_s3(uri)

    def list_names(self, directory: str = "") -> set[str]:
        selector = fs.FileSelector(f"{self.root}/{directory}".rstrip("/"), recursive=True, allow_not_found=True)
        entries = self.filesystem.get_file_info(selector)
        return {entry.path.removeprefix(f"{self.root}/") for entry in entries if entry.is_file}

    def read_object(self, name: str) -> bytes | None:
        """Return the content of the object `name`, or None if it does not exist."""
        with (
            suppress(FileNotFoundError),
            self.filesystem.open_input_stream(f"{self.root}/{name}", compression=None) as stream,
        ):
            return stream.read()
        return None

    def write_object(self, name: str, content: bytes) -> None:
        with tempfile.NamedTemporaryFile() as file:
            file.write(content)
            file.flush()
            self.upload_file(Path(file.name), name)

    def upload_file(self, file: Path, name: str) -> None:
        """Upload in one native call, in parts if the file is large.

        An Arrow output stream commits a partial object when a Python exception, such as that of SIGTERM, closes it.
        """
        fs.copy_files(
            str(file),
            f"{self.root}/{name}",
            source_filesystem=fs.LocalFileSystem(),
            destination_filesystem=self.filesystem,
        )

    def download_file(self, name: str, directory: Path, relative_path: str) -> Path:
        """Download the object `name`, or the root object if `name` is empty, to `relative_path` in `directory`."""
        file = directory / relative_path
        if not file.resolve().is_relative_to(directory.resolve()):
            raise InputError(f"{self.uri} names the file {relative_path}, which is outside its directory.")
        file.parent.mkdir(parents=True, exist_ok=True)
        key = f"{self.root}/{name}".rstrip("/")
        fs.copy_files(key, str(file), source_filesystem=self.filesystem, destination_filesystem=fs.LocalFileSystem())
        return file

    def copy_object(self, name: str, destination: str) -> None:
        self.filesystem.copy_file(f"{self.root}/{name}", f"{self.root}/{destination}")

    def delete_object(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self.filesystem.delete_file(f"{self.root}/{name}")
