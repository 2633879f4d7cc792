"""Telling from the slow links whether a host, an uplink or a single cable is at fault."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from trainmark.analysis import peers
from trainmark.benchmarks.common.link_analysis import Lag, Pair, undirected
from trainmark.core.result import Finding
from trainmark.core.units import capitalized, format_rate, format_seconds, name_all, name_ranks

_ALIKE_WITHIN = 1.3
"""Links whose times differ by less than this factor can have one cause."""
_Direction = Literal["sending", "receiving"] | None


class End(NamedTuple):
    """One end of the timed links: a host, for which its first rank stands, or a single rank."""

    host: str
    ranks: Sequence[int]
    is_host: bool

    def __str__(self) -> str:
        return self.host if self.is_host else name_ranks(self.ranks, [self.host])


def findings(
    links: Collection[Pair], slow: Mapping[Pair, Lag], ends: Mapping[int, End], tolerance: float
) -> Iterator[Finding]:
    """The links past the tolerance are looked at apart, so that a slightly slow host hides no bad cable."""
    for is_latency in (False, True):
        own = {pair: lag for pair, lag in slow.items() if lag.is_latency == is_latency}
        past = {pair: lag for pair, lag in own.items() if peers.exceeds(lag.slower_by, tolerance)}
        yield from _name(links, past, ends)
        yield from (each for each in _name(links, own, ends) if peers.is_tolerated(each, tolerance))


def by_design(slow: Mapping[Pair, Lag], ends: Collection[int]) -> tuple[set[Pair], bool]:
    """Find the links between a host's GPUs that its wiring may make slower, as those between sockets.

    Those have one rate and reach every GPU, without all meeting at one. Also return whether each GPU has
    equally many, since otherwise a faulty link may be among them.
    """
    ordered = sorted(slow, key=lambda pair: slow[pair].slower_by)
    classes = [ordered[:1]]
    for before, pair in itertools.pairwise(ordered):
        if not _is_alike(slow[pair], slow[before]):
            classes.append([])
        classes[-1].append(pair)
    found, is_even = set[Pair](), True
    for own in classes:
        counts = Counter(end for pair in own for end in pair)
        if len(counts) == len(ends) and max(counts.values()) < len(own):
            found.update(own)
            is_even = is_even and len({*counts.values()}) == 1
    return found, is_even


def _name(links: Collection[Pair], slow: Mapping[Pair, Lag], ends: Mapping[int, End]) -> Iterator[Finding]:
    """Name each end that is slow with all its peers, each group behind a slow uplink, and slow links."""
    partners, slow_with = defaultdict(set), defaultdict(list)
    for source, target in links:
        partners[source].add(target)
    for pair in slow:
        for rank in pair:
            slow_with[rank].append(pair)
    culprits = {}
    for rank, pairs in sorted(slow_with.items()):
        count = len({end for pair in pairs for end in pair}) - 1
        if count >= max(2, len(partners[rank])):
            end, lags = ends[rank], sorted(slow[pair] for pair in pairs)
            culprits[rank] = lag = lags[(len(lags) - 1) // 2]
            direction = _direction([pair[0] == rank for pair in pairs if _is_alike(slow[pair], lag)])
            way = {"sending": "sending to", "receiving": "receiving from", None: "with"}[direction]
            who = f"host {end}" if end.is_host else str(end)
            claim = f"{capitalized(who)} is slow {way} {count} of {len(partners[rank])} peers"
            finding = _finding(who, [end], lag, claim, "its adapter, its port on the switch and its settings")
            kind = "slow_host" if end.is_host else "slow_rank"
            yield finding.model_copy(update={"kind": kind, "direction": direction})
    left = {
        undirected(*pair)
        for pair, lag in slow.items()
        if not any(_is_alike(lag, culprits[end]) for end in pair if end in culprits)
    }
    for group in _cut_off(partners, left, set(culprits)):
        crossing = [pair for pair in slow if undirected(*pair) in left and len(group & {*pair}) == 1]
        lag = sorted(slow[pair] for pair in crossing)[len(crossing) // 2]
        left -= {undirected(*pair) for pair in crossing if _is_alike(slow[pair], lag)}
        members = [ends[rank] for rank in sorted(group)]
        claim = f"The links from {name_all(members)} to all the others are slow, but not those among them"
        finding = _finding(
            f"the uplink of {name_all(members)}", members, lag, claim, "the uplink that they share"
        )
        yield finding.model_copy(update={"shares_uplink": True})
    for low, high in sorted(left):
        pairs = [pair for pair in ((low, high), (high, low)) if pair in slow]
        near, far = (ends[rank] for rank in pairs[0])
        where = f"between {near} and {far}" if len(pairs) == 2 else f"from {near} to {far}"
        lag, advice = max(slow[pair] for pair in pairs), "the cables and switches on that path"
        finding = _finding(f"the link {where}", [near, far], lag, f"The link {where} is slow", advice)
        direction = None if len(pairs) == 2 else "sending"
        yield finding.model_copy(update={"ranks": list(pairs[0]), "direction": direction})


def _is_alike(lag: Lag, milder: Lag) -> bool:
    return 1 + lag.slower_by < _ALIKE_WITHIN * (1 + milder.slower_by)


def _direction(sends: Sequence[bool]) -> _Direction:
    return "sending" if all(sends) else None if any(sends) else "receiving"


def _finding(subject: str, ends: Sequence[End], lag: Lag, claim: str, to_check: str) -> Finding:
    if lag.is_latency:
        detail = f"a latency of {format_seconds(lag.own)} where {format_seconds(lag.usual)} is usual"
    else:
        detail = f"{format_rate(1 / lag.own)} where {format_rate(1 / lag.usual)} is usual"
    return Finding(
        kind="slow_link",
        subject=subject,
        ranks=[rank for end in ends for rank in end.ranks],
        hosts=list(dict.fromkeys(end.host for end in ends)),
        cause="communication",
        slower_by=lag.slower_by,
        bandwidth=None if lag.is_latency else 1 / lag.own,
        message=f"{claim}: {detail}. Check {to_check}.",
    )


def _cut_off(partners: Mapping[int, set[int]], slow: set[Pair], culprits: set[int]) -> list[set[int]]:
    """Find groups of ends that are fast among themselves and slow to all others. The largest is not one."""
    groups, unseen = [], partners.keys() - culprits
    while unseen:
        group, edge = set(), [unseen.pop()]
        while edge:
            group.add(rank := edge.pop())
            near = [each for each in partners[rank] & unseen if undirected(rank, each) not in slow]
            edge += near
            unseen -= {*near}
        groups.append(group)
    smaller = sorted(groups, key=lambda group: (-len(group), min(group)))[1:]
    return [group for group in smaller if len(group) > 1 and any(len(group & {*pair}) == 1 for pair in slow)]
