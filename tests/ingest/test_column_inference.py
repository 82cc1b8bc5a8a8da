"""Inference of column roles, and rejection of item columns that hold lists."""

import numpy as np
import pytest
from log_tables import build_user_columns, drop_columns, generate_columns, list_events

from recsimu.errors import InputError
from recsimu.ingest.reader import read_log

COLUMNS = generate_columns()


@pytest.mark.parametrize(
    "header",
    [
        ("UserID", "movieId", "Timestamp", "Event"),
        ("visitorid", "video_id", "time_ms", "event type"),
        ("user_id:token", "item_id:token", "timestamp:float", "label"),
        (" Session ID ", "ITEM", "step", "action"),
    ],
)
def test_roles_are_inferred_from_standard_names(header):
    columns = dict(zip(header, (["a", "a"], ["x", "y"], [2, 1], ["click", "skip"]), strict=True))
    log = read_log(columns | {"colour": ["red", "red"]})
    assert list_events(log) == [("a", "y", "skip"), ("a", "x", "click")]
    assert log.reading.unused == ("colour",)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        (COLUMNS | {"customer_id": COLUMNS["user"]}, {}, "user, customer_id.*--user"),
        (COLUMNS | {"rating": COLUMNS["step"]}, {}, "feedback, rating.*--feedback"),
        (drop_columns(COLUMNS, "item"), {}, "no item column.*--item"),
        (drop_columns(COLUMNS, "feedback"), {}, "no feedback column"),
        (COLUMNS, {"user": "who"}, "--user names 'who'"),
        (COLUMNS, {"user": "user,step"}, "--user takes one column, not 'user,step'"),
        (COLUMNS, {"user": "item", "item": "item"}, "'item' is named twice"),
        (COLUMNS, {"slate": "step"}, "--position"),
        (
            build_user_columns(is_like=[0, 1], long_view=[0, 1], is_click=[0, 1]),
            {},
            "--feedback is_click,long_view,is_like",
        ),
    ],
)
def test_ambiguous_or_missing_column_is_rejected(columns, options, message):
    with pytest.raises(InputError, match=message):
        read_log(columns, **options)


def build_templated_items(template):
    generator = np.random.default_rng(0)
    steps = np.arange(200)
    cells = [template.format(*generator.choice(40, 3, replace=False)) for _ in steps]
    return {"user": steps % 10, "item": cells, "step": steps, "clicked": steps % 3 == 0}


@pytest.mark.parametrize("template", ["[{}, {}]", "['a{}' 'a{}']", "{{{},{}}}", "{}|{}|{}", "N{} N{} N{}", "{},{}"])
def test_list_in_an_item_cell_is_rejected(template):
    with pytest.raises(InputError, match="'item' holds lists"):
        read_log(build_templated_items(template))


@pytest.mark.parametrize("template", ["shop{}|{}", "Film {}, The (19{})", "[REC] {}", "SKU {}"])
def test_title_or_composite_key_is_one_id(template):
    columns = build_templated_items(template)
    assert set(read_log(columns).item_ids.to_pylist()) == set(columns["item"])
