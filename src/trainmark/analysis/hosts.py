"""What the hosts' counters say about a run."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainmark.analysis import stats
from trainmark.core.result import Finding, Labels, Metric, Samples
from trainmark.core.units import name_all

BENCHMARK = "hosts"

_NOTABLY_THROTTLED = 0.1
_LOOPBACKS = ("lo", "lo0")


class Sample(NamedTuple):
    name: str
    unit: str
    device: str
    value: float


@dataclass
class Readings:
    """One host's counters."""

    started: float
    """By the wall clock."""
    missing_disks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    series: dict[tuple[str, str, str], list[float]] = field(default_factory=dict)
    """By name, unit and device. The device is empty for the host as a whole, and for `sample_time`."""

    def of(self, name: str) -> dict[str, list[float]]:
        return {device: values for (each, _, device), values in self.series.items() if each == name}

    def mean(self, values: Sequence[float]) -> float:
        """Over time: the last sample covers less than the others."""
        times_s = self.of("sample_time")[""][: len(values)]
        spans_s = (end - start for start, end in itertools.pairwise([0.0, *times_s]))
        return sum(value * span_s for value, span_s in zip(values, spans_s, strict=True)) / times_s[-1]


def counters(readings: Readings, host: str) -> Iterator[Metric | Samples]:
    """The samples of the CPUs and the disks, and their means."""
    for (name, unit, device), values in readings.series.items():
        labels: Labels = {"host": host, "device": device} if device else {"host": host}
        if name.startswith(("cpu_", "disk_", "sample_time")):
            yield Samples(name=name, unit=unit, labels=labels, values=values)
            if name != "sample_time" and not name.endswith("_wait"):
                mean, spread = readings.mean(values), stats.describe(values)
                yield Metric(name=name, unit=unit, labels=labels, value=mean, stats=spread)


def observations(by_host: Mapping[str, Readings], during: str) -> Iterator[Metric | Samples | Finding]:
    """Every sample, and a few figures for each host. Of its GPUs, the figures are the worst one's."""
    for host, readings in by_host.items():
        if not readings.series:
            continue
        labels: Labels = {"host": host, "during": during}
        for (name, unit, device), values in readings.series.items():
            if not name.startswith("disk_"):
                own = labels | {"device": device} if device else labels
                rounded = [round(value, 4) for value in values]
                yield Samples(benchmark=BENCHMARK, name=name, unit=unit, labels=own, values=rounded)
        for name, unit, value in _figures(readings):
            yield Metric(benchmark=BENCHMARK, name=name, unit=unit, labels=labels, value=value)
        yield from _throttling(readings, host, during)


def warnings(by_host: Mapping[str, Readings], hosts_gpus: Mapping[str, int]) -> Iterator[str]:
    """`hosts_gpus` is how many of the job's GPUs each host has."""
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


def _figures(readings: Readings) -> Iterator[tuple[str, str, float]]:
    def means(name: str) -> dict[str, float]:
        return {device: readings.mean(values) for device, values in readings.of(name).items()}

    yield "host_cpu_busy", "fraction", sum(means(f"cpu_{part}")[""] for part in ("user", "nice", "system"))
    yield "host_memory_used", "bytes", max(readings.of("memory_used")[""])
    for way in ("receive", "send"):
        rates = means(f"network_{way}_bandwidth").items()
        # A bond or a bridge counts its members' bytes again, so they cannot be added up.
        busiest = max((rate for device, rate in rates if device not in _LOOPBACKS), default=0.0)
        yield f"host_{way}_bandwidth", "bytes/s", busiest
    for name, unit, worst in (
        ("gpu_utilization", "fraction", min),
        ("gpu_clock", "Hz", min),
        ("gpu_throttled", "fraction", max),
        ("gpu_power_capped", "fraction", max),
    ):
        if values := means(name).values():
            yield name, unit, worst(values)
    if heats := readings.of("gpu_temperature"):
        yield "gpu_temperature", "C", max(map(max, heats.values()))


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
