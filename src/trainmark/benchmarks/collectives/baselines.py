"""What `compare` sets side by side when two runs on GPUs were timed differently, or ended at other sizes."""

from collections.abc import Iterator

from trainmark.benchmarks.collectives import metrics
from trainmark.benchmarks.collectives.settings import DEFAULT_MAX_SIZE
from trainmark.core.result import Metric, Result

_Labels = frozenset[tuple[str, object]]
_FROM_QUEUED_CALLS = (metrics.LATENCY.name, metrics.ALGORITHM_BANDWIDTH.name, metrics.BUS_BANDWIDTH.name)


def comparable(result: Result, other: Result) -> list[Metric]:
    if not result.system.device == other.system.device == "cuda":
        return result.metrics
    return _within_reach(list(_timed_alike(result, other)), other)


def _timed_alike(result: Result, other: Result) -> Iterator[Metric]:
    """The first release waited for each call, so its `latency` is today's `blocking_latency`."""
    waited = _measured(other, metrics.LATENCY.name) - _measured(other, metrics.BLOCKING_LATENCY.name)
    replaced = waited & _measured(result, metrics.BLOCKING_LATENCY.name)
    for metric in result.metrics:
        if "size_bytes" not in metric.labels:  # a fit, which is made from `latency`
            yield from () if replaced else [metric]
        elif _labels(metric) not in replaced:
            yield metric
        elif metric.name == metrics.BLOCKING_LATENCY.name:
            yield metric.model_copy(update={"name": metrics.LATENCY.name})
            for rate in metrics.bandwidths(metric.value, metric.labels):
                yield rate.model_copy(update={"benchmark": metric.benchmark})
        elif metric.name not in _FROM_QUEUED_CALLS:
            yield metric


def _within_reach(own: list[Metric], other: Result) -> list[Metric]:
    """Leave out the large sizes at which the other run's sweep had ended for want of memory or time."""
    max_size = other.settings.get("max_size")
    if other.status != "complete" or not isinstance(max_size, int):
        return own
    reached: dict[_Labels, int] = {}
    for each in other.select(metrics.LATENCY.name):
        reached[_sweep(each)] = max(reached.get(_sweep(each), DEFAULT_MAX_SIZE), _size(each))
    return [each for each in own if not reached.get(_sweep(each), max_size) < _size(each) <= max_size]


def _measured(result: Result, name: str) -> set[_Labels]:
    return set(map(_labels, result.select(name)))


def _labels(metric: Metric) -> _Labels:
    return frozenset(metric.labels.items())


def _sweep(metric: Metric) -> _Labels:
    return frozenset(each for each in metric.labels.items() if each[0] != "size_bytes")


def _size(metric: Metric) -> int:
    return int(metric.labels.get("size_bytes", 0))
