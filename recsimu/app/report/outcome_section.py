"""The section on the held-out accuracy of each outcome."""

from recsimu.app.report.findings import Findings
from recsimu.app.report.page import Cell, Section, Table, create_number_cell, join_names
from recsimu.evaluation.estimate import Z_95
from recsimu.evaluation.outcome_accuracy import OutcomeAccuracy
from recsimu.evaluation.reward_unit import select_format_spec

RELATIVE_TOLERANCE = 0.1
CAPTION = (
    "The mean of each outcome on the held-out events that have a value, each predicted from its user's earlier events. "
    "The range under a real mean is its 95% interval. The AUC of a flag is 0.5 for a random ranking, and the R² of an "
    "amount is 0 for a constant prediction. Both are 1 for a perfect one."
)


def build_outcome_accuracy_section(findings: Findings) -> Section | None:
    if findings.accuracy is None or not findings.accuracy.outcomes:
        return None
    scores = findings.accuracy.outcomes
    summary = f"No predicted mean is clearly more than {RELATIVE_TOLERANCE:.0%} off."
    if names := [name for name, score in scores.items() if _is_biased(score)]:
        summary = (
            f"The predicted mean is more than {RELATIVE_TOLERANCE:.0%} off for {join_names(names)}, so treat the "
            "policies' values for that with caution."
        )
    return Section(
        name="Outcomes",
        title="Does it predict each outcome?",
        summary=[summary],
        caption=CAPTION,
        table=Table(
            headers=["Outcome", "Events", "Predicted", "Real", "AUC", "R²"],
            rows=[_build_row(name, score) for name, score in scores.items()],
        ),
    )


def _is_biased(score: OutcomeAccuracy) -> bool:
    tolerance = max(RELATIVE_TOLERANCE * score.observed, Z_95 * score.standard_error)
    return score.observed > 0 and abs(score.predicted - score.observed) > tolerance


def _build_row(name: str, score: OutcomeAccuracy) -> list[Cell]:
    format_spec = select_format_spec(score.predicted)
    margin = Z_95 * score.standard_error
    interval = f"{max(score.observed - margin, 0):{format_spec}} to {score.observed + margin:{format_spec}}"
    return [
        Cell(name),
        create_number_cell(score.events, ","),
        create_number_cell(score.predicted, format_spec),
        Cell(f"{score.observed:{format_spec}}", interval if score.observed else ""),
        create_number_cell(score.auc),
        create_number_cell(score.r_squared),
    ]
