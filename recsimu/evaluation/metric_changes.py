"""Each policy's change in every feedback class and outcome, and whether it keeps the guardrails on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from recsimu.data.guardrail import Guardrail
from recsimu.evaluation.estimate import Estimate
from recsimu.evaluation.reward_unit import select_format_spec

if TYPE_CHECKING:
    from recsimu.evaluation.comparison import Comparison

type GuardrailStatus = Literal["kept", "unproven", "broken"]

STATUSES: tuple[GuardrailStatus, ...] = ("kept", "unproven", "broken")


@dataclass(frozen=True)
class MetricChange:
    """In the metric's unit, per session or step. The field names are keys in summary.json."""

    baseline: float
    change: float
    low: float
    high: float

    @classmethod
    def from_gain(cls, gain: Estimate, baseline_reward: float, sign: int) -> MetricChange:
        """Both are for a reward of `sign` times the metric."""
        value, *bounds = (sign * number for number in gain.interval)
        baseline = sign * baseline_reward
        # No metric is negative, so none can fall by more than its baseline.
        return cls(baseline, value, max(min(bounds), min(-baseline, value)), max(bounds))

    def format_interval(self) -> tuple[str, str, str]:
        """Return the change and its bounds as percentages of the baseline or, unless that is positive, as amounts."""
        scale, format_spec = (
            (self.baseline, "+.1%") if self.baseline > 0 else (1, f"+{select_format_spec(self.change)}")
        )
        change, low, high = (format(value / scale, format_spec) for value in (self.change, self.low, self.high))
        return change, low, high


@dataclass(frozen=True)
class GuardrailCheck:
    """The field names are keys in summary.json."""

    guardrail: Guardrail
    change: MetricChange
    status: GuardrailStatus
    """It is kept if the whole interval is within the limit, and unproven if only the estimate is."""

    def describe_failure(self) -> str:
        change, low, high = self.change.format_interval()
        evidence = f"{self.guardrail.describe()}, and it changes by {change} ({low} to {high})"
        if self.status == "broken":
            return f"it breaks a guardrail: {evidence}"
        return f"your log is too small to show that it keeps a guardrail: {evidence}"


def check_guardrails(comparison: Comparison, guardrails: Sequence[Guardrail]) -> dict[str, list[GuardrailCheck]]:
    """Return the checks of each policy, in the order of `guardrails`."""
    checks: dict[str, list[GuardrailCheck]] = {name: [] for name in comparison.rollouts}
    for guardrail in guardrails:
        signed = comparison.with_reward({guardrail.metric: guardrail.sign})
        min_gain = guardrail.limit * signed.baseline_reward
        for name, gain in signed.gains.items():
            status: GuardrailStatus = "kept"
            if gain.interval.low < min_gain:
                status = "unproven" if gain.value >= min_gain else "broken"
            change = MetricChange.from_gain(gain, signed.baseline_reward, guardrail.sign)
            checks[name].append(GuardrailCheck(guardrail, change, status))
    return checks


def get_worst_status(checks: Sequence[GuardrailCheck]) -> GuardrailStatus:
    return STATUSES[max((STATUSES.index(check.status) for check in checks), default=0)]


def estimate_metric_changes(
    comparison: Comparison, guardrails: Sequence[Guardrail] = ()
) -> dict[str, dict[str, MetricChange]]:
    """Return the changes by metric and policy. Of the two readings of a gain over the log, each has the worse one."""
    weights = comparison.reward_weights
    negative_class = comparison.simulator.fitted.vocabulary.classes.negative
    signs = {
        metric: -1 if index <= negative_class or weights.values[index] < 0 else 1
        for index, metric in enumerate(weights.names)
    }
    changes = {}
    for metric, sign in (signs | {guardrail.metric: guardrail.sign for guardrail in guardrails}).items():
        signed = comparison.with_reward({metric: sign})
        changes[metric] = {
            name: MetricChange.from_gain(gain, signed.baseline_reward, sign) for name, gain in signed.gains.items()
        }
    return changes
