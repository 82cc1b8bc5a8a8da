"""The first stage: search the hyperparameters, fit the winner, and score it on held-out events."""

import time
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet

from recsimu import terminal
from recsimu.app.pipeline.budget import TuningFractions
from recsimu.app.pipeline.guardrail_stage import apply_penalties
from recsimu.app.pipeline.job import Job
from recsimu.app.pipeline.log_details import stage_log_details
from recsimu.app.pipeline.run_directory import SEARCH_DIRECTORY, SIMULATOR_DIRECTORY, TRIALS_FILE, RunDirectory
from recsimu.data import splits
from recsimu.data.item_features import ItemFeatures
from recsimu.data.log import Log
from recsimu.errors import InputError
from recsimu.evaluation.accuracy import accuracy
from recsimu.evaluation.fidelity import fidelity
from recsimu.hyperparameters import MODEL_OPTION_PREFIX, HyperparameterValue, apply_hyperparameters
from recsimu.policies.registry import BASELINE_CLASSES
from recsimu.runtime import get_cluster_resources, map_over_cluster, resolve_cluster_address
from recsimu.runtime.map_type import ParallelMap
from recsimu.settings import Settings
from recsimu.simulation.fitting import fit_dataset
from recsimu.simulation.simulator import load_simulator
from recsimu.storage import artifacts
from recsimu.storage.transaction import Transaction
from recsimu.training.dataset import FOLD_COUNT, Dataset, prepare_dataset
from recsimu.training.trainer import Trainer
from tune import search
from tune.journal import discard_mismatched_journal, is_multi_fidelity, read_elapsed_seconds
from tune.results import DEFAULT_TRIAL, TrialResult, build_trials_table, get_trial_numbers
from tune.search_driver import resolve_space
from tune.space import SearchSpace

TIMED_STEP_COUNT = 32
MIN_EXAMPLES = 100_000
"""The fit trains on this many examples even if it exceeds the budget: an untrained simulator is useless."""
HYPERPARAMETER_SYMBOLS = {"alpha": "α", "beta": "β", "lambda": "λ", "n": "N"}


class SearchOutcome(NamedTuple):
    winner: dict[str, HyperparameterValue]
    trials: pa.Table
    seed_noise: float | None


def tune_simulator(job: Job, log: Log, items: ItemFeatures | None, fractions: TuningFractions) -> None:
    """Bring the run's simulator, baselines and trials table up to date. An unchanged winner is not fitted again."""
    run_directory = job.run_directory
    run_directory.check_replaceable()
    if job.address:
        # An unreachable address must fail now, even if only a later stage needs the cluster.
        job.ensure_ray()
    sizes = _get_tuning_sizes(job)
    has_same_sizes = sizes == run_directory.config.job.model_dump(include=set(sizes))
    has_simulator = artifacts.is_intact(run_directory / SIMULATOR_DIRECTORY, "simulator")
    if has_simulator:
        _rebuild_missing_baselines(run_directory)
    saved_trials = None
    with suppress(InputError):
        saved_trials = read_trials(run_directory)
    if has_simulator and has_same_sizes and saved_trials is not None:
        terminal.print_status("The simulator is up to date. Raise --trials to continue the search.")
        return

    training_log = splits.select_training_events(log)
    outcome = _run_search(job, training_log, items, fractions.search)
    # A fit that was shortened for its budget records its `passes` in the winner. Only other sizes repeat that fit.
    saved_winner = run_directory.config.winner
    expected_winner = dict(outcome.winner)
    if has_same_sizes and "passes" in saved_winner:
        expected_winner["passes"] = saved_winner["passes"]
    if not has_simulator or saved_winner != expected_winner:
        _fit_winner(job, log, training_log, items, outcome, fractions.refit)
        return

    terminal.print_status("The winner is unchanged, so the simulator and the agents are kept.")
    if saved_trials is None or not outcome.trials.equals(saved_trials):
        with run_directory.commit_results(sizes) as transaction:
            _stage_trials(run_directory, transaction, outcome)


def read_trials(run_directory: RunDirectory) -> pa.Table:
    try:
        return pyarrow.parquet.read_table(run_directory / TRIALS_FILE)
    except (pa.ArrowException, OSError) as error:
        raise InputError(
            f"The run's {TRIALS_FILE} is missing or damaged. Run `recsimu tune` with the same log and settings to "
            "rebuild it."
        ) from error


