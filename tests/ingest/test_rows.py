"""Row filters, and the accounting of dropped rows."""

import pytest
from log_tables import HEADER, ROWS, START_TIME, build_user_columns, format_csv, generate_columns, write_file

from recsimu.errors import InputError
from recsimu.ingest.reader import read_log


def test_invalid_rows_are_counted_with_their_first_line(tmp_path):
    rows = [
        ("A title",),
        HEADER,
        *ROWS[:2],
        (),
        ("u0", "", 5, "skip"),
        (*ROWS[0], "extra"),
        ("u0", "x", "", "skip"),
        *ROWS,
        *ROWS,
        ("u0", "x", START_TIME + 1),
    ]
    log = read_log(write_file(tmp_path, format_csv(rows)))
    assert {drop.cause: (drop.rows, drop.first) for drop in log.reading.drops} == {
        "no item": (1, "line 6"),
        "more cells than the header": (1, "line 7"),
        "no time": (1, "line 8"),
        "no feedback": (1, "line 89"),
    }


def test_invalid_rows_are_limited_to_five_percent():
    columns = generate_columns()
    assert read_log(columns | {"item": [None] * 30 + ["x"] * 570}).events == 570
    with pytest.raises(InputError, match="31 with no item, first at row 1"):
        read_log(columns | {"item": [None] * 31 + ["x"] * 569})


@pytest.mark.parametrize(
    ("where", "expected_items"),
    [("tab=1", [0, 1]), ("tab!=1", [2, 3, 4, 5]), (["tab=1", "tab=2"], [0, 1, 2, 3]), ("tab=", [4, 5])],
)
def test_where_selects_rows(where, expected_items):
    columns = build_user_columns(item=range(6), tab=[1.0, 1.0, 2.0, 2.0, None, None], clicked=[0, 1] * 3)
    log = read_log(columns, where=where)
    assert log.item_ids.to_pylist() == list(map(str, expected_items))
    assert log.reading.filtered == 6 - len(expected_items)


@pytest.mark.parametrize(("where", "message"), [("step=99", "leaves no rows"), ("step", "COLUMN=VALUE")])
def test_invalid_where_is_rejected(where, message):
    with pytest.raises(InputError, match=message):
        read_log(generate_columns(), where=where)
