"""The declaration of `scaling`."""

from dataclasses import replace

from trainmark.analysis.targets import Target, Unmeasured
from trainmark.benchmarks.base import FIND_SLOW_ENDS, Benchmark, Lazy, Plan, metrics_in
from trainmark.benchmarks.common.training import warn_of_short_warmup
from trainmark.benchmarks.scaling import diagnosis, metrics, view
from trainmark.core.settings import Settings
from trainmark.core.units import parse_count
from trainmark.parallel.sizes import sweep, why_none_smaller


def _sweep_sizes(plan: Plan, *_: object) -> Plan:
    """A single count is swept in doublings. A list gains the baseline: the smallest job that can run."""
    settings = plan.settings
    try:
        sizes = sweep(settings, parse_count(plan.given.get("ranks")), plan.room)
    except ValueError:
        baseline = min(sweep(settings, settings.ranks[-1], plan.room)[0], settings.ranks[0])
        sizes = tuple(sorted({baseline, *settings.ranks}))
    settings = settings.model_copy(update={"ranks": sizes})
    return replace(plan, settings=settings).warned(*why_none_smaller(settings, plan.room))


def _only_the_baseline(settings: Settings) -> Unmeasured | None:
    if (size := settings.ranks[0]) == 1:
        return None
    reason = f"{size} ranks are the smallest job that holds the model, and no larger one ran"
    return Unmeasured(reason, f"Use {2 * size} ranks or more, or a model and layout that need fewer.")


benchmark = Benchmark(
    summary="Throughput, step time and efficiency at each world size",
    example="run scaling -n 1,2,4,8 model=transformer precision=bf16",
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
            unmeasured=_only_the_baseline,
        )
    ],
    view=view.view,
    scope=view.scope,
    track=view.track,
)
