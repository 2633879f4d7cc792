"""Turning the hosts' sampled counters into metrics, findings and warnings."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from trainmark.analysis.hosts import Readings
from trainmark.benchmarks.hosts import metrics
from trainmark.core.result import Finding, Labels, Metric, MetricDef, Samples, Unknown
from trainmark.core.units import name_all

NAME = "hosts"
_NOTABLY_THROTTLED = 0.1
_LOOPBACKS = ("lo", "lo0")


def observations(
    by_host: Mapping[str, Readings], during: str
) -> Iterator[Metric | Samples | Finding | Unknown]:
    """Yield every sample, and a few metrics for each host. Its GPU metrics are those of its worst GPU."""
    unknown: dict[tuple[str, str], list[str]] = defaultdict(list)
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
            if isinstance(value, str):
                unknown[definition.name, value].append(host)
            else:
                yield definition.metric(value, labels).model_copy(update={"benchmark": NAME})
        yield from _throttling(readings, host, during)
    for (name, what), hosts in unknown.items():
        yield Unknown(benchmark=NAME, name=name, message=f"On {name_all(hosts)}, {what}.")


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


def _summarize(readings: Readings) -> Iterator[tuple[MetricDef, float | str]]:
    """Yield each metric's value, or words on why it is unknown."""
    if readings.means("cpu_idle"):
        yield metrics.CPU_BUSY, sum(readings.means(f"cpu_{part}")[""] for part in ("user", "nice", "system"))
    elif len(readings.of("sample_time")[""]) > 1:
        yield metrics.CPU_BUSY, "the CPUs' load is unknown: the kernel's counters stand still"
    yield metrics.MEMORY_USED, max(readings.of("memory_used")[""])
    for way, definition in (("receive", metrics.RECEIVED), ("send", metrics.SENT)):
        rates = readings.means(f"network_{way}_bandwidth").items()
        # A bond or a bridge counts its members' bytes again, so they cannot be added up.
        busiest = max((rate for device, rate in rates if device not in _LOOPBACKS), default=0.0)
        unknown = "the network's traffic is unknown: the kernel shows no counters of any interface"
        yield definition, busiest if readings.has_interfaces else unknown
    for definition, worst in (
        (metrics.GPU_UTILIZATION, min),
        (metrics.GPU_CLOCK, min),
        (metrics.GPU_THROTTLED, max),
        (metrics.GPU_POWER_CAPPED, max),
    ):
        if values := readings.means_at_work(definition.name).values():
            yield definition, worst(values)
        elif readings.of(definition.name):
            yield (
                definition,
                "the GPUs' counters under load are unknown for a benchmark that no sample saw at work",
            )
        elif readings.has_gpus:
            yield definition, "some of the GPUs' counters are unknown, because NVML did not give them"
    if heats := readings.of("gpu_temperature"):
        yield metrics.GPU_TEMPERATURE, max(map(max, heats.values()))


def _throttling(readings: Readings, host: str, during: str) -> Iterator[Finding]:
    for device, share in readings.means_at_work("gpu_throttled").items():
        if share >= _NOTABLY_THROTTLED:
            heats = readings.of("gpu_temperature").get(device)
            yield Finding(
                kind="gpu_throttling",
                hosts=[host],
                message=f"On {host}, {device} was slowed down by heat or by its power supply for {share:.0%} "
                f"of its work in {during}{f', at up to {max(heats):.0f} C' if heats else ''}.",
            )
