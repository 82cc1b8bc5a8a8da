"""Which items of a user's history a built-in policy may not show again.

An event is a repeat if its item occurs earlier in the same history. The rule has three parts, whose limits are
fields of `LogStatistics`:

1. An item with feedback below `classes.negative`, such as a dislike, is never shown again.
2. An item with `max_recent_impressions` impressions among the last `observer.window_length` events is not shown.
3. Of the next k items and the BUDGET_WINDOW events before them, at most the fraction `repeat_budget` are repeats.
   A budget above 0 does not apply to a user who has too few unseen items left to fill a slate.

Serving, training, evaluation and the ONNX graph all call `find_ineligible_pairs`, so it must stay traceable.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from recsimu.data.log import FeedbackLabels
from recsimu.data.log_statistics import LogStatistics
from recsimu.data.vocabulary import PADDING_INDEX, Histories
from recsimu.features.config import DEFAULT_ENCODER_CONFIG, EncoderConfig
from recsimu.features.observer import Observer
from recsimu.features.state_batch import StateBatch

MIN_REPEAT_FRACTION = 0.02
"""A log with a smaller fraction of repeats has too few to learn their effect from, so none is allowed."""
UNLIMITED_REPEAT_FRACTION = 0.25
"""From this fraction of repeats in the log, the budget is 1."""
IMPRESSION_CAP_FACTOR = 3
IMPRESSION_QUANTILE = 0.999
BUDGET_WINDOW = 24
"""With the next event, the fewest events in which the smallest budget allows one repeat."""


class RepeatLimits(NamedTuple):
    """The fields of `LogStatistics` of the same names."""

    has_repeats: bool
    repeat_budget: float
    max_recent_impressions: int


class EventBatch(NamedTuple):
    """The whole histories of a batch of users, as the rule reads them."""

    user: Tensor
    """`(events,)` indices into the batch, in any order."""
    item: Tensor
    """`(events,)`"""
    feedback: Tensor
    """`(events,)`"""
    lag: Tensor
    """`(events,)` 0 for a user's last event. It is negative for padding, whose item is PADDING_INDEX."""
    recent_repeat_count: Tensor | None
    """`(users,)` the number of repeats among each user's last BUDGET_WINDOW events, if `has_partial_budget`."""


def compute_repeat_limits(
    histories: Histories, slate_size: int, config: EncoderConfig = DEFAULT_ENCODER_CONFIG
) -> RepeatLimits:
    """Derive the limits from the training events.

    For a fraction r of repeats the budget is 2r / (1 - 2r): about 2r where they are rare, rising smoothly to 1.
    """
    event_count = len(histories.item)
    # The keys sort the events by item, and then by their flat index.
    keys = np.sort(histories.item * np.int64(event_count) + np.arange(event_count))
    event_indices = keys % event_count
    item_keys = keys - event_indices
    history_starts = histories.offsets[histories.get_event_users()[event_indices]]
    is_repeat = keys[:-1] >= (item_keys + history_starts)[1:]
    repeat_fraction = float(np.count_nonzero(is_repeat) / event_count)

    window_starts = np.maximum(history_starts, event_indices - config.get_window_length(slate_size) + 1)
    impression_counts = np.arange(1, event_count + 1) - np.searchsorted(keys, item_keys + window_starts)
    doubled_fraction = 2 * min(repeat_fraction, UNLIMITED_REPEAT_FRACTION)
    return RepeatLimits(
        has_repeats=repeat_fraction >= MIN_REPEAT_FRACTION,
        repeat_budget=doubled_fraction / (1 - doubled_fraction),
        max_recent_impressions=IMPRESSION_CAP_FACTOR * math.ceil(np.quantile(impression_counts, IMPRESSION_QUANTILE)),
    )


def get_repeat_budget(log_statistics: LogStatistics) -> float:
    return log_statistics.repeat_budget if log_statistics.has_repeats else 0.0


def has_partial_budget(log_statistics: LogStatistics) -> bool:
    return 0 < get_repeat_budget(log_statistics) < 1


