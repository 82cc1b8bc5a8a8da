"""Synchronization of a local directory with an S3 prefix."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from recsimu.errors import InputError
from recsimu.storage.artifacts import hash_file
from recsimu.storage.s3 import MAX_COPY_BYTES, S3Prefix

MANIFEST_ADAPTER = TypeAdapter(dict[str, str])


class S3Sync:
    """Downloads the last push when constructed, and pushes the directory atomically.

    S3 replaces only one object atomically, and a result consists of several files. Therefore file contents are stored
    under their digests, and a push commits by replacing one manifest that maps names to digests. It then publishes a
    copy of each file under its name, for users to download.
    """

    CONTENT_PREFIX = ".recsimu/contents"
    PUSHED_MANIFEST = ".recsimu/pushed.json"
    PUBLISHED_MANIFEST = ".recsimu/shown.json"

    def __init__(self, prefix: S3Prefix, directory: Path) -> None:
        self.prefix = prefix
        self.directory = directory
        self.pushed, self.published = self._read_manifests()
        self.published_names = self.pushed.keys() | self.published.keys()
        self.stored_digests = {name.rpartition("/")[2] for name in prefix.list_names(self.CONTENT_PREFIX)}
        # An object that the manifest does not reference may be the remainder of an interrupted upload.
        self.verified_digests = set(self.pushed.values())
        self.digest_cache: dict[tuple[Path, int, int], str] = {}
        for name, digest in self.pushed.items():
            if digest not in self.stored_digests:
                raise self._build_corruption_error()
            if hash_file(prefix.download_file(f"{self.CONTENT_PREFIX}/{digest}", directory, name)) != digest:
                raise self._build_corruption_error()

    def push_changes(self) -> None:
        """Idempotent, so it may be retried after a failure at any request."""
        files = [file for file in self.directory.rglob("*") if file.is_file()]
        manifest = {file.relative_to(self.directory).as_posix(): self._upload_content(file) for file in files}
        self._check_no_foreign_objects(manifest)
        self.prefix.write_object(self.PUSHED_MANIFEST, json.dumps(manifest).encode())
        self._publish_manifest(manifest)
        self._delete_unreferenced_contents(manifest)

    def _check_no_foreign_objects(self, manifest: dict[str, str]) -> None:
        new_names = manifest.keys() - self.published_names
        if new_names and (conflicts := new_names & self.prefix.list_names()):
            raise InputError(
                f"{self.prefix.uri} holds a {min(conflicts)} that recsimu did not write. Use another --out."
            )

    def _publish_manifest(self, manifest: dict[str, str]) -> None:
        """The top-level summary and report describe the nested files, so they are deleted first and published last."""
        self.published_names |= manifest.keys()
        for name in sorted(self.published_names - manifest.keys(), key=lambda name: name.count("/")):
            self.published.pop(name, None)
            self.prefix.delete_object(name)
            self.published_names.remove(name)
        for name in sorted(manifest, key=lambda name: -name.count("/")):
            if self.published.get(name) != manifest[name]:
                self._publish_file(name, manifest[name])
        self.prefix.write_object(self.PUBLISHED_MANIFEST, json.dumps(manifest).encode())

    def _delete_unreferenced_contents(self, manifest: dict[str, str]) -> None:
        self.verified_digests = set(manifest.values())
        for digest in self.stored_digests - self.verified_digests:
            self.prefix.delete_object(f"{self.CONTENT_PREFIX}/{digest}")
            self.stored_digests.remove(digest)

    def _publish_file(self, name: str, digest: str) -> None:
        if (self.directory / name).stat().st_size > MAX_COPY_BYTES:
            self.prefix.upload_file(self.directory / name, name)
        else:
            self.prefix.copy_object(f"{self.CONTENT_PREFIX}/{digest}", name)
        self.published[name] = digest

    def _upload_content(self, file: Path) -> str:
        """Store the content of `file` under its digest unless it is there already. Return the digest."""
        file_status = file.stat()
        version = (file, file_status.st_size, file_status.st_ctime_ns)
        if self.digest_cache.get(version) not in self.verified_digests:
            # Hash and upload a snapshot, because Ray appends to its log file concurrently.
            with tempfile.TemporaryDirectory(prefix="recsimu-") as directory:
                snapshot = shutil.copyfile(file, Path(directory, "snapshot"))
                digest = hash_file(snapshot)
                self.digest_cache[version] = digest
                if digest not in self.verified_digests:
                    self.prefix.upload_file(snapshot, f"{self.CONTENT_PREFIX}/{digest}")
            self.stored_digests.add(digest)
            self.verified_digests.add(digest)
        return self.digest_cache[version]

    def _read_manifests(self) -> tuple[dict[str, str], dict[str, str]]:
        """Return the pushed manifest and the published manifest.

        The published one lists the last complete push, whose objects are deleted only after the next push completes.
        It therefore substitutes for a pushed manifest that is missing or truncated.
        """
        manifests = {}
        contents = {name: self.prefix.read_object(name) for name in (self.PUSHED_MANIFEST, self.PUBLISHED_MANIFEST)}
        for name, content in contents.items():
            with suppress(ValidationError):
                manifests[name] = MANIFEST_ADAPTER.validate_json(content or b"")
        is_unreadable = not manifests and any(content is not None for content in contents.values())
        if is_unreadable and any(not name.startswith(".recsimu/") for name in self.prefix.list_names()):
            raise self._build_corruption_error()
        published = manifests.get(self.PUBLISHED_MANIFEST, {})
        return manifests.get(self.PUSHED_MANIFEST, dict(published)), published

    def _build_corruption_error(self) -> InputError:
        return InputError(f"The data under {self.prefix.uri.rstrip('/')}/.recsimu is damaged. Use another --out.")
