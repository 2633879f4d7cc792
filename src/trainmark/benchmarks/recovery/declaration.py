"""The declaration of `recovery`."""

from trainmark.analysis.targets import Target
from trainmark.benchmarks.base import Benchmark, Command, Lazy, Needs, metrics_in
from trainmark.benchmarks.recovery import metrics, settings, view
from trainmark.core import keys
from trainmark.core.result import Result


def _repeat(result: Result, command: Command) -> None:
    """Left out, the default scenarios shrink to the sizes. Given to `recovery` alone, they set the sizes."""
    stored, default = keys.dotted(result.settings), keys.dotted(settings.Options().model_dump(mode="json"))
    if scenarios := stored.get("scenarios"):
        sizes = sorted({int(each.partition(":")[0]) for each in scenarios.split(",")})
        are_default = scenarios == default["scenarios"] and stored["ranks"][-1] >= sizes[-1]
        if not are_default and (len(result.benchmarks) > 1 or sizes == stored["ranks"]):
            command.values["scenarios"] = scenarios


benchmark = Benchmark(
    summary="Time from a killed or hung rank to the next step",
    example="run recovery fault=hang",
    run=Lazy(f"{__package__}.measure"),
    options=settings.Options,
    top_level_keys=True,
    reads=("fault", "heartbeat_timeout"),
    needs=Needs(preload=["torch._inductor.config"]),  # turning on deterministic kernels imports it
    fit=settings.fit,
    prepare=Lazy(f"{__package__}.measure", "prepare"),
    metrics=metrics_in(metrics),
    checks=[metrics.RECOVERED],
    targets=[
        Target(
            metrics.TIME,
            30.0,
            "Maximum recovery time in any scenario",
            explain=view.explain,
            where=lambda metric: f"at {view.describe_scenario(metric)}",
            weight=15,
        )
    ],
    view=view.view,
    repeat=_repeat,
)
