"""The name and the number format of a simulator's reward."""

import math
from dataclasses import dataclass

from recsimu.models.bundle import ModelBundle

COUNTABLE_NAMES = frozenset({"click", "like", "purchase", "view"})


@dataclass(frozen=True)
class RewardUnit:
    quantity: str
    """Such as "clicks"."""
    denominator: str
    """What policies are compared per: "session", "slate" or "impression"."""
    definition: str
    """A sentence, or empty if `quantity` needs none."""
    format_spec: str

    @classmethod
    def from_bundle(cls, fitted: ModelBundle, typical_value: float) -> RewardUnit:
        metrics = fitted.reward_weights
        weights = {name: weight for name, weight in zip(metrics.names, metrics.values, strict=True) if weight}
        if list(weights.values()) == [1]:
            [name] = weights
            quantity = f"{name}s" if name in COUNTABLE_NAMES else f"“{name}” events"
            if metrics.uses_outcomes:
                quantity = name
            definition = ""
        else:
            quantity = "reward points"
            definition = f"Reward points: {', '.join(f'{weight:g} per {name}' for name, weight in weights.items())}."
        denominator = "slate" if fitted.log_statistics.slate_size > 1 else "impression"
        if fitted.log_statistics.has_sessions:
            denominator = "session"
        return cls(quantity, denominator, definition, select_format_spec(typical_value))

    @property
    def name(self) -> str:
        return f"{self.quantity} per {self.denominator}"

    def format_value(self, value: float) -> str:
        return f"{value:{self.format_spec}}"

    def format_change(self, value: float) -> str:
        return f"{value:+{self.format_spec}}"


def select_format_spec(typical_value: float) -> str:
    """Return three decimals, with more for a value below 0.1 and none for one from 100 on."""
    magnitude = abs(typical_value) or 1.0
    decimal_count = 0 if magnitude >= 100 else max(3, 2 - math.floor(math.log10(magnitude)))
    return f",.{decimal_count}f"
