"""Matching a run's ranks with the baseline's by their hosts' names, since the order of joining varies."""

import itertools
from collections.abc import Sequence

from trainmark.core.result import Host


def baseline_ranks(baseline: Sequence[Host], run: Sequence[Host]) -> list[int]:
    """For each rank of the run, the baseline's rank in the same place on the same host.

    Hosts that only one of the runs has stand in for each other in order, as a scheduler replaces them.
    If the layouts differ, every rank stands for itself.
    """
    starts = itertools.accumulate([0, *(each.ranks for each in baseline)])
    by_name = {
        host.name: range(start, start + host.ranks) for start, host in zip(starts, baseline, strict=False)
    }
    names = {each.name for each in run}
    spare = (ranks for name, ranks in by_name.items() if name not in names)
    matched = [by_name.get(each.name) or next(spare, range(0)) for each in run]
    is_alike = len(names) == len(run) == len(by_name) and [*map(len, matched)] == [each.ranks for each in run]
    return [*itertools.chain(*matched)] if is_alike else [*range(sum(each.ranks for each in run))]
