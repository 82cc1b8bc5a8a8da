"""A `shop` log with the statistics of the paper's data set: a large long-tailed catalog and short histories."""

from dataclasses import replace

import numpy as np

from recsimu.data.log import Log, lengths_to_offsets
from recsimu.errors import InputError
from recsimu.worlds.catalog import PERSONALIZED_LOGGER, WORLDS
from recsimu.worlds.logger import sample_topics
from recsimu.worlds.tastes import PreferenceWorld
from recsimu.worlds.world import LOG_STREAM, UserStates

USER_COUNT = 272_250
ITEM_COUNT = 1_355_255
MEAN_STEPS = 40.5
MIN_STEPS = 5
STEP_COUNT_DISPERSION = 2
"""The shape parameter of the negative binomial distribution of history lengths."""
MIN_IMPRESSIONS = 5
MIN_SCALE = 0.001


def paper_shaped(scale: float = 1.0, seed: int = 0) -> tuple[PreferenceWorld, Log]:
    """Return a world and its log, with `scale` times the paper's numbers of users, items and events."""
    if scale < MIN_SCALE:
        raise InputError(f"scale must be at least {MIN_SCALE}, not {scale}: fewer users cannot cover every item.")
    user_count = round(scale * USER_COUNT)
    item_count = round(scale * ITEM_COUNT)
    item_epsilon = MIN_IMPRESSIONS * item_count / (MEAN_STEPS * user_count)
    logger = replace(PERSONALIZED_LOGGER, popularity_weight=2.0, item_epsilon=item_epsilon)
    world = WORLDS["shop"](seed=seed, items=item_count, logger=logger)

    rng = world.create_rng(LOG_STREAM)
    users = world.sample_users(user_count, rng)
    success_probability = STEP_COUNT_DISPERSION / (STEP_COUNT_DISPERSION + MEAN_STEPS - MIN_STEPS)
    step_counts = MIN_STEPS + rng.negative_binomial(STEP_COUNT_DISPERSION, success_probability, user_count)

    # This logging policy ignores feedback, so all of its items can be sampled in advance.
    event_users = np.repeat(np.arange(user_count), step_counts)
    event_topics = sample_topics(logger.compute_topic_probabilities(users), event_users, rng)
    event_items = _assign_items(world, event_topics, rng)
    next_event = lengths_to_offsets(step_counts)[:-1]

    def select_items(_: UserStates, rows: np.ndarray) -> np.ndarray:
        items = event_items[next_event[rows], None]
        next_event[rows] += 1
        return items

    return world, world.record_log(users, select_items, step_counts, rng)


def _assign_items(world: PreferenceWorld, event_topics: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample an item of each event's topic.

    The uniform component of the logging policy is stratified, so that every item gets at least `MIN_IMPRESSIONS`.
    """
    event_items = np.empty(len(event_topics), np.int32)
    for topic, topic_items in enumerate(world.items.items_by_topic):
        events = np.flatnonzero(event_topics == topic)
        uniform_probability = world.logger.item_epsilon / len(topic_items)
        weights = np.maximum(world.item_probabilities[topic_items] - uniform_probability, 0)
        remaining_count = len(events) - MIN_IMPRESSIONS * len(topic_items)
        impression_counts = MIN_IMPRESSIONS + rng.multinomial(remaining_count, weights / weights.sum())
        event_items[events] = rng.permutation(np.repeat(topic_items, impression_counts))
    return event_items
