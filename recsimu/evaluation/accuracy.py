"""The simulator's one-step predictive accuracy on held-out events."""

from dataclasses import dataclass, replace

import numpy as np
from pydantic import BaseModel, ConfigDict, Field
from scipy.optimize import brentq
from scipy.special import expit, log_expit, logit
from sklearn.metrics import f1_score, log_loss, precision_recall_curve, roc_auc_score

from recsimu.data.context import UNKNOWN_TOKEN
from recsimu.data.log import Log, concatenate_ranges
from recsimu.evaluation.outcome_accuracy import OutcomeAccuracy, score_outcomes
from recsimu.simulation.simulator import Simulator

CALIBRATION_BIN_COUNT = 10
ITEM_SAMPLE_COUNT = 6
"""The number of random items per event over which the item-free model averages."""
MAX_EVENTS = 200_000
"""With more held-out events than this, a random sample of users is scored."""
MIN_PROBABILITY = 1e-7
MAX_LOGIT_SHIFT = 40
DEFAULT_THRESHOLD = 0.5
MAX_CONTEXT_VALUES = 20
"""For each context column, this many of the most frequent values are scored."""


class CalibrationBin(BaseModel):
    """The mean predicted probability and the observed frequency of one bin of events."""

    predicted: float
    observed: float
    events: int


class ContextCalibration(CalibrationBin):
    """The predicted and the observed positive rate of the events with one value of a context column."""

    column: str
    value: str


class DailyAccuracy(CalibrationBin):
    """The predicted and the observed positive rate of one UTC day's events."""

    day: str
    auc: float | None


class Accuracy(BaseModel):
    """Metrics of positive feedback against the rest. A metric that is undefined on the events is None."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    events: int = 0
    auc: float | None = None
    f1: float | None = None
    log_loss: float | None = None
    calibration_error: float | None = None
    positive_rate: float | None = Field(
        default=None, validation_alias="positive_share", serialization_alias="positive_share"
    )
    item_gain: float | None = None
    """The log loss of a model without items minus the simulator's. See `compare_with_item_free_model`."""
    item_gain_standard_error: float | None = None
    calibration: dict[str, list[CalibrationBin]] = {}
    """The reliability curve of each feedback class, from the lowest class to the highest."""
    outcomes: dict[str, OutcomeAccuracy] = {}
    by_context: list[ContextCalibration] = []
    by_day: list[DailyAccuracy] = []
    """The backtest, in chronological order. Empty unless the log has `test_from`."""


@dataclass(frozen=True)
class ScoredEvents:
    """The held-out events and the training events that select the F1 threshold, with the simulator's predictions."""

    log: Log
    mask: np.ndarray
    """(log.events,) True at the scored events. The other arrays cover only those."""
    is_held_out: np.ndarray
    """(events,)"""
    is_positive: np.ndarray
    """(events,)"""
    positive_probabilities: np.ndarray
    """(events,)"""


