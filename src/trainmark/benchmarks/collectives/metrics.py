"""The metrics of `collectives`, with the labels `op`, `ranks`, `dtype` and (not for the fit) `size_bytes`."""

import math
from collections.abc import Iterator, Mapping, Sequence

from trainmark.analysis.stats import timing
from trainmark.benchmarks.collectives.operations import bus_factor
from trainmark.core.result import CheckDef, Labels, Metric, MetricDef, Samples

LATENCY = MetricDef(
    "latency",
    "seconds",
    "The time of a call, on the rank whose calls took longest in total",
    better="lower",
    noise="job",
)
ALGORITHM_BANDWIDTH = MetricDef("algorithm_bandwidth", "bytes/s", "Message size / latency", link_rate=True)
BUS_BANDWIDTH = MetricDef(
    "bus_bandwidth",
    "bytes/s",
    "Algorithm bandwidth x the operation's factor, as in nccl-tests",
    better="higher",
    noise="job",
    source="latency",
    link_rate=True,
)
WRONG_VALUES = MetricDef(
    "wrong_values", "count", "The wrong elements in one untimed call before the timed ones, and one after"
)
FITTED_LATENCY = MetricDef("fitted_latency", "seconds", "L in the fit: median time = L + message size / B")
FITTED_BANDWIDTH = MetricDef(
    "fitted_bandwidth", "bytes/s", "B in the fit: median time = L + message size / B", link_rate=True
)
CORRECT = CheckDef("collectives_correct", "Collectives correct", "No element was wrong")
_MIN_SIZES = 3


def of_calls(times_by_rank: Sequence[Sequence[float]], labels: Labels) -> Iterator[Metric | Samples]:
    """Use the rank whose calls took longest in all. The slowest of each call would count a wait twice."""
    times_s = max(times_by_rank, key=math.fsum)
    yield from timing(LATENCY, times_s, labels)
    if size_bytes := int(labels["size_bytes"]):
        rate = size_bytes * len(times_s) / math.fsum(times_s)
        yield ALGORITHM_BANDWIDTH.metric(rate, labels)
        yield BUS_BANDWIDTH.metric(rate * bus_factor(str(labels["op"]), int(labels["ranks"])), labels)


def fit(times_s: Mapping[int, float]) -> tuple[float, float] | None:
    """Fit time = latency + size / bandwidth with the least relative errors, and return the two.

    Return None if the sizes are too few, or too alike to show both.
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
