"""The paper's seven findings. Each is a set of paired differences that the paper claims to be positive."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from recsimu.evaluation.estimate import Interval
from recsimu.paper.bootstrap import compute_interval
from recsimu.paper.experiments import LAMBDAS, WINDOWS
from recsimu.paper.metrics import RANKING_METRICS, ExperimentMetrics
from recsimu.paper.models import ABLATIONS, LITERAL_GENERATOR, LITERAL_MODEL, PAPER_SETTINGS, RANKING_BASELINES

type Differences = dict[str, np.ndarray]
"""The replicates of each difference, by its description."""


@dataclass(frozen=True)
class Finding:
    claim: str
    differences: dict[str, Interval]

    @property
    def verdict(self) -> str:
        return classify_differences(self.differences.values())


def classify_differences(intervals: Collection[Interval]) -> str:
    """Return the verdict on a claim: one negative interval contradicts it, and all must be positive to confirm it."""
    if any(interval.high < 0 for interval in intervals):
        return "contradicted"
    if any(math.isnan(interval.low) for interval in intervals):
        return "not measurable"
    if all(interval.low > 0 for interval in intervals):
        return "confirmed"
    return "within noise"


def evaluate_findings(metrics: ExperimentMetrics) -> list[Finding]:
    """Return the findings in the paper's order."""
    differences_by_claim = {
        "GRU beats LR": _compare_predictors(metrics, "GRU", ["LR"]),
        "GAN-s beats GRU and GAN": _compare_predictors(metrics, "GAN-s", ["GRU", "GAN"]),
        "RecSimu beats GAN-s": _compare_predictors(metrics, LITERAL_MODEL, ["GAN-s"]),
        "The generator is nearer to the log than all three recommenders": _compare_recommenders(metrics),
        "Each ablation is worse than RecSimu": _compare_predictors(metrics, LITERAL_MODEL, ABLATIONS),
        "Quality rises with N, then levels off": _compare_windows(metrics),
        f"λ is best near {PAPER_SETTINGS.lam:g}": _compare_lambdas(metrics),
    }
    return [
        Finding(claim, {name: compute_interval(replicates) for name, replicates in differences.items()})
        for claim, differences in differences_by_claim.items()
    ]


def _compare_predictors(metrics: ExperimentMetrics, model: str, baselines: Collection[str]) -> Differences:
    auc = metrics.predictors[model]["auc"]
    return {f"AUC: {model} − {baseline}": auc - metrics.predictors[baseline]["auc"] for baseline in baselines}


def _compare_recommenders(metrics: ExperimentMetrics) -> Differences:
    differences = {}
    for baseline in RANKING_BASELINES:
        for metric in RANKING_METRICS:
            name = f"Distance from the log's {metric.upper()}: {baseline} − {LITERAL_GENERATOR}"
            differences[name] = metrics.get_distance(baseline, metric) - metrics.get_distance(LITERAL_GENERATOR, metric)
    return differences


def _compare_windows(metrics: ExperimentMetrics) -> Differences:
    min_n = min(WINDOWS)
    paper_n = PAPER_SETTINGS.n
    max_n = max(WINDOWS)
    first_gain = metrics.windows[paper_n]["auc"] - metrics.windows[min_n]["auc"]
    second_gain = metrics.windows[max_n]["auc"] - metrics.windows[paper_n]["auc"]
    return {
        f"AUC: N = {paper_n} − N = {min_n}": first_gain,
        f"That gain − the gain from N = {paper_n} to {max_n}": first_gain - second_gain,
    }


def _compare_lambdas(metrics: ExperimentMetrics) -> Differences:
    paper_lambda = PAPER_SETTINGS.lam
    paper_auc = metrics.lambdas[paper_lambda]["auc"]
    return {
        f"AUC: λ = {paper_lambda:g} − λ = {lam:g}": paper_auc - metrics.lambdas[lam]["auc"]
        for lam in LAMBDAS
        if lam != paper_lambda
    }
