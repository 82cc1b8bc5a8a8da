"""The bootstrap replicates of every experiment's metrics, from the trainings' outputs on the test events."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from recsimu.paper.bootstrap import Bootstrap
from recsimu.paper.experiments import ExperimentPlan, TrainingResults
from recsimu.paper.models import LITERAL_GENERATOR, TrainingSpec
from recsimu.paper.scoring import compute_rank_discount, compute_ranking_metrics
from recsimu.paper.split import ExperimentSplit

LOGGED_ORDER = "logged order"
RANKING_METRICS = ("map", "ndcg")

type MetricReplicates = dict[str, np.ndarray]
"""The replicates of each metric, by its name. See `recsimu.paper.bootstrap`."""


@dataclass(frozen=True)
class ExperimentMetrics:
    """The replicates of each row of each experiment."""

    predictors: dict[str, MetricReplicates]
    windows: dict[int, MetricReplicates]
    lambdas: dict[float, MetricReplicates]
    ordering: dict[str, MetricReplicates]
    """Includes the row `LOGGED_ORDER`."""
    next_item: dict[str, MetricReplicates]

    def get_distance(self, recommender: str, metric: str) -> np.ndarray:
        """Return the replicates of the absolute difference in `metric` between `recommender` and the logged order."""
        return np.abs(self.ordering[recommender][metric] - self.ordering[LOGGED_ORDER][metric])


def compute_metrics(split: ExperimentSplit, plan: ExperimentPlan, results: TrainingResults) -> ExperimentMetrics:
    bootstrap = Bootstrap(len(split.dataset.histories))

    @cache
    def resample_feedback(spec: TrainingSpec) -> MetricReplicates:
        scores = results[spec].scores
        threshold = results[spec].threshold
        assert scores is not None and threshold is not None
        users = split.users[split.test_events]
        labels = split.is_positive[split.test_events]
        return {
            "f1": bootstrap.resample_f1(users, labels, scores >= threshold),
            "auc": bootstrap.resample_auc(users, labels, scores),
        }

    def resample_ordering(scores: np.ndarray | None) -> MetricReplicates:
        assert scores is not None
        users = split.users[split.ordering_events]
        average_precision, ndcg = compute_ranking_metrics(users, split.is_positive[split.ordering_events], scores)
        return {
            "map": bootstrap.resample_mean(np.unique(users), average_precision),
            "ndcg": bootstrap.resample_mean(np.unique(users), ndcg),
        }

    def resample_next_item(spec: TrainingSpec) -> MetricReplicates:
        ranks = results[spec].next_item_ranks
        assert ranks is not None
        users = split.users[split.next_item_test_events]
        return {
            "map": bootstrap.resample_mean(users, 1 / ranks),
            "ndcg": bootstrap.resample_mean(users, compute_rank_discount(ranks)),
        }

    # The logged order ranks earlier events higher, and is the same for every seed.
    seed_count = len(plan.recommenders[LITERAL_GENERATOR])
    logged_order = _stack_seeds([resample_ordering(-split.ordering_events)] * seed_count)
    model_orders = _resample_rows(plan.recommenders, lambda spec: resample_ordering(results[spec].ordering_scores))
    return ExperimentMetrics(
        predictors=_resample_rows(plan.predictors, resample_feedback),
        windows=_resample_rows(plan.windows, resample_feedback),
        lambdas=_resample_rows(plan.lambdas, resample_feedback),
        ordering={LOGGED_ORDER: logged_order} | model_orders,
        next_item=_resample_rows(plan.recommenders, resample_next_item),
    )


def _resample_rows[Key](
    rows: Mapping[Key, list[TrainingSpec]], resample_spec: Callable[[TrainingSpec], MetricReplicates]
) -> dict[Key, MetricReplicates]:
    return {key: _stack_seeds([resample_spec(spec) for spec in specs]) for key, specs in rows.items()}


def _stack_seeds(replicates_by_seed: list[MetricReplicates]) -> MetricReplicates:
    return {
        metric: np.stack([replicates[metric] for replicates in replicates_by_seed]) for metric in replicates_by_seed[0]
    }
