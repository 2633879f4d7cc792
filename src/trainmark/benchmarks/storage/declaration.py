"""The declarations of `io` and `io --plan`, and the plan of a run of either."""

from dataclasses import replace

from trainmark.benchmarks.base import Benchmark, Lazy, Needs, Plan, metrics_in
from trainmark.benchmarks.storage import metrics, plan_metrics, samples, scope, view
from trainmark.benchmarks.storage.grid import Grid
from trainmark.core.settings import Settings
from trainmark.workload.reading import WorkloadRequest
from trainmark.workload.schema import Workload

_DALI = ("nvidia-dali-cuda120", "nvidia-dali-cuda130")
_PACKAGES = {
    "pytorch": ("torch",),
    "tensorflow": ("tensorflow", "tensorflow-cpu"),
    "dali": _DALI,
    "native_dali": _DALI,
    "hdf5": ("h5py",),
    "png": ("pillow",),
    "jpeg": ("pillow",),
    "parquet": ("pyarrow",),
}

benchmark = Benchmark(
    summary="Whether the storage keeps up with a workload",
    run=Lazy(f"{__package__}.measure"),
    standalone=True,
    prepare=Lazy(f"{__package__}.measure", "prepare"),
    summarize=Lazy(f"{__package__}.measure", "summarize"),
    metrics=[*metrics_in(metrics), *metrics.PROFILING],
    checks=[*metrics.PHASE_CHECKS.values(), metrics.FED, metrics.UNDERSTOOD],
    view=view.view,
    scope=scope.scope,
    series=samples.job_steps,
    track=samples.track,
    repeat=Lazy(f"{__package__}.repeat", "repeat"),
)
find_max = replace(
    benchmark,
    prepare=Lazy(f"{__package__}.find_max", "Search"),
    run=lambda context: context.prepared.run(),
    summarize=lambda context, status: context.prepared.summarize(status),
)
sweep = replace(find_max, prepare=Lazy(f"{__package__}.sweep", "Sweep"))
requirements = Benchmark(
    summary="What a workload would need",
    run=lambda context: context.prepared,
    standalone=True,
    needs=Needs(ranks=0),
    prepare=Lazy(f"{__package__}.requirements", "calculate"),
    metrics=metrics_in(plan_metrics),
    view=view.view_of_plan,
    repeat=benchmark.repeat,
)


def plan_workload(
    request: WorkloadRequest, *, only_plan: bool = False, searches: bool = False, observer: object = None
) -> Plan:
    """An `observer`, as in measure.py, is told of every step."""
    workload, name = request.workload, "io-plan" if only_plan else "io"
    chosen = requirements if only_plan else find_max if searches else benchmark
    if observer:
        prepare, run = (Lazy(f"{__package__}.measure", each) for each in ("prepare", "run"))
        chosen = replace(
            chosen, prepare=lambda each: prepare(each, observer), run=lambda each: run(each, observer)
        )
    return Plan(
        name,
        {name: chosen},
        Settings.model_construct(
            ranks=(workload.ranks,), device="emulated", timeout=workload.timeout, tolerance=workload.tolerance
        ),
        stored_settings={"workload": request.source} | workload.model_dump(mode="json"),
        options={name: request},
        out=workload.output.folder,
        packages=() if only_plan else _packages(workload),
        warnings=request.notes,
    )


def plan_sweep(grid: Grid) -> Plan:
    plan, requests = plan_workload(grid.request), [each.request for each in grid.points]
    return replace(
        plan,
        benchmarks={plan.name: sweep},
        stored_settings={**plan.stored_settings, "sweep": grid.values},
        options={plan.name: grid},
        packages=list(dict.fromkeys(name for each in requests for name in _packages(each.workload))),
        warnings=tuple(dict.fromkeys(note for each in requests for note in each.notes)),
    )


def _packages(workload: Workload) -> list[str]:
    packages = ["numpy", *_PACKAGES.get(workload.loader_key, ()), *_PACKAGES.get(workload.format_key, ())]
    if workload.workflow.checkpoint and workload.checkpoint.mechanism != "files":
        packages.insert(1, "torch")
    return packages
