"""The metrics of `collectives`, with the labels `op`, `ranks`, `dtype` and (not for the fit) `size_bytes`."""

import math
from collections.abc import Iterator, Mapping, Sequence

from trainmark.analysis.stats import timing
from trainmark.benchmarks.collectives.operations import bus_factor
from trainmark.core.result import CheckDef, Labels, Metric, MetricDef, Samples

LATENCY = MetricDef(
    "latency",
    "seconds",
    "The time of a call, on the rank whose calls took longest in total. On GPUs the calls are queued",
    better="lower",
    noise="job",
)
BLOCKING_LATENCY = MetricDef(
    "blocking_latency", "seconds", "On GPUs, the latency of calls that are each waited for, up to 1 GiB"
)
ALGORITHM_BANDWIDTH = MetricDef("algorithm_bandwidth", "bytes/s", "Message size / latency")
BUS_BANDWIDTH = MetricDef(
    "bus_bandwidth",
    "bytes/s",
    "Algorithm bandwidth x the operation's factor, as in nccl-tests",
    better="higher",
    noise="job",
    source="latency",
)
WRONG_VALUES = MetricDef(
    "wrong_values", "count", "The wrong elements in one untimed call before the timed ones, and one after"
)
FITTED_LATENCY = MetricDef("fitted_latency", "seconds", "L in the fit: median time = L + message size / B")
FITTED_BANDWIDTH = MetricDef(
    "fitted_bandwidth", "bytes/s", "B in the fit: median time = L + message size / B"
)
CORRECT = CheckDef("collectives_correct", "Collectives correct", "No element was wrong")
_MIN_SIZES = 3
_STILL_RISING = 1.1


def of_calls(times_by_rank: Sequence[Sequence[float]], labels: Labels) -> Iterator[Metric | Samples]:
    """Use the rank whose calls took longest in all. The slowest of each call would count a wait twice."""
    times_s = max(times_by_rank, key=math.fsum)
    yield from timing(LATENCY, times_s, labels)
    yield from bandwidths(math.fsum(times_s) / len(times_s), labels)


def of_blocking_calls(times_by_rank: Sequence[Sequence[float]], labels: Labels) -> Iterator[Metric | Samples]:
    yield from timing(BLOCKING_LATENCY, max(times_by_rank, key=math.fsum), labels)


def bandwidths(latency_s: float, labels: Labels) -> Iterator[Metric]:
    if size_bytes := int(labels["size_bytes"]):
        rate = size_bytes / latency_s
        yield ALGORITHM_BANDWIDTH.metric(rate, labels)
        yield BUS_BANDWIDTH.metric(rate * bus_factor(str(labels["op"]), int(labels["ranks"])), labels)


def still_rises(times_s: Mapping[int, float]) -> bool:
    """Whether the largest size has 10% more bandwidth than every size up to about a quarter of it.

    The sizes in between do not count, because a curve can be flat for one doubling and then rise again.
    A sweep that is too narrow for that is judged by its smallest size.
    """
    *smaller, largest = sorted(times_s)
    earlier = [size for size in smaller if 3 * size <= largest] or smaller[:1]
    rates = [size / times_s[size] for size in earlier]
    return bool(rates) and largest / times_s[largest] > _STILL_RISING * max(rates)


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
