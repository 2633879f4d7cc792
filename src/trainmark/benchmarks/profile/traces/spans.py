"""Which kinds of work are under way at each moment of a trace.

A trace lists its events by thread and by stream, and not by time. So the spans are first written to a
temporary file, and then read back a stretch of time after another. Memory then does not grow with the trace.
"""

import itertools
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.profile.series import Floats

_STRETCH_SPANS = 2**17
_MARK_EVERY = 2**10


class _Piece(NamedTuple):
    kind: int
    offset: int
    spans: int
    start: float
    end: float


class Spans:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._pieces = file, list[_Piece]()
        self._marks: list[tuple[float, int]] = []
        """Some of the starts, each with the number of spans that it stands for."""

    def add(self, kind: int, starts_and_lengths: list[float]) -> None:
        """The list has a start and a length in turn."""
        spans = np.array(starts_and_lengths, dtype=np.float64).reshape(-1, 2)
        if not np.isfinite(spans).all():
            raise ValueError("a time is not finite")
        if not len(spans := spans[spans[:, 1] > 0]):
            return
        spans = _merged(np.column_stack([spans[:, 0], spans.sum(axis=1)]))
        self._pieces.append(_Piece(kind, self._file.tell(), len(spans), spans[0, 0], spans[-1, 1]))
        self._file.write(spans.tobytes())
        for first in range(0, len(spans), _MARK_EVERY):
            self._marks.append((spans[first, 0], min(_MARK_EVERY, len(spans) - first)))

    def extent(self, kinds: tuple[int, ...]) -> tuple[float, float] | None:
        """From the first start to the last end of these kinds."""
        own = [each for each in self._pieces if each.kind in kinds]
        return (min(each.start for each in own), max(each.end for each in own)) if own else None

    def stretches(self, cuts: Floats) -> Iterator[tuple[Floats, Floats, NDArray[np.int64]]]:
        """Cut the time from the first of `cuts` to the last, at each of them and at each edge of a span.

        Yield the starts of the pieces, their lengths, and for each a bit for every kind that is under way.
        """
        edges, count = [cuts[0]], 0
        for start, spans in sorted(self._marks):
            count += spans
            if count > _STRETCH_SPANS and edges[-1] < start < cuts[-1]:
                edges.append(start)
                count = 0
        for start, end in itertools.pairwise([*edges, cuts[-1]]):
            by_kind = self._within(start, end)
            own_cuts = cuts[(cuts > start) & (cuts < end)]
            times = np.unique(
                np.concatenate([[start, end], own_cuts, *(each.ravel() for each in by_kind.values())])
            )
            bits = np.zeros(len(times) - 1, dtype=np.int64)
            for (
                kind,
                merged,
            ) in by_kind.items():  # a moment is inside a span if an odd number of edges precede it
                bits |= (np.searchsorted(merged.ravel(), times[:-1], side="right") & 1) << kind
            yield times[:-1], np.diff(times), bits

    def _within(self, start: float, end: float) -> dict[int, Floats]:
        found: dict[int, list[Floats]] = {}
        for piece in self._pieces:
            if piece.start < end and piece.end > start:
                self._file.seek(piece.offset)
                spans = np.frombuffer(self._file.read(16 * piece.spans)).reshape(-1, 2)
                if len(spans := spans[(spans[:, 0] < end) & (spans[:, 1] > start)]):
                    found.setdefault(piece.kind, []).append(np.clip(spans, start, end))
        return {kind: _merged(np.concatenate(pieces)) for kind, pieces in found.items()}


def _merged(spans: Floats) -> Floats:
    """Sort spans, and join those that overlap."""
    spans = spans[np.argsort(spans[:, 0])]
    reached = np.maximum.accumulate(spans[:, 1])
    firsts = np.flatnonzero(np.concatenate([[True], spans[1:, 0] > reached[:-1]]))
    return np.column_stack([spans[firsts, 0], reached[np.append(firsts[1:] - 1, len(spans) - 1)]])
