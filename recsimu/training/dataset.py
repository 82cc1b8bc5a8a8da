"""The part of training that does not depend on `Settings`: the encoded log, its folds and the item tables."""

import math
from dataclasses import dataclass, replace

import numpy as np

from recsimu.data.context import ignore_unknown_values
from recsimu.data.item_features import ItemFeatures
from recsimu.data.log import SESSION_ENDED, Log
from recsimu.data.log_statistics import LogStatistics
from recsimu.data.random_sample import select_reserved_events
from recsimu.data.slate_sizes import compute_slate_sizes, group_positions_by_size
from recsimu.data.splits import HELD_OUT_FRACTION, compute_training_lengths
from recsimu.data.user_embedding import build_user_tokens
from recsimu.data.vocabulary import Histories, Vocabulary
from recsimu.errors import InputError
from recsimu.features.cold_start import build_token_matrix
from recsimu.features.config import LockoutRule
from recsimu.features.context_table import fit_context_tables
from recsimu.features.exposure import ExposureModel
from recsimu.features.fatigue import compute_clip_limits
from recsimu.features.fitting import fit_item_models
from recsimu.features.item_embeddings import Events
from recsimu.features.lockout_search import find_lockout_rule
from recsimu.features.repeat_rule import compute_repeat_limits
from recsimu.features.user_regression import fit_user_embedding, select_user_tokens
from recsimu.runtime.map_type import ParallelMap
from recsimu.runtime.threads import limit_threads

FOLD_COUNT = 8
VALIDATION_FOLD = -1
RESERVED_FOLD = 0
"""Random events that nothing is trained on, so that the selection model can be fitted to them out of sample."""
MAX_TRAINING_EXAMPLES = 1_500_000
"""On a larger log the item tables still use every event, but the networks train on only enough folds to reach this."""
MIN_EVENTS = 200
MIN_EVENTS_PER_LABEL = 10
MIN_ITEM_EVENTS = 5
MIN_HISTORY_LENGTH_P99 = 100
FIBONACCI_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Dataset:
    vocabulary: Vocabulary
    histories: Histories
    """Each user's feature vector was fitted without that user."""
    training_lengths: np.ndarray
    """`(users,)`: the number of each user's first events that are for training."""
    fold: np.ndarray
    """`(events,)`: from 1 for training events, which use `tables[fold]`, else RESERVED_FOLD or VALIDATION_FOLD."""
    tables: np.ndarray
    """`(1 + folds, items, columns)`: the item table of all training events, then one without each fold."""
    counts: np.ndarray
    """`(items,)` numbers of training events."""
    log_statistics: LogStatistics
    slot: np.ndarray
    """`(events,)` slate positions."""
    exposure: ExposureModel
    session_ended: np.ndarray | None
    """`(events,)`: whether the session ended after the event's slate. None if no session ends in the log."""
    session_step: np.ndarray | None
    """`(events,)` numbers of earlier steps in the session."""
    context_tables: np.ndarray | None = None
    """`(1 + folds, tokens, context_dim)`, like `tables`. None without context."""
    lockout: LockoutRule | None = None
    """A threshold of boredom that the training events show. A log of slates is not searched for one."""

    @property
    def positive_rate(self) -> float:
        return self.log_statistics.get_positive_rate(self.vocabulary.classes)


