"""How far the change of a figure between two runs can be off by chance."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainmark.analysis import stats
from trainmark.comparison.rules import Rule, rule_for
from trainmark.core.result import Metric, Result, Samples

Key = tuple[str, str, str, frozenset[tuple[str, object]]]

_BATCHES = 10
_MAX_FREEDOM = 100


class Error(NamedTuple):
    """A standard error."""

    size: float
    freedom: int


def key_of(metric: Metric) -> Key:
    """What makes two runs' metrics the same figure. When a window ended is measured, so it is left out."""
    labels = frozenset(each for each in metric.labels.items() if each[0] != "end_s")
    return metric.benchmark, metric.name, metric.unit, labels


def needs_samples(result: Result) -> bool:
    return any(
        each.benchmark == "links" or (each.benchmark == "io" and "epoch" in each.labels)
        for each in result.metrics
    )


def gather(samples: Iterable[Samples]) -> dict[str, list[float]]:
    """The job's steps in each phase of `io`, and the figures of every link."""
    series: dict[str, list[float]] = {}
    ends_s: dict[tuple[str, object], list[float]] = {}
    for each in samples:
        if each.benchmark == "links":
            series.setdefault(f"median_{each.name}", []).extend(each.values)
        elif (each.benchmark, each.name) == ("io", "step_time"):
            epoch = str(each.labels.get("phase")), each.labels.get("epoch")
            own_s = list(itertools.accumulate(each.values))
            ends_s[epoch] = list(map(max, ends_s.get(epoch, own_s), own_s))
    for (phase, _), ends in ends_s.items():
        series.setdefault(phase, []).extend(end - start for start, end in itertools.pairwise([0.0, *ends]))
    return series


@dataclass(frozen=True)
class Side:
    """One of the two runs."""

    result: Result
    metrics: dict[Key, Metric]
    series: dict[str, list[float]]

    @classmethod
    def of(cls, result: Result, series: dict[str, list[float]]) -> "Side":
        return cls(result, {key_of(each): each for each in result.metrics}, series)

    def error(self, metric: Metric, rule: Rule | None, *, relative: bool) -> Error | None:
        noise = rule.noise if rule else "interval"
        timing = self._beside(metric, rule.source) if rule and rule.source else metric
        if timing is None or (relative and timing.value <= 0):
            return None
        scale = timing.value if relative else 1.0
        if noise == "spread" and timing.stats and (count := timing.stats.count) > 1:
            return Error(timing.stats.std / math.sqrt(count) / scale, count - 1)
        if noise not in ("interval", "job") or not timing.ci95:
            return None
        size, freedom = stats.standard_error(abs(timing.ci95[1] - timing.ci95[0]) / 2, self._count(timing))
        # A job's ranks settle on cores, buffers and routes. More calls do not average that out.
        return Error(size * math.sqrt(freedom + 1 if noise == "job" else 1) / scale, freedom)

    def without_samples(self) -> list[Metric]:
        """The judged figures whose noise is in samples that are not there."""
        return [
            each
            for each in self.metrics.values()
            if (rule := rule_for(each))
            and rule.noise in ("steps", "links")
            and not self.series.get(_series_name(each, rule))
        ]

    def _beside(self, metric: Metric, name: str) -> Metric | None:
        return self.metrics.get((metric.benchmark, name, "seconds", key_of(metric)[3]))

    def _count(self, metric: Metric) -> int:
        """Of the values that its interval was made from."""
        if metric.benchmark == "tune":
            return int(next((each.value for each in self.result.select("confirming_rounds")), _BATCHES))
        for timing in (metric, self._beside(metric, "step_time"), self._beside(metric, "exposed_sync_time")):
            if timing and timing.stats:
                return timing.stats.count // (3 if metric.name == "throughput_drift" else 1)
        return _BATCHES


def of_change(sides: tuple[Side, Side], key: Key, rule: Rule | None, *, relative: bool) -> Error | None:
    """Of the logarithm of the ratio if `relative`, else of the difference. None if it is not known."""
    if rule and rule.noise in ("steps", "links"):
        name = _series_name(sides[0].metrics[key], rule)
        error = _paired(*(side.series.get(name, []) for side in sides))
        if error and rule.noise == "links":  # timed in one job, as the calls of a collective are
            return Error(error.size * math.sqrt(error.freedom + 1), error.freedom)
        return error
    first, second = (side.error(side.metrics[key], rule, relative=relative) for side in sides)
    if not first or not second:
        return None
    if not (size := math.hypot(first.size, second.size)):
        return first
    # Welch's degrees of freedom, rounded down.
    freedom = 1 / sum((each.size / size) ** 4 / each.freedom for each in (first, second))
    return Error(size, max(1, min(int(freedom + 1e-9), _MAX_FREEDOM)))


def _series_name(metric: Metric, rule: Rule) -> str:
    return str(metric.labels.get("phase")) if rule.noise == "steps" else metric.name


def _paired(before: Sequence[float], after: Sequence[float]) -> Error | None:
    """Batch against batch, so that what both runs share, such as a cold first epoch, is not noise."""
    if (count := min(len(before), len(after), _BATCHES)) < 2:
        return None
    old, new = ([statistics.fmean(batch) for batch in stats.split(each, count)] for each in (before, after))
    if min(sum(old), sum(new)) <= 0:
        return None
    residuals = [count * (b / sum(new) - a / sum(old)) for a, b in zip(old, new, strict=True)]
    return Error(statistics.stdev(residuals) / math.sqrt(count), count - 1)
