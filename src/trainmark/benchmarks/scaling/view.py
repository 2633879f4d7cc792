"""What reports show of `scaling`."""

from collections.abc import Iterator, Mapping

from trainmark.benchmarks.base import SampleReader, Track
from trainmark.benchmarks.common import timeline, tokens, views
from trainmark.benchmarks.scaling.metrics import (
    COPY_STEP_TIME,
    EFFICIENCY,
    SOLO_STEP_TIME,
    STEP_TIME,
    THROUGHPUT,
)
from trainmark.core.blocks import BarChart, Block, Heading, Line, LineChart, Point, points
from trainmark.core.result import Result, Samples
from trainmark.core.units import format_seconds


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    yield from tokens.rows(result)
    yield views.row(result, THROUGHPUT, views.show_rate)
    yield views.row(
        result, STEP_TIME, lambda m: format_seconds(m.stats.median) if m.stats else "", "Step time, median"
    )
    yield views.row(
        result, STEP_TIME, lambda m: format_seconds(m.stats.p99) if m.stats else "", "Step time, p99"
    )
    yield from views.target_rows(result, EFFICIENCY)
    yield Heading(views.SCALING_SECTION, "compute")
    if len(rates := points(result.select(THROUGHPUT.name), "ranks")) > 1:
        smallest, largest = rates[0], rates[-1]
        ideal = Line("ideal", [Point(0, 0), Point(largest.x, smallest.y * largest.x / smallest.x)])
        rate = "one rank's rate" if smallest.x == 1 else f"a rank's rate in a job of {smallest.x:.0f},"
        caption = f"The ideal is {rate} times the ranks. {views.INTERVALS}"
        # Both axes are linear: on logarithmic ones, losing a third of the throughput hardly shows.
        yield LineChart(
            "Throughput", [Line("measured", rates)], "ranks", "samples/s", guides=[ideal], caption=caption
        )
    yield views.target_chart(result, EFFICIENCY)
    yield Heading(views.RANKS_SECTION, "compute")
    solo = points(result.select(SOLO_STEP_TIME.name), "rank")
    yield from views.rank_charts(
        "Step time by rank", solo, "seconds", "Each rank's mean when it trains alone."
    )
    if len(copies := points(result.select(COPY_STEP_TIME.name), "first_rank")) > 1:
        size = _baseline(result)
        yield BarChart(
            "Step time of the smallest job",
            [Line("", [each._replace(x=index) for index, each in enumerate(copies)])],
            "its ranks",
            "seconds",
            names=[f"{each.x:.0f}-{each.x + size - 1:.0f}" for each in copies],
            caption="Each copy's mean while the other ranks of its hosts are idle.",
        )


def scope(result: Result) -> Iterator[str]:
    if (size := _baseline(result)) > 1 and result.select(EFFICIENCY.name):
        yield (
            f"Scaling efficiency is against {size} ranks, the smallest job that holds the model, so it "
            "leaves out what that job loses."
        )


def _baseline(result: Result) -> int:
    """The world size of the baseline."""
    if not (copies := result.select(COPY_STEP_TIME.name)):
        return 1
    rates = result.select(THROUGHPUT.name, benchmark=copies[0].benchmark)
    return min((int(each.labels["ranks"]) for each in rates), default=1)


def track(result: Result, series: Mapping[str, Samples]) -> Track | None:
    size = next(iter(series.values())).labels.get("ranks")
    job = f"each copy of {size} ranks" if size == _baseline(result) else f"{size} ranks"
    return timeline.track(f"scaling, {'each rank alone' if size == 1 else job}", series)
