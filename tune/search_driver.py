"""`tune.search`: sample the log, run the trials, select the winner and fit it."""

import math
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from ray.exceptions import RayTaskError

from recsimu.data.log import Log
from recsimu.errors import InputError
from recsimu.hyperparameters import apply_hyperparameters
from recsimu.ingest.item_features import ItemFeatures
from recsimu.runtime import MAX_RETRIES, get_cluster_resources, parallel_map, ray_session
from recsimu.settings import Settings
from recsimu.simulation.fitting import fit
from recsimu.simulation.simulator import Simulator
from recsimu.training.dataset import FOLD_COUNT
from recsimu.training.side_inputs import check_side_inputs
from recsimu.training.trainer import DivergenceError, Trainer
from tune.devices import get_worker_settings
from tune.journal import Journal, is_multi_fidelity, open_journal
from tune.promotion import choose_fold_counts, count_promotions
from tune.results import (
    DEFAULT_TRIAL,
    TrialResult,
    build_trials_table,
    compute_seed_noise,
    get_trial_numbers,
    select_best_trial,
)
from tune.runner import DriverCallback, get_max_concurrent_trials, read_trial_error, run_experiment
from tune.sampling import choose_sample_size, get_max_sample_size, get_min_sample_size, sample_users
from tune.scheduler import ResumableASHA
from tune.searcher import ResumableOptunaSearch
from tune.space import SearchSpace
from tune.tensorboard import write_curves
from tune.trainable import SimulatorTrainable, parse_trial_result
from tune.trial_data import prepare_trial_data
from tune.trial_trainer import TrialTrainer

type TrialCallback = Callable[[dict[str, Any]], None]
type TrainerFactory = Callable[[Settings, int], Trainer]
"""Takes the settings and the number of folds to train on."""

TARGET_TRIAL_COUNT = 16
"""Under a time budget, the sample is small enough for this many trials."""
SAMPLING_BUDGET_FRACTION = 0.5
"""If there are higher rungs, no new trial starts after this fraction of the budget."""
SAVE_INTERVAL_SECONDS = 10
"""The journal is saved at least this often, which bounds the elapsed time that a killed search does not count."""


@dataclass(frozen=True)
class SearchResult:
    settings: Settings
    """The winner's settings. They are the default settings unless a trial was significantly better."""
    trials: pa.Table
    """A row for each trial, including the repeats of the default trial."""
    noise: float | None
    """The standard deviation of the default objective over seeds on the first rung, or None if no repeat completed."""
    events: int
    """The number of events in the sample. The top rung trains on all of its folds."""
    simulator: Simulator | None
    """The winner, fitted on the whole log. None if `refit` is false."""


def search(
    log: Log,
    trials: int = 32,
    *,
    settings: Settings | None = None,
    space: Mapping[str, Any] | None = None,
    budget: float | None = None,
    folder: Path | str | None = None,
    on_trial: TrialCallback | None = None,
    refit: bool = True,
    items: ItemFeatures | None = None,
) -> SearchResult:
    """Find the hyperparameters that minimize the objective on the validation events of `log`.

    Args:
        log: The events to train and validate on, with any context and user features.
        trials: The number of settings to evaluate. The first is `settings`, whose two repeats are not counted.
        settings: The default settings, which also supply every value that is not searched.
        space: Entries that extend or replace the default ones. A key is a field of `Settings` or
            `"model_options.NAME"`. A value is a Tune domain, such as `tune.loguniform(0.001, 0.1)`, or a fixed value.
        budget: The wall-clock limit in seconds, excluding the refit.
        folder: The directory of the journal, from which the same call resumes an interrupted search. `trials` and
            `budget` are totals over all calls, so raising them continues a finished search.
        on_trial: Called with each new row of the trials table, after the trial's first rung is saved.
        refit: Whether to fit the winner on the whole log.
        items: Item features, as for `recsimu.fit`.
    """
    if trials < 1:
        raise InputError(f"trials must be at least 1, but is {trials}.")
    directory = Path(folder) if folder else None
    declared_space = SearchSpace.from_entries(space)
    settings = apply_hyperparameters(settings or Settings(), declared_space.fixed_values)
    declared_space.check_values(settings)
    search_space = resolve_space(declared_space, settings, log, directory)
    if not search_space.distributions:
        raise InputError("Every entry of space is a fixed value, so there is nothing to search. Use recsimu.fit.")
    check_side_inputs(log)
    budget_seconds = math.inf if budget is None else budget

    with open_journal(directory, log, settings, declared_space, items) as journal, ray_session():
        callback = JournalCallback(journal, budget_seconds, directory, on_trial)
        runner = _TrialRunner(log, items, get_worker_settings(settings), trials, callback)
        event_count = journal.events = journal.events or runner.choose_event_count()
        runner.run_pending_trials(search_space, event_count)

    best_trial = select_best_trial(journal.trials, rung_count=len(runner.get_fold_counts(event_count)))
    best_settings = settings if best_trial.trial == DEFAULT_TRIAL else best_trial.apply_to(settings)
    _, sampled_lengths = sample_users(log, event_count, settings.seed)
    return SearchResult(
        settings=best_settings,
        trials=build_trials_table(journal.trials, search_space),
        noise=compute_seed_noise(journal.trials),
        events=int(sampled_lengths.sum()),
        simulator=fit(log, best_settings, items) if refit else None,
    )


def resolve_space(declared_space: SearchSpace, settings: Settings, log: Log, directory: Path | None) -> SearchSpace:
    """Return the whole space of the search in `directory`: `declared_space` and any training dimensions."""
    if not is_multi_fidelity(directory, settings):
        return declared_space
    return declared_space.add_training_dimensions(settings, log.events)


