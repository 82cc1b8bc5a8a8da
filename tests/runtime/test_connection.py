"""Starting a local Ray, and joining a cluster."""

import signal
import socket

import ray
from traced_programs import requires_tracing, run_program

from recsimu.runtime import get_cluster_resources, ray_session


def test_session_reuses_an_existing_connection_and_keeps_it_open(ray_running):
    with ray_session():
        assert get_cluster_resources().nodes == 1
    assert ray.is_initialized()


def test_unreachable_or_malformed_address_raises_an_input_error():
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        result = run_program(f"""
import sys
from recsimu.errors import InputError
from recsimu.runtime import ray_session
assert "ray" not in sys.modules
for address in ("127.0.0.1:{non_listening_socket.getsockname()[1]}", "no-port"):
    try:
        ray_session(address).__enter__()
    except InputError as error:
        print(error)
""")
    unreachable_message, malformed_message = result.stdout.splitlines()
    assert "No Ray cluster answers" in unreachable_message
    assert "HOST:PORT" in malformed_message


@requires_tracing
def test_local_ray_uses_only_loopback_and_its_log_file_and_cleans_up_on_sigterm(tmp_path):
    home_directory = tmp_path / "home"
    home_directory.mkdir()
    program = f"""
import os, pathlib, signal, time
import ray
from recsimu.runtime import parallel_map, ray_internals, ray_session
log_file = pathlib.Path({str(tmp_path / "ray.log")!r})
with ray_session(log_file=log_file):
    assert ray_internals.is_token_auth_enabled() and "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" not in os.environ
    parallel_map(lambda shared, job: print("worker output"), [0], None)
    while "worker output" not in log_file.read_text():
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)
"""
    result = run_program(program, is_traced=True, HOME=str(home_directory))
    assert f" 0 went beyond loopback; 0 processes left; exit status {128 + signal.SIGTERM}" in result.stdout
    assert "worker output" not in result.stdout
    assert result.stderr == ""
    assert list(home_directory.iterdir()) == []


@requires_tracing
def test_trace_detects_an_open_port_an_external_address_and_an_orphan_process():
    program = """
import socket, subprocess
socket.create_server(("", 0))
socket.socket(type=socket.SOCK_DGRAM).connect(("192.0.2.2", 9))
subprocess.Popen(["sleep", "60"])
"""
    result = run_program(program, is_traced=True)
    assert result.returncode == 1
    assert " 3 went beyond loopback; 1 processes left" in result.stdout
