"""Sanity checks that a run must pass before it recommends a policy. Each returns the reason of a failure, or None."""

import math
from collections.abc import Mapping

from recsimu.evaluation.accuracy import Accuracy

ONE_SIDED_Z = 1.645
"""The critical value of a one-sided test at the 5% level."""
RANDOM_AUC = 0.5
MIN_AGENT_STEPS = 20_000
MIN_FIT_FRACTION = 0.5


def check_item_signal(accuracy: Accuracy) -> str | None:
    """Require a held-out log loss significantly below that of a model that does not see the item."""
    if accuracy.auc is None:
        return f"the {accuracy.events:,} held-out events are too few to check the simulator"
    if accuracy.item_gain is None or accuracy.item_gain_standard_error is None:
        # Runs of format 1 did not record the gain, so their AUC is tested against that of a random classifier.
        is_significant = accuracy.auc - RANDOM_AUC > ONE_SIDED_Z * _compute_random_auc_std(accuracy)
    else:
        is_significant = accuracy.item_gain > ONE_SIDED_Z * accuracy.item_gain_standard_error
    if is_significant:
        return None
    return f"on {accuracy.events:,} held-out events the simulator predicts no better than a model without items"


def check_agent_training(step_counts: Mapping[str, int]) -> str | None:
    """Require `MIN_AGENT_STEPS` of every agent in `step_counts`, which maps its name to its training steps."""
    undertrained = [f"{name} had {count:,}" for name, count in step_counts.items() if count < MIN_AGENT_STEPS]
    if not undertrained:
        return None
    return (
        f"an agent needs {MIN_AGENT_STEPS:,} training steps, and {' and '.join(undertrained)} "
        "(raise --budget or --agent-steps)"
    )


def check_simulator_training(fit_fraction: float) -> str | None:
    """Require `fit_fraction`, the fraction of the planned epochs that the time budget allowed, to be at least half."""
    if fit_fraction >= MIN_FIT_FRACTION:
        return None
    return f"the time budget allowed only {fit_fraction:.0%} of the simulator's training (raise --budget)"


def _compute_random_auc_std(accuracy: Accuracy) -> float:
    """Return the standard deviation of the AUC of random scores, from the Mann-Whitney null distribution."""
    positive_count = accuracy.events * (accuracy.positive_rate or 0)
    negative_count = accuracy.events - positive_count
    return math.sqrt(accuracy.events / (12 * positive_count * negative_count))
