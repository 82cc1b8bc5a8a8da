"""A world with context and outcomes, in which the videos that get the most clicks are not watched the longest."""

import numpy as np
from scipy.special import expit

from recsimu.worlds.logger import Logger
from recsimu.worlds.mechanisms import Boredom
from recsimu.worlds.tastes import PreferenceWorld
from recsimu.worlds.world import ITEM_STREAM, UserStates

SETTINGS = np.array(["commute", "evening"], object)
SETTING_SWITCH_PROBABILITY = 0.1
"""After each step."""
TOPIC_SETTING_LOGIT = 0.5
"""The even topics get it on the commute, and the odd ones in the evening. In the other setting they lose it."""
LENGTH_LOGITS = np.array([-0.7, -0.2])
"""In each setting, per standard deviation of the logarithm of the duration."""
MEDIAN_DURATION_SECONDS = 40.0
LOG_DURATION_STD = 0.7
MAX_WATCH_SECONDS = np.array([40.0, np.inf])
"""In each setting, the mean watch time is as for a video of at most this duration."""
WATCH_TIME_SHAPE = 2.0
"""Of the Gamma distribution of the watch time after a click."""
PREVIEW_PROBABILITY = 0.5
MEAN_PREVIEW_SECONDS = 2.0
"""The watch time of a skipped video, if it is previewed."""
CLICKBAIT_LOGIT = 1.0
CLICKBAIT_WATCH_FACTOR = 0.3
PROVOCATIVE_FRACTION = 0.1
PROVOCATIVE_WATCH_FACTOR = 1.6
BASE_HATE_PROBABILITY = 0.003
PROVOKED_HATE_PROBABILITY = 0.1
"""After a click on a clickbait or a provocative video."""


class VideoWorld(PreferenceWorld):
    """It has the context `setting`, and the outcomes `watch_seconds` and `is_hate`. Its own reward is the click.

    Short videos and clickbait get the most clicks. Long videos are watched the longest, but only in the evening.
    Provocative videos are watched longer too, and they and clickbait cause most hates. Topics cause fatigue.
    """

    def __init__(self, *, seed: int = 0, items: int = 500) -> None:
        super().__init__([Boredom()], Logger(preference_weight=1.0, popularity_weight=0.5), seed=seed, items=items)
        rng = self.create_rng(ITEM_STREAM, 1)
        item_count = len(self.topics)
        is_clickbait = self.items.is_clickbait
        lengths = rng.standard_normal(item_count)
        self.durations = MEDIAN_DURATION_SECONDS * np.exp(LOG_DURATION_STD * lengths)
        """`(items,)` in seconds."""
        self.is_provocative = ~is_clickbait & (rng.random(item_count) < PROVOCATIVE_FRACTION)
        topic_signs = np.where(self.topics % 2 == np.arange(len(SETTINGS))[:, None], 1, -1)
        self._setting_logits = TOPIC_SETTING_LOGIT * topic_signs + LENGTH_LOGITS[:, None] * lengths
        self._setting_logits += CLICKBAIT_LOGIT * is_clickbait
        """`(settings, items)`, like `_watch_seconds`."""
        factors = np.select([is_clickbait, self.is_provocative], [CLICKBAIT_WATCH_FACTOR, PROVOCATIVE_WATCH_FACTOR], 1)
        self._watch_seconds = factors * np.minimum(self.durations, MAX_WATCH_SECONDS[:, None])

    def sample_users(self, count: int, rng: np.random.Generator) -> UserStates:
        return super().sample_users(count, rng) | {
            "setting": rng.integers(len(SETTINGS), size=(count, 1)),
            "completion_logit": rng.normal(0, 0.5, (count, 1)),
        }

    def compute_base_logit(self, users: UserStates, shown: np.ndarray) -> np.ndarray:
        return super().compute_base_logit(users, shown) + self._setting_logits[users["setting"], shown]

    def serve_items(
        self, users: UserStates, items: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        result = super().serve_items(users, items, rng)
        users["setting"] ^= rng.random(users["setting"].shape) < SETTING_SWITCH_PROBABILITY
        return result

    def get_context(self, users: UserStates) -> dict[str, np.ndarray]:
        return {"setting": SETTINGS[users["setting"][:, 0]]}

    def sample_outcomes(
        self,
        users: UserStates,
        context: dict[str, np.ndarray],
        items: np.ndarray,
        feedback: np.ndarray,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        is_click = feedback > self.classes.negative
        settings = np.searchsorted(SETTINGS, context["setting"])[:, None]
        affinity = self.items.compute_affinity(users["preferences"], items)
        mean_seconds = self._watch_seconds[settings, items] * expit(users["completion_logit"] + 0.2 * affinity)
        click_seconds = rng.gamma(WATCH_TIME_SHAPE, mean_seconds / WATCH_TIME_SHAPE)
        preview_noise, hate_noise = rng.random((2, *items.shape))
        skip_seconds = (preview_noise < PREVIEW_PROBABILITY) * rng.exponential(MEAN_PREVIEW_SECONDS, items.shape)
        is_provoked = is_click & (self.items.is_clickbait | self.is_provocative)[items]
        return {
            "watch_seconds": np.where(is_click, click_seconds, skip_seconds),
            "is_hate": hate_noise < np.where(is_provoked, PROVOKED_HATE_PROBABILITY, BASE_HATE_PROBABILITY),
        }
