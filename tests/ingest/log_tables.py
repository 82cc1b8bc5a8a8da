"""Builders of small logs, and accessors for the result of reading one."""

import csv
import io
from itertools import pairwise

import numpy as np
import pyarrow as pa

START_TIME = 1_700_000_000

HEADER = ("user_id", "item_id", "timestamp", "event")
ROWS = [
    (f"u{index % 3}", f"café{index * 7 % 11}", START_TIME + 61 * index, "skip" if index % 4 else "click")
    for index in range(40)
]

FUNNEL_COLUMNS = {
    "user": ["u"] * 9,
    "item": ["a", "b", "a", "a", "a", "c", "b", "d", "d"],
    "time": [1, 2, 3, 4, 5, 6, 7, 8, 8],
    "event": ["impression", "impression", "impression", "click", "purchase", "click", "hide", "click", "impression"],
}


def build_user_columns(**columns):
    """Build one user's events on distinct items in step order. `columns` adds or replaces columns."""
    row_count = len(next(iter(columns.values())))
    steps = list(range(row_count))
    return {"user": ["u"] * row_count, "item": [f"i{step}" for step in steps], "step": steps} | columns


def generate_columns(user_count=20, history_length=30, item_count=500):
    generator = np.random.default_rng(0)
    row_count = user_count * history_length
    return {
        "user": np.repeat(np.arange(user_count), history_length),
        "item": generator.integers(item_count, size=row_count),
        "step": np.tile(np.arange(history_length), user_count),
        "feedback": generator.choice(["skip", "click", "like"], row_count, p=[0.6, 0.3, 0.1]),
    }


def drop_columns(columns, *names):
    return {name: values for name, values in columns.items() if name not in names}


def build_table(rows):
    return pa.table(dict(zip(HEADER, zip(*rows, strict=True), strict=True)))


def format_csv(rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


CLEAN_CSV = format_csv([HEADER, *ROWS])


def write_file(directory, content, name="log.csv"):
    path = directory / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def list_feedback(log):
    return [log.classes.names[code] for code in log.feedback]


def list_events(log):
    user_ids = log.user_ids.take(log.get_event_users()).to_pylist()
    item_ids = log.item_ids.take(log.item).to_pylist()
    return list(zip(user_ids, item_ids, list_feedback(log), strict=True))


def count_feedback(log):
    return dict(zip(log.classes.names, np.bincount(log.feedback).tolist(), strict=True))


def get_content(log):
    arrays = (log.offsets, log.item, log.feedback, log.user_ids, log.item_ids)
    return [array.tolist() for array in arrays], log.classes


def get_description(log):
    return "\n".join(log.reading.describe())


def list_item_tokens(features):
    return [
        [features.names[token] for token in features.tokens[start:end]] for start, end in pairwise(features.offsets)
    ]
