"""The logged histories that episodes start from."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
from scipy import sparse

from recsimu.data.context import ignore_unknown_values
from recsimu.data.log import SESSION_ENDED, Log, concatenate_ranges, lengths_to_offsets
from recsimu.data.splits import has_complete_sessions
from recsimu.data.vocabulary import Histories, Vocabulary
from recsimu.errors import InputError

UserSplit = Literal["train", "test"]

WARM_UP_EVENTS = 20
"""Episodes start after this many events, or after half of a shorter history."""
TEST_FRACTION = 0.25
STORAGE_KEYS = {
    "offsets": "users.offsets",
    "item": "users.item",
    "feedback": "users.feedback",
    "is_step_start": "users.opens_step",
    "session_ended": "users.left",
    "is_test": "users.is_test",
    "random_events": "users.random_events",
}
"""The array key of each field of `InitialStateSampler` in a saved simulator. The values are part of the format."""
OPTIONAL_STORAGE_KEYS = {
    "context": "users.context",
    "user_features": "users.feature_vectors",
    "feature_offsets": "users.feature_offsets",
    "feature_tokens": "users.feature_tokens",
    "outcomes": "users.outcomes",
    "period": "users.period",
}
HASH_MULTIPLIERS = (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9)


class StartCandidates(NamedTuple):
    """The events at which episodes may start."""

    events: np.ndarray
    """The index of the first event of every session or, without sessions, of every step."""
    first_indices: np.ndarray
    """(users,) the first entry of `events` at which the user's episodes may start."""
    counts: np.ndarray
    """(users,) the number of such entries."""
    is_fallback: np.ndarray
    """(users,) True where no session starts after the warm-up, so that episodes start with the user's last one."""


