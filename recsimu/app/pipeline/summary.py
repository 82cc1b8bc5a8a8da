"""The summary of a run, as summary.json and as terminal output."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from recsimu import terminal
from recsimu.app.pipeline.run_directory import REPORT_FILE, RunDirectory
from recsimu.app.report import Findings
from recsimu.hyperparameters import DEFAULT_HYPERPARAMETER_NAMES

ACCURACY_METRICS = ("auc", "f1", "log_loss", "calibration_error")
STEP_COLUMNS = ("reward_per_step", "low", "high")
SESSION_COLUMNS = ("reward_per_session", "session_low", "session_high")


def build_summary(
    findings: Findings, run_directory: RunDirectory, episodes_by_node: Mapping[str, int]
) -> dict[str, Any]:
    """Return the content of summary.json."""
    verdict = findings.verdict
    selection = findings.simulator.fitted.selection
    state = run_directory.state
    config = run_directory.config
    trials = [] if findings.trials is None else findings.trials.to_pylist()
    progress_by_agent = {name: state.agents[name] for name in findings.curves}
    work_by_kind = {
        "trials": Counter(row["node"] for row in trials if row["node"]),
        "agent_steps": sum((Counter(progress.nodes) for progress in progress_by_agent.values()), Counter()),
        "episodes": episodes_by_node,
    }
    work_by_node: dict[str, dict[str, int]] = defaultdict(lambda: dict.fromkeys(work_by_kind, 0))
    for kind, counts_by_node in work_by_kind.items():
        for node, count in counts_by_node.items():
            work_by_node[node][kind] = count
    accuracy = {name: state.accuracy[name] for name in ACCURACY_METRICS}
    if outcome_accuracy := state.accuracy.get("outcomes"):
        accuracy["outcomes"] = outcome_accuracy
    return {
        "recommended": verdict.recommended,
        "verdict": verdict.sentence,
        "control": verdict.control,
        "unit": findings.reward_unit.name,
        "dates": findings.dates and [day.isoformat() for day in findings.dates],
        "launch": findings.launch and asdict(findings.launch),
        "guardrails": {name: list(map(asdict, checks)) for name, checks in verdict.guardrails.items() if checks},
        "basis": verdict.basis,
        "selection": selection and selection.evidence.model_dump(mode="json"),
        "sensitivity": verdict.sensitivity and asdict(verdict.sensitivity),
        "replay": findings.replay and asdict(findings.replay),
        "notes": verdict.notes,
        "failed_checks": verdict.failed_checks,
        "best": {
            name: config.winner.get(name) for name in (*DEFAULT_HYPERPARAMETER_NAMES, *config.search, *config.winner)
        },
        "agent_hyperparameters": {name: progress.hyperparameters or {} for name, progress in progress_by_agent.items()},
        "trials": sum(not row["repeat"] for row in trials),
        "simulator": accuracy,
        "test_from": config.test_from and config.test_from.isoformat(),
        "backtest": state.accuracy.get("by_day") or None,
        "logged": {"reward_per_step": verdict.logged_per_step, "reward_per_session": verdict.logged_per_session},
        "policies": {row.pop("policy"): row for row in findings.table.to_pylist()},
        "truth": findings.truths and {name: asdict(truth) for name, truth in findings.truths.items()},
        "agent_steps": {name: progress.steps for name, progress in progress_by_agent.items()},
        "seconds": state.seconds,
        "nodes": dict(work_by_node),
    }


def print_summary(summary: Mapping[str, Any], uri: str) -> None:
    """Print the policies in descending order of reward, then the report's path, the notes and the verdict."""
    has_sessions = summary["logged"]["reward_per_session"] is not None
    reward_column, low_column, high_column = SESSION_COLUMNS if has_sessions else STEP_COLUMNS
    truths = summary["truth"]

    def format_ground_truth(name: str) -> list[str]:
        return [f"{truths[name][reward_column]:.3f}"] if truths else []

    policies = summary["policies"]
    rows = []
    for name in sorted(policies, key=lambda name: -policies[name][reward_column]):
        metrics = policies[name]
        reward = f"{metrics[reward_column]:.3f}"
        interval = f"{metrics[low_column]:.3f} to {metrics[high_column]:.3f}"
        rows.append([name, reward, interval, f"{metrics['gain']:+.3f}", *format_ground_truth(name)])
    rows.append(["(your log)", f"{summary['logged'][reward_column]:.3f}", "", "", *format_ground_truth("production")])
    header = ["policy", reward_column.replace("_", " "), "95% interval", "gain"]
    if control := summary.get("control"):
        header[-1] = f"gain over {control}"
    if truths:
        header.append("truth")
    terminal.print_table(header, rows)
    terminal.print_result(f"Report: {os.path.join(uri, REPORT_FILE)}")
    if "basis" in summary:  # A stored summary of format 1 has none.
        terminal.print_result(summary["basis"])
    terminal.print_result("\n".join([*summary["notes"], summary["verdict"]]))
