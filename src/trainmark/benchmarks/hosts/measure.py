"""Turning the hosts' sampled counters into metrics, findings and warnings."""

from collections.abc import Iterator, Mapping

from trainmark.analysis.hosts import Readings
from trainmark.benchmarks.hosts import metrics
from trainmark.core.result import Finding, Labels, Metric, MetricDef, Samples
from trainmark.core.units import name_all

NAME = "hosts"
_NOTABLY_THROTTLED = 0.1
_LOOPBACKS = ("lo", "lo0")


def observations(by_host: Mapping[str, Readings], during: str) -> Iterator[Metric | Samples | Finding]:
    """Yield every sample, and a few metrics for each host. Its GPU metrics are those of its worst GPU."""
    for host, readings in by_host.items():
        if not readings.series:
            continue
        labels: Labels = {"host": host, "during": during}
        for (name, unit, device), values in readings.series.items():
            if not name.startswith("disk_"):
                own = labels | {"device": device} if device else labels
                rounded = [round(value, 4) for value in values]
                yield Samples(benchmark=NAME, name=name, unit=unit, labels=own, values=rounded)
        for definition, value in _summarize(readings):
            yield definition.metric(value, labels).model_copy(update={"benchmark": NAME})
        yield from _throttling(readings, host, during)


def warnings(by_host: Mapping[str, Readings], hosts_gpus: Mapping[str, int]) -> Iterator[str]:
    """Say what could not be sampled. `hosts_gpus` is how many of the job's GPUs each host has."""
    short = [
        host
        for host, readings in by_host.items()
        if not readings.notes and len(readings.of("gpu_clock")) < hosts_gpus.get(host, 0)
    ]
    if short:
        yield f"On {name_all(short)}, some GPUs were not sampled: the first rank there cannot see them."
    for note in dict.fromkeys(note for readings in by_host.values() for note in readings.notes):
        hosts = [host for host, readings in by_host.items() if note in readings.notes]
        yield f"On {name_all(hosts)}, {note}."


def _summarize(readings: Readings) -> Iterator[tuple[MetricDef, float]]:
    def means(name: str) -> dict[str, float]:
        return {device: readings.mean(values) for device, values in readings.of(name).items()}

    yield metrics.CPU_BUSY, sum(means(f"cpu_{part}")[""] for part in ("user", "nice", "system"))
    yield metrics.MEMORY_USED, max(readings.of("memory_used")[""])
    for way, definition in (("receive", metrics.RECEIVED), ("send", metrics.SENT)):
        rates = means(f"network_{way}_bandwidth").items()
        # A bond or a bridge counts its members' bytes again, so they cannot be added up.
        busiest = max((rate for device, rate in rates if device not in _LOOPBACKS), default=0.0)
        yield definition, busiest
    for definition, worst in (
        (metrics.GPU_UTILIZATION, min),
        (metrics.GPU_CLOCK, min),
        (metrics.GPU_THROTTLED, max),
        (metrics.GPU_POWER_CAPPED, max),
    ):
        if values := means(definition.name).values():
            yield definition, worst(values)
    if heats := readings.of("gpu_temperature"):
        yield metrics.GPU_TEMPERATURE, max(map(max, heats.values()))


def _throttling(readings: Readings, host: str, during: str) -> Iterator[Finding]:
    for device, values in readings.of("gpu_throttled").items():
        if (share := readings.mean(values)) >= _NOTABLY_THROTTLED:
            heats = readings.of("gpu_temperature").get(device)
            yield Finding(
                kind="gpu_throttling",
                hosts=[host],
                message=f"On {host}, {device} was slowed down by heat or by its power supply for {share:.0%} "
                f"of {during}{f', at up to {max(heats):.0f} C' if heats else ''}.",
            )
