"""Telling from the slow links whether a host, an uplink or a single cable is at fault."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from trainmark.benchmarks.common.link_analysis import Lag, Pair, undirected
from trainmark.core.result import Finding
from trainmark.core.units import format_rate, format_seconds, name_all, name_ranks


class End(NamedTuple):
    """One end of the timed links: a host, for which its first rank stands, or a single rank."""

    host: str
    ranks: Sequence[int]
    is_host: bool

    def __str__(self) -> str:
        return self.host if self.is_host else f"{name_ranks(self.ranks)} on {self.host}"


def findings(links: Collection[Pair], slow: Mapping[Pair, Lag], ends: Mapping[int, End]) -> Iterator[Finding]:
    """Name each end that is slow with all its peers, each group behind a slow uplink, and slow links."""
    peers, slow_with = defaultdict(set), defaultdict(list)
    for source, target in links:
        peers[source].add(target)
    for pair in slow:
        for rank in pair:
            slow_with[rank].append(pair)
    culprits = set()
    for rank, pairs in sorted(slow_with.items()):
        count = len({end for pair in pairs for end in pair}) - 1
        if count >= max(2, len(peers[rank])):
            culprits.add(rank)
            end, lag = ends[rank], sorted(slow[pair] for pair in pairs)[len(pairs) // 2]
            way = {frozenset({0}): "sending to", frozenset({1}): "receiving from"}.get(
                frozenset(pair.index(rank) for pair in pairs), "with"
            )
            who = f"host {end}" if end.is_host else str(end)
            yield _finding(
                "slow_host" if end.is_host else "slow_rank",
                who,
                [end],
                lag,
                f"{who[0].upper()}{who[1:]} is slow {way} {count} of {len(peers[rank])} peers",
                "its adapter, its port on the switch and its settings",
            )
    left = {undirected(*pair) for pair in slow if not culprits & {*pair}}
    for group in _cut_off(peers, left, culprits):
        crossing = {pair for pair in left if len(group & {*pair}) == 1}
        left -= crossing
        lags = sorted(lag for pair, lag in slow.items() if undirected(*pair) in crossing)
        members = [ends[rank] for rank in sorted(group)]
        yield _finding(
            "slow_link",
            f"the uplink of {name_all(members)}",
            members,
            lags[len(lags) // 2],
            f"The links from {name_all(members)} to all the others are slow, but not those among them",
            "the uplink that they share",
        )
    for low, high in sorted(left):
        pairs = [pair for pair in ((low, high), (high, low)) if pair in slow]
        near, far = (ends[rank] for rank in pairs[0])
        where = f"between {near} and {far}" if len(pairs) == 2 else f"from {near} to {far}"
        lag, advice = max(slow[pair] for pair in pairs), "the cables and switches on that path"
        finding = _finding(
            "slow_link", f"the link {where}", [near, far], lag, f"The link {where} is slow", advice
        )
        yield finding.model_copy(update={"ranks": list(pairs[0])})


def _finding(kind: str, subject: str, ends: Sequence[End], lag: Lag, claim: str, to_check: str) -> Finding:
    if lag.is_latency:
        detail = f"a latency of {format_seconds(lag.own)} where {format_seconds(lag.usual)} is usual"
    else:
        detail = f"{format_rate(1 / lag.own)} where {format_rate(1 / lag.usual)} is usual"
    return Finding(
        kind=kind,
        subject=subject,
        ranks=[rank for end in ends for rank in end.ranks],
        hosts=list(dict.fromkeys(end.host for end in ends)),
        cause="communication",
        slower_by=lag.slower_by,
        bandwidth=None if lag.is_latency else 1 / lag.own,
        message=f"{claim}: {detail}. Check {to_check}.",
    )


def _cut_off(peers: Mapping[int, set[int]], slow: set[Pair], culprits: set[int]) -> list[set[int]]:
    """Find groups of ends that are fast among themselves and slow to all others. The largest is not one."""
    groups, unseen = [], peers.keys() - culprits
    while unseen:
        group, edge = set(), [unseen.pop()]
        while edge:
            group.add(rank := edge.pop())
            near = [each for each in peers[rank] & unseen if undirected(rank, each) not in slow]
            edge += near
            unseen -= {*near}
        groups.append(group)
    smaller = sorted(groups, key=lambda group: (-len(group), min(group)))[1:]
    return [group for group in smaller if len(group) > 1 and any(len(group & {*pair}) == 1 for pair in slow)]
