"""The policy protocol, and the base class of the built-in policies: request handling and serialization."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Real
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from recsimu.data.rules import Rules
from recsimu.data.vocabulary import PADDING_INDEX, Histories, History
from recsimu.errors import InputError
from recsimu.features.observer import Observer
from recsimu.features.repeat_rule import EventBatch, has_partial_budget
from recsimu.features.requests import Rows, add_side_inputs
from recsimu.features.state_batch import StateBatch
from recsimu.models.action_mask import ActionMask
from recsimu.models.bundle import ModelBundle
from recsimu.models.candidate_index import CandidateIndex
from recsimu.policies.config import parse_config
from recsimu.policies.masking import EncodedFilter, ItemFilter, encode_filter
from recsimu.runtime.threads import limit_threads
from recsimu.simulation.eligibility import add_repeat_limits, apply_rules, build_rule_mask, encode_needed_events
from recsimu.simulation.slate_builder import Exploration, Slates, build_slates, get_ranking_length
from recsimu.simulation.unknown_items import warn_of_unknown_items
from recsimu.storage import artifacts

INDEX_CACHE_SIZE = 16
"""The number of `allowed` sets whose indexes a policy caches."""


class Policy(Protocol):
    def recommend(self, histories: Sequence[History], k: int = 1) -> list[list[str]]:
        """Return k item ids, best first, for each history of (item, feedback) pairs, oldest first."""


class Recommendation(NamedTuple):
    """One position of a served list. A log needs `item`, `propensity` and `is_random`."""

    item: str
    score: float
    """The policy's score, or NaN for an item that the policy did not select by score."""
    propensity: float
    """The probability of the item at this position, given the items before it."""
    is_random: bool
    """Whether the item was drawn uniformly from the eligible items."""


