"""Training and validation batches, built on demand from the flat event arrays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from recsimu.data.context import UNKNOWN_TOKEN
from recsimu.data.log import concatenate_ranges
from recsimu.data.slate_sizes import compute_event_slate_sizes
from recsimu.data.vocabulary import Histories
from recsimu.features.config import DEFAULT_ENCODER_CONFIG, EncoderConfig
from recsimu.features.observer import Observer, as_readonly_tensor
from recsimu.features.state_batch import CandidateFeatures, StateBatch
from recsimu.features.transpose import copy_transposed
from recsimu.models.base import Discriminator, UserContext
from recsimu.models.config import TrainingConfig
from recsimu.models.layers import ALL_MEMBERS
from recsimu.training.dataset import RESERVED_FOLD, VALIDATION_FOLD, Dataset

MAX_CACHE_BYTES = 2**29
CHUNK_EVENTS = 32_768
"""The approximate number of events whose users are encoded together."""
LEAKAGE_GAP = 10
"""A profile with future events excludes the target's slate and this many events after it, because a logging policy
that reacts to a click leaks the label through its next items."""
USER_FEATURE_DROPOUT = 0.1
HISTORY_CONTEXT_DROPOUT = 0.1
"""The fractions of users who lack these inputs in a fold. They calibrate the predictions for requests without them."""
CONTEXT_DROPOUT = 0.03
"""The probability that one column of the current context is hidden. All are, for half of the users above."""


@dataclass(frozen=True)
class Batch:
    """Logged events, each with the state before it. The last dimension of every tensor is the events."""

    state_batch: StateBatch
    profile: Tensor
    """`(profile_dim, events)`: the input of the user embedding."""
    uses_future_events: Tensor
    """1 where `profile` also covers later events, else 0."""
    user: Tensor
    item: Tensor
    feedback: Tensor
    slot: Tensor | None
    """`(1, events)` slate positions. None without slates."""
    exposure_logit: Tensor
    """`(1, events)`"""
    session_ended: Tensor | None
    session_step: Tensor | None
    outcomes: Tensor | None = None
    """`(outcomes, events)`, with NaN for a missing value. It and `position` are None without outcomes."""
    position: Tensor | None = None
    """The number of the user's events before each event's slate."""

    def __len__(self) -> int:
        return len(self.item)

    def __getitem__(self, events: slice | Tensor) -> Batch:
        return self._replace_tensors({name: tensor[..., events] for name, tensor in self._get_tensors().items()})

    @staticmethod
    def concatenate_events(batches: Sequence[Batch]) -> Batch:
        """Concatenate batches of the same fold."""
        if len(batches) == 1:
            return batches[0]
        tensors = [batch._get_tensors() for batch in batches]
        return batches[0]._replace_tensors(
            {name: torch.cat([part[name] for part in tensors], -1) for name in tensors[0]}
        )

    def compute_logged_candidates(self) -> CandidateFeatures:
        """Return the logged item of each event as its only candidate."""
        return self.state_batch.compute_candidate_features(self.item[None])

    def encode_users(self, discriminator: Discriminator, *, simulated: bool = False) -> Any:
        """Return `discriminator.encode` for all members.

        Every candidate gets the logged item's exposure logit, which would otherwise separate real from fake by itself.
        """
        context = UserContext(
            state_batch=self.state_batch,
            user_embedding=discriminator.embed_user(self.profile),
            uses_future_events=self.uses_future_events,
            members=ALL_MEMBERS,
            exposure_logit=self.exposure_logit,
            simulated=simulated,
        )
        return discriminator.encode(context)

    def predict_proba(self, discriminator: Discriminator, candidates: CandidateFeatures) -> Tensor:
        """Return `(members, classes, candidates, events)` feedback probabilities."""
        return discriminator.predict_proba(self.encode_users(discriminator), candidates, self.slot)

    def _get_tensors(self) -> dict[str, Tensor]:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        values["state_batch"] = self.state_batch.state
        return {name: value for name, value in values.items() if value is not None}

    def _replace_tensors(self, tensors: dict[str, Tensor]) -> Batch:
        changes: dict[str, Any] = dict(tensors)
        changes["state_batch"] = StateBatch(self.state_batch.observer, tensors["state_batch"])
        return replace(self, **changes)

    def with_outcomes(self, histories: Histories, users: np.ndarray, events: np.ndarray, slots: np.ndarray) -> Batch:
        """Add any outcomes. The arrays have each event's user and index in `histories`, and its slate position."""
        if histories.outcomes is None:
            return self
        position = self.user.new_tensor(events - slots - histories.offsets[users])
        return replace(self, outcomes=self.profile.new_tensor(histories.outcomes[events].T), position=position)


