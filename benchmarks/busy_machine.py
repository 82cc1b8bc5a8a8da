"""Time `fit` and `evaluate` on two cores, one of them busy, against one idle core. Linux only.

    python benchmarks/busy_machine.py

Each is timed through the command line and through a Python program that imports NumPy and torch before recsimu. The
exit status is 1 if a ratio exceeds MAX_RATIO. Run it on an otherwise idle machine.
"""

import math
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import pyarrow.parquet as pq
from console import RECSIMU_COMMAND, create_parser, print_header, print_row

from recsimu.worlds.catalog import WORLDS
from recsimu.worlds.table import table_of

MAX_RATIO = 1.5
TIMEOUT_RATIO = 3
SETUP_CONFIG = """
[simulator]
passes = 0.5
[job]
trials = 1
agent_steps = 1000
episodes = 20
"""
"""The cost of `evaluate` is independent of the weights, so the run that it reads is trained minimally."""


def build_commands(episode_count):
    host_program = "import numpy, torch; import recsimu; "
    fit_call = "recsimu.fit(recsimu.read_log('events.parquet'))"
    policies = "{name: recsimu.load_policy(f'run/policies/{name}') for name in ('greedy', 'dqn', 'ddpg')}"
    evaluate_call = f"recsimu.evaluate('run/simulator', {policies}, episodes={episode_count})"
    return {
        "`recsimu fit`": [*RECSIMU_COMMAND, "fit", "events.parquet", "--out", "simulator"],
        "`recsimu evaluate`": [*RECSIMU_COMMAND, "evaluate", "run", "--episodes", str(episode_count)],
        "`recsimu.fit`": [sys.executable, "-c", host_program + fit_call],
        "`recsimu.evaluate`": [sys.executable, "-c", host_program + evaluate_call],
    }


def start_process(command, cores, **options):
    return subprocess.Popen(["taskset", "--cpu-list", ",".join(map(str, cores)), *command], **options)


@contextmanager
def occupy_core(core):
    with start_process([sys.executable, "-c", "while True: pass"], [core]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_seconds(command, cores, directory, timeout=None):
    """Return the wall-clock time of `command`, or infinity if it exceeds `timeout`."""
    start_time = time.perf_counter()
    with start_process(command, cores, cwd=directory, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            output, _ = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # SIGTERM lets recsimu stop its Ray processes.
            process.terminate()
            return math.inf
    if process.returncode:
        sys.exit(f"{command} exited with status {process.returncode}:\n{output.decode()}")
    return time.perf_counter() - start_time


def prepare_run(directory, user_count, cores):
    """Write events.parquet and run/ to `directory`."""
    pq.write_table(table_of(WORLDS["shop"](seed=0).log(user_count)), directory / "events.parquet")
    (directory / "setup.toml").write_text(SETUP_CONFIG)
    command = [*RECSIMU_COMMAND, "run", "events.parquet", "--out", "run", "--config", "setup.toml"]
    measure_seconds(command, cores, directory)


def main():
    parser = create_parser(__doc__)
    parser.add_argument("--users", type=int, default=500, help="users in the log, with 100 events each")
    parser.add_argument("--episodes", type=int, default=1000, help="episodes per policy in `evaluate`")
    arguments = parser.parse_args()
    cores = sorted(os.sched_getaffinity(0))[:2]
    if len(cores) < 2:
        parser.error(f"two cores are required, but the CPU affinity is {cores}")
    idle_core, busy_core = cores

    # By default SIGTERM skips `finally` blocks, which would leave the busy loop running.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    ratios = []
    with tempfile.TemporaryDirectory() as directory:
        prepare_run(Path(directory), arguments.users, cores)
        print_header("Workload", "One idle core (s)", "Two cores, one busy (s)", "Ratio")
        for name, command in build_commands(arguments.episodes).items():
            idle_seconds = measure_seconds(command, [idle_core], directory)
            with occupy_core(busy_core):
                busy_seconds = measure_seconds(command, cores, directory, timeout=TIMEOUT_RATIO * idle_seconds)
            ratio = busy_seconds / idle_seconds
            ratios.append(ratio)
            print_row(name, f"{idle_seconds:.1f}", f"{busy_seconds:.1f}", f"{ratio:.2f}")
    sys.exit(1 if max(ratios) > MAX_RATIO else 0)


if __name__ == "__main__":
    main()
