"""Logs with event times: a news site whose articles expire, and a stationary long tail."""

from functools import cache

import numpy as np
import pyarrow as pa

import recsimu

DAY = 24 * 3600 * 1000
START = int(np.datetime64("2024-03-01", "ms").astype(np.int64))
DAY_COUNT = 20
ARTICLE_COUNT = 100
LIFETIME_DAYS = 4
FIRST_DAYS = np.linspace(-LIFETIME_DAYS + 1, DAY_COUNT - 1, ARTICLE_COUNT)
"""The day on which each article is published."""
CLICK_RATES = np.linspace(0.8, 0.05, ARTICLE_COUNT)
"""Older articles are better, and those that are live together are nearly equal, so no policy can gain much."""


def build_table(users, items, days, clicks=None):
    clicks = np.arange(len(users)) % 3 == 0 if clicks is None else clicks
    times = START + (days * DAY).astype(np.int64)
    return pa.table({"user_id": users, "item_id": items, "timestamp": times, "click": clicks.astype(int)})


@cache
def get_news_table(user_count=600, events_per_user=25):
    """Each user is active for three days, and is shown live articles at random."""
    rng = np.random.default_rng(0)
    users = np.repeat(np.arange(user_count), events_per_user)
    days = (rng.uniform(0, DAY_COUNT, user_count)[users] + rng.uniform(0, 3, len(users))) % DAY_COUNT
    first_items = np.searchsorted(FIRST_DAYS, days - LIFETIME_DAYS)
    items = rng.integers(first_items, np.searchsorted(FIRST_DAYS, days))
    return build_table(users, items, days, rng.random(len(users)) < CLICK_RATES[items])


@cache
def get_news_log():
    return recsimu.read_log(get_news_table())


def sample_stationary_events(seed, exponent=1.0, event_count=20_000, item_count=3000):
    """Return users, items and days. Item frequencies follow Zipf's law, and the traffic decays."""
    rng = np.random.default_rng(seed)
    weights = np.arange(1.0, item_count + 1) ** -exponent
    items = rng.choice(item_count, event_count, p=weights / weights.sum())
    return rng.integers(500, size=event_count), items, DAY_COUNT * rng.random(event_count) ** 2
