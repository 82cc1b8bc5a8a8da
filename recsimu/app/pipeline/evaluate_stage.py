"""The last stage: roll out every policy on the same simulated users, and write the summary and the report."""

import json
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from recsimu import terminal
from recsimu.app.pipeline.job import Job
from recsimu.app.pipeline.log_details import load_calendar, load_item_features
from recsimu.app.pipeline.rollout_task import RolloutTask, run_rollout_task
from recsimu.app.pipeline.run_directory import REPORT_FILE, SUMMARY_FILE, RunDirectory, RunState
from recsimu.app.pipeline.run_rules import describe_rules
from recsimu.app.pipeline.summary import build_summary
from recsimu.app.pipeline.tune_stage import read_trials
from recsimu.app.report import Findings, render
from recsimu.data import splits
from recsimu.data.guardrail import parse_guardrails
from recsimu.data.log import Log
from recsimu.evaluation import checks
from recsimu.evaluation.accuracy import Accuracy
from recsimu.evaluation.comparison import Comparison, check_control
from recsimu.evaluation.doubly_robust import CrossCheck, doubly_robust
from recsimu.evaluation.fidelity import Fidelity
from recsimu.evaluation.launch import analyze_launch
from recsimu.evaluation.replay import ReplayCheck, replay_policies
from recsimu.evaluation.rollouts import Rollout, run_rollout
from recsimu.evaluation.user_table import resolve_user_table
from recsimu.evaluation.verdict import build_verdict
from recsimu.policies.base import Policy
from recsimu.policies.registry import get_agent_names, get_policy_names, load_policy_onto_bundle
from recsimu.policies.score_table import check_score_tables
from recsimu.runtime import parallel_map
from recsimu.runtime.connection import resolve_cluster_address
from recsimu.simulation.initial_states import UserSplit
from recsimu.simulation.simulator import Simulator
from recsimu.worlds.truth import true_values
from recsimu.worlds.world import World

MAX_IN_PROCESS_STEPS = 500_000
"""Without a cluster, this many steps finish in the command's process before Ray workers would have started."""
CROSS_CHECK_ADAPTER = TypeAdapter[CrossCheck | None](CrossCheck | None)
REPLAY_ADAPTER = TypeAdapter[ReplayCheck | None](ReplayCheck | None)


def evaluate_policies(
    job: Job,
    simulator: Simulator,
    custom_policies: Mapping[str, Policy],
    log: Log | None = None,
    world: World | None = None,
    control: str | None = None,
    exempt_name: str | None = None,
    has_added_rules: bool = False,
) -> dict[str, Any]:
    """Write the summary and the report, and return the summary.

    With a `log`, the off-policy estimates are computed from its propensities and random events; without one, the
    stored estimates are reported. With a `world`, the ground-truth values are added. The rules are not enforced on
    the custom policy `exempt_name`. With `has_added_rules`, `simulator` has rules that the saved policies lack.
    """
    run_directory = job.run_directory
    state = run_directory.state
    trials = read_trials(run_directory)
    saved_policies = _load_saved_policies(run_directory, simulator)
    all_policies = saved_policies | dict(custom_policies)
    check_control(control, all_policies)
    guardrail_texts = job.requested_config.guardrails or run_directory.config.guardrails or []
    guardrails = parse_guardrails(guardrail_texts, simulator.fitted.reward_weights.names)
    user_table = resolve_user_table(simulator, run_directory.path) if custom_policies else None
    if user_table is not None and log is None:
        check_score_tables(custom_policies, user_table.ids, simulator.fitted.vocabulary.ids)
    episodes = job.resolve_size("episodes")
    horizon = job.resolve_size("horizon")

    with terminal.show_progress("Evaluating") as update_progress:
        # A custom policy may hold connections and modules that exist only in this process.
        custom_rollouts = {
            name: run_rollout(
                simulator, policy, episodes, horizon, job.seed, user_table=user_table, is_exempt=name == exempt_name
            )
            for name, policy in custom_policies.items()
        }
        rollouts_by_split, episodes_by_node = _run_saved_policies(job, simulator, saved_policies, update_progress)
        rollouts = rollouts_by_split["test"] | custom_rollouts
        if has_added_rules:
            # The stored estimates describe the policies without these rules.
            cross_check, replay = None, None
        elif log is None:
            cross_check = CROSS_CHECK_ADAPTER.validate_python(state.doubly_robust)
            replay = REPLAY_ADAPTER.validate_python(state.replay)
        else:
            held_out_mask = splits.get_held_out_mask(log, splits.compute_training_lengths(log))
            cross_check = doubly_robust(simulator, log, held_out_mask, all_policies)
            replay = replay_policies(simulator, log, all_policies)
        accuracy = Accuracy.model_validate(state.accuracy)
        comparison = Comparison(simulator, rollouts, control)
        calendar = load_calendar(run_directory)
        verdict = build_verdict(comparison, _run_checks(state, accuracy, saved_policies), replay, guardrails)
        verdict = replace(verdict, notes=[*describe_rules(simulator, rollouts, exempt_name), *verdict.notes])
        findings = Findings(
            simulator=simulator,
            table=comparison.build_table(),
            verdict=verdict,
            rollouts=rollouts,
            train_rollouts=rollouts_by_split["train"],
            trials=trials,
            seed_noise=state.seed_noise,
            curves={name: progress.curve for name, progress in state.agents.items() if name in saved_policies},
            accuracy=accuracy,
            fidelity=Fidelity.model_validate(state.fidelity),
            doubly_robust=cross_check,
            replay=replay,
            truths=true_values(world, all_policies, episodes, horizon, job.seed) if world else None,
            launch=analyze_launch(
                comparison, verdict.subject, load_item_features(run_directory), calendar.traffic, guardrails
            ),
            dates=calendar.dates,
            log_gains=comparison.log_gains,
        )
        job.save_state("evaluate")
        report_html = render(findings)

    job.save_state("report")
    summary = build_summary(findings, run_directory, episodes_by_node)
    with run_directory.commit_results({"episodes": episodes, "horizon": horizon}) as transaction:
        if log is not None:
            state.doubly_robust = CROSS_CHECK_ADAPTER.dump_python(cross_check, mode="json", by_alias=True)
            state.replay = REPLAY_ADAPTER.dump_python(replay, mode="json")
            # A custom policy is not saved with the run, so its name may denote another policy next time.
            state.discard_estimates(*custom_policies)
        transaction.stage_text(run_directory / REPORT_FILE, report_html)
        transaction.stage_text(run_directory / SUMMARY_FILE, json.dumps(summary, indent=1))
    return summary


