"""The accuracy of the predicted outcomes on held-out events."""

import numpy as np
from pydantic import BaseModel
from sklearn.metrics import r2_score, roc_auc_score

from recsimu.data.log import Log
from recsimu.data.outcomes import stack_outcomes
from recsimu.data.vocabulary import Vocabulary


class OutcomeAccuracy(BaseModel):
    """The field names are keys in summary.json."""

    events: int
    """The number of events with a known value."""
    predicted: float
    observed: float
    standard_error: float
    """Of `predicted - observed`, clustered by user."""
    auc: float | None = None
    """For a flag that has both values."""
    r_squared: float | None = None
    """For an amount that varies."""


def score_outcomes(
    vocabulary: Vocabulary, log: Log, event_mask: np.ndarray, predictions: np.ndarray
) -> dict[str, OutcomeAccuracy]:
    """Score the `(events, outcomes)` `predictions` of the events in `event_mask`, where their values are known."""
    if (outcomes := vocabulary.outcomes) is None:
        return {}
    values = stack_outcomes(log, outcomes.names)[event_mask].astype(np.float64)
    users = log.get_event_users()[event_mask]
    scores = {}
    for index, name in enumerate(outcomes.names):
        is_known = ~np.isnan(values[:, index])
        if not is_known.any():
            continue
        observed = values[is_known, index]
        predicted = predictions[is_known, index]
        errors = predicted - observed
        score = OutcomeAccuracy(
            events=len(observed),
            predicted=predicted.mean(),
            observed=observed.mean(),
            standard_error=np.linalg.norm(np.bincount(users[is_known], errors - errors.mean())) / len(errors),
        )
        if outcomes.is_flag[index] and 0 < np.count_nonzero(observed) < len(observed):
            score.auc = float(roc_auc_score(observed > 0, predicted))
        elif np.ptp(observed):
            score.r_squared = float(r2_score(observed, predicted))
        scores[name] = score
    return scores
