"""The output tables. A metric column `x` is a mean over seeds, and `x_low` and `x_high` bound its 95% interval."""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np
from sklearn.metrics import log_loss, roc_auc_score

from recsimu.evaluation.accuracy import compute_calibration_bins, compute_calibration_error
from recsimu.paper.bootstrap import compute_interval
from recsimu.paper.experiments import ExperimentPlan, TrainingResults
from recsimu.paper.findings import classify_differences, evaluate_findings
from recsimu.paper.metrics import RANKING_METRICS, ExperimentMetrics, MetricReplicates, compute_metrics
from recsimu.paper.models import ABLATIONS, LITERAL_MODEL, PREDICTORS, TrainingSpec
from recsimu.paper.split import ExperimentSplit

TABLE_NAMES = ("findings", "feedback", "calibration", "ordering", "next_item", "ablations", "n", "lambda", "trainings")

type Row = dict[str, Any]


def build_tables(split: ExperimentSplit, plan: ExperimentPlan, results: TrainingResults) -> dict[str, list[Row]]:
    """Return the rows of each of `TABLE_NAMES`."""
    metrics = compute_metrics(split, plan, results)
    builder = _RowBuilder(labels=split.is_positive[split.test_events], results=results)
    predictor_rows = {
        model: {"model": model} | builder.build_predictor_columns(metrics.predictors[model], specs)
        for model, specs in plan.predictors.items()
    }

    def build_recommender_row(model: str, replicates: MetricReplicates) -> Row:
        training_columns = builder.build_training_columns(plan.recommenders.get(model, []))
        return {"model": model} | _build_interval_columns(replicates) | training_columns

    def build_ordering_row(model: str) -> Row:
        distances = {f"{metric}_distance": metrics.get_distance(model, metric) for metric in RANKING_METRICS}
        return build_recommender_row(model, metrics.ordering[model] | distances)

    return {
        "findings": _build_finding_rows(metrics),
        "feedback": [predictor_rows[model] for model in PREDICTORS],
        "calibration": [
            row for model in PREDICTORS for row in builder.build_calibration_rows(model, plan.predictors[model])
        ],
        "ordering": [build_ordering_row(model) for model in metrics.ordering],
        "next_item": [build_recommender_row(model, replicates) for model, replicates in metrics.next_item.items()],
        "ablations": [predictor_rows[model] for model in (LITERAL_MODEL, *ABLATIONS)],
        "n": [
            {"n": n} | builder.build_predictor_columns(metrics.windows[n], specs) for n, specs in plan.windows.items()
        ],
        "lambda": [
            {"lambda": lam} | builder.build_predictor_columns(metrics.lambdas[lam], specs)
            for lam, specs in plan.lambdas.items()
        ],
        "trainings": _build_training_rows(plan, results),
    }


@dataclass(frozen=True)
class _RowBuilder:
    """Computes the columns that are plain means over seeds. `specs` always holds one spec per seed."""

    labels: np.ndarray
    """(test events,) True for positive feedback."""
    results: TrainingResults

    def build_predictor_columns(self, replicates: MetricReplicates, specs: list[TrainingSpec]) -> Row:
        metric_functions = {
            "auc_of_chance": roc_auc_score,
            "log_loss": log_loss,
            "calibration_error": _compute_calibration_error,
        }
        means = {
            column: fmean(compute_metric(self.labels, self._get_probabilities(spec)) for spec in specs)
            for column, compute_metric in metric_functions.items()
        }
        return _build_interval_columns(replicates) | means | self.build_training_columns(specs)

    def build_training_columns(self, specs: list[TrainingSpec]) -> Row:
        """The logged order is not trained, so its `specs` is empty and these columns are null."""
        if not specs:
            return dict.fromkeys(("examples", "learning_rate", "weight"))
        return {
            "examples": round(fmean(self.results[spec].example_count for spec in specs)),
            "learning_rate": specs[0].learning_rate,
            "weight": specs[0].weight,
        }

    def build_calibration_rows(self, model: str, specs: list[TrainingSpec]) -> list[Row]:
        bins_by_seed = [compute_calibration_bins(self.labels, self._get_probabilities(spec)) for spec in specs]
        return [
            {
                "model": model,
                "predicted": fmean(calibration_bin.predicted for calibration_bin in corresponding_bins),
                "observed": fmean(calibration_bin.observed for calibration_bin in corresponding_bins),
            }
            for corresponding_bins in zip(*bins_by_seed, strict=True)
        ]

    def _get_probabilities(self, spec: TrainingSpec) -> np.ndarray:
        return np.asarray(self.results[spec].probabilities, dtype=np.float64)


def _compute_calibration_error(labels: np.ndarray, probabilities: np.ndarray) -> float:
    return compute_calibration_error(compute_calibration_bins(labels, probabilities))


def _build_interval_columns(metric_replicates: MetricReplicates) -> Row:
    columns: Row = {}
    for metric, replicates in metric_replicates.items():
        # No metric is negative, but the seed error can extend an interval below zero.
        value, low, high = np.maximum(compute_interval(replicates), 0).tolist()
        columns |= {metric: value, f"{metric}_low": low, f"{metric}_high": high}
    return columns


def _build_finding_rows(metrics: ExperimentMetrics) -> list[Row]:
    return [
        {
            "finding": number,
            "claim": finding.claim,
            "verdict": finding.verdict,
            "difference": name,
            "value": interval.value,
            "low": interval.low,
            "high": interval.high,
            "difference_verdict": classify_differences([interval]),
        }
        for number, finding in enumerate(evaluate_findings(metrics), start=1)
        for name, interval in finding.differences.items()
    ]


def _build_training_rows(plan: ExperimentPlan, results: TrainingResults) -> list[Row]:
    reported_specs = set(plan.specs)
    return [
        {
            "model": spec.model,
            "examples": result.example_count,
            "seed": spec.seed,
            "learning_rate": spec.learning_rate,
            "weight": spec.weight,
            "n": spec.n,
            "lambda": spec.lam,
            "validation_auc": result.validation_auc,
            "validation_ndcg": result.validation_ndcg,
            "diverged": result.diverged,
            "seconds": result.total_seconds,
            "reported": spec in reported_specs,
        }
        for spec, result in results.items()
    ]
