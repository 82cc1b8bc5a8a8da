"""Session-end labels and their censoring."""

import numpy as np
import pyarrow as pa
import pytest
from log_tables import START_TIME, build_user_columns, drop_columns, generate_columns

from recsimu.data.log import SESSION_CENSORED, SESSION_CONTINUED, SESSION_ENDED
from recsimu.errors import InputError
from recsimu.ingest.reader import read_log

END_PROBABILITY = 0.2


def generate_session_columns(generator, user_count, sessions_per_user):
    session_lengths = generator.geometric(END_PROBABILITY, user_count * sessions_per_user)
    sessions = np.repeat(np.arange(len(session_lengths)), session_lengths)
    steps = np.arange(len(sessions))
    users = sessions // sessions_per_user
    return {"user": users, "session": sessions, "item": steps % 97, "step": steps, "clicked": steps % 2}


def compute_session_end_rate(log):
    return (log.session_ended[log.session_ended != SESSION_CENSORED] == SESSION_ENDED).mean()


def test_censoring_leaves_the_session_end_rate_unbiased():
    generator = np.random.default_rng(0)
    expected_rate = pytest.approx(END_PROBABILITY, abs=0.008)
    complete_columns = generate_session_columns(generator, user_count=6000, sessions_per_user=2)
    assert compute_session_end_rate(read_log(complete_columns)) == expected_rate

    columns = generate_session_columns(generator, user_count=3000, sessions_per_user=12)
    event_indices = columns["step"] - np.searchsorted(columns["user"], columns["user"])
    truncated_by_length = pa.table(columns).filter(event_indices < 10)
    assert compute_session_end_rate(read_log(truncated_by_length)) == expected_rate

    user_start_times = START_TIME + generator.integers(600, size=3000)
    times = user_start_times[columns["user"]] + 60 * event_indices + 600 * (columns["session"] % 12)
    truncated_by_time = pa.table(drop_columns(columns, "step") | {"time": times}).filter(times < START_TIME + 1500)
    assert compute_session_end_rate(read_log(truncated_by_time)) == expected_rate
    log_from_gaps = read_log(truncated_by_time.drop_columns("session"), session_gap="5m")
    assert compute_session_end_rate(log_from_gaps) == expected_rate


def test_sessions_without_users_are_not_censored():
    log = read_log(drop_columns(build_user_columns(session=["a", "a", "b"], clicked=[0, 1, 0]), "user"))
    assert log.session_ended.tolist() == [SESSION_CONTINUED, SESSION_ENDED, SESSION_ENDED]


@pytest.mark.parametrize(("session_gap", "message"), [("30", "with its unit"), ("30m", "requires times of day")])
def test_unusable_session_gap_is_rejected(session_gap, message):
    with pytest.raises(InputError, match=message):
        read_log(generate_columns(), session_gap=session_gap)
