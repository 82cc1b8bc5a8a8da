"""Mutual exclusion of the runs on one S3 URI."""

import threading
import time
import uuid
from contextlib import suppress

from recsimu.errors import InputError
from recsimu.storage.s3 import S3Prefix, call_with_retries

LEASE_SECONDS = 30.0
"""A lease that is not renewed for this long expires, and another run may acquire the URI."""
RENEWALS_PER_LEASE = 6
POLLS_PER_LEASE = 20


class S3Lease:
    """An exclusive lease on a prefix, held for the duration of a `with` block.

    A process writes its lease object and then lists all lease objects. S3 listings are strongly consistent, so at least
    one of two competing processes sees the other. The holder renews its lease by rewriting the object with random
    content. A waiting process polls for that change, so no clocks of different machines are compared.
    """

    LEASE_PREFIX = ".recsimu/claims"

    def __init__(self, prefix: S3Prefix) -> None:
        self.prefix = prefix
        self.name = f"{self.LEASE_PREFIX}/{uuid.uuid4().hex}"
        self.released = threading.Event()
        self.renewal_thread = threading.Thread(target=self._renew_lease, daemon=True)

    def __enter__(self) -> S3Lease:
        call_with_retries(self._acquire_lease, self.prefix.uri)
        self.renewal_thread.start()
        return self

    def _acquire_lease(self) -> None:
        self._wait_for_lease_expiry()
        self.prefix.write_object(self.name, uuid.uuid4().bytes)
        try:
            self.check_ownership()
        except InputError:
            self.prefix.delete_object(self.name)
            raise

    def __exit__(self, *_: object) -> None:
        self.released.set()
        self.renewal_thread.join()
        with suppress(OSError):
            self.prefix.delete_object(self.name)

    def check_ownership(self) -> None:
        """Raise InputError unless this lease is the only one on the prefix."""
        if self.prefix.list_names(self.LEASE_PREFIX) != {self.name}:
            raise self._build_conflict_error()

    def _wait_for_lease_expiry(self) -> None:
        other_names = self.prefix.list_names(self.LEASE_PREFIX) - {self.name}
        leases = {name: self.prefix.read_object(name) for name in other_names}
        deadline = time.monotonic() + LEASE_SECONDS
        while leases and time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / POLLS_PER_LEASE)
            if any(self.prefix.read_object(name) != content for name, content in leases.items()):
                raise self._build_conflict_error()
        for name in leases:
            self.prefix.delete_object(name)

    def _renew_lease(self) -> None:
        while not self.released.wait(LEASE_SECONDS / RENEWALS_PER_LEASE):
            with suppress(OSError):
                if self.prefix.read_object(self.name) is not None:
                    self.prefix.write_object(self.name, uuid.uuid4().bytes)

    def _build_conflict_error(self) -> InputError:
        return InputError(f"Another run is using {self.prefix.uri}. Wait for it to finish, or use another --out.")
