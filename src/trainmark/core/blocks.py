"""The blocks that a benchmark's view yields. They are data, and each report renders them in its own way.

The page renders them all. The terminal and Markdown render all but the charts.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from trainmark.core.result import Interval, Metric

MAX_LINES = 4
"""The most lines that a chart can tell apart."""


@dataclass(frozen=True)
class Heading:
    """Begins a section of the page. Benchmarks that give the same title share the section."""

    title: str
    measures: Literal["compute", "network"] | None = None
    """The page flags the section if this was emulated, or ran between CPUs."""
    leads: bool = False
    """The section follows the verdict directly."""


@dataclass(frozen=True)
class Setup:
    """Facts for the line that says what ran, such as the size of the gradients."""

    facts: Sequence[str]


@dataclass(frozen=True)
class Headline:
    """A few words beside the verdict."""

    text: str


@dataclass(frozen=True)
class Row:
    """A row of the scorecard. A title that begins with a space marks a detail of the row above."""

    title: str
    cells: Mapping[int, str] = field(default_factory=dict)
    """The text for each world size."""
    check: str | None = None
    """The name of the check whose target and verdict end the row."""
    leads: bool = False
    """It goes to the top. If several benchmarks give a row of this title, only the first one's is shown."""


@dataclass(frozen=True)
class Text:
    text: str
    code: Sequence[str] = ()
    """Lines of code to paste, which follow the text."""
    kind: Literal["plain", "conclusion", "page_note", "text_only"] = "plain"
    """A conclusion leads its section on the page. Only the page shows a note, in small print.

    The page leaves out `text_only`.
    """


class Detail(NamedTuple):
    """What the page shows below a table's row, across its whole width."""

    lines: Sequence[str]
    folded_title: str = ""
    folded_lines: Sequence[str] = ()


@dataclass(frozen=True)
class Table:
    rows: Sequence[Sequence[str]]
    """The first row holds the headings, and the first column the names of the rows."""
    total: str | None = None
    """The name of a row to stress."""
    only: Literal["page", "text"] | None = None
    """Shows it only on the page, or only where there are no charts."""
    title: str = ""
    """A table with a title is a long listing. The page puts it after the charts; Markdown leaves it out."""
    caption: str = ""
    has_prose: bool = False
    """Its cells hold words, which are set to the left and may wrap."""
    details: Sequence[Detail] = ()
    """If it has prose, one for each row after the headings."""


class Point(NamedTuple):
    x: float
    y: float
    interval: Interval | None = None


class Line(NamedTuple):
    name: str
    points: Sequence[Point]
    pattern: int | None = None
    """In a bar chart, which of the nine fill patterns it has, if not the next one."""


class Span(NamedTuple):
    """A stretch of a chart's horizontal axis."""

    kind: str
    """Spans of one kind share a shade, and the legend names it. Without a kind, only the start is marked."""
    start: float
    end: float
    name: str = ""
    """It is written at the start, if there is room."""


@dataclass(frozen=True)
class LineChart:
    title: str
    lines: Sequence[Line]
    x_title: str
    y_unit: str
    """A metric's unit."""
    x_unit: str = ""
    """Without a unit, the axis has a tick at each point."""
    y_title: str = ""
    log_x: bool = False
    guides: Sequence[Line] = ()
    """Broken lines to compare with, such as the ideal."""
    levels: Mapping[str, float] = field(default_factory=dict)
    """Horizontal guides by their names, such as a target."""
    caption: str = ""
    spans: Sequence[Span] = ()
    """A chart with spans takes the whole width of the page."""


@dataclass(frozen=True)
class BarChart:
    """A bar for each point. The x of a point is a whole number, such as a rank or an index into `names`.

    If `x_title` is "rank", the page names the ranks' hosts.
    """

    title: str
    lines: Sequence[Line]
    x_title: str
    y_unit: str
    names: Sequence[str] = ()
    levels: Mapping[str, float] = field(default_factory=dict)
    y_reaches: float = 0.0
    """The axis extends at least to this value."""
    caption: str = ""
    names_lowest: bool = False
    """Of ranks, the page names the host of the lowest bar, and not of the highest."""


@dataclass(frozen=True)
class StackedBars:
    """Horizontal bars, each of which has a length for each of `parts`."""

    title: str
    bars: Sequence[tuple[str, Sequence[float]]]
    parts: Sequence[str]
    """The legend leaves out an empty name. Charts can so keep each part's pattern, whichever they lack."""
    x_title: str
    x_unit: str
    x_reaches: float = 0.0
    caption: str = ""


@dataclass(frozen=True)
class HeatMap:
    """A rate or a time from each of `names` to each, shaded by how much slower it is than is usual."""

    title: str
    names: Sequence[str]
    rows: Sequence[Sequence[float | None]]
    unit: Literal["bytes/s", "seconds"]


Chart = LineChart | BarChart | StackedBars | HeatMap
Block = Heading | Setup | Headline | Row | Text | Table | Chart


def points(metrics: Iterable[Metric], label: str) -> list[Point]:
    """A point for each metric, with this label as its x."""
    return [Point(float(each.labels[label]), each.value, each.ci95) for each in metrics]
