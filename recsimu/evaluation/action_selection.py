"""Querying a policy for the next items of a batch of simulated episodes."""

import inspect
import warnings
from collections.abc import Callable
from copy import copy
from itertools import chain, compress, islice
from typing import Any

import numpy as np

from recsimu.data.context import UnknownValueWarning
from recsimu.data.rules import is_collection
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.errors import InputError
from recsimu.evaluation.side_inputs import create_context_decoder, decode_side_inputs
from recsimu.evaluation.user_table import UserTable
from recsimu.policies.base import BuiltInPolicy, Policy
from recsimu.policies.baselines import BehaviorCloningPolicy
from recsimu.simulation.episode_batch import NO_ITEM, EpisodeBatch, StepResult, to_step_items
from recsimu.simulation.unknown_items import UnknownItemWarning, warn_of_unknown_items

type ActionSelector = Callable[[StepResult | None], np.ndarray]
"""Maps the previous step's result, or None at the first step, to the next argument of `EpisodeBatch.step`."""


def create_action_selector(
    episode_batch: EpisodeBatch, policy: Policy, seed: int, user_table: UserTable | None = None
) -> ActionSelector:
    """Return the selector of `policy` for `episode_batch`, which must have been reset.

    A built-in policy with the simulator's encoding and rules reads the batch's observations directly. Any other policy
    is called through `recommend`.
    """
    if isinstance(policy, BehaviorCloningPolicy):
        policy = policy.with_seed(seed)
    if (
        isinstance(policy, BuiltInPolicy)
        and not policy.overrides_recommend
        and policy.rules == episode_batch.fitted.rules
        and policy.fitted.has_same_encoding(episode_batch.fitted)
    ):
        return _create_tensor_selector(episode_batch, policy)
    if not callable(getattr(policy, "recommend", None)):
        raise InputError(f"A policy needs a method recommend(histories, k), and {type(policy).__name__} has none.")
    return _HistorySelector(episode_batch, policy, user_table)


def _create_tensor_selector(episode_batch: EpisodeBatch, policy: BuiltInPolicy) -> ActionSelector:
    def select_items(previous_result: StepResult | None) -> np.ndarray:
        action_mask = episode_batch.build_action_mask()
        return to_step_items(policy.rank_catalog(episode_batch.state_batch, episode_batch.slate_size, action_mask))

    return select_items


def step_with_sizes(episode_batch: EpisodeBatch, select_items: ActionSelector, sizes: np.ndarray) -> StepResult:
    """Show each user the first `(users,)` `sizes` items of a built-in policy's selector."""
    episode_batch.slate_size = int(sizes.max())
    if episode_batch.history:
        episode_batch.history.reserve_events(episode_batch.slate_size)
    items = select_items(None)
    return episode_batch.step(np.where(np.arange(len(items))[:, None] < sizes, items, NO_ITEM))


