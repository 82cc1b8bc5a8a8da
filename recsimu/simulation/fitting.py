"""Fitting a simulator to a log."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from recsimu.data.item_calendar import fit_calendar
from recsimu.data.item_features import ItemFeatures
from recsimu.data.log import Log
from recsimu.errors import InputError
from recsimu.features.cold_start import ColdStartRegressor
from recsimu.models.bundle import ITEM_EMBEDDINGS_KEY, ModelBundle, lookup_titles
from recsimu.models.gan import resolve_device
from recsimu.models.registry import resolve_model_config
from recsimu.runtime.map_type import ParallelMap
from recsimu.runtime.threads import limit_threads
from recsimu.settings import Settings, apply_overrides
from recsimu.simulation.initial_states import InitialStateSampler, hash_histories
from recsimu.simulation.simulator import Simulator
from recsimu.training.calibration import calibrate_bundle
from recsimu.training.dataset import RESERVED_FOLD, Dataset, prepare_dataset
from recsimu.training.member_fit import should_distribute_members, train_members
from recsimu.training.outcome_fit import fit_outcome_model
from recsimu.training.random_batches import StartPointSampler
from recsimu.training.slate_choice_fit import fit_slate_choice
from recsimu.training.trainer import DivergenceError, Trainer


def fit(
    log: Log,
    settings: Settings | None = None,
    items: ItemFeatures | None = None,
    *,
    on_round: Callable[[int], None] | None = None,
    **overrides: Any,
) -> Simulator:
    """Train a simulator on every event of `log`.

    Args:
        log: The impression log.
        settings: The model and its hyperparameters; `Settings()` by default.
        items: Item features, which also allow new items to be added later.
        on_round: Called with the round's number, from 1, after each round.
        overrides: Fields of `settings` to replace, as in `fit(log, seed=1)`.
    """
    settings = apply_overrides(Settings, settings, overrides)
    resolve_model_config(settings)  # Rejects an unknown model or option before the slow preparation.
    dataset = prepare_dataset(log, items, validation=0.0, reserve=settings.corrects_selection)
    return fit_dataset(log, dataset, settings, items, on_round)


@limit_threads()
def fit_dataset(
    log: Log,
    dataset: Dataset,
    settings: Settings,
    items: ItemFeatures | None,
    on_round: Callable[[int], None] | None,
    full_log: Log | None = None,
    parallel_map: ParallelMap | None = None,
) -> Simulator:
    """Like `fit`, for the `dataset` that `prepare_dataset` made from `log` and `items`.

    `full_log` extends `log` with held-out events. Only the selection model reads it, for its random events.
    With `parallel_map`, a long training has one job for each ensemble member, and does not call `on_round`.
    """
    # CUDA's current device is thread-local, so only a fit on the CPU builds batches on a second thread.
    prefetch = (os.process_cpu_count() or 1) > 1 and resolve_device(settings.device).type == "cpu"
    trainer = Trainer(dataset, settings, prefetch=prefetch)
    try:
        if parallel_map is not None and should_distribute_members(trainer):
            train_members(trainer, parallel_map)
        while trainer.round < trainer.rounds:
            trainer.run_round()
            if on_round is not None:
                on_round(trainer.round)
    except DivergenceError as error:
        raise InputError(f"{error} Try a lower learning_rate than {settings.learning_rate}.") from error

    # In the log's order, the positions of the stored histories would reveal consecutive user ids.
    user_order = np.argsort(hash_histories(dataset.histories), kind="stable")
    ordered_log = log.select_users(user_order)
    initial_states = InitialStateSampler.from_log(ordered_log, dataset.vocabulary, settings.seed)
    exposure = replace(dataset.exposure, users=dataset.exposure.users[user_order])
    stored_users = user_order.argsort()
    bundle = _build_bundle(
        trainer,
        log,
        items,
        full_log or log,
        sample_start_points=lambda users, rng: initial_states.sample_start_points(stored_users[users], rng),
    )
    calendar_fit = fit_calendar(log, dataset.vocabulary)
    if calendar_fit is not None and ordered_log.time is not None:
        bundle = replace(bundle, calendar=calendar_fit.calendar)
        initial_states = replace(initial_states, period=calendar_fit.compute_periods(ordered_log.time))
    return Simulator(bundle, initial_states, trainer.examples, exposure)


def _build_bundle(
    trainer: Trainer, log: Log, items: ItemFeatures | None, full_log: Log, sample_start_points: StartPointSampler
) -> ModelBundle:
    dataset = trainer.batches.dataset
    vocabulary = dataset.vocabulary
    event_rewards = vocabulary.compute_event_rewards(dataset.histories) * (dataset.fold != RESERVED_FOLD)
    bundle = ModelBundle(
        vocabulary=vocabulary,
        observer=trainer.observer,
        model=trainer.finalize_model(),
        log_statistics=dataset.log_statistics,
        settings=trainer.settings,
        counts=dataset.counts,
        item_reward_totals=np.bincount(dataset.histories.item, event_rewards, len(vocabulary)),
        reading=log.reading,
        titles=None if items is None else lookup_titles(items, vocabulary.ids),
        cold_start_regressor=None if items is None else ColdStartRegressor.fit(items, vocabulary, dataset.tables[0]),
        outcome_model=fit_outcome_model(trainer),
    )
    bundle = calibrate_bundle(bundle, trainer.batches, log, full_log, sample_start_points)
    bundle = replace(bundle, slate_choice=fit_slate_choice(bundle, trainer.batches, trainer.bagging_mask))
    # The round trip makes a new simulator identical to a loaded one. The copy releases the tables of the folds.
    metadata, ids, arrays = bundle.to_artifact()
    arrays[ITEM_EMBEDDINGS_KEY] = arrays[ITEM_EMBEDDINGS_KEY].copy()
    return ModelBundle.from_artifact(metadata, ids, arrays)
