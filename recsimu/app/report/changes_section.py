"""The section on each policy's change in every feedback class and outcome, and on the guardrails."""

from recsimu.app.report.findings import Findings
from recsimu.app.report.page import Cell, Section, Table, join_names
from recsimu.evaluation.metric_changes import GuardrailCheck, GuardrailStatus, MetricChange
from recsimu.evaluation.reward_unit import select_format_spec

STATUS_LABELS: dict[GuardrailStatus, str] = {"kept": "kept", "unproven": "not proven", "broken": "broken"}
STATUS_CLASSES: dict[GuardrailStatus, str] = {"kept": "confirmed", "unproven": "", "broken": "contradicted"}


def build_changes_section(findings: Findings) -> Section | None:
    launch = findings.launch
    if launch is None:
        return None
    names = [row["policy"] for row in findings.ranked_rows if row["policy"] != findings.verdict.control]
    rows = []
    for metric, changes in launch.changes.items():
        baseline = changes[launch.policy].baseline
        baseline_cell = Cell(format(baseline, select_format_spec(baseline)))
        rows.append([Cell(metric), baseline_cell, *(_create_change_cell(changes[name]) for name in names)])
    checks = findings.verdict.guardrails
    for index, check in enumerate(checks.get(launch.policy, [])):
        label = Cell("Guardrail", check.guardrail.describe(), column_span=2)
        rows.append([label, *(_create_status_cell(checks[name][index]) for name in names)])

    caption = f"Each class and outcome per {findings.reward_unit.denominator}, and its change with a 95% interval."
    if any(checks.values()):
        caption += (
            " A guardrail is kept if the whole interval is within its limit. If only the estimate is, it is not "
            "proven: a larger log or random impressions (--random) narrow the interval."
        )
    return Section(
        name="Changes",
        title="What else changes?",
        summary=[
            _summarize_changes(launch.policy, {key: value[launch.policy] for key, value in launch.changes.items()})
        ],
        caption=caption,
        table=Table(["Class or outcome", findings.baseline_name, *names], rows, is_wide=True),
    )


def _summarize_changes(policy: str, changes: dict[str, MetricChange]) -> str:
    groups: dict[str, list[str]] = {"raises": [], "lowers": [], "does not clearly change": []}
    for metric, change in changes.items():
        verb = "raises" if change.low > 0 else "lowers" if change.high < 0 else "does not clearly change"
        groups[verb].append(f"{metric} ({change.format_interval()[0]})")
    return " ".join(f"{policy} {verb} {join_names(names)}." for verb, names in groups.items() if names)


def _create_change_cell(change: MetricChange) -> Cell:
    value, low, high = change.format_interval()
    return Cell(value, f"{low} to {high}")


def _create_status_cell(check: GuardrailCheck) -> Cell:
    return Cell(STATUS_LABELS[check.status], css_class=STATUS_CLASSES[check.status])
