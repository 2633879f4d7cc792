"""The declaration and the setting of `links`."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from trainmark.benchmarks.base import Benchmark, Lazy, Needs, SampleReader, metrics_in
from trainmark.benchmarks.links import metrics, view
from trainmark.core.fields import Bytes, Section
from trainmark.core.result import Metric, Result


class Options(Section):
    link_size: Annotated[Bytes, Field(ge=2**10, le=2**32)] = 16 * 2**20
    """The message size of links; on GPUs the default grows until a message takes 2 ms"""


def _values_behind(median: Metric, samples: SampleReader) -> list[float]:
    """Every link's value, ordered by its ends. A row's targets are the other rows' sources."""
    rows = list(samples(median.name.removeprefix("median_")))
    ends = [int(row.labels["source"]) for row in rows]
    by_link = (
        (source, target, value)
        for source, row in zip(ends, rows, strict=True)
        for target, value in zip((end for end in ends if end != source), row.values, strict=False)
    )
    return [value for _, _, value in sorted(by_link)]


def _scope(result: Result) -> Iterator[str]:
    yield "Links were compared only with each other, so a network that is slow throughout would pass."
    if len(hosts := result.system.hosts) > 1 and any(each.ranks > 1 for each in hosts):
        yield "Only the adapter of each host's first rank was timed."


benchmark = Benchmark(
    summary="Bandwidth and latency between every pair of hosts, and the slow ones",
    example="run links -n 8",
    run=Lazy(f"{__package__}.measure"),
    options=Options,
    top_level_keys=True,
    reads=("tolerance",),
    needs=Needs(ranks=2, why_ranks="1 rank has no link to measure", model=False),
    metrics=metrics_in(metrics),
    view=view.view,
    scope=_scope,
    series=_values_behind,
)
