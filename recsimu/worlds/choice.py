"""A world whose slates vary in size, and whose items compete for at most one click."""

import copy

import numpy as np

from recsimu.data.log import Log, lengths_to_offsets
from recsimu.errors import InputError
from recsimu.worlds.logger import Logger
from recsimu.worlds.tastes import PreferenceWorld
from recsimu.worlds.world import UserStates, generate_ids

SLATE_SIZE = 6
"""The most frequent size in the log, and the size of every policy's slates."""
SLATE_SIZE_PROBABILITY = 0.25
"""The other slates have log-uniform sizes from 2."""


class ChoiceWorld(PreferenceWorld):
    """A multinomial logit: the user clicks one item or none. An item's weight falls with the root of its position.

    Args:
        no_click_logit: The logit of clicking nothing. At `-inf` every slate gets one click, so no policy can gain.
        max_slate_size: The largest slate in the log.
        seed: Determines the items, the users and the log.
        items: The catalog size.
    """

    def __init__(
        self, *, no_click_logit: float = 2.0, max_slate_size: int = 40, seed: int = 0, items: int = 500
    ) -> None:
        if not SLATE_SIZE <= max_slate_size <= items:
            raise InputError(f"max_slate_size must be from {SLATE_SIZE} to items, {items}, not {max_slate_size}.")
        super().__init__([], Logger(preference_weight=0.3), seed=seed, items=items)
        self.k = SLATE_SIZE
        self.no_click_logit = no_click_logit
        self.max_slate_size = max_slate_size

    def serve_items(
        self, users: UserStates, items: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._sample_clicks(users, items, np.ones(items.shape, bool), rng), np.zeros(len(items), bool)

    def record_logging_policy(self, users: int, steps: int, rng: np.random.Generator) -> Log:
        # Users have no dynamics, so each step is a row of its own.
        states = {key: state.repeat(steps, 0) for key, state in self.sample_users(users, rng).items()}
        sizes = np.exp(rng.uniform(np.log(2), np.log(self.max_slate_size + 1), users * steps)).astype(int)
        sizes[rng.random(len(sizes)) < SLATE_SIZE_PROBABILITY] = SLATE_SIZE
        is_shown = np.arange(sizes.max()) < sizes[:, None]
        widest_world = copy.copy(self)
        widest_world.k = sizes.max()
        items = widest_world.select_logging_items(states, rng)
        return Log(
            offsets=lengths_to_offsets(sizes)[::steps],
            item=items[is_shown].astype(np.int32),
            feedback=self._sample_clicks(states, items, is_shown, rng)[is_shown],
            user_ids=generate_ids("u", users),
            item_ids=self.item_ids,
            classes=self.classes,
            slot=is_shown.nonzero()[1].astype(np.int16),
        )

    def _sample_clicks(
        self, users: UserStates, items: np.ndarray, is_shown: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return `(users, k)` feedback, by the Gumbel-max trick."""
        positions = np.arange(items.shape[1])
        logits = np.where(is_shown, self.compute_base_logit(users, items) - np.log1p(positions) / 2, -np.inf)
        logits = np.pad(logits, ((0, 0), (0, 1)), constant_values=self.no_click_logit)
        choices = (logits + rng.gumbel(size=logits.shape)).argmax(1)
        return (positions == choices[:, None]).astype(np.int8)
