"""The entry points of the pipeline: the full run, and each of its three stages."""

import hashlib
import json
import math
import os
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

from recsimu import terminal
from recsimu.app.agent_search import resolve_agent_space
from recsimu.app.config import RunConfig
from recsimu.app.pipeline import budget
from recsimu.app.pipeline.budget import TimeBudget
from recsimu.app.pipeline.evaluate_stage import evaluate_policies
from recsimu.app.pipeline.guardrail_stage import prepare_guardrails
from recsimu.app.pipeline.job import DEFAULT_JOB_SIZES, Job
from recsimu.app.pipeline.pretrain_stage import train_agent, train_agents
from recsimu.app.pipeline.run_directory import SIMULATOR_DIRECTORY, SUMMARY_FILE, RunInputs, open_run
from recsimu.app.pipeline.run_rules import check_same_rules, load_rules, load_rules_for_log
from recsimu.app.pipeline.summary import print_summary
from recsimu.app.pipeline.tune_stage import tune_simulator
from recsimu.data.guardrail import Guardrail, parse_guardrails
from recsimu.data.item_features import ItemFeatures
from recsimu.data.log import Log
from recsimu.data.splits import apply_test_from, select_training_events
from recsimu.errors import InputError
from recsimu.evaluation.comparison import check_control
from recsimu.features.registry import FEATURES
from recsimu.models.gan import resolve_device
from recsimu.policies.base import Policy
from recsimu.policies.registry import AGENTS, get_agent_names, get_policy_names
from recsimu.policies.score_table import check_score_tables
from recsimu.simulation.simulator import Simulator, load_simulator
from recsimu.storage.resumable import dump_resume_settings
from recsimu.training.dataset import check_learnable
from recsimu.training.side_inputs import check_side_inputs
from recsimu.worlds.world import World
from tune.journal import compute_data_digest
from tune.space import SearchSpace


def run_pipeline(
    log: Log,
    items: ItemFeatures | None,
    *,
    uri: str,
    config: RunConfig,
    address: str | None,
    time_budget: TimeBudget,
    custom_policies: Mapping[str, Policy],
    control: str | None = None,
    exempt_control: bool = False,
    world: World | None = None,
) -> None:
    """Run the stages whose results the directory at `uri` lacks. The budget includes the time of earlier calls."""
    check_control(control, [*get_policy_names(), *custom_policies])
    check_score_tables(custom_policies, log.user_ids, log.item_ids)
    exempt_name = _resolve_exempt_name(exempt_control, control, custom_policies)
    log = apply_test_from(log, config.test_from)
    with _open_job_on_log(uri, config, address, time_budget, log, items) as job:
        run_directory = job.run_directory
        _check_same_config(job, size_names=set(DEFAULT_JOB_SIZES))
        if elapsed_seconds := sum(run_directory.state.seconds.values()):
            terminal.print_status(f"Resuming the run in {uri}, which has taken {elapsed_seconds:.0f} s so far.")
        time_budget.limit -= elapsed_seconds

        if not (run_directory / SIMULATOR_DIRECTORY).exists():
            tune_simulator(job, log, items, budget.FULL_RUN_FRACTIONS)
        simulator = _load_run_simulator(job)
        prepare_guardrails(job, simulator, custom_policies, control)
        pending_agents = [agent for agent in get_agent_names() if not run_directory.get_policy_path(agent).exists()]
        train_agents(job, simulator, pending_agents)
        if custom_policies or control or not (run_directory / SUMMARY_FILE).exists():
            evaluate_policies(job, simulator, custom_policies, log, world, control, exempt_name)
        summary = json.loads((run_directory / SUMMARY_FILE).read_bytes())
    print_summary(summary, uri)


def run_tune_stage(
    log: Log, items: ItemFeatures | None, *, uri: str, config: RunConfig, address: str | None, time_budget: TimeBudget
) -> None:
    log = apply_test_from(log, config.test_from)
    with _open_job_on_log(uri, config, address, time_budget, log, items) as job:
        _check_same_config(job, size_names=set())
        tune_simulator(job, log, items, budget.TUNE_COMMAND_FRACTIONS)
        if config.guardrails:
            prepare_guardrails(job, _load_run_simulator(job))
    terminal.print_result(f"Saved the simulator in {os.path.join(uri, SIMULATOR_DIRECTORY)}.")


def run_pretrain_stage(
    agent: str, *, uri: str, config: RunConfig, address: str | None, time_budget: TimeBudget
) -> None:
    AGENTS.get_entry(agent)
    resolve_device(config.simulator.device)
    with _open_job(uri, config, address, time_budget) as job:
        simulator = _load_run_simulator(job)
        if config.guardrails:
            _check_same_guardrails(job)
        if config.rules:
            check_same_rules(job.run_directory, load_rules(config, simulator.fitted.reading))
        prepare_guardrails(job, simulator)
        train_agent(job, simulator, agent, budget.PRETRAIN_COMMAND_FRACTION * time_budget.get_remaining_seconds())
    terminal.print_result(f"Saved the agent in {os.path.join(uri, 'policies', agent)}.")


