"""The declaration of `scaling`."""

from dataclasses import replace

from trainmark.analysis.targets import Target
from trainmark.benchmarks.base import FIND_SLOW_ENDS, Benchmark, Lazy, Plan, metrics_in
from trainmark.benchmarks.common.training import warn_of_short_warmup
from trainmark.benchmarks.scaling import diagnosis, metrics, view
from trainmark.core.jobs import doublings
from trainmark.core.units import parse_count


def _sweep_sizes(plan: Plan, *_: object) -> Plan:
    """A single count is swept in doublings. A list gains 1, which is the baseline."""
    try:
        sizes = doublings(parse_count(plan.given.get("ranks")))
    except ValueError:
        sizes = tuple(sorted({1, *plan.settings.ranks}))
    return replace(plan, settings=plan.settings.model_copy(update={"ranks": sizes}))


benchmark = Benchmark(
    summary="Throughput, step time and efficiency at each world size",
    run=Lazy(f"{__package__}.measure"),
    reads=("steps", "balance", "tolerance"),
    fit=_sweep_sizes,
    prepare=warn_of_short_warmup,
    diagnose=FIND_SLOW_ENDS,
    metrics=metrics_in(metrics),
    targets=[
        Target(
            metrics.EFFICIENCY,
            0.85,
            "Minimum scaling efficiency at the largest world size",
            largest_only=True,
            explain=diagnosis.explain,
            weight=40,
        )
    ],
    view=view.view,
    track=view.track,
)
