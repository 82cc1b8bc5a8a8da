"""Which items each user may be shown next. Training, evaluation, serving and the ONNX graph all use this module."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from recsimu.data.rules import NEVER, Rules
from recsimu.data.vocabulary import PADDING_INDEX, Histories
from recsimu.errors import InputError
from recsimu.features.repeat_rule import (
    EventBatch,
    encode_events,
    find_ineligible_pairs,
    flag_listed_pairs,
    needs_whole_history,
)
from recsimu.features.state_batch import StateBatch
from recsimu.models.action_mask import ActionMask, Availability
from recsimu.models.bundle import ModelBundle
from recsimu.simulation.unknown_items import warn_of_unknown_items


def apply_rules(fitted: ModelBundle, rules: Rules | None = None, allowed: Iterable[Any] | None = None) -> ModelBundle:
    """Return `fitted` with `rules` in place of its own, and narrowed to the `allowed` ids. None changes nothing."""
    if rules is not None and not isinstance(rules, Rules):
        raise InputError(f"rules must be a recsimu.Rules, not a {type(rules).__name__}.")
    rules = fitted.rules if rules is None else _normalize_allowed(fitted, rules)
    if allowed is not None:
        rules = rules.intersect_rules(_normalize_allowed(fitted, Rules(allowed=allowed)))  # type: ignore[arg-type]
    return fitted.with_rules(rules)


def _normalize_allowed(fitted: ModelBundle, rules: Rules) -> Rules:
    """Spell the allowed ids as the vocabulary does. Unknown ids are kept, because `with_items` may add them."""
    if rules.allowed is None:
        return rules
    given_ids = list(rules.allowed)
    rows = fitted.vocabulary.encode_items(given_ids)
    warn_of_unknown_items(rows, "allowed")
    known_ids = fitted.vocabulary.decode_items(rows)
    return replace(rules, allowed=[known or given for known, given in zip(known_ids, given_ids, strict=True)])


def needs_events(fitted: ModelBundle) -> bool:
    """Return whether the masks read whole histories. If not, their argument `events` may be None."""
    return fitted.rules.needs_history or needs_whole_history(fitted.log_statistics, fitted.observer.classes)


def encode_needed_events(fitted: ModelBundle, histories: Histories) -> EventBatch | None:
    return encode_events(fitted.observer, fitted.log_statistics, histories) if needs_events(fitted) else None


def build_rule_mask(fitted: ModelBundle, events: EventBatch | None, user_count: int) -> ActionMask:
    """Return what `fitted.rules` exclude from each user's next slate."""
    encoded_rules = fitted.encoded_rules
    caps = None if encoded_rules.cap_table is None else encoded_rules.cap_table.create_state(events, user_count)
    repeat_after = fitted.rules.repeat_after
    pairs = None
    if events is not None and repeat_after == NEVER:
        pairs = events.user, events.item
    elif events is not None and isinstance(repeat_after, int):
        indices = (events.lag < repeat_after).nonzero()[:, 0]
        pairs = events.user.index_select(0, indices), events.item.index_select(0, indices)
    return ActionMask(pairs, encoded_rules.is_forbidden, caps)


def add_repeat_limits(
    action_mask: ActionMask,
    fitted: ModelBundle,
    state_batch: StateBatch,
    events: EventBatch | None,
    k: int,
    first_items: Tensor | None = None,
) -> ActionMask:
    """Also exclude what the log's repeat limits do from a list of `k` that starts with (users, count) `first_items`."""
    if fitted.rules.repeat_after == NEVER:
        return action_mask
    pairs = find_ineligible_pairs(fitted.log_statistics, state_batch, events, k, first_items)
    return action_mask if pairs is None else action_mask.with_pairs(*pairs)


def build_action_mask(
    fitted: ModelBundle,
    state_batch: StateBatch,
    events: EventBatch | None,
    k: int | None = None,
    availability: Availability | None = None,
) -> ActionMask:
    """Return what a built-in policy excludes from each user's next slate: by the rules, repeat limits and calendar.

    `k` is that slate's size, by default the simulator's. Without `availability`, the time is after the end of the log.
    """
    action_mask = replace(build_rule_mask(fitted, events, len(state_batch)), availability=availability)
    if availability is None and fitted.is_in_stock is not None:
        action_mask = action_mask.with_items(torch.as_tensor(~fitted.is_in_stock, device=fitted.rewards.device))
    return add_repeat_limits(action_mask, fitted, state_batch, events, k or fitted.log_statistics.slate_size)


def find_violations(fitted: ModelBundle, events: EventBatch | None, slates: Tensor, is_filled: Tensor) -> Tensor:
    """Flag the (users, slate) `slates` that break `fitted.rules`, among the positions where `is_filled`.

    A flagged item is taken as not shown, so it does not count against the later positions.
    """
    action_mask = build_rule_mask(fitted, events, len(slates))
    is_violation = torch.zeros_like(is_filled)
    if action_mask.items is not None:
        is_violation |= action_mask.items[slates]
    if action_mask.pairs is not None:
        is_violation |= flag_listed_pairs(*action_mask.pairs, slates)
    caps = action_mask.caps
    is_shown = is_filled & ~is_violation
    for position, items in enumerate(slates.split(1, dim=1)):
        if position and fitted.rules.repeat_after is not None:
            is_duplicate = (slates[:, :position] == items) & is_shown[:, :position] & (items != PADDING_INDEX)
            is_shown[:, position] &= ~is_duplicate.any(1)
        if caps is not None:
            is_shown[:, position] &= ~caps.flag_capped(items)[:, 0]
            caps = caps.append_items(items, is_shown[:, position, None])
    return is_filled & ~is_shown
