"""The charts of a workload's run over time."""

from collections.abc import Iterator

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.storage import samples as saved
from trainmark.core.blocks import Block, Heading, Line, LineChart, Point, Span, Text
from trainmark.core.result import Result

_SHADED = {"eval": "evaluation", "save": "saving a checkpoint", "load": "loading a checkpoint"}


def charts(result: Result, samples: SampleReader) -> Iterator[Block]:
    """Results of earlier releases have no such samples, and get no charts."""
    numbers = list(samples(saved.SPAN_NUMBERS))
    if not numbers:
        return
    starts, ends = (
        {each.labels["phase"]: each.values for each in samples(name)}
        for name in (saved.SPAN_STARTS, saved.SPAN_ENDS)
    )
    spans: dict[str, list[Span]] = {}
    for row in numbers:
        phase = str(row.labels["phase"])
        spans[phase] = [
            Span(_SHADED.get(phase, ""), start, end, f"epoch {number:.0f}" if phase == "train" else "")
            for number, start, end in zip(row.values, starts[phase], ends[phase], strict=True)
        ]
    marks = [each for own in spans.values() for each in own]

    def chart(title: str, lines: list[Line], unit: str, caption: str) -> LineChart:
        return LineChart(title, lines, "time", unit, x_unit="seconds", spans=marks, caption=caption)

    yield Heading("Storage over time", "compute")
    if rates := _lines(samples, saved.BANDWIDTH):
        caption = "The sum over all ranks. Between epochs nothing is read."
        yield chart("Read throughput over time", rates, "bytes/s", caption)
    elif any(each.value for each in result.select("bytes_read")):
        yield Text("This loader does not say when it read, so its reads are not charted.", kind="page_note")
    if latencies := _lines(samples, saved.LATENCY):
        yield chart("Read latency over time", latencies, "seconds", "Of all ranks' reads.")
    checkpoints = [
        Line(
            name,
            [Point((each.start + each.end) / 2, size / (each.end - each.start)) for each in spans[phase]],
        )
        for phase, name in (("save", "saves"), ("load", "loads"))
        for size in (each.value for each in result.select("checkpoint_bytes", phase=phase))
        if phase in spans
    ]
    if checkpoints:
        yield chart("Checkpoint throughput over time", checkpoints, "bytes/s", "The mean of each checkpoint.")
    if (every := max(int(each.labels["every"]) for each in numbers)) > 1:
        yield Text(f"Of the many epochs or checkpoints, as few as 1 in {every} are marked.", kind="page_note")


def _lines(samples: SampleReader, name: str) -> list[Line]:
    times_s = {
        each.labels.get("statistic"): each.values
        for each in samples(saved.TIMES)
        if each.labels["of"] == name
    }
    return [
        Line(
            str(row.labels.get("statistic", "")),
            list(map(Point, times_s[row.labels.get("statistic")], row.values)),
        )
        for row in samples(name)
    ]