def _get_tuning_sizes(job: Job) -> dict[str, Any]:
    return {"trials": job.resolve_size("trials"), "budget": job.requested_config.job.budget}


def _stage_trials(run_directory: RunDirectory, transaction: Transaction, outcome: SearchOutcome) -> None:
    run_directory.state.seed_noise = outcome.seed_noise
    pyarrow.parquet.write_table(outcome.trials, transaction.stage_path(run_directory / TRIALS_FILE))


def _rebuild_missing_baselines(run_directory: RunDirectory) -> None:
    """Save each missing or damaged baseline again. It is a function of the simulator, so it invalidates no agent."""
    for baseline_class in BASELINE_CLASSES:
        path = run_directory.get_policy_path(baseline_class.kind)
        if not artifacts.is_intact(path, "policy"):
            simulator = apply_penalties(run_directory, load_simulator(run_directory / SIMULATOR_DIRECTORY))
            with run_directory.commit_results({}) as transaction:
                baseline_class(simulator.fitted).save(transaction.stage_path(path))


def _run_search(job: Job, log: Log, items: ItemFeatures | None, budget_fraction: float) -> SearchOutcome:
    config = job.requested_config
    space = SearchSpace.from_entries(config.search)
    settings = apply_hyperparameters(config.simulator, space.fixed_values)
    trial_count = job.resolve_size("trials")
    search_directory = job.run_directory / SEARCH_DIRECTORY
    # The run has already checked its log, so only the split can differ: release 0.1.0 cut sessions by event count.
    if trial_count > 1 and log.session_ended is not None and discard_mismatched_journal(search_directory, log, items):
        terminal.print_status(
            "The stored trials were scored on another split of the sessions, so the search starts again."
        )
    full_space = space if trial_count == 1 else resolve_space(space, settings, log, search_directory)
    if trial_count == 1 or not full_space.distributions:
        default_trial = TrialResult(
            trial=DEFAULT_TRIAL, hyperparameters=space.get_values(settings), seed=settings.seed, status="complete"
        )
        return SearchOutcome(_get_winner(space, settings), build_trials_table([default_trial], space), seed_noise=None)

    if "members" not in space.names and not is_multi_fidelity(search_directory, settings):
        # Such a search would train every member in every trial.
        settings = settings.model_copy(update={"members": 1})
    with terminal.show_progress("Searching") as update_progress:
        job.ensure_ray()
        finished_numbers = []

        def record_trial(row: dict[str, Any]) -> None:
            finished_numbers.append(row["trial"])
            note = f"trial {row['trial']} {row['status']}"
            update_progress(max(finished_numbers) + 1, len(get_trial_numbers(trial_count)), note)
            job.save_state("search")

        budget_seconds = None
        if job.time_budget.is_limited:
            # The search's budget is a total that includes its earlier calls.
            available_seconds = job.time_budget.get_remaining_seconds() + read_elapsed_seconds(search_directory)
            budget_seconds = budget_fraction * available_seconds
        result = search(
            log,
            trial_count,
            settings=settings,
            space=config.search,
            budget=budget_seconds,
            folder=search_directory,
            on_trial=record_trial,
            refit=False,
            items=items,
        )
        # If the default wins, the winner equals that of a run without a search, so its simulator is kept.
        winner = _get_winner(space if result.settings == settings else full_space, result.settings)
        finished_count = result.trials["repeat"].to_pylist().count(False)
        update_progress(1, 1, f"{finished_count} trials chose {format_hyperparameters(winner)}")
    job.save_state("search")
    return SearchOutcome(winner, result.trials, result.noise)


def _get_winner(space: SearchSpace, settings: Settings) -> dict[str, HyperparameterValue]:
    """TOML has no null. A value of None can only be a default, so it is omitted."""
    return {name: value for name, value in space.get_values(settings).items() if value is not None}


def format_hyperparameters(values: dict[str, HyperparameterValue]) -> str:
    texts = {name: f"{value:.3g}" if isinstance(value, float) else value for name, value in values.items()}
    labels = {name: HYPERPARAMETER_SYMBOLS.get(name, name.removeprefix(MODEL_OPTION_PREFIX)) for name in values}
    return ", ".join(f"{labels[name]} = {text}" for name, text in texts.items())


