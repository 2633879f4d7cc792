"""The declaration of `breakdown`."""

from trainmark.benchmarks.base import Benchmark, Lazy, metrics_in
from trainmark.benchmarks.breakdown import metrics, view

benchmark = Benchmark(
    summary="One step, split into compute, the bubble, each axis of communication and the optimizer",
    example="run breakdown -n 4 model=llm parallel.pp=2 accumulate=8",
    usual=(
        *("model", "parallel.tp", "parallel.pp", "parallel.cp", "parallel.ep", "strategy", "batch_size"),
        *("accumulate", "global_batch", "sequence_length", "precision", "recompute", "accelerator", "steps"),
    ),
    run=Lazy(f"{__package__}.measure"),
    reads=("steps", "balance", "tolerance"),
    metrics=metrics_in(metrics),
    checks=[metrics.CORRECT],
    view=view.view,
    scope=view.scope,
)
