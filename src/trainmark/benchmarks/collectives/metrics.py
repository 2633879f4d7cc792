"""The figures of collectives."""

import math
from collections.abc import Iterator, Mapping, Sequence

from trainmark.analysis import stats
from trainmark.core.messages import bus_factor
from trainmark.core.result import Labels, Metric, Samples

_MIN_SIZES = 3


def figures(times_by_rank: Sequence[Sequence[float]], labels: Labels) -> Iterator[Metric | Samples]:
    """From the rank whose calls took longest in all. The slowest of each call would count a wait twice."""
    times_s = list(max(times_by_rank, key=math.fsum))
    mean = stats.mean(times_s)
    yield Samples(name="latency", unit="seconds", labels=labels, values=times_s)
    yield Metric(
        name="latency",
        unit="seconds",
        labels=labels,
        value=mean.value,
        ci95=mean.ci95,
        stats=stats.describe(times_s),
    )
    if size_bytes := int(labels["size_bytes"]):
        factor = bus_factor(str(labels["op"]), int(labels["ranks"]))
        for name, moved_bytes in (
            ("algorithm_bandwidth", size_bytes),
            ("bus_bandwidth", size_bytes * factor),
        ):
            yield Metric(name=name, unit="bytes/s", labels=labels, value=moved_bytes / mean.value)


def fit(times_s: Mapping[int, float]) -> tuple[float, float] | None:
    """The latency and the bandwidth for which latency + size / bandwidth has the least relative errors.

    None if the sizes are too few, or too alike to show both.
    """
    if len(times_s) < _MIN_SIZES or max(times_s.values()) < 2 * min(times_s.values()):
        return None
    weights = {size: seconds**-2 for size, seconds in times_s.items()}
    mean_size = sum(weight * size for size, weight in weights.items()) / sum(weights.values())
    mean_s = sum(weight * times_s[size] for size, weight in weights.items()) / sum(weights.values())
    spread = sum(weight * (size - mean_size) ** 2 for size, weight in weights.items())
    slope = (
        sum(weight * (size - mean_size) * (times_s[size] - mean_s) for size, weight in weights.items())
        / spread
    )
    latency_s = mean_s - slope * mean_size
    return (latency_s, 1 / slope) if slope > 0 and latency_s > 0 else None
