"""The sizes of a log's slates, and a basis for smooth functions of a size or a position."""

import numpy as np

KNOTS = (1, 2, 3, 4, 6, 9, 14, 22, 36, 64, 128)
MIN_REFERENCE_SLATES = 1000


def compute_slate_sizes(slots: np.ndarray) -> np.ndarray:
    """Map the `(events,)` slate positions of whole slates to `(slates,)` sizes."""
    return np.diff(np.flatnonzero(slots == 0), append=len(slots))


def compute_event_slate_sizes(slots: np.ndarray) -> np.ndarray:
    """Return the `(events,)` size of each event's slate."""
    sizes = compute_slate_sizes(slots)
    return np.repeat(sizes.astype(slots.dtype), sizes)


def build_spline_basis(max_size: int, slate_size: int) -> np.ndarray:
    """Return `(max_size, knots)` hat functions of the logarithm of 1 to `max_size`. `slate_size` is a knot."""
    knots = np.log(np.unique([*(knot for knot in KNOTS if knot < max_size), slate_size, max_size]))
    log_sizes = np.log(np.arange(1, max_size + 1))
    return np.column_stack([np.interp(log_sizes, knots, values) for values in np.eye(len(knots))])


def group_positions_by_size(slots: np.ndarray) -> np.ndarray:
    """Return `(events,)` codes that are equal for one position in slates of similar size. For one size: `slots`."""
    if not slots.any():
        return slots
    return np.repeat(group_sizes(sizes := compute_slate_sizes(slots)), sizes) * (slots.max() + 1) + slots


def group_sizes(sizes: np.ndarray) -> np.ndarray:
    """Return consecutive group indices. The sizes in a group differ by less than a factor of √2."""
    return np.unique(np.floor(2 * np.log2(sizes)), return_inverse=True)[1]


def compute_size_factors(positive_counts: np.ndarray, sizes: np.ndarray, slate_size: int) -> tuple[np.ndarray, float]:
    """Return the `(slates,)` ratio of the mean positives at `slate_size` to those at each slate's own size.

    The second result is the relative standard error of the first mean. That mean comes from the slates of exactly
    `slate_size` items or, if they are too few, from a line through the nearest sizes.
    """
    log_ratios = np.log(sizes / slate_size)
    neighbor_count = min(MIN_REFERENCE_SLATES, len(sizes))
    is_near = abs(log_ratios) <= np.sort(abs(log_ratios))[neighbor_count - 1]
    degree = int(np.ptp(sizes[is_near]) > 0)
    # The intercept is a linear function of the counts, with these weights.
    weights = np.linalg.pinv(np.vander(log_ratios[is_near], degree + 1))[-1]
    reference = max(float(weights @ positive_counts[is_near]), 1e-9)
    standard_error = float(np.linalg.norm(weights) * positive_counts[is_near].std())
    groups = group_sizes(sizes)
    group_means = np.bincount(groups, positive_counts) / np.bincount(groups)
    return reference / np.where(group_means > 0, group_means, reference)[groups], standard_error / reference