def accuracy(simulator: Simulator, log: Log, held_out_mask: np.ndarray) -> Accuracy:
    """Score the events of `log` at which the `(log.events,)` array `held_out_mask` is True.

    The F1 threshold is the best one on the training events that directly precede the held-out ones.
    """
    log, held_out_mask = _subsample_users(log, held_out_mask)
    if log.is_random is not None:
        # The selection model was fitted to the random events. They are left out or, if they are most of the held-out
        # events, predicted without it.
        if log.is_random[held_out_mask].sum() < held_out_mask.sum() / 2:
            held_out_mask = held_out_mask & ~log.is_random
        log = replace(log, is_random=None)
    held_out_count = int(held_out_mask.sum())
    if held_out_count < CALIBRATION_BIN_COUNT:
        return Accuracy(events=held_out_count)

    vocabulary = simulator.fitted.vocabulary
    scored_mask = held_out_mask | _select_threshold_events(log, held_out_mask)
    metrics = simulator.predict_metrics(log, scored_mask).astype(np.float64)
    class_probabilities, expected_outcomes = np.split(metrics, [len(vocabulary.classes)], axis=1)
    feedback = vocabulary.encode_events(log).feedback[scored_mask]
    is_held_out = held_out_mask[scored_mask]
    events = ScoredEvents(
        log=log,
        mask=scored_mask,
        is_held_out=is_held_out,
        is_positive=feedback > vocabulary.classes.negative,
        positive_probabilities=_sum_positive_classes(simulator, class_probabilities),
    )
    item_gain, item_gain_standard_error = compare_with_item_free_model(simulator, events)

    labels = events.is_positive[is_held_out]
    probabilities = events.positive_probabilities[is_held_out]
    has_both_labels = 0 < labels.sum() < len(labels)
    return Accuracy(
        events=held_out_count,
        auc=roc_auc_score(labels, probabilities) if has_both_labels else None,
        f1=f1_score(labels, probabilities >= _select_threshold(events)) if has_both_labels else None,
        log_loss=log_loss(labels, probabilities, labels=[False, True]),
        calibration_error=compute_calibration_error(compute_calibration_bins(labels, probabilities)),
        positive_rate=labels.mean(),
        item_gain=item_gain,
        item_gain_standard_error=item_gain_standard_error,
        calibration={
            name: compute_calibration_bins(feedback[is_held_out] == index, class_probabilities[is_held_out, index])
            for index, name in enumerate(vocabulary.classes.names)
        },
        outcomes=score_outcomes(vocabulary, log, held_out_mask, expected_outcomes[is_held_out]),
        by_context=_calibrate_by_context(simulator, log, held_out_mask, labels, probabilities),
        by_day=_score_by_day(log, held_out_mask, labels, probabilities),
    )


def _score_by_day(
    log: Log, held_out_mask: np.ndarray, labels: np.ndarray, probabilities: np.ndarray
) -> list[DailyAccuracy]:
    """`labels` and `probabilities` are those of the held-out events."""
    if log.test_from is None or log.time is None:
        return []
    days = log.time[held_out_mask].astype("datetime64[ms]").astype("datetime64[D]")
    rows = []
    for day in np.unique(days):
        day_labels = labels[days == day]
        day_probabilities = probabilities[days == day]
        has_both_labels = 0 < day_labels.sum() < len(day_labels)
        rows.append(
            DailyAccuracy(
                day=str(day),
                predicted=day_probabilities.mean(),
                observed=day_labels.mean(),
                events=len(day_labels),
                auc=roc_auc_score(day_labels, day_probabilities) if has_both_labels else None,
            )
        )
    return rows


def _calibrate_by_context(
    simulator: Simulator, log: Log, held_out_mask: np.ndarray, labels: np.ndarray, probabilities: np.ndarray
) -> list[ContextCalibration]:
    """`labels` and `probabilities` are those of the held-out events. Values keep the vocabulary's order."""
    context = simulator.fitted.vocabulary.context
    if context is None:
        return []
    rows = []
    column_tokens = context.encode_log(log)[held_out_mask].T
    for column, tokens, first_token in zip(context.columns, column_tokens, context.token_offsets, strict=False):
        # A value that training lacked is unknown, and is reported with the other values.
        indices = np.where(tokens == UNKNOWN_TOKEN, len(column.labels) - 1, tokens - first_token)
        counts = np.bincount(indices)
        for index in np.sort(np.argsort(-counts, kind="stable")[: min(np.count_nonzero(counts), MAX_CONTEXT_VALUES)]):
            has_value = indices == index
            rows.append(
                ContextCalibration(
                    column=column.name,
                    value=column.labels[index],
                    predicted=probabilities[has_value].mean(),
                    observed=labels[has_value].mean(),
                    events=counts[index],
                )
            )
    return rows


