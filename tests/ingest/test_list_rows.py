"""Rows that hold a list of the items shown."""

import numpy as np
import pyarrow as pa
import pytest
from log_tables import START_TIME, get_content, get_description, list_events, list_feedback

from recsimu import InputError, read_log

_GENERATOR = np.random.default_rng(0)
SLATES = [(500 + _GENERATOR.choice(40, size, replace=False)).tolist() for size in _GENERATOR.integers(1, 9, 30)]
LABELS = [(_GENERATOR.random(len(slate)) < 0.3).astype(int).tolist() for slate in SLATES]
CLICKED = [np.array(slate)[np.array(labels) == 1].tolist() for slate, labels in zip(SLATES, LABELS, strict=True)]
REQUESTS = {"user": [f"u{index % 3}" for index in range(30)], "time": [START_TIME + 61 * index for index in range(30)]}
FLAT_COLUMNS = {name: np.repeat(values, list(map(len, SLATES))) for name, values in REQUESTS.items()} | {
    "item": np.concatenate(SLATES),
    "click": np.concatenate(LABELS),
    "position": np.concatenate([np.arange(len(slate)) for slate in SLATES]),
}
LIST_FORMATTERS = {
    "Arrow": lambda values: values,
    "JSON": str,
    "Python text": lambda values: str(list(map(str, values))),
    "NumPy": lambda values: str(np.array(values, int)),
    "PostgreSQL": lambda values: "{" + ",".join(map(str, values)) + "}",
    "trailing separator": lambda values: "".join(f"{value};" for value in values),
    **{
        separator: lambda values, separator=separator: separator.join(map(str, values))
        for separator in ("|", ", ", " ")
    },
}


def assert_equals_flat_log(log):
    expected = read_log(FLAT_COLUMNS, slate="time")
    assert get_content(log) == get_content(expected)
    assert log.slot.tolist() == expected.slot.tolist()


def build_requests(**columns):
    row_count = len(next(iter(columns.values())))
    return {"user": ["u"] * row_count, "time": [START_TIME + 4001 * index for index in range(row_count)]} | columns


@pytest.mark.parametrize("list_format", LIST_FORMATTERS)
@pytest.mark.parametrize("feedback", [LABELS, CLICKED], ids=["parallel", "ids"])
def test_lists_equal_the_flat_log(list_format, feedback):
    format_list = LIST_FORMATTERS[list_format]
    table = pa.table(REQUESTS | {"items": list(map(format_list, SLATES)), "clicks": list(map(format_list, feedback))})
    log = read_log(table)
    assert_equals_flat_log(log)
    assert_equals_flat_log(read_log(table.take(np.arange(30)[::-1])))
    for index in range(30):
        later_log = read_log(table.slice(index, 1), reference_schema=log.reading)
        assert later_log.feedback.tolist() == LABELS[index]
    assert_equals_flat_log(read_log(FLAT_COLUMNS | {"slate": FLAT_COLUMNS["time"]}, reference_schema=log.reading))


@pytest.mark.parametrize("template", ["{}-{}", "{}:{}"])
def test_feedback_may_be_a_suffix(template):
    cells = [
        " ".join(map(template.format, slate, labels, strict=True)) for slate, labels in zip(SLATES, LABELS, strict=True)
    ]
    table = pa.table(REQUESTS | {"impressions": cells})
    log = read_log(table)
    assert_equals_flat_log(log)
    for index in range(30):
        assert read_log(table.slice(index, 1), reference_schema=log.reading).feedback.tolist() == LABELS[index]


def test_other_suffix_requires_the_option():
    columns = build_requests(items=[["a-1-7", "b-2-9"], ["b-2-7", "c-3-7"]])
    with pytest.raises(InputError, match="--feedback items for a suffix"):
        read_log(columns)
    log = read_log(columns, feedback="items", positive_from=8)
    assert list_events(log) == [("u", "a-1", "skip"), ("u", "b-2", "like"), ("u", "b-2", "skip"), ("u", "c-3", "skip")]


@pytest.mark.parametrize("no_click", [None, -1])
def test_one_clicked_id_may_be_blank(no_click):
    log = read_log(build_requests(items=[[5, 6], [6, 7], [5, 7]], clicked_item=[6, no_click, 5]))
    assert log.feedback.tolist() == [0, 1, 0, 0, 1, 0]


def test_id_column_beside_list_feedback_is_unused():
    log = read_log(build_requests(impressions=["5|6", "6|7"], label=["0|1", "1|0"], article_id=[5, 7]))
    assert (log.feedback.tolist(), log.reading.unused) == ([0, 1, 1, 0], ("article_id",))


