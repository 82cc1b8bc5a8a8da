"""What a team needs beside the verdict to decide on a launch."""

from collections.abc import Sequence
from dataclasses import dataclass

from recsimu.data.guardrail import Guardrail
from recsimu.data.item_features import ItemFeatures
from recsimu.evaluation.ab_test import ABTestSize, EffectSource, plan_ab_test
from recsimu.evaluation.comparison import Comparison
from recsimu.evaluation.item_shifts import ItemShift, compute_item_shifts
from recsimu.evaluation.metric_changes import MetricChange, estimate_metric_changes
from recsimu.evaluation.segments import SegmentGain, estimate_segment_gains
from recsimu.evaluation.traffic import TrafficWindow


@dataclass(frozen=True)
class LaunchAnalysis:
    """The field names are keys in summary.json."""

    policy: str
    changes: dict[str, dict[str, MetricChange]]
    """By metric, and then by policy. The other fields are for `policy` alone."""
    segments: list[SegmentGain]
    item_shifts: list[ItemShift]
    ab_test: dict[EffectSource, ABTestSize]


def analyze_launch(
    comparison: Comparison,
    name: str,
    items: ItemFeatures | None = None,
    traffic: Sequence[TrafficWindow] = (),
    guardrails: Sequence[Guardrail] = (),
) -> LaunchAnalysis:
    return LaunchAnalysis(
        policy=name,
        changes=estimate_metric_changes(comparison, guardrails),
        segments=estimate_segment_gains(comparison, name),
        item_shifts=compute_item_shifts(comparison, name, items),
        ab_test=plan_ab_test(comparison, name, traffic),
    )
