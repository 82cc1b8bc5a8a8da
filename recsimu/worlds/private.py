"""A world with selection bias: its logging policy reads a preference that the log does not reveal."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from recsimu.errors import InputError
from recsimu.worlds.logger import Logger
from recsimu.worlds.mechanisms import Mechanism
from recsimu.worlds.tastes import PreferenceWorld
from recsimu.worlds.world import UserStates, select_top_columns

DEFAULT_POOL_FRACTION = 0.1
MAX_DEFAULT_POOL_SIZE = 200
PAIRS_PER_BATCH = 2**18
"""The number of (user, item) pairs that are ranked at once, which bounds the memory."""


class PrivatePreferenceWorld(PreferenceWorld):
    """The click logit has an independent normal term for each (user, item) pair, which no low-rank model recovers.

    The logging policy ranks the catalog once for each user, by the whole click logit plus popularity and noise, and
    keeps the best items as the user's pool. It samples uniformly from the pool without replacement, and starts again
    once the user has seen all of it.

    Args:
        mechanisms: The components of the user dynamics.
        private_std: The standard deviation of the pair term.
        logger_noise_std: The standard deviation of the logging policy's error on each pair's logit.
        popularity_weight: The weight of an item's popularity in the ranking.
        pool_size: The number of items in a user's pool. By default a tenth of the catalog, and at most 200.
        exploration_rate: The probability that an impression is sampled uniformly from the whole catalog.
        marks_exploration: Whether the log marks those impressions in `is_random`.
        logs_propensities: Whether the log has propensities. They are conditional on the user's pool.
        seed: Determines the items, the users and the log.
        items: The catalog size.
    """

    reference_candidate_count = 2000

    def __init__(
        self,
        mechanisms: Sequence[Mechanism] = (),
        *,
        private_std: float = 1.5,
        logger_noise_std: float = 2.5,
        popularity_weight: float = 1.0,
        pool_size: int | None = None,
        exploration_rate: float = 0.0,
        marks_exploration: bool = False,
        logs_propensities: bool = False,
        seed: int = 0,
        items: int = 2000,
    ) -> None:
        super().__init__(mechanisms, Logger(), seed=seed, items=items)
        if pool_size is None:
            pool_size = min(round(DEFAULT_POOL_FRACTION * items), MAX_DEFAULT_POOL_SIZE)
        if not 1 <= pool_size <= items:
            raise InputError(f"pool_size must be between 1 and items ({items}), not {pool_size}.")
        if not 0 <= exploration_rate <= 1:
            raise InputError(f"exploration_rate must be between 0 and 1, not {exploration_rate}.")
        if not (private_std >= 0 and logger_noise_std >= 0):
            raise InputError(
                f"private_std and logger_noise_std must be at least 0, not {private_std} and {logger_noise_std}."
            )
        self.private_std = private_std
        self.logger_noise_std = logger_noise_std
        self.popularity_weight = popularity_weight
        self.pool_size = pool_size
        self.exploration_rate = exploration_rate
        self.marks_exploration = marks_exploration
        self.logs_propensities = logs_propensities

    def sample_users(self, count: int, rng: np.random.Generator) -> UserStates:
        users = super().sample_users(count, rng)
        users["pair_seed"] = rng.integers(2**64, size=count, dtype=np.uint64)
        users["pool"] = self._select_pools(users, rng)
        users["is_unseen"] = np.ones((count, self.pool_size), bool)
        users["explores_next"] = rng.random(count) < self.exploration_rate
        return users

    def compute_base_logit(self, users: UserStates, shown: np.ndarray) -> np.ndarray:
        pair_terms = hash_to_normal(users["pair_seed"][:, None], shown)
        return super().compute_base_logit(users, shown) + self.private_std * pair_terms

    def serve_items(
        self, users: UserStates, items: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        is_unseen = users["is_unseen"]
        is_unseen &= users["pool"] != items
        is_unseen[~is_unseen.any(1)] = True
        users["explores_next"][:] = rng.random(len(items)) < self.exploration_rate
        return super().serve_items(users, items, rng)

    def select_logging_items(self, users: UserStates, rng: np.random.Generator) -> np.ndarray:
        is_unseen = users["is_unseen"]
        priorities = np.where(is_unseen, rng.random(is_unseen.shape, np.float32), -1)
        pool_items = np.take_along_axis(users["pool"], select_top_columns(priorities, 1), axis=1)
        uniform_items = rng.integers(len(self.topics), size=pool_items.shape)
        return np.where(users["explores_next"][:, None], uniform_items, pool_items)

    def compute_propensity(self, users: UserStates, items: np.ndarray) -> np.ndarray | None:
        if not self.logs_propensities:
            return None
        is_unseen = users["is_unseen"]
        pool_probability = (users["pool"] == items).mean(1, where=is_unseen, keepdims=True)
        return (1 - self.exploration_rate) * pool_probability + self.exploration_rate / len(self.topics)

    def get_exploration_marks(self, users: UserStates) -> np.ndarray:
        return users["explores_next"][:, None]

    def _select_pools(self, users: UserStates, rng: np.random.Generator) -> np.ndarray:
        """Return the `(users, pool_size)` items that the logging policy ranks highest."""
        all_items = np.arange(len(self.topics))[None]
        batch_size = max(PAIRS_PER_BATCH // all_items.size, 1)
        pools = np.empty((len(users["pair_seed"]), self.pool_size), np.int32)
        for start in range(0, len(pools), batch_size):
            rows = slice(start, start + batch_size)
            scores = self.compute_base_logit({key: state[rows] for key, state in users.items()}, all_items)
            scores += self.popularity_weight * self.items.popularity
            scores += self.logger_noise_std * rng.standard_normal(scores.shape, np.float32)
            pools[rows] = select_top_columns(scores, self.pool_size)
        return pools


def hash_to_normal(seeds: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the standard normal at each of `indices` in the SplitMix64 streams of `seeds`, with broadcasting."""
    bits = seeds + indices.astype(np.uint64) * 0x9E3779B97F4A7C15
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
    # The top 23 bits and the half offset are exact in float32, so the quantile is never 0 or 1.
    return ndtri(((bits >> 41).astype(np.float32) + 0.5) / 2**23)
