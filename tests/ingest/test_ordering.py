"""Event order, ties, duplicates and slates."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from log_tables import (
    START_TIME,
    build_user_columns,
    count_feedback,
    drop_columns,
    generate_columns,
    get_description,
    list_events,
    list_feedback,
)

from recsimu.data.log import SESSION_CENSORED, SESSION_CONTINUED, SESSION_ENDED
from recsimu.errors import InputError
from recsimu.ingest.reader import read_log

UNTIMED_COLUMNS = {"user": list("uuuvvv"), "item": list("abcbca"), "clicked": [0, 1, 0, 1, 0, 0]}
UNSORTED_SECONDS = START_TIME + np.array([30, 10, 20, 5, 6, 7])


def test_ties_are_broken_by_position_or_else_by_item_hash():
    columns = build_user_columns(item=list(range(101)), step=[0] * 100 + [1], clicked=[0] * 100 + [1])
    tied_items = read_log(columns).item[:100]
    assert abs(np.corrcoef(tied_items, np.arange(100))[0, 1]) < 0.3
    assert read_log(columns | {"position": np.arange(101)[::-1]}).item.tolist() == [*range(99, -1, -1), 100]


def test_day_resolution_requires_the_order_option():
    columns = generate_columns(item_count=10**6)
    expected = list_events(read_log(columns))
    table = pa.table(drop_columns(columns, "step") | {"date": 20240101 + columns["step"] // 10})
    with pytest.raises(InputError, match=r"only days.*--order"):
        read_log(table)
    assert list_events(read_log(table, order="oldest-first")) == expected
    assert list_events(read_log(table[::-1], order="newest-first")) == expected


def test_row_order_is_used_without_a_time_column():
    expected = list_events(read_log(generate_columns()))
    table = pa.table(drop_columns(generate_columns(), "step"))
    assert list_events(read_log(table)) == expected
    assert list_events(read_log(table[::-1], order="newest-first")) == expected


@pytest.mark.parametrize("sort_column", ["feedback", "item"])
def test_sorted_rows_without_a_time_column_are_rejected(sort_column):
    table = pa.table(drop_columns(generate_columns(), "step")).sort_by(sort_column)
    with pytest.raises(InputError, match=f"sorted by {sort_column}"):
        read_log(table)
    assert read_log(table, order="unknown").events == 600


def test_day_column_is_used_only_if_steps_restart_daily():
    columns = build_user_columns(day=[7, 1, 1], step=[0, 1, 2], clicked=[0, 1, 0], comment=["", "fine", ""])
    assert read_log(columns).item.tolist() == [0, 1, 2]
    assert read_log(columns | {"step": [0, 0, 1]}).item.tolist() == [1, 2, 0]


def test_steps_that_restart_per_session_are_not_interleaved():
    columns = build_user_columns(session=["b", "b", "a", "a"], step=[1, 2, 1, 2], clicked=[0, 1, 0, 1])
    with pytest.raises(InputError, match="restarts in every session"):
        read_log(columns)
    assert read_log(columns, order="oldest-first").item.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("source_format", ["csv", "parquet", "pandas"])
@pytest.mark.parametrize(
    ("name", "times"),
    [
        ("derived_tstamp", UNSORTED_SECONDS.astype("datetime64[s]")),
        ("zeit", [f"14.11.2023 22:13:{second % 100:02}" for second in UNSORTED_SECONDS]),
        ("serverTimeMillis", UNSORTED_SECONDS * 1000),
    ],
)
def test_time_column_with_a_nonstandard_name_requires_an_option(tmp_path, source_format, name, times):
    source = frame = pd.DataFrame(UNTIMED_COLUMNS | {name: times})
    if source_format != "pandas":
        source = tmp_path / f"log.{source_format}"
        getattr(frame, f"to_{source_format}")(source, index=False)
    with pytest.raises(InputError, match=f"--time {name}"):
        read_log(source)
    assert read_log(source, time=name).item.tolist() == [1, 2, 0, 1, 2, 0]
    assert read_log(source, order="oldest-first").item.tolist() == [0, 1, 2, 1, 2, 0]


def test_attribute_dates_and_other_numbers_do_not_affect_the_order():
    unused_columns = {
        "release_date": ["2001-01-01", "1999-01-01", "2000-01-01", "1999-01-01", "2000-01-01", "2001-01-01"],
        "request_id": UNSORTED_SECONDS,
        "load_time": [3, 1, 2, 3, 1, 2],
        "derived_tstamp": np.sort(UNSORTED_SECONDS),
    }
    log = read_log(UNTIMED_COLUMNS | unused_columns)
    assert log.item.tolist() == [0, 1, 2, 1, 2, 0]
    assert "row order agrees with the times in 'derived_tstamp'" in get_description(log)


def test_constant_time_of_day_requires_the_order_option():
    columns = UNTIMED_COLUMNS | {"timestamp": ["00:00:00"] * 6}
    with pytest.raises(InputError, match=r"same value in every row.*--order"):
        read_log(columns)
    log = read_log(columns, order="newest-first")
    assert log.item.tolist() == [2, 1, 0, 0, 2, 1]
    assert read_log(columns, reference_schema=log.reading).item.tolist() == log.item.tolist()


def build_repeated_items(period_times):
    """Build two periods of 20 events on 4 items. Every tenth event is a click."""
    indices = np.arange(40)
    events = np.where(indices % 10, "skip", "click")
    return pa.table({"user": ["u"] * 40, "item": indices % 4, "time": np.repeat(period_times, 20), "event": events})


def test_duplicates_are_merged_with_the_strongest_feedback():
    log = read_log(build_user_columns(item=list("aaab"), step=[1, 1, 1, 2], event=["skip", "like", "click", "skip"]))
    assert list_feedback(log) == ["like", "skip"]
    assert (log.reading.duplicates, log.reading.dropped) == (2, 0)


def test_repeats_at_a_fine_time_are_merged():
    log = read_log(build_repeated_items([START_TIME, START_TIME + 7]))
    assert (log.events, log.reading.duplicates) == (8, 32)


@pytest.mark.parametrize("times", [["2024-01-13", "2024-01-14"], ["2024-01-13 10:00", "2024-01-13 15:00"], [1, 2]])
def test_repeats_at_a_coarse_time_remain_separate_events(times):
    table = build_repeated_items(times)
    log = read_log(table, order="oldest-first")
    assert log.item.tolist() == [0, 1, 2, 3] * 10
    assert log.feedback.tolist() == ([1] + [0] * 9) * 4
    assert "as another: 32. They are kept" in get_description(log)

    unordered_log = read_log(table, order="unknown")
    assert count_feedback(unordered_log) == {"skip": 36, "click": 4}
    assert list_events(read_log(table[::-1], order="unknown")) == list_events(unordered_log)


def test_repeats_at_a_coarse_time_are_merged_only_within_a_slate():
    columns = {"item": list("aabab"), "page": [1, 1, 1, 2, 2], "position": [1, 1, 2, 1, 2], "clicked": [0, 1, 0, 0, 0]}
    log = read_log(columns | {"user": ["u"] * 5, "date": ["2024-01-13"] * 5}, slate="page")
    assert log.item.tolist() == [0, 1, 0, 1]
    assert log.feedback.tolist() == [1, 0, 0, 0]


def test_slates_are_in_position_order_with_the_session_label_on_the_last_row():
    columns = build_user_columns(
        step=[1, 0, 0, 1, 2, 2],
        position=[2, 2, 1, 1, 1, 2],
        session=[0, 0, 0, 0, 1, 1],
        clicked=[0, 1] * 3,
        pscore=[0.5, 0.25] * 3,
    )
    log = read_log(columns, slate="step", position="position")
    assert log.item.tolist() == [2, 1, 3, 0, 4, 5]
    assert log.slot.tolist() == [0, 1] * 3
    assert log.session_ended[log.slot == 0].tolist() == [SESSION_CONTINUED] * 3
    assert log.session_ended[log.slot == 1].tolist() == [SESSION_CONTINUED, SESSION_ENDED, SESSION_CENSORED]
    assert log.propensity.tolist() == [0.5, 0.25, 0.25, 0.5, 0.5, 0.25]
    with pytest.raises(InputError, match="same position"):
        read_log(columns, slate="session")
