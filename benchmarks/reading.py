"""Time `read_log` against pyarrow alone, which reads the same file and sorts it by user and time."""

import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from console import create_parser
from timing import time_call

from recsimu import read_log

EVENTS_PER_USER = 100
EVENTS_PER_ITEM = 7
START_TIMESTAMP = 1_700_000_000
DURATION_SECONDS = 30 * 86_400


def generate_events(event_count, text_ids, sort_by_user):
    """Return 30 days of events with a long-tailed item distribution."""
    rng = np.random.default_rng(0)
    user_ids = pa.array(rng.integers(event_count // EVENTS_PER_USER, size=event_count))
    item_ids = pa.array((event_count // EVENTS_PER_ITEM * rng.random(event_count) ** 3).astype(np.int64))
    if text_ids:
        user_ids = pc.binary_join_element_wise("u", user_ids.cast(pa.string()), "")
        item_ids = pc.binary_join_element_wise("i", item_ids.cast(pa.string()), "")
    timestamps = START_TIMESTAMP + np.sort(rng.integers(DURATION_SECONDS, size=event_count))
    feedback = pa.array(["skip", "click", "purchase"]).take(rng.choice(3, event_count, p=[0.8, 0.18, 0.02]))
    table = pa.table({"user_id": user_ids, "item_id": item_ids, "timestamp": timestamps, "feedback": feedback})
    return table.sort_by("user_id") if sort_by_user else table


def read_with_pyarrow(path):
    table = pyarrow.parquet.read_table(path) if path.suffix == ".parquet" else pyarrow.csv.read_csv(path)
    return table.sort_by([("user_id", "ascending"), ("timestamp", "ascending")])


def measure_min_seconds(read_file, path, repeat_count):
    """Return the minimum wall-clock time and the minimum CPU time, by clock name."""
    wall_seconds = []
    cpu_seconds = []
    for _ in range(repeat_count):
        cpu_start_time = time.process_time()
        wall_seconds.append(time_call(read_file, path)[1])
        cpu_seconds.append(time.process_time() - cpu_start_time)
    return {"wall": min(wall_seconds), "CPU": min(cpu_seconds)}


def main():
    parser = create_parser(__doc__)
    parser.add_argument("events", type=int, nargs="?", default=10_000_000)
    parser.add_argument("--text-ids", action="store_true", help="use ids such as u17 instead of integers")
    parser.add_argument("--by-user", action="store_true", help="sort the rows by user instead of by time")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        table = generate_events(arguments.events, text_ids=arguments.text_ids, sort_by_user=arguments.by_user)
        paths = {"csv": Path(directory, "log.csv"), "parquet": Path(directory, "log.parquet")}
        pyarrow.csv.write_csv(table, paths["csv"])
        pyarrow.parquet.write_table(table, paths["parquet"])
        del table
        for file_format, path in paths.items():
            pyarrow_seconds = measure_min_seconds(read_with_pyarrow, path, arguments.repeats)
            recsimu_seconds = measure_min_seconds(read_log, path, arguments.repeats)
            for clock, seconds in recsimu_seconds.items():
                print(
                    f"{file_format:8}{clock:5}pyarrow {pyarrow_seconds[clock]:6.2f} s   "
                    f"read_log {seconds:6.2f} s   ratio {seconds / pyarrow_seconds[clock]:.2f}"
                )


if __name__ == "__main__":
    main()
