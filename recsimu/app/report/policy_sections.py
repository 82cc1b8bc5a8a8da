"""The sections on the policies: their ranking, diagnostics, off-policy estimates and sample sessions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from recsimu.app.report.findings import Findings
from recsimu.app.report.page import (
    MISSING_VALUE,
    Cell,
    FeedbackStyle,
    LegendEntry,
    Plot,
    Section,
    Session,
    SessionEvent,
    Table,
    create_interval_cell,
    create_number_cell,
    format_number,
    join_names,
)
from recsimu.app.report.plots import (
    BLUE,
    GREEN,
    ORANGE,
    REFERENCE_LINE_STYLE,
    TEXT_COLOR,
    create_row_axes,
    draw_interval,
    plot_intervals,
    render_plot,
)
from recsimu.data.log import FeedbackLabels
from recsimu.data.vocabulary import PADDING_INDEX
from recsimu.evaluation.doubly_robust import CrossCheck
from recsimu.evaluation.estimate import Interval
from recsimu.evaluation.rollouts import Rollout
from recsimu.evaluation.verdict import OUT_OF_SUPPORT_THRESHOLD
from recsimu.models.bundle import ModelBundle
from recsimu.policies.registry import AGENTS, get_agent_names

LOG_LABEL = "your log"
BASELINE_DESCRIPTIONS = {
    "greedy": "best next-step reward",
    "popular": "highest total reward",
    "logger": "behavior cloning",
}
WORLD_POLICY_DESCRIPTIONS = {"production": "generated the log", "oracle": "reads the true state"}
"""The policies that have a true value but no simulated one."""

DIAGNOSTIC_HEADERS = {
    "stray": "Out-of-support",
    "coverage": "Coverage",
    "repeats": "Repeats",
    "unknown": "Unknown items",
}
HIGH_REPEAT_FRACTION = 0.5
HIGH_UNKNOWN_FRACTION = 0.01
DIAGNOSTICS_CAPTION = (
    "The out-of-support score is 0% if the log has many events like the policy's actions, and 100% if it has none. "
    "Coverage is the fraction of the catalog shown to any user. Repeats are items already shown in the same session. "
    "Unknown items do not occur in the training events, so the simulator treats them all alike."
)

OFF_POLICY_CAPTION = (
    "Your log records the propensity of each impression, which allows a doubly robust off-policy estimate: the "
    "simulator's prediction, corrected by real feedback wherever the policy would have shown the logged item. It "
    "covers one step after real histories, so it omits fatigue and other long-term effects, and need not equal the "
    "reward over a session. A wide interval means that the log rarely shows what the policy would."
)

SAMPLE_SESSION_COUNT = 3
MAX_SAMPLE_STEPS = 12
MAX_SAMPLE_SLATE_STEPS = 6
SESSIONS_CAPTION = (
    "These are the first episodes of the evaluation, with the same simulated users for every policy. Every step is "
    "simulated: no logged event of a real user is shown."
)


def build_ranking_section(findings: Findings) -> Section:
    horizon, slate_size, episode_count = next(iter(findings.rollouts.values())).items.shape
    reward = findings.simulator.fitted.reward_weights.describe()
    session_length = f"up to {horizon}" if findings.per_session else str(horizon)
    step_content = "one item" if slate_size == 1 else f"{slate_size} items"
    caption = (
        f"A policy selects the items to show. Each was evaluated on the same {episode_count:,} simulated sessions of "
        f"{session_length} steps, with users that no agent trained on. A step shows {step_content}, and the reward "
        f"is {reward}. The 95% intervals cover sampling error, model uncertainty and selection bias, and are "
        "wider for policies that repeat items more than the log."
    )
    if findings.verdict.control is None:
        caption += (
            " A gain per step is the lower of that over whole sessions and that over the steps that the log also has "
            "for the same users."
        )
    return Section(
        name="Policies",
        title="Which policy earns the highest reward?",
        summary=[_summarize_ranking(findings), *_compare_with_ground_truth(findings)],
        caption=caption,
        plots=[_plot_rewards(findings)],
        table=_build_ranking_table(findings),
    )


def _get_reward_intervals(findings: Findings) -> dict[str, Interval]:
    """Return each policy's reward per `findings.unit`, best first."""
    prefix = "session_" if findings.per_session else ""
    return {
        row["policy"]: Interval(row[f"reward_per_{findings.unit}"], row[f"{prefix}low"], row[f"{prefix}high"])
        for row in findings.ranked_rows
    }


def _get_true_rewards(findings: Findings) -> dict[str, float]:
    return {name: getattr(truth, f"reward_per_{findings.unit}") for name, truth in (findings.truths or {}).items()}


