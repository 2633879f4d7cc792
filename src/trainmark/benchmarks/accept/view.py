"""What reports show of `accept`: the hosts as for `health`, and then the network and the training."""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from trainmark.benchmarks.accept import metrics
from trainmark.benchmarks.base import SampleReader
from trainmark.benchmarks.health import view as health
from trainmark.benchmarks.health.metrics import RATES
from trainmark.core.blocks import Block, Heading, HeatMap, Line, LineChart, Point, Table, Text
from trainmark.core.result import Result
from trainmark.core.units import (
    format_bytes,
    format_rate,
    format_seconds,
    format_value,
    natural_order,
    plural,
)

_MAX_MAPPED_HOSTS = 32


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    compared = (*RATES, metrics.HOST_LINK_BANDWIDTH, metrics.RAIL_BANDWIDTH)
    yield from health.overview(result, compared, metrics.CHECKS)
    yield from health.devices(result, (*RATES, metrics.HOST_LINK_BANDWIDTH))
    yield from _rails(result)
    yield from _collectives(result)
    yield from _training(result)


def _rails(result: Result) -> Iterator[Block]:
    by_rail: dict[int, dict[str, float]] = defaultdict(dict)
    for each in result.select(metrics.RAIL_BANDWIDTH.name):
        by_rail[int(each.labels["rail"])][str(each.labels["host"])] = each.value
    if not by_rail:
        return
    yield Heading("Rails", "network")
    rows = [["", "Median adapter", "Slowest adapter", "Its host"]]
    for rail, own in sorted(by_rail.items()):
        slowest = min(own, key=own.__getitem__)
        rows.append(
            [f"Rail {rail}", format_rate(statistics.median(own.values())), format_rate(own[slowest]), slowest]
        )
    yield Table(rows, caption="An adapter counts with its best link. The scorecard has the slowest link.")
    for rail, own in sorted(by_rail.items()):
        links = result.select(metrics.LINK_BANDWIDTH.name, rail=rail) if len(own) <= _MAX_MAPPED_HOSTS else []
        rates = {(each.labels["source_host"], each.labels["target_host"]): each.value for each in links}
        if len(rates) > len(hosts := sorted(own, key=natural_order)):
            cells = [[rates.get((source, target)) for target in hosts] for source in hosts]
            yield HeatMap(f"Rail {rail}", hosts, cells, "bytes/s")


def _collectives(result: Result) -> Iterator[Block]:
    rates: dict[tuple[str, int, int], list[float]] = defaultdict(list)
    for each in result.select(metrics.BUS_BANDWIDTH.name):
        rates[str(each.labels["op"]), int(each.labels["ranks"]), int(each.labels["size_bytes"])].append(
            each.value
        )
    if not rates:
        return
    yield Heading("Collectives", "network")
    lines = defaultdict(list)
    rows = [["Bus bandwidth", "Ranks", "Groups", "Message", "Median", "Slowest"]]
    for (operation, ranks, size_bytes), own in sorted(rates.items(), reverse=True):
        lines[operation].append(Point(ranks, median := statistics.median(own)))
        cells = [
            f"{ranks:,}",
            f"{len(own):,}",
            format_bytes(size_bytes),
            format_rate(median),
            format_rate(min(own)),
        ]
        rows.append([operation, *cells])
    yield Table(rows, only="page")
    if any(len(own) > 1 for own in lines.values()):
        drawn = [Line(name, own) for name, own in lines.items()]
        yield LineChart("Median bus bandwidth", drawn, "ranks in a group", "bytes/s", log_x=True)
    (operation, ranks, size_bytes), own = max(rates.items())
    text = f"An {operation} of {format_bytes(size_bytes)} on {plural(ranks, 'rank')} had a bus bandwidth of"
    yield Text(f"{text} {format_rate(own[0])}.", kind="conclusion")


def _training(result: Result) -> Iterator[Block]:
    if not (steps := result.select(metrics.STEP_TIME.name)):
        return
    yield Heading("Training")
    for step in steps:
        others = (
            result.select(each.name, hosts=step.labels["hosts"])
            for each in (metrics.TOKENS_PER_SECOND, metrics.MFU)
        )
        figures = [
            f"{'MFU ' * (m.unit == 'fraction')}{format_value(m.value, m.unit)}" for own in others for m in own
        ]
        ranks = plural(int(step.labels["ranks"]), "rank")
        where = (
            f"On {ranks}" if step.labels["hosts"] == "healthy" else f"With the faulty hosts too, on {ranks}"
        )
        yield Text(f"{where}, a training step took {format_seconds(step.value)} ({', '.join(figures)}).")