def needs_whole_history(log_statistics: LogStatistics, classes: FeedbackLabels) -> bool:
    """Return whether the rule reads events that the observation may no longer list."""
    return get_repeat_budget(log_statistics) < 1 or classes.negative > 0


def flag_recent_repeats(user: Tensor, item: Tensor, lag: Tensor, user_count: int) -> Tensor:
    """Return `(BUDGET_WINDOW, users)`, with 1 where the event at that lag is a repeat. An unknown item never is.

    The inputs are `(events,)`, in any order. `lag` is 0 for a user's last event.
    """
    # A padding event outside the window keeps the reductions defined for empty histories.
    user = pad(user, (1, 0))
    item = pad(item, (1, 0), value=PADDING_INDEX)
    lag = pad(lag, (1, 0), value=BUDGET_WINDOW)
    pair_keys = item * user_count + user
    order = (pair_keys * (lag.max() + 1) - lag).argsort()
    earlier = order[:-1]
    later = order[1:]
    is_repeat = (pair_keys[earlier] == pair_keys[later]) & (item[later] != PADDING_INDEX)
    indices = lag[later].clamp(max=BUDGET_WINDOW) * user_count + user[later]
    flags = user.new_zeros((BUDGET_WINDOW + 1) * user_count).scatter(0, indices, is_repeat.long())
    return flags.view(-1, user_count)[:BUDGET_WINDOW]


def flag_listed_pairs(users: Tensor, items: Tensor, slates: Tensor) -> Tensor:
    """Return which known items of `slates`, `(users, count)`, are among the `(pairs,)` `users` and `items`."""
    user_count, count = slates.shape
    cells = users[:, None] * count + torch.arange(count, device=users.device)
    # An extra cell receives the pairs that do not match.
    cells = torch.where(slates.index_select(0, users) == items[:, None], cells, user_count * count).flatten()
    is_listed = slates.new_zeros(user_count * count + 1).scatter(0, cells, torch.ones_like(cells))
    return (is_listed[:-1].view(user_count, count) > 0) & (slates != PADDING_INDEX)


def create_event_batch(
    log_statistics: LogStatistics, user: Tensor, item: Tensor, feedback: Tensor, lag: Tensor, user_count: int
) -> EventBatch:
    repeat_count = None
    if has_partial_budget(log_statistics):
        repeat_count = flag_recent_repeats(user, item, lag, user_count).sum(0)
    return EventBatch(user, item, feedback, lag, repeat_count)


def encode_events(observer: Observer, log_statistics: LogStatistics, histories: Histories) -> EventBatch:
    """Return the `events` argument of `find_ineligible_pairs` for whole `histories`."""
    event_users = histories.get_event_users()
    return create_event_batch(
        log_statistics,
        user=observer.to_index_tensor(event_users),
        item=observer.to_index_tensor(histories.item),
        feedback=observer.to_index_tensor(histories.feedback),
        lag=observer.to_index_tensor(histories.offsets[1:][event_users] - 1 - np.arange(len(event_users))),
        user_count=len(histories),
    )


def find_ineligible_pairs(
    log_statistics: LogStatistics,
    state_batch: StateBatch,
    events: EventBatch | None,
    k: int,
    first_items: Tensor | None = None,
) -> tuple[Tensor, Tensor] | None:
    """Return the users and items, both `(pairs,)`, that a list of `k` items must not hold. A pair may occur twice.

    `events` may be None unless `needs_whole_history`. The result is None if the rule cannot exclude anything. With
    `first_items`, `(users, count)`, the list starts with those, and the result is for its other positions.
    """
    observer = state_batch.observer
    pairs = []
    if events is not None and needs_whole_history(log_statistics, observer.classes):
        is_disliked = events.feedback < observer.classes.negative
        is_over_budget = _flag_over_budget(get_repeat_budget(log_statistics), state_batch, events, k, first_items)
        if has_partial_budget(log_statistics):
            has_unseen_slate = _flag_unseen_slates(state_batch, events, log_statistics.slate_size)
            is_over_budget = is_over_budget & has_unseen_slate.index_select(0, events.user)
        indices = (is_disliked | is_over_budget).nonzero()[:, 0]
        pairs.append((events.user.index_select(0, indices), events.item.index_select(0, indices)))
    limit = log_statistics.max_recent_impressions
    if log_statistics.has_repeats and limit is not None and limit <= observer.window_length:
        pairs.append(_find_capped_pairs(state_batch, limit))
    if not pairs:
        return None
    return torch.cat([users for users, _ in pairs]), torch.cat([items for _, items in pairs])


