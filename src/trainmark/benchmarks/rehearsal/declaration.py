"""The declaration of `rehearsal`."""

from trainmark.benchmarks.base import FIND_SLOW_ENDS, Benchmark, Lazy, Needs, metrics_in
from trainmark.benchmarks.rehearsal import metrics, settings, view

benchmark = Benchmark(
    summary="The whole job with its data, checkpoints and failures: goodput",
    example="run rehearsal -n 4 duration=2min mtbf=30s checkpoint_every=5s",
    usual=(
        *("duration", "checkpoint_every", "mtbf", "fault", "workload", "model", "batch_size", "step_time"),
        *("projection.hosts", "projection.host_mtbf"),
    ),
    run=Lazy(f"{__package__}.measure"),
    options=settings.Options,
    top_level_keys=True,
    open_section=settings.WORKLOAD_PREFIX,
    reads=("balance", "duration", "fault", "heartbeat_timeout", "tolerance"),
    needs=Needs(storage=True),
    fit=settings.fit,
    prepare=Lazy(f"{__package__}.staging", "prepare"),
    diagnose=FIND_SLOW_ENDS,
    metrics=metrics_in(metrics),
    checks=[metrics.RESUMED],
    view=view.view,
    scope=view.scope,
    repeat=Lazy(f"{__package__}.workload", "repeat"),
)
