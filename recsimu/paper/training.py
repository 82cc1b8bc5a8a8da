"""Training and scoring the model of one `TrainingSpec`, and the stored form of its result."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
from sklearn.metrics import roc_auc_score

from recsimu.evaluation.accuracy import find_best_threshold
from recsimu.paper.baselines import RandomPredictor
from recsimu.paper.models import Predictor, Recommender, TrainingSpec, build_model
from recsimu.paper.scoring import compute_catalog_ranks, compute_rank_discount, predict_events, score_held_out_lists
from recsimu.paper.split import ExperimentSplit
from recsimu.settings import Settings

NON_FINITE_REPLACEMENT = 0.5
STORED_KEYS = {
    "example_count": "examples",
    "prediction_seconds": "predicting_seconds",
    "scores": "score",
    "probabilities": "chance",
    "ordering_scores": "list_scores",
    "next_item_ranks": "ranks",
}
"""The safetensors keys of those fields of `TrainingResult` that are stored under another name."""


@dataclass
class TrainingResult:
    """The scalars come from training and validation events, and the arrays from test events."""

    example_count: int
    training_seconds: float
    prediction_seconds: float = 0.0
    ranking_seconds: float = 0.0
    diverged: bool = False
    """If True, non-finite outputs were replaced by ties. The model stays in every comparison, at chance level."""
    validation_auc: float | None = None
    validation_ndcg: float | None = None
    threshold: float | None = None
    """The threshold on `scores` for F1."""
    scores: np.ndarray | None = None
    probabilities: np.ndarray | None = None
    ordering_scores: np.ndarray | None = None
    next_item_ranks: np.ndarray | None = None

    @property
    def total_seconds(self) -> float:
        return self.training_seconds + self.prediction_seconds + self.ranking_seconds

    def to_bytes(self) -> bytes:
        arrays = {
            STORED_KEYS.get(name, name): np.array(value) for name, value in vars(self).items() if value is not None
        }
        return safetensors.numpy.save(arrays)

    @classmethod
    def from_bytes(cls, content: bytes) -> TrainingResult:
        field_names = {key: name for name, key in STORED_KEYS.items()}
        values: dict[str, Any] = {
            field_names.get(key, key): array if array.ndim else array.item()
            for key, array in safetensors.numpy.load(content).items()
        }
        return cls(**values)


def run_training(split: ExperimentSplit, settings: Settings, spec: TrainingSpec) -> TrainingResult:
    """Fit the model of `spec`, and score it in each role that it supports and that `spec` requests."""
    model = build_model(spec, split.dataset, settings)
    start_time = time.monotonic()
    example_count = model.fit()
    result = TrainingResult(example_count=example_count, training_seconds=time.monotonic() - start_time)
    if isinstance(model, Predictor):
        _add_predictor_scores(result, model, split)
    if spec.is_recommender and isinstance(model, Recommender):
        _add_recommender_scores(result, model, split)
    return result


def run_and_serialize(split: ExperimentSplit, settings: Settings, spec: TrainingSpec) -> bytes:
    """The entry point of a worker. It is defined here so that workers do not import the application layer."""
    return run_training(split, settings, spec).to_bytes()


def _add_predictor_scores(result: TrainingResult, model: Predictor, split: ExperimentSplit) -> None:
    start_time = time.monotonic()
    validation_labels = split.is_positive[split.validation_events]
    validation_scores, _ = _replace_non_finite(predict_events(model, split, split.validation_events), result)
    result.validation_auc = float(roc_auc_score(validation_labels, validation_scores))
    if isinstance(model, RandomPredictor):
        result.threshold = RandomPredictor.THRESHOLD
    else:
        result.threshold = find_best_threshold(validation_labels, validation_scores)

    scores, probabilities = _replace_non_finite(predict_events(model, split, split.test_events), result)
    result.scores = scores
    # A sum of class probabilities can round to slightly more than 1.
    result.probabilities = probabilities.clip(0, 1)
    result.prediction_seconds = time.monotonic() - start_time


def _add_recommender_scores(result: TrainingResult, model: Recommender, split: ExperimentSplit) -> None:
    start_time = time.monotonic()
    validation_ranks = compute_catalog_ranks(model, split, split.next_item_validation_events)
    result.validation_ndcg = float(compute_rank_discount(validation_ranks).sum() / max(len(validation_ranks), 1))
    result.ordering_scores = _replace_non_finite(score_held_out_lists(model, split), result)
    result.next_item_ranks = compute_catalog_ranks(model, split, split.next_item_test_events)
    result.ranking_seconds = time.monotonic() - start_time


def _replace_non_finite(values: np.ndarray, result: TrainingResult) -> np.ndarray:
    """Return `values` with a constant for each non-finite value, and set `result.diverged` if there is one."""
    is_finite = np.isfinite(values)
    if not is_finite.all():
        result.diverged = True
    return np.where(is_finite, values, NON_FINITE_REPLACEMENT)
