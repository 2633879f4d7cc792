"""Charts as inline SVG.

Horizontal positions are percentages and vertical ones are pixels, so a chart takes any width while its text
keeps its size. Series differ in shape or pattern as well as in colour.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from trainmark.core.blocks import Line, Point, Span
from trainmark.report.html.axes import Axis
from trainmark.report.html.markup import Content, Html, tag

Key = tuple[Content, str]
"""An entry of a legend: a sample of the mark, and its name."""

LONGEST_NAME = 15
"""The most characters of a host's name on an axis, which is enough for an IPv4 address."""

_HEIGHT = 170
_CHARACTER_WIDTH = 8
_MAX_MARKERS = 40
_MAX_BARS = 64
_BAR_WIDTH = 0.72
_SPAN_PATTERNS = (1, 2, 3)
_SPAN_NAME_ROOM = 0.2
_MARKERS = ("M-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0", "M-4-4h8v8h-8z", "M0-5l5 9h-10z", "M0-5l5 5-5 5-5-5z")
_HATCHES = (
    "",
    "M-1 1l2-2M0 6l6-6M5 7l2-2",
    "M2 2h2v2h-2z",
    "M0 3h6",
    "",
    "",
    "M-1 5l2 2M0 0l6 6M5-1l2 2",
    "M3 0v6",
    "M0 3h6M3 0v6",
)


def patterns() -> Html:
    """Define the fill patterns, once for all the bars of a page."""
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
    """Return every value that the vertical axis must include."""
    return [y for line in lines for each in line.points for y in (each.y, *(each.interval or ()))]


def lines(
    x: Axis, y: Axis, series: Sequence[Line], guides: Sequence[Line] = (), spans: Sequence[Span] = ()
) -> Html:
    """A guide, such as a target, is a broken line without markers."""
    marks, span_keys = _spans(x, spans)
    marks += [_path(x, y, each.points, f"guide.g{index}") for index, each in enumerate(guides)]
    keys: list[Key] = []
    for index, line in enumerate(series):
        few = len(line.points) <= _MAX_MARKERS
        marks.append(_path(x, y, line.points, f"line.s{index}" + ("" if few else f".d{index}")))
        for point in line.points if few else ():
            marks.append(_whisker(x, y, point))
            marks.append(tag("svg", _marker(index), x=_left(x, point.x), y=_top(y, point.y)))
        stroke = tag(f"path.line.s{index}" + ("" if few else f".d{index}"), d="M0 6h24")
        keys.append(([stroke, tag("svg", _marker(index), x=12, y=6) if few else None], line.name))
    return _frame(x, y, marks, [*keys, *_guide_keys(guides), *span_keys])


def _spans(x: Axis, spans: Sequence[Span]) -> tuple[list[Content], list[Key]]:
    """A bar's outline keeps even the shortest span visible."""
    kinds = dict.fromkeys(each.kind for each in spans if each.kind)
    shades = dict(zip(kinds, itertools.cycle(_SPAN_PATTERNS)))
    marks: list[Content] = []
    free_from = -math.inf
    for kind, start, end, name in sorted(spans, key=lambda each: each.start):
        if kind:
            marks.append(tag("g", _rect(x, start, end, 0, _HEIGHT, shades[kind]), opacity=0.45))
        else:
            marks.append(tag("line.axis", x1=_left(x, start), x2=_left(x, start), y1=-10, y2=_HEIGHT))
        if name and free_from <= x.share(start) <= 1 - _SPAN_NAME_ROOM / 2:
            marks.append(tag("text", name, x=_left(x, start), dx=4, y=-2))
            free_from = x.share(start) + _SPAN_NAME_ROOM
    return marks, [(tag("g", _swatch(shade), opacity=0.45), kind) for kind, shade in shades.items()]


def columns(x: Axis, y: Axis, series: Sequence[Line], guides: Sequence[Line] = ()) -> Html:
    """Draw a bar from zero for each point. Bars with the same x stand side by side."""
    too_many = len(series) == 1 and len(series[0].points) > _MAX_BARS
    marks, keys = _grouped_columns(x, y, series[0]) if too_many else _single_columns(x, y, series)
    marks += [_path(x, y, each.points, f"guide.g{index}") for index, each in enumerate(guides)]
    return _frame(x, y, marks, [*keys, *_guide_keys(guides)])


def _single_columns(x: Axis, y: Axis, series: Sequence[Line]) -> tuple[list[Content], list[Key]]:
    sharing, drawn = Counter(point.x for line in series for point in line.points), Counter[float]()
    marks: list[Content] = []
    keys: list[Key] = []
    for index, line in enumerate(series):
        pattern = index if line.pattern is None else line.pattern
        for point in line.points:
            width = _BAR_WIDTH / sharing[point.x]
            left = point.x - _BAR_WIDTH / 2 + drawn[point.x] * width
            marks.append(_column(x, y, left, left + width, point.y, pattern))
            marks.append(_whisker(x, y, point._replace(x=left + width / 2)))
            drawn[point.x] += 1
        if line.points:
            keys.append((_swatch(pattern), line.name))
    return marks, keys


