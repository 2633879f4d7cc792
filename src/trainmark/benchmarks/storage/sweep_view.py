"""What reports show of a sweep: a row for each point, and charts against each swept key."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from trainmark.core.blocks import MAX_LINES, BarChart, Block, Chart, Headline, Line, LineChart, Point, Table
from trainmark.core.keys import TIME_KEYS
from trainmark.core.result import Labels, Metric, Result
from trainmark.core.units import format_number, format_rate, format_value, plural

PHASES = {"train": "Reading", "save": "Saving", "load": "Loading"}

Value = int | float | str
Place = tuple[Value, ...]
"""A point's value of each swept key."""

_LOGARITHMIC_FROM = 4


class _Figure(NamedTuple):
    heading: str
    metric: str
    chart: str = ""
    statistic: str = ""


_OF_READING = (
    _Figure("Rate", "read_bandwidth", "Read bandwidth"),
    _Figure("Samples/s", "throughput", "Samples a second"),
    _Figure("Reads/s", "request_rate", "Reads a second"),
    _Figure("Median", "read_latency", "Median read latency", "median"),
    _Figure("p99", "read_latency", "p99 read latency", "p99"),
    _Figure("Cached", "cached_fraction"),
    _Figure("Utilization", "accelerator_utilization", "Utilization"),
)
_OF_CHECKPOINTS = (
    _Figure("Rate", "checkpoint_bandwidth", "Bandwidth of {}"),
    _Figure("Size", "checkpoint_bytes"),
    _Figure("Mean time", "checkpoint_time", "Time of {}"),
    _Figure("Cached", "cached_fraction"),
)


def swept(result: Result) -> dict[str, list[Value]]:
    """The values of each swept key. It is empty if the run was no sweep."""
    values: Any = result.settings.get("sweep") or {}
    return dict(values)


def is_numeric(values: Sequence[Value]) -> bool:
    return not any(isinstance(each, str) for each in values)


def show_swept(key: str, value: Value) -> str:
    unit = _unit_of(key)
    return format_value(value, unit) if unit and not isinstance(value, str) else str(value)


def show_point(labels: Labels) -> str:
    return ", ".join(f"{key}={show_swept(key, value)}" for key, value in labels.items())


def _unit_of(key: str) -> str:
    if "_bytes" in key or key.endswith(("transfer_size", "buffer_size", "part_size", "chunk_size")):
        return "bytes"
    return "seconds" if key.removesuffix(".mean") in TIME_KEYS else ""


def blocks(result: Result) -> Iterator[Block]:
    axes, tables, headline = swept(result), [], ""
    for phase, title in PHASES.items():
        columns = {
            figure: own
            for figure in (_OF_READING if phase == "train" else _OF_CHECKPOINTS)
            if (own := _by_place(result, figure, phase))
            # Without compute, utilization means nothing.
            and (figure.metric != "accelerator_utilization" or any(each.value for each in own.values()))
        }
        if not columns:
            continue
        rates = next(iter(columns.values()))
        best = max(rates, key=lambda place: rates[place].value)
        if (rate := rates[best].value) and not headline:
            is_cached = any((each.kind, each.bandwidth) == ("cache_limit", rate) for each in result.findings)
            headline = f"{title} at up to {format_rate(rate)}" + (
                ", with the page cache" if is_cached else ""
            )
        for key in (key for key, values in axes.items() if len(values) > 1):
            for figure, own in columns.items():
                if figure.chart:
                    name = figure.chart.format("a save" if phase == "save" else "a load")
                    yield _chart(result, name, key, own, best, is_rate=own is rates)
        rows = [
            [*map(show_swept, axes, place), *(_cell(own.get(place)) for own in columns.values())]
            for place in rates
        ]
        headings = [each.replace("_", " ") for each in _short_names(list(axes)).values()]  # so that they wrap
        headings += [each.heading for each in columns]
        caption = "Median and p99 are those of a read's latency." if "p99" in headings else ""
        tables.append(
            Table([headings, *rows], title=f"{title}, at {plural(len(rows), 'point')}", caption=caption)
        )
    yield from tables
    if headline:
        yield Headline(headline)


def _by_place(result: Result, figure: _Figure, phase: str) -> dict[Place, Metric]:
    keys = list(swept(result))
    return {
        tuple(each.labels[key] for key in keys): (
            each.model_copy(update={"value": getattr(each.stats, figure.statistic)})
            if figure.statistic
            else each
        )
        for each in result.select(figure.metric, phase=phase)
    }


def _cell(metric: Metric | None) -> str:
    if metric is None:
        return ""
    if metric.unit in ("samples/s", "requests/s"):
        return format_number(metric.value)
    return (
        f"{metric.value:.0%}" if metric.name == "cached_fraction" else format_value(metric.value, metric.unit)
    )


def _short_names(keys: Sequence[str]) -> dict[str, str]:
    short = {key: key.partition(".")[2] or key for key in keys}
    return short if len(set(short.values())) == len(keys) else {key: key for key in keys}


def _chart(
    result: Result, title: str, key: str, metrics: Mapping[Place, Metric], best: Place, *, is_rate: bool
) -> Chart:
    """Each combination of the other keys is a line. Of many, the best point's and some others are drawn."""
    axes = swept(result)
    names, values, at = _short_names(list(axes)), axes[key], list(axes).index(key)
    x_of: Callable[[Value], float] = float if is_numeric(values) else values.index

    def line_of(place: Place) -> str:
        held = (each for each in zip(axes, place, strict=True) if each[0] != key)
        return ", ".join(f"{names[other]}={show_swept(other, value)}" for other, value in held)

    points: dict[str, list[Point]] = {}
    for place, metric in metrics.items():
        points.setdefault(line_of(place), []).append(Point(x_of(place[at]), metric.value))
    drawn, caption = list(points), ""
    if len(drawn) > MAX_LINES:
        others = [each for each in drawn if each != line_of(best)]
        drawn = [
            line_of(best),
            *(others[n * (len(others) - 1) // (MAX_LINES - 2)] for n in range(MAX_LINES - 1)),
        ]
        caption = f"{MAX_LINES} of {len(points)} combinations of the other keys. The table has them all."
    lines = [Line(name, own) for name, own in points.items() if name in drawn]
    title, unit = f"{title} by {names[key]}", next(iter(metrics.values())).unit
    if not is_numeric(values):
        return BarChart(title, lines, key, unit, list(map(str, values)), caption=caption)
    is_limit = is_rate and any(
        (each.kind, each.subject, each.bandwidth) == ("storage_limit", key, metrics[best].value)
        for each in result.findings
    )
    levels = {"the storage's limit": metrics[best].value} if is_limit else {}
    is_wide = max(map(float, values)) >= _LOGARITHMIC_FROM * min(map(float, values))
    return LineChart(title, lines, key, unit, _unit_of(key), log_x=is_wide, levels=levels, caption=caption)
