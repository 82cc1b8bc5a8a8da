"""The logging policy of a built-in world. It samples a topic, then an item of that topic.

With two stages, the cost of a sample is independent of the catalog size and the propensities are exact.
"""

from dataclasses import dataclass

import numpy as np

from recsimu.worlds.items import TOPIC_COLUMNS, ItemCatalog
from recsimu.worlds.world import UserStates

GROUP_MARGIN = 1e-7
"""Prevents the rounding error of a cumulative sum from moving a sample into the adjacent group."""


@dataclass(frozen=True)
class Logger:
    """A softmax policy mixed with a uniform one at each stage. With the default weights it is uniformly random."""

    preference_weight: float = 0.0
    """Logit weight of the user's long-term topic preference, which the log does not record."""
    recent_click_weight: float = 0.0
    """Logit weight of the user's recent clicks in a topic."""
    popularity_weight: float = 0.0
    """Logit weight of an item's popularity, within its topic."""
    topic_epsilon: float = 0.2
    """Probability that the topic is sampled uniformly."""
    item_epsilon: float = 0.3
    """Probability that the item is sampled uniformly within its topic."""

    def compute_topic_probabilities(self, users: UserStates) -> np.ndarray:
        """Return `(users, topics)` probabilities."""
        preference_logits = self.preference_weight * users["preferences"][:, TOPIC_COLUMNS]
        recent_click_logits = self.recent_click_weight * users["recent_clicks"]
        return _compute_epsilon_softmax(preference_logits + recent_click_logits, self.topic_epsilon)

    def compute_item_probabilities(self, items: ItemCatalog) -> np.ndarray:
        """Return `(items,)` probabilities, each conditional on the item's topic."""
        probabilities = np.empty(len(items.topic))
        for topic_items in items.items_by_topic:
            logits = self.popularity_weight * items.popularity[topic_items]
            probabilities[topic_items] = _compute_epsilon_softmax(logits, self.item_epsilon)
        return probabilities


def sample_in_groups(cumulative: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample one flat index from each of `groups`, given the cumulative sum of the concatenated distributions."""
    return np.searchsorted(cumulative, groups + rng.uniform(GROUP_MARGIN, 1 - GROUP_MARGIN, groups.shape))


def sample_topics(probabilities: np.ndarray, rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sample a topic for each entry of `rows`, which index the `(users, topics)` `probabilities`."""
    return sample_in_groups(probabilities.cumsum(), rows, rng) % probabilities.shape[1]


def _compute_epsilon_softmax(logits: np.ndarray, epsilon: float) -> np.ndarray:
    """Return the softmax of the last axis, mixed with the uniform distribution at weight `epsilon`."""
    weights = np.exp(logits - logits.max(-1, keepdims=True), dtype=np.float64)
    return (1 - epsilon) * weights / weights.sum(-1, keepdims=True) + epsilon / logits.shape[-1]
