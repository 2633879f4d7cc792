"""What reports show of a workload: its epochs or trials, its ranks, and its disks."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.common import views
from trainmark.benchmarks.storage import sweep_view, tables, timeline_view
from trainmark.benchmarks.storage.metrics import CACHED, FED, PHASE_CHECKS, THROUGHPUT, UTILIZATION
from trainmark.core.blocks import (
    MAX_LINES,
    BarChart,
    Block,
    Heading,
    Headline,
    Line,
    LineChart,
    Point,
    Setup,
    Table,
    Text,
)
from trainmark.core.result import MetricDef, Result
from trainmark.core.units import plural

_MAX_POINTS = 200
_COLD, _CACHED = 0.1, 0.5
_CACHE_PATTERNS = {
    0: f"cold: under {_COLD:.0%} cached",
    2: "partly cached",
    1: f"cached: over {_CACHED:.0%}",
    5: "cache not measured",
}
_DISKS = {
    "disk_read_bandwidth": "Reads",
    "disk_write_bandwidth": "Writes",
    "disk_queue_length": "Queue length",
}


def view_of_plan(result: Result, _: SampleReader) -> Iterator[Block]:
    yield Setup(list(tables.setup(result)))
    yield Heading("Storage", "compute")
    yield from map(Table, tables.of_plan(result))
    yield from map(Text, tables.sentences(result))


def view(result: Result, samples: SampleReader) -> Iterator[Block]:
    yield Setup(list(tables.setup(result)))
    if sweep_view.swept(result):
        yield Heading("Storage", "compute")
        yield from sweep_view.blocks(result)
        yield from map(Text, tables.mounts(result))
        return
    for check in result.checks:
        if check.name == FED.name and check.value is not None:
            yield Headline(f"Feeds {plural(check.value, 'accelerator')} {check.reason}".rstrip())
    yield Heading(views.RANKS_SECTION, "compute")
    saved = "The mean over the training steps in samples.jsonl, first steps included."
    steps, waits = _means_by_rank(samples, "step_time"), _means_by_rank(samples, "batch_wait")
    yield from views.rank_charts("Step time by rank", steps, "seconds", f"{saved} Ranks wait for each other.")
    yield from views.rank_charts("Wait for a batch by rank", waits, "seconds", saved)
    yield Heading("Storage", "compute")
    if result.settings.get("find_max"):
        yield from _charts(result, "train", "ranks")
        yield from map(Table, tables.of_trials(result))
    else:
        yield from (chart for phase in PHASE_CHECKS for chart in _charts(result, phase, "epoch"))
        yield from (
            Table(rows, total="All") for rows in (*tables.of_epochs(result), *tables.of_checkpoints(result))
        )
    yield from map(Text, (*tables.mounts(result), *tables.sentences(result)))
    yield from timeline_view.charts(result, samples)
    yield from _disks(result, samples)


def _means_by_rank(samples: SampleReader, name: str) -> list[Point]:
    sums_s, counts = defaultdict[int, float](float), defaultdict[int, int](int)
    for row in samples(name):
        if row.labels.get("phase") == "train":
            sums_s[int(row.labels["rank"])] += sum(row.values)
            counts[int(row.labels["rank"])] += len(row.values)
    return [Point(rank, sum_s / counts[rank]) for rank, sum_s in sums_s.items()]


def _charts(result: Result, phase: str, label: str) -> Iterator[BarChart]:
    settings: dict[str, Any] = result.settings
    checks = (PHASE_CHECKS[phase].name, FED.name)
    # Without compute, utilization means nothing, and its check is skipped.
    if any(each.name in checks and each.verdict != "skipped" for each in result.checks):
        levels = {f"target: at least {settings['metric']['au'] * 100:g}%": settings["metric"]["au"]}
        yield _bars(result, UTILIZATION, phase, label, "Utilization", levels)
    yield _bars(result, THROUGHPUT, phase, label, "Throughput", {})


def _bars(
    result: Result, metric: MetricDef, phase: str, label: str, title: str, levels: dict[str, float]
) -> BarChart:
    """Chart each epoch or trial. One that was read from memory did not test the storage, so it stands out."""
    values = {
        int(m.labels[label]): m.value for m in result.select(metric.name, phase=phase) if label in m.labels
    }
    cached = {each.labels.get(label): each.value for each in result.select(CACHED.name, phase=phase)}
    bars: dict[int, list[Point]] = {pattern: [] for pattern in _CACHE_PATTERNS}
    for index, number in enumerate(sorted(values)):
        share = cached.get(number)
        pattern = 5 if share is None else 0 if share < _COLD else 1 if share > _CACHED else 2
        bars[pattern].append(Point(number if label == "epoch" else index, values[number]))
    lines = [Line(name, bars[pattern], pattern) for pattern, name in _CACHE_PATTERNS.items()]
    if label == "epoch":
        title += " by epoch, evaluation" if phase == "eval" else " by epoch"
    axis, names = (
        ("epoch", []) if label == "epoch" else ("accelerators tried", list(map(str, sorted(values))))
    )
    return BarChart(title, lines, axis, metric.unit, names, levels, y_reaches=1.0 if levels else 0.0)


def _disks(result: Result, samples: SampleReader) -> Iterator[Block]:
    yield Heading("Disks")
    times_s = {each.labels["host"]: each.values for each in samples("sample_time")}
    for name, title in _DISKS.items():
        rows = [each for each in samples(name) if each.labels["host"] in times_s and each.values]
        lines = [
            Line(
                f"{row.labels['host']}, {row.labels['device']}",
                _thinned(times_s[row.labels["host"]], row.values),
            )
            for row in sorted(rows, key=lambda each: -statistics.fmean(each.values))[:MAX_LINES]
        ]
        if lines:
            caption = f"The {len(lines)} busiest of {len(rows):,} disks." if len(rows) > len(lines) else ""
            unit = rows[0].unit.replace("count", "requests")
            yield LineChart(title, lines, "time", unit, x_unit="seconds", caption=caption)
    means: dict[str, dict[str, str]] = defaultdict(dict)
    for each in (each for name in _DISKS for each in result.select(name)):
        means[f"{each.labels['host']}, {each.labels['device']}"][each.name] = views.show_value(each)
    if means:
        body = ([disk, *(own.get(name, "") for name in _DISKS)] for disk, own in means.items())
        yield Table([["Mean", *_DISKS.values()], *body], only="page")
        yield Text(
            "The charts cover the whole run, and the means only its timed spans. Both count other work too.",
            kind="page_note",
        )


def _thinned(times_s: Sequence[float], values: Sequence[float]) -> list[Point]:
    """Average neighbouring samples, so that a long run's chart stays small."""
    points = list(map(Point, times_s, values))
    size = math.ceil(len(points) / _MAX_POINTS) or 1
    groups = (points[first : first + size] for first in range(0, len(points), size))
    return [Point(group[-1].x, sum(each.y for each in group) / len(group)) for group in groups]