def split_into_chunks(histories: Histories, users: np.ndarray) -> list[np.ndarray]:
    """Split `users` into consecutive, non-empty chunks of about CHUNK_EVENTS events."""
    if not len(users):
        return []
    chunk_indices = np.cumsum(histories.lengths[users]) // CHUNK_EVENTS
    return np.split(users, np.flatnonzero(np.diff(chunk_indices)) + 1)


class _EncodingCache:
    """Tensors of the shape `(dim, events)`, stored by event index. Each event is one row, so that it is contiguous."""

    def __init__(self, event_count: int, dims: list[int], device: torch.device) -> None:
        self._tables = [torch.empty(event_count, dim, device=device) for dim in dims]
        self._is_stored = np.zeros(event_count, bool)

    def contains_events(self, events: np.ndarray) -> bool:
        return bool(self._is_stored[events].all())

    def store_events(self, events: np.ndarray, *tensors: Tensor) -> None:
        for table, tensor in zip(self._tables, tensors, strict=True):
            table.index_copy_(0, torch.as_tensor(events, device=table.device), copy_transposed(tensor))
        self._is_stored[events] = True

    def load_events(self, events: np.ndarray) -> list[Tensor]:
        indices = torch.as_tensor(events, device=self._tables[0].device)
        return [copy_transposed(table.index_select(0, indices)) for table in self._tables]


