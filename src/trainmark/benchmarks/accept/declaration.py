"""The declaration of `accept`."""

from dataclasses import replace
from typing import TYPE_CHECKING

from trainmark.benchmarks.accept import metrics, schedule, settings, view
from trainmark.benchmarks.base import Benchmark, Command, Lazy, Needs, Plan, metrics_in
from trainmark.benchmarks.health import metrics as health_metrics
from trainmark.benchmarks.health.settings import READS
from trainmark.cluster.host import facts
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.units import format_seconds

if TYPE_CHECKING:
    from trainmark.cluster.base import Cluster


def _fit(plan: Plan, name: str, _: "Cluster") -> Plan:
    given, budget_s = plan.settings, plan.top_level(settings.Options).budget
    if given.device == "emulated":
        raise UsageError(f"{name} never emulates; leave out --device, or give cpu to test the CPUs")
    if budget_s < settings.LEAST_BUDGET_S:
        raise UsageError(
            f"budget={format_seconds(budget_s)}: must be at least {format_seconds(settings.LEAST_BUDGET_S)}; "
            "a bare number is seconds, so write 10min for minutes"
        )
    timeout_s = schedule.default_timeout_s(budget_s, has_gpus=facts.has_gpu_driver())
    timeout_s = given.timeout if "timeout" in plan.given else timeout_s
    return replace(plan, settings=given.model_copy(update={"ranks": given.ranks[-1:], "timeout": timeout_s}))


def _repeat(result: Result, command: Command) -> None:
    command.words, budget_s = ["accept"], float(str(result.settings["budget"]))
    if result.system.launcher:  # a host that was absent must not shrink the next run
        del command.options[:2]
    if "--device" in command.options:
        del command.options[-2:]
    command.values = {key: each for key, each in command.values.items() if key not in ("steps", "warmup")}
    command.values["budget"] = budget_s
    command.values["timeout"] = result.settings["timeout"]
    if command.values["timeout"] == schedule.default_timeout_s(
        budget_s, has_gpus=result.system.device == "cuda"
    ):
        del command.values["timeout"]


benchmark = Benchmark(
    summary="Whether to sign for a cluster, and which hosts go back",
    example="accept budget=15min -o accepted",
    usual=(
        *("accelerator", "gpus_per_host", "budget", "tolerance", "health.ports", "targets.gemm"),
        *("targets.memory_bandwidth", "targets.link_bandwidth", "targets.bus_bandwidth"),
    ),
    run=Lazy(f"{__package__}.measure"),
    options=settings.Options,
    top_level_keys=True,
    floors=settings.Floors,
    quick={"budget": settings.QUICK_BUDGET_S},
    reads=(*READS, "duration"),
    needs=Needs(model=False, every_host=False),
    fit=_fit,
    prepare=Lazy(f"{__package__}.measure", "prepare"),
    summarize=Lazy("trainmark.benchmarks.health.measure", "summarize"),
    judges_hosts=True,
    metrics=[*metrics_in(health_metrics), *metrics_in(metrics)],
    checks=metrics.CHECKS,
    view=view.view,
    repeat=_repeat,
)
