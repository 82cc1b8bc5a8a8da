"""The report of `recsimu reproduce`: the paper's findings, followed by one section per experiment."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from recsimu.app.report.page import (
    Cell,
    LegendEntry,
    Page,
    Plot,
    Section,
    Table,
    create_interval_cell,
    create_number_cell,
    join_names,
    render_page,
)
from recsimu.app.report.plots import BLUE, create_axes, plot_intervals, plot_reliability, render_plot, use_plot_style
from recsimu.data.log import Log
from recsimu.evaluation.estimate import Interval
from recsimu.paper.experiments import SEED_COUNT, get_full_example_count
from recsimu.paper.metrics import LOGGED_ORDER, RANKING_METRICS
from recsimu.paper.models import LEARNING_RATES, PAPER_SETTINGS, get_batch_size
from recsimu.paper.split import ExperimentSplit
from recsimu.paper.tables import Row
from recsimu.settings import Settings

COLUMN_HEADERS = {
    "model": "Model",
    "n": "N",
    "lambda": "λ",
    "f1": "F1",
    "auc": "AUC",
    "auc_of_chance": "AUC of probability",
    "log_loss": "Log loss",
    "calibration_error": "Calibration error",
    "map": "MAP",
    "ndcg": "NDCG",
    "map_distance": "MAP distance",
    "ndcg_distance": "NDCG distance",
    "examples": "Examples",
    "learning_rate": "Learning rate",
    "weight": "Weight",
}
"""The columns that the page shows, in order, for each table that has them."""
METRIC_FORMAT = ".4f"
COLUMN_FORMATS = {"n": "d", "lambda": "g", "examples": ",", "learning_rate": "g", "weight": "g"}
FEEDBACK_METRICS = ("f1", "auc")


@dataclass(frozen=True, kw_only=True)
class Reproduction:
    """The input of a reproduction's report."""

    log: Log
    split: ExperimentSplit
    settings: Settings
    example_count: int
    """The length of every training."""
    tables: dict[str, list[Row]]
    """The result of `build_tables`."""

    @property
    def finding_verdicts(self) -> list[Row]:
        """One row of the table `findings` per finding."""
        return list({row["finding"]: row for row in self.tables["findings"]}.values())


def render_reproduction(reproduction: Reproduction) -> str:
    """Return the report as an HTML document that loads nothing and runs no script."""
    with use_plot_style():
        sections = [
            _build_findings_section(reproduction),
            _build_feedback_section(reproduction),
            _build_ordering_section(reproduction),
            _build_next_item_section(reproduction),
            _build_ablation_section(reproduction),
            _build_sensitivity_section(reproduction, column="n", name="Window length"),
            _build_sensitivity_section(reproduction, column="lambda", name="Lambda"),
            _build_method_section(reproduction),
        ]
    verdict_counts = Counter(row["verdict"] for row in reproduction.finding_verdicts)
    verdict_summary = join_names(f"{count} {verdict}" for verdict, count in verdict_counts.most_common())
    page = Page(
        title="RecSimu's experiments on this log",
        headline=f"The paper's {verdict_counts.total()} findings on this log: {verdict_summary}.",
        notes=_describe_inputs(reproduction),
        warnings=_collect_warnings(reproduction),
        sections=sections,
        footer="Every number on this page was measured on this log. None is quoted from the paper.",
    )
    return render_page(page)


def _describe_inputs(reproduction: Reproduction) -> list[str]:
    log = reproduction.log
    dataset = reproduction.split.dataset
    example_count = reproduction.example_count
    training_event_count = int(dataset.training_lengths.sum())
    batch_size = get_batch_size(dataset)
    positive_classes = " or ".join(log.classes.names[log.classes.negative + 1 :])
    return [
        f"These are the experiments of Zhao, Xia, Zou, Yin and Tang (2019, arXiv 1906.11462), run on {log.events:,} "
        f"events of {log.users:,} users. Positive feedback is {positive_classes}.",
        f"Each training used about {example_count:,} examples: {example_count / training_event_count:.2f} times the "
        f"{training_event_count:,} training events, in {example_count // batch_size:,} batches of {batch_size}.",
    ]