class BatchLoader:
    """Encodes the events of each fold with the item table that was fitted without that fold."""

    def __init__(
        self,
        dataset: Dataset,
        n: int,
        device: torch.device,
        seed: int,
        encoder_config: EncoderConfig = DEFAULT_ENCODER_CONFIG,
    ) -> None:
        self.dataset = dataset
        self.rng = np.random.default_rng(seed)
        context_tables = dataset.context_tables
        user_features = dataset.histories.user_features
        self.observers = [
            Observer(
                as_readonly_tensor(table, device),
                dataset.vocabulary.classes,
                n,
                dataset.log_statistics,
                encoder_config,
                context_table=None if context_tables is None else torch.tensor(context_tables[index], device=device),
                user_feature_dim=0 if user_features is None else user_features.shape[1],
            )
            for index, table in enumerate(dataset.tables)
        ]
        """One for each of `dataset.tables`. The first, from all training events, is for validation and serving."""
        self._cache: _EncodingCache | None = None
        noise_shape = (len(self.observers), 2, len(dataset.histories) if self.observers[0].has_side_inputs else 0)
        self._dropout_noise = np.random.default_rng([seed, 3]).random(noise_shape, np.float32)
        """For the context and the user features. It is fixed for a fold and a user, so encodings can be cached."""

    def enable_cache(self) -> None:
        """Encode each training event only once, if all encodings fit into MAX_CACHE_BYTES."""
        observer = self.observers[0]
        profile_dim = observer.profile.stop - observer.profile.start
        event_count = len(self.dataset.fold)
        if event_count * (observer.size + profile_dim) * torch.float32.itemsize <= MAX_CACHE_BYTES:
            self._cache = _EncodingCache(event_count, [observer.size, profile_dim], observer.item_embeddings.device)

    @property
    def examples(self) -> int:
        """The number of training examples in one epoch."""
        return int(((self.dataset.fold > 0) & (self.dataset.fold < len(self.observers))).sum())

    def iterate_training(
        self,
        size: int,
        future_events_fraction: float = TrainingConfig().future_events_fraction,
        upsample: bool = False,
    ) -> Iterator[Batch]:
        """Yield batches of `size` events indefinitely, round-robin over the folds. Each fold shuffles the users."""
        streams = [
            self._iterate_fold(fold, size, future_events_fraction, upsample)
            for fold in range(1, len(self.observers))
            if (self.dataset.fold == fold).any()
        ]
        while True:
            yield from map(next, streams)

    def iterate_validation(self) -> Iterator[Batch]:
        """Yield each validation event once, encoded from its user's earlier events only."""
        histories = self.dataset.histories
        validation_users = np.flatnonzero(self.dataset.training_lengths < histories.lengths)
        for users in split_into_chunks(histories, validation_users):
            batch = self._build_batch(users, histories.lengths[users], VALIDATION_FOLD)
            if batch is not None:
                yield batch

    def iterate_user_events(self, users: np.ndarray) -> Iterator[tuple[np.ndarray, Batch]]:
        """Yield all training events of `users` with their indices in the dataset, and with future events in `profile`.

        A fold without a table of its own, which only a large log has, uses the table of all events.
        """
        dataset = self.dataset
        lengths = dataset.training_lengths[users]
        histories = dataset.histories.select_users(users, lengths)
        dataset_indices = concatenate_ranges(dataset.histories.offsets[users], lengths)
        folds = dataset.fold[dataset_indices]
        table_indices = np.where(folds < len(self.observers), folds, RESERVED_FOLD)
        for table_index in np.unique(table_indices):
            targets = np.flatnonzero(table_indices == table_index)
            events = dataset_indices[targets]
            observer = self.observers[table_index]
            target_users = histories.get_event_users()[targets]
            state, profile = self._encode_events(observer, histories, target_users, targets, events)
            uses_future_events = np.ones(len(events), bool)
            yield (
                events,
                self._assemble_batch(
                    StateBatch(observer, state), profile, uses_future_events, users[target_users], events
                ),
            )

    @cached_property
    def _slate_sizes(self) -> np.ndarray:
        """`(events,)`"""
        return compute_event_slate_sizes(self.dataset.slot)

    def _iterate_fold(self, fold: int, size: int, future_events_fraction: float, upsample: bool) -> Iterator[Batch]:
        histories = self.dataset.histories
        pending: list[Batch] = []
        while True:
            for users in split_into_chunks(histories, self.rng.permutation(len(histories))):
                lengths = self.dataset.training_lengths[users]
                chunk = self._build_batch(users, lengths, fold, future_events_fraction, upsample)
                if chunk is None:
                    continue
                while len(chunk) >= (missing_count := size - sum(map(len, pending))):
                    yield Batch.concatenate_events([*pending, chunk[:missing_count]])
                    pending = []
                    chunk = chunk[missing_count:]
                if len(chunk):
                    pending.append(chunk)

    def _build_batch(
        self,
        users: np.ndarray,
        lengths: np.ndarray,
        fold: int,
        future_events_fraction: float = 0.0,
        upsample: bool = False,
    ) -> Batch | None:
        """Return the events of `fold` among the first `lengths` events of `users`, or None if there are none."""
        dataset = self.dataset
        observer = self.observers[0 if fold == VALIDATION_FOLD else fold]
        histories = dataset.histories.select_users(users, lengths)
        dataset_indices = concatenate_ranges(dataset.histories.offsets[users], lengths)
        uses_dropout = observer.has_side_inputs and fold not in (VALIDATION_FOLD, RESERVED_FOLD)
        if uses_dropout:
            histories = self._drop_side_inputs(histories, users, fold)

        # `targets` index the events of `histories`, and `events` those of the dataset.
        targets = np.flatnonzero(dataset.fold[dataset_indices] == fold)
        if not len(targets):
            return None
        if upsample:
            is_positive = histories.feedback[targets] > dataset.vocabulary.classes.negative
            targets = self._upsample_positives(targets, is_positive)
        if fold != VALIDATION_FOLD:
            targets = self.rng.permutation(targets)
        events = dataset_indices[targets]
        target_users = histories.get_event_users()[targets]
        uses_future_events = self.rng.random(len(targets)) < future_events_fraction

        if fold != VALIDATION_FOLD and self._cache is not None and self._cache.contains_events(events):
            state, future_profile = self._cache.load_events(events)
        else:
            state, future_profile = self._encode_events(observer, histories, target_users, targets, events)
            if fold != VALIDATION_FOLD and self._cache is not None:
                self._cache.store_events(events, state, future_profile)
        if uses_dropout and observer.context_dim:
            observer.set_context_(state, self._sample_current_context(events, users[target_users], fold))
        state_batch = StateBatch(observer, state)
        return self._assemble_batch(state_batch, future_profile, uses_future_events, users[target_users], events)

    def _assemble_batch(
        self,
        state_batch: StateBatch,
        future_profile: Tensor,
        uses_future_events: np.ndarray,
        users: np.ndarray,
        events: np.ndarray,
    ) -> Batch:
        """`users` and `events` index the dataset, with one entry for each column of the tensors."""
        dataset = self.dataset
        slate_size = dataset.log_statistics.slate_size
        observer = state_batch.observer
        to_tensor = observer.to_index_tensor
        future_weights = to_tensor(uses_future_events).float()
        exposure_logit = dataset.exposure.compute_logits(users, dataset.histories.item[None, events])
        return Batch(
            state_batch=state_batch,
            profile=state_batch.profile.lerp(future_profile, future_weights),
            uses_future_events=future_weights,
            user=to_tensor(users),
            item=to_tensor(dataset.histories.item[events]),
            feedback=to_tensor(dataset.histories.feedback[events]),
            slot=to_tensor(np.minimum(dataset.slot[events], slate_size - 1))[None] if slate_size > 1 else None,
            exposure_logit=observer.item_embeddings.new_tensor(exposure_logit),
            session_ended=None if dataset.session_ended is None else to_tensor(dataset.session_ended[events]),
            session_step=None if dataset.session_step is None else to_tensor(dataset.session_step[events]),
        ).with_outcomes(dataset.histories, users, events, dataset.slot[events])

    def _drop_side_inputs(self, histories: Histories, users: np.ndarray, fold: int) -> Histories:
        """Hide the context and the features of some of `users`, whose events are `histories`."""
        context_noise, feature_noise = self._dropout_noise[fold][:, users]
        if histories.context is not None:
            is_hidden = np.repeat(context_noise < HISTORY_CONTEXT_DROPOUT, histories.lengths)
            histories = replace(histories, context=np.where(is_hidden[:, None], UNKNOWN_TOKEN, histories.context))
        if histories.user_features is not None:
            is_kept = feature_noise >= USER_FEATURE_DROPOUT
            histories = replace(histories, user_features=histories.user_features * is_kept[:, None])
        return histories

    def _sample_current_context(self, events: np.ndarray, users: np.ndarray, fold: int) -> np.ndarray:
        """Return the `(events, columns)` logged tokens after dropout."""
        assert self.dataset.histories.context is not None
        tokens = self.dataset.histories.context[events]
        lacks_context = self._dropout_noise[fold, 0, users] < HISTORY_CONTEXT_DROPOUT / 2
        is_hidden = lacks_context[:, None] | (self.rng.random(tokens.shape) < CONTEXT_DROPOUT)
        return np.where(is_hidden, UNKNOWN_TOKEN, tokens)

    def _encode_events(
        self, observer: Observer, histories: Histories, users: np.ndarray, targets: np.ndarray, events: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Return the observations before the slates of `targets`, and the profiles that also use future events.

        They are `(size, events)` and `(profile_dim, events)`. `targets` index `histories`, and `events` the dataset.
        """
        slate_starts = targets - self.dataset.slot[events]
        # The profile excludes the events from `slate_starts` to `gap_ends`.
        history_starts = histories.offsets[users]
        history_ends = histories.offsets[users + 1]
        gap_ends = np.minimum(slate_starts + self._slate_sizes[events] + LEAKAGE_GAP, history_ends)
        past_sums, gap_end_sums, total_sums = observer.compute_profile_sums(
            histories, history_starts, np.stack([slate_starts, gap_ends, history_ends])
        )
        state = observer.observe(histories, users, slate_starts, past_sums).state
        sums = total_sums.sub_(gap_end_sums).add_(past_sums)
        profile = self._impute_profile(observer, sums, masked_counts=gap_ends - slate_starts).T
        return state, torch.cat([profile, state[observer.user_features]]) if observer.user_feature_dim else profile

    def _impute_profile(self, observer: Observer, sums: Tensor, masked_counts: np.ndarray) -> Tensor:
        """Return `(events, profile_dim)` profiles, with the masked events replaced by their posterior mean.

        The environment's profiles count all of a user's events. Without this, a short history would look there like
        one that is longer by the masked events.
        """
        # The sums have three groups of item columns, each starting with the constant, and then the class counts.
        group_size = observer.profile_column_count
        prior_mean = torch.zeros_like(sums[0])
        prior_mean[0] = 1
        prior_mean[group_size] = self.dataset.positive_rate
        class_frequencies = sums.new_tensor(self.dataset.log_statistics.class_frequencies)
        prior_mean[3 * group_size :][: len(class_frequencies)] = class_frequencies
        means, prior_weight = observer.compute_profile_means(sums).split([len(prior_mean), 1], 1)
        posterior_means = torch.addcmul(means, prior_weight, prior_mean)
        return observer.compute_profile_means(sums.addcmul_(posterior_means, sums.new_tensor(masked_counts)[:, None]))

    def _upsample_positives(self, events: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
        """Repeat positives, with stochastic rounding, until over the whole log they are as frequent as the rest."""
        rate = min(self.dataset.positive_rate, 0.5)
        repeat_counts = np.where(is_positive, (1 - rate) / rate + self.rng.random(len(events)), 1)
        return np.repeat(events, repeat_counts.astype(np.int64))
