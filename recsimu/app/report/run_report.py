"""The report of a run: the verdict, followed by the evidence for it."""

import re

from recsimu.app.report import (
    agent_sections,
    changes_section,
    launch_sections,
    outcome_section,
    policy_sections,
    search_section,
    selection_section,
    simulator_sections,
)
from recsimu.app.report.findings import Findings
from recsimu.app.report.page import HeaderStyle, KeyFigure, Page, render_page
from recsimu.app.report.plots import use_plot_style
from recsimu.evaluation.metric_changes import MetricChange
from recsimu.evaluation.verdict import Verdict

SECTION_BUILDERS = (
    policy_sections.build_ranking_section,
    changes_section.build_changes_section,
    launch_sections.build_segments_section,
    launch_sections.build_items_section,
    launch_sections.build_ab_test_section,
    policy_sections.build_basis_section,
    selection_section.build_selection_section,
    agent_sections.build_learning_section,
    search_section.build_search_section,
    simulator_sections.build_calibration_section,
    outcome_section.build_outcome_accuracy_section,
    simulator_sections.build_backtest_section,
    simulator_sections.build_context_section,
    simulator_sections.build_fidelity_section,
    agent_sections.build_generalization_section,
    policy_sections.build_diagnostics_section,
    policy_sections.build_off_policy_section,
    policy_sections.build_sessions_section,
    simulator_sections.build_log_section,
)
"""In page order. Each maps `Findings` to a `Section`, or to None if it has no data."""


def render(findings: Findings) -> str:
    """Return the report as an HTML document that loads nothing and runs no script."""
    with use_plot_style():
        sections = [build_section(findings) for build_section in SECTION_BUILDERS]
    verdict = findings.verdict
    header_style, header_label = _classify_verdict(verdict)
    page = Page(
        title="recsimu report",
        headline=verdict.sentence,
        header_style=header_style,
        header_label=header_label,
        basis=re.split(r"(?<=\.) ", verdict.basis)[0],
        key_figures=[] if verdict.failed_checks else _list_key_figures(findings),
        notes=[_describe_inputs(findings)],
        warnings=verdict.warnings,
        sections=[section for section in sections if section is not None],
        footer="A simulator narrows the choice. Only an A/B test with real users can confirm it.",
    )
    return render_page(page)


def _list_key_figures(findings: Findings) -> list[KeyFigure]:
    launch = findings.launch
    if launch is None:
        return []
    unit = findings.reward_unit
    baseline = findings.baseline_reward
    row = findings.get_row(launch.policy)
    gain, low, high = MetricChange(baseline, row["gain"], row["gain_low"], row["gain_high"]).format_interval()
    figures = [
        KeyFigure(f"Today, with {findings.baseline_name}", unit.format_value(baseline), unit.name),
        KeyFigure(f"Expected change with {launch.policy}", gain, f"likely between {low} and {high}"),
    ]
    for check in findings.verdict.guardrails.get(launch.policy, []):
        status = changes_section.STATUS_LABELS[check.status]
        change, *_ = check.change.format_interval()
        figures.append(KeyFigure(f"Guardrail {status}", change, check.guardrail.describe()))
    if findings.verdict.recommended and (size := launch.ab_test.get("estimate")):
        duration = "" if size.days is None else f"{launch_sections.format_days(size)} of traffic, "
        annotation = f"{duration}half of them with {launch.policy}"
        figures.append(KeyFigure("An A/B test needs at least", f"{2 * size.users_per_arm:,} users", annotation))
    return figures


def _describe_inputs(findings: Findings) -> str:
    user_count = len(findings.simulator.initial_states.histories)
    dates = findings.dates and " to ".join(f"{day.day} {day:%B %Y}" for day in findings.dates)
    period = f", from {dates}" if dates else ""
    return f"Simulated from your log of {user_count:,} users{period}. {findings.reward_unit.definition}".strip()


def _classify_verdict(verdict: Verdict) -> tuple[HeaderStyle, str]:
    if verdict.failed_checks:
        return "warning", "Inconclusive: a sanity check failed"
    if verdict.recommended:
        return "recommendation", "A/B test recommended"
    return "neutral", "No change recommended"