@pytest.mark.parametrize("padding", [0, -1])
def test_padding_is_not_an_item(padding):
    padded_slates = [slate + [padding] * (8 - len(slate)) for slate in SLATES]
    assert_equals_flat_log(read_log(REQUESTS | {"items": padded_slates, "clicked": CLICKED}))


def test_ids_without_digits_may_be_separated_by_spaces():
    cells = [" ".join("a" * (item % 10 + 1) for item in slate) for slate in SLATES]
    assert len(read_log(REQUESTS | {"items": cells, "clicked": LABELS}).item_ids) == 10


def test_several_id_columns_are_flags():
    columns = build_requests(items=[[5, 6, 7]], clicked=[[5, 7]], bought=[[7]])
    assert list_feedback(read_log(columns, feedback="clicked,bought")) == ["clicked", "skip", "bought"]


def test_interactions_with_one_list_are_one_slate():
    columns = {
        "user_id": ["u"] * 5,
        "timestamp": [START_TIME + second for second in (0, 9, 30, 50, 9000)],
        "event_type": ["click", "click", "purchase", "purchase", "click"],
        "item_id": [1, 3, 3, 9, 2],
        "impression": ["1|2|3", "1|2|3", "1|2|3", None, "1|2|3"],
    }
    log = read_log(columns)
    assert list_feedback(log) == ["click", "skip", "purchase", "skip", "click", "skip"]
    assert log.slot.tolist() == [0, 1, 2] * 2
    assert "Dropped 1 row with an empty list of items, first at row 4" in get_description(log)


def test_funnel_of_nested_lists():
    lists = [[1, 2, 3], [3], [], [4, 1, 2], [4, 2]]
    columns = build_requests(
        event=["impression", "click", "scroll", "impression", "purchase"],
        items=[[{"item_id": item, "price": 1.5} for item in items] for items in lists],
    )
    log = read_log(columns, item="items.item_id")
    assert list_feedback(log) == ["impression", "impression", "click", "purchase", "impression", "purchase"]
    assert log.slot.tolist() == [0, 1, 2] * 2


def test_other_lists_follow_their_items():
    columns = build_requests(
        items=["7|8|9", "8|7"],
        click=["0|1|0", "0|0"],
        rank=["3|1|2", "1|2"],
        is_rand=["1|0|0", "0|1"],
        dwell=["0|2,5|0", "1|0"],
        tab=["a", "b"],
    )
    log = read_log(columns, feedback="click", outcomes=["dwell"], context=["tab"])
    assert log.item_ids.take(log.item).to_pylist() == list("89787")
    assert log.is_random.tolist() == [False, False, True, False, True]
    assert log.outcomes["dwell"].tolist() == [2.5, 0, 0, 1, 0]
    assert log.context["tab"].to_pylist() == list("aaabb")


def test_requests_at_one_time_stay_apart_unless_their_lists_are_equal():
    columns = build_requests(
        items=[[5, 6], [6, 7], [5, 6], [8]],
        click=[[0, 0], [0, 0], [0, 1], [0]],
        time=[START_TIME] * 3 + [START_TIME + 1],
    )
    log = read_log(columns)
    assert sorted(list_events(log)[:4]) == [
        ("u", "5", "skip"),
        ("u", "6", "click"),
        ("u", "6", "skip"),
        ("u", "7", "skip"),
    ]
    assert log.slot.tolist() == [0, 1, 0, 1, 0]


def test_list_of_another_length_is_dropped_with_its_row():
    short_index = next(index for index, slate in enumerate(SLATES) if len(slate) == 2)
    labels = [[1] if index == short_index else entry for index, entry in enumerate(LABELS)]
    log = read_log(REQUESTS | {"items": SLATES, "click": labels})
    assert [(drop.rows, drop.first) for drop in log.reading.drops] == [(2, f"row {short_index + 1}")]


@pytest.mark.parametrize(
    ("feedback", "message"),
    [
        ([index % 2 for index in range(30)], "one value for a whole list"),
        (["click" if index % 2 else "impression" for index in range(30)], "one value for a whole list"),
        ([[0]] * 30, "other lengths and other ids"),
        (CLICKED[::-1], "not in their row's list"),
    ],
    ids=["flag", "name", "position", "ids of another row"],
)
def test_feedback_that_fits_no_item_is_refused(feedback, message):
    with pytest.raises(InputError, match=message):
        read_log(REQUESTS | {"items": SLATES, "feedback": feedback})


def test_slate_size_limit():
    def build_columns(size):
        return build_requests(items=[[1, 2], list(range(size))], clicked=[[], [250]])

    log = read_log(build_columns(300))
    assert log.slot.tolist() == [0, 1, *range(300)]
    assert log.slot[log.feedback == 1].tolist() == [250]
    with pytest.raises(InputError, match=r"301 items in one slate, and the limit is 300.*row 2"):
        read_log(build_columns(301))
