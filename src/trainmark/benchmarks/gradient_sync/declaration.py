"""The declaration and the view of `gradient-sync`."""

from collections.abc import Iterator

from trainmark.analysis.targets import Target
from trainmark.benchmarks.base import FIND_SLOW_ENDS, Benchmark, Lazy, SampleReader, metrics_in
from trainmark.benchmarks.common import tokens, views
from trainmark.benchmarks.common.training import warn_of_short_warmup
from trainmark.benchmarks.gradient_sync import diagnosis, metrics
from trainmark.core.blocks import Block, Heading, Row, Setup
from trainmark.core.result import Result
from trainmark.core.units import format_rate, name_all
from trainmark.parallel.layout import AXES

_TCP_RATE = 3e9
"""The bytes a second that NCCL can reach over sockets, on a network that was built for RDMA."""


def view(result: Result, _: SampleReader) -> Iterator[Block]:
    # FSDP's padding grows with the world size.
    sizes = sorted({each.value for each in result.select(metrics.BYTES.name)})
    extremes = " to ".join(f"{each:,.0f}" for each in dict.fromkeys(sizes[:1] + sizes[-1:]))
    yield Setup([f"{extremes} gradient bytes"] if sizes else [])
    yield from tokens.rows(result)
    yield views.row(result, metrics.SYNC_TIME)
    yield views.row(result, metrics.EXPOSED_TIME)
    yield from views.target_rows(result, metrics.OVERHEAD)
    yield Row(metrics.CORRECT.title, check=metrics.CORRECT.name)
    yield Heading(views.SCALING_SECTION, "compute")
    yield views.target_chart(result, metrics.OVERHEAD)


def scope(result: Result) -> Iterator[str]:
    yield from diagnosis.scope(result)
    asked = diagnosis.demand(result)
    is_default = result.system.device == "cuda" and result.settings.get("model") == "tensors"
    if is_default and asked and asked.rate < _TCP_RATE:
        yield (
            f"The tensors model asks for only {format_rate(asked.rate)}, so a cluster that fell back to TCP "
            "would meet the target too. To accept a cluster, use model=llama3-8b strategy=fsdp."
        )
    degrees = result.settings.get("parallel")
    if isinstance(degrees, dict) and (axes := [each for each in AXES if degrees.get(each, 1) != 1]):
        yield (
            f"Communication overhead is that of the data-parallel axis alone. The traffic of "
            f"{name_all(axes)} has no target; `trainmark run breakdown` shows what it costs."
        )


benchmark = Benchmark(
    summary="Gradient synchronisation, and the part that a step waits for",
    example="run gradient-sync -n 8 model=transformer strategy=fsdp",
    run=Lazy(f"{__package__}.measure"),
    reads=("steps", "balance", "tolerance"),
    prepare=warn_of_short_warmup,
    diagnose=FIND_SLOW_ENDS,
    metrics=metrics_in(metrics),
    checks=[metrics.CORRECT],
    targets=[
        Target(
            metrics.OVERHEAD,
            0.05,
            "Maximum communication overhead at any world size",
            explain=diagnosis.explain,
            weight=25,
            unmeasured=diagnosis.unmeasured,
        )
    ],
    view=view,
    scope=scope,
)