def _grouped_columns(x: Axis, y: Axis, line: Line) -> tuple[list[Content], list[Key]]:
    """Neighbours share a bar that shows their extremes, since a mean would hide the one that matters."""
    points, size = sorted(line.points, key=lambda each: each.x), math.ceil(len(line.points) / _MAX_BARS)
    groups = (points[first : first + size] for first in range(0, len(points), size))
    marks: list[Content] = [
        _column(x, y, group[0].x - 0.5, group[-1].x + 0.5, pick(each.y for each in group), pattern)
        for group in groups
        for pick, pattern in ((max, 4), (min, 5))
    ]
    return marks, [(_swatch(4), f"highest of {size} neighbours"), (_swatch(5), "lowest")]


def bars(x: Axis, rows: Sequence[tuple[str, Sequence[float]]], parts: Sequence[str]) -> Html:
    """Draw horizontal bars, each under its title. A row has a length for each of `parts`."""
    height = 44 * len(rows)
    marks: list[Content] = []
    for index, (title, lengths) in enumerate(rows):
        marks.append(tag("text.title", title, x=0, y=44 * index + 13))
        for part, (start, end) in enumerate(itertools.pairwise(itertools.accumulate(lengths, initial=0.0))):
            marks.append(_rect(x, start, end, 44 * index + 19, 20, part) if end != start else None)
    svg = tag("svg", _x_axis(x, height), marks, width="100%", height=height + 40, role="img")
    return tag("div.chart.flat", svg, legend([(_swatch(index), name) for index, name in enumerate(parts)]))


def legend(keys: Sequence[Key]) -> Html | None:
    items = [tag("li", tag("svg", mark, width=24, height=12), name) for mark, name in keys if name]
    return tag("ul.legend", items) if items else None


def name_room(names: Iterable[str]) -> int:
    """The pixels that the longest of these names needs beside an axis."""
    return 10 + _CHARACTER_WIDTH * max(map(len, names))


def _frame(x: Axis, y: Axis, marks: Content, keys: Sequence[Key]) -> Html:
    grid = [
        [
            tag("line.rule", x1=0, x2="100%", y1=_top(y, value), y2=_top(y, value)),
            tag("text", text, x=-7, y=_top(y, value), dy=4, text_anchor="end"),
        ]
        for value, text in y.ticks
    ]
    svg = tag("svg", grid, _x_axis(x, _HEIGHT), marks, width="100%", height=_HEIGHT + 23 + _tick_height(x))
    plot = tag("div.chart", svg, role="img", aria_label=f"{y.title} by {x.title}")
    return tag("div", tag("p.unit", y.title), plot, legend(keys))


def _x_axis(x: Axis, top: int) -> Iterator[Html]:
    yield tag("line.axis", x1=0, x2="100%", y1=top, y2=top)
    for value, text in x.ticks:
        yield tag("line.axis", x1=_left(x, value), x2=_left(x, value), y1=top, y2=top + 4)
        if x.upright:
            label = tag("text", text, x=-7, dy=4, text_anchor="end", transform="rotate(-90)")
            yield tag("svg", label, x=_left(x, value), y=top)
        else:
            yield tag("text", text, x=_left(x, value), y=top + 17, text_anchor="middle")
    yield tag("text", x.title, x="50%", y=top + 17 + _tick_height(x), text_anchor="middle")


def _tick_height(x: Axis) -> int:
    return name_room(text for _, text in x.ticks) if x.upright else 17


def _path(x: Axis, y: Axis, points: Sequence[Point], classes: str) -> Html:
    corners = " ".join(f"{x.share(each.x) * 1000:.1f},{_top(y, each.y)}" for each in points)
    line, box = tag(f"polyline.{classes}", points=corners), f"0 0 1000 {_HEIGHT}"
    return tag("svg", line, viewBox=box, preserveAspectRatio="none", width="100%", height=_HEIGHT)


def _whisker(x: Axis, y: Axis, point: Point) -> Html | None:
    if not point.interval:
        return None
    low, high = (_top(y, each) for each in point.interval)
    return tag("svg", tag("path.whisker", d=f"M-6 {low}h12m-6 0V{high}m-6 0h12"), x=_left(x, point.x))


def _column(x: Axis, y: Axis, start: float, end: float, value: float, pattern: int) -> Html:
    top, bottom = sorted((_top(y, value), _top(y, 0)))
    return _rect(x, start, end, top, round(bottom - top, 1), pattern)


def _rect(x: Axis, start: float, end: float, top: float, height: float, pattern: int) -> Html:
    left, width = _left(x, min(start, end)), f"{abs(x.share(end) - x.share(start)):.2%}"
    return tag(
        "rect.bar", x=left, y=top, width=width, height=height, fill=f"url(#p{pattern % len(_HATCHES)})"
    )


def _marker(index: int) -> Html:
    return tag(f"path.marker.s{index}", d=_MARKERS[index])


def _swatch(pattern: int) -> Html:
    return tag("rect.bar", width=24, height=12, fill=f"url(#p{pattern % len(_HATCHES)})")


def _guide_keys(guides: Sequence[Line]) -> list[Key]:
    return [(tag(f"path.guide.g{index}", d="M0 6h24"), each.name) for index, each in enumerate(guides)]


def _left(x: Axis, value: float) -> str:
    return f"{x.share(value):.2%}"


def _top(y: Axis, value: float) -> float:
    return round(_HEIGHT * (1 - y.share(value)), 1)
