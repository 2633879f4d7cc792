"""The schedule in which pairs of ranks are timed, and finding the slow links and hosts."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from trainmark.core.result import Finding
from trainmark.core.units import format_link_rate, format_seconds, name_all, name_ranks

Pair = tuple[int, int]
"""A source rank and a target rank."""

_SLOWER_TRANSFER = 1.4
_SLOWER_LATENCY = 3.0
_FAR_AHEAD = 3.0


class LinkTimes(NamedTuple):
    """The times measured in one direction of a link."""

    transfers_s: list[float]
    latencies_s: list[float]
    """Half of each round trip."""


class End(NamedTuple):
    """One end of the timed links: a host, for which its first rank stands, or a single rank."""

    host: str
    ranks: Sequence[int]
    is_host: bool

    def __str__(self) -> str:
        return self.host if self.is_host else f"{name_ranks(self.ranks)} on {self.host}"


def round_count(ends: int) -> int:
    return ends - 1 + ends % 2


def partner(end: int, ends: int, round_index: int) -> int | None:
    """The partner of an end in one round of a round robin. With an odd number of ends, one has none."""
    ring = round_count(ends)
    if end == ring:
        return round_index
    other = (2 * round_index - end) % ring
    return other if other != end else ring if ring < ends else None


def undirected(one: int, other: int) -> Pair:
    """Name a link in the same way for both directions."""
    return min(one, other), max(one, other)


class _Lag(NamedTuple):
    slower_by: float
    detail: str


def suspects(links: Mapping[Pair, LinkTimes], size_bytes: int) -> dict[Pair, _Lag]:
    """The links whose best time is much worse than the typical link's median."""
    usual_transfer_s, usual_latency_s = (
        _usual({pair: statistics.median(each[part]) for pair, each in links.items()}) for part in (0, 1)
    )
    found = {}
    for pair, each in links.items():
        if min(each.transfers_s) > _SLOWER_TRANSFER * usual_transfer_s:
            own_s = statistics.fmean(each.transfers_s)
            rates = (format_link_rate(size_bytes / time_s) for time_s in (own_s, usual_transfer_s))
            found[pair] = _Lag(own_s / usual_transfer_s - 1, "{} where {} is usual".format(*rates))
        elif min(each.latencies_s) > _SLOWER_LATENCY * usual_latency_s:
            own_s = statistics.median(each.latencies_s)
            detail = f"a latency of {format_seconds(own_s)} where {format_seconds(usual_latency_s)} is usual"
            found[pair] = _Lag(own_s / usual_latency_s - 1, detail)
    return found


def _usual(times_s: Mapping[Pair, float]) -> float:
    """The median of each source's median. A plain median would fail: one bad host of three has most links."""
    by_source = defaultdict(list)
    for (source, _), time_s in times_s.items():
        by_source[source].append(time_s)
    return statistics.median_low(statistics.median_low(each) for each in by_source.values())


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


def unevenness(links: Mapping[Pair, LinkTimes], size_bytes: int) -> str | None:
    """Warn if most links are slow, since none of them then stands out from the typical one."""
    times_s = {pair: statistics.median(each.transfers_s) for pair, each in links.items()}
    if (usual_s := _usual(times_s)) < _FAR_AHEAD * (best_s := min(times_s.values())):
        return None
    best, usual = (format_link_rate(size_bytes / each) for each in (best_s, usual_s))
    return (
        f"The best link has {best}, and the usual one only {usual}. Unless that is by design, most are slow."
    )


def findings(links: Mapping[Pair, LinkTimes], size_bytes: int, ends: Mapping[int, End]) -> Iterator[Finding]:
    """Name each end that is slow with all its peers, each group behind a slow uplink, and slow links."""
    slow = suspects(links, size_bytes)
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
            who = f"Host {end.host}" if end.is_host else f"Rank {rank} on {end.host}"
            yield Finding(
                kind="slow_host" if end.is_host else "slow_rank",
                ranks=list(end.ranks),
                hosts=[end.host],
                cause="communication",
                slower_by=lag.slower_by,
                message=f"{who} is slow {way} {count} of {len(peers[rank])} peers: {lag.detail}. "
                "Check its adapter, its port on the switch and its settings.",
            )
    left = {undirected(*pair) for pair in slow if not culprits & {*pair}}
    for group in _cut_off(peers, left, culprits):
        crossing = {pair for pair in left if len(group & {*pair}) == 1}
        left -= crossing
        lags = sorted(lag for pair, lag in slow.items() if undirected(*pair) in crossing)
        lag, members = lags[len(lags) // 2], [ends[rank] for rank in sorted(group)]
        yield Finding(
            kind="slow_link",
            ranks=[rank for end in members for rank in end.ranks],
            hosts=list(dict.fromkeys(end.host for end in members)),
            cause="communication",
            slower_by=lag.slower_by,
            message=f"The links from {name_all(members)} to all the others are slow, but not those among "
            f"them: {lag.detail}. Check the uplink that they share.",
        )
    for low, high in sorted(left):
        pairs = [pair for pair in ((low, high), (high, low)) if pair in slow]
        lag, (near, far) = max(slow[pair] for pair in pairs), (ends[rank] for rank in pairs[0])
        where = f"between {near} and {far}" if len(pairs) == 2 else f"from {near} to {far}"
        yield Finding(
            kind="slow_link",
            ranks=list(pairs[0]),
            hosts=list(dict.fromkeys([near.host, far.host])),
            cause="communication",
            slower_by=lag.slower_by,
            message=f"The link {where} is slow: {lag.detail}. Check the cables and switches on that path.",
        )