@dataclass(frozen=True, eq=False)
class InitialStateSampler:
    """The training log's histories, without user ids."""

    offsets: np.ndarray
    """(users + 1,)"""
    item: np.ndarray
    """(events,) rows of the vocabulary."""
    feedback: np.ndarray
    """(events,)"""
    is_step_start: np.ndarray
    """(events,) True for the first event of a slate, and so for every event of a log without slates."""
    session_ended: np.ndarray
    """(events,) as in `Log`; empty without sessions."""
    is_test: np.ndarray
    """(users,)"""
    random_events: np.ndarray
    """The indices of the events that the log marks as random."""
    context: np.ndarray | None = None
    """(events, columns) tokens, if the log had context."""
    user_features: np.ndarray | None = None
    """(users, dim) vectors, if the log had user features."""
    feature_offsets: np.ndarray | None = None
    """(users + 1,) the bounds of each user's `feature_tokens`."""
    feature_tokens: np.ndarray | None = None
    """Indices into `UserFeatureEmbedding.names`, for the policies that have another encoding."""
    outcomes: np.ndarray | None = None
    """(events, outcomes), if the log had any, with NaN for a missing value."""
    period: np.ndarray | None = None
    """(events,) periods of the `ItemCalendar`, if the fit has one."""

    @classmethod
    def from_log(cls, log: Log, vocabulary: Vocabulary, seed: int) -> InitialStateSampler:
        with ignore_unknown_values():
            histories = vocabulary.encode_log(log)
        user_tokens = None if vocabulary.user_embedding is None else vocabulary.encode_user_tokens(log)
        return cls(
            offsets=log.offsets,
            item=histories.item,
            feedback=log.feedback,
            is_step_start=np.ones(log.events, bool) if log.slot is None else log.slot == 0,
            session_ended=np.zeros(0, np.int8) if log.session_ended is None else log.session_ended,
            is_test=np.random.default_rng([seed, 2]).permutation(log.users) < TEST_FRACTION * log.users,
            context=histories.context,
            user_features=histories.user_features,
            outcomes=histories.outcomes,
            feature_offsets=None if user_tokens is None else user_tokens.indptr,
            feature_tokens=None if user_tokens is None else user_tokens.indices,
            random_events=np.zeros(0, np.int64) if log.is_random is None else np.flatnonzero(log.is_random),
        )

    @classmethod
    def from_arrays(cls, arrays: dict[str, np.ndarray]) -> InitialStateSampler:
        optional_fields = {field: arrays[key] for field, key in OPTIONAL_STORAGE_KEYS.items() if key in arrays}
        return cls(**{field: arrays[key] for field, key in STORAGE_KEYS.items()}, **optional_fields)

    def to_arrays(self) -> dict[str, np.ndarray]:
        arrays = {key: getattr(self, field) for field, key in (STORAGE_KEYS | OPTIONAL_STORAGE_KEYS).items()}
        return {key: array for key, array in arrays.items() if array is not None}

    @cached_property
    def histories(self) -> Histories:
        return Histories(
            self.offsets,
            self.item,
            self.feedback,
            self.context,
            user_features=self.user_features,
            outcomes=self.outcomes,
        )

    @cached_property
    def step_events(self) -> np.ndarray:
        """(steps,) the index of each step's first event."""
        return np.flatnonzero(self.is_step_start)

    @cached_property
    def step_sizes(self) -> np.ndarray:
        """(steps,) the number of events in each step."""
        return np.diff(self.step_events, append=len(self.item))

    @property
    def has_varying_sizes(self) -> bool:
        return bool(np.ptp(self.step_sizes))

    def select_user_tokens(self, users: np.ndarray) -> sparse.csr_array:
        """Return the binary (users, tokens) matrix of user features, without trailing columns that no user has."""
        if self.feature_tokens is None:
            return sparse.csr_array((len(users), 0))
        return sparse.csr_array((np.ones(len(self.feature_tokens)), self.feature_tokens, self.feature_offsets))[users]

    def get_split_users(self, user_split: UserSplit) -> np.ndarray:
        """Return the indices of the split's users, or of all users if it has none."""
        if user_split not in ("train", "test"):
            raise InputError(f"users must be 'train' or 'test', not {user_split!r}.")
        users = np.flatnonzero(self.is_test == (user_split == "test"))
        return users if len(users) else np.arange(len(self.is_test))

    @cached_property
    def start_candidates(self) -> StartCandidates:
        has_sessions = len(self.session_ended) > 0
        if has_sessions:
            is_start = np.append(True, self.session_ended[:-1] == SESSION_ENDED)
        else:
            is_start = self.is_step_start.copy()
        is_start[self.offsets[:-1]] = True
        start_events = np.flatnonzero(is_start)
        bounds = np.searchsorted(start_events, self.offsets)
        if has_sessions and has_complete_sessions(self.session_ended, self.offsets):
            # Session lengths decide where these logs end, so a midpoint in events would favor short later sessions.
            midpoints = bounds[:-1] + np.diff(bounds) // 2
        else:
            midpoints = np.searchsorted(start_events, self.offsets[:-1] + self.histories.lengths // 2)
        after_warm_up = np.searchsorted(start_events, self.offsets[:-1] + WARM_UP_EVENTS)
        preferred_indices = np.minimum(after_warm_up, midpoints)
        first_indices = np.minimum(preferred_indices, bounds[1:] - 1)
        return StartCandidates(
            events=start_events,
            first_indices=first_indices,
            counts=bounds[1:] - first_indices,
            is_fallback=first_indices < preferred_indices,
        )

    def sample_start_points(self, users: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the number of logged events before each episode, which starts at a slate or session boundary."""
        candidates = self.start_candidates
        indices = candidates.first_indices[users] + rng.integers(candidates.counts[users])
        return candidates.events[indices] - self.offsets[users]

    def get_start_periods(self, users: np.ndarray, prefix_lengths: np.ndarray) -> np.ndarray:
        """Return the period of the event after each prefix or, after a whole history, of its last event."""
        assert self.period is not None
        return self.period[np.minimum(self.offsets[users] + prefix_lengths, self.offsets[users + 1] - 1)]

    def find_users(self, histories: Histories) -> np.ndarray:
        """Return the user index of each of `histories`, which must be a permutation of the stored ones."""
        query_hashes = hash_histories(histories)
        stored_hashes = hash_histories(self.histories)
        if not np.array_equal(np.sort(query_hashes), np.sort(stored_hashes)):
            raise InputError("The simulator was not fitted on the events that this log leaves for training.")
        query_ranks = np.argsort(query_hashes, kind="stable").argsort()
        return np.argsort(stored_hashes, kind="stable")[query_ranks]

    def decode_histories(
        self, vocabulary: Vocabulary, users: np.ndarray, lengths: np.ndarray
    ) -> list[list[tuple[str, str]]]:
        """Return the first `lengths` events of `users` as (item id, feedback name) pairs."""
        rows = concatenate_ranges(self.offsets[users], lengths)
        item_ids = vocabulary.decode_items(self.item[rows])
        feedback_names = vocabulary.decode_feedback(self.feedback[rows])
        events = list(zip(item_ids, feedback_names, strict=True))
        return [events[start:stop] for start, stop in pairwise(lengths_to_offsets(lengths).tolist())]


def hash_histories(histories: Histories) -> np.ndarray:
    """Return a (users,) hash of each history's events. The order of the hashes is independent of the user ids."""
    positions = concatenate_ranges(np.zeros_like(histories.lengths), histories.lengths)
    keys = ((positions << 32) + (histories.item.astype(np.int64) << 7) + histories.feedback).astype(np.uint64)
    for multiplier in HASH_MULTIPLIERS:
        keys *= np.uint64(multiplier)
        keys ^= keys >> np.uint64(29)
    return np.add.reduceat(keys, histories.offsets[:-1])
