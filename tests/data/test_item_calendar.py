"""Finding the items that left the catalog."""

from dataclasses import replace

import numpy as np
import pytest
from timed_logs import (
    DAY_COUNT,
    FIRST_DAYS,
    LIFETIME_DAYS,
    build_table,
    get_news_log,
    sample_stationary_events,
)

import recsimu
from recsimu.data.item_calendar import find_departures, fit_calendar
from recsimu.data.vocabulary import Vocabulary


def find_departed_ids(users, items, days):
    log = recsimu.read_log(build_table(users, items, days))
    departed_items, _ = find_departures(log, log.time)
    return set(map(int, log.item_ids.take(departed_items).to_pylist()))


@pytest.mark.parametrize("exponent", [0.5, 1.0, 1.5])
@pytest.mark.parametrize("seed", range(3))
def test_no_item_leaves_a_stationary_long_tail(seed, exponent):
    assert not find_departed_ids(*sample_stationary_events(seed, exponent))


def test_a_removed_item_leaves_and_declining_items_stay():
    users, items, days = sample_stationary_events(0)
    is_removed = (items == 0) & (days > 2)
    has_declined = (items >= 3) & (items < 200) & (days > 4) & (np.random.default_rng(1).random(len(items)) > 0.1)
    is_kept = ~is_removed & ~has_declined
    assert find_departed_ids(users[is_kept], items[is_kept], days[is_kept]) == {0}


def test_a_burst_of_one_user_is_no_departure():
    users, items, days = sample_stationary_events(0)
    users[:200] = 0
    items[:200] = 9999
    days[:200] = np.linspace(1, 1.01, 200)
    assert not find_departed_ids(users, items, days)


def test_an_absence_of_less_than_a_day_is_no_departure():
    users, items, days = sample_stationary_events(0)
    items[(items == 0) & (days > 4)] = 1
    assert find_departed_ids(users, items, days) == {0}
    assert not find_departed_ids(users, items, days / DAY_COUNT)


def test_the_calendar_of_a_news_log_has_the_expired_articles_and_covers_every_event():
    log = get_news_log()
    vocabulary = Vocabulary.from_log(log)
    result = fit_calendar(log, vocabulary)
    last_days = FIRST_DAYS[np.array(vocabulary.ids.to_pylist(), int)] + LIFETIME_DAYS
    is_departed = result.calendar.is_departed[1:]
    assert is_departed[last_days < DAY_COUNT - 2].all()
    assert not is_departed[last_days >= DAY_COUNT].any()
    assert (result.calendar.first_periods[1:][last_days > LIFETIME_DAYS + 2] > 0).all()
    periods = result.compute_periods(log.time)
    assert not result.calendar.flag_unavailable(vocabulary.encode_events(log).item, periods).any()
    assert fit_calendar(replace(log, time=None), vocabulary) is None
