"""The sections to decide from: the gains by segment, the items that change, and the size of an A/B test."""

from collections.abc import Sequence

from recsimu.app.report.findings import Findings
from recsimu.app.report.page import (
    MISSING_VALUE,
    Cell,
    LegendEntry,
    Plot,
    Section,
    Table,
    create_interval_cell,
    create_number_cell,
    join_names,
)
from recsimu.app.report.plots import (
    BLUE,
    ORANGE,
    REFERENCE_LINE_STYLE,
    TEXT_COLOR,
    create_row_axes,
    draw_interval,
    render_plot,
)
from recsimu.evaluation.ab_test import SMALL_RELATIVE_EFFECT, ABTestSize, EffectSource
from recsimu.evaluation.item_shifts import ItemShift
from recsimu.evaluation.segments import ACTIVITY_FEATURE, MIN_SEGMENT_USERS, SegmentGain

MAX_PLOTTED_SEGMENTS = 12
MAX_NAMED_ENTRIES = 3
MAX_ROW_LABEL_LENGTH = 24
SEGMENTS_CAPTION = (
    "New and heavy users are the quarters with the fewest and the most events before the simulated session. A segment "
    f"needs {MIN_SEGMENT_USERS} simulated users: raise --episodes to see smaller ones. Each 95% interval includes the "
    "simulator's error, which all segments share. Among many segments, a few will stand out by chance."
)
EFFECT_LABELS: dict[EffectSource, str] = {
    "estimate": "the simulated gain",
    "lower_bound": "the low end of its interval",
    "small": f"a change of {SMALL_RELATIVE_EFFECT:.0%}",
}


def build_segments_section(findings: Findings) -> Section | None:
    launch = findings.launch
    if launch is None or not launch.segments:
        return None
    unit = findings.reward_unit
    lowest, highest = (select(launch.segments, key=lambda segment: segment.gain) for select in (min, max))
    sentences = [
        f"{launch.policy} gains most in {_describe_segment(highest)}: {unit.format_change(highest.gain)} {unit.name}.",
        f"It gains least in {_describe_segment(lowest)}: {unit.format_change(lowest.gain)}.",
    ]
    if losing_segments := [segment for segment in launch.segments if segment.high < 0]:
        names = [_describe_segment(segment) for segment in losing_segments[:MAX_NAMED_ENTRIES]]
        sentences.append(f"Segments that are clearly worse off: {len(losing_segments)}, such as {join_names(names)}.")
    else:
        sentences.append("No segment is clearly worse off.")

    rows = [
        [
            Cell(segment.value, segment.feature),
            create_number_cell(segment.users, ","),
            create_interval_cell((segment.gain, segment.low, segment.high), f"+{unit.format_spec}"),
        ]
        for segment in launch.segments
    ]
    headers = ["Segment", "Simulated users", f"Gain over {findings.baseline_name}"]
    collapsed_label = f"All {len(rows)} segments" if len(rows) > MAX_PLOTTED_SEGMENTS else ""
    return Section(
        name="Segments",
        title="Which users gain?",
        summary=[" ".join(sentences)],
        caption=SEGMENTS_CAPTION,
        plots=[_plot_segments(findings, launch.policy, launch.segments)],
        table=Table(headers, rows, collapsed_label=collapsed_label),
    )


def _describe_segment(segment: SegmentGain) -> str:
    return segment.value if segment.feature == ACTIVITY_FEATURE else f"{segment.feature}: {segment.value}"


def _plot_segments(findings: Findings, policy: str, segments: Sequence[SegmentGain]) -> Plot:
    """Plot the activity segments, and the others that differ most from the whole gain."""
    whole_gain = findings.get_row(policy)["gain"]
    by_priority = sorted(
        segments,
        key=lambda segment: (segment.feature != ACTIVITY_FEATURE, -abs(segment.gain - whole_gain) * segment.users**0.5),
    )
    plotted = [segment for segment in segments if segment in by_priority[:MAX_PLOTTED_SEGMENTS]]
    labels = [_describe_segment(segment).partition(" (")[0] for segment in plotted]
    axes = create_row_axes("gain", labels, MAX_ROW_LABEL_LENGTH)
    axes.axvline(0, **REFERENCE_LINE_STYLE)
    axes.axvline(whole_gain, color=ORANGE, linewidth=1)
    for row_index, segment in enumerate(plotted):
        draw_interval(axes, row_index, (segment.gain, segment.low, segment.high), BLUE)
    legend = [
        LegendEntry("segment", BLUE),
        LegendEntry("all users", ORANGE, "line"),
        LegendEntry("no gain", TEXT_COLOR, "dash"),
    ]
    return render_plot(f"Gain of {policy}, in {findings.reward_unit.name}", axes, legend)