def _list_world_policies(findings: Findings) -> list[str]:
    truths = findings.truths or {}
    return [name for name in WORLD_POLICY_DESCRIPTIONS if name in truths and name not in findings.rollouts]


def _describe_policy(name: str) -> str:
    if name in get_agent_names():
        return AGENTS[name].description
    return BASELINE_DESCRIPTIONS.get(name, "custom policy")


def _summarize_ranking(findings: Findings) -> str:
    best_row, *other_rows = findings.ranked_rows
    best_reward = best_row[f"reward_per_{findings.unit}"]
    baseline_reward = findings.baseline_reward
    baseline_name = findings.baseline_name
    unit = findings.reward_unit
    relative_gain = f" ({best_row['gain'] / baseline_reward:+.0%})" if baseline_reward > 0 else ""
    sentences = [
        f"{best_row['policy']} has the highest reward: {unit.format_value(best_reward)} {unit.name}.",
        f"Its gain over {baseline_name} is {unit.format_change(best_row['gain'])}{relative_gain}.",
    ]
    if findings.verdict.failed_checks:
        return " ".join([*sentences, "The run failed a sanity check, so do not rely on these estimates."])

    if tied_names := [row["policy"] for row in other_rows if row["behind_low"] <= 0]:
        sentences.append(f"Its lead over {join_names(tied_names)} is not significant.")
    elif other_rows:
        sentences.append("It is significantly ahead of every other policy.")
    if better_names := [row["policy"] for row in findings.ranked_rows if row["gain_low"] > 0]:
        sentences.append(f"Significantly above {baseline_name}: {join_names(better_names)}.")
    else:
        sentences.append(f"No policy is significantly above {baseline_name}.")
    if worse_names := [row["policy"] for row in findings.ranked_rows if row["gain_high"] < 0]:
        sentences.append(f"Significantly below it: {join_names(worse_names)}.")
    return " ".join(sentences)


def _compare_with_ground_truth(findings: Findings) -> list[str]:
    true_rewards = _get_true_rewards(findings)
    intervals = {name: interval for name, interval in _get_reward_intervals(findings).items() if name in true_rewards}
    if not intervals:
        return []
    covered_count = sum(interval.low <= true_rewards[name] <= interval.high for name, interval in intervals.items())
    mean_error = np.mean([abs(interval.value - true_rewards[name]) for name, interval in intervals.items()])
    true_best = max(intervals, key=lambda name: true_rewards[name])
    estimated_best = next(iter(intervals))
    agreement = "as estimated" if true_best == estimated_best else "which the simulator did not rank first"
    return [
        f"A built-in world generated this log, so the true values are known. {covered_count} of {len(intervals)} lie "
        f"inside the simulator's intervals, and its mean absolute error is {mean_error:.3f}. The true best of these "
        f"policies is {true_best}, {agreement}."
    ]


def _plot_rewards(findings: Findings) -> Plot:
    intervals = _get_reward_intervals(findings)
    recommended = findings.verdict.recommended
    names = [*intervals, *_list_world_policies(findings)]
    axes = create_row_axes(findings.reward_unit.name, names)
    axes.axvline(findings.logged_reward, **REFERENCE_LINE_STYLE)
    for row_index, (name, interval) in enumerate(intervals.items()):
        draw_interval(axes, row_index, interval, GREEN if name == recommended else BLUE)
    legend = [LegendEntry("recommended", GREEN)] if recommended else []
    legend += [LegendEntry("simulated", BLUE), LegendEntry(LOG_LABEL, TEXT_COLOR, "dash")]

    true_rewards = _get_true_rewards(findings)
    if true_points := [(true_rewards[name], index) for index, name in enumerate(names) if name in true_rewards]:
        axes.plot(*np.transpose(true_points), "D", color=ORANGE, markeredgecolor="white", markersize=6)
        legend.append(LegendEntry("true", ORANGE, "diamond"))
    return render_plot(f"Reward per {findings.unit}, with 95% intervals", axes, legend)