class BuiltInPolicy(ABC):
    """Subclasses implement `rank_candidates`. Those with weights also override `get_weights` and `from_weights`."""

    kind: ClassVar[str]
    """The name that the policy is saved and registered under."""
    is_deterministic: ClassVar[bool] = True

    def __init__(self, fitted: ModelBundle, *, config: Mapping[str, Any] | None = None) -> None:
        """`config` holds fields of `PolicyConfig`; absent ones take their defaults."""
        self.fitted = fitted
        self.config = parse_config(config)
        self._unrestricted_index = fitted.index.with_parameters(
            self.config.max_indexed_items, self.config.cluster_tree_depth
        )
        self._set_index(self._unrestricted_index)
        self._restrict_cached = lru_cache(INDEX_CACHE_SIZE)(self._restrict_packed)

    def __copy__(self) -> Self:
        """The copy shares the networks and the index, but no cache."""
        policy = object.__new__(type(self))
        vars(policy).update(vars(self))
        policy._restrict_cached = lru_cache(INDEX_CACHE_SIZE)(policy._restrict_packed)
        return policy

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_weights, (self.fitted, self.get_weights(), self.get_config())

    def _set_index(self, index: CandidateIndex) -> None:
        """Subclasses extend this to precompute their values for the indexed items."""
        self.index = index

    @property
    def overrides_recommend(self) -> bool:
        """Whether a subclass or an attribute replaces a serving method, which `rank_catalog` would then bypass."""
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(BuiltInPolicy, name)
            for name in ("recommend", "recommend_rows")
        )

    @property
    def observer(self) -> Observer:
        return self.fitted.observer

    @property
    def rules(self) -> Rules:
        return self.fitted.rules

    @property
    def scores_per_user(self) -> int:
        """The number of items that `rank_candidates` scores for each user."""
        return len(self.index.items)

    @abstractmethod
    def rank_candidates(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> Slates:
        """Return up to `get_ranking_length(k, action_mask)` unmasked items for a slate of `k`, best first."""

    def fork_random_state(self) -> Self:
        """Return a policy that draws the random numbers that this one would draw next, without consuming them."""
        return self

    @torch.no_grad()
    def _rank_index(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> Slates:
        """Run `rank_candidates` in blocks of users, and return at least `k` columns."""
        blocks = action_mask.split_users(len(state_batch), self.scores_per_user)
        rankings = [
            self.rank_candidates(state_batch[users] if len(blocks) > 1 else state_batch, k, block_mask)
            for users, block_mask in blocks
        ]
        ranking = Slates.concatenate_parts(rankings, dim=0)
        return ranking.resize_columns(max(k, int(ranking.items.shape[1])))

    def _rank_past_index(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> Slates:
        """Like `_rank_index`. If the index is exhausted, the next most frequent items follow, except in a trace."""
        ranking = self._rank_index(state_batch, k, action_mask)
        if self.index.is_complete or torch.jit.is_tracing():
            return ranking
        policy = self
        while (ranking.items[:, :k] == PADDING_INDEX).any():
            is_searched = (~self.fitted.is_known_item).index_fill_(0, policy.index.items, True)
            # A ranking also has items from outside the index, which differ between users.
            action_mask = action_mask.with_items(is_searched).with_user_items(ranking.items)
            assert action_mask.items is not None
            if action_mask.items.all():
                break
            policy = self.restrict_index(~action_mask.items)
            ranking = Slates.concatenate_parts([ranking, policy._rank_index(state_batch, k, action_mask)], dim=1)
            ranking = ranking.move_padding_last().resize_columns(get_ranking_length(k, action_mask))
        return ranking

    def rank_catalog(self, state_batch: StateBatch, k: int, action_mask: ActionMask) -> Tensor:
        """Return the (users, k) slates of one simulated step, padded with PADDING_INDEX."""
        return build_slates(self.fitted, self._rank_past_index(state_batch, k, action_mask), action_mask, k).items

    def select_lists(
        self,
        state_batch: StateBatch,
        events: EventBatch | None,
        k: int,
        request_mask: ActionMask,
        exploration: Exploration | None = None,
    ) -> Slates:
        """Return lists of `k` that start with the slates of `rank_catalog`, which are what `evaluate` scores.

        The candidates, their scores and the repeat budget depend on the length of the list. A longer list is therefore
        that slate, followed by the other items of a second ranking. `request_mask` includes `build_rule_mask`.
        """
        fitted = self.fitted
        slate_size = fitted.log_statistics.slate_size
        tail_policy = self.fork_random_state() if k > slate_size else self
        action_mask = add_repeat_limits(request_mask, fitted, state_batch, events, slate_size)
        ranking = self._rank_past_index(state_batch, slate_size, action_mask)
        head = build_slates(fitted, ranking, action_mask, min(k, slate_size), exploration)
        if k <= slate_size:
            return head

        if has_partial_budget(fitted.log_statistics):
            action_mask = add_repeat_limits(request_mask, fitted, state_batch, events, k, head.items)
        ranking = tail_policy._rank_past_index(state_batch, k, action_mask).drop_items(head.items)
        if exploration is not None:
            exploration = Exploration(exploration.rate, exploration.noise[:, slate_size:])
        tail = build_slates(fitted, ranking, action_mask, k - slate_size, exploration, first_items=head.items)
        return Slates.concatenate_parts([head, tail], dim=1).move_padding_last()

    def check_scores_are_defined(self, exploration_rate: float) -> None:
        """Raise an `InputError` unless the policy can return scores and propensities at this rate."""
        if (
            isinstance(exploration_rate, bool)
            or not isinstance(exploration_rate, Real)
            or not 0 <= exploration_rate <= 1
        ):
            raise InputError(f"exploration_rate must be a number from 0 to 1, not {exploration_rate!r}.")
        if not self.is_deterministic:
            raise InputError(f"The policy {self.kind!r} samples its items, so it has no scores or exact propensities.")
        if self.overrides_recommend:
            raise InputError(f"{type(self).__name__} overrides recommend, so its scores and propensities are unknown.")

    def restrict_index(self, is_allowed: Tensor) -> Self:
        """Return this policy with an index that prefers the items of the (items,) mask."""
        if self.index.is_complete:
            return self
        policy = copy.copy(self)
        policy._set_index(self._unrestricted_index.prioritize_items(is_allowed))
        return policy

    def _restrict_packed(self, packed_mask: bytes) -> Self:
        mask = np.unpackbits(np.frombuffer(packed_mask, np.uint8), count=len(self.fitted.vocabulary))
        return self.restrict_index(torch.as_tensor(mask.view(bool), device=self.fitted.rewards.device))

    @limit_threads()
    def recommend(
        self,
        histories: Iterable[History],
        k: int = 1,
        exclude: ItemFilter | None = None,
        allowed: ItemFilter | None = None,
        *,
        user_features: Rows | None = None,
        context: Rows | None = None,
        history_context: Iterable[Rows | None] | None = None,
    ) -> list[list[str]]:
        """Return up to k eligible item ids, best first, for each history of (item, feedback) pairs, oldest first.

        `exclude` and `allowed` are each one collection of ids for all histories, or one collection per history.
        Ids that are not in the catalog raise an `UnknownItemWarning`. An item that left the catalog during the log is
        recommended only if `allowed`, or the policy's rules, list it.

        `user_features` and `context` each map column names to values: one mapping for all histories, or one per
        history. `history_context` has a list for each history, with the context of each event. Whatever is None or left
        out is unknown.
        """
        encoded, *filters = self._encode_request(histories, exclude, allowed, user_features, context, history_context)
        rows = self.recommend_rows(encoded, k, *filters)
        return [[item for item in slate if item is not None] for slate in self.fitted.vocabulary.decode_items(rows)]

    @limit_threads()
    def recommend_with_scores(
        self,
        histories: Iterable[History],
        k: int = 1,
        exclude: ItemFilter | None = None,
        allowed: ItemFilter | None = None,
        *,
        exploration_rate: float = 0.0,
        seed: int | np.random.Generator | None = None,
        user_features: Rows | None = None,
        context: Rows | None = None,
        history_context: Iterable[Rows | None] | None = None,
    ) -> list[list[Recommendation]]:
        """Like `recommend`, with each item's score and propensity.

        With probability `exploration_rate`, a position gets an item that is drawn uniformly from the eligible ones.
        An integer `seed` gives the same draws in every call, so a server must omit it or pass one generator.
        """
        self.check_scores_are_defined(exploration_rate)
        encoded, *filters = self._encode_request(histories, exclude, allowed, user_features, context, history_context)
        lists = self.serve_rows(encoded, k, *filters, exploration_rate=exploration_rate, seed=seed)
        ids = self.fitted.vocabulary.decode_items(lists.items.numpy())
        values = lists.scores.tolist(), lists.propensities.tolist(), lists.is_random.tolist()
        return [
            [Recommendation(*fields) for fields in zip(*columns, strict=True) if fields[0] is not None]
            for columns in zip(ids, *values, strict=True)
        ]

    def _encode_request(
        self,
        histories: Iterable[History],
        exclude: ItemFilter | None,
        allowed: ItemFilter | None,
        user_features: Rows | None,
        context: Rows | None,
        history_context: Iterable[Rows | None] | None,
    ) -> tuple[Histories, EncodedFilter | None, EncodedFilter | None]:
        vocabulary = self.fitted.vocabulary
        encoded = vocabulary.encode(histories)
        encoded = add_side_inputs(
            vocabulary, encoded, user_features=user_features, context=context, history_context=history_context
        )
        warn_of_unknown_items(encoded.item, "histories")
        return (
            encoded,
            encode_filter(vocabulary, "exclude", exclude, len(encoded)),
            encode_filter(vocabulary, "allowed", allowed, len(encoded)),
        )

    def recommend_rows(
        self, histories: Histories, k: int, exclude: EncodedFilter | None = None, allowed: EncodedFilter | None = None
    ) -> np.ndarray:
        """Return (users, up to k) rows of the vocabulary, padded with PADDING_INDEX."""
        return self.serve_rows(histories, k, exclude, allowed).items.numpy()

    @torch.inference_mode()
    def serve_rows(
        self,
        histories: Histories,
        k: int,
        exclude: EncodedFilter | None = None,
        allowed: EncodedFilter | None = None,
        *,
        exploration_rate: float = 0.0,
        seed: int | np.random.Generator | None = None,
    ) -> Slates:
        """Return the (users, up to k) lists of `recommend_with_scores` for encoded arguments, on the CPU."""
        if k < 1:
            raise InputError(f"k must be at least 1, not {k}.")
        fitted = self.fitted
        device = fitted.rewards.device
        row_count = len(fitted.vocabulary)
        k = min(k, row_count - 1)
        rng = np.random.default_rng(seed) if exploration_rate else None
        if not len(histories):
            return Slates.create_empty(0, k)
        if allowed is not None and allowed.offsets is not None:
            lists = Slates.create_empty(len(histories), k)
            for users, group_allowed in allowed.group_histories():
                group_exclude = None if exclude is None else exclude.select_histories(users)
                group_histories = histories.select_users(users)
                group_lists = self.serve_rows(
                    group_histories, k, group_exclude, group_allowed, exploration_rate=exploration_rate, seed=rng
                )
                for tensor, group_tensor in zip(lists, group_lists, strict=True):
                    tensor[users] = group_tensor
            return lists

        policy = self
        events = encode_needed_events(fitted, histories)
        request_mask = build_rule_mask(fitted, events, len(histories))
        is_allowed = fitted.is_in_stock if allowed is None else allowed.to_mask(row_count)
        if is_allowed is not None:
            request_mask = request_mask.with_items(torch.as_tensor(~is_allowed, device=device))
            if not self.index.is_complete:
                policy = self._restrict_cached(np.packbits(is_allowed).tobytes())
        if exclude is not None and exclude.offsets is not None:
            users = np.repeat(np.arange(len(histories)), np.diff(exclude.offsets))
            request_mask = request_mask.with_pairs(*map(self.observer.to_index_tensor, (users, exclude.rows)))
        elif exclude is not None and len(exclude.rows):
            request_mask = request_mask.with_items(torch.as_tensor(exclude.to_mask(row_count), device=device))
        if request_mask.items is not None and request_mask.items[1:].all():
            return Slates.create_empty(len(histories), k)

        exploration = None
        if rng is not None:
            # Positions come first, so that a seed gives the same first item for every k.
            noise = torch.as_tensor(rng.random((k, len(histories), 2)), device=device).transpose(0, 1)
            exploration = Exploration(exploration_rate, noise)
        lists = policy.select_lists(self.observer.observe_histories(histories), events, k, request_mask, exploration)
        return Slates(*(tensor.cpu() for tensor in lists))

    def with_rules(self, rules: Rules) -> BuiltInPolicy:
        """Return a copy that obeys `rules` in place of its own, without retraining."""
        return self.with_bundle(apply_rules(self.fitted, rules))

    def with_items(self, source: Any, encoding: str | None = None) -> BuiltInPolicy:
        """Return a copy that can also recommend the new items of a feature table, without retraining."""
        return self.with_bundle(self.fitted.with_items(source, encoding))

    def with_bundle(self, fitted: ModelBundle) -> BuiltInPolicy:
        """Return a policy with the same weights and hyperparameters on another model bundle."""
        return self.from_weights(fitted, self.get_weights(), self.get_config())

    def get_weights(self) -> dict[str, np.ndarray]:
        """Return the learned arrays that are not part of `fitted`."""
        return {}

    def get_config(self) -> dict[str, Any]:
        """Return the hyperparameters as JSON values. A subclass adds its keys and reads them in `from_weights`."""
        return self.config.model_dump()

    @classmethod
    def from_weights(
        cls, fitted: ModelBundle, weights: dict[str, np.ndarray], config: Mapping[str, Any] | None = None
    ) -> BuiltInPolicy:
        """Rebuild a policy from `get_weights()` and `get_config()`. `config` is None for format 1."""
        return cls(fitted, config=config)

    def save(self, directory: artifacts.PathLike) -> None:
        bundle_metadata, ids, arrays = self.fitted.to_artifact()
        metadata = {"kind": self.kind, "policy": self.get_config(), **bundle_metadata}
        artifacts.save_artifact(directory, "policy", metadata, ids, arrays | self.get_weights())
