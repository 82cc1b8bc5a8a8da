"""Asking a policy what it would have shown in place of logged events."""

import warnings
from typing import Any

import numpy as np

from recsimu.data.context import ignore_unknown_values
from recsimu.data.log import Log
from recsimu.data.vocabulary import Vocabulary
from recsimu.evaluation.side_inputs import decode_side_inputs
from recsimu.evaluation.user_table import UserTable
from recsimu.policies.base import Policy
from recsimu.policies.baselines import BehaviorCloningPolicy
from recsimu.simulation.unknown_items import UnknownItemWarning

MIN_EVENTS = 20
MAX_HISTORY_EVENTS = 600_000
"""A policy is queried with the whole history of every event, so longer histories allow fewer events."""


class EventQueries:
    """The first of `events`, as many as MAX_HISTORY_EVENTS allows."""

    def __init__(self, log: Log, events: np.ndarray, vocabulary: Vocabulary) -> None:
        """`vocabulary` is the simulator's. It determines the reward, the context and the user features."""
        self._vocabulary = vocabulary
        users = np.searchsorted(log.offsets, events, side="right") - 1
        lengths = events - log.offsets[users] + 1
        count = max(int(np.searchsorted(lengths.cumsum(), MAX_HISTORY_EVENTS)), MIN_EVENTS)
        self.events = events[:count]
        self.users = users[:count]
        self.prefixes = log.select_users(self.users, lengths[:count])
        """One history for each event, which ends with that event."""
        self.slots = np.zeros_like(self.events) if log.slot is None else log.slot[self.events]
        self.history_ends = self.prefixes.offsets[1:] - 1 - self.slots
        """The index in `prefixes` of the first event of each event's slate."""
        self.logged_items: list[str] = log.item_ids.take(log.item[self.events]).to_pylist()
        with ignore_unknown_values():
            self.histories = vocabulary.encode_log(self.prefixes)
        self.logged_rewards = vocabulary.compute_event_rewards(self.histories)[self.histories.offsets[1:] - 1]

        item_ids = log.item_ids.take(self.prefixes.item).to_pylist()
        feedback = np.array(log.classes.names, dtype=object)[self.prefixes.feedback].tolist()
        self._pairs = list(zip(item_ids, feedback, strict=True))
        self._user_table = UserTable.from_log(self.prefixes)

    def query_policy(self, policy: Policy, k: int) -> list[list[str]]:
        """Return the policy's up to `k` items for the history before each event's slate."""
        if isinstance(policy, BehaviorCloningPolicy):
            # A new random state makes the result independent of earlier calls.
            policy = policy.with_seed(0)
        bounds = zip(self.prefixes.offsets[:-1].tolist(), self.history_ends.tolist(), strict=True)
        with ignore_unknown_values(), warnings.catch_warnings():
            # Held-out events may have items that are new to the policy.
            warnings.filterwarnings("ignore", "histories:", UnknownItemWarning)
            side_inputs = self._decode_side_inputs(policy)
            slates = policy.recommend([self._pairs[start:end] for start, end in bounds], k=k, **side_inputs)
        return [list(map(str, slate[:k])) for slate in slates]

    def _decode_side_inputs(self, policy: Policy) -> dict[str, list[Any]]:
        vocabulary = self._vocabulary
        lengths = self.history_ends - self.prefixes.offsets[:-1]
        histories = self.histories.select_users(np.arange(len(lengths)), lengths)
        user_tokens = vocabulary.encode_user_tokens(self.prefixes)
        return decode_side_inputs(policy, vocabulary, histories, user_tokens, self._user_table)
