"""Findings about ranks that compute or load more slowly than their peers."""

import statistics
from collections.abc import Iterator, Sequence
from typing import Literal

from trainmark.analysis import formulas
from trainmark.benchmarks.storage.epoch_stats import Span
from trainmark.core.result import Finding, Host
from trainmark.core.units import format_seconds

_MIN_STEPS_SIDE_BY_SIDE = 5
_SLOWER_SIDE_BY_SIDE = 0.1
_SLOWER_COMPUTE = 0.08
_SLOWER_READER = 0.5
_NOTABLE_SHARE = 0.1
_TELLING_S = 0.1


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
    for rank, excess in formulas.slow_ranks(solo_s).items():
        took = format_seconds(statistics.fmean(solo_s[rank]))
        predicate = f"is {excess:.0%} slower than its peers: its step takes {took} on its own"
        yield rank_to_host.slow_rank(rank, "compute", excess, predicate)


def computing_side_by_side(local_s: Sequence[Sequence[float]], rank_to_host: RankToHost) -> Iterator[Finding]:
    """From steps without communication that all took at once. They disturb each other, so more is asked."""
    if len(local_s[0]) >= _MIN_STEPS_SIDE_BY_SIDE:
        typical_s = statistics.median_low(map(statistics.median, local_s))
        for rank, excess in formulas.slow_ranks(local_s).items():
            if min(local_s[rank]) > (1 + _SLOWER_SIDE_BY_SIDE) * typical_s:
                took = format_seconds(statistics.median(local_s[rank]))
                predicate = f"computes {excess:.0%} longer than its peers: its passes take {took}"
                yield rank_to_host.slow_rank(rank, "compute", excess, predicate)


def in_loading(
    span: Span, rank_to_host: RankToHost, *, readers: int, even_compute: bool
) -> Iterator[Finding]:
    """Whether or not they hold up the job yet. Times are taken per byte, since files differ in size."""
    usual_compute_s = statistics.median_low(each.compute_s for each in span.ranks)
    usual_s_per_byte = statistics.median_low(each.read_s / (each.bytes_read or 1) for each in span.ranks)
    notable_s = max(_TELLING_S, _NOTABLE_SHARE * span.elapsed_s) * max(1, readers)
    for rank, each in enumerate(span.ranks):
        if (
            even_compute
            and usual_compute_s
            and (excess := each.compute_s / usual_compute_s - 1) > _SLOWER_COMPUTE
        ):
            yield rank_to_host.slow_rank(
                rank, "compute", excess, f"computes {excess:.0%} longer than its peers"
            )
        usual_s = usual_s_per_byte * each.bytes_read
        if usual_s and each.read_s - usual_s > max(notable_s, _SLOWER_READER * usual_s):
            predicate = f"takes {each.read_s / usual_s:.1f} times as long as its peers to read as much"
            yield rank_to_host.slow_rank(rank, "loading", each.read_s / usual_s - 1, predicate)