def _load_saved_policies(run_directory: RunDirectory, simulator: Simulator) -> dict[str, Policy]:
    """Load the run's policies onto the simulator's model bundle, so that one item table is held and sent to workers."""
    paths = {name: run_directory.get_policy_path(name) for name in get_policy_names()}
    return {name: load_policy_onto_bundle(path, simulator.fitted) for name, path in paths.items() if path.exists()}


def _run_saved_policies(
    job: Job, simulator: Simulator, policies: dict[str, Policy], update_progress: terminal.ProgressCallback
) -> tuple[dict[UserSplit, dict[str, Rollout]], Counter[str]]:
    """Roll out every policy on the test users, and every agent also on the training users.

    Return the rollouts by user split and policy name, and the number of episodes by node.
    """
    episodes = job.resolve_size("episodes")
    horizon = job.resolve_size("horizon")
    tasks = [RolloutTask(name, "test", episodes, horizon, job.seed) for name in policies]
    tasks += [RolloutTask(name, "train", episodes, horizon, job.seed) for name in get_agent_names() if name in policies]
    total_episodes = len(tasks) * episodes
    episodes_by_node = Counter[str]()

    def record_progress(_: Rollout, node: str) -> None:
        episodes_by_node[node] += episodes
        update_progress(episodes_by_node.total(), total_episodes, f"{episodes_by_node.total():,} episodes")

    in_process = not resolve_cluster_address(job.address) and total_episodes * horizon <= MAX_IN_PROCESS_STEPS
    if not in_process:
        job.ensure_ray()
    results = parallel_map(
        run_rollout_task, tasks, (simulator, policies), in_process=in_process, on_result=record_progress
    )
    rollouts_by_split: dict[UserSplit, dict[str, Rollout]] = {"test": {}, "train": {}}
    for task, (rollout, _) in zip(tasks, results, strict=True):
        rollouts_by_split[task.user_split][task.policy_name] = rollout
    return rollouts_by_split, episodes_by_node


def _run_checks(state: RunState, accuracy: Accuracy, policy_names: Collection[str]) -> list[str]:
    """Return the reason of each sanity check that fails."""
    agent_steps = {name: progress.steps for name, progress in state.agents.items() if name in policy_names}
    results = [
        checks.check_simulator_training(state.fit_fraction),
        checks.check_item_signal(accuracy),
        checks.check_agent_training(agent_steps),
    ]
    return [reason for reason in results if reason]
