"""Feedback formats, class order and rewards."""

import numpy as np
import pytest
from log_tables import build_user_columns, list_feedback

from recsimu.data.log import FeedbackLabels
from recsimu.errors import InputError
from recsimu.ingest.reader import read_log

CLICK_CLASSES = FeedbackLabels(("skip", "click"), (0, 1))
LIKE_CLASSES = FeedbackLabels(("skip", "like"), (0, 1))


@pytest.mark.parametrize(
    ("columns", "options", "expected_classes", "expected_codes"),
    [
        (
            {"event": ["Buy", "skip", " CLICK", "hide", "clicked"]},
            {"reward": "purchase=5"},
            FeedbackLabels(("hide", "skip", "click", "buy"), (-1, 0, 1, 5), 1),
            [3, 1, 2, 0, 2],
        ),
        (
            {"event": ["skip", "share", "purchase", "click"]},
            {"reward": {"share": 1.5}},
            FeedbackLabels(("skip", "click", "share", "purchase"), (0, 1, 1.5, 2)),
            [0, 2, 3, 1],
        ),
        ({"clicked": ["Yes", "no"]}, {}, CLICK_CLASSES, [1, 0]),
        ({"clicked": [True, False]}, {}, CLICK_CLASSES, [1, 0]),
        ({"skipped": [1.0, 0.0]}, {"feedback": "skipped"}, CLICK_CLASSES, [0, 1]),
        ({"action": [0, 4, 1]}, {"reward": "0=0,1=1,4=-1"}, FeedbackLabels(("4", "0", "1"), (-1, 0, 1), 1), [1, 0, 2]),
        ({"rating": ["0,5", "3,5", "4", "5"]}, {}, LIKE_CLASSES, [0, 0, 1, 1]),
        ({"rating": [1, 4, 7, 8, 10]}, {}, LIKE_CLASSES, [0, 0, 0, 1, 1]),
        ({"rating": [1, 3, 5]}, {"positive_from": 3}, LIKE_CLASSES, [0, 1, 1]),
        ({"watch_ratio": np.float32([0.1, 0.7])}, {"positive_from": 0.7}, LIKE_CLASSES, [0, 1]),
        (
            {"is_hate": [0, 0, 0, 1], "is_click": [0, 1, 1, 0], "is_like": [0, 0, 1, 0]},
            {"feedback": "is_hate,is_click,is_like"},
            FeedbackLabels(("is_hate", "skip", "is_click", "is_like"), (-1, 0, 1, 2), 1),
            [1, 2, 3, 0],
        ),
    ],
)
def test_feedback_format_gives_classes_and_codes(columns, options, expected_classes, expected_codes):
    log = read_log(build_user_columns(**columns), **options)
    assert log.classes == expected_classes
    assert log.feedback.tolist() == expected_codes
    assert log.reading.chosen == ("rating" in columns)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"feedback": ["skip", "click"]}, {"reward": "buy=3"}, "--reward names 'buy'"),
        ({"feedback": ["skip", "click"]}, {"reward": "click"}, "NAME=NUMBER"),
        ({"feedback": [b"skip", b"\xff"]}, {}, "not UTF-8"),
        ({"feedback": ["skip", "zap"]}, {}, "zap.*--reward"),
        ({"feedback": [0, 1, 4]}, {}, "codes.*--reward"),
        ({"watch_time": [0.5, 12.0, 40.5]}, {}, "--positive-from 12"),
        ({"rating": [1, 2, 3, 5, 99]}, {}, "scale.*--positive-from"),
        ({"event": ["view", "addtocart", "transaction"]}, {}, "users chose.*--negative view"),
        ({"event": ["click", "click"]}, {}, "users chose"),
        ({"clicked": [1, 1]}, {}, "only positive"),
        ({"clicked": [0, 0]}, {}, "no positive"),
        ({"a": [0, 1], "b": [0, 0.5]}, {"feedback": "a,b"}, "'b' as a flag"),
    ],
)
def test_unusable_feedback_is_rejected(columns, options, message):
    with pytest.raises(InputError, match=message):
        read_log(build_user_columns(**columns), **options)


@pytest.mark.parametrize(
    ("name", "expected_codes"),
    [
        *[(name, [0, 0, 1]) for name in ("skip_2", "wasSkipped30s", "is_bounce", "not_liked", "no_click_7d")],
        *[(name, [1, 1, 0]) for name in ("not_skipped", "click_2", "engaged", "skipper_click")],
    ],
)
def test_flag_polarity_follows_the_column_name(name, expected_codes):
    log = read_log(build_user_columns(**{name: [True, True, False]}), feedback=name)
    assert log.feedback.tolist() == expected_codes


@pytest.mark.parametrize("name", ["click_after_skip", "user_disliked", "thumbs_down_1"])
def test_ambiguous_flag_requires_rewards(name):
    columns = build_user_columns(**{name: [True, True, False]})
    with pytest.raises(InputError, match="--reward false=N,true=N"):
        read_log(columns, feedback=name)
    assert read_log(columns, feedback=name, reward="true=0,false=1").feedback.tolist() == [0, 0, 1]


def test_negative_flags_get_no_positive_reward():
    columns = build_user_columns(skip_2=[1, 0, 0], user_disliked=[0, 1, 0], is_like=[0, 0, 1])
    log = read_log(columns, feedback="skip_2,user_disliked,is_like")
    assert np.take(log.classes.rewards, log.feedback).tolist() == [0, -1, 1]


def test_feedback_is_converted_to_given_classes():
    classes = FeedbackLabels(("skip", "click", "purchase"), (0, 1, 5))
    assert list_feedback(read_log(build_user_columns(feedback=["buy"]), classes=classes)) == ["purchase"]
    with pytest.raises(InputError, match="did not learn: like"):
        read_log(build_user_columns(feedback=["like"]), classes=classes)
