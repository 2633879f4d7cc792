"""Each rank's steps with the times at which they began, in a bounded size."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainmark.core.result import Labels, Samples

STARTS, TIMES = "rank_step_start", "rank_step_time"

_MAX_STEPS = 200_000
_DIGITS = 7


class StepSeries(NamedTuple):
    """Steps of one rank, each of which began where the last ended."""

    times_s: list[float]
    ended_at: float
    """By the supervisor's clock."""


def samples(stretches: Mapping[tuple[int, int], Sequence[StepSeries]]) -> Iterator[Samples]:
    """The first steps of each job size and rank. All get an equal share of the room."""
    origin = min(each.ended_at - sum(each.times_s) for own in stretches.values() for each in own)
    room = max(1, _MAX_STEPS // len(stretches))
    for (size, rank), own in sorted(stretches.items()):
        labels: Labels = {"ranks": size, "rank": rank, "steps": sum(len(each.times_s) for each in own)}
        kept = list(itertools.islice((step for each in own for step in _steps(each, origin)), room))
        for name, values in zip((STARTS, TIMES), zip(*kept, strict=True), strict=False):
            rounded = [round(value, _DIGITS) for value in values]
            yield Samples(name=name, unit="seconds", labels=labels, values=rounded)


def _steps(stretch: StepSeries, origin: float) -> Iterator[tuple[float, float]]:
    start_s = stretch.ended_at - sum(stretch.times_s) - origin
    return zip(itertools.accumulate(stretch.times_s, initial=start_s), stretch.times_s, strict=False)
