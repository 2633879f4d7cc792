"""The declaration of `collectives`."""

from collections.abc import Iterator

from trainmark.benchmarks.base import FIND_SLOW_ENDS, Benchmark, Command, Lazy, Needs, metrics_in
from trainmark.benchmarks.collectives import baselines, metrics, settings, view
from trainmark.core.result import Result
from trainmark.core.units import format_bytes, format_rate, plural


def scope(result: Result) -> Iterator[str]:
    text = "The check of the collectives is that they deliver the right values. It requires no bandwidth"
    # A plug-in's metric may have the same name.
    rates = [
        each for each in result.select(metrics.BUS_BANDWIDTH.name) if each.benchmark not in result.plug_ins
    ]
    if not rates or result.system.shared_gpus:
        yield f"{text}."
        return
    peak = max(rates, key=lambda each: (each.labels["ranks"], each.labels["op"] == "all_reduce", each.value))
    yield (
        f"{text}, so compare that with what the network should give: {peak.labels['op']} on "
        f"{plural(int(peak.labels['ranks']), 'rank')} peaked at a bus bandwidth of "
        f"{format_rate(peak.value)}, with messages of {format_bytes(int(peak.labels['size_bytes']))}."
    )


def repeat(result: Result, command: Command) -> None:
    """On GPUs, `max_size` has another default than its field has."""
    if result.system.device != "cuda" or result.settings.get("size_step"):
        return
    if (max_size := result.settings.get("max_size")) == settings.GPU_MAX_SIZE:
        del command.values["max_size"]
    elif max_size:
        command.values["max_size"] = max_size


benchmark = Benchmark(
    summary="Latency and bandwidth of each collective at each message size",
    example="run collectives -n 8 ops=all_reduce max_size=1GiB",
    usual=("ops", "min_size", "max_size", "dtype", "size_factor", "steps", "tolerance"),
    run=Lazy(f"{__package__}.measure"),
    options=settings.Options,
    top_level_keys=True,
    reads=("steps", "tolerance"),
    needs=Needs(ranks=2, why_ranks="a collective on 1 rank has no bandwidth to measure", model=False),
    prepare=Lazy(f"{__package__}.measure", "prepare"),
    diagnose=FIND_SLOW_ENDS,
    metrics=metrics_in(metrics),
    checks=[metrics.CORRECT],
    view=view.view,
    scope=scope,
    comparable=baselines.comparable,
    repeat=repeat,
)
