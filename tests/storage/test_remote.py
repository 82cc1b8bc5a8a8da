"""Inputs and output directories on S3, against a local moto server."""

import hashlib
import re
import shutil
import tempfile
import time
import uuid
from functools import partial
from itertools import count
from pathlib import Path

import boto3
import pytest
from cluster.fake_aws import start_fake_aws
from moto.moto_server.werkzeug_app import DomainDispatcherApplication
from pyarrow import fs

from recsimu.app.cli import run_command
from recsimu.errors import InputError
from recsimu.storage import s3, s3_lease, s3_sync
from recsimu.storage.remote import fetch_file, open_working_directory


@pytest.fixture(scope="module")
def s3_resource():
    with start_fake_aws():
        yield boto3.Session().resource("s3")


@pytest.fixture
def bucket(s3_resource, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(s3, "INITIAL_DELAY_SECONDS", 0.01)
    monkeypatch.setattr(s3_lease, "LEASE_SECONDS", 1.5)
    return s3_resource.create_bucket(Bucket=uuid.uuid4().hex)


@pytest.fixture
def uri(bucket):
    return f"s3://{bucket.name}/run"


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def read_local_files(directory):
    return {file.relative_to(directory).as_posix(): file.read_text() for file in directory.rglob("*") if file.is_file()}


def read_bucket_files(bucket):
    """Return the content of the published objects, by name."""
    published = [entry for entry in bucket.objects.all() if "/.recsimu/" not in entry.key and entry.key[-1] != "/"]
    return {entry.key.removeprefix("run/"): entry.get()["Body"].read().decode() for entry in published}


def test_pushed_files_are_published_and_restored(bucket, uri):
    files = {"summary.json": "{}", "simulator/weights.gz": "not compressed", "empty": ""}
    with open_working_directory(uri) as first:
        write_files(first.path, files)
        first.push_changes()
        assert read_bucket_files(bucket) == files
    assert not first.path.exists()
    with open_working_directory(uri + "/") as second:
        assert read_local_files(second.path) == files


def test_push_deletes_stale_results_and_keeps_foreign_objects(bucket, uri):
    bucket.put_object(Key="run/notes.txt", Body=b"unrelated")
    with open_working_directory(uri) as directory:
        write_files(directory.path, {"policies/dqn/weights": "old", "summary.json": "old"})
    with open_working_directory(uri) as directory:
        shutil.rmtree(directory.path / "policies")
        write_files(directory.path, {"summary.json": "new"})
    assert read_bucket_files(bucket) == {"notes.txt": "unrelated", "summary.json": "new"}
    assert b"old" not in [entry.get()["Body"].read() for entry in bucket.objects.all()]


def test_foreign_object_is_not_overwritten(bucket, uri):
    bucket.put_object(Key="run/report.html", Body=b"unrelated")
    with pytest.raises(InputError, match="did not write"), open_working_directory(uri) as directory:
        write_files(directory.path, {"report.html": "ours"})
    assert read_bucket_files(bucket) == {"report.html": "unrelated"}


def test_keyboard_interrupt_still_pushes(bucket, uri):
    with pytest.raises(KeyboardInterrupt), open_working_directory(uri) as directory:
        write_files(directory.path, {"journal.json": "three trials"})
        raise KeyboardInterrupt
    assert read_bucket_files(bucket) == {"journal.json": "three trials"}


OLD_FILES = {"simulator/config": "old config", "simulator/weights": "old weights", "summary.json": "old summary"}
NEW_FILES = {"simulator/config": "new config", "simulator/weights": "new weights"}


def push_files(uri, files):
    with open_working_directory(uri) as directory:
        (directory.path / "summary.json").unlink(missing_ok=True)
        write_files(directory.path, files)


def pull_files(uri):
    with open_working_directory(uri) as directory:
        return read_local_files(directory.path)


def test_push_that_fails_at_any_request_leaves_old_or_new_files(bucket, uri, monkeypatch):
    outcomes = []
    for failing_index in count():
        push_files(uri, OLD_FILES)
        request_indices = count()

        def inject_failure(method, indices=request_indices, failing_index=failing_index):
            def call_or_fail(prefix, *arguments):
                if "/claims/" not in str(arguments) and next(indices) >= failing_index:
                    raise OSError("injected failure")
                method(prefix, *arguments)

            return call_or_fail

        with monkeypatch.context() as patch:
            for name in ("upload_file", "copy_object", "delete_object"):
                patch.setattr(s3.S3Prefix, name, inject_failure(getattr(s3.S3Prefix, name)))
            try:
                push_files(uri, NEW_FILES)
                break
            except InputError as error:
                assert "injected failure" in str(error)
        files = pull_files(uri)
        assert read_bucket_files(bucket) == files
        outcomes.append([OLD_FILES, NEW_FILES].index(files))
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


@pytest.mark.parametrize("content", [b"", b'{"summary.js'])
@pytest.mark.parametrize("manifest", ["pushed.json", "shown.json"])
def test_truncated_manifest_loses_no_file(bucket, uri, manifest, content):
    push_files(uri, OLD_FILES)
    bucket.put_object(Key=f"run/.recsimu/{manifest}", Body=content)
    assert pull_files(uri) == read_bucket_files(bucket) == OLD_FILES


def test_two_truncated_manifests_are_refused_and_delete_nothing(bucket, uri):
    push_files(uri, OLD_FILES)
    for manifest in ("pushed.json", "shown.json"):
        bucket.put_object(Key=f"run/.recsimu/{manifest}", Body=b"")
    with pytest.raises(InputError, match="damaged"):
        pull_files(uri)
    assert read_bucket_files(bucket) == OLD_FILES


def test_partial_content_object_is_uploaded_again(bucket, uri):
    bucket.put_object(Key=f"run/.recsimu/contents/{hashlib.sha256(b'new weights').hexdigest()}", Body=b"new w")
    push_files(uri, NEW_FILES)
    assert pull_files(uri) == read_bucket_files(bucket) == NEW_FILES


@pytest.fixture
def outage(monkeypatch):
    """moto answers the next `outage["request_count"]` requests, other than lease renewals, with `outage["status"]`."""
    state = {"request_count": 0, "status": "503 Service Unavailable"}
    dispatch = DomainDispatcherApplication.__call__

    def dispatch_or_fail(application, environ, start_response):
        if state["request_count"] <= 0 or "/claims/" in environ["PATH_INFO"]:
            return dispatch(application, environ, start_response)
        state["request_count"] -= 1
        start_response(state["status"], [("Content-Length", "0")])
        return [b""]

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", dispatch_or_fail)
    # Arrow's own retries would take seconds for entry injected failure.
    single_attempt = fs.AwsStandardS3RetryStrategy(max_attempts=1)
    monkeypatch.setattr(fs, "S3FileSystem", partial(fs.S3FileSystem, retry_strategy=single_attempt))
    return state


@pytest.mark.parametrize("status", ["500 Internal Server Error", "502 Bad Gateway", "503 Service Unavailable"])
def test_push_is_retried_after_server_errors(bucket, uri, outage, capsys, status):
    with open_working_directory(uri) as directory:
        write_files(directory.path, NEW_FILES)
        outage.update(request_count=4, status=status)
    assert "Retrying for up to 300 s" in capsys.readouterr().err
    assert read_bucket_files(bucket) == NEW_FILES and not directory.path.exists()


def test_failed_final_push_keeps_the_local_copy(bucket, uri, outage, monkeypatch, capsys):
    monkeypatch.setattr(s3, "RETRY_TIMEOUT_SECONDS", 0)
    with pytest.raises(InputError, match="Cannot use"), open_working_directory(uri) as directory:
        write_files(directory.path, NEW_FILES)
        outage.update(request_count=1000)
    assert read_local_files(Path(re.search(r"kept in (.+)\.", capsys.readouterr().err)[1])) == NEW_FILES


def test_file_over_the_copy_limit_is_published_without_a_server_side_copy(bucket, uri, monkeypatch):
    monkeypatch.setattr(s3_sync, "MAX_COPY_BYTES", 5)
    monkeypatch.setattr(s3.S3Prefix, "copy_object", lambda *_: pytest.fail("CopyObject would reject this size."))
    push_files(uri, NEW_FILES)
    assert read_bucket_files(bucket) == NEW_FILES


@pytest.mark.parametrize("suffix", ["", "/"])
def test_log_may_be_a_partitioned_directory(bucket, capsys, suffix):
    for user in "ab":
        bucket.put_object(Key=f"logs/user={user}/part-0.csv", Body=b"item,feedback\nx,click\ny,skip\nz,skip\n")
    bucket.put_object(Key="logs/_SUCCESS", Body=b"")
    assert run_command(["inspect", f"s3://{bucket.name}/logs{suffix}"]) == 0
    assert "6 events of 2 users" in capsys.readouterr().out


def test_concurrent_run_is_refused(bucket, uri):
    with open_working_directory(uri) as first:
        with pytest.raises(InputError, match="Another run"), open_working_directory(uri):
            pass
        write_files(first.path, {"summary.json": "first"})
    assert read_bucket_files(bucket) == {"summary.json": "first"}


def test_lease_of_a_killed_run_expires(bucket, uri):
    bucket.put_object(Key="run/.recsimu/claims/killed", Body=b"never renewed")
    start_time = time.monotonic()
    with open_working_directory(uri) as directory:
        assert time.monotonic() - start_time >= s3_lease.LEASE_SECONDS
        write_files(directory.path, {"summary.json": "resumed"})
    assert read_bucket_files(bucket) == {"summary.json": "resumed"}


def test_run_that_lost_its_lease_does_not_push(bucket, uri):
    with pytest.raises(InputError, match="Another run"), open_working_directory(uri) as directory:
        bucket.put_object(Key="run/.recsimu/claims/successor", Body=b"alive")
        write_files(directory.path, {"summary.json": "late"})
    assert read_bucket_files(bucket) == {}


def test_fetched_file_keeps_its_name_and_bytes(bucket):
    bucket.put_object(Key="logs/events.csv.gz", Body=b"bytes")
    with fetch_file(f"s3://{bucket.name}/logs/events.csv.gz") as log:
        assert (log.name, log.read_bytes()) == ("events.csv.gz", b"bytes")
    with pytest.raises(InputError, match="no file or directory at"), fetch_file(f"s3://{bucket.name}/logs/other.csv"):
        pass


@pytest.mark.parametrize("invalid_uri", ["s3://", "s3://no-such-bucket/run"])
def test_invalid_uri_raises_input_error(s3_resource, invalid_uri):
    with pytest.raises(InputError, match=invalid_uri), open_working_directory(invalid_uri):
        pass


def test_local_paths_are_not_copied(tmp_path):
    with open_working_directory(tmp_path) as directory, fetch_file(str(tmp_path / "log.csv")) as log:
        assert (directory.path, log) == (tmp_path, tmp_path / "log.csv")
