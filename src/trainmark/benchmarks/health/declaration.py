"""The declaration of `health`."""

from trainmark.benchmarks.base import Benchmark, Lazy, Needs, metrics_in
from trainmark.benchmarks.health import metrics, settings, view

benchmark = Benchmark(
    summary="Each device's speed and correctness under load, and the hardware's error counters",
    example="run health -n 8 duration=10min",
    usual=(
        "duration",
        "accelerator",
        "gpus_per_host",
        "tolerance",
        "targets.gemm",
        "targets.memory_bandwidth",
    ),
    run=Lazy(f"{__package__}.measure"),
    options=settings.Options,
    top_level_keys=True,
    floors=settings.Floors,
    reads=(*settings.READS, "duration"),
    needs=Needs(model=False),
    prepare=Lazy(f"{__package__}.measure", "prepare"),
    summarize=Lazy(f"{__package__}.measure", "summarize"),
    judges_hosts=True,
    metrics=metrics_in(metrics),
    checks=metrics.CHECKS,
    view=view.view,
)