def _build_ranking_table(findings: Findings) -> Table:
    headers = {
        "policy": "Policy",
        "reward": f"Reward, in {findings.reward_unit.name}",
        "gain": f"Gain over {findings.baseline_name}",
    }
    if findings.per_session:
        headers |= {"length": "Session length", "per_step": "Per step"}
    if findings.truths:
        headers["truth"] = "True"

    intervals = _get_reward_intervals(findings)
    format_spec = findings.reward_unit.format_spec
    rows = [
        {
            "policy": Cell(row["policy"], _describe_policy(row["policy"])),
            "reward": create_interval_cell(intervals[row["policy"]], format_spec),
            "gain": Cell("control")
            if row["policy"] == findings.verdict.control
            else create_interval_cell((row["gain"], row["gain_low"], row["gain_high"]), f"+{format_spec}"),
            "length": create_number_cell(row["session_length"], ".1f"),
            "per_step": create_number_cell(row["reward_per_step"]),
            "truth": _create_truth_cell(findings, row["policy"]),
        }
        for row in findings.ranked_rows
    ]
    for name in _list_world_policies(findings):
        rows.append(
            {"policy": Cell(name, WORLD_POLICY_DESCRIPTIONS[name]), "truth": _create_truth_cell(findings, name)}
        )

    logged_per_step = findings.verdict.logged_per_step
    logged_length = findings.logged_reward / logged_per_step if logged_per_step else None
    rows.append(
        {
            "policy": Cell(LOG_LABEL, "observed"),
            "reward": create_number_cell(findings.logged_reward, format_spec),
            "length": create_number_cell(logged_length, ".1f"),
            "per_step": create_number_cell(logged_per_step),
        }
    )
    cells = [[row.get(column, Cell(MISSING_VALUE)) for column in headers] for row in rows]
    return Table(headers=list(headers.values()), rows=cells)


def _create_truth_cell(findings: Findings, name: str) -> Cell:
    truth = (findings.truths or {}).get(name)
    if truth is None:
        return Cell(MISSING_VALUE)
    if findings.per_session:
        return Cell(format_number(truth.reward_per_session), f"{truth.session_length:.1f} steps")
    return create_number_cell(truth.reward_per_step)


def build_basis_section(findings: Findings) -> Section:
    verdict = findings.verdict
    return Section(
        name="Basis",
        title="What does the verdict rest on?",
        summary=[verdict.basis, *(note for note in verdict.notes if note not in verdict.warnings)],
    )


def build_diagnostics_section(findings: Findings) -> Section:
    rows: dict[str, dict[str, Any]] = {row["policy"]: row for row in findings.ranked_rows}

    def find_policies_above(column: str, threshold: float) -> list[str]:
        return [name for name, row in rows.items() if row[column] > threshold]

    if names := find_policies_above("stray", OUT_OF_SUPPORT_THRESHOLD):
        sentences = [f"Most actions of {join_names(names)} are out of support, so those estimates are least certain."]
    else:
        sentences = ["No policy acts mostly outside the support of the log."]
    subject = findings.verdict.recommended or next(iter(rows))
    catalog_size = len(findings.simulator.fitted.vocabulary.ids)
    shown_count = round(rows[subject]["coverage"] * catalog_size)
    sentences.append(f"{subject} shows {shown_count:,} of the {catalog_size:,} known items.")
    if names := find_policies_above("repeats", HIGH_REPEAT_FRACTION):
        sentences.append(f"Most items from {join_names(names)} are repeats; check that your product allows that.")
    if names := find_policies_above("unknown", HIGH_UNKNOWN_FRACTION):
        sentences.append(f"Some items from {join_names(names)} are unknown to the simulator, which cannot score them.")
    headers = DIAGNOSTIC_HEADERS
    if findings.simulator.fitted.calendar is not None:
        headers = headers | {"unavailable": "Unavailable"}
        if names := find_policies_above("unavailable", 0):
            sentences.append(
                f"Some items from {join_names(names)} had left the catalogue or not yet arrived, and were not shown."
            )

    cells = [
        [Cell(name), *(create_number_cell(row[column], ".1%") for column in headers)] for name, row in rows.items()
    ]
    return Section(
        name="Diagnostics",
        title="Which items do the policies show?",
        summary=[" ".join(sentences)],
        caption=DIAGNOSTICS_CAPTION,
        table=Table(headers=["Policy", *headers.values()], rows=cells),
    )


def build_off_policy_section(findings: Findings) -> Section | None:
    result = findings.doubly_robust
    if result is None:
        return None
    simulated_rewards = {row["policy"]: row["reward_per_step"] for row in findings.ranked_rows}
    intervals = {name: Interval(*result.estimates[name]) for name in simulated_rewards if name in result.estimates}
    if not intervals:
        return None
    plot = plot_intervals(
        "Doubly robust estimates", "reward of the next step", intervals, reference=(LOG_LABEL, result.logged)
    )
    cells = [
        [Cell(name), create_interval_cell(interval), create_number_cell(simulated_rewards[name])]
        for name, interval in intervals.items()
    ]
    return Section(
        name="Off-policy",
        title="Do off-policy estimates agree?",
        summary=[_summarize_off_policy_estimates(findings, result, intervals)],
        caption=OFF_POLICY_CAPTION,
        plots=[plot],
        table=Table(headers=["Policy", "Off-policy estimate", "Simulated, per step"], rows=cells),
    )


