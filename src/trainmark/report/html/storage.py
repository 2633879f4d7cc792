"""The pictures of a workload: its epochs, its search for the most accelerators, and its disks."""

import statistics
from collections.abc import Iterator

from trainmark.core.result import Result
from trainmark.core.units import format_value
from trainmark.report import loading
from trainmark.report.html import axes, charts
from trainmark.report.html.charts import Line, Point
from trainmark.report.html.markup import Content, Html, figure, left_out, note, side_by_side, table, tag
from trainmark.report.html.series import Series

_MAX_SENTENCES = 12
_MAX_POINTS = 200
_COLD, _CACHED = 0.1, 0.5
_KINDS = {
    0: f"cold: under {_COLD:.0%} cached",
    2: "partly cached",
    1: f"cached: over {_CACHED:.0%}",
    5: "cache not measured",
}
_FIGURES = (("Utilization", "accelerator_utilization"), ("Throughput", "throughput"))
_DISKS = (
    ("Reads", "disk_read_bandwidth"),
    ("Writes", "disk_write_bandwidth"),
    ("Queue length", "disk_queue_length"),
)


def workload(result: Result) -> Iterator[Content]:
    if result.settings.get("find_max"):
        yield side_by_side(_bars(result, "train", "ranks", *each) for each in _FIGURES)
    else:
        for phase in ("train", "eval"):
            yield side_by_side(_bars(result, phase, "epoch", *each) for each in _FIGURES)
    tables = [table(rows) for rows in loading.tables(result)]
    yield tag("div.flow", tables) if any(tables) else None
    sentences = list(loading.sentences(result))
    yield from (tag("p", each) for each in sentences[:_MAX_SENTENCES])
    yield left_out(len(sentences), _MAX_SENTENCES)


def _bars(result: Result, phase: str, label: str, title: str, name: str) -> Html | None:
    """One for each epoch or trial. What came from memory did not try the storage, so it stands apart."""
    metrics = [each for each in result.select(name, phase=phase) if label in each.labels]
    checks = ("eval_" * (phase == "eval") + name, "max_accelerators")
    judged = any(each.name in checks and each.verdict != "skipped" for each in result.checks)
    if not metrics or (name != "throughput" and not judged):  # without compute, utilization means nothing
        return None
    cached = {each.labels.get(label): each.value for each in result.select("cached_fraction", phase=phase)}
    metrics.sort(key=lambda each: int(each.labels[label]))
    places = [int(each.labels[label]) for each in metrics]
    if label == "epoch":
        x = axes.counting(places[0], places[-1], "epoch")
    else:
        step = 1 + len(places) // 12
        ticks = [(float(index), f"{each}") for index, each in enumerate(places)][::step]
        x, places = axes.Axis("accelerators tried", -0.5, len(places) - 0.5, ticks), [*range(len(places))]
    kinds: dict[int, list[Point]] = {pattern: [] for pattern in _KINDS}
    for place, each in zip(places, metrics, strict=True):
        share = cached.get(each.labels[label])
        kind = 5 if share is None else 0 if share < _COLD else 1 if share > _CACHED else 2
        kinds[kind].append(Point(place, each.value))
    guides, threshold = [], result.settings.get("metric")
    if (
        name != "throughput"
        and isinstance(threshold, dict)
        and isinstance(au := threshold["au"], float | int)
    ):
        guides.append(charts.level(x, f"target: at least {au * 100:g}%", au))
    y = axes.linear([*(each.value for each in metrics), *[1.0] * len(guides)], metrics[0].unit)
    picture = charts.columns(x, y, {each: Line(_KINDS[each], kinds[each]) for each in kinds}, guides)
    if label == "epoch":
        title += " by epoch" + ", evaluation" * (phase == "eval")
    return figure(title, picture)


def disks(result: Result, series: Series) -> Iterator[Content]:
    yield side_by_side(_counter(series, *each) for each in _DISKS)
    means = {
        (each.labels["host"], each.labels["device"], name): format_value(each.value, each.unit)
        for _, name in _DISKS
        for each in result.select(name, benchmark=loading.RUN)
    }
    rows = [
        [f"{host}, {device}", *(means.get((host, device, name), "") for _, name in _DISKS)]
        for host, device in dict.fromkeys(key[:2] for key in means)
    ]
    if rows:
        yield table([["Mean", *(title for title, _ in _DISKS)], *rows])
        yield note("These count all that the hosts did during the run, and not only this workload.")


def _counter(series: Series, title: str, name: str) -> Html | None:
    times_s = {each.labels["host"]: each.values for each in series.rows["sample_time"]}
    rows = [each for each in series.rows[name] if each.labels["host"] in times_s and each.values]
    busiest = sorted(rows, key=lambda each: -statistics.fmean(each.values))[: charts.STYLES]
    if not busiest:
        return None
    lines = [
        Line(
            f"{row.labels['host']}, {row.labels['device']}",
            charts.thinned(list(map(Point, times_s[row.labels["host"]], row.values)), _MAX_POINTS),
        )
        for row in busiest
    ]
    x = axes.linear((line.points[-1].x for line in lines), "seconds", "time")
    y = axes.linear(charts.heights(lines), rows[0].unit.replace("count", "requests"))
    caption = f"The {len(lines)} busiest of {len(rows):,} disks." * (len(rows) > len(lines))
    return figure(title, charts.lines(x, y, lines), caption)
