"""The histories of a batch of episodes: each user's logged events, then the simulated ones."""

import numpy as np
import torch

from recsimu.data.vocabulary import PADDING_INDEX, Histories
from recsimu.features.repeat_rule import BUDGET_WINDOW, EventBatch, flag_recent_repeats, has_partial_budget
from recsimu.simulation.simulator import Simulator

MAX_SLATE_SIZE_FOR_PAIRWISE_SEARCH = 16
"""For a larger slate, sorting takes less time and memory than comparing each item with each earlier event."""


class EpisodeHistory:
    """The input of the repeat rule is maintained only after `get_events` is called, so item actions do not pay."""

    def __init__(self, simulator: Simulator, size: int, horizon: int) -> None:
        self.simulator = simulator
        self.users = np.zeros(size, np.int64)
        self.logged_counts = np.zeros(size, np.int64)
        self.simulated_counts = np.zeros(size, np.int64)
        self.items = np.zeros((horizon * simulator.fitted.log_statistics.slate_size, size), np.int32)
        """(events, users) the simulated events, padded with PADDING_INDEX."""
        self.feedback = np.zeros(self.items.shape, np.int8)
        self._logged: tuple[Histories, np.ndarray] | None = None
        """The logged events and the batch index of each, cached until the next reset."""
        self._recent_repeats = np.zeros((BUDGET_WINDOW, size), bool)
        self._is_stale = np.ones(size, bool)
        """(users,) True where `_recent_repeats` must be recomputed from the whole history."""

    def reset_slots(self, slots: slice | np.ndarray, users: np.ndarray, logged_counts: np.ndarray) -> None:
        """Start episodes at the batch indices `slots`, from the first `logged_counts` events of logged `users`."""
        self.users[slots] = users
        self.logged_counts[slots] = logged_counts
        self.simulated_counts[slots] = 0
        self.items[:, slots] = PADDING_INDEX
        self._is_stale[slots] = True
        self._logged = None

    def find_repeats(self, items: np.ndarray) -> np.ndarray:
        """Return whether each of `items`, (slate, users), is in its user's history or earlier in its slate."""
        items = items.astype(np.int32)
        is_logged = self.simulator.seen_items.contains_in_prefix(self.users, self.logged_counts, items)
        earlier_items = self.items[: self.simulated_counts.max()]
        if len(items) <= MAX_SLATE_SIZE_FOR_PAIRWISE_SEARCH:
            is_simulated = (earlier_items[:, None] == items).any(0)
        else:
            user_keys = np.arange(len(self.users)) * len(self.simulator.fitted.vocabulary)
            is_simulated = np.isin(items + user_keys, earlier_items + user_keys)
        return ((is_logged | is_simulated) & (items != PADDING_INDEX)) | find_duplicates(items)

    def record_step(self, items: np.ndarray, feedback: np.ndarray, is_empty: np.ndarray | None = None) -> None:
        """Record one step, without its empty positions. All arrays are (slate, users).

        A step past the horizon overwrites the last one.
        """
        if not self._is_stale.all():
            flags = np.concatenate([self.find_repeats(items)[::-1], self._recent_repeats])
            self._recent_repeats = flags[:BUDGET_WINDOW]
        slate_size, user_count = items.shape
        self.simulated_counts = np.minimum(self.simulated_counts + slate_size, len(self.items))
        event_indices = self.simulated_counts + np.arange(-slate_size, 0)[:, None]
        if is_empty is not None:
            # The empty positions become the padding after each user's last event.
            order = is_empty.argsort(axis=0, kind="stable")
            items = np.take_along_axis(np.where(is_empty, PADDING_INDEX, items), order, axis=0)
            feedback = np.take_along_axis(feedback, order, axis=0)
            self.simulated_counts -= is_empty.sum(0)
            self._is_stale |= is_empty.any(0)
        flat_indices = event_indices * user_count + np.arange(user_count)
        self.items.put(flat_indices, items)
        self.feedback.put(flat_indices, feedback)

    def reserve_events(self, count: int) -> None:
        """Make room for `count` more events of each user, whatever the horizon."""
        padding = ((0, max(self.simulated_counts.max() + count - len(self.items), 0)), (0, 0))
        self.items = np.pad(self.items, padding, constant_values=PADDING_INDEX)
        self.feedback = np.pad(self.feedback, padding)

    def get_events(self) -> EventBatch:
        """Return all events of all episodes, as the input of the repeat rule."""
        if self._logged is None:
            histories = self.simulator.initial_states.histories.select_users(self.users, self.logged_counts)
            self._logged = histories, histories.get_event_users()
        logged, logged_users = self._logged
        fitted = self.simulator.fitted
        row_count = self.simulated_counts.max()
        user = np.concatenate([logged_users, np.tile(np.arange(len(self.users)), row_count)])
        item = np.concatenate([logged.item, self.items[:row_count].ravel()], dtype=np.int64)
        feedback = np.concatenate([logged.feedback, self.feedback[:row_count].ravel()])
        history_ends = logged.offsets[1:] + self.simulated_counts
        logged_lags = history_ends[logged_users] - 1 - np.arange(len(logged_users))
        lag = np.append(logged_lags, self.simulated_counts - 1 - np.arange(row_count)[:, None])

        device = fitted.rewards.device
        repeat_count = None
        if has_partial_budget(fitted.log_statistics):
            if self._is_stale.any():
                self._recompute_recent_repeats(user, item, lag)
            repeat_count = torch.as_tensor(self._recent_repeats.sum(0), device=device)
        return EventBatch(
            user=torch.as_tensor(user, device=device),
            item=torch.as_tensor(item, device=device),
            feedback=torch.as_tensor(feedback, device=device),
            lag=torch.as_tensor(lag, device=device),
            recent_repeat_count=repeat_count,
        )

    def _recompute_recent_repeats(self, user: np.ndarray, item: np.ndarray, lag: np.ndarray) -> None:
        """Update the stale columns of `_recent_repeats` from (events,) arrays."""
        is_selected = self._is_stale[user] & (item != PADDING_INDEX)
        flags = flag_recent_repeats(
            torch.from_numpy(user[is_selected]),
            torch.from_numpy(item[is_selected]),
            torch.from_numpy(lag[is_selected]),
            user_count=len(self.users),
        )
        self._recent_repeats[:, self._is_stale] = flags.numpy()[:, self._is_stale]
        self._is_stale[:] = False


def find_duplicates(items: np.ndarray) -> np.ndarray:
    """Return whether each of `items`, (slate, users), is a known item that occurs earlier in its slate."""
    is_duplicate = np.zeros(items.shape, bool)
    for position in range(1, len(items)):
        is_duplicate[position] = (items[:position] == items[position]).any(0) & (items[position] != PADDING_INDEX)
    return is_duplicate