def run_evaluate_stage(
    *,
    uri: str,
    config: RunConfig,
    address: str | None,
    time_budget: TimeBudget,
    custom_policies: Mapping[str, Policy],
    control: str | None,
    exempt_control: bool = False,
) -> None:
    """The rules of `config` are added to those of the run, for this evaluation only."""
    exempt_name = _resolve_exempt_name(exempt_control, control, custom_policies)
    with _open_job(uri, config, address, time_budget) as job:
        run_simulator = _load_run_simulator(job)
        added_rules = run_simulator.with_rules(load_rules(config, run_simulator.fitted.reading)).fitted.rules
        simulator = run_simulator.with_rules(run_simulator.fitted.rules.intersect_rules(added_rules))
        summary = evaluate_policies(
            job,
            simulator,
            custom_policies,
            control=control,
            exempt_name=exempt_name,
            has_added_rules=simulator is not run_simulator,
        )
    print_summary(summary, uri)


@contextmanager
def _open_job(
    uri: str, config: RunConfig, address: str | None, time_budget: TimeBudget, inputs: RunInputs | None = None
) -> Iterator[Job]:
    time_budget.limit = config.job.budget or math.inf
    with open_run(uri, inputs) as run_directory, closing(Job(run_directory, config, address, time_budget)) as job:
        yield job


@contextmanager
def _open_job_on_log(
    uri: str, config: RunConfig, address: str | None, time_budget: TimeBudget, log: Log, items: ItemFeatures | None
) -> Iterator[Job]:
    rules = load_rules_for_log(config, log, items)
    with _open_job(uri, config, address, time_budget, _validate_inputs(log, items, config)) as job:
        check_same_rules(job.run_directory, rules)
        job.rules = rules
        yield job


def _resolve_exempt_name(
    exempt_control: bool, control: str | None, custom_policies: Mapping[str, Policy]
) -> str | None:
    if exempt_control and control not in custom_policies:
        raise InputError("--exempt-control needs a --control that names a --policy.")
    return control if exempt_control else None


def _validate_inputs(log: Log, items: ItemFeatures | None, config: RunConfig) -> RunInputs:
    """Raise InputError for inputs that training would reject, before anything is written."""
    # The pipeline holds out the test events, and the search then holds out the validation events.
    training_log = select_training_events(select_training_events(log))
    try:
        check_learnable(training_log)
    except InputError as error:
        if log.test_from is None:
            raise
        raise InputError(f"{error} Only the events before --test-from count.") from None
    check_side_inputs(training_log)
    parse_guardrails(config.guardrails or [], log.reward_weights.names)
    resolve_device(config.simulator.device)
    for name in config.simulator.features:
        FEATURES.get_entry(name)
    SearchSpace.from_entries(config.search).check_values(config.simulator)
    if config.agent_search:
        for agent in get_agent_names():
            resolve_agent_space(agent, config.agent_search)
    propensity_digest = hashlib.sha256(b"" if log.propensity is None else log.propensity.tobytes()).hexdigest()
    return RunInputs(compute_data_digest(log, items), propensity_digest, config)


def _check_same_config(job: Job, size_names: set[str]) -> None:
    """Raise InputError if the settings, the search space or one of the `[job]` `size_names` differs from run.toml."""

    def dump_config(config: RunConfig) -> dict[str, Any]:
        return dump_resume_settings(config.simulator) | config.job.model_dump(include=size_names, exclude_none=True)

    storage = job.run_directory.storage
    stored_config = job.run_directory.config
    storage.check_same_settings(dump_config(stored_config), dump_config(job.requested_config))
    _check_same_guardrails(job)
    stored_space = SearchSpace.from_entries(stored_config.search)
    requested_space = SearchSpace.from_entries(job.requested_config.search)
    requested_space.check_same_entries(stored_space.describe(), f"The run in {storage.location}")


def _check_same_guardrails(job: Job) -> None:
    stored_config = job.run_directory.config
    stored_guardrails, requested_guardrails = (
        set(map(Guardrail.from_text, config.guardrails or [])) for config in (stored_config, job.requested_config)
    )
    if stored_guardrails != requested_guardrails:
        raise InputError(
            f"The run in {job.run_directory.storage.location} was started with other guardrails: "
            f"{', '.join(stored_config.guardrails or ['none'])}. Resume it so, check new ones with "
            "`recsimu evaluate --guardrail`, or train for them in another --out."
        )


def _load_run_simulator(job: Job) -> Simulator:
    path = job.run_directory / SIMULATOR_DIRECTORY
    if not path.exists():
        location = job.run_directory.storage.location
        raise InputError(f"The run in {location} has no simulator yet. Finish `recsimu tune` first.")
    return load_simulator(path)
