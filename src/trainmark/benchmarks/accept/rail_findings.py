"""Telling from a rail's slow links whether an adapter, a cable, an uplink or the whole rail is at fault.

Only an adapter is its host's own fault, so no host is taken out for the others.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trainmark.analysis import peers
from trainmark.benchmarks.accept.rails import Rails
from trainmark.benchmarks.common import link_findings
from trainmark.benchmarks.common.link_analysis import Lag, LinkTimes, Pair
from trainmark.benchmarks.common.link_findings import End
from trainmark.core.result import Finding
from trainmark.core.units import capitalized, format_rate, name_all, plural, uncapitalized
from trainmark.parallel.accelerators import Floor

_MAX_IN_HEADLINE = 3


def name(
    rails: Rails, links: Mapping[Pair, LinkTimes], slow: Mapping[Pair, Lag], floor: Floor | None
) -> None:
    inspection, uplinks = rails.inspection, defaultdict(list)
    for found in _of_all_rails(rails, links, slow):
        if floor and found.bandwidth and found.bandwidth < floor.value:
            message = f"{found.message} The floor is {format_rate(floor.value)} ({floor.source})."
            found = found.model_copy(update={"message": message})
        if found.kind == "slow_uplink":
            uplinks[frozenset(found.hosts)].append(found)
        elif found.kind == "slow_adapter":
            inspection.faults.append(found)
        else:
            inspection.other_findings.append(found)
    for first, *others in uplinks.values():
        if others:
            message = f"{first.message} The same holds on {plural(len(others), 'other rail')}."
            first = first.model_copy(update={"rail": None, "message": message})
        inspection.other_findings.append(first)


def _of_all_rails(rails: Rails, links: Iterable[Pair], slow: Mapping[Pair, Lag]) -> Iterator[Finding]:
    """An uplink that one rail shows accounts for its links on the others, where a bad adapter may hide it."""
    pool, by_rail = rails.inspection.pool, defaultdict(list)
    for pair in links:
        by_rail[pool.local_rank(pair[0])].append(pair)
    found = {rail: list(_of_rail(rails, own, slow)) for rail, own in sorted(by_rail.items())}
    uplinks = {
        frozenset(e.hosts): e.slower_by or 0.0 for own in found.values() for e in own if e.shares_uplink
    }

    def is_explained(pair: Pair) -> bool:
        ends = {*map(pool.host_of, pair)}
        crossed = (slower_by for hosts, slower_by in uplinks.items() if len(ends & hosts) == 1)
        return any(_is_alike(rails, slow[pair].slower_by, each) for each in crossed)

    for rail, own in found.items():
        if uplinks and any(not each.shares_uplink for each in own):
            rest = [pair for pair in by_rail[rail] if not (pair in slow and is_explained(pair))]
            own = [*(each for each in own if each.shares_uplink), *_of_rail(rails, rest, slow)]
        yield from (each.model_copy(update={"rail": rail}) for each in own)


def _is_alike(rails: Rails, slower_by: float, milder: float) -> bool:
    return not peers.exceeds((1 + slower_by) / (1 + milder) - 1, rails.inspection.settings.tolerance)


def headline(subjects: Sequence[str]) -> str:
    if len(subjects) > _MAX_IN_HEADLINE:
        return f"The network has {len(subjects):,} faults that are no host's own"
    return f"Mend {name_all(subjects)}"


def _of_rail(rails: Rails, links: Sequence[Pair], slow: Mapping[Pair, Lag]) -> Iterator[Finding]:
    if not (slow := {pair: slow[pair] for pair in links if pair in slow}):
        return
    pool = rails.inspection.pool
    ends = {rank: End(pool.host_of(rank), [rank], is_host=True) for pair in links for rank in pair}
    found = [each for each in link_findings.findings(links, slow, ends, 0.0) if each.slower_by]
    adapters = [each for each in found if each.kind == "slow_host"]
    # A link to a slower adapter is no evidence against its other end, so the rest are judged without those.
    mildest = min((each.slower_by or 0.0 for each in adapters), default=0.0)
    if worse := [each for each in adapters if not _is_alike(rails, each.slower_by or 0.0, mildest)]:
        found, adapters, ranks = worse, worse, {each.ranks[0] for each in worse}
        yield from _of_rail(rails, [pair for pair in links if ranks.isdisjoint(pair)], slow)
    for shared, together in _sharing_a_cause(rails, ends, adapters):
        yield shared
        found = [each for each in found if not any(each is one for one in together)]
    switches = Counter(rails.inspection.hosts[end.host].switch for end in ends.values())
    for each in found:
        rank = each.ranks[0]
        update = {"message": f"On {rails.name(rank)}, {uncapitalized(each.message)}"}
        if each.kind == "slow_host":
            update |= {"kind": "slow_adapter", "subject": rails.adapter(rank)}
            if (switch := rails.inspection.hosts[each.hosts[0]].switch) and switches[switch] == 1:
                update["message"] += f" No other host of switch {switch} was timed, so it may be its uplink."
        elif each.shares_uplink:
            theirs = {rails.inspection.hosts[host].switch for host in each.hosts}
            update["kind"] = "slow_uplink"
            if len(theirs) == 1 and (switch := theirs.pop()):
                update["subject"] = f"the uplink of switch {switch}"
                update["message"] += f" Slurm's topology puts them on switch {switch}."
        else:
            update["subject"] = f"{each.subject} on {rails.name(rank)}"
            if len(ends) == 2:
                update["message"] += " Without a third host, either adapter may be at fault too."
        yield each.model_copy(update=update)


def _sharing_a_cause(
    rails: Rails, ends: Mapping[int, End], adapters: Sequence[Finding]
) -> Iterator[tuple[Finding, list[Finding]]]:
    """If every adapter of a rail or of a switch is equally slow, the fault is not theirs."""
    inspection, rail = rails.inspection, rails.name(next(iter(ends)))
    groups: dict[str, set[int]] = defaultdict(set, {rail: set(ends)})
    for rank, end in ends.items():
        if switch := inspection.hosts[end.host].switch:
            groups[f"switch {switch} on {rail}"].add(rank)
    by_rank = {each.ranks[0]: each for each in adapters}
    for subject, ranks in groups.items():
        if len(ranks) < 2 or not ranks <= by_rank.keys():
            continue
        own = [by_rank.pop(rank) for rank in sorted(ranks)]
        slower_by = statistics.median_low(each.slower_by or 0.0 for each in own)
        typical = next(each for each in own if each.slower_by == slower_by)
        rate = f", at {format_rate(typical.bandwidth)}" if typical.bandwidth else ""
        update = {
            "kind": "slow_rail" if subject == rail else "slow_switch",
            "subject": subject,
            "ranks": sorted(ranks),
            "hosts": [each.hosts[0] for each in own],
            "direction": None,
            "message": (
                f"{capitalized(subject)} is {peers.shortfall(slower_by):.0%} slower than its peers for all "
                f"of its {len(own):,} hosts{rate}. Check the switches and the settings that they share."
            ),
        }
        alike = [each for each in own if _is_alike(rails, each.slower_by or 0.0, slower_by)]
        yield typical.model_copy(update=update), alike
