"""The start and the length of each rank's steps, which the trace export draws."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainmark.benchmarks.base import Track
from trainmark.core.result import Labels, Samples

STARTS, TIMES = "rank_step_start", "rank_step_time"

_MAX_STEPS = 200_000
_DIGITS = 7


class StepSeries(NamedTuple):
    """Consecutive steps of one rank, with no gap between them."""

    times_s: list[float]
    ended_at: float
    """The end of the last step, by the supervisor's clock."""


def samples(all_series: Mapping[tuple[int, int], Sequence[StepSeries]]) -> Iterator[Samples]:
    """Yield the first steps of each (world size, rank). A limit on their total bounds the file's size."""
    origin = min(each.ended_at - sum(each.times_s) for own in all_series.values() for each in own)
    room = max(1, _MAX_STEPS // len(all_series))
    for (size, rank), own in sorted(all_series.items()):
        labels: Labels = {"ranks": size, "rank": rank, "steps": sum(len(each.times_s) for each in own)}
        kept = list(itertools.islice((step for each in own for step in _steps(each, origin)), room))
        for name, values in zip((STARTS, TIMES), zip(*kept, strict=True), strict=False):
            rounded = [round(value, _DIGITS) for value in values]
            yield Samples(name=name, unit="seconds", labels=labels, values=rounded)


def track(job: str, series: Mapping[str, Samples]) -> Track | None:
    if not (STARTS in series and TIMES in series):
        return None
    return Track(
        job, series[STARTS].values, series[TIMES].values, float(series[TIMES].labels.get("steps", 0))
    )


def _steps(series: StepSeries, origin: float) -> Iterator[tuple[float, float]]:
    start_s = series.ended_at - sum(series.times_s) - origin
    return zip(itertools.accumulate(series.times_s, initial=start_s), series.times_s, strict=False)
