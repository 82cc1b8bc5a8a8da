"""The implementation of all built-in worlds: users with fixed preferences, a list of mechanisms and a logger."""

from collections.abc import Iterator, Sequence

import numpy as np

from recsimu.data.limits import check_catalog_size
from recsimu.data.log import FeedbackLabels
from recsimu.errors import InputError
from recsimu.worlds.items import STYLE_DIM, TOPIC_COLUMNS, ItemCatalog
from recsimu.worlds.logger import Logger, sample_in_groups, sample_topics
from recsimu.worlds.mechanisms import Leaving, Mechanism
from recsimu.worlds.world import CLICK_LABELS, ITEM_STREAM, UserStates, World, select_top_columns

TOPIC_LOGITS_BY_RANK = (0.8, 0.4, 0.0, -1.5, *[-3.0] * 6)
"""Mean click logits. Each user ranks the topics at random, and has three preferred topics and one marginal one."""
RECENT_CLICK_DECAY = 0.85
ORACLE_ITEMS_PER_TOPIC = 100
"""The oracle scores only this many items of each topic, so its cost is independent of the catalog size."""


class PreferenceWorld(World):
    """A world whose click model is described by `Mechanism`.

    Args:
        mechanisms: The components of the user dynamics.
        logger: The logging policy.
        classes: `CLICK_LABELS` or `PURCHASE_LABELS`.
        examination_probabilities: For each slate position, the probability that the user examines it.
        seed: Determines the items, the users and the log.
        items: The catalog size.
        topic_logits: A user's mean click logit for each topic, from the favorite down.
        topic_sizes: The relative number of items in each topic. By default they are equal.
    """

    def __init__(
        self,
        mechanisms: Sequence[Mechanism],
        logger: Logger,
        classes: FeedbackLabels = CLICK_LABELS,
        examination_probabilities: Sequence[float] = (1.0,),
        *,
        seed: int = 0,
        items: int = 500,
        topic_logits: Sequence[float] = TOPIC_LOGITS_BY_RANK,
        topic_sizes: Sequence[int] | None = None,
    ) -> None:
        if items < len(topic_logits):
            raise InputError(f"items must be at least {len(topic_logits)}, one for each topic, not {items}.")
        check_catalog_size(items)
        self.seed = seed
        self.mechanisms = mechanisms
        self.logger = logger
        self.classes = classes
        self.examination_probabilities = np.array(examination_probabilities)
        self.k = len(examination_probabilities)
        self.has_sessions = any(isinstance(mechanism, Leaving) for mechanism in mechanisms)
        self.topic_logits = topic_logits
        self.items = ItemCatalog.from_rng(items, topic_sizes or [1] * len(topic_logits), self.create_rng(ITEM_STREAM))
        self.topics = self.items.topic
        self.vectors = self.items.vector
        self.item_probabilities = logger.compute_item_probabilities(self.items)

        self._mechanism_by_state_key = {f"mechanism_{index}": mechanism for index, mechanism in enumerate(mechanisms)}
        self._items_in_topic_order = np.concatenate(self.items.items_by_topic)
        self._cumulative_item_probabilities = self.item_probabilities[self._items_in_topic_order].cumsum()
        self._oracle_candidates = np.concatenate(
            [topic_items[:ORACLE_ITEMS_PER_TOPIC] for topic_items in self.items.items_by_topic]
        )

    def sample_users(self, count: int, rng: np.random.Generator) -> UserStates:
        topic_logits = rng.permuted(np.tile(self.topic_logits, (count, 1)), axis=1)
        topic_logits += rng.normal(0, 0.3, topic_logits.shape)
        user_bias = rng.normal(0, 0.4, (count, 1))
        style = rng.normal(0, 0.5, (count, STYLE_DIM))
        return {
            "preferences": np.hstack([topic_logits + user_bias, style]).astype(np.float32),
            "recent_clicks": np.zeros(topic_logits.shape, np.float32),
            **{key: mechanism.start(count, self.items) for key, mechanism in self._mechanism_by_state_key.items()},
        }

    def compute_base_logit(self, users: UserStates, shown: np.ndarray) -> np.ndarray:
        """Return the `(users, k)` click logits of `(users or 1, k)` items, without the mechanisms."""
        return self.items.compute_affinity(users["preferences"], shown) + self.items.quality[shown]

    def compute_response_probabilities(self, users: UserStates, shown: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return P(click | examined) and P(purchase | click), each `(users, k)`, for `(users or 1, k)` items."""
        base_logit = self.compute_base_logit(users, shown)
        shift = sum(mechanism.shift(state, self.items, shown) for mechanism, state in self._iterate_states(users))
        click_probability = _compute_sigmoid(base_logit + shift)
        for mechanism, state in self._iterate_states(users):
            click_probability *= mechanism.scale(state)
        if len(self.classes) == len(CLICK_LABELS):
            return click_probability, np.zeros_like(click_probability)
        return click_probability, _compute_sigmoid(0.4 * base_logit + self.items.value[shown] - 3.0)

    def serve_items(
        self, users: UserStates, items: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        click_probability, purchase_probability = self.compute_response_probabilities(users, items)
        click_noise, purchase_noise, session_end_noise = rng.random((3, *items.shape))
        clicked = click_noise < click_probability * self.examination_probabilities
        purchased = clicked & (purchase_noise < purchase_probability)
        feedback = clicked.astype(np.int8) + purchased.astype(np.int8)
        hazard = sum(mechanism.hazard(self.items, items, clicked) for mechanism in self.mechanisms)
        session_ended = (session_end_noise < hazard).any(1)

        for mechanism, state in self._iterate_states(users):
            mechanism.advance(state, self.items, items, clicked, rng)
        users["recent_clicks"] *= RECENT_CLICK_DECAY
        users["recent_clicks"] += self.vectors[items, TOPIC_COLUMNS].sum(1, where=clicked[..., None])
        return feedback, session_ended

    def select_logging_items(self, users: UserStates, rng: np.random.Generator) -> np.ndarray:
        topic_probabilities = self.logger.compute_topic_probabilities(users)
        slates = np.empty((len(topic_probabilities), self.k), np.int64)
        for position in range(self.k):
            # Rejection sampling: a row is sampled again while its item duplicates an earlier position.
            rows = np.arange(len(slates))
            while len(rows):
                topics = sample_topics(topic_probabilities, rows, rng)
                indices = sample_in_groups(self._cumulative_item_probabilities, topics, rng)
                slates[rows, position] = self._items_in_topic_order[indices]
                is_duplicate = (slates[rows, :position] == slates[rows, position, None]).any(1)
                rows = rows[is_duplicate]
        return slates

    def compute_propensity(self, users: UserStates, items: np.ndarray) -> np.ndarray | None:
        if self.k > 1:
            # With rejection sampling, an item's probability of being in the slate has no closed form.
            return None
        topic_probabilities = self.items.gather_by_topic(self.logger.compute_topic_probabilities(users), items)
        return topic_probabilities * self.item_probabilities[items]

    def select_oracle_items(self, users: UserStates, myopic: bool = False) -> np.ndarray:
        candidates = self._oracle_candidates[None]
        click_probability, purchase_probability = self.compute_response_probabilities(users, candidates)
        click_reward = self.classes.rewards[1]
        purchase_bonus = self.classes.rewards[-1] - click_reward
        scores = click_probability * (click_reward + purchase_probability * purchase_bonus)
        if not myopic:
            scores -= sum(
                mechanism.cost(state, self.items, candidates) for mechanism, state in self._iterate_states(users)
            )
        return self._oracle_candidates[select_top_columns(scores, self.k)]

    def _iterate_states(self, users: UserStates) -> Iterator[tuple[Mechanism, np.ndarray]]:
        return ((mechanism, users[key]) for key, mechanism in self._mechanism_by_state_key.items())


def _compute_sigmoid(logits: np.ndarray) -> np.ndarray:
    # Unlike exp, tanh does not overflow on the very negative logits that `Wear` produces.
    return 0.5 + 0.5 * np.tanh(0.5 * logits)
