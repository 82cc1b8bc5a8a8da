"""Batches of the random events, which nothing was trained on: the reserved ones, and those that were held out."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow.compute as pc
import torch

from recsimu.data.log import Log
from recsimu.data.random_sample import MIN_SAMPLE_SIZE, find_random_sample
from recsimu.features.observer import Observer
from recsimu.models.selection import Basis
from recsimu.training.batches import Batch, BatchLoader, split_into_chunks
from recsimu.training.dataset import RESERVED_FOLD, Dataset

type StartPointSampler = Callable[[np.ndarray, np.random.Generator], np.ndarray]
"""Maps users to the number of their events that precede an episode."""


class RandomEventLoader(BatchLoader):
    def __init__(self, dataset: Dataset, observer: Observer, n: int, training_log: Log, full_log: Log) -> None:
        """`dataset` was prepared from `training_log`, whose histories are prefixes of those in `full_log`."""
        device = observer.item_embeddings.device
        super().__init__(replace(dataset, tables=dataset.tables[:1]), n, device, seed=0, encoder_config=observer.config)
        log = full_log.select_users(pc.index_in(training_log.user_ids, full_log.user_ids).to_numpy())
        sample = find_random_sample(log)
        events = np.zeros(0, np.int64) if sample is None else np.sort(sample.events)
        users = log.get_event_users()[events]
        is_held_out = events - log.offsets[users] >= training_log.lengths[users]
        self.full_histories = dataset.vocabulary.encode_log(log)
        self.held_out_events = events[is_held_out]
        self.held_out_users = users[is_held_out]
        self.held_out_slots = np.zeros_like(self.held_out_events) if log.slot is None else log.slot[events[is_held_out]]
        self.reserved_users = np.unique(dataset.histories.get_event_users()[dataset.fold == RESERVED_FOLD])
        self.basis: Basis = "assumption"
        if sample is not None and is_held_out.sum() + (dataset.fold == RESERVED_FOLD).sum() >= MIN_SAMPLE_SIZE:
            self.basis = sample.source

    def iterate_reserved(self) -> Iterator[Batch]:
        """Yield each reserved event once. Its `profile` covers the user's other events, as in the simulator."""
        histories = self.dataset.histories
        for users in split_into_chunks(histories, self.reserved_users):
            batch = self._build_batch(users, histories.lengths[users], RESERVED_FOLD, future_events_fraction=1.0)
            assert batch is not None
            yield batch

    def iterate_held_out(self, sample_start_points: StartPointSampler | None = None) -> Iterator[Batch]:
        """Yield each held-out event once, in its logged state.

        The simulator does not have that state, and answers for the time after its log with episodes that start within
        the log. With `sample_start_points`, each event is therefore the first step of such an episode.
        """
        dataset = self.dataset
        observer = self.observers[0]
        to_tensor = observer.to_index_tensor
        slate_size = dataset.log_statistics.slate_size
        start = 0
        for users in split_into_chunks(self.full_histories, self.held_out_users):
            events = self.held_out_events[start : start + len(users)]
            slots = self.held_out_slots[start : start + len(users)]
            start += len(users)
            lengths = events - slots - self.full_histories.offsets[users]
            if sample_start_points is not None:
                lengths = sample_start_points(users, self.rng)
            prefixes = self.full_histories.select_users(users, lengths)
            # Wherever its prefix ends, the feedback was given in the event's own context.
            prefixes = replace(prefixes, next_context=self.full_histories.get_next_context(users, events))
            profiles = observer.compute_profiles(dataset.histories.select_users(users))
            items = self.full_histories.item[events]
            yield Batch(
                state_batch=observer.observe(prefixes),
                profile=profiles.T,
                uses_future_events=torch.ones_like(profiles[:, 0]),
                user=to_tensor(users),
                item=to_tensor(items),
                feedback=to_tensor(self.full_histories.feedback[events]),
                slot=to_tensor(np.minimum(slots, slate_size - 1))[None] if slate_size > 1 else None,
                exposure_logit=profiles.new_tensor(dataset.exposure.compute_logits(users, items[None])),
                session_ended=None,
                session_step=None,
            ).with_outcomes(self.full_histories, users, events, slots)
