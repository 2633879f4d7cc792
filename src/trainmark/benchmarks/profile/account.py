"""Add up the ranks' steps, and charge each wait for a late rank to what made that rank late.

Its memory does not grow with the number of steps.
"""

import time
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainmark.benchmarks.profile.attach import protocol
from trainmark.benchmarks.profile.attach.protocol import COMMUNICATION, PROFILER
from trainmark.benchmarks.profile.series import Floats, StepSeries

Rows = Sequence[Sequence[float]]
WORK = [protocol.DATA, protocol.COMPUTE, protocol.OPTIMIZER, protocol.OTHER, protocol.GC]
"""The columns in which all ranks should take equally long."""

_WIDTH = len(protocol.COLUMNS)
_WAIT_FOR_PEERS_S = 15.0
_NOTICEABLY_LATE = 0.025
_SAVED_ROWS, _SAVED_STEPS = 20_000, 1_000


@dataclass
class Totals:
    """Seconds, with a row for each rank and a column for each part."""

    own: Floats
    """As the rank saw it."""
    waits: Floats
    """What of its communication was a wait for a rank that was late in this part."""

    @classmethod
    def zeros(cls, size: int) -> "Totals":
        return cls(np.zeros((size, _WIDTH)), np.zeros((size, _WIDTH)))

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(self.own + other.own, self.waits + other.waits)

    @property
    def charged(self) -> Floats:
        return charged(self.own, self.waits)


def charged(own: Floats, waits: Floats) -> Floats:
    moved = own + waits
    moved[:, COMMUNICATION] = np.maximum(own[:, COMMUNICATION] - waits.sum(axis=1), 0.0)
    return moved


def waits_for_the_last(rows: Floats) -> Floats:
    """Split the waits between two moments at which all ranks met. `rows` has a row for each rank.

    The rank that worked longest came last. The others waited for as long as they were ahead of it, in the
    parts in which it took longer than they did. What even the least waiting rank waited is the transfer.
    """
    waited, work = rows[:, COMMUNICATION], rows.copy()
    work[:, COMMUNICATION] = 0.0
    worked = work.sum(axis=1)
    excess = np.maximum(work[worked.argmax()] - work, 0.0)
    ahead = np.minimum(waited - waited.min(), worked.max() - worked)
    shares: Floats = excess / np.maximum(excess.sum(axis=1, keepdims=True), 1e-12)
    shares *= ahead[:, None]
    return shares


def usual(values: Floats) -> Floats:
    """What a healthy rank takes: the lower quartile, since half of two hosts may be the slow one."""
    index = (len(values) - 1) // 4
    return np.asarray(np.partition(values, index, axis=0)[index])


class Account:
    def __init__(self, size: int) -> None:
        self.size = size
        self.steady = Totals.zeros(size)
        """The steps after the first."""
        self.steady_steps = np.zeros(size, dtype=np.int64)
        self.late_steps = np.zeros(size, dtype=np.int64)
        """Of those, the ones in which the rank worked noticeably longer than is usual."""
        self.steps = np.zeros(size, dtype=np.int64)
        self.series = StepSeries()
        self.tails: dict[int, Rows] = {}
        """What each rank has done since its last step."""
        self.first_steps: dict[int, list[Floats]] = {}
        """Each rank's own rows of its first steps, for the trace export."""
        self._rest = Totals.zeros(size)
        self._carried = np.zeros((size, _WIDTH))
        """What each rank has done since all last met."""
        self._pending: dict[Hashable, tuple[float, bool, dict[int, Floats]]] = {}
        self._saved_steps = max(10, min(_SAVED_STEPS, _SAVED_ROWS // size))

    def add_step(self, rank: int, key: Hashable, rows: Rows, *, is_first: bool) -> None:
        """`key` is the same for one step of all ranks."""
        own = np.array(rows)
        whole = own.sum(axis=0)
        (self._rest if is_first else self.steady).own[rank] += whole
        self.steps[rank] += 1
        self.steady_steps[rank] += not is_first
        if len(saved := self.first_steps.setdefault(rank, [])) < self._saved_steps:
            saved.append(whole)
        self._pending.setdefault(key, (time.monotonic(), is_first, {}))[2][rank] = own

    def settle(self, *, everything: bool = False) -> None:
        """Compare the ranks in each step that all have reported, or that the missing ones never will."""
        too_old_s = time.monotonic() - _WAIT_FOR_PEERS_S
        while self._pending:
            key = next(iter(self._pending))
            since_s, is_first, by_rank = self._pending[key]
            if not (everything or len(by_rank) == self.size or since_s < too_old_s):
                return
            del self._pending[key]
            self._settle(np.fromiter(by_rank, dtype=np.int64), list(by_rank.values()), is_first)

    def restart(self) -> None:
        """The launcher has started the ranks anew."""
        self.settle(everything=True)
        self._rest += self.tail
        self.tails.clear()
        self._carried[:] = 0.0

    @property
    def tail(self) -> Totals:
        totals, ranks = Totals.zeros(self.size), list(self.tails)
        if ranks:
            met = min(map(len, self.tails.values())) - 1  # the meetings that all have reported
            rows = np.stack([[*own[:met], np.sum(own[met:], axis=0)] for own in self.tails.values()], axis=1)
            totals.own[ranks] = rows.sum(axis=0)
            rows[0] += self._carried[ranks]
            totals.waits[ranks] = np.sum([waits_for_the_last(each) for each in rows], axis=0)
        return totals

    @property
    def whole(self) -> Totals:
        return self._rest + self.steady + self.tail

    def _settle(self, ranks: NDArray[np.int64], steps: list[Floats], is_first: bool) -> None:
        if len({len(each) for each in steps}) > 1:  # they did not all meet at the same points
            steps = [each.sum(axis=0, keepdims=True) for each in steps]
        rows = np.stack(steps, axis=1)
        own, waits = rows.sum(axis=0), np.zeros((len(ranks), _WIDTH))
        rows[0] += self._carried[ranks]
        if len(rows) == 1 and own[:, COMMUNICATION].any():  # they met, but it is not known where
            rows = np.concatenate([rows, np.zeros_like(rows)])
        for between_meetings in rows[:-1]:
            waits += waits_for_the_last(between_meetings)
        self._carried[ranks] = rows[-1]
        (self._rest if is_first else self.steady).waits[ranks] += waits
        if not is_first:
            mean = charged(own, waits).mean(axis=0)
            mean[PROFILER] = 0.0
            self.series.add(mean)
            work = own[:, WORK].sum(axis=1)
            self.late_steps[ranks] += work > usual(work) + _NOTICEABLY_LATE * mean.sum()
