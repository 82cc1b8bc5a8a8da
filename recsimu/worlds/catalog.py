"""The built-in worlds by name. Each constructor takes the keywords `seed` and `items`."""

from collections.abc import Callable
from functools import partial

from recsimu.worlds.choice import ChoiceWorld
from recsimu.worlds.logger import Logger
from recsimu.worlds.mechanisms import Boredom, Drift, Leaving, Mood, Wear
from recsimu.worlds.private import PrivatePreferenceWorld
from recsimu.worlds.randomized import sample_world
from recsimu.worlds.tastes import PreferenceWorld
from recsimu.worlds.video import VideoWorld
from recsimu.worlds.world import PURCHASE_LABELS

PERSONALIZED_LOGGER = Logger(preference_weight=1.0, popularity_weight=0.5)

WORLDS: dict[str, Callable[..., PreferenceWorld]] = {
    "shop": partial(PreferenceWorld, [Boredom()], logger=PERSONALIZED_LOGGER, classes=PURCHASE_LABELS),
    "wear": partial(PreferenceWorld, [Wear()], logger=Logger(popularity_weight=1.8, item_epsilon=0.2)),
    "mood": partial(PreferenceWorld, [Mood()], logger=Logger()),
    "drift": partial(PreferenceWorld, [Drift()], logger=Logger(recent_click_weight=1.2, topic_epsilon=0.4)),
    "leaving": partial(PreferenceWorld, [Boredom(), Leaving()], logger=PERSONALIZED_LOGGER, classes=PURCHASE_LABELS),
    "slates": partial(
        PreferenceWorld,
        [Wear(penalty=0.4, decay=0.9)],
        logger=Logger(preference_weight=0.6),
        examination_probabilities=(1.0, 0.75, 0.55, 0.4),
    ),
    "choice": ChoiceWorld,
    "private": PrivatePreferenceWorld,
    "private_bored": partial(PrivatePreferenceWorld, [Boredom()], private_std=1.0, exploration_rate=0.02),
    "private_explored": partial(
        PrivatePreferenceWorld, logger_noise_std=1.5, exploration_rate=0.05, marks_exploration=True
    ),
    "randomized": sample_world,
    "video": VideoWorld,
}
