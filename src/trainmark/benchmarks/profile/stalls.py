"""Steps that take far longer than usual at regular intervals."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainmark.benchmarks.profile.attach import protocol
from trainmark.benchmarks.profile.series import StepSeries

_WATCHED = [
    *(protocol.DATA, protocol.COMPUTE, protocol.COMMUNICATION),
    *(protocol.OPTIMIZER, protocol.OTHER, protocol.GC),
]
"""Checkpoints and evaluations are periodic by design, and are losses under their own names."""
_LONGER_BY, _SHORTEST_S = 0.5, 0.005
_LEAST_STALLS = 3
_IRREGULAR, _REGULAR_SHARE = 0.15, 0.75


class Stall(NamedTuple):
    column: int
    every_steps: float
    seconds: float
    """What one such stall adds."""
    share: float
    """What they all take of the time."""


def periodic(series: StepSeries) -> Iterator[Stall]:
    if series.count < 2 * _LEAST_STALLS:
        return
    steps = np.array(series.latest)
    usual = np.median(steps[:, _WATCHED], axis=0)
    excess = steps[:, _WATCHED] - usual
    for index, column in enumerate(_WATCHED):
        stalled = np.flatnonzero(excess[:, index] > max(_LONGER_BY * usual.sum(), _SHORTEST_S))
        if len(stalled) < _LEAST_STALLS:
            continue
        # Smaller hiccups of the same part would hide the rhythm.
        stalled = stalled[excess[stalled, index] > np.sort(excess[stalled, index])[-_LEAST_STALLS] / 3]
        gaps = np.diff(stalled)
        every = float(np.median(gaps))
        is_regular = every >= 2 and np.mean(np.abs(gaps - every) <= _IRREGULAR * every) >= _REGULAR_SHARE
        if is_regular or column == protocol.GC:
            lost_s = float(excess[stalled, index].sum())
            yield Stall(column, every, lost_s / len(stalled), lost_s / float(steps.sum()))
