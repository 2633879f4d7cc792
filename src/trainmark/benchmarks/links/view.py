"""What reports show of `links`: heat maps, and for a few ends a table."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.links.metrics import BANDWIDTH, LATENCY, MEDIAN_BANDWIDTH, MEDIAN_LATENCY
from trainmark.core.blocks import Block, Heading, HeatMap, Table, Text
from trainmark.core.result import Result
from trainmark.core.units import format_number, format_rate, format_seconds, plural, rate_unit, short_names

_MAX_COLUMNS = 8
_LONGEST_HEADING = 10


def view(result: Result, samples: SampleReader) -> Iterator[Block]:
    found = [result.select(each.name, source=None) for each in (MEDIAN_BANDWIDTH, MEDIAN_LATENCY)]
    if not all(found) or not (rate := found[0][0].stats) or not (latency := found[1][0].stats):
        return
    ends = _end_names(result)
    names = list(ends.values())
    yield Heading("Links", "network")
    if rates := _matrix(result, samples, BANDWIDTH.name, list(ends)):
        yield HeatMap("Bandwidth", names, rates, "bytes/s")
    if latencies_s := _matrix(result, samples, LATENCY.name, list(ends)):
        yield HeatMap("Latency", names, latencies_s, "seconds")
    if rates and len(ends) <= _MAX_COLUMNS:
        scale, unit = rate_unit(rate.min)  # so that the slowest link keeps its three digits
        cells = (["-" if each is None else format_number(each / scale) for each in row] for row in rates)
        rows = (
            [name, *row] for name, row in zip(short_names(names, 2 * _LONGEST_HEADING), cells, strict=True)
        )
        yield Table([[f"{unit} from \\ to", *short_names(names, _LONGEST_HEADING)], *rows])
    spreads = [
        f"{show(each.median)} ({show(each.min)} to {show(each.max)})"
        for each, show in ((rate, format_rate), (latency, format_seconds))
    ]
    hosts = result.system.hosts
    links = plural(rate.count // 2, "link") + (f" within {hosts[0].name}" if len(hosts) == 1 else "")
    yield Text(f"{links}: {spreads[0]}, latency {spreads[1]}.", kind="conclusion")


def _end_names(result: Result) -> dict[int, str]:
    """Name each rank whose links were timed: by its host, unless the links lie within one host."""
    hosts = result.system.hosts
    ends = {int(each.labels["source"]) for each in result.select(MEDIAN_LATENCY.name) if each.labels}
    firsts = dict(zip(itertools.accumulate([0, *(each.ranks for each in hosts)]), hosts, strict=False))
    return {end: firsts[end].name if ends <= firsts.keys() else f"rank {end}" for end in sorted(ends)}


def _matrix(
    result: Result, samples: SampleReader, name: str, ends: Sequence[int]
) -> list[list[float | None]]:
    """A row for each source, with None on the diagonal. The list is empty unless every link is known."""
    rows = {int(each.labels["source"]): each.values for each in samples(name)}
    if len(rows) < len(ends):
        rows = defaultdict(list)
        for each in sorted(result.select(name), key=lambda metric: int(metric.labels["target"])):
            rows[int(each.labels["source"])].append(each.value)
    if any(len(rows.get(end, ())) != len(ends) - 1 for end in ends):
        return []
    return [[*rows[end][:index], None, *rows[end][index:]] for index, end in enumerate(ends)]
