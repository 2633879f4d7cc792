"""Findings about ranks that compute or load more slowly than their peers."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Literal

from trainmark.analysis import formulas
from trainmark.core.result import Finding, Host
from trainmark.core.units import format_seconds

_MIN_STEPS_SIDE_BY_SIDE = 5
_SLOWER_SIDE_BY_SIDE = 0.1


class RankToHost:
    """Which host each rank is on."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._names = [each.name for each in hosts for _ in range(each.ranks)]
        self._several = len(hosts) > 1

    def host(self, rank: int) -> str:
        return self._names[rank]

    def name(self, rank: int) -> str:
        return f"rank {rank} on {self.host(rank)}" if self._several else f"rank {rank}"

    def slow_rank(
        self, rank: int, cause: Literal["compute", "loading"], slower_by: float, predicate: str
    ) -> Finding:
        message, hosts = f"R{self.name(rank)[1:]} {predicate}.", [self.host(rank)]
        return Finding(
            kind="slow_rank", ranks=[rank], hosts=hosts, cause=cause, slower_by=slower_by, message=message
        )


def computing_alone(solo_s: Sequence[Sequence[float]], rank_to_host: RankToHost) -> Iterator[Finding]:
    """Find slow ranks from the steps that each took while the other ranks of its host were idle."""
    for rank, excess in formulas.slow_ranks(solo_s).items():
        took = format_seconds(statistics.fmean(solo_s[rank]))
        predicate = f"is {excess:.0%} slower than its peers: its step takes {took} on its own"
        yield rank_to_host.slow_rank(rank, "compute", excess, predicate)


def computing_side_by_side(local_s: Sequence[Sequence[float]], rank_to_host: RankToHost) -> Iterator[Finding]:
    """Find slow ranks from local steps that all took at once. These are noisier, so the bar is higher."""
    if len(local_s[0]) >= _MIN_STEPS_SIDE_BY_SIDE:
        typical_s = statistics.median_low(map(statistics.median, local_s))
        for rank, excess in formulas.slow_ranks(local_s).items():
            if min(local_s[rank]) > (1 + _SLOWER_SIDE_BY_SIDE) * typical_s:
                took = format_seconds(statistics.median(local_s[rank]))
                predicate = f"computes {excess:.0%} longer than its peers: its passes take {took}"
                yield rank_to_host.slow_rank(rank, "compute", excess, predicate)
