"""The item catalog of a built-in world."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

STYLE_DIM = 3
TOPIC_COLUMNS = slice(-STYLE_DIM)
"""The topic part of an item vector or a preference vector. The style part follows it."""
CLICKBAIT_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class ItemCatalog:
    topic: np.ndarray
    """`(items,)` topic indices."""
    vector: np.ndarray
    """`(items, topics + STYLE_DIM)` the one-hot topic, then a unit style vector that is independent of it."""
    quality: np.ndarray
    """`(items,)` the item's bias in every user's click logit."""
    popularity: np.ndarray
    """`(items,)` standard normal, with a correlation of 0.6 with `quality`."""
    value: np.ndarray
    """`(items,)` the item's bias in the logit of a purchase after a click."""
    is_clickbait: np.ndarray
    """`(items,)` a mask that only the `Leaving` mechanism reads."""

    @classmethod
    def from_rng(cls, item_count: int, topic_sizes: Sequence[int], rng: np.random.Generator) -> ItemCatalog:
        """`topic_sizes` are the relative numbers of items in the topics. Every topic gets at least one."""
        topic_cycle = [
            topic for turn in range(max(topic_sizes)) for topic, size in enumerate(topic_sizes) if turn < size
        ]
        topic = np.resize(topic_cycle, item_count)[rng.permutation(item_count)]
        style = rng.standard_normal((item_count, STYLE_DIM), np.float32)
        style /= np.linalg.norm(style, axis=1, keepdims=True)
        quality_factor, popularity_noise, purchase_factor = rng.standard_normal((3, item_count), np.float32)
        return cls(
            topic=topic,
            vector=np.hstack([np.eye(len(topic_sizes), dtype=np.float32)[topic], style]),
            quality=0.4 * quality_factor,
            popularity=0.6 * quality_factor + 0.8 * popularity_noise,
            value=0.5 * purchase_factor,
            is_clickbait=rng.random(item_count) < CLICKBAIT_FRACTION,
        )

    @property
    def topic_count(self) -> int:
        return self.vector.shape[1] - STYLE_DIM

    @cached_property
    def items_by_topic(self) -> list[np.ndarray]:
        """Each topic's item indices, in descending order of quality."""
        order = np.argsort(-self.quality)
        return [order[self.topic[order] == topic] for topic in range(self.topic_count)]

    def compute_affinity(self, preferences: np.ndarray, shown: np.ndarray) -> np.ndarray:
        """Return the `(users, k)` dot products of `(users, dim)` preferences with `(users or 1, k)` items."""
        return (self.vector[shown] @ preferences[:, :, None])[..., 0]

    def gather_by_topic(self, topic_values: np.ndarray, shown: np.ndarray) -> np.ndarray:
        """Return the `(users, k)` entries of `(users, topics)` values at the topics of `(users or 1, k)` items."""
        return np.take_along_axis(topic_values, self.topic[shown], axis=1)
