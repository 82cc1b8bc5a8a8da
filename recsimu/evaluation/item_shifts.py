"""The kinds of item that a policy shows more and less of than its baseline."""

from dataclasses import dataclass

import numpy as np

from recsimu.data.item_features import ItemFeatures
from recsimu.data.user_embedding import describe_tokens
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.rollouts import Rollout
from recsimu.features.cold_start import build_token_matrix
from recsimu.simulation.simulator import Simulator

MAX_SHIFTS_PER_DIRECTION = 6
MIN_SHIFT = 0.01
POPULARITY_FEATURE = "popularity"


@dataclass(frozen=True)
class ItemShift:
    """Shares of all impressions. The field names are keys in summary.json."""

    feature: str
    value: str
    share: float
    baseline_share: float

    @property
    def change(self) -> float:
        return self.share - self.baseline_share


def compute_item_shifts(comparison: Comparison, name: str, items: ItemFeatures | None) -> list[ItemShift]:
    """Return the largest increases and decreases, in descending order of the change."""
    simulator = comparison.simulator
    rollout = comparison.rollouts[name]
    if comparison.control is None:
        baseline_counts = _count_logged_items(simulator, rollout.user)
    else:
        baseline_counts = _count_shown_items(simulator, comparison.rollouts[comparison.control])
    shares = np.stack([counts / counts.sum() for counts in (_count_shown_items(simulator, rollout), baseline_counts)])

    # The first row of an item array is for unknown items.
    sorted_shares = shares[:, 1 + np.argsort(-simulator.fitted.counts[1:], kind="stable")]
    item_count = sorted_shares.shape[1]
    tiers = {"most shown tenth": slice(item_count // 10), "least shown half": slice(item_count // 2, None)}
    shifts = [
        ItemShift(POPULARITY_FEATURE, label, *sorted_shares[:, tier].sum(1).tolist()) for label, tier in tiers.items()
    ]
    if items is not None:
        token_shares = shares[:, 1:] @ build_token_matrix(items, simulator.fitted.vocabulary)[1:]
        labels = describe_tokens(items.names)
        shifts += [ItemShift(*label, *token_shares[:, token].tolist()) for token, label in labels.items()]

    shifts.sort(key=lambda shift: -shift.change)
    increases = [shift for shift in shifts if shift.change >= MIN_SHIFT]
    decreases = [shift for shift in shifts if shift.change <= -MIN_SHIFT]
    return increases[:MAX_SHIFTS_PER_DIRECTION] + decreases[-MAX_SHIFTS_PER_DIRECTION:]


def _count_shown_items(simulator: Simulator, rollout: Rollout) -> np.ndarray:
    shown_items = rollout.items.transpose(0, 2, 1)[rollout.is_active]
    return np.bincount(shown_items.ravel(), minlength=len(simulator.fitted.vocabulary))


def _count_logged_items(simulator: Simulator, users: np.ndarray) -> np.ndarray:
    """Each of `users` has the same weight, as in a rollout."""
    histories = simulator.initial_states.histories.select_users(users)
    weights = 1 / histories.lengths[histories.get_event_users()]
    return np.bincount(histories.item, weights, len(simulator.fitted.vocabulary))
