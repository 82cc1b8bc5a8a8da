"""Held-out events follow the training events, in whole slates and, where the log allows it, whole sessions."""

import numpy as np
import pyarrow as pa
import pytest

from recsimu.data.log import SESSION_CONTINUED, SESSION_ENDED, FeedbackLabels, Log
from recsimu.data.splits import compute_training_lengths, get_validation_and_test_masks

USER_COUNT = 200


def build_log(history_length, **columns):
    """Every user has the same values in `columns`."""
    event_count = USER_COUNT * history_length
    return Log(
        offsets=np.arange(USER_COUNT + 1) * history_length,
        item=np.zeros(event_count, np.int32),
        feedback=np.zeros(event_count, np.int8),
        user_ids=pa.array(map(str, range(USER_COUNT))),
        item_ids=pa.array(["item"]),
        classes=FeedbackLabels(("skip", "click"), (0, 1)),
        **{name: np.resize(np.array(values, np.int8), event_count) for name, values in columns.items()},
    )


def test_validation_events_precede_test_events():
    validation_mask, test_mask = get_validation_and_test_masks(build_log(100))
    np.testing.assert_array_equal(np.flatnonzero(validation_mask[:100]), range(81, 90))
    np.testing.assert_array_equal(np.flatnonzero(test_mask[:100]), range(90, 100))


def test_short_histories_contribute_the_held_out_fraction_on_average():
    assert compute_training_lengths(build_log(5)).mean() == pytest.approx(4.5, abs=0.02)


def test_a_single_event_is_kept_for_training():
    assert set(compute_training_lengths(build_log(1))) == {1}


def test_no_slate_is_split():
    assert set(compute_training_lengths(build_log(20, slot=range(4)))) == {16}


def test_complete_sessions_are_held_out_whole():
    lengths = compute_training_lengths(build_log(14, session_ended=[SESSION_CONTINUED] * 6 + [SESSION_ENDED]))
    assert set(lengths) == {7, 14}
    assert np.mean(lengths == 7) == pytest.approx(0.2, abs=0.02)