def _collect_warnings(reproduction: Reproduction) -> list[str]:
    warnings = []
    full_example_count = get_full_example_count(reproduction.split.dataset, PAPER_SETTINGS)
    if reproduction.example_count < full_example_count:
        warnings.append(
            f"The models may be under-trained: a full training has {full_example_count:,} examples. The verdicts hold "
            "for this length, and short trainings favor the models that learn fastest."
        )
    trainings = reproduction.tables["trainings"]
    if diverged_models := dict.fromkeys(row["model"] for row in trainings if row["diverged"] and row["reported"]):
        warnings.append(
            f"A training of {join_names(diverged_models)} diverged, and is scored as a constant prediction."
        )
    return warnings


def _build_findings_section(reproduction: Reproduction) -> Section:
    cells = []
    for (number, claim, verdict), rows in groupby(
        reproduction.tables["findings"], key=lambda row: (row["finding"], row["claim"], row["verdict"])
    ):
        verdict_class = verdict.replace(" ", "-")
        cells.append(
            [
                Cell(f"({number}) {claim}", css_class="group", column_span=2),
                Cell(verdict, css_class=f"group {verdict_class}"),
            ]
        )
        for row in rows:
            interval_cell = create_interval_cell((row["value"], row["low"], row["high"]), f"+{METRIC_FORMAT}")
            cells.append([Cell(row["difference"], css_class="detail"), interval_cell, Cell(row["difference_verdict"])])
    return Section(
        name="Findings",
        title="The paper's findings",
        summary=["Each finding claims that some differences are above zero."],
        caption=(
            "A finding is confirmed if all of its intervals lie above zero, and contradicted if any lies below zero. "
            f"The intervals are paired 95% intervals over users and {SEED_COUNT} seeds."
        ),
        table=Table(headers=["Difference", "Value", "Verdict"], rows=cells),
    )


def _build_feedback_section(reproduction: Reproduction) -> Section:
    split = reproduction.split
    if split.tests_last_event:
        test_set = "each user's last event, as in the paper"
    else:
        test_set = "each user's last tenth, because the log has few users"
    calibration_curves: dict[str, list[tuple[float, float]]] = {}
    for row in reproduction.tables["calibration"]:
        calibration_curves.setdefault(row["model"], []).append((row["predicted"], row["observed"]))
    rows = reproduction.tables["feedback"]
    return Section(
        name="Feedback",
        title="Feedback prediction",
        summary=[f"The models are scored on {len(split.test_events):,} test events: {test_set}."],
        caption=(
            "The F1 and AUC of the literal models use the paper's score, p(real positive | s, a). The other metrics "
            "use the probability of a positive given that the event is real, corrected for up-sampling. The intervals "
            "of two models can overlap although their paired difference is significant."
        ),
        plots=[
            *_plot_metrics_by_model("Feedback prediction", rows, FEEDBACK_METRICS),
            plot_reliability("Calibration", calibration_curves),
        ],
        table=_build_table(rows),
    )


def _build_ordering_section(reproduction: Reproduction) -> Section:
    split = reproduction.split
    user_count = len(np.unique(split.users[split.ordering_events]))
    rows = reproduction.tables["ordering"]
    return Section(
        name="Ordering",
        title="Imitation: ordering each user's held-out items",
        summary=[f"{user_count:,} users have both a positive and a negative in their last tenth."],
        caption=(
            "This is our interpretation of the paper's test. Each model orders a user's last tenth, in which the "
            "positives are relevant. The best model is the one whose metrics are nearest to those of the logged order."
        ),
        plots=_plot_metrics_by_model("Ordering", rows, RANKING_METRICS) if user_count else [],
        table=_build_table(rows),
    )


def _build_next_item_section(reproduction: Reproduction) -> Section:
    split = reproduction.split
    rows = reproduction.tables["next_item"]
    return Section(
        name="Next item",
        title="Imitation: the rank of the logged next item",
        summary=[
            f"For {len(split.next_item_test_events):,} test events, each model ranks all "
            f"{len(split.dataset.vocabulary.ids):,} items."
        ],
        caption="This test is not in the paper. Only the logged item is relevant, and higher is better.",
        plots=_plot_metrics_by_model("Next item", rows, RANKING_METRICS),
        table=_build_table(rows),
    )


