"""The outcomes of a fit: their names, their weights in the reward, and their statistics in the training log."""

import numpy as np
from pydantic import BaseModel, ConfigDict

from recsimu.data.log import Log
from recsimu.errors import InputError

MAX_OUTCOMES = 16
LIMIT_QUANTILE = 0.999
MAX_BLANK_FRACTION = 0.5

type Matrix = tuple[tuple[float, ...], ...]


class OutcomeVocabulary(BaseModel):
    """Every field has the outcomes as its last axis. The field names are stored keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    names: tuple[str, ...]
    rewards: tuple[float, ...]
    """The weights in the reward."""
    is_flag: tuple[bool, ...]
    class_means: Matrix
    """`(classes, outcomes)`"""
    products: Matrix
    """`(outcomes, outcomes)` the mean product of each pair."""
    limits: Matrix
    """`(classes, outcomes)` a high quantile of the values above 0, or 0 if there are none."""
    score_scales: tuple[float, ...]
    """The mean square root of the values above 0."""
    class_scores: Matrix
    """`(classes, outcomes)` the mean of `compute_scores`."""

    @classmethod
    def from_log(cls, log: Log) -> OutcomeVocabulary | None:
        if not log.outcomes:
            return None
        check_outcomes(log)
        values = stack_outcomes(log, tuple(log.outcomes))
        class_means = compute_class_means(values, log.feedback, len(log.classes))
        filled = fill_missing_values(values, log.feedback, class_means).astype(np.float64)
        nonzero_values = [column[column > 0] for column in values.T]
        score_scales = np.array([np.sqrt(column).mean() for column in nonzero_values])
        return cls(
            names=tuple(log.outcomes),
            rewards=tuple(log.reward_weights.outcome_weights.values()),
            is_flag=tuple(bool((column == 1).all()) for column in nonzero_values),
            class_means=class_means.tolist(),
            products=(filled.T @ filled / log.events).tolist(),
            limits=tuple(
                tuple(map(_compute_limit, values[log.feedback == index].T)) for index in range(len(log.classes))
            ),
            score_scales=score_scales.tolist(),
            class_scores=compute_class_means(np.sqrt(values) / score_scales, log.feedback, len(log.classes)).tolist(),
        )

    def compute_scores(self, values: np.ndarray) -> np.ndarray:
        """Map `(events, outcomes)` values to scores, which have a short tail and a mean of 1 where they are not 0."""
        return np.sqrt(values) / np.array(self.score_scales, np.float32)

    def fill_missing_values(self, values: np.ndarray, feedback: np.ndarray) -> np.ndarray:
        return fill_missing_values(values, feedback, np.array(self.class_means))


def _compute_limit(values: np.ndarray) -> float:
    values = values[values > 0]
    return float(max(np.quantile(values, LIMIT_QUANTILE), values.mean())) if len(values) else 0.0


def stack_outcomes(log: Log, names: tuple[str, ...]) -> np.ndarray:
    """Return `(events, names)` float32. A column that `log` lacks is NaN."""
    values = np.full((log.events, len(names)), np.nan, np.float32)
    for column, name in zip(values.T, names, strict=True):
        column[:] = log.outcomes.get(name, np.nan)
        if negative_count := np.count_nonzero(column < 0):
            raise InputError(
                f"--outcomes requires amounts of at least 0, but {name!r} is negative in {negative_count:,} events, "
                f"down to {np.nanmin(column):g}. Move the losses into a column of their own, as positive amounts, and "
                "give it a negative weight in --reward."
            )
    return values


def compute_class_means(values: np.ndarray, feedback: np.ndarray, class_count: int) -> np.ndarray:
    """Return the `(classes, outcomes)` means of the known `values`, with 0 for a class that has none."""
    means = np.zeros((class_count, values.shape[1]))
    for column_means, column in zip(means.T, values.T, strict=True):
        is_known = ~np.isnan(column)
        counts = np.bincount(feedback[is_known], minlength=class_count)
        column_means[:] = np.bincount(feedback[is_known], column[is_known], class_count) / np.maximum(counts, 1)
    return means


def fill_missing_values(values: np.ndarray, feedback: np.ndarray, class_means: np.ndarray) -> np.ndarray:
    """Replace each NaN of `(events, outcomes)` `values` with the mean of the event's class."""
    return np.where(np.isnan(values), class_means.astype(np.float32)[feedback], values)


def get_filled_outcomes(log: Log) -> np.ndarray:
    """Return the `(events, outcomes)` values of `log`, with the mean of its class for a missing one."""
    values = np.stack(list(log.outcomes.values()), 1) if log.outcomes else np.zeros((log.events, 0), np.float32)
    return fill_missing_values(values, log.feedback, compute_class_means(values, log.feedback, len(log.classes)))


def check_outcomes(log: Log) -> None:
    """Raise `InputError` unless a model can be fitted to the outcomes of `log`."""
    if len(log.outcomes) > MAX_OUTCOMES:
        raise InputError(f"--outcomes takes at most {MAX_OUTCOMES} columns, not {len(log.outcomes)}.")
    for name, column in zip(log.outcomes, stack_outcomes(log, tuple(log.outcomes)).T, strict=True):
        if not (column > 0).any():
            raise InputError(f"--outcomes names {name!r}, which is 0 or blank in every training event. Omit it.")
        if log.outcome_rewards.get(name) and not (column == 0).any():
            _check_blanks(log, name, np.isnan(column))


def _check_blanks(log: Log, name: str, is_blank: np.ndarray) -> None:
    """In a column without zeros, frequent blanks probably stand for 0. As unknown values they would inflate it."""
    counts = np.bincount(log.feedback)
    blank_counts = np.bincount(log.feedback, is_blank)
    for class_index in np.flatnonzero((blank_counts > MAX_BLANK_FRACTION * counts) & (blank_counts < counts)):
        raise InputError(
            f"--reward names {name!r}, which is never 0, and is blank in {blank_counts[class_index]:,.0f} of the "
            f"{counts[class_index]:,} {log.classes.names[class_index]} events. A blank counts as unknown, not as 0. "
            "If the blanks mean 0, replace them with 0."
        )
