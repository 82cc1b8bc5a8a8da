"""A family of worlds whose mechanisms and parameters are drawn from the seed, so that no model is tuned to one."""

import math

import numpy as np

from recsimu.worlds.logger import Logger
from recsimu.worlds.mechanisms import Lockout, Mechanism, Satiation, Wear
from recsimu.worlds.tastes import PreferenceWorld

PARAMETER_STREAM = 5
"""A random stream of the seed, beside those in `recsimu.worlds.world`."""
LOCKOUT_PROBABILITY = 0.6
WEAR_PROBABILITY = 0.3
DISLIKED_TOPIC_LOGIT = -3.0


def sample_world(*, seed: int = 0, items: int = 500) -> PreferenceWorld:
    """Return a world with one kind of boredom with a topic. docs/worlds.md lists the ranges of the parameters."""
    rng = np.random.default_rng([seed, PARAMETER_STREAM])
    topic_count = int(rng.integers(6, 16, endpoint=True))
    preferred_count = int(rng.integers(3, min(topic_count // 2, 5), endpoint=True))
    preferred_logits = np.linspace(rng.uniform(0.6, 1.6), rng.uniform(-0.6, 0.2), preferred_count).tolist()
    mechanisms: list[Mechanism] = [
        _sample_lockout(rng) if rng.random() < LOCKOUT_PROBABILITY else _sample_satiation(rng)
    ]
    if rng.random() < WEAR_PROBABILITY:
        mechanisms.append(Wear(penalty=rng.uniform(0.2, 1.0), decay=rng.uniform(0.85, 0.98)))
    return PreferenceWorld(
        mechanisms,
        Logger(preference_weight=rng.uniform(0.4, 1.2), popularity_weight=rng.uniform(0.0, 1.0)),
        seed=seed,
        items=items,
        topic_logits=preferred_logits + [DISLIKED_TOPIC_LOGIT] * (topic_count - preferred_count),
        topic_sizes=rng.integers(1, 4, topic_count, endpoint=True).tolist(),
    )


def _sample_lockout(rng: np.random.Generator) -> Lockout:
    window = int(rng.integers(4, 16, endpoint=True))
    counts_clicks = bool(rng.random() < 0.5)
    # Alternating between two topics is near the threshold, and showing only one exceeds it.
    fraction = rng.uniform(0.3, 0.5) if counts_clicks else rng.uniform(0.45, 0.7)
    return Lockout(
        threshold=max(round(fraction * window), 3),
        window=window,
        duration=int(rng.integers(8, 40, endpoint=True)),
        penalty=rng.uniform(2.0, 5.0),
        counts_clicks=counts_clicks,
    )


def _sample_satiation(rng: np.random.Generator) -> Satiation:
    return Satiation(
        penalty=rng.uniform(2.0, 6.0),
        time_constant=math.exp(rng.uniform(math.log(3), math.log(40))),
        counts_clicks=bool(rng.random() < 0.5),
    )
