"""The structure of a page, and its rendering. The template escapes every field except `Plot.svg`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

MISSING_VALUE = "–"
MAX_SHORT_LABEL_LENGTH = 8

type FeedbackStyle = Literal["negative", "neutral", "positive", "highest"]
type HeaderStyle = Literal["recommendation", "neutral", "warning"]


@dataclass(frozen=True)
class LegendEntry:
    label: str
    color: str
    marker: Literal["dot", "ring", "diamond", "line", "dash", "band"] = "dot"


@dataclass(frozen=True)
class Plot:
    title: str
    svg: Markup
    legend: list[LegendEntry] = field(default_factory=list)


@dataclass(frozen=True)
class Cell:
    text: str
    annotation: str = ""
    """A second line in small type, such as an interval."""
    css_class: str = ""
    column_span: int = 1


@dataclass(frozen=True)
class Table:
    headers: list[str]
    rows: list[list[Cell]]
    """The first cell of a row is its header."""
    is_wide: bool = False
    """Whether the table takes the full width of the page, below the plots."""
    collapsed_label: str = ""
    """If it is set, the table is collapsed under this label."""


@dataclass(frozen=True)
class SessionEvent:
    item: str
    feedback: str
    style: FeedbackStyle


@dataclass(frozen=True)
class Session:
    steps: list[list[SessionEvent]]
    description: str

    @property
    def has_long_labels(self) -> bool:
        """Item titles need wider cells than short ids."""
        labels = (label for step in self.steps for event in step for label in (event.item, event.feedback))
        return any(len(label) > MAX_SHORT_LABEL_LENGTH for label in labels)


@dataclass(frozen=True, kw_only=True)
class Section:
    name: str
    """The entry in the table of contents, from which the anchor is derived."""
    title: str
    summary: list[str]
    """Paragraphs that state the results."""
    caption: str = ""
    """How the results were computed, and how to read them."""
    plots: list[Plot] = field(default_factory=list)
    table: Table | None = None
    sessions: dict[str, list[Session]] = field(default_factory=dict)
    """Sample sessions, by policy."""
    list_items: list[str] = field(default_factory=list)

    @property
    def anchor(self) -> str:
        return self.name.lower().replace(" ", "-").replace("/", "")


@dataclass(frozen=True)
class KeyFigure:
    label: str
    value: str
    annotation: str


@dataclass(frozen=True, kw_only=True)
class Page:
    title: str
    headline: str
    header_style: HeaderStyle = "neutral"
    header_label: str = ""
    """Shown beside the title, so that the color of the header is not the only sign of its style."""
    basis: str = ""
    """What the headline rests on. It precedes the headline."""
    key_figures: list[KeyFigure] = field(default_factory=list)
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    sections: list[Section]
    footer: str


def render_page(page: Page) -> str:
    environment = Environment(
        loader=PackageLoader("recsimu.app.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("report.html").render(page=page)


def format_number(value: float | None, format_spec: str = ".3f") -> str:
    """Return `MISSING_VALUE` for None and for NaN."""
    return MISSING_VALUE if value is None or math.isnan(value) else format(value, format_spec)


def create_number_cell(value: float | None, format_spec: str = ".3f") -> Cell:
    return Cell(format_number(value, format_spec))


def create_interval_cell(interval: Iterable[float], format_spec: str = ".3f") -> Cell:
    """`interval` holds a value, its lower bound and its upper bound."""
    value, low, high = (format_number(number, format_spec) for number in interval)
    return Cell(value, annotation="" if low == MISSING_VALUE else f"{low} to {high}")


def join_names(names: Iterable[str]) -> str:
    """Return "a, b and c". `names` must not be empty."""
    *leading_names, last_name = names
    return f"{', '.join(leading_names)} and {last_name}" if leading_names else last_name
