"""Timing every rail between hosts, and judging the links against their peers and their floor."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from trainmark.analysis import peers
from trainmark.benchmarks.accept import link_jobs, rail_findings, reach, schedule
from trainmark.benchmarks.accept.link_jobs import LinkJobs
from trainmark.benchmarks.accept.metrics import LINK_BANDWIDTH, LINKS, RAIL_BANDWIDTH
from trainmark.benchmarks.accept.rails import Rails
from trainmark.benchmarks.common import link_analysis, link_retests
from trainmark.benchmarks.common.host_pool import UnfinishedError
from trainmark.benchmarks.common.link_analysis import Lag, LinkTimes, Pair
from trainmark.benchmarks.common.link_retests import Doubt
from trainmark.benchmarks.health import rates
from trainmark.benchmarks.health.inspection import Inspection
from trainmark.core.result import Labels
from trainmark.core.units import name_all, plural
from trainmark.parallel.accelerators import Floor

_MAX_STORED_LINKS = 2048
_FLOOR_TURNS, _ATTEMPTS = 2, 3
_SUSPECTS_ON_SHARED_CORES = 6
_FIRST_PASS = 0.7  # more than in other stages, since only more pairs can find more bad cables


@dataclass
class _Judged:
    links: dict[Pair, LinkTimes] = field(default_factory=dict)
    slow: dict[Pair, Lag] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)


def skip_on_one_host(inspection: Inspection) -> None:
    if inspection.given_floor(LINK_BANDWIDTH.name):
        doubt = "targets.link_bandwidth cannot be judged, because one host has no link to another."
        inspection.conclude(LINKS, "it needs two hosts", doubts=[doubt])
    else:
        inspection.does_not_apply(LINKS, "it needs two hosts")


def examine(rails: Rails, seconds: float) -> None:
    inspection, pool = rails.inspection, rails.inspection.pool
    known = {*map(id, _findings(inspection))}
    jobs = LinkJobs(inspection, rails.resource, lambda ranks: rails.variables(ranks, for_nccl=True))

    def pairs(choose: Callable[[int], Iterable[Pair]]) -> Iterator[Pair]:
        for ranks in rails.members().values():
            yield from schedule.both_ways(choose(len(ranks)), ranks)

    doubts = []
    if not rails.has_rdma:
        doubts = pool.retrying(
            lambda: reach.examine(rails, [*pairs(schedule.essential_pairs), *pairs(schedule.further_pairs)])
        )

    def survey() -> dict[Pair, LinkTimes]:
        if not rails.members():
            return {}
        return jobs.survey(
            pairs(schedule.essential_pairs), pairs(schedule.further_pairs), _FIRST_PASS * seconds
        )

    surveyed = pool.retrying(survey)
    floor = rails.floor(LINK_BANDWIDTH.name, pool.ranks()) if surveyed else None
    try:
        judged = pool.retrying(lambda: _retest(rails, jobs, link_jobs.in_use(inspection, surveyed), floor))
    except UnfinishedError as error:
        judged = _Judged(
            surveyed, doubts=[f"The links that seemed slow were not timed again, because {error}."]
        )
        floor = None
    fields = _judge_floor(inspection, judged, floor)
    rail_findings.name(rails, judged.links, judged.slow, floor)
    _record(rails, judged)
    is_failed = "headline" in fields or any(id(each) not in known for each in _findings(inspection))
    of_fabric = [each.subject for each in inspection.other_findings if id(each) not in known and each.subject]
    if of_fabric:
        fields.setdefault("headline", rail_findings.headline(of_fabric))
    if not judged.links:
        doubts = doubts or ["No rail was timed, because no two hosts that share one were left."]
    count = plural(len({pool.local_rank(source) for source, _ in judged.links}), "rail")
    reason = f"for the worst of {plural(len(judged.links) // 2, 'link')} on {count}"
    reason += f"; the floor is {floor.source}" if floor else ""
    inspection.conclude(LINKS, reason, failed=is_failed, doubts=[*doubts, *judged.doubts], **fields)


def _findings(inspection: Inspection) -> list[object]:
    return [each for each in (*inspection.faults, *inspection.other_findings) if each.kind != "host_lost"]


def _retest(rails: Rails, jobs: LinkJobs, links: dict[Pair, LinkTimes], floor: Floor | None) -> _Judged:
    tolerance, judged = rails.inspection.settings.tolerance, _Judged()
    least = peers.least_failing(tolerance)
    for like in _by_speed(rails, links):
        if among := _among_suspects(rails, like, least):
            like |= jobs.in_rounds(among)
        slow, doubt = _find_slow(rails, jobs, like)
        doubt = doubt or (None if slow else link_retests.most_are_slow(jobs, like, tolerance))
        judged.links |= like
        judged.slow |= slow
        judged.doubts += [" ".join(doubt)] if doubt else []
    if floor:
        _retest_low(jobs, judged, floor)
    return judged


def _find_slow(
    rails: Rails, jobs: LinkJobs, links: dict[Pair, LinkTimes]
) -> tuple[dict[Pair, Lag], Doubt | None]:
    """Noise can slow the healthy links beside a suspect, so only the usual rate clears an adapter."""
    tolerance = rails.inspection.settings.tolerance
    least = peers.least_failing(tolerance)
    most = _SUSPECTS_ON_SHARED_CORES if rails.is_crowded else link_retests.MAX_SUSPECTS
    for _ in range(_ATTEMPTS):
        slow, doubt = link_retests.find_slow(jobs, links, tolerance, least, most)
        if never := _never_fast({pair: each for pair, each in links.items() if pair not in slow}, least):
            names = name_all(list(map(rails.adapter, sorted(never))))
            doubt = f"The rates vary too much to judge {names}, which seemed slow.", link_retests.RUN_AGAIN
        elif doubt and rails.is_crowded and not slow:  # the links that seemed slowest have proved healthy
            rails.inspection.not_covered("a single link that is slow by less than the shared cores vary")
            return slow, None
        if not doubt:
            break
    return slow, doubt


def _never_fast(links: Mapping[Pair, LinkTimes], least: float) -> set[int]:
    """The ends of several links, none of which had a burst near the usual rate, sending or receiving."""
    if not links:
        return set()
    usual, found = statistics.median(1 / each.rate for each in links.values()), set[int]()
    for side in (0, 1):
        bests = defaultdict(list)
        for pair, times in links.items():
            bests[pair[side]].append(min(times.seconds_per_byte))
        found.update(rank for rank, own in bests.items() if len(own) > 1 and min(own) > usual * (1 + least))
    return found


def _by_speed(rails: Rails, links: Mapping[Pair, LinkTimes]) -> Iterable[dict[Pair, LinkTimes]]:
    """Rails are each other's peers if most of their interfaces report the same speed."""
    speeds = {
        rail: statistics.mode(own.bits_per_s if (own := rails.interface(rank)) else 0 for rank in ranks)
        for rail, ranks in rails.members().items()
    }
    found: dict[int | None, dict[Pair, LinkTimes]] = defaultdict(dict)
    for pair, times in links.items():
        found[speeds.get(rails.inspection.pool.local_rank(pair[0]))][pair] = times
    return found.values()