def _build_ablation_section(reproduction: Reproduction) -> Section:
    rows = reproduction.tables["ablations"]
    return Section(
        name="Ablations",
        title="Ablations",
        summary=["RecSimu-1 has a single fake class, RecSimu-2 has β = 0, and RecSimu-3 has no unsupervised terms."],
        plots=_plot_metrics_by_model("Ablations", rows, FEEDBACK_METRICS),
        table=_build_table(rows),
    )


def _build_sensitivity_section(reproduction: Reproduction, *, column: str, name: str) -> Section:
    rows = reproduction.tables[column]
    return Section(
        name=name,
        title=f"Sensitivity to {COLUMN_HEADERS[column]}",
        summary=["The model is the literal RecSimu, with its other hyperparameters fixed at their tuned values."],
        plots=[_plot_sensitivity(rows, column, metric) for metric in FEEDBACK_METRICS],
        table=_build_table(rows),
    )


def _build_method_section(reproduction: Reproduction) -> Section:
    split = reproduction.split
    settings = reproduction.settings
    return Section(
        name="Method",
        title="How the models were trained",
        summary=[f"All {len(reproduction.tables['trainings'])} trainings are listed in trainings.parquet."],
        list_items=[
            "Each user's last tenth is held out of all training and tuning.",
            f"Every model except Random was tuned over {len(LEARNING_RATES)} configurations. A predictor's was "
            f"selected by AUC on {len(split.validation_events):,} validation events, which also set the F1 threshold. "
            f"A recommender's was selected by next-item NDCG on {len(split.next_item_validation_events):,}.",
            f"The selected configuration was trained with {SEED_COUNT} seeds, starting at {settings.seed}.",
            "“Weight” is that of the supervised loss: α and β of the literal models, α of our default, and the "
            "cross-entropy's in GAN-s.",
            f"Our default runs as one ensemble member, with N = {settings.n}, and trains no longer than the other "
            "models. The recommender “ours” is its generator.",
        ],
    )


def _get_interval(row: Row, metric: str) -> Interval:
    return Interval(row[metric], row[f"{metric}_low"], row[f"{metric}_high"])


def _build_table(rows: list[Row]) -> Table:
    columns = [column for column in COLUMN_HEADERS if column in rows[0]]
    return Table(
        headers=[COLUMN_HEADERS[column] for column in columns],
        rows=[[_create_cell(row, column) for column in columns] for row in rows],
        is_wide=True,
    )


def _create_cell(row: Row, column: str) -> Cell:
    if column == "model":
        return Cell(row[column])
    if f"{column}_low" in row:
        return create_interval_cell(_get_interval(row, column), METRIC_FORMAT)
    return create_number_cell(row[column], COLUMN_FORMATS.get(column, METRIC_FORMAT))


def _plot_metrics_by_model(experiment: str, rows: list[Row], metrics: tuple[str, ...]) -> list[Plot]:
    plots = []
    for metric in metrics:
        label = COLUMN_HEADERS[metric]
        intervals = {row["model"]: _get_interval(row, metric) for row in rows}
        reference = (LOGGED_ORDER, intervals[LOGGED_ORDER].value) if LOGGED_ORDER in intervals else None
        plots.append(plot_intervals(f"{experiment}: {label}", label, intervals, reference))
    return plots


def _plot_sensitivity(rows: list[Row], column: str, metric: str) -> Plot:
    axes = create_axes(COLUMN_HEADERS[column], COLUMN_HEADERS[metric])
    settings = [row[column] for row in rows]
    values, lows, highs = np.transpose([_get_interval(row, metric) for row in rows])
    axes.fill_between(settings, lows, highs, color=BLUE, alpha=0.15, linewidth=0)
    axes.plot(settings, values, "o-", color=BLUE)
    axes.set_xticks(settings)
    legend = [LegendEntry("mean over seeds", BLUE), LegendEntry("95% interval", BLUE, "band")]
    return render_plot(f"{COLUMN_HEADERS[metric]} by {COLUMN_HEADERS[column]}", axes, legend)
