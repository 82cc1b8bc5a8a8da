"""A policy's gain within groups of users: by the length of their history, and by each value of a user feature."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from recsimu.data.user_embedding import describe_tokens
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.rollouts import Rollout
from recsimu.simulation.simulator import Simulator

MIN_SEGMENT_USERS = 20
"""With fewer, the interval is unreliable, and the segment may identify its users."""
ACTIVITY_QUANTILES = (0.25, 0.75)
ACTIVITY_FEATURE = "activity"


@dataclass(frozen=True)
class SegmentGain:
    """The field names are keys in summary.json."""

    feature: str
    value: str
    users: int
    gain: float
    low: float
    high: float


def estimate_segment_gains(comparison: Comparison, name: str) -> list[SegmentGain]:
    """Return the segments that have MIN_SEGMENT_USERS of the evaluated users, but not all of them."""
    rollout = comparison.rollouts[name]
    segments = []
    for feature, value, is_selected in _iterate_segments(comparison.simulator, rollout):
        user_count = len(np.unique(rollout.user[is_selected]))
        if user_count >= MIN_SEGMENT_USERS and not is_selected.all():
            interval = comparison.estimate_subset_gain(name, is_selected).interval
            segments.append(SegmentGain(feature, value, user_count, *interval))
    return segments


def _iterate_segments(simulator: Simulator, rollout: Rollout) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield each segment's feature, value and `(episodes,)` mask."""
    lengths = rollout.prefix_lengths
    new_limit, regular_limit = np.quantile(lengths, ACTIVITY_QUANTILES, method="lower")
    is_new = lengths <= new_limit
    is_heavy = lengths > regular_limit
    yield ACTIVITY_FEATURE, f"new users (up to {new_limit:,} earlier events)", is_new
    yield ACTIVITY_FEATURE, "regular users", ~is_new & ~is_heavy
    yield ACTIVITY_FEATURE, f"heavy users (over {regular_limit:,} earlier events)", is_heavy

    if (embedding := simulator.fitted.vocabulary.user_embedding) is not None:
        tokens = simulator.initial_states.select_user_tokens(rollout.user).tocsc()
        for token, (feature, value) in describe_tokens(embedding.names).items():
            if token < tokens.shape[1]:
                yield feature, value, tokens[:, [token]].toarray()[:, 0] > 0