def _among_suspects(rails: Rails, links: Mapping[Pair, LinkTimes], least: float) -> set[Pair]:
    """Adapters that seem slow may only share an uplink. Then they are fast with each other."""
    slow = {pair for each in link_analysis.suspects(links, least)[0] for pair in each.links}
    totals, by_rail = Counter(source for source, _ in links), defaultdict(set)
    for side in (0, 1):
        for rank, count in Counter(pair[side] for pair in slow).items():
            if 2 * count > totals[rank]:
                by_rail[rails.inspection.pool.local_rank(rank)].add(rank)
    ends = map(sorted, by_rail.values())
    return {pair for own in ends for pair in schedule.both_ways(schedule.further_pairs(len(own)), own)} - {
        *links
    }


def _retest_low(jobs: LinkJobs, judged: _Judged, floor: Floor) -> None:
    """Time the links that are below the floor again: all in rounds, and then the worst on their own."""

    def low() -> list[Pair]:
        found = (pair for pair, times in judged.links.items() if times.rate < floor.value)
        return sorted((pair for pair in found if pair not in judged.slow), key=lambda p: judged.links[p].rate)

    def take(turns: Iterable[tuple[Pair, LinkTimes]]) -> None:
        for pair, times in turns:
            judged.links[pair] = judged.links[pair].or_better(times)

    # If most are low, a sample tells whether they only got in each other's way.
    if link_retests.MAX_SUSPECTS // 2 < len(low()) <= len(judged.links) / 2:
        take(jobs.in_rounds(low()).items())
    for _ in range(_FLOOR_TURNS):
        if not (worst := low()[: link_retests.MAX_SUSPECTS // 2]):
            return
        take(jobs.in_turns(worst * _FLOOR_TURNS))
        if {*worst} & {*low()}:
            return
        if rest := low():
            take(jobs.in_rounds(rest).items())
    if rest := low():
        judged.doubts.append(
            f"{plural(len(rest), 'link')} seemed to be below the floor, but those that were timed alone were "
            f"not. {link_retests.RUN_AGAIN}"
        )


def _judge_floor(inspection: Inspection, judged: _Judged, floor: Floor | None) -> dict[str, Any]:
    """Add the links that are below the floor to the slow ones, unless most are. Return the check's fields."""
    if not (found := {pair: times.rate for pair, times in judged.links.items()}):
        return {}
    fields: dict[str, Any] = {"value": min(found.values()), "unit": LINK_BANDWIDTH.unit}
    if not floor:
        inspection.without_floor += [] if judged.doubts else [LINK_BANDWIDTH.title]
        return fields
    low, usual = (
        [pair for pair, rate in found.items() if rate < floor.value],
        statistics.median_high(found.values()),
    )
    if usual < floor.value and not judged.doubts:
        fields |= rates.general_miss(LINK_BANDWIDTH, len(low), len(found), "one-way link")
    elif not judged.doubts:
        judged.slow = {pair: Lag(usual / found[pair] - 1, 1 / usual, False) for pair in low} | judged.slow
    return fields | {"target": floor.value}


def _record(rails: Rails, judged: _Judged) -> None:
    pool, record = rails.inspection.pool, rails.inspection.context.record
    best: tuple[dict[int, float], ...] = defaultdict(float), defaultdict(float)
    stored = judged.links if len(judged.links) <= _MAX_STORED_LINKS else [*judged.slow][:_MAX_STORED_LINKS]
    for pair, times in judged.links.items():
        for side, rank in zip(best, pair, strict=True):
            side[rank] = max(side[rank], times.rate)
    for source, target in sorted(stored):
        labels: Labels = {"source": source, "source_host": pool.host_of(source), "target": target}
        labels |= {"target_host": pool.host_of(target), "rail": pool.local_rank(source)}
        record(LINK_BANDWIDTH.metric(judged.links[source, target].rate, labels))
    for rank in sorted(best[0]):
        own: Labels = {"host": pool.host_of(rank), "rail": pool.local_rank(rank)}
        record(RAIL_BANDWIDTH.metric(min(side[rank] for side in best), own))
    possible = sum(len(ranks) * (len(ranks) - 1) for ranks in rails.members().values())
    if len(judged.links) < possible:
        rails.inspection.not_covered(
            f"most paths between hosts ({len(judged.links) // 2:,} of {possible // 2:,} were timed)"
            if 2 * len(judged.links) < possible
            else f"{plural((possible - len(judged.links)) // 2, 'path')} between hosts, for lack of time"
        )
