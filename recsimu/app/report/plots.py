"""Plots as inline SVG. Each has the width of a phone screen, and the page arranges them in columns where it can."""

import io
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import cycle
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from recsimu.app.report.page import LegendEntry, Plot

TEXT_COLOR = "#1d2733"
GRID_COLOR = "#e3e8ee"
GRAY = "#5f6b7a"
BLUE = "#2563c9"
GREEN = "#12805c"
ORANGE = "#d9730d"
SERIES_COLORS = (BLUE, ORANGE, GREEN, "#8a4fc7", "#c2375a", "#1aa3b8", "#8c6d1f")
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": TEXT_COLOR, "linestyle": "--", "linewidth": 1}

# These lengths are in inches.
WIDTH = 3.7
HEIGHT = 2.5
LEFT_MARGIN = 0.66
RIGHT_MARGIN = 0.18
BOTTOM_MARGIN = 0.46
TOP_MARGIN = 0.08
X_LABEL_OFFSET = 0.26
Y_LABEL_OFFSET = 0.5
ROW_HEIGHT = 0.32
ROW_AXES_BASE_HEIGHT = 0.7
ROW_LABEL_PADDING = 0.2
CHARACTER_WIDTH = 0.075

POINTS_PER_INCH = 72
MAX_LABEL_LENGTH = 17

STYLE: Any = {
    # The browser renders the text, and a `$x$` in a user's label is not parsed as a formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": GRAY,
    "axes.labelcolor": GRAY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": GRID_COLOR,
    "xtick.color": GRAY,
    "ytick.color": GRAY,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "lines.markersize": 4.5,
}


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Create all plots inside this context. It ignores the user's matplotlib settings, and restores them on exit."""
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_axes(x_label: str, y_label: str = "", *, height: float = HEIGHT, left_margin: float = LEFT_MARGIN) -> Axes:
    """Return the axes of a new figure. Its margins are fixed, because an automatic layout draws each plot twice."""
    axes_width = WIDTH - left_margin - RIGHT_MARGIN
    axes_height = height - BOTTOM_MARGIN - TOP_MARGIN
    figure = Figure(figsize=(WIDTH, height))
    axes = figure.add_axes((left_margin / WIDTH, BOTTOM_MARGIN / height, axes_width / WIDTH, axes_height / height))
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.xaxis.set_label_coords(0.5, -X_LABEL_OFFSET / axes_height)
    axes.yaxis.set_label_coords(-Y_LABEL_OFFSET / axes_width, 0.5)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return axes


def create_row_axes(x_label: str, names: Sequence[str], max_label_length: int = MAX_LABEL_LENGTH) -> Axes:
    """Return axes with one row per name. Row 0 is at the top."""
    labels = [truncate_label(name, max_label_length) for name in names]
    axes = create_axes(
        x_label,
        height=ROW_AXES_BASE_HEIGHT + ROW_HEIGHT * len(names),
        left_margin=ROW_LABEL_PADDING + CHARACTER_WIDTH * max(map(len, labels)),
    )
    axes.set_yticks(range(len(names)), labels, color=TEXT_COLOR)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    axes.yaxis.grid(False)
    return axes


def truncate_label(label: str, max_length: int = MAX_LABEL_LENGTH) -> str:
    return label if len(label) <= max_length else f"{label[: max_length - 1]}…"


def draw_interval(axes: Axes, row_index: int, interval: Sequence[float], color: str) -> None:
    value, low, high = interval
    axes.plot([low, high], [row_index, row_index], color=color, linewidth=5, alpha=0.3, solid_capstyle="round")
    axes.plot(value, row_index, "o", color=color, markersize=7)


def format_as_percent(axis: Axis) -> None:
    axis.set_major_formatter(lambda fraction, _: f"{100 * fraction:.4g}%")


def plot_intervals(
    title: str, x_label: str, intervals: Mapping[str, Sequence[float]], reference: tuple[str, float] | None = None
) -> Plot:
    """Plot one row per (value, low, high) interval, and a vertical line at the (label, value) of `reference`."""
    axes = create_row_axes(x_label, list(intervals))
    legend = [LegendEntry("estimate and 95% interval", BLUE)]
    if reference is not None:
        reference_label, reference_value = reference
        axes.axvline(reference_value, **REFERENCE_LINE_STYLE)
        legend.append(LegendEntry(reference_label, TEXT_COLOR, "dash"))
    for row_index, interval in enumerate(intervals.values()):
        draw_interval(axes, row_index, interval, BLUE)
    return render_plot(title, axes, legend)


def plot_reliability(title: str, curves: Mapping[str, Sequence[tuple[float, float]]]) -> Plot:
    """Plot a reliability diagram. Each curve is a sequence of (predicted probability, observed frequency) points."""
    axes = create_axes("predicted probability", "observed frequency")
    all_points = np.concatenate(list(curves.values()))
    limits = [all_points.min(), all_points.max()]
    axes.plot(limits, limits, **REFERENCE_LINE_STYLE)
    legend = []
    for (label, points), color in zip(curves.items(), cycle(SERIES_COLORS)):
        axes.plot(*np.transpose(points), "o-" if len(curves) == 1 else ".-", color=color)
        legend.append(LegendEntry(label, color))
    format_as_percent(axes.xaxis)
    format_as_percent(axes.yaxis)
    return render_plot(title, axes, [*legend, LegendEntry("perfect calibration", TEXT_COLOR, "dash")])


def render_plot(title: str, axes: Axes, legend: Sequence[LegendEntry] = ()) -> Plot:
    """Convert the figure of `axes` to inline SVG. `title` must be unique within its page."""
    figure: Any = axes.figure
    buffer = io.StringIO()
    # An id must be unique within a page. The salt separates the ids that are referenced, and the others are removed.
    with matplotlib.rc_context({"svg.hashsalt": title}):
        empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(buffer, format="svg", transparent=True, metadata=empty_metadata)
    # The XML prolog, the opening tag and the global style precede the first `</defs>`.
    _, svg_body = buffer.getvalue().split("</defs>", 1)
    svg_body = re.sub(r'<g id="[^"]*"', "<g", svg_body)
    width, height = figure.get_size_inches() * POINTS_PER_INCH
    opening_tag = Markup('<svg role="img" aria-label="{}" viewBox="0 0 {:g} {:g}">').format(title, width, height)
    return Plot(title=title, svg=opening_tag + Markup(svg_body), legend=list(legend))
