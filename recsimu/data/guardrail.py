"""A limit on the relative change of a feedback class or an outcome."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Literal

from recsimu.errors import InputError

_PATTERN = re.compile(r"(?P<metric>.+):(?P<bound>max|min)=(?P<percent>[-+]\d+(\.\d+)?|0)%")


@dataclass(frozen=True)
class Guardrail:
    metric: str
    bound: Literal["max", "min"]
    limit: float
    """The change as a fraction of the baseline: 0.05 is +5%."""

    @classmethod
    def from_text(cls, text: str) -> Guardrail:
        """The sign is required, because `min=2%` could mean a rise or a fall."""
        match = _PATTERN.fullmatch(text.strip())
        if not match:
            raise InputError(
                "--guardrail takes a class or an outcome and a signed change, such as is_hate:max=+5% or "
                f"is_like:min=-2%, but got {text!r}."
            )
        return cls(match["metric"], "max" if match["bound"] == "max" else "min", float(match["percent"]) / 100)

    @property
    def sign(self) -> int:
        """1 if more of the metric is safer, and otherwise -1."""
        return 1 if self.bound == "min" else -1

    def describe(self) -> str:
        is_permission = self.sign * self.limit <= 0
        direction = "rise" if (self.bound == "max") == is_permission else "fall"
        amount = f"{100 * abs(self.limit):g}%"
        return f"{self.metric} " + (
            f"may {direction} by at most {amount}" if is_permission else f"must {direction} by {amount}"
        )


def parse_guardrails(texts: Iterable[str] | str, metric_names: Collection[str]) -> list[Guardrail]:
    guardrails = [Guardrail.from_text(text) for text in ([texts] if isinstance(texts, str) else texts)]
    for guardrail in guardrails:
        if guardrail.metric not in metric_names:
            raise InputError(
                f"--guardrail names {guardrail.metric!r}, but the feedback classes and outcomes are: "
                f"{', '.join(metric_names)}. Another column must be among the --outcomes of the fit."
            )
    return list(dict.fromkeys(guardrails))
