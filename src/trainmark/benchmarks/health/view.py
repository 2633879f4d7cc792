"""What reports show of `health`: the checks, the hosts, and the devices' rates by rank."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.common import views
from trainmark.benchmarks.health import host_rows, metrics
from trainmark.core.blocks import Block, Heading, Headline, Row, points
from trainmark.core.result import CheckDef, MetricDef, Result
from trainmark.core.units import format_value, plural


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    yield from overview(result, metrics.RATES, metrics.CHECKS)
    yield from devices(result, metrics.RATES)


def overview(result: Result, compared: Sequence[MetricDef], checks: Sequence[CheckDef]) -> Iterator[Block]:
    if result.checks and all(each.verdict == "pass" for each in result.checks if each.requested):
        yield Headline(f"No fault was found on {plural(len(result.system.hosts), 'host')}")
    ranks, by_name = (
        sum(each.ranks for each in result.system.hosts),
        {each.name: each for each in result.checks},
    )
    for definition in checks:
        if (check := by_name.get(definition.name)) and check.requested:
            cells = {} if check.value is None else {ranks: format_value(check.value, check.unit or "count")}
            yield Row(definition.title, cells, check.name)
    yield Heading("Hosts", leads=True)
    yield from host_rows.blocks(result, compared)


def devices(result: Result, rates: Sequence[MetricDef]) -> Iterator[Block]:
    floors = {each.name: each.target for each in result.checks}
    for rate in rates:
        if found := result.select(rate.name):
            levels = {"floor": floor} if (floor := floors.get(rate.name)) else {}
            yield Heading("Devices")
            chart = views.rank_chart(rate.title, points(found, "rank"), rate.unit, lowest=True)
            yield replace(chart, levels=levels)