class JournalCallback(DriverCallback):
    """Records each finished trial in the journal, and stops the search when its time budget is spent."""

    def __init__(
        self, journal: Journal, budget_seconds: float, directory: Path | None, on_trial: TrialCallback | None
    ) -> None:
        super().__init__()
        self.journal = journal
        self.budget_seconds = budget_seconds
        self.directory = directory
        self.on_trial = on_trial

    def stop_all(self) -> bool:
        """The default trial may exceed the budget, because a search has no result without it."""
        has_default_trial = any(result.trial == DEFAULT_TRIAL for result in self.journal.trials)
        is_over_budget = self.journal.get_elapsed_seconds() >= self.budget_seconds
        return super().stop_all() or (is_over_budget and has_default_trial)

    def on_step_end(self, **info: Any) -> None:
        if self.journal.get_elapsed_seconds() - self.journal.seconds > SAVE_INTERVAL_SECONDS:
            with self.capture_error():
                self.journal.save()

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        with self.capture_error():
            self._record_trial(parse_trial_result(trial.last_result))

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        with self.capture_error():
            if trial.config["trial"] != DEFAULT_TRIAL:
                if trial.config["is_last_attempt"]:
                    self._record_trial(TrialResult(**trial.config, status="failed"))
                return
            # An exception under the default settings would recur in every trial.
            error = read_trial_error(trial)
            if isinstance(error, RayTaskError):
                raise error.cause from error
            if trial.config["is_last_attempt"]:
                raise RuntimeError(f"The worker of the default trial died {1 + MAX_RETRIES} times: {error}")

    def _record_trial(self, result: TrialResult) -> None:
        self.journal.trials.append(result)
        self.journal.save()
        if result.rung > 0:
            return
        if self.directory:
            curves = {number: scores.model_dump(exclude_none=True) for number, scores in enumerate(result.rounds, 1)}
            write_curves(self.directory / "tensorboard" / f"trial-{result.trial}", curves)
        if self.on_trial:
            self.on_trial(result.to_row())


@dataclass(frozen=True)
class _TrialRunner:
    """Sizes the sample, and runs the trials that the journal of `callback` lacks."""

    log: Log
    items: ItemFeatures | None
    settings: Settings
    trial_count: int
    callback: JournalCallback

    @property
    def journal(self) -> Journal:
        return self.callback.journal

    def get_fold_counts(self, event_count: int) -> list[int]:
        """Return the number of folds of each rung."""
        if not self.journal.is_multi_fidelity:
            return [FOLD_COUNT]
        return choose_fold_counts(min(event_count, self.log.events), get_min_sample_size(self.log))

    def choose_event_count(self) -> int:
        """Return the largest sample size at which TARGET_TRIAL_COUNT trials and their promotions fit the budget."""
        cluster = get_cluster_resources()
        slot_count = max(cluster.count_task_slots(cluster.get_gpu_fraction(self.settings.device)), 1)
        planned_trial_count = min(self.trial_count, TARGET_TRIAL_COUNT)

        def estimate_seconds(event_count: int) -> float:
            create_trainer = self._create_trainer_factory(event_count)
            [(seconds, _)] = parallel_map(_time_trial, [self.settings], create_trainer, device=self.settings.device)
            return sum(
                seconds
                * fold_count
                / FOLD_COUNT
                * math.ceil(_count_rung_trials(planned_trial_count, rung) / slot_count)
                for rung, fold_count in enumerate(self.get_fold_counts(event_count))
            )

        return choose_sample_size(
            self.log,
            max_event_count=get_max_sample_size(self.trial_count, is_multi_fidelity=self.journal.is_multi_fidelity),
            seconds=self.callback.budget_seconds - self.journal.get_elapsed_seconds(),
            estimate_seconds=estimate_seconds,
        )

    def run_pending_trials(self, space: SearchSpace, event_count: int) -> None:
        journal = self.journal
        fold_counts = self.get_fold_counts(event_count)
        sampling_seconds = SAMPLING_BUDGET_FRACTION * self.callback.budget_seconds if fold_counts[1:] else math.inf
        searcher = ResumableOptunaSearch(
            self.settings,
            space,
            self.trial_count,
            journal.trials,
            fold_counts=fold_counts,
            # The limit is read on every call, because nodes join and leave.
            has_capacity=lambda running_count: running_count <= get_max_concurrent_trials(self.settings.device),
            has_time_for_sampling=lambda: journal.get_elapsed_seconds() < sampling_seconds,
        )
        if searcher.find_next_trial() is None or self.callback.stop_all():
            return
        run_experiment(
            SimulatorTrainable,
            shared_data=(self._create_trainer_factory(event_count), self.settings),
            callback=self.callback,
            device=self.settings.device,
            search_alg=searcher,
            scheduler=ResumableASHA(self.settings, journal.trials),
            num_samples=-1,
        )
        journal.save()

    def _create_trainer_factory(self, event_count: int) -> TrainerFactory:
        data = prepare_trial_data(
            self.log, self.items, self.settings, event_count, is_multi_fidelity=self.journal.is_multi_fidelity
        )
        return partial(TrialTrainer, data)


def _count_rung_trials(trial_count: int, rung: int) -> int:
    return 1 + count_promotions(trial_count - 1, rung) if rung else len(get_trial_numbers(trial_count))


def _time_trial(create_trainer: TrainerFactory, settings: Settings) -> float:
    """Estimate a trial's duration on all folds from one adversarial round.

    Pretraining rounds are faster and ASHA stops trials early, so the overestimate is the budget's safety margin.
    """
    trainer = create_trainer(settings, FOLD_COUNT)
    trainer.round = trainer.first_adversarial_round - 1
    start_time = time.monotonic()
    with suppress(DivergenceError):
        trainer.train_round()
    return (time.monotonic() - start_time) * trainer.rounds
