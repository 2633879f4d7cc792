"""The declaration and the setting of `links`."""

from typing import Annotated

from pydantic import Field

from trainmark.benchmarks.base import Benchmark, Lazy, Needs, SampleReader, metrics_in
from trainmark.benchmarks.links import metrics, view
from trainmark.core.fields import Bytes, Section
from trainmark.core.result import Metric


class Options(Section):
    link_size: Annotated[Bytes, Field(ge=2**10, le=2**32)] = 16 * 2**20
    """The message size with which links measures bandwidth"""


def _values_behind(median: Metric, samples: SampleReader) -> list[float]:
    return [value for row in samples(median.name.removeprefix("median_")) for value in row.values]


benchmark = Benchmark(
    summary="Bandwidth and latency between every pair of hosts, and the slow ones",
    run=Lazy(f"{__package__}.measure"),
    options=Options,
    top_level_keys=True,
    reads=(),
    needs=Needs(ranks=2, why_ranks="1 rank has no link to measure", model=False),
    metrics=metrics_in(metrics),
    view=view.view,
    series=_values_behind,
)
