"""Statistics of timings."""

import functools
import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainmark.core.result import Interval, Labels, Metric, MetricDef, Samples, Stats

_MAX_BATCHES = 10


@dataclass(frozen=True)
class Estimate:
    value: float
    margin: float | None = None
    """Half the width of the 95% interval."""

    @property
    def ci95(self) -> Interval | None:
        return None if self.margin is None else (self.value - self.margin, self.value + self.margin)

    def metric(self, definition: MetricDef, labels: Labels) -> Metric:
        return definition.metric(self.value, labels, self.ci95)

    def over(self, other: "Estimate") -> "Estimate":
        """The ratio of two independent estimates."""
        ratio = self.value / other.value
        if self.margin is None or other.margin is None:
            return Estimate(ratio)
        return Estimate(ratio, math.hypot(self.margin, ratio * other.margin) / abs(other.value))


def split(values: Sequence[float], parts: int) -> list[Sequence[float]]:
    """Cut the values into at most `parts` consecutive batches of nearly equal length."""
    parts = min(parts, len(values))
    edges = [len(values) * part // parts for part in range(parts + 1)]
    return [values[start:end] for start, end in itertools.pairwise(edges)]


def mean(values: Sequence[float]) -> Estimate:
    """The mean, with an interval from the means of consecutive batches.

    A slow step tends to follow a slow step, so an interval from single steps would be too narrow.
    """
    means = [statistics.fmean(batch) for batch in split(values, _MAX_BATCHES)]
    if len(means) < 2:
        return Estimate(statistics.fmean(values))
    return Estimate(
        statistics.fmean(values), student(0.95, len(means) - 1) * statistics.stdev(means) / len(means) ** 0.5
    )


def paired_ratio(parts: Sequence[float], wholes: Sequence[float]) -> Estimate:
    """The sum of `parts` over the sum of `wholes`, where each part was measured with its whole."""
    ratio, whole = math.fsum(parts) / math.fsum(wholes), statistics.fmean(wholes)
    residuals = [(part - ratio * each) / whole for part, each in zip(parts, wholes, strict=True)]
    return Estimate(ratio, mean(residuals).margin)


def standard_error(margin: float, count: int) -> tuple[float, int]:
    """Recover the standard error and the degrees of freedom from the margin of a `mean` of `count` values."""
    freedom = max(1, min(count, _MAX_BATCHES) - 1)
    return margin / student(0.95, freedom), freedom


@functools.cache
def student(confidence: float, freedom: int) -> float:
    """The t for which P(|T| < t) = confidence, where T has Student's distribution."""
    odd = freedom % 2

    def within(angle: float) -> float:
        """For whole degrees of freedom it is a finite series in the angle atan(t / sqrt(freedom))."""
        term, total = math.cos(angle) ** odd, 0.0
        for power in range(odd, freedom - 1, 2):
            total += term
            term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
        return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total

    low, high = 0.0, math.pi / 2
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if within(middle) < confidence else (low, middle)
    return math.sqrt(freedom) * math.tan(low)


def percentile(values: Sequence[float], fraction: float) -> float:
    """Interpolates between the two nearest values."""
    ordered = sorted(values)
    position = fraction * (len(ordered) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def describe(values: Sequence[float]) -> Stats:
    return Stats(
        count=len(values),
        mean=statistics.fmean(values),
        std=statistics.stdev(values) if len(values) > 1 else 0.0,
        min=min(values),
        median=percentile(values, 0.5),
        p90=percentile(values, 0.9),
        p99=percentile(values, 0.99),
        max=max(values),
    )


def timing(
    definition: MetricDef, values: Sequence[float], labels: Labels | None = None
) -> Iterator[Samples | Metric]:
    """Yield the raw samples of a timing, and then their mean with its 95% interval and percentiles."""
    estimate = mean(values)
    yield definition.samples(values, labels)
    yield definition.metric(estimate.value, labels, estimate.ci95, describe(values))
