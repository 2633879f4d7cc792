"""What reports show of `rehearsal`: where the time went, and the projections."""

from collections.abc import Iterator

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.rehearsal.metrics import GOODPUT, PARTS, RESUMED, TIME_SPENT, WALL_TIME
from trainmark.core.blocks import Block, Heading, Headline, Row, StackedBars, Table, Text
from trainmark.core.result import Result
from trainmark.core.units import format_seconds, format_span, name_all, plural

_MAX_FAILURES = 12


def view(result: Result, samples: SampleReader) -> Iterator[Block]:
    if any(check.name == RESUMED.name and check.requested for check in result.checks):
        yield Row(RESUMED.title, check=RESUMED.name)
    if not (parts := result.select(TIME_SPENT.name)):
        return
    wall_s = result.metric(WALL_TIME.name).value
    rows, bars = [["Rehearsal", "Time", "Share"]], []
    for each in parts:
        title, share = PARTS[str(each.labels["part"])], each.value / wall_s
        rows.append([title, f"{each.value:,.2f} s", f"{share:.1%}"])
        lengths = [share, 0.0] if each.labels["part"] == "compute" else [0.0, share]
        bars.append((f"{title}: {share:.1%}, {each.value:,.2f} s", lengths))
    failures = [format_seconds(at) for row in samples("failure_time") for at in row.values]
    caption = f"A rank was lost at {name_all(failures)}." if 0 < len(failures) <= _MAX_FAILURES else ""
    axis = f"share of the wall time of {format_seconds(wall_s)}"
    first, *projections = _sentences(result)
    yield Headline(f"Goodput {result.metric(GOODPUT.name).value:.1%}")
    yield Heading("Rehearsal", "compute")
    yield Table([*rows, ["Wall time", f"{wall_s:,.2f} s", ""]], only="text")
    yield StackedBars("Where the time went", bars, ["goodput", "lost"], axis, "fraction", 1.0, caption)
    yield Text(first, kind="conclusion")
    yield from map(Text, projections)


def _sentences(result: Result) -> Iterator[str]:
    def value(name: str, **labels: object) -> float | None:
        return next((each.value for each in result.select(name, benchmark=None, **labels)), None)

    goodput = result.metric(GOODPUT.name)
    share, ranks = goodput.value, int(goodput.labels["ranks"])
    counts = plural(int(value("kept_steps") or 0), "step"), plural(int(value("failures") or 0), "failure")
    yield f"Goodput {share:.1%} on {plural(ranks, 'rank')}: {counts[0]} kept through {counts[1]}."
    projection = result.settings.get("projection")
    for best in result.select("recommended_checkpoint_interval"):
        job, who = best.labels["job"], "This job"
        if job == "larger" and isinstance(projection, dict):
            each = format_span(float(str(projection["host_mtbf"])))
            who = f"A job of {projection['hosts']:,} hosts that each fail every {each}, with the same costs"
        text = (
            f"PROJECTION  {who}, losing a rank every {format_span(float(best.labels['mtbf_s']))}, should "
            f"checkpoint every {format_seconds(best.value)}"
        )
        shares = [value("projected_goodput", job=job, interval=each) for each in ("recommended", "given")]
        yield text + (
            f": goodput {shares[0]:.1%}, against {shares[1]:.1%} at the rehearsed interval."
            if shares[0]
            else "."
        )
