"""A point estimate with its error terms, and the 95% interval that they add up to."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

Z_95 = 1.96


class Interval(NamedTuple):
    """A point estimate and the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Estimate:
    """The error terms are kept apart, so that subtracting two estimates gives a paired difference."""

    value: float
    user_errors: np.ndarray
    """(users,) each user's contribution to the sampling error."""
    member_errors: np.ndarray
    """(members,) each ensemble member's estimate minus `value`."""
    shared_error_std: float = 0.0
    """The standard deviation of errors common to all members."""
    selection_errors: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """The change of `value` at each 95% bound of the selection model. Each widens the side that it points to."""
    upper_allowance: float = 0.0
    """Widens the upper margin alone, for what the simulator can only underestimate."""
    value_range: tuple[float, float] = (-np.inf, np.inf)
    """The interval is clipped to this range."""

    def __sub__(self, other: Estimate) -> Estimate:
        return Estimate(
            value=self.value - other.value,
            user_errors=self.user_errors - other.user_errors,
            member_errors=self.member_errors - other.member_errors,
            # The errors of similar policies partly cancel, so the larger term covers both.
            shared_error_std=max(self.shared_error_std, other.shared_error_std),
            selection_errors=self.selection_errors - other.selection_errors,
            upper_allowance=max(self.upper_allowance - other.upper_allowance, 0),
        )

    @property
    def standard_error(self) -> float:
        """That of the symmetric terms, without the selection model."""
        user_variance = np.square(self.user_errors).sum()
        member_variance = np.square(self.member_errors).sum() / max(len(self.member_errors) - 1, 1)
        return float(np.sqrt(user_variance + member_variance + self.shared_error_std**2))

    @property
    def lower_std(self) -> float:
        """The standard deviation of an overestimate, from all terms."""
        return float(np.hypot(self.standard_error, np.linalg.norm(self.selection_errors.clip(max=0)) / Z_95))

    @property
    def interval(self) -> Interval:
        upper_terms = [Z_95 * self.standard_error, self.upper_allowance, *self.selection_errors.clip(min=0)]
        min_value, max_value = self.value_range
        return Interval(
            value=self.value,
            low=max(self.value - Z_95 * self.lower_std, min_value),
            high=min(self.value + float(np.linalg.norm(upper_terms)), max_value),
        )
