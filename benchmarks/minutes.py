"""Measure the duration of each stage of `recsimu run`, and the peak memory of all of its processes together.

python benchmarks/minutes.py LOG --out DIR [the flags of `run`]
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow.parquet
from console import RECSIMU_COMMAND, create_parser, print_header, print_row

POLL_INTERVAL_SECONDS = 1.0
STAGE_GROUPS = {"fit": ["fit"], "agents": ["dqn", "ddpg"], "evaluation and report": ["evaluate", "report"]}
"""On one machine the agents train at the same time, so only the sum of their seconds is meaningful."""


def measure_child_memory():
    """Return the proportional set size of all descendant processes in bytes, which counts a shared page once."""
    total_bytes = 0
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            total_bytes += process.memory_full_info().pss
    return total_bytes


def profile_run(run_arguments, output_directory):
    if output_directory.exists():
        sys.exit(f"--out {output_directory} already exists. A resumed run cannot be timed.")
    start_time = time.perf_counter()
    peak_bytes = 0
    with subprocess.Popen([*RECSIMU_COMMAND, "run", *run_arguments, "--out", output_directory]) as process:
        while process.poll() is None:
            peak_bytes = max(peak_bytes, measure_child_memory())
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_INTERVAL_SECONDS)
    if process.returncode:
        sys.exit(process.returncode)
    total_seconds = time.perf_counter() - start_time

    stage_seconds = json.loads((output_directory / "summary.json").read_text())["seconds"]
    trial_seconds = pyarrow.parquet.read_table(output_directory / "trials.parquet")["seconds"].to_pylist()
    durations = {"trials": sum(trial_seconds) / os.process_cpu_count()}
    durations |= {name: sum(stage_seconds[stage] for stage in stages) for name, stages in STAGE_GROUPS.items()}
    durations["start-up and coordination"] = total_seconds - sum(durations.values())
    durations["total"] = total_seconds
    print_header("Stage", "Seconds", "Fraction")
    for name, seconds in durations.items():
        print_row(name, f"{seconds:.0f}", f"{seconds / total_seconds:.0%}")
    print(f"\nPeak memory: {peak_bytes / 1e9:.1f} GB\n", flush=True)


def main():
    parser = create_parser(__doc__)
    parser.allow_abbrev = False
    parser.add_argument("--out", type=Path, required=True, help="a directory that does not exist yet")
    arguments, run_arguments = parser.parse_known_args()
    profile_run(run_arguments, arguments.out)


if __name__ == "__main__":
    main()
