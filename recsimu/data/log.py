"""A log in memory: flat arrays of events, grouped by user and oldest first."""

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from recsimu.data.metrics import MetricWeights, Weights

if TYPE_CHECKING:
    from recsimu.data.item_features import UserFeatures
    from recsimu.data.schema import LogSchema

SESSION_CONTINUED = 0
SESSION_ENDED = 1
SESSION_CENSORED = -1
"""The log ends during the session, so whether the user left is unknown."""

_EVENT_ARRAY_FIELDS = ("item", "feedback", "slot", "session_ended", "propensity", "is_random", "time")


@dataclass(frozen=True)
class FeedbackLabels:
    """The K ordered feedback classes, weakest first. Those after `negative` are the positives."""

    names: tuple[str, ...]
    rewards: tuple[float, ...]
    negative: int = 0
    """The index of the class for an impression without a response. Classes before it are dislikes."""

    def __len__(self) -> int:
        return len(self.names)


@dataclass(frozen=True, eq=False)
class Log:
    """User `u` has the events `offsets[u]:offsets[u + 1]`, and has at least one."""

    offsets: np.ndarray
    """`(users + 1,)` int64."""
    item: np.ndarray
    """`(events,)` int32 indices into `item_ids`."""
    feedback: np.ndarray
    """`(events,)` int8 indices into `classes`."""
    user_ids: pa.Array
    """`(users,)` strings, as in the source."""
    item_ids: pa.Array
    """`(items,)` strings, as in the source."""
    classes: FeedbackLabels
    slot: np.ndarray | None = None
    """`(events,)` int16 position in the slate. 0 starts a new slate. None without slates."""
    session_ended: np.ndarray | None = None
    """`(events,)` int8: SESSION_CONTINUED, SESSION_ENDED or SESSION_CENSORED. None without sessions."""
    propensity: np.ndarray | None = None
    """`(events,)` float32 probability with which the logging policy showed the item, or NaN if it is missing."""
    reading: LogSchema | None = None
    """How the file was read. None for a log that was built in memory."""
    is_random: np.ndarray | None = None
    """`(events,)` bool: whether the item was drawn uniformly, whatever the user. None if the source has no such row."""
    time: np.ndarray | None = None
    """`(events,)` int64 milliseconds since 1970 in UTC. None for step numbers or no time. No simulator stores it."""
    context: dict[str, pa.Array] = field(default_factory=dict)
    """`(events,)` values by column name, in the source's type: those of a CSV file are text. Null where blank."""
    outcomes: dict[str, np.ndarray] = field(default_factory=dict)
    """`(events,)` float32 flags (0 or 1) or finite amounts by column name. NaN where missing."""
    user_features: UserFeatures | None = None
    """A table that is matched to `user_ids`. It may lack some of them, and have others."""
    test_from: int | None = None
    """The `time` from which `splits` holds out all events. If None, it holds out the end of each history."""
    outcome_rewards: dict[str, float] = field(default_factory=dict)
    """The weights of `outcomes` in the reward. An outcome that it lacks has the weight 0."""
    slate_size: int | None = None
    """The number of items in a simulated step. If None, it is the log's most frequent slate size."""

    @property
    def reward_weights(self) -> MetricWeights:
        values = self.classes.rewards + tuple(self.outcome_rewards.get(name, 0.0) for name in self.outcomes)
        return MetricWeights(self.classes.names + tuple(self.outcomes), values, len(self.classes))

    def with_reward(self, weights: Weights) -> Log:
        """Return a copy whose reward is the weighted sum of the feedback classes and outcomes that `weights` names."""
        weights = self.reward_weights.with_weights(weights)
        outcome_rewards = weights.outcome_weights
        schema_fields = {"rewards": weights.class_weights, "outcome_rewards": outcome_rewards}
        return replace(
            self,
            classes=replace(self.classes, rewards=weights.class_weights),
            outcome_rewards=outcome_rewards,
            reading=self.reading and self.reading.model_copy(update=schema_fields),
        )

    def with_user_features(self, user_features: UserFeatures | None) -> Log:
        """Return a copy with the result of `read_users`, which fits, searches and predictions then use."""
        return replace(self, user_features=user_features)

    @property
    def events(self) -> int:
        return len(self.item)

    @property
    def users(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def get_event_users(self) -> np.ndarray:
        return np.repeat(np.arange(self.users), self.lengths)

    def get_event_positions(self) -> np.ndarray:
        """Return each event's zero-based index within its user's history."""
        return np.arange(self.events) - np.repeat(self.offsets[:-1], self.lengths)

    def select_users(self, users: np.ndarray, lengths: np.ndarray | None = None) -> Log:
        """Return the first `lengths` events (by default, all) of each of `users`. Users with none are dropped."""
        lengths = self.lengths[users] if lengths is None else lengths
        has_events = lengths > 0
        users = users[has_events]
        lengths = lengths[has_events]
        event_indices = concatenate_ranges(self.offsets[users], lengths)
        columns = {name: getattr(self, name) for name in _EVENT_ARRAY_FIELDS}
        return replace(
            self,
            offsets=lengths_to_offsets(lengths),
            user_ids=self.user_ids.take(users),
            context={name: values.take(event_indices) for name, values in self.context.items()},
            outcomes={name: values[event_indices] for name, values in self.outcomes.items()},
            **{name: column[event_indices] for name, column in columns.items() if column is not None},
        )


def lengths_to_offsets(lengths: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int64)


def concatenate_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the concatenation of `range(start, start + length)` for each pair."""
    offsets = lengths_to_offsets(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
