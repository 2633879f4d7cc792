"""The declaration and the view of `sustained`."""

from collections.abc import Iterator, Mapping

from trainmark.benchmarks.base import FIND_SLOW_ENDS, Benchmark, Lazy, SampleReader, Track, metrics_in
from trainmark.benchmarks.common import timeline, tokens, views
from trainmark.benchmarks.sustained import metrics
from trainmark.core.blocks import Block, Heading, Line, LineChart, points
from trainmark.core.result import Result, Samples
from trainmark.core.units import plural


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    yield from tokens.rows(result)
    yield views.row(result, metrics.THROUGHPUT, views.show_rate, "Sustained samples/s")
    yield views.row(result, metrics.DRIFT, lambda drift: f"{drift.value:+.1%}", "  drift")
    yield views.row(result, metrics.GROWTH, title="  memory growth")
    yield Heading(views.SCALING_SECTION, "compute")
    if windows := result.select(metrics.WINDOW.name):
        line, ranks = Line("", points(windows, "end_s")), plural(int(windows[0].labels["ranks"]), "rank")
        caption = f"On {ranks}, in the window that ends at each point."
        yield LineChart(
            "Sustained throughput", [line], "time", "samples/s", x_unit="seconds", caption=caption
        )


def scope(result: Result) -> Iterator[str]:
    if any(each.kind == metrics.GROWTH.name for each in result.findings):
        yield "The growth of memory has no target."


def track(_: Result, series: Mapping[str, Samples]) -> Track | None:
    size = int(next(iter(series.values())).labels.get("ranks", 0))
    return timeline.track(f"sustained, {plural(size, 'rank')}", series)


benchmark = Benchmark(
    summary="Throughput, drift and memory growth under steady load",
    example="run sustained -n 8 duration=10min",
    run=Lazy(f"{__package__}.measure"),
    reads=("balance", "duration", "tolerance"),
    diagnose=FIND_SLOW_ENDS,
    metrics=metrics_in(metrics),
    view=view,
    scope=scope,
    track=track,
)
