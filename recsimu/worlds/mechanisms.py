"""User dynamics: components through which past impressions change a user's later responses."""

from dataclasses import dataclass

import numpy as np

from recsimu.worlds.items import TOPIC_COLUMNS, ItemCatalog

TYPICAL_SIGMOID_SLOPE = 0.2


class Mechanism:
    """One component of the user dynamics. A subclass overrides only the hooks that it needs.

        P(click) = σ(preferences · item + quality + Σ shift) · Π scale

    In every hook, `state` is the array that `start` returned, with one row per user. `shown` holds
    `(users or 1, k)` item indices and `clicked` is a `(users, k)` mask. Results broadcast to `(users, k)`.
    """

    def start(self, count: int, items: ItemCatalog) -> np.ndarray:
        """Return the initial state of `count` users."""
        return np.zeros(count, np.float32)

    def shift(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray | float:
        """Return the term that is added to the click logit."""
        return 0.0

    def scale(self, state: np.ndarray) -> np.ndarray | float:
        """Return the factor that multiplies the click probability."""
        return 1.0

    def hazard(self, items: ItemCatalog, shown: np.ndarray, clicked: np.ndarray) -> np.ndarray | float:
        """Return the probability that the session ends after each item."""
        return 0.0

    def cost(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray | float:
        """Return the oracle's estimate of the future reward that is lost by showing each item."""
        return 0.0

    def advance(
        self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray, clicked: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Update `state` in place by one step."""


@dataclass(frozen=True)
class Boredom(Mechanism):
    """Recent exposure to a topic raises its click logit. Exposure above `threshold` accumulates as long-term fatigue.

    The state is `(users, 2, topics)`: the decayed exposure, then the fatigue.
    """

    exposure_weight: float = 0.5
    threshold: float = 1.8
    penalty: float = 1.0
    exposure_decay: float = 0.7
    fatigue_decay: float = 0.96

    def start(self, count: int, items: ItemCatalog) -> np.ndarray:
        return np.zeros((count, 2, items.topic_count), np.float32)

    def shift(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        exposure, fatigue = np.unstack(state, axis=1)
        return items.gather_by_topic(self.exposure_weight * exposure - fatigue, shown)

    def cost(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        exposure, _ = np.unstack(state, axis=1)
        next_exposure = self.exposure_decay * exposure + 1
        return items.gather_by_topic(self._compute_fatigue_increment(next_exposure), shown)

    def advance(
        self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray, clicked: np.ndarray, rng: np.random.Generator
    ) -> None:
        exposure, fatigue = np.unstack(state, axis=1)
        exposure[:] = self.exposure_decay * exposure + items.vector[shown, TOPIC_COLUMNS].mean(1)
        fatigue[:] = self.fatigue_decay * fatigue + self._compute_fatigue_increment(exposure)

    def _compute_fatigue_increment(self, exposure: np.ndarray) -> np.ndarray:
        return self.penalty * np.maximum(exposure - self.threshold, 0)


@dataclass(frozen=True)
class Lockout(Mechanism):
    """`threshold` events of one topic within `window` steps lower its click logit by `penalty` for `duration` steps.

    The events are impressions, or clicks if `counts_clicks`. The state is `(users, 1 + window, topics)`: the remaining
    steps of each lockout, then the events of each recent step, newest first.
    """

    threshold: int = 4
    window: int = 8
    duration: int = 20
    penalty: float = 3.0
    counts_clicks: bool = False

    def start(self, count: int, items: ItemCatalog) -> np.ndarray:
        return np.zeros((count, 1 + self.window, items.topic_count), np.float32)

    def shift(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        return items.gather_by_topic(np.where(state[:, 0] > 0, -self.penalty, 0.0), shown)

    def cost(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        # The oldest step leaves the window before the next event is counted.
        return items.gather_by_topic(state[:, 1:-1].sum(1) + 1 >= self.threshold, shown)

    def advance(
        self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray, clicked: np.ndarray, rng: np.random.Generator
    ) -> None:
        state[:, 2:] = state[:, 1:-1]
        state[:, 1] = _count_topic_events(items, shown, clicked if self.counts_clicks else None)
        is_triggered = (state[:, 1] > 0) & (state[:, 1:].sum(1) >= self.threshold)
        state[:, 0] = np.where(is_triggered, self.duration, np.maximum(state[:, 0] - 1, 0))


@dataclass(frozen=True)
class Satiation(Mechanism):
    """A topic's click logit falls by `penalty` times its fraction of the recent steps, an exponential moving average.

    It counts impressions, or clicks if `counts_clicks`. The state is `(users, topics)`.
    """

    penalty: float = 3.0
    time_constant: float = 10.0
    """In steps."""
    counts_clicks: bool = False

    def start(self, count: int, items: ItemCatalog) -> np.ndarray:
        return np.zeros((count, items.topic_count), np.float32)

    def shift(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        return items.gather_by_topic(-self.penalty * state, shown)

    def cost(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        # One more event lowers the topic's later logits by `penalty` in total, and `state` is how often it is shown.
        return items.gather_by_topic(TYPICAL_SIGMOID_SLOPE * self.penalty * state, shown)

    def advance(
        self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray, clicked: np.ndarray, rng: np.random.Generator
    ) -> None:
        event_counts = _count_topic_events(items, shown, clicked if self.counts_clicks else None)
        state += (event_counts - state) / self.time_constant


@dataclass(frozen=True)
class Wear(Mechanism):
    """Each impression, clicked or not, lowers the user's logit for that item by `penalty`, which then decays.

    The state is `(users, items)`, so this mechanism suits small catalogs only.
    """

    penalty: float = 1.2
    decay: float = 0.98

    def start(self, count: int, items: ItemCatalog) -> np.ndarray:
        return np.zeros((count, len(items.topic)), np.float32)

    def shift(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        return -np.take_along_axis(state, shown, axis=1)

    def advance(
        self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray, clicked: np.ndarray, rng: np.random.Generator
    ) -> None:
        state *= self.decay
        state[np.arange(len(state))[:, None], shown] += self.penalty


@dataclass(frozen=True)
class Mood(Mechanism):
    """The user's recent click rate scales every click probability, by a factor between `min_scale` and 1.

    The state is `(users,)`: the exponential moving average of the click rate.
    """

    min_scale: float = 0.45
    decay: float = 0.8

    def start(self, count: int, items: ItemCatalog) -> np.ndarray:
        return np.full(count, 0.5, np.float32)

    def scale(self, state: np.ndarray) -> np.ndarray:
        return self.min_scale + (1 - self.min_scale) * state[:, None]

    def advance(
        self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray, clicked: np.ndarray, rng: np.random.Generator
    ) -> None:
        state[:] = self.decay * state + (1 - self.decay) * clicked.mean(1)


@dataclass(frozen=True)
class Drift(Mechanism):
    """Preferences follow a mean-reverting random walk that is biased toward clicked items.

    The state is `(users, dim)`: the offset from the initial preferences.
    """

    click_weight: float = 0.04
    noise_std: float = 0.12
    decay: float = 0.985

    def start(self, count: int, items: ItemCatalog) -> np.ndarray:
        return np.zeros((count, items.vector.shape[1]), np.float32)

    def shift(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        return items.compute_affinity(state, shown)

    def advance(
        self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray, clicked: np.ndarray, rng: np.random.Generator
    ) -> None:
        clicked_vector_sum = items.vector[shown].sum(1, where=clicked[..., None])
        noise = rng.standard_normal(state.shape, np.float32)
        state[:] = self.decay * state + self.click_weight * clicked_vector_sum + self.noise_std * noise
        # Centering the topic offsets keeps the user's mean logit constant.
        state[:, TOPIC_COLUMNS] -= state[:, TOPIC_COLUMNS].mean(1, keepdims=True)


@dataclass(frozen=True)
class Leaving(Mechanism):
    """Sessions end, more often after a skip. Clickbait has a higher click logit, and a higher hazard once clicked."""

    clickbait_logit: float = 1.5
    click_hazard: float = 0.04
    skip_hazard: float = 0.08
    clickbait_hazard: float = 0.25

    def shift(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        return np.where(items.is_clickbait[shown], self.clickbait_logit, 0.0)

    def hazard(self, items: ItemCatalog, shown: np.ndarray, clicked: np.ndarray) -> np.ndarray:
        hazard_if_clicked = np.where(items.is_clickbait[shown], self.clickbait_hazard, self.click_hazard)
        return np.where(clicked, hazard_if_clicked, self.skip_hazard)

    def cost(self, state: np.ndarray, items: ItemCatalog, shown: np.ndarray) -> np.ndarray:
        # A session that continues earns about one click in each of its 1 / click_hazard remaining steps.
        lost_reward = self.clickbait_hazard / self.click_hazard - 1
        return np.where(items.is_clickbait[shown], lost_reward, 0.0)


def _count_topic_events(items: ItemCatalog, shown: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Return the `(users, topics)` fractions of a slate, counting only the items in the `(users, k)` `mask`, if any."""
    return items.vector[shown, TOPIC_COLUMNS].sum(1, where=True if mask is None else mask[..., None]) / shown.shape[1]
