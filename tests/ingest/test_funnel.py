"""Detection of funnel logs, and attribution of feedback to impressions."""

import numpy as np
import pytest
from log_tables import FUNNEL_COLUMNS, build_user_columns, count_feedback, generate_columns, list_events, list_feedback

from recsimu.errors import InputError
from recsimu.ingest.reader import read_log


def build_funnel_columns(negative_label, positive_label):
    """Build 100 impressions, of which 25 are followed by a row of positive feedback."""
    items = np.concatenate([np.arange(100), np.arange(0, 100, 4)])
    return {
        "user": items % 5,
        "item": items,
        "step": range(125),
        "event": [negative_label] * 100 + [positive_label] * 25,
    }


def test_feedback_is_attributed_to_the_latest_earlier_impression():
    log = read_log(FUNNEL_COLUMNS)
    assert list_events(log) == [
        ("u", "a", "impression"),
        ("u", "b", "hide"),
        ("u", "a", "purchase"),
        ("u", "d", "click"),
    ]
    assert log.reading.credited == 4
    assert [(drop.rows, drop.first) for drop in log.reading.drops] == [(1, "row 6")]


def test_negative_option_makes_its_class_the_impression():
    log = read_log(build_user_columns(item=["a", "b", "a"], event=["view", "view", "addtocart"]), negative="view")
    assert list_events(log) == [("u", "a", "addtocart"), ("u", "b", "view")]
    assert log.reading.chosen


def test_impressions_that_denote_skips_are_not_a_funnel():
    columns = generate_columns()
    columns["feedback"] = np.where(columns["feedback"] == "skip", "impression", columns["feedback"])
    assert read_log(columns).events == 600
    columns["item"] %= 12
    with pytest.raises(InputError, match="--no-funnel"):
        read_log(columns)
    assert read_log(columns, funnel=False).events == 600


def test_funnel_within_one_day_keeps_every_click():
    events = ["impression", "click", "impression", "click", "impression"]
    columns = {"user": ["u"] * 5, "item": ["a"] * 5, "date": ["2024-01-13"] * 5, "event": events}
    assert list_feedback(read_log(columns, order="oldest-first")) == ["click", "click", "impression"]
    assert count_feedback(read_log(columns, order="unknown")) == {"impression": 1, "click": 2}


@pytest.mark.parametrize(("negative", "positive"), [("view_item_list", "select_item"), (3, 7), ("view", "click")])
def test_funnel_is_detected_under_any_names(negative, positive):
    log = read_log(build_funnel_columns(negative, positive), reward={negative: 0, positive: 1})
    assert count_feedback(log) == {str(negative): 75, str(positive): 25}


@pytest.mark.parametrize(("negative", "positive"), [(0, 1), ("skip", "click")])
def test_funnel_of_skip_rows_requires_the_funnel_option(negative, positive):
    columns = build_funnel_columns(negative, positive)
    with pytest.raises(InputError, match="--funnel"):
        read_log(columns)
    log = read_log(columns, funnel=True)
    assert count_feedback(log) == {"skip": 75, "click": 25}
    assert count_feedback(read_log(columns, reference_schema=log.reading)) == {"skip": 75, "click": 25}
    assert read_log(columns, funnel=False).events == 125


def test_repeats_in_a_small_catalog_are_not_a_funnel():
    generator = np.random.default_rng(0)
    columns = {
        "user": np.arange(600) % 10,
        "item": generator.integers(8, size=600),
        "step": range(600),
        "event": generator.choice(["swipe_left", "swipe_right"], 600, p=[0.8, 0.2]),
    }
    assert read_log(columns, reward="swipe_left=0,swipe_right=1").events == 600