def build_items_section(findings: Findings) -> Section | None:
    launch = findings.launch
    if launch is None:
        return None
    shifts = launch.item_shifts
    baseline_name = findings.baseline_name

    def describe_shifts(direction: str, selected_shifts: list[ItemShift]) -> list[str]:
        names = [
            f"{shift.feature}: {shift.value} ({shift.baseline_share:.0%} to {shift.share:.0%})"
            for shift in selected_shifts[:MAX_NAMED_ENTRIES]
        ]
        return [f"{direction}: {'; '.join(names)}."] if names else []

    summary = [
        *describe_shifts("More of", [shift for shift in shifts if shift.change > 0]),
        *describe_shifts("Less of", [shift for shift in reversed(shifts) if shift.change < 0]),
    ]
    rows = [
        [
            Cell(shift.value, shift.feature),
            create_number_cell(shift.baseline_share, ".1%"),
            create_number_cell(shift.share, ".1%"),
            create_number_cell(100 * shift.change, "+.1f"),
        ]
        for shift in shifts
    ]
    return Section(
        name="Items",
        title=f"What does {launch.policy} show more and less of?",
        summary=summary or [f"No kind of item has a clearly different share than under {baseline_name}."],
        caption=(
            f"Shares of all impressions, under {baseline_name} and in the simulated sessions of the same users. These "
            "are the largest changes by popularity, and by any feature of --items."
        ),
        table=Table(["Items", baseline_name, launch.policy, "Change in points"], rows) if rows else None,
    )


def build_ab_test_section(findings: Findings) -> Section | None:
    launch = findings.launch
    if launch is None or not launch.ab_test:
        return None
    unit = findings.reward_unit
    source, size = next(iter(launch.ab_test.items()))
    duration = "" if size.days is None else f", which takes {format_days(size)} of all your traffic"
    summary = [
        f"To test {launch.policy} against {findings.baseline_name}, assign {size.users_per_arm:,} users at random to "
        f"each{duration}. If the true effect is {EFFECT_LABELS[source]}, {unit.format_change(size.effect)} "
        f"{unit.name}, the test detects it with a probability of {_format_power(size)}. If the true effect is smaller, "
        "it needs more users."
    ]
    rows = [
        [
            Cell(EFFECT_LABELS[source], unit.format_change(size.effect)),
            create_number_cell(size.users_per_arm, ","),
            Cell(MISSING_VALUE if size.days is None else format_days(size)),
            Cell(_format_power(size)),
        ]
        for source, size in launch.ab_test.items()
    ]
    traffic = size.traffic
    exposure = f"{traffic.units_per_user:,.1f} {unit.denominator}s each"
    if traffic.days is None:
        assumption = f"The log has no dates, so the duration is unknown. Users are assumed to have {exposure}."
    else:
        assumption = (
            f"The traffic is that of the training events: {traffic.users:,.0f} users in {traffic.days} "
            f"{_inflect_day(traffic.days)}, with {exposure}. Run the test for whole weeks to cover every weekday. A "
            "duration beyond that of the log assumes that new users keep arriving."
        )
    return Section(
        name="A/B test",
        title="How large must the A/B test be?",
        summary=summary,
        caption=(
            f"The test is two-sided at the {size.level:.0%} level, and compares {unit.name} with errors clustered by "
            f"user. {assumption} The variance between users is the log's, and for a simulated policy it is scaled by "
            "that of its sampled feedback."
        ),
        table=Table(["If the true effect is", "Users per arm", "Duration", "Power"], rows),
    )


def format_days(size: ABTestSize) -> str:
    return f"{'about ' if size.is_extrapolated else ''}{size.days:,} {_inflect_day(size.days)}"


def _inflect_day(count: int | None) -> str:
    return "day" if count == 1 else "days"


def _format_power(size: ABTestSize) -> str:
    return f"{size.power:.0%}" if size.power < 0.99 else "over 99%"
