"""The sampled counters of a host."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Sample(NamedTuple):
    name: str
    unit: str
    device: str
    value: float


@dataclass
class Readings:
    """One host's counters."""

    started: float
    """The time of the first sample, by the wall clock."""
    missing_disks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_interfaces: bool = True
    """Whether the kernel shows the counters of any network interface. An idle one has no series."""
    has_gpus: bool = False
    series: dict[tuple[str, str, str], list[float]] = field(default_factory=dict)
    """By name, unit and device. The device is empty for the host as a whole, and for `sample_time`."""
    timed_means: dict[tuple[str, str], float] = field(default_factory=dict)
    """By name and device, the means over a benchmark's timed spans, if it has measured them."""

    def of(self, name: str) -> dict[str, list[float]]:
        return {device: values for (each, _, device), values in self.series.items() if each == name}

    def means(self, name: str) -> dict[str, float]:
        """Each device's mean, over the timed spans if there are such means, and else over all samples."""
        if timed := {device: mean for (each, device), mean in self.timed_means.items() if each == name}:
            return timed
        return {device: self._mean(list(enumerate(values))) for device, values in self.of(name).items()}

    def means_at_work(self, name: str) -> dict[str, float]:
        """Each GPU's mean over the samples in which it ran a kernel, without the GPUs that never did.

        If a GPU does not tell its utilization, all its samples count.
        """
        utilizations, found = self.of("gpu_utilization"), {}
        for device, values in self.of(name).items():
            busy = utilizations.get(device) or [1.0] * len(values)
            if kept := [(index, value) for index, value in enumerate(values[: len(busy)]) if busy[index]]:
                found[device] = self._mean(kept)
        return found

    def _mean(self, samples: Sequence[tuple[int, float]]) -> float:
        """Weigh each value by the time that the sample of its index covers, which is less for the last."""
        spans_s = [end - start for start, end in itertools.pairwise([0.0, *self.of("sample_time")[""]])]
        return statistics.fmean([value for _, value in samples], [spans_s[index] for index, _ in samples])