def _flag_unseen_slates(state_batch: StateBatch, events: EventBatch, slate_size: int) -> Tensor:
    """Return `(users,)`, true where at least `slate_size` items of the catalog are not in the history."""
    row_count = len(state_batch.observer.item_embeddings)
    user_count = len(state_batch)
    if not torch.jit.is_tracing() and not (events.lag + 1 + slate_size >= row_count).any():
        return events.user.new_ones(user_count, dtype=torch.bool)
    cells = events.user * row_count + events.item
    is_unseen = cells.new_ones(user_count * row_count).scatter(0, cells, torch.zeros_like(cells))
    return is_unseen.view(user_count, row_count)[:, PADDING_INDEX + 1 :].sum(1) >= slate_size


def _find_capped_pairs(state_batch: StateBatch, limit: int) -> tuple[Tensor, Tensor]:
    """Return the users and items with at least `limit` impressions in the window."""
    items = _sort_rows(state_batch.items.T)
    # In a sorted row, such an item equals the one `limit - 1` columns later.
    run_starts = items[:, : state_batch.observer.window_length - limit + 1]
    run_ends = items[:, limit - 1 :]
    users, columns = ((run_starts == run_ends) & (run_starts != PADDING_INDEX)).nonzero().unbind(1)
    return users, items[users, columns]


def _flag_over_budget(
    budget: float, state_batch: StateBatch, events: EventBatch, k: int, first_items: Tensor | None
) -> Tensor:
    """Return `(events,)`, true where `budget` excludes the event's item.

    If it allows fewer than `k` further repeats, only that many items of the history stay eligible, so that any
    list of eligible items is within the budget.
    """
    if events.recent_repeat_count is None:
        return torch.full_like(events.user, int(budget == 0)).bool()
    window_lengths = (state_batch.codes[:BUDGET_WINDOW] != 0).sum(0) + k
    max_quota = math.ceil(budget * k)
    quota = ((window_lengths.float() * budget).long() - events.recent_repeat_count).clamp(max=max_quota)
    if first_items is not None:
        quota = quota - flag_listed_pairs(events.user, events.item, first_items).sum(1)
        k -= int(first_items.shape[1])
    is_excluded = (quota < k).index_select(0, events.user)
    if k > 1:
        candidates = _find_repeat_candidates(state_batch, min(max_quota, state_batch.observer.window_length))
        for rank, items in enumerate(candidates.unbind(1)):
            eligible_items = torch.where(quota > rank, items, PADDING_INDEX)
            is_excluded = is_excluded & (events.item != eligible_items.index_select(0, events.user))
    return is_excluded


def _find_repeat_candidates(state_batch: StateBatch, count: int) -> Tensor:
    """Return `(users, count)` recent items whose last feedback was positive, least recently shown first.

    A user with fewer such items gets PADDING_INDEX for the rest.
    """
    window_length = state_batch.observer.window_length
    all_lags = torch.arange(window_length, device=state_batch.state.device)
    keys = _sort_rows(state_batch.items.T * window_length + all_lags)
    items = keys // window_length
    lags = keys % window_length
    # The padding value also rules out PADDING_INDEX itself, which sorts first.
    is_last_impression = items != pad(items[:, :-1], (1, 0), value=PADDING_INDEX)
    is_positive = state_batch.codes.T.gather(1, lags) > 0
    priorities, columns = torch.where(is_last_impression & is_positive, lags + 1, 0).topk(count)
    return torch.where(priorities > 0, items.gather(1, columns), PADDING_INDEX)


def _sort_rows(values: Tensor) -> Tensor:
    """NumPy's sort is vectorised and torch's is not, but only torch's runs on a GPU or can be traced."""
    if values.is_cpu and not torch.jit.is_tracing():
        return torch.from_numpy(np.sort(values.contiguous().numpy()))
    return values.sort().values