class _HistorySelector:
    """Maintains each episode's history of (item id, feedback) pairs, and passes copies of them to `recommend`."""

    def __init__(self, episode_batch: EpisodeBatch, policy: Policy, user_table: UserTable | None) -> None:
        self.policy = policy
        self.vocabulary = episode_batch.fitted.vocabulary
        self.slate_size = episode_batch.fitted.log_statistics.slate_size
        self.histories = episode_batch.initial_states.decode_histories(
            self.vocabulary, episode_batch.user, episode_batch.logged
        )
        self.episode_batch = episode_batch
        initial_states = episode_batch.initial_states
        self.side_inputs = decode_side_inputs(
            policy,
            self.vocabulary,
            histories=initial_states.histories.select_users(episode_batch.user, episode_batch.logged),
            user_tokens=initial_states.select_user_tokens(episode_batch.user),
            user_table=user_table and user_table.select_users(episode_batch.user),
        )
        self.request_groups = _group_by_allowed_ids(episode_batch, policy)
        is_restricted = bool(episode_batch.fitted.rules) or episode_batch.availability is not None
        self.accepts_short_slates = is_restricted or isinstance(policy, BuiltInPolicy)
        self.previous_context = episode_batch.context
        self.previous_slates: list[list[str]] = []
        self.has_warned = False

    def __call__(self, previous_result: StepResult | None) -> np.ndarray:
        if previous_result is not None:
            self._extend_histories(previous_result)
            self._advance_context(previous_result)
        with warnings.catch_warnings():
            # The simulator wrote these histories, so the caller could not correct their ids.
            warnings.filterwarnings("ignore", "histories:", UnknownItemWarning)
            warnings.filterwarnings("ignore", category=UnknownValueWarning)
            slates_by_episode: dict[int, list[Any]] = {}
            for episodes, allowed_ids in self.request_groups:
                slates_by_episode.update(zip(episodes, self._request_slates(episodes, allowed_ids), strict=True))

        slates = [slates_by_episode[episode] for episode in range(len(self.histories))]
        item_ids = list(chain.from_iterable(slates))
        item_indices = self.vocabulary.encode_items(item_ids)
        if not self.has_warned and (item_indices == PADDING_INDEX).any():
            example_id = item_ids[item_indices.argmin()]
            warn_of_unknown_items(item_indices, f"{type(self.policy).__name__}.recommend (such as {example_id!r})")
            self.has_warned = True

        # A history holds the vocabulary's spelling of a known id, and the policy's spelling of an unknown one.
        known_ids = self.vocabulary.decode_items(item_indices)
        history_ids = (known_id or str(item_id) for known_id, item_id in zip(known_ids, item_ids, strict=True))
        self.previous_slates = [list(islice(history_ids, len(slate))) for slate in slates]
        items = np.full((len(slates), self.slate_size), NO_ITEM)
        items[np.arange(self.slate_size) < np.array([len(slate) for slate in slates])[:, None]] = item_indices
        return items.T

    def _request_slates(self, episodes: list[int], allowed_ids: list[str] | None) -> list[list[Any]]:
        keywords = {name: [copy(entries[index]) for index in episodes] for name, entries in self.side_inputs.items()}
        if allowed_ids is not None:
            keywords["allowed"] = allowed_ids.copy()
        histories = [self.histories[index].copy() for index in episodes]
        response = self.policy.recommend(histories, k=self.slate_size, **keywords)
        return _parse_slates(response, len(episodes), self.slate_size, self.accepts_short_slates)

    def _advance_context(self, result: StepResult) -> None:
        if self.previous_context is None or self.episode_batch.context is None:
            return
        decode_tokens = create_context_decoder(self.policy, self.vocabulary)
        if "history_context" in self.side_inputs:
            previous_contexts = decode_tokens(self.previous_context)
            counts = _flag_shown(result).sum(1).tolist()
            for contexts, context, count in zip(
                self.side_inputs["history_context"], previous_contexts, counts, strict=True
            ):
                contexts.extend([context] * count)
        if "context" in self.side_inputs:
            self.side_inputs["context"] = decode_tokens(self.episode_batch.context)
        self.previous_context = self.episode_batch.context

    def _extend_histories(self, result: StepResult) -> None:
        slate_feedback = self.vocabulary.decode_feedback(result.feedback.T)
        for history, slate, feedback, is_shown in zip(
            self.histories, self.previous_slates, slate_feedback, _flag_shown(result).tolist(), strict=True
        ):
            history.extend(compress(zip(slate, feedback, strict=False), is_shown))


def _flag_shown(result: StepResult) -> np.ndarray:
    """Return (users, slate), False for the empty positions."""
    return np.ones(result.items.T.shape, bool) if result.is_empty is None else ~result.is_empty.T


def _group_by_allowed_ids(episode_batch: EpisodeBatch, policy: Policy) -> list[tuple[list[int], list[str] | None]]:
    """Return the episodes of each call of `policy.recommend`, and its argument `allowed` if it has that parameter.

    Those ids are what the enforced rules allow for all users. With a calendar, there is one call for each period.
    """
    fitted = episode_batch.fitted
    availability = episode_batch.availability
    is_forbidden = fitted.encoded_rules.is_forbidden if episode_batch.enforces_rules else None
    episodes = np.arange(episode_batch.size)
    is_restricted = is_forbidden is not None or availability is not None
    if not is_restricted or "allowed" not in inspect.signature(policy.recommend).parameters:
        return [(episodes.tolist(), None)]

    rows = np.flatnonzero((fitted.is_known_item if is_forbidden is None else ~is_forbidden).cpu().numpy()[1:]) + 1
    ids = np.array(fitted.vocabulary.decode_items(rows), object)
    if availability is None:
        return [(episodes.tolist(), ids.tolist())]
    return [
        (
            episodes[availability.periods == period].tolist(),
            ids[~availability.calendar.flag_unavailable(rows, period)].tolist(),
        )
        for period in np.unique(availability.periods)
    ]


def _parse_slates(response: Any, user_count: int, k: int, accepts_short_slates: bool) -> list[list[Any]]:
    """Return the first `k` ids of each slate in `response`. Raise an `InputError` if it has another shape."""
    try:
        slates = [list(slate[:k]) for slate in response if not isinstance(slate, str)]
    except TypeError, LookupError:
        slates = []
    has_nested_ids = any(map(is_collection, set(map(type, chain.from_iterable(slates)))))
    if len(slates) != user_count or has_nested_ids or not (accepts_short_slates or min(map(len, slates)) == k):
        raise InputError(f"A policy's recommend(histories, k={k}) must give a list of {k} item id(s) for each history.")
    return slates
