"""Render a section's blocks for the page."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from trainmark.core.blocks import (
    MAX_LINES,
    BarChart,
    Chart,
    HeatMap,
    Line,
    LineChart,
    Point,
    StackedBars,
    Table,
    Text,
)
from trainmark.core.result import Host, host_of_each_rank
from trainmark.core.units import short_names
from trainmark.report.html import axes, charts
from trainmark.report.html.axes import Axis
from trainmark.report.html.heatmap import heat_map
from trainmark.report.html.markup import Content, figure, left_out, note, side_by_side, table, tag
from trainmark.report.html.prose_table import prose_table

_MAX_SENTENCES = 12


def render(blocks: Sequence[Text | Table | Chart], hosts: Sequence[Host]) -> Iterator[Content]:
    """Conclusions come first. Neighbouring charts share a grid, and neighbouring tables a row."""
    shown = (each for each in blocks if _layout(each) != "text_only")
    ordered = sorted(shown, key=lambda each: _layout(each) != "conclusion")
    for layout, group in itertools.groupby(ordered, _layout):
        parts = list(filter(None, (_block(each, hosts) for each in group)))
        if layout == "grid":
            yield side_by_side(parts)
        elif layout == "row" and len(parts) > 1:
            yield tag("div.flow", parts)
        elif layout == "plain":
            yield [parts[:_MAX_SENTENCES], left_out(len(parts), _MAX_SENTENCES)]
        else:
            yield parts


def _layout(block: Text | Table | Chart) -> str:
    if isinstance(block, Text):
        return block.kind
    if isinstance(block, Table):
        return "whole width" if block.has_prose or (block.caption and not block.title) else "row"
    is_wide = isinstance(block, StackedBars) or (isinstance(block, LineChart) and block.spans)
    return "whole width" if is_wide else "grid"


def _block(block: Text | Table | Chart, hosts: Sequence[Host]) -> Content:
    match block:
        case Text(kind="page_note"):
            return note(block.text)
        case Text():
            return [tag("p", block.text), tag("pre", "\n".join(block.code)) if block.code else None]
        case Table():
            return _table(block) if block.only != "text" and len(block.rows) > 1 else None
        case HeatMap():
            return heat_map(block) if block.rows else None
        case StackedBars():
            return _stacked_bars(block) if block.bars else None
    if not any(line.points for line in block.lines):
        return None
    return _line_chart(block) if isinstance(block, LineChart) else _bar_chart(block, hosts)


def _table(block: Table) -> Content:
    headings = [" ".join(each.split()) for each in block.rows[0]]
    if block.has_prose:
        return [prose_table(block), note(block.caption) if block.caption else None]
    rows = (
        [tag("strong", _cell(each)) if row[0] == block.total else _cell(each) for each in row]
        for row in block.rows[1:]
    )
    body = table([headings, *rows])
    if block.title:
        return tag(
            "div.listing", tag("h3", block.title), note(block.caption) if block.caption else None, body
        )
    return [body, note(block.caption) if block.caption else None]


def _cell(text: str) -> Content:
    """A second line is set in small print. On a phone, a margin goes below its value."""
    first, _, second = text.partition("\n")
    value, sign, margin = first.partition(" ±")
    return [
        value,
        tag("span.margin", sign, margin) if sign else None,
        tag("div.note", second) if second else None,
    ]


def _line_chart(chart: LineChart) -> Content:
    lines = [line._replace(points=sorted(line.points, key=lambda p: p.x)) for line in chart.lines]
    lines, caption = lines[:MAX_LINES], chart.caption
    if len(chart.lines) > MAX_LINES:
        caption = f"{caption} Only {MAX_LINES} of {len(chart.lines):,} lines are drawn.".lstrip()
    x = _x_axis(chart, sorted({p.x for line in lines for p in line.points} | {s.end for s in chart.spans}))
    guides = [*chart.guides, *_levels(chart, x)]
    y = axes.linear(charts.heights([*lines, *guides]), chart.y_unit, chart.y_title)
    return figure(chart.title, charts.lines(x, y, lines, guides, chart.spans), caption)


def _x_axis(chart: LineChart, values: list[float]) -> Axis:
    if chart.log_x and values[0] > 0:
        return axes.logarithmic(values, chart.x_unit, chart.x_title)
    if not chart.x_unit and values[0] > 0 and all(each == int(each) for each in values):
        return axes.marked_at(values, chart.x_title)
    return axes.linear(values, chart.x_unit, chart.x_title)


def _bar_chart(chart: BarChart, hosts: Sequence[Host]) -> Content:
    points, caption = [point for line in chart.lines for point in line.points], chart.caption
    if chart.names:
        x = axes.named(axes.counting(0, len(chart.names) - 1, chart.x_title), list(enumerate(chart.names)))
    else:
        x = axes.counting(
            int(min(each.x for each in points)), int(max(each.x for each in points)), chart.x_title
        )
        if chart.x_title == "rank" and 0 < x.high < sum(each.ranks for each in hosts):
            x, remark = _by_host(x, points, hosts, min if chart.names_lowest else max)
            caption = f"{caption} {remark}".strip()
    guides = _levels(chart, x)
    y = axes.linear([chart.y_reaches, *charts.heights([*chart.lines, *guides])], chart.y_unit)
    return figure(chart.title, charts.columns(x, y, chart.lines, guides), caption)


def _by_host(
    x: Axis, points: Sequence[Point], hosts: Sequence[Host], pick: Callable[..., Point]
) -> tuple[Axis, str]:
    """Name the hosts under their ranks' bars, and say which has the bar that `pick` chooses."""
    host_of = host_of_each_rank(hosts)
    ranks_of: dict[str, list[float]] = defaultdict(list)
    for each in sorted(points, key=lambda each: each.x):
        ranks_of[host_of[int(each.x)]].append(each.x)
    names, picked = list(ranks_of), int(pick(points, key=lambda each: each.y).x)
    if len(names) == 1:
        return x, f"All are on {names[0]}."
    middles = map(statistics.fmean, ranks_of.values())
    ticks = list(zip(middles, short_names(names, charts.LONGEST_NAME), strict=True))
    x = axes.named(replace(x, title="ranks, by host"), ticks, keeping=names.index(host_of[picked]))
    return x, f"Rank {picked} is on {host_of[picked]}."


def _stacked_bars(chart: StackedBars) -> Content:
    ends = (end for _, lengths in chart.bars for end in itertools.accumulate(lengths))
    x = axes.linear([chart.x_reaches, *ends], chart.x_unit, chart.x_title)
    return figure(chart.title, charts.bars(x, chart.bars, chart.parts), chart.caption)


def _levels(chart: LineChart | BarChart, x: Axis) -> list[Line]:
    return [Line(name, [Point(x.low, y), Point(x.high, y)]) for name, y in chart.levels.items()]
