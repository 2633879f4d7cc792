"""Blocks that the views of several benchmarks are made of."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

from trainmark.core.blocks import BarChart, Line, LineChart, Point, Row, points
from trainmark.core.result import Metric, MetricDef, Result
from trainmark.core.units import format_number, format_value

INTERVALS = "Whiskers are 95% intervals."
SCALING_SECTION, RANKS_SECTION = "Scaling and load", "Ranks"


def show_value(metric: Metric) -> str:
    return format_value(metric.value, metric.unit)


def show_rate(metric: Metric) -> str:
    return f"{format_number(metric.value / 1e6)} M" if metric.value >= 1e6 else format_number(metric.value)


def cells(metrics: Iterable[Metric], show: Callable[[Metric], str] = show_value) -> dict[int, str]:
    """A cell of the scorecard for each world size. Where a size has several values, the largest is shown."""
    ascending = sorted(metrics, key=lambda each: each.value)
    return {int(each.labels["ranks"]): show(each) for each in ascending}


def row(
    result: Result, metric: MetricDef, show: Callable[[Metric], str] = show_value, title: str = ""
) -> Row:
    return Row(title or metric.title, cells(result.select(metric.name), show))


def target_rows(result: Result, metric: MetricDef) -> Iterator[Row]:
    """Yield the row of a metric that has a target, and the row of its intervals."""
    metrics = result.select(metric.name)
    yield Row(metric.title, cells(metrics), check=metric.name)
    yield Row("  95% interval", cells((each for each in metrics if each.ci95), show_margin))


def show_margin(metric: Metric) -> str:
    return f"±{(metric.ci95[1] - metric.ci95[0]) / 2:.1%}" if metric.ci95 else ""


def target_chart(result: Result, metric: MetricDef) -> LineChart:
    """Chart a metric by world size, with its target."""
    side = "at least" if metric.better == "higher" else "at most"
    limits = [each.target for each in result.checks if each.name == metric.name and each.target is not None]
    shown = (
        f"{each * 100:g}%" if metric.unit == "fraction" else format_value(each, metric.unit)
        for each in limits
    )
    levels = {f"target: {side} {text}": limit for text, limit in zip(shown, limits, strict=True)}
    line = Line("measured", points(result.select(metric.name), "ranks"))
    title = metric.title or metric.name
    return LineChart(title, [line], "ranks", metric.unit, log_x=True, levels=levels, caption=INTERVALS)


def rank_chart(
    title: str, by_rank: Sequence[Point], unit: str, caption: str = "", *, lowest: bool = False
) -> BarChart:
    """A bar for each rank. The caption names the highest, or else the lowest."""
    pick, median = min if lowest else max, statistics.median(each.y for each in by_rank)
    if len(by_rank) > 1:
        worst = pick(by_rank, key=lambda each: each.y)
        caption += (
            f" The {'lowest' if lowest else 'highest'} is {format_value(worst.y, unit)}, on rank "
            f"{worst.x:.0f}; the median is {format_value(median, unit)}."
        )
    return BarChart(title, [Line("", by_rank)], "rank", unit, caption=caption.lstrip(), names_lowest=lowest)


def rank_charts(title: str, by_rank: Sequence[Point], unit: str, caption: str) -> Iterator[BarChart]:
    """Yield that chart only if there are several ranks."""
    if len(by_rank) > 1:
        yield rank_chart(title, by_rank, unit, caption)
