"""Runs Python programs in a subprocess, optionally under the trace that checks for traffic beyond loopback."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

TRACE_SCRIPT = Path(__file__).parent / "cluster" / "trace_loopback.py"


def can_trace():
    has_tools = all(map(shutil.which, ("strace", "ip", "unshare", "ps")))
    return has_tools and subprocess.run(["unshare", "--map-root-user", "--net", "true"]).returncode == 0


requires_tracing = pytest.mark.skipif(not can_trace(), reason="requires strace, iproute2 and network namespaces")


def run_program(program, *, is_traced=False, **environment):
    """A traced program runs in a separate network namespace, with no route out."""
    command = [sys.executable, "-c", program]
    if is_traced:
        command = [sys.executable, TRACE_SCRIPT, *command]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
