"""The mapping between external item ids and feedback names, and the indices that the models use."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from recsimu.data.context import ContextVocabulary, warn_of_unknown_values
from recsimu.data.encoded_column import normalize_ids
from recsimu.data.feedback_names import find_class_name
from recsimu.data.item_features import check_id_coverage
from recsimu.data.limits import check_catalog_size
from recsimu.data.log import FeedbackLabels, Log, concatenate_ranges, lengths_to_offsets
from recsimu.data.metrics import MetricWeights
from recsimu.data.outcomes import OutcomeVocabulary, stack_outcomes
from recsimu.data.schema import LogSchema
from recsimu.data.user_embedding import UserFeatureEmbedding, build_user_tokens
from recsimu.errors import InputError

PADDING_INDEX = 0
"""The index of an unknown item, and of padding. It is never recommended."""

History = Sequence[tuple[str, str]]


@dataclass(frozen=True, eq=False)
class Histories:
    """Events encoded by a `Vocabulary`. User `u` has the events `offsets[u]:offsets[u + 1]`, which may be empty."""

    offsets: np.ndarray
    """`(users + 1,)`"""
    item: np.ndarray
    """`(events,)` item indices."""
    feedback: np.ndarray
    """`(events,)` class indices."""
    context: np.ndarray | None = None
    """`(events, context columns)` tokens. Here and below, None means that all are unknown."""
    next_context: np.ndarray | None = None
    """`(users, context columns)` the tokens of the request that follows each history."""
    user_features: np.ndarray | None = None
    """`(users, dim)` vectors of a `UserFeatureEmbedding`."""
    outcomes: np.ndarray | None = None
    """`(events, outcomes)`, with NaN for a missing value. No observation depends on them."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def get_event_users(self) -> np.ndarray:
        return np.repeat(np.arange(len(self)), self.lengths)

    def select_users(self, users: np.ndarray, lengths: np.ndarray | None = None) -> Histories:
        """Return the first `lengths` events (by default, all) of each of `users`."""
        lengths = self.lengths[users] if lengths is None else lengths
        event_indices = concatenate_ranges(self.offsets[users], lengths)
        return Histories(
            offsets=lengths_to_offsets(lengths),
            item=self.item[event_indices],
            feedback=self.feedback[event_indices],
            context=None if self.context is None else self.context[event_indices],
            next_context=self.get_next_context(users, self.offsets[users] + lengths),
            user_features=None if self.user_features is None else self.user_features[users],
            outcomes=None if self.outcomes is None else self.outcomes[event_indices],
        )

    def get_next_context(self, users: np.ndarray, ends: np.ndarray) -> np.ndarray | None:
        """Return the `(users, columns)` context after each prefix that ends at the flat event `ends`, exclusive."""
        if self.context is None:
            return None if self.next_context is None else self.next_context[users]
        if self.next_context is None:
            tokens = np.zeros((len(users), self.context.shape[1]), self.context.dtype)
        else:
            tokens = self.next_context[users]
        has_next_event = ends < self.offsets[users + 1]
        tokens[has_next_event] = self.context[ends[has_next_event]]
        return tokens


