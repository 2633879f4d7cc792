"""Charts as inline SVG.

Across, positions are percentages, and down they are pixels, so a chart takes any width while its text keeps
its size. Series differ in shape or pattern as well as in colour.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainmark.core.result import Interval
from trainmark.report.html import axes
from trainmark.report.html.axes import Axis
from trainmark.report.html.markup import Content, Html, tag

STYLES = 4
"""How many lines a chart can tell apart."""

_HEIGHT = 170
_MAX_MARKERS = 40
_MAX_BARS = 64
_MARKERS = ("M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0", "M-4-4h8v8h-8z", "M0-5l5 9h-10z", "M0-5l5 5-5 5-5-5z")
_HATCHES = ("", "M-1 1l2-2M0 6l6-6M5 7l2-2", "M2 2h2v2h-2z", "M0 3h6", "", "")


class Point(NamedTuple):
    x: float
    y: float
    interval: Interval | None = None


class Line(NamedTuple):
    name: str
    points: Sequence[Point]


class Piece(NamedTuple):
    """Of a bar: it runs from `start` to `end`, in one of the patterns."""

    start: float
    end: float
    pattern: int


def patterns() -> Html:
    """Once in a page, for all its bars."""
    tiles = (
        tag(
            f"pattern.p{index}",
            tag("rect", width=6, height=6),
            tag("path", d=hatch) if hatch else None,
            id=f"p{index}",
            width=6,
            height=6,
            patternUnits="userSpaceOnUse",
        )
        for index, hatch in enumerate(_HATCHES)
    )
    return tag("svg.defs", tag("defs", tiles), aria_hidden="true")


def heights(lines: Sequence[Line]) -> list[float]:
    """All that the vertical axis has to hold."""
    return [y for line in lines for each in line.points for y in (each.y, *(each.interval or ()))]


def lines(x: Axis, y: Axis, series: Sequence[Line], guides: Sequence[Line] = ()) -> Html:
    """A guide, such as a target, is a broken line without markers."""
    marks: list[Content] = [_path(x, y, each.points, f"guide.g{index}") for index, each in enumerate(guides)]
    keys: list[tuple[Content, str]] = []
    for index, line in enumerate(series):
        few = len(line.points) <= _MAX_MARKERS
        marks.append(_path(x, y, line.points, f"line.s{index}" + ("" if few else f".d{index}")))
        for point in line.points if few else ():
            marks.append(_whisker(x, y, point))
            marks.append(tag("svg", _marker(index), x=_across(x, point.x), y=_down(y, point.y)))
        stroke = tag(f"path.line.s{index}" + ("" if few else f".d{index}"), d="M0 6h24")
        keys.append(([stroke, tag("svg", _marker(index), x=12, y=6) if few else None], line.name))
    return _frame(x, y, marks, [*keys, *_guide_keys(guides)])


def level(x: Axis, name: str, value: float) -> Line:
    return Line(name, [Point(x.low, value), Point(x.high, value)])


def columns(x: Axis, y: Axis, series: Mapping[int, Line], guides: Sequence[Line] = ()) -> Html:
    """A bar from zero for each point. The series are by their pattern."""
    marks: list[Content] = [
        [_column(x, y, point.x - 0.36, point.x + 0.36, point.y, pattern), _whisker(x, y, point)]
        for pattern, line in series.items()
        for point in line.points
    ]
    marks += [_path(x, y, each.points, f"guide.g{index}") for index, each in enumerate(guides)]
    keys = [(_swatch(pattern), line.name) for pattern, line in series.items() if line.points]
    return _frame(x, y, marks, [*keys, *_guide_keys(guides)])


def by_rank(points: Sequence[Point], unit: str) -> Html:
    """Many ranks share a bar, which shows their extremes: a mean would hide the one that matters."""
    ranked = sorted(points)
    x = axes.counting(int(ranked[0].x), int(ranked[-1].x), "rank")
    if len(ranked) <= _MAX_BARS:
        return columns(x, axes.linear(heights([Line("", ranked)]), unit), {0: Line("", ranked)})
    y, size = axes.linear((each.y for each in ranked), unit), math.ceil(len(ranked) / _MAX_BARS)
    groups = (ranked[first : first + size] for first in range(0, len(ranked), size))
    marks = [
        _column(x, y, group[0].x - 0.5, group[-1].x + 0.5, pick(each.y for each in group), pattern)
        for group in groups
        for pick, pattern in ((max, 4), (min, 5))
    ]
    return _frame(x, y, marks, [(_swatch(4), f"highest of {size} neighbours"), (_swatch(5), "lowest")])


def bars(x: Axis, rows: Sequence[tuple[str, Sequence[Piece]]], names: Mapping[int, str]) -> Html:
    """Bars that lie on their side, each under its title. `names` are those of the patterns."""
    height = 44 * len(rows)
    marks: list[Content] = []
    for index, (title, pieces) in enumerate(rows):
        marks.append(tag("text.title", title, x=0, y=44 * index + 13))
        marks += [
            _rect(x, each.start, each.end, 44 * index + 19, 20, each.pattern)
            for each in pieces
            if each.end != each.start
        ]
    picture = tag("svg", _marks_across(x, height), marks, width="100%", height=height + 40, role="img")
    return tag("div.chart.flat", picture, legend([(_swatch(each), name) for each, name in names.items()]))


def in_turn(lengths: Sequence[float], start: float = 0.0) -> list[Piece]:
    """One piece after another, in the order of the patterns."""
    ends = itertools.pairwise(itertools.accumulate(lengths, initial=start))
    return [Piece(first, last, pattern) for pattern, (first, last) in enumerate(ends)]


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    """The means of neighbours."""
    size = math.ceil(len(points) / most) or 1
    groups = (points[first : first + size] for first in range(0, len(points), size))
    return [Point(group[-1].x, sum(each.y for each in group) / len(group)) for group in groups]


def legend(keys: Sequence[tuple[Content, str]]) -> Html | None:
    items = [tag("li", tag("svg", mark, width=24, height=12), name) for mark, name in keys if name]
    return tag("ul.legend", items) if items else None


def _frame(x: Axis, y: Axis, marks: Content, keys: Sequence[tuple[Content, str]]) -> Html:
    grid = [
        [
            tag("line.rule", x1=0, x2="100%", y1=_down(y, value), y2=_down(y, value)),
            tag("text", text, x=-7, y=_down(y, value), dy=4, text_anchor="end"),
        ]
        for value, text in y.ticks
    ]
    picture = tag("svg", grid, _marks_across(x, _HEIGHT), marks, width="100%", height=_HEIGHT + 40)
    plot = tag("div.chart", picture, role="img", aria_label=f"{y.title} by {x.title}")
    return tag("div", tag("p.unit", y.title), plot, legend(keys))


def _marks_across(x: Axis, top: int) -> Iterator[Html]:
    yield tag("line.axis", x1=0, x2="100%", y1=top, y2=top)
    for value, text in x.ticks:
        yield tag("line.axis", x1=_across(x, value), x2=_across(x, value), y1=top, y2=top + 4)
        yield tag("text", text, x=_across(x, value), y=top + 17, text_anchor="middle")
    yield tag("text", x.title, x="50%", y=top + 34, text_anchor="middle")


def _path(x: Axis, y: Axis, points: Sequence[Point], classes: str) -> Html:
    corners = " ".join(f"{x.share(each.x) * 1000:.1f},{_down(y, each.y)}" for each in points)
    line, box = tag(f"polyline.{classes}", points=corners), f"0 0 1000 {_HEIGHT}"
    return tag("svg", line, viewBox=box, preserveAspectRatio="none", width="100%", height=_HEIGHT)


def _whisker(x: Axis, y: Axis, point: Point) -> Html | None:
    if not point.interval:
        return None
    low, high = (_down(y, each) for each in point.interval)
    return tag("svg", tag("path.whisker", d=f"M-6 {low}h12m-6 0V{high}m-6 0h12"), x=_across(x, point.x))


def _column(x: Axis, y: Axis, start: float, end: float, value: float, pattern: int) -> Html:
    top, bottom = sorted((_down(y, value), _down(y, 0)))
    return _rect(x, start, end, top, round(bottom - top, 1), pattern)


def _rect(x: Axis, start: float, end: float, top: float, height: float, pattern: int) -> Html:
    left, width = _across(x, min(start, end)), f"{abs(x.share(end) - x.share(start)):.2%}"
    return tag("rect.bar", x=left, y=top, width=width, height=height, fill=f"url(#p{pattern})")


def _marker(index: int) -> Html:
    return tag(f"path.marker.s{index}", d=_MARKERS[index])


def _swatch(pattern: int) -> Html:
    return tag("rect.bar", width=24, height=12, fill=f"url(#p{pattern})")


def _guide_keys(guides: Sequence[Line]) -> list[tuple[Content, str]]:
    return [(tag(f"path.guide.g{index}", d="M0 6h24"), each.name) for index, each in enumerate(guides)]


def _across(x: Axis, value: float) -> str:
    return f"{x.share(value):.2%}"


def _down(y: Axis, value: float) -> float:
    return round(_HEIGHT * (1 - y.share(value)), 1)
