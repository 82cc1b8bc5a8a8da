"""Connecting to Ray: a local instance that uses only the loopback interface, or an existing cluster."""

import atexit
import logging
import os
import secrets
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil

from recsimu.errors import InputError
from recsimu.runtime import ray_internals
from recsimu.runtime.threads import get_thread_environment

CONNECT_TIMEOUT_SECONDS = 10


@contextmanager
def ray_session(address: str | None = None, log_file: Path | None = None) -> Iterator[None]:
    """Connect to Ray for the duration of the block, and restore the previous state on exit.

    An existing connection is used unchanged. Otherwise this joins the cluster at `address` (or at `RAY_ADDRESS`, which
    `ray job submit` sets), or starts a local Ray that uses only the loopback interface. The output of Ray and its
    workers is appended to `log_file`, or discarded if that is None.
    """
    import ray

    if ray.is_initialized():
        yield
        return
    with _redirect_ray_logs(log_file), _connect_to_ray(address):
        yield


def ensure_ray() -> None:
    """Connect to Ray until the program exits, for objects that outlive any block, such as an RLlib algorithm.

    Call it before building one: by default, Tune and RLlib start a Ray that listens on every interface.
    """
    import ray

    if not ray.is_initialized():
        session = ExitStack()
        session.enter_context(_connect_to_ray(None))
        atexit.register(session.close)


def resolve_cluster_address(address: str | None) -> str | None:
    """Return the address that `ray_session(address)` would join, or None if it would start a local Ray."""
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    return None if address == "local" else address


@contextmanager
def _connect_to_ray(address: str | None) -> Iterator[None]:
    import ray

    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as session:
        if is_main_thread:
            previous_handler = signal.getsignal(signal.SIGTERM) or signal.SIG_DFL
            session.callback(signal.signal, signal.SIGTERM, previous_handler)
        with ray_internals.disable_uv_runtime_env():
            if cluster_address := resolve_cluster_address(address):
                session.callback(ray.shutdown)
                _join_cluster(cluster_address)
            else:
                session.enter_context(_start_local_ray())
        if is_main_thread:
            # Like the handler that `ray.init` sets, this runs the `finally` blocks, but with the usual exit status.
            signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
        yield


@contextmanager
def _start_local_ray() -> Iterator[None]:
    import ray

    environment = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        # Without a token, Ray would write one into the user's home directory.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # At Ray's default niceness of 15, a worker gets 3% of a core that it shares with another program.
        "RAY_worker_niceness": os.environ.get("RAY_worker_niceness", "0"),  # noqa: SIM112
        **get_thread_environment(),
    }
    ray_internals.reset_auth_token_cache()
    existing_processes = set(psutil.Process().children())
    ray_processes: set[psutil.Process] = set()
    try:
        with patch.dict(os.environ, environment), ray_internals.restrict_to_loopback():
            try:
                ray.init("local", include_dashboard=False)
            finally:
                ray_processes = set(psutil.Process().children()) - existing_processes
        yield
    finally:
        _stop_local_ray(ray_processes)


def _stop_local_ray(ray_processes: set[psutil.Process]) -> None:
    """Shut Ray down, then kill `ray_processes` and their descendants.

    `ray.shutdown` neither waits for the workers nor stops the processes of an interrupted `ray.init`.
    """
    import ray

    processes = set(ray_processes)
    for process in ray_processes:
        with suppress(psutil.NoSuchProcess):
            processes.update(process.children(recursive=True))
    try:
        ray.shutdown()
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=1)
        ray_internals.reset_auth_token_cache()


def _join_cluster(address: str) -> None:
    import ray

    if address != "auto":
        _check_cluster_address(address)
    try:
        ray.init(address)
    except ray.exceptions.AuthenticationError as error:
        raise InputError(
            f"The Ray cluster at {address} wants its token. "
            "Set RAY_AUTH_TOKEN to the output of `ray get-auth-token` on its head node."
        ) from error
    except ConnectionError as error:
        raise InputError(f"No Ray cluster answers at {address}. Start one, or omit the address.") from error


def _check_cluster_address(address: str) -> None:
    """Raise an `InputError` immediately in the cases where `ray.init` would retry for a minute or more."""
    host, _, port = address.rpartition(":")
    if "://" in address or not host or not port.isdigit():
        raise InputError(f"The Ray address must be HOST:PORT or 'auto', not {address!r}.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"No Ray cluster answers at {address}: {error}.") from error
    if not ray_internals.has_local_raylet():
        raise InputError(
            f"This machine is not a node of the Ray cluster at {address}. "
            "Run the command on a node, or submit it with `ray job submit`."
        )


@contextmanager
def _redirect_ray_logs(log_file: Path | None) -> Iterator[None]:
    logger = logging.getLogger("ray")
    if log_file:
        log_file.parent.mkdir(parents=True, exist_ok=True)
    handler = logging.FileHandler(log_file or os.devnull, encoding="utf-8")
    try:
        with patch.object(logger, "handlers", [handler]), ray_internals.redirect_worker_output(logger):
            yield
    finally:
        handler.close()
