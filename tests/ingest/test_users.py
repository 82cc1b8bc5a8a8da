"""Placeholder ids, sessions as users, and user sampling."""

import numpy as np
import pytest
from log_tables import START_TIME, build_user_columns, drop_columns, generate_columns, list_events

from recsimu.errors import InputError
from recsimu.ingest.reader import read_log


def test_placeholder_user_requires_the_anonymous_option():
    columns = drop_columns(generate_columns(user_count=60, history_length=10), "step")
    columns["time"] = START_TIME + np.arange(600)
    columns["user"] = np.where(columns["user"] < 30, -1, columns["user"])
    with pytest.raises(InputError, match="--anonymous=-1"):
        read_log(columns)
    assert read_log(columns, anonymous="").users == 31

    log = read_log(columns, anonymous="-1")
    assert (log.users, log.reading.dropped) == (30, 300)
    log_with_sessions = read_log(columns | {"session": np.arange(600) // 10}, anonymous="-1")
    assert (log_with_sessions.users, log_with_sessions.events) == (60, 600)


def test_substituted_session_is_distinct_from_the_user_with_its_id():
    log = read_log(build_user_columns(user=["7", None], session=["1", "7"], clicked=[0, 1]))
    assert list_events(log) == [("7", "i0", "skip"), ("session:7", "i1", "click")]


def test_sample_users_keeps_whole_users_after_where():
    columns = generate_columns(user_count=200, history_length=10) | {"tab": np.tile([0.0, 1.0], 1000)}
    log = read_log(columns, where="tab=1", sample_users=0.3)
    assert log.users == pytest.approx(60, abs=13)
    assert set(log.lengths) == {5}
    assert log.reading.filtered == 2000 - log.events
    assert log.reading.dropped == 0
