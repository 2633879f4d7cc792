"""The pictures of the training benchmarks: scaling, ranks, recovery, sustained load, rehearsal and tuning."""

import statistics
from collections.abc import Iterator, Sequence

from trainmark.core.result import Metric, Result
from trainmark.core.units import format_seconds, format_value, name_all, name_ranks, plural
from trainmark.report import rehearsal, scorecard, tuning
from trainmark.report.html import axes, charts
from trainmark.report.html.charts import Line, Piece, Point
from trainmark.report.html.markup import Content, Html, figure, side_by_side, table, tag
from trainmark.report.html.series import Series

_PHASES = ("detect", "regroup", "restore", "redo")
_INTERVALS = "Whiskers are 95% intervals."
_MAX_FAILURES = 12


def points(metrics: Sequence[Metric], label: str) -> list[Point]:
    return [Point(float(each.labels[label]), each.value, each.ci95) for each in metrics]


def scaling(result: Result) -> Content:
    return side_by_side(
        _curve(result),
        _against_target(result, "scaling", "scaling_efficiency", "at least"),
        _against_target(result, "gradient-sync", "communication_overhead", "at most"),
        _sustained(result),
    )


def _curve(result: Result) -> Html | None:
    measured = Line("measured", points(result.select("throughput", benchmark="scaling"), "ranks"))
    if len(measured.points) < 2:
        return None
    alone, largest = measured.points[0], measured.points[-1]
    ideal = Line("ideal", [Point(0, 0), Point(largest.x, alone.y * largest.x / alone.x)])
    # Both axes are linear: on logarithmic ones, losing a third of the throughput hardly shows.
    x = axes.marked_at([each.x for each in measured.points], "ranks")
    y = axes.linear(charts.heights([measured, ideal]), "samples/s")
    picture = charts.lines(x, y, [measured], [ideal])
    return figure("Throughput", picture, f"The ideal is one rank's rate times the ranks. {_INTERVALS}")


def _against_target(result: Result, benchmark: str, name: str, way: str) -> Html | None:
    line = Line("measured", points(result.select(name, benchmark=benchmark), "ranks"))
    if not line.points:
        return None
    x = axes.doublings((each.x for each in line.points), "ranks")
    targets = [each.target for each in result.checks if each.name == name and each.target is not None]
    guides = [charts.level(x, f"target: {way} {each * 100:g}%", each) for each in targets]
    y = axes.linear(charts.heights([line, *guides]), "fraction")
    return figure(scorecard.TITLES[name], charts.lines(x, y, [line], guides), _INTERVALS)


def _sustained(result: Result) -> Html | None:
    if not (windows := result.select("window_throughput", benchmark="sustained")):
        return None
    line = Line("", points(windows, "end_s"))
    x = axes.linear((each.x for each in line.points), "seconds", "time")
    picture = charts.lines(x, axes.linear(charts.heights([line]), "samples/s"), [line])
    ranks = plural(int(windows[0].labels["ranks"]), "rank")
    return figure("Sustained throughput", picture, f"On {ranks}, in the window that ends at each point.")


def ranks(result: Result, series: Series) -> Content:
    solo = points(result.select("solo_step_time", benchmark="scaling"), "rank")
    peaks = result.select("peak_memory", benchmark="memory")
    size = max((int(each.labels["ranks"]) for each in peaks), default=0)
    memory = points([each for each in peaks if each.labels["ranks"] == size], "rank")
    what = "Memory in use on the device" if result.system.device == "cuda" else "Growth of resident memory"
    steps, waits = (
        [Point(*each) for each in series.means[name].items()] for name in ("step_time", "batch_wait")
    )
    saved = "The mean over the training steps in samples.jsonl, first steps included."
    return side_by_side(
        _by_rank("Step time by rank", solo, "seconds", "Each rank's mean when it trains alone."),
        _by_rank("Peak memory by rank", memory, "bytes", f"{what}, in the job of {plural(size, 'rank')}."),
        _by_rank("Step time by rank", steps, "seconds", f"{saved} Ranks wait for each other."),
        _by_rank("Wait for a batch by rank", waits, "seconds", saved),
    )