@limit_threads()
def prepare_dataset(
    log: Log,
    items: ItemFeatures | None = None,
    validation: float | np.ndarray = HELD_OUT_FRACTION,
    reserve: bool | np.ndarray = True,
    parallel_map: ParallelMap | None = None,
) -> Dataset:
    """Encode `log`, assign its folds, and fit the item tables and the exposure model to its training events.

    `validation` is the fraction of each user's last events to hold out, or an array of each user's training length.
    `reserve` is whether to put random events into RESERVED_FOLD, or an `(events,)` mask of those to put there.
    """
    lengths = validation if isinstance(validation, np.ndarray) else compute_training_lengths(log, validation)
    all_users = np.arange(log.users)
    training_log = log.select_users(all_users, lengths)
    check_learnable(training_log)
    vocabulary = Vocabulary.from_log(training_log, None if items is None else items.ids)
    user_token_names = None if log.user_features is None else select_user_tokens(log.user_features, training_log)
    with ignore_unknown_values():
        histories = vocabulary.encode_log(log)
    event_users = log.get_event_users()
    is_training = log.get_event_positions() < lengths[event_users]
    fold = _assign_folds(log, event_users)
    slot = np.zeros(log.events, np.int16) if log.slot is None else log.slot
    slate_size = _select_slate_size(slot, log.slate_size)
    session_ended, session_step = _compute_session_labels(log, slot)

    events = Events(
        event_users.astype(np.int32),
        histories.item,
        histories.feedback,
        group_positions_by_size(slot),
        session_ended,
        histories.context,
    )
    if vocabulary.outcomes is not None and histories.outcomes is not None:
        events = replace(events, outcome_scores=vocabulary.outcomes.compute_scores(histories.outcomes))
    is_reserved = np.zeros(log.events, bool)
    if isinstance(reserve, np.ndarray):
        is_reserved = reserve
    elif reserve:
        is_reserved[np.flatnonzero(is_training)[select_reserved_events(training_log)]] = True
    is_table_event = is_training & ~is_reserved
    used_fold_count = min(FOLD_COUNT, math.ceil(FOLD_COUNT * MAX_TRAINING_EXAMPLES / training_log.events))
    table_events = events.filter_events(is_table_event)
    fold_masks = [fold[is_table_event] == fold_number for fold_number in range(1, used_fold_count + 1)]
    tables, exposure = fit_item_models(
        table_events,
        fold_masks,
        user_count=log.users,
        item_count=len(vocabulary),
        classes=log.classes,
        tokens=None if items is None else build_token_matrix(items, vocabulary),
        parallel_map=parallel_map,
    )
    context_tables = None
    if vocabulary.context is not None:
        context_tables = fit_context_tables(table_events, fold_masks, log.classes, len(vocabulary.context))
    if log.user_features is not None and user_token_names is not None:
        user_tokens = build_user_tokens(log.user_features, log.user_ids, user_token_names)
        embedding, vectors = fit_user_embedding(user_token_names, user_tokens, table_events, tables[0], log.classes)
        vocabulary = replace(vocabulary, user_embedding=embedding)
        histories = replace(histories, user_features=vectors)

    training_histories = histories.select_users(all_users, lengths)
    class_frequencies = np.bincount(training_log.feedback, minlength=len(log.classes)) / training_log.events
    log_statistics = LogStatistics(
        class_frequencies=tuple(class_frequencies.tolist()),
        fatigue_clip_limits=compute_clip_limits(tables[0], training_histories),
        history_length_p99=max(int(np.quantile(lengths, 0.99)), MIN_HISTORY_LENGTH_P99),
        slate_size=slate_size,
        has_sessions=session_ended is not None,
        **compute_repeat_limits(training_histories, slate_size)._asdict(),
    )
    return Dataset(
        vocabulary=vocabulary,
        histories=histories,
        training_lengths=lengths,
        fold=np.select([is_reserved, is_training], [RESERVED_FOLD, fold], VALIDATION_FOLD).astype(np.int8),
        tables=tables,
        counts=np.bincount(histories.item[is_training], minlength=len(vocabulary)),
        log_statistics=log_statistics,
        slot=slot,
        exposure=exposure,
        session_ended=session_ended,
        session_step=session_step,
        context_tables=context_tables,
        lockout=find_lockout_rule(tables[0], training_histories, log.classes.negative) if slate_size == 1 else None,
    )


def check_learnable(log: Log) -> None:
    """Raise `InputError` if `log` has too few events, labels or items to train on."""
    positive_count = int((log.feedback > log.classes.negative).sum())
    if log.events < MIN_EVENTS or min(positive_count, log.events - positive_count) < MIN_EVENTS_PER_LABEL:
        raise InputError(
            f"The log is too small to learn from: it has {log.events:,} events for training, {positive_count:,} of "
            f"them positive, and needs {MIN_EVENTS}, with at least {MIN_EVENTS_PER_LABEL} positive and "
            f"{MIN_EVENTS_PER_LABEL} not."
        )
    item_count = int((np.bincount(log.item) >= MIN_ITEM_EVENTS).sum())
    if item_count < 2:
        raise InputError(
            f"The log is too small to learn from: it needs at least 2 items with {MIN_ITEM_EVENTS} or more "
            f"training events each, and has {item_count}."
        )


def _select_slate_size(slot: np.ndarray, requested_size: int | None) -> int:
    sizes = compute_slate_sizes(slot)
    if requested_size is None:
        return int(np.bincount(sizes).argmax())
    if not sizes.min() <= requested_size <= sizes.max():
        raise InputError(
            f"--slate-size must be within the log's slate sizes, from {sizes.min()} to {sizes.max()}, "
            f"not {requested_size}."
        )
    return requested_size


def _assign_folds(log: Log, event_users: np.ndarray) -> np.ndarray:
    """Hash each (user, item) pair to a fold from 1. Its events share the fold, because their labels are correlated."""
    pair_ids = (event_users * len(log.item_ids) + log.item).astype(np.uint64)
    hashes = pair_ids * FIBONACCI_HASH_MULTIPLIER >> np.uint64(40)
    return (hashes % FOLD_COUNT + 1).astype(np.int8)


def _compute_session_labels(log: Log, slot: np.ndarray) -> tuple[np.ndarray | None, np.ndarray | None]:
    """Return `Dataset.session_ended` and `Dataset.session_step`."""
    if log.session_ended is None or not (log.session_ended == SESSION_ENDED).any():
        return None, None
    event_steps = np.cumsum(slot == 0) - 1
    is_last_in_slate = np.append(slot[1:] == 0, True)
    ended_by_step = log.session_ended[is_last_in_slate]
    is_session_start = np.append(True, ended_by_step[:-1] == SESSION_ENDED)
    is_session_start[event_steps[log.offsets[:-1]]] = True
    steps = np.arange(len(ended_by_step))
    session_starts = np.maximum.accumulate(np.where(is_session_start, steps, 0))
    return ended_by_step[event_steps], (steps - session_starts).astype(np.int32)[event_steps]
