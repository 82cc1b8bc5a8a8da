"""Formats of event times, and of the numbers and dates in an item table."""

from datetime import date, timedelta

import pytest
from log_tables import START_TIME, build_user_columns, drop_columns, list_item_tokens

from recsimu.data.log import SESSION_CENSORED, SESSION_CONTINUED, SESSION_ENDED
from recsimu.errors import InputError
from recsimu.ingest.item_features import read_items
from recsimu.ingest.reader import read_log

PRICES = [50.25 * multiple for multiple in range(1, 41)]
DATES = [date(2024, 1, 1) + timedelta(days=9 * index) for index in range(40)]


@pytest.mark.parametrize(
    "time_columns",
    [
        {"time": ["2024-01-13T23:30:00Z", "2024-01-14T00:10:00+01:00", "2024-01-13 19:00:00-05:00"]},
        {"time": ["13/01/2024 23:30", "13/01/2024 23:10", "14/01/2024 0:00"]},
        {"time": ["1/13/24 11:30 PM", "1/13/24 11:10 PM", "1/14/24 12:00 AM"]},
        {"time": ["Sat, 13 Jan 2024 23:30:00 GMT", "January 13th, 2024 at 11:10 pm", "Sun Jan 14 00:00:00 +0000 2024"]},
        {"time": [20240113233000, 20240113231000, 20240114000000]},
        {"time": [1705188600000, 1705187400000, 1705190400000]},
        {"time": ["1,705,188,600.5", "1,705,187,400", "1,705,190,400"]},
        {"date": ["2024-01-13", "2024-01-13", "2024-01-14"], "time": ["23:30:00", "23:10:00", "00:00:00"]},
    ],
)
def test_time_formats_give_the_same_order_and_intervals(time_columns):
    log = read_log(drop_columns(build_user_columns(clicked=[0, 1, 0], **time_columns), "step"), session_gap="25m")
    assert log.item.tolist() == [1, 0, 2]
    assert log.session_ended.tolist() == [SESSION_CONTINUED, SESSION_ENDED, SESSION_CENSORED]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2024 10:00", "02/01/2024 11:30"], "--dates day-first"),
        (["13/02/2024 10:00", "02/13/2024 11:30"], "one date format"),
        ([START_TIME, START_TIME * 1000], "mixes units"),
        (["1.7E+09", "1.71E+09"], "spreadsheet has rounded"),
        (["10:00", "11:00"], "date column"),
        (["999", "1.000"], "thousands"),
        (["soon", "later"], "cannot be read.*'soon'"),
    ],
)
def test_ambiguous_times_are_rejected(times, message):
    with pytest.raises(InputError, match=message):
        read_log(drop_columns(build_user_columns(time=times, clicked=[0, 1]), "step"))


def read_item_column(cells, **options):
    return read_items({"item_id": range(len(cells)), "value": cells}, **options)


def tokenize_cells(cells, **options):
    return list_item_tokens(read_item_column(cells, **options))


@pytest.mark.parametrize(
    ("values", "cells"),
    [
        (PRICES, [f"${price:,.2f}" for price in PRICES]),
        (PRICES, [f"EUR {price}" for price in PRICES]),
        (PRICES, [f"{price:.2f}".replace(".", ",") for price in PRICES]),
        (PRICES, [f"{price:_.2f}\xa0€".replace(".", ",").replace("_", ".") for price in PRICES]),
        (PRICES, [f"{price} min" for price in PRICES]),
        ([3.5, 4.0, 4.5] * 5, ["3,5", "4", "4,5"] * 5),
        *[(DATES, [f"{day:{pattern}}" for day in DATES]) for pattern in ("%d/%m/%Y", "%d.%m.%y", "%b %d, %Y")],
    ],
    ids=lambda cells: str(cells[0]),
)
def test_formatted_quantities_give_the_tokens_of_typed_values(values, cells):
    features = read_item_column(values)
    expected = list_item_tokens(features)
    assert all(len(tokens) == 1 for tokens in expected)
    assert tokenize_cells(cells) == expected
    assert tokenize_cells(cells[-1:], names=features.names) == expected[-1:]


@pytest.mark.parametrize("values", [PRICES, DATES])
@pytest.mark.parametrize("text_count", [1, 60])
def test_text_among_quantities_is_counted_as_blank(values, text_count):
    features = read_item_column([*map(str, values), *["on request"] * text_count])
    assert list_item_tokens(features) == tokenize_cells(values) + [[]] * text_count
    assert f"count as blank: {text_count}, first 'on request' at row 41." in features.notes[-1]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["39,68", "3,17,40", "5"] * 5, ["value=39", "value=68"]),
        ([f"1.{minor}.3" for minor in range(1, 13)] * 2, ["value=1.1.3"]),
        (["80s", "90s"] * 5, ["value=80s"]),
    ],
)
def test_tags_and_categories_are_not_quantities(cells, expected):
    assert tokenize_cells(cells)[0] == expected


def test_mixed_currencies_are_rejected():
    with pytest.raises(InputError, match="mixes the currencies"):
        read_item_column(["$5", "6 €", "$7"])


def test_ambiguous_item_dates_require_the_dates_option():
    cells = [f"01/{month:02}/2024" for month in range(1, 13)]
    with pytest.raises(InputError, match="--dates day-first"):
        read_item_column(cells)
    assert tokenize_cells(cells, dates="day-first") == tokenize_cells([date(2024, month, 1) for month in range(1, 13)])