@dataclass(frozen=True, eq=False)
class Vocabulary:
    """`ids[i]` has the index `i + 1`. Every other item has PADDING_INDEX."""

    ids: pa.Array
    classes: FeedbackLabels
    reading: LogSchema | None = None
    """How the training log was parsed. It maps that log's feedback values, such as 1 or 4.5, to classes."""
    context: ContextVocabulary | None = None
    """None unless the fit had context."""
    user_embedding: UserFeatureEmbedding | None = None
    """None unless the fit had user features."""
    outcomes: OutcomeVocabulary | None = None
    """None unless the fit had outcomes."""

    def __post_init__(self) -> None:
        check_catalog_size(len(self.ids))

    @classmethod
    def from_log(cls, log: Log, feature_item_ids: pa.Array | None = None) -> Vocabulary:
        """Index the items that have events in `log`, and then the rest of `feature_item_ids`."""
        has_events = np.bincount(log.item, minlength=len(log.item_ids)) > 0
        logged_ids = log.item_ids.filter(pa.array(has_events)).cast(pa.string())
        context = ContextVocabulary.from_log(log)
        vocabulary = cls(logged_ids, log.classes, log.reading, context, outcomes=OutcomeVocabulary.from_log(log))
        if feature_item_ids is None:
            return vocabulary
        messages = check_id_coverage(feature_item_ids, log.item_ids, "item")
        vocabulary = vocabulary.with_ids(feature_item_ids)
        # A few items without features are normal. If most lack them, the two sources probably format ids differently.
        featureless_count = len(vocabulary.ids) - len(feature_item_ids)
        if featureless_count > len(logged_ids) / 2:
            warnings.warn(" ".join(messages), stacklevel=2)
        return vocabulary

    @property
    def outcome_names(self) -> tuple[str, ...]:
        return () if self.outcomes is None else self.outcomes.names

    @cached_property
    def reward_weights(self) -> MetricWeights:
        values = self.classes.rewards + (() if self.outcomes is None else self.outcomes.rewards)
        return MetricWeights(self.classes.names + self.outcome_names, values, len(self.classes))

    def with_reward(self, weights: MetricWeights) -> Vocabulary:
        outcome_rewards = tuple(weights.outcome_weights.values())
        outcomes = self.outcomes and self.outcomes.model_copy(update={"rewards": outcome_rewards})
        return replace(self, classes=replace(self.classes, rewards=weights.class_weights), outcomes=outcomes)

    def compute_event_rewards(self, histories: Histories, weights: MetricWeights | None = None) -> np.ndarray:
        """Return `(events,)` rewards, by default the fit's. A missing outcome counts as the mean of its class."""
        outcomes = None
        if self.outcomes is not None and histories.outcomes is not None:
            outcomes = self.outcomes.fill_missing_values(histories.outcomes, histories.feedback)
        return (weights or self.reward_weights).compute_rewards(histories.feedback, outcomes)

    def with_ids(self, ids: pa.Array) -> Vocabulary:
        """Return a copy with the unknown elements of `ids` appended."""
        return replace(self, ids=pc.unique(pa.concat_arrays([self.ids, ids.cast(pa.string())])))

    def __len__(self) -> int:
        return len(self.ids) + 1

    @cached_property
    def _ids_by_index(self) -> np.ndarray:
        return np.array([None, *self.ids.to_pylist()], dtype=object)

    @cached_property
    def _indices_by_id(self) -> dict[str, int]:
        return {item_id: index for index, item_id in enumerate(self._ids_by_index) if index != PADDING_INDEX}

    def decode_items(self, indices: np.ndarray) -> list:
        """Return nested lists of ids in the shape of `indices`, with None for PADDING_INDEX."""
        return self._ids_by_index[indices].tolist()

    def encode_items(self, ids: Iterable[object]) -> np.ndarray:
        """Look up each id, or PADDING_INDEX. Ids with no exact match are normalised as the log's were: 59.0 is "59"."""
        ids = list(ids)
        get_index = self._indices_by_id.get
        indices = [get_index(str(item_id).strip(), PADDING_INDEX) for item_id in ids]
        if PADDING_INDEX in indices:
            unmatched_positions = [position for position, index in enumerate(indices) if index == PADDING_INDEX]
            normalized_ids = normalize_ids([ids[position] for position in unmatched_positions])
            for position, item_id in zip(unmatched_positions, normalized_ids, strict=True):
                indices[position] = get_index(item_id or "", PADDING_INDEX)
        return np.array(indices, dtype=np.int64)

    def encode_item_column(self, ids: pa.Array) -> np.ndarray:
        """Look up ids that are already normalised, such as `Log.item_ids`."""
        return pc.index_in(ids.cast(pa.string()), self.ids).fill_null(-1).to_numpy().astype(np.int32) + 1

    def decode_feedback(self, indices: np.ndarray) -> list:
        return np.array(self.classes.names, dtype=object)[indices].tolist()

    def encode_feedback(self, names: Iterable[object]) -> np.ndarray:
        """Look up each feedback value, given as a class name, a synonym, or a value of the training log."""
        # The text "none" is a synonym of skip, whereas None is a missing value.
        values = ["null" if name is None else str(name) for name in names]
        class_indices = {name: index for index, name in enumerate(self.classes.names)}
        for value in sorted(set(values) - class_indices.keys()):
            class_name = find_class_name(value, self.classes, self.reading)
            if class_name is None:
                raise InputError(f"Unknown feedback {value!r}: expected one of {', '.join(self.classes.names)}.")
            class_indices[value] = class_indices[class_name]
        return np.array([class_indices[value] for value in values], dtype=np.int8)

    def encode_log(self, log: Log) -> Histories:
        """Encode the events of `log`, with the context, the user features and the outcomes that the fit had."""
        user_features = None
        if self.user_embedding is not None:
            user_features = self.user_embedding.embed_tokens(self.encode_user_tokens(log))
        context = None if self.context is None else self.context.encode_log(log)
        outcomes = None if self.outcomes is None else stack_outcomes(log, self.outcomes.names)
        return replace(self.encode_events(log), context=context, user_features=user_features, outcomes=outcomes)

    def encode_user_tokens(self, log: Log) -> sparse.csr_array:
        """Return the binary `(users, tokens)` matrix of user features. It has no columns if the fit had none."""
        names = [] if self.user_embedding is None else self.user_embedding.names
        if names and log.user_features is not None:
            return build_user_tokens(log.user_features, log.user_ids, names)
        if names:
            warn_of_unknown_values(
                "The fit had user features and the log has none, so they are unknown. Give them with --user-features "
                "or Log.with_user_features."
            )
        return sparse.csr_array((log.users, len(names)), dtype=np.float32)

    def encode_events(self, log: Log) -> Histories:
        """Encode only the items and the feedback of `log`."""
        feedback = self.encode_feedback(log.classes.names)[log.feedback]
        items = self.encode_item_column(log.item_ids)[log.item]
        return Histories(log.offsets, items, feedback)

    def encode(self, histories: Iterable[Iterable[tuple[object, object]]]) -> Histories:
        """Encode histories in one pass, so both `histories` and each history may be a generator."""
        message = "Give a list of histories, each a list of (item, feedback) pairs."
        try:
            event_lists = [list(history) for history in histories]
            events = list(chain.from_iterable(event_lists))
            items = [item for item, _ in events]
            feedback = [name for _, name in events]
        except (TypeError, ValueError) as error:
            raise InputError(message) from error
        # A two-character string also unpacks as a pair.
        if str in map(type, events):
            raise InputError(message)
        offsets = lengths_to_offsets(np.array([len(history) for history in event_lists], dtype=np.int64))
        return Histories(offsets, self.encode_items(items), self.encode_feedback(feedback))
