"""The bytes read and the reads' latencies over time, in bounded memory.

Times are on the supervisor's clock. They fall into bins whose width is a power of two, counted from that
clock's zero, so that any two timelines can be added exactly once the finer one has been widened.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.storage import samples
from trainmark.core.result import Labels, Samples
from trainmark.data.files import ReadStats

MAX_BINS = 256
MAX_SPANS = 256
"""The most epochs, saves or loads whose times are kept. Of more, every second is kept, and so on."""

_MIN_BINS = 32
_STEPS_IN_A_BIN = 4
_BUCKETS_PER_E = 25
_BUCKETS = 1024
_SHORTEST_S = 1e-9

Floats = NDArray[np.float64]


class Timeline:
    """Its percentiles are within 2%."""

    def __init__(self) -> None:
        self.width_s = 2.0**-10
        self.start, self.end = math.inf, -math.inf
        self.bytes_read: defaultdict[int, float] = defaultdict(float)
        self.reads: Counter[int] = Counter()
        """The count for each bin * _BUCKETS + the bucket of the latency."""
        self.is_timed = True
        """False if the loader did not say when some bytes were read."""

    def cover(self, start: float, end: float) -> None:
        self.start, self.end = min(self.start, start), max(self.end, end)
        self.widen((self.end - self.start) / (MAX_BINS - 1))

    def widen(self, least_s: float) -> None:
        if least_s <= self.width_s:
            return
        factor = 2 ** math.ceil(math.log2(least_s / self.width_s))
        bytes_read, reads = self.bytes_read, self.reads
        self.width_s, self.bytes_read, self.reads = self.width_s * factor, defaultdict(float), Counter()
        self._add_bins(bytes_read, reads, factor)

    def add(self, other: "Timeline") -> None:
        self.is_timed &= other.is_timed
        self.cover(other.start, other.end)
        self.widen(other.width_s)
        self._add_bins(other.bytes_read, other.reads, round(self.width_s / other.width_s))

    def add_bytes(self, ends: Floats, busy_s: Floats, sizes: Floats) -> None:
        """Spread each batch's bytes evenly over the time that its reader took."""
        first, last = int((ends - busy_s).min() // self.width_s), int(ends.max() // self.width_s)
        edges = np.arange(first + 1, last + 1)[:, None] * self.width_s
        shares = np.clip(1 - (ends - edges) / np.maximum(busy_s, _SHORTEST_S), 0, 1)
        so_far = (shares * sizes).sum(axis=1)
        for index, size in enumerate(np.diff(so_far, prepend=0, append=sizes.sum()).tolist(), first):
            self.bytes_read[index] += max(0.0, size)

    def add_reads(self, times: Floats, latencies_s: Floats) -> None:
        buckets = np.rint(np.log(latencies_s / _SHORTEST_S) * _BUCKETS_PER_E)
        keys = np.floor(times / self.width_s).astype(np.int64) * _BUCKETS + buckets.astype(np.int64)
        found, counts = np.unique(keys, return_counts=True)
        self.reads.update(dict(zip(found.tolist(), counts.tolist(), strict=True)))

    def rates(self) -> Iterator[tuple[float, float]]:
        """Yield the middle of each bin, and its bytes per second."""
        for index in range(int(self.start // self.width_s), math.ceil(self.end / self.width_s)):
            start, end = self._ends_of(index)
            if end > start:
                yield (start + end) / 2, self.bytes_read.get(index, 0.0) / (end - start)

    def latencies(self, fraction: float) -> Iterator[tuple[float, float]]:
        """Yield the middle of each bin that has reads, and this quantile of their latencies."""
        by_bin = defaultdict(list)
        for key, count in sorted(self.reads.items()):
            by_bin[key // _BUCKETS].append((key % _BUCKETS, count))
        for index, own in by_bin.items():
            so_far = np.cumsum([count for _, count in own])
            bucket, _ = own[int(np.searchsorted(so_far, fraction * so_far[-1]))]
            yield sum(self._ends_of(index)) / 2, _SHORTEST_S * math.exp(bucket / _BUCKETS_PER_E)

    def _ends_of(self, index: int) -> tuple[float, float]:
        return max(self.start, index * self.width_s), min(self.end, (index + 1) * self.width_s)

    def _add_bins(self, bytes_read: dict[int, float], reads: Counter[int], factor: int) -> None:
        for index, size in bytes_read.items():
            self.bytes_read[index // factor] += size
        for key, count in reads.items():
            index, bucket = divmod(key, _BUCKETS)
            self.reads[index // factor * _BUCKETS + bucket] += count


class BatchLog:
    """A rank's latest batches. The timed loop only appends to it, and now and then folds it."""

    def __init__(self, timeline: Timeline, clock_offset_s: float) -> None:
        self._timeline, self._clock_offset_s = timeline, clock_offset_s
        self._values: list[float] = []

    def add(self, cost: ReadStats) -> None:
        self._values += (cost.ended, cost.busy_s, cost.bytes_read, len(cost.latencies_s))

    def fold(self, latencies_s: Sequence[float]) -> None:
        """Move the batches into the timeline. `latencies_s` are those of all their reads, in order."""
        timeline, values, self._values = self._timeline, self._values, []
        if not (values and timeline.is_timed):
            return
        ends, busy_s, sizes, counts = np.fromiter(values, np.float64, len(values)).reshape(-1, 4).T
        if not ends.all():
            timeline.is_timed = False
            return
        ends = ends + self._clock_offset_s
        timeline.cover(float((ends - busy_s).min()), float(ends.max()))
        timeline.add_bytes(ends, busy_s, sizes)
        if latencies_s:
            own_s = np.maximum(np.fromiter(latencies_s, np.float64, len(latencies_s)), _SHORTEST_S)
            timeline.add_reads(_middles(ends, busy_s, counts.astype(np.int64), own_s), own_s)


def _middles(ends: Floats, busy_s: Floats, counts: NDArray[np.int64], latencies_s: Floats) -> Floats:
    """Estimate when each read was half done: a batch's reads share its time by their latencies."""
    batch = np.repeat(np.arange(len(ends)), counts)
    totals_s = np.bincount(batch, latencies_s, len(ends))
    left_s = np.cumsum(totals_s)[batch] - np.cumsum(latencies_s) + latencies_s / 2
    middles: Floats = ends[batch] - busy_s[batch] * np.clip(left_s / totals_s[batch], 0, 1)
    return middles


@dataclass
class _Spans:
    count: int = 0
    stride: int = 1
    kept: list[tuple[int, float, float]] = field(default_factory=list)


class JobTimeline:
    """The reads of all ranks in the finished epochs, and when each epoch and checkpoint ran."""

    def __init__(self) -> None:
        self._reads = Timeline()
        self._spans: dict[str, _Spans] = defaultdict(_Spans)
        self._steps = 0

    def add_epoch(self, phase: str, epoch: int, steps: int, reads: Timeline) -> None:
        self._reads.add(reads)
        self._steps += steps
        self.add_span(phase, epoch, reads.start, reads.end)

    def add_span(self, phase: str, number: int, start: float, end: float) -> None:
        spans = self._spans[phase]
        if spans.count % spans.stride == 0:
            spans.kept.append((number, start, end))
        spans.count += 1
        if len(spans.kept) > MAX_SPANS:
            spans.kept, spans.stride = spans.kept[::2], spans.stride * 2

    def samples(self) -> Iterator[Samples]:
        """Times count from the start of the first epoch or checkpoint."""
        if not self._spans:
            return
        zero, reads = min(each.kept[0][1] for each in self._spans.values()), self._reads

        def series(name: str, unit: str, values: Sequence[float], labels: Labels) -> Samples:
            return Samples(name=name, unit=unit, values=[round(each, 9) for each in values], labels=labels)

        def curve(name: str, unit: str, points: list[tuple[float, float]], labels: Labels) -> list[Samples]:
            times = series(samples.TIMES, "seconds", [at - zero for at, _ in points], labels | {"of": name})
            return [times, series(name, unit, [value for _, value in points], labels)] if points else []

        for phase, spans in self._spans.items():
            numbers, starts, ends = zip(*spans.kept, strict=True)
            yield series(samples.SPAN_NUMBERS, "count", numbers, {"phase": phase, "every": spans.stride})
            yield series(samples.SPAN_STARTS, "seconds", [each - zero for each in starts], {"phase": phase})
            yield series(samples.SPAN_ENDS, "seconds", [each - zero for each in ends], {"phase": phase})
        if not (reads.is_timed and any(reads.bytes_read.values())):
            return
        # Readers wait for the steps, so narrower bins would show only the rhythm of the prefetching.
        reads.widen((reads.end - reads.start) / max(_MIN_BINS, self._steps / _STEPS_IN_A_BIN))
        yield from curve(samples.BANDWIDTH, "bytes/s", list(reads.rates()), {})
        for name, fraction in samples.QUANTILES.items():
            yield from curve(samples.LATENCY, "seconds", list(reads.latencies(fraction)), {"statistic": name})