def _by_rank(title: str, ranked: list[Point], unit: str, caption: str) -> Html | None:
    if len(ranked) < 2:
        return None
    top, median = max(ranked, key=lambda each: each.y), statistics.median(each.y for each in ranked)
    caption += (
        f" The highest is {format_value(top.y, unit)}, on rank {top.x:.0f}; "
        f"the median is {format_value(median, unit)}."
    )
    return figure(title, charts.by_rank(ranked, unit), caption)


def recovery(result: Result) -> Iterator[Content]:
    if not (totals := result.select("recovery_time", benchmark="recovery")):
        return
    bars, rows = [], [["Scenario", *(each.capitalize() for each in _PHASES), "Total", "Lost steps"]]
    for total in totals:
        labels = total.labels
        phases = result.select("recovery_phase_time", benchmark="recovery", **labels)
        by_phase = {each.labels["phase"]: each.value for each in phases}
        times_s = [by_phase.get(phase, 0.0) for phase in _PHASES]
        lost = "".join(
            f"{each.value:g}" for each in result.select("lost_steps", benchmark="recovery", **labels)
        )
        name = (
            f"{plural(int(labels['ranks']), 'rank')}, losing {name_ranks(str(labels['failed']).split(','))}"
        )
        bars.append((f"{name}: {format_seconds(total.value)}", charts.in_turn(times_s)))
        rows.append([name, *map(format_seconds, (*times_s, total.value)), lost])
    x = axes.linear((each.value for each in totals), "seconds", "time since the signal")
    caption = (
        f"From the fault ({totals[0].labels['fault']}) to the first step that all ranks complete after it."
    )
    yield figure("Timeline", charts.bars(x, bars, dict(enumerate(_PHASES))), caption)
    yield table(rows)


def rehearsed(result: Result, series: Series) -> Iterator[Content]:
    if not (rows := rehearsal.table(result)):
        return
    first, *projections = rehearsal.sentences(result)
    yield tag("p", first)
    wall_s = result.metric("wall_time", benchmark=rehearsal.BENCHMARK).value
    bars = [
        (
            f"{title}: {share}, {seconds}",
            [Piece(0, part.value / wall_s, int(part.labels["part"] != "compute"))],
        )
        for part, (title, seconds, share) in zip(
            result.select("time_spent", benchmark=rehearsal.BENCHMARK), rows[1:], strict=False
        )
    ]
    x = axes.linear([1.0], "fraction", f"share of the wall time of {format_seconds(wall_s)}")
    struck = [format_seconds(at) for row in series.rows["failure_time"] for at in row.values]
    caption = f"A rank was lost at {name_all(struck)}." if 0 < len(struck) <= _MAX_FAILURES else ""
    yield figure("Where the time went", charts.bars(x, bars, {0: "goodput", 1: "lost"}), caption)
    yield from (tag("p", each) for each in projections)


def tuned(result: Result) -> Iterator[Content]:
    rows = tuning.table(result)
    # A confirmation that was cut short is no ground for advice.
    for sentence, code in tuning.advice(result) if result.status in ("complete", "failed") else ():
        yield tag("p", sentence)
        yield tag("pre", "\n".join(code)) if code else None
    rates = result.select("throughput", benchmark=tuning.BENCHMARK)
    if len(rates) > 1:
        line = Line("", [Point(index, each.value, each.ci95) for index, each in enumerate(rates)])
        names = [title.removesuffix(" training") for title in rows[0][1:]]  # three must fit a phone
        x = axes.Axis("training", -0.5, len(rates) - 0.5, list(enumerate(names)))
        picture = charts.columns(x, axes.linear(charts.heights([line]), "samples/s"), {0: line})
        yield side_by_side(figure("Confirmed throughput", picture, _INTERVALS), table(rows))
    else:
        yield table(rows)
