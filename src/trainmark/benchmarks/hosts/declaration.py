"""The declaration and the view of `hosts`."""

import statistics
from collections.abc import Iterator

from trainmark.benchmarks.base import Benchmark, Needs, SampleReader, metrics_in
from trainmark.benchmarks.hosts import metrics
from trainmark.core.blocks import Block, Heading, Table, Text
from trainmark.core.result import Metric, Result
from trainmark.core.units import format_value


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    columns = [each for each in metrics_in(metrics) if each.title and result.select(each.name)]
    stages = dict.fromkeys(str(each.labels["during"]) for each in result.metrics if "during" in each.labels)
    rows = [
        [stage, *(_spread(result.select(each.name, during=stage)) for each in columns)] for stage in stages
    ]
    yield Heading("Hosts' counters")
    yield Table([["During", *(each.title for each in columns)], *rows], only="page")
    if rows and any(host.rdma_ports for host in result.system.hosts):
        yield Text("The traffic over RDMA is not counted, and is unknown.", kind="page_note")
    if rows and len(result.system.hosts) > 1:
        yield Text(
            "The median host, and below it the lowest and the highest where they differ.", kind="page_note"
        )


def _spread(by_host: list[Metric]) -> str:
    if not (values := [each.value for each in by_host]):
        return ""
    usual, low, high = (format_value(pick(values), by_host[0].unit) for pick in (statistics.median, min, max))
    return usual if low == high else f"{usual}\n{low} to {high}"


benchmark = Benchmark(
    summary="The counters of each host and its GPUs, sampled beside every benchmark",
    run=lambda _: (),
    background=True,
    needs=Needs(model=False),
    metrics=metrics_in(metrics),
    view=view,
)
