"""Times, context and outcomes."""

from datetime import UTC, datetime

import numpy as np
import pytest
from log_tables import FUNNEL_COLUMNS, START_TIME, build_user_columns, drop_columns, generate_columns, get_description

from recsimu import InputError, fit, read_log

SECONDS = [START_TIME + 61, START_TIME]


@pytest.mark.parametrize(
    "times",
    [
        SECONDS,
        [second * 1000 for second in SECONDS],
        [second * 10**9 + 999 for second in SECONDS],
        [datetime.fromtimestamp(second, UTC) for second in SECONDS],
        ["2023-11-14 23:14:21+01:00", "2023-11-14 22:13:20Z"],
    ],
)
def test_time_is_in_epoch_milliseconds(times):
    log = read_log(drop_columns(build_user_columns(click=[0, 1], time=times), "step"))
    assert log.time.dtype == np.int64
    assert log.time.tolist() == [START_TIME * 1000, (START_TIME + 61) * 1000]


def test_only_dates_give_a_time():
    columns = drop_columns(build_user_columns(click=[0, 1]), "step")
    assert read_log(columns | {"date": [19700103, 19700102]}).time.tolist() == [86_400_000, 172_800_000]
    for time_columns in ({}, {"step": [1, 2]}, {"day": [1, 2]}):
        assert read_log(columns | time_columns).time is None
    log = read_log(columns | {"day": [2, 1], "time": ["08:00", "09:00"]})
    assert (log.time, log.feedback.tolist()) == (None, [1, 0])


def test_context_and_outcomes_follow_their_events():
    columns = build_user_columns(
        step=[3, 1, 2],
        is_click=[0, 1, 1],
        is_like=["no", "yes", ""],
        watch=["0", "1,5", "12"],
        tab=[" a", "NULL", "b"],
    )
    log = read_log(columns, feedback="is_click,is_like", context=["Tab"], outcomes="watch,is_like")
    assert log.context["tab"].to_pylist() == [None, "b", "a"]
    assert log.outcomes["watch"].dtype == np.float32
    np.testing.assert_array_equal(list(log.outcomes.values()), [[1.5, 12, 0], [1, np.nan, 0]])
    assert "blank is_like, taken as unknown and not as 0: 1, first at row 3" in get_description(log)
    prefix = log.select_users(np.array([0]), np.array([2]))
    assert (prefix.context["tab"].to_pylist(), prefix.outcomes["watch"].tolist()) == ([None, "b"], [1.5, 12])
    later_log = read_log(drop_columns(columns, "watch"), reference_schema=log.reading)
    assert (list(later_log.context), list(later_log.outcomes)) == (["tab"], ["is_like"])


@pytest.mark.parametrize(
    ("values", "options", "message"),
    [
        (["1", "long"], {"outcomes": ["x"]}, "'long' at row 2"),
        ([1, np.inf], {"outcomes": ["x"]}, "inf at row 2"),
        ([np.nan, np.nan], {"outcomes": ["x"]}, "blank in every event"),
        ([1, 2], {"outcomes": ["item"]}, "already the user, item"),
        ([1, 2], {"context": ["click"]}, "known before the item is chosen"),
        ([1, 2], {"context": ["y"]}, "--context names 'y'"),
    ],
)
def test_invalid_columns_are_refused(values, options, message):
    with pytest.raises(InputError, match=message):
        read_log(build_user_columns(click=[0, 1], x=values), **options)


def test_funnel_attributes_outcomes_and_keeps_the_context_of_the_impression():
    columns = FUNNEL_COLUMNS | {"revenue": [0, 0, 0, None, 20, 5, -3, 2, 2], "tab": list(range(9))}
    log = read_log(columns, context=["tab"], outcomes=["revenue"])
    assert log.outcomes["revenue"].tolist() == [0, -3, 20, 2]
    assert log.context["tab"].to_pylist() == [0, 1, 2, 8]


@pytest.mark.parametrize("step", [1, -1])
def test_duplicates_merge_in_any_row_order(step):
    columns = {
        "user": ["u"] * 4,
        "item": list("aabb"),
        "time": [START_TIME + second for second in (1, 1, 2, 2)],
        "click": [1, 0, 0, 0],
        "dwell": [None, 7, 3, 3],
        "tab": list("wxzy"),
    }
    log = read_log({name: values[::step] for name, values in columns.items()}, context=["tab"], outcomes=["dwell"])
    assert (log.outcomes["dwell"].tolist(), log.context["tab"].to_pylist()) == ([7, 3], ["w", "y"])


def test_simulator_stores_no_time(tmp_path):
    columns = drop_columns(generate_columns(item_count=30), "step")
    log = read_log(columns | {"time": START_TIME + 61 * np.arange(600)})
    fit(log, members=1, passes=0.1, rounds=4).save(tmp_path / "simulator")
    content = b"".join(path.read_bytes() for path in (tmp_path / "simulator").iterdir())
    for time in log.time:
        assert time.tobytes() not in content
        assert str(time // 1000).encode() not in content


def test_spreadsheet_dates_are_reported():
    log = read_log(drop_columns(build_user_columns(click=[0, 1], time=[45362.5, 45362.25]), "step"))
    assert (log.time, log.feedback.tolist()) == (None, [1, 0])
    assert "spreadsheet's dates" in get_description(log)
