"""The declaration of `collectives`."""

from trainmark.benchmarks.base import FIND_SLOW_ENDS, Benchmark, Lazy, Needs, metrics_in
from trainmark.benchmarks.collectives import metrics, settings, view

benchmark = Benchmark(
    summary="Latency and bandwidth of each collective at each message size",
    run=Lazy(f"{__package__}.measure"),
    options=settings.Options,
    top_level_keys=True,
    reads=("steps",),
    needs=Needs(ranks=2, why_ranks="a collective on 1 rank has no bandwidth to measure", model=False),
    prepare=Lazy(f"{__package__}.measure", "prepare"),
    diagnose=FIND_SLOW_ENDS,
    metrics=metrics_in(metrics),
    checks=[metrics.CORRECT],
    view=view.view,
)