def compare_with_item_free_model(simulator: Simulator, events: ScoredEvents) -> tuple[float, float]:
    """Return the held-out log loss of an item-free model minus the simulator's, and its user-clustered standard error.

    The item-free model is the simulator averaged over random logged items, so it has the same information about the
    user. Its logits are shifted to match the simulator's mean probability on the training events.
    """
    log = events.log
    logged_items = simulator.fitted.vocabulary.encode_events(log).item
    random_items = np.random.default_rng(0).choice(logged_items, (ITEM_SAMPLE_COUNT, log.events))
    class_probabilities = simulator.predict_proba(log, events.mask, random_items).astype(np.float64)
    item_free_logits = logit(_sum_positive_classes(simulator, class_probabilities))

    is_training = ~events.is_held_out
    if is_training.any():
        training_logits = item_free_logits[is_training]
        target_rate = events.positive_probabilities[is_training].mean()
        item_free_logits += brentq(
            lambda shift: expit(training_logits + shift).mean() - target_rate, -MAX_LOGIT_SHIFT, MAX_LOGIT_SHIFT
        )

    signs = np.where(events.is_positive, 1, -1)
    log_likelihoods = log_expit(signs * logit(events.positive_probabilities))
    gains = (log_likelihoods - log_expit(signs * item_free_logits))[events.is_held_out]
    users = log.get_event_users()[events.mask][events.is_held_out]
    user_residuals = np.bincount(users, weights=gains - gains.mean())
    return float(gains.mean()), float(np.linalg.norm(user_residuals) / len(gains))


def find_best_threshold(labels: np.ndarray, scores: np.ndarray) -> float:
    """Return the threshold at which the prediction `scores >= threshold` has the highest F1."""
    precision, recall, thresholds = precision_recall_curve(labels, scores)
    f1 = 2 * precision * recall / (precision + recall).clip(1e-12)
    # The curve's last point has no threshold.
    return float(thresholds[f1[:-1].argmax()])


def compute_calibration_bins(labels: np.ndarray, probabilities: np.ndarray) -> list[CalibrationBin]:
    """Return equal-frequency bins, in ascending order of probability."""
    order = np.argsort(probabilities, kind="stable")
    return [
        CalibrationBin(predicted=probabilities[indices].mean(), observed=labels[indices].mean(), events=len(indices))
        for indices in np.array_split(order, min(CALIBRATION_BIN_COUNT, len(order)))
    ]


def compute_calibration_error(bins: list[CalibrationBin]) -> float:
    """Return the expected calibration error: the mean of |predicted - observed|, weighted by bin size."""
    errors = [abs(calibration_bin.predicted - calibration_bin.observed) for calibration_bin in bins]
    return float(np.average(errors, weights=[calibration_bin.events for calibration_bin in bins]))


def _sum_positive_classes(simulator: Simulator, class_probabilities: np.ndarray) -> np.ndarray:
    """Map `(events, classes)` probabilities to the `(events,)` probability of a positive, clipped away from 0 and 1."""
    positive_classes = slice(simulator.fitted.vocabulary.classes.negative + 1, None)
    return class_probabilities[:, positive_classes].sum(1).clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)


def _select_threshold(events: ScoredEvents) -> float:
    is_training = ~events.is_held_out
    labels = events.is_positive[is_training]
    if not labels.any():
        return DEFAULT_THRESHOLD
    return find_best_threshold(labels, events.positive_probabilities[is_training])


def _count_per_user(log: Log, event_mask: np.ndarray) -> np.ndarray:
    return np.add.reduceat(event_mask, log.offsets[:-1], dtype=np.int64)


def _subsample_users(log: Log, held_out_mask: np.ndarray) -> tuple[Log, np.ndarray]:
    """Return `log` and `held_out_mask` for a random set of users with about `MAX_EVENTS` held-out events."""
    if held_out_mask.sum() <= MAX_EVENTS:
        return log, held_out_mask
    shuffled_users = np.random.default_rng(0).permutation(log.users)
    cumulative_counts = _count_per_user(log, held_out_mask)[shuffled_users].cumsum()
    user_count = np.searchsorted(cumulative_counts, MAX_EVENTS) + 1
    users = np.sort(shuffled_users[:user_count])
    return log.select_users(users), held_out_mask[concatenate_ranges(log.offsets[users], log.lengths[users])]


def _select_threshold_events(log: Log, held_out_mask: np.ndarray) -> np.ndarray:
    """Return a mask of each user's last training events, as many as that user has held-out events.

    Of all training events, these have the distribution that is closest to that of the held-out ones.
    """
    first_positions = log.lengths - 2 * _count_per_user(log, held_out_mask)
    return ~held_out_mask & (log.get_event_positions() >= np.repeat(first_positions, log.lengths))