def _summarize_off_policy_estimates(findings: Findings, result: CrossCheck, intervals: Mapping[str, Interval]) -> str:
    best_name = max(intervals, key=lambda name: intervals[name].value)
    better_names = [name for name, interval in intervals.items() if interval.low > result.logged]
    worse_names = [name for name, interval in intervals.items() if interval.high < result.logged]
    groups = {
        "Significantly above the log": better_names,
        "Significantly below the log": worse_names,
        "No significant difference": [name for name in intervals if name not in better_names + worse_names],
    }
    sentences = [
        f"{best_name} has the highest next-step estimate: {intervals[best_name].value:.3f}, against a logged reward "
        f"of {result.logged:.3f} on the same events.",
        *(f"{label}: {join_names(names)}." for label, names in groups.items() if names),
    ]
    if findings.verdict.recommended in worse_names:
        sentences.append(
            f"This is evidence against {findings.verdict.recommended}, unless it trades immediate for later reward."
        )
    if missing_names := [row["policy"] for row in findings.ranked_rows if row["policy"] not in intervals]:
        sentences.append(
            f"There is no estimate for {join_names(missing_names)}: that needs the log, which only `run` reads."
        )
    if result.missing_propensity_count:
        sentences.append(f"{result.missing_propensity_count:,} held-out events have no propensity and were excluded.")
    if unsupported := [f"{name} ({1 - overlap:.0%})" for name, overlap in result.overlaps.items() if overlap < 1]:
        sentences.append(
            f"Your logging policy could not have taken some actions of {join_names(unsupported)}. The log has no "
            "feedback on those, so the interval allows them any reward."
        )
    return " ".join(sentences)


def build_sessions_section(findings: Findings) -> Section:
    """Show a few simulated sessions per policy, without the logged events that precede them."""
    sessions = {}
    positive_counts = []
    for row in findings.ranked_rows:
        name = row["policy"]
        if (rollout := findings.rollouts.get(name)) is None:
            continue
        episodes = range(min(SAMPLE_SESSION_COUNT, len(rollout.user)))
        sessions[name] = [_build_session(findings.simulator.fitted, rollout, episode) for episode in episodes]
        styles = [event.style for session in sessions[name] for step in session.steps for event in step]
        positive_counts.append(f"{name} {styles.count('positive') + styles.count('highest')} of {len(styles)}")
    return Section(
        name="Sessions",
        title="What does a session look like?",
        summary=[
            f"Positive feedback in these steps: {', '.join(positive_counts)}. The sample illustrates each policy's "
            "behavior, but is too small to rank them."
        ],
        caption=SESSIONS_CAPTION,
        sessions=sessions,
    )


def _build_session(bundle: ModelBundle, rollout: Rollout, episode: int) -> Session:
    classes = bundle.vocabulary.classes
    max_steps = MAX_SAMPLE_STEPS if bundle.log_statistics.slate_size == 1 else MAX_SAMPLE_SLATE_STEPS
    episode_length = int(rollout.is_active[:, episode].sum())
    step_count = min(episode_length, max_steps)

    steps = []
    for step in range(step_count):
        is_shown = rollout.is_shown[step, :, episode]
        items = rollout.items[step, is_shown, episode].tolist()
        class_indices = rollout.feedback[step, is_shown, episode].tolist()
        steps.append(
            [
                SessionEvent(_get_item_label(bundle, item), classes.names[index], _get_feedback_style(classes, index))
                for item, index in zip(items, class_indices, strict=True)
            ]
        )
    description = f"left after step {episode_length}" if episode_length < rollout.horizon else f"{episode_length} steps"
    if step_count < episode_length:
        description += f"; the first {step_count} shown"
    return Session(steps=steps, description=description)


def _get_item_label(bundle: ModelBundle, item: int) -> str:
    if item == PADDING_INDEX:
        return "(unknown item)"
    # The titles and the ids have no entry for the padding index.
    title = bundle.titles[item - 1] if bundle.titles else None
    return title or bundle.vocabulary.ids[item - 1].as_py()


def _get_feedback_style(classes: FeedbackLabels, class_index: int) -> FeedbackStyle:
    if class_index <= classes.negative:
        return "negative" if classes.rewards[class_index] < 0 else "neutral"
    highest_index = len(classes) - 1
    has_several_positives = highest_index > classes.negative + 1
    return "highest" if has_several_positives and class_index == highest_index else "positive"