def _fit_winner(
    job: Job, log: Log, training_log: Log, items: ItemFeatures | None, outcome: SearchOutcome, budget_fraction: float
) -> None:
    """Fit on `training_log`, score on the rest of `log`, and commit the simulator with its baselines."""
    requested_settings = job.requested_config.simulator
    winner = dict(outcome.winner)
    settings = apply_hyperparameters(requested_settings, winner)
    fit_fraction = 1.0
    parallel_map = _select_parallel_map(job, settings)
    with terminal.show_progress("Fitting the simulator") as update_progress:
        dataset = prepare_dataset(
            training_log, items, validation=0.0, reserve=settings.corrects_selection, parallel_map=parallel_map
        )
        if job.time_budget.is_limited:
            seconds = budget_fraction * job.time_budget.get_remaining_seconds()
            planned_passes, affordable_passes = _estimate_passes(dataset, settings, seconds)
            if affordable_passes < planned_passes:
                terminal.print_status(
                    f"The budget allows {affordable_passes:.2g} passes over the log instead of {planned_passes:.2g}."
                )
                winner["passes"] = affordable_passes
                fit_fraction = affordable_passes / planned_passes
                settings = apply_hyperparameters(requested_settings, winner)

        def record_round(round_count: int) -> None:
            update_progress(round_count, settings.rounds, f"{round_count} rounds")

        simulator = fit_dataset(training_log, dataset, settings, items, record_round, log, parallel_map)
        del dataset
        held_out_mask = splits.get_held_out_mask(log, splits.compute_training_lengths(log))
        accuracy_result = accuracy(simulator, log, held_out_mask)
        fidelity_result = fidelity(simulator, log, held_out_mask, settings.seed)
        if accuracy_result.auc is not None:
            update_progress(settings.rounds, settings.rounds, f"AUC {accuracy_result.auc:.3f} on held-out events")
    if simulator.fitted.calendar is not None:
        terminal.print_status(simulator.fitted.calendar.describe_departures())

    run_directory = job.run_directory
    sizes = _get_tuning_sizes(job)
    simulator = simulator.with_rules(job.rules)
    config_changes = {"winner": winner, "simulator": requested_settings, "rules": job.requested_config.rules}
    with run_directory.commit_results(sizes, **config_changes) as transaction:
        run_directory.invalidate_simulator_dependents(transaction)
        run_directory.state.fit_fraction = fit_fraction
        run_directory.state.accuracy = accuracy_result.model_dump(mode="json", by_alias=True)
        run_directory.state.fidelity = fidelity_result.model_dump(mode="json", by_alias=True)
        _stage_trials(run_directory, transaction, outcome)
        simulator.save(transaction.stage_path(run_directory / SIMULATOR_DIRECTORY))
        stage_log_details(run_directory, transaction, simulator, log=log, training_log=training_log, items=items)
        for baseline_class in BASELINE_CLASSES:
            policy_path = run_directory.get_policy_path(baseline_class.kind)
            baseline_class(simulator.fitted).save(transaction.stage_path(policy_path))
    job.save_state("fit")


def _select_parallel_map(job: Job, settings: Settings) -> ParallelMap | None:
    """Separate members each build their own batches, so they finish sooner only if all can run at once."""
    if not resolve_cluster_address(job.address):
        return None
    job.ensure_ray()
    return map_over_cluster if get_cluster_resources().cpus >= settings.members else None


def _estimate_passes(dataset: Dataset, settings: Settings, seconds: float) -> tuple[float, float]:
    """Return the planned number of passes, and the number that fits in `seconds`, by timing adversarial steps."""
    trainer = Trainer(dataset, settings)
    trainer.round = trainer.first_adversarial_round

    def measure_throughput(step_count: int) -> float:
        start_time = time.monotonic()
        example_count = 0
        for batch in islice(trainer.stream, step_count):
            trainer.step(batch)
            example_count += len(batch)
        return example_count / (time.monotonic() - start_time)

    # Warm-up: the first step on each fold builds that fold's batches.
    measure_throughput(FOLD_COUNT)
    affordable_examples = max(seconds * measure_throughput(TIMED_STEP_COUNT), MIN_EXAMPLES)
    return trainer.passes, round(affordable_examples / trainer.batches.examples, 4)
