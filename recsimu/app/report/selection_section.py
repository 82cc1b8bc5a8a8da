"""The section on selection bias: the replay estimates if the log has random events, and else the sensitivity."""

from recsimu.app.report.findings import Findings
from recsimu.app.report.page import (
    Cell,
    LegendEntry,
    Section,
    Table,
    create_interval_cell,
    create_number_cell,
    join_names,
)
from recsimu.app.report.plots import (
    BLUE,
    ORANGE,
    REFERENCE_LINE_STYLE,
    TEXT_COLOR,
    create_axes,
    create_row_axes,
    draw_interval,
    render_plot,
)
from recsimu.evaluation.replay import MIN_MATCH_COUNT, ReplayCheck
from recsimu.evaluation.scenarios import STRENGTHS
from recsimu.evaluation.sensitivity import Sensitivity, describe_sensitivity
from recsimu.models.selection import SelectionEvidence

SECTION_NAME = "Selection bias"
INTRODUCTION = (
    "Your recommender chose each impression with information that the log may lack, so users respond better to its "
    "choices than to the same items from another policy. That is selection bias."
)
SENSITIVITY_CAPTION = (
    "The strength is how far the logit of a positive falls as an item becomes less likely to be shown to the user, per "
    "unit of the inverse Mills ratio. The log cannot identify it. To measure it, show uniformly random items in a "
    "small fraction of impressions, flag those rows, and pass --random COLUMN."
)


def build_selection_section(findings: Findings) -> Section | None:
    selection = findings.simulator.fitted.selection
    if findings.replay is not None:
        return _build_replay_section(findings, findings.replay)
    if selection is not None and findings.verdict.sensitivity is not None:
        return _build_sensitivity_section(findings, findings.verdict.sensitivity, selection.evidence)
    return None


def _build_replay_section(findings: Findings, replay: ReplayCheck) -> Section:
    names = [row["policy"] for row in findings.ranked_rows]
    estimates = {name: estimate for name in names if (estimate := replay.estimates.get(name))}
    sentences = []
    if overestimated := [name for name, estimate in estimates.items() if estimate.overestimate]:
        sentences.append(f"The simulator significantly overestimates {join_names(overestimated)}.")
    elif estimates:
        sentences.append("The simulator significantly overestimates no policy.")
    if unmatched := [name for name in names if name in replay.estimates and name not in estimates]:
        sentences.append(f"Fewer than {MIN_MATCH_COUNT} impressions match the lists of {join_names(unmatched)}.")
    if missing := [name for name in names if name not in replay.estimates]:
        sentences.append(f"There is no estimate for {join_names(missing)}: that needs the log, which only `run` reads.")

    plots = []
    if estimates:
        axes = create_row_axes("reward per item", list(estimates))
        for row_index, estimate in enumerate(estimates.values()):
            draw_interval(axes, row_index, estimate.interval, ORANGE)
            axes.plot(estimate.simulated, row_index, "D", color=BLUE, markeredgecolor="white", markersize=6)
        legend = [LegendEntry("real", ORANGE), LegendEntry("simulated", BLUE, "diamond")]
        plots.append(render_plot("Replay estimates, with 95% intervals", axes, legend))
    rows = [
        [
            Cell(name),
            create_interval_cell(estimate.interval),
            create_number_cell(estimate.simulated),
            Cell(f"{estimate.match_count:,}"),
        ]
        for name, estimate in estimates.items()
    ]
    return Section(
        name=SECTION_NAME,
        title="Do random impressions agree?",
        summary=[INTRODUCTION, " ".join(sentences)],
        caption=(
            f"Each policy listed its top {replay.k} items at {replay.event_count:,} uniformly random impressions. The "
            "replay estimate is the real reward of those whose item is in the list. The simulator predicts the same "
            "impressions, with a correction that was fitted to other users. Both cover one step and a whole list, so "
            "they differ from a policy's reward over a session."
        ),
        plots=plots,
        table=Table(headers=["Policy", "Replay estimate", "Simulated", "Matches"], rows=rows) if rows else None,
    )


def _build_sensitivity_section(findings: Findings, sensitivity: Sensitivity, evidence: SelectionEvidence) -> Section:
    axes = create_axes("strength of selection bias", f"gain per {findings.unit}")
    axes.axvspan(*evidence.strength_range, color=BLUE, alpha=0.15, linewidth=0)
    axes.axvline(evidence.strength, color=BLUE, linewidth=1)
    axes.axhline(0, **REFERENCE_LINE_STYLE)
    axes.plot(STRENGTHS, sensitivity.gains, color=ORANGE)
    legend = [
        LegendEntry(sensitivity.policy, ORANGE, "line"),
        LegendEntry("assumed strength and range", BLUE, "band"),
        LegendEntry(findings.baseline_name, TEXT_COLOR, "dash"),
    ]
    measurements = {
        "Personalization of your recommender": f"{evidence.personalization:.2f} nats",
        "Impressions that look random": f"{evidence.exploration_rate:.1%}",
        "Drop in the logged logit for unlikely items": f"{-evidence.logged_slope:.2f}",
        "Assumed strength": f"{evidence.strength:.2f}",
    }
    return Section(
        name=SECTION_NAME,
        title="How much hidden selection would change the verdict?",
        summary=[INTRODUCTION, describe_sensitivity(sensitivity, findings.baseline_name)],
        caption=SENSITIVITY_CAPTION,
        plots=[render_plot(f"Gain of {sensitivity.policy} over {findings.baseline_name}", axes, legend)],
        table=Table(["From the log", "Value"], [[Cell(label), Cell(text)] for label, text in measurements.items()]),
    )
