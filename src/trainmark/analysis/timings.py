"""A histogram that summarizes any number of timings in bounded memory."""

import math
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from trainmark.core.result import Stats

_BUCKETS_PER_E = 200
_SHORTEST_S = 1e-9


class Timings:
    """Its percentiles are within 0.25%, and the rest is exact. It also keeps the first `keep` raw values."""

    def __init__(self, keep: int = 0) -> None:
        self.first = array("d")
        self.count = 0
        self._keep = keep
        self._buckets: Counter[int] = Counter()
        self._sum = self._squares = 0.0
        self._min, self._max = math.inf, 0.0

    def add(self, seconds: Sequence[float]) -> None:
        if not seconds:
            return
        values = np.array(seconds)
        self.first.extend(seconds[: self._keep - len(self.first)])
        buckets = np.rint(np.log(np.maximum(values, _SHORTEST_S)) * _BUCKETS_PER_E).astype(np.int64)
        found, counts = np.unique(buckets, return_counts=True)
        self._buckets.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))
        self._note(len(values), float(values.sum()), float(np.square(values).sum()))
        self._min, self._max = min(self._min, float(values.min())), max(self._max, float(values.max()))

    @classmethod
    def merged(cls, parts: Iterable["Timings"]) -> "Timings":
        whole = cls()
        for part in parts:
            whole._buckets.update(part._buckets)
            whole._note(part.count, part._sum, part._squares)
            whole._min, whole._max = min(whole._min, part._min), max(whole._max, part._max)
        return whole

    def describe(self) -> Stats:
        mean = self._sum / self.count
        variance = max(0.0, self._squares - self._sum * mean) / max(1, self.count - 1)
        buckets = sorted(self._buckets)
        values = np.clip(np.exp(np.array(buckets) / _BUCKETS_PER_E), self._min, self._max)
        ends = np.cumsum([self._buckets[bucket] for bucket in buckets])

        def percentile(fraction: float) -> float:
            position = fraction * (self.count - 1)
            below, above = values[np.searchsorted(ends, [math.floor(position), math.ceil(position)], "right")]
            return float(below + (above - below) * (position % 1))

        return Stats(
            count=self.count,
            mean=mean,
            std=math.sqrt(variance),
            min=self._min,
            median=percentile(0.5),
            p90=percentile(0.9),
            p99=percentile(0.99),
            max=self._max,
        )

    def _note(self, count: int, total: float, squares: float) -> None:
        self.count += count
        self._sum += total
        self._squares += squares
