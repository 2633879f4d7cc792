"""Findings about ranks that compute or load more slowly than their peers."""

from collections.abc import Sequence
from typing import Literal

from trainmark.core.result import Finding, Host, host_of_each_rank
from trainmark.core.units import capitalized, name_ranks


class RankToHost:
    """Which host each rank is on."""

    def __init__(self, hosts: Sequence[Host]) -> None:
        self._names = host_of_each_rank(hosts)
        self._several = len(hosts) > 1

    def host(self, rank: int) -> str:
        return self._names[rank]

    def name(self, rank: int) -> str:
        return name_ranks([rank], [self.host(rank)] if self._several else [])

    def slow_rank(
        self, rank: int, cause: Literal["compute", "loading"], slower_by: float, predicate: str
    ) -> Finding:
        message, hosts = f"{capitalized(self.name(rank))} {predicate}.", [self.host(rank)]
        return Finding(
            kind="slow_rank", ranks=[rank], hosts=hosts, cause=cause, slower_by=slower_by, message=message
        )
