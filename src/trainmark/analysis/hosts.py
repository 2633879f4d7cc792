"""The sampled counters of a host."""

import itertools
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
    series: dict[tuple[str, str, str], list[float]] = field(default_factory=dict)
    """By name, unit and device. The device is empty for the host as a whole, and for `sample_time`."""

    def of(self, name: str) -> dict[str, list[float]]:
        return {device: values for (each, _, device), values in self.series.items() if each == name}

    def mean(self, values: Sequence[float]) -> float:
        """The mean weighted by time, since the last sample covers less than the others."""
        times_s = self.of("sample_time")[""][: len(values)]
        spans_s = (end - start for start, end in itertools.pairwise([0.0, *times_s]))
        return sum(value * span_s for value, span_s in zip(values, spans_s, strict=True)) / times_s[-1]
