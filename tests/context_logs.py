"""A log in which the context and a user feature decide which items are clicked, and simulators fitted to it."""

from functools import cache

import numpy as np
import pyarrow as pa

import recsimu

USER_COUNT = 300
STEP_COUNT = 40
ITEM_COUNT = 80
TOPIC_COUNT = 4
SEGMENTS = ("students", "parents")
TAB_RATES = {"home": 0.8, "search": 0.8, "ads": 0.1}
"""The click rate of the preferred topic in each tab. That of the other topics is an eighth of it."""


def get_preferred_topic(segment, tab):
    return 2 * (tab == "search") + SEGMENTS.index(segment)


def get_topic(item_id):
    return int(item_id.removeprefix("i")) % TOPIC_COUNT


def create_user_table():
    users = np.arange(USER_COUNT)
    return pa.table(
        {
            "user_id": [f"member{user}" for user in users],
            "segment": np.array(SEGMENTS)[users % 2],
            "age": np.random.default_rng(1).integers(18, 70, USER_COUNT),
            "email": [f"secret{user // 5}@example.org" for user in users],
        }
    )


def create_event_table(slate_size=1):
    """Items are drawn uniformly. The column `battery` has no effect."""
    rng = np.random.default_rng(0)
    users, steps, positions = np.indices((USER_COUNT, STEP_COUNT // slate_size, slate_size)).reshape(3, -1)
    tabs = rng.choice(list(TAB_RATES), len(users) // slate_size).repeat(slate_size)
    items = rng.permuted(np.tile(np.arange(ITEM_COUNT), (USER_COUNT, 1)), axis=1)[:, :STEP_COUNT].ravel()
    is_preferred = items % TOPIC_COUNT == 2 * (tabs == "search") + users % 2
    rates = np.array([TAB_RATES[tab] for tab in tabs]) * np.where(is_preferred, 1, 1 / 8)
    columns = {
        "user_id": [f"member{user}" for user in users],
        "step": steps,
        "item_id": [f"i{item}" for item in items],
        "feedback": np.where(rng.random(len(users)) < rates, "click", "skip"),
        "tab": tabs,
        "battery": rng.random(len(users) // slate_size).round(3).repeat(slate_size),
    }
    return pa.table(columns | ({"position": positions} if slate_size > 1 else {}))


@cache
def get_context_log(slate_size=1):
    slate = "step" if slate_size > 1 else None
    log = recsimu.read_log(create_event_table(slate_size), slate=slate, context=["tab", "battery"])
    return log.with_user_features(recsimu.read_users(create_user_table()))


@cache
def get_context_simulator(slate_size=1):
    return recsimu.fit(get_context_log(slate_size), members=2, passes=6 if slate_size == 1 else 1)
