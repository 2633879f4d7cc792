"""The links between the GPUs of each host, which all hosts time at once."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from trainmark.analysis import peers
from trainmark.benchmarks.accept import link_jobs, schedule
from trainmark.benchmarks.accept.link_jobs import LinkJobs
from trainmark.benchmarks.accept.metrics import HOST_LINK_BANDWIDTH, HOST_LINKS
from trainmark.benchmarks.common import link_findings, link_retests
from trainmark.benchmarks.common.host_pool import UnfinishedError
from trainmark.benchmarks.common.link_analysis import Lag, LinkTimes, Pair
from trainmark.benchmarks.common.link_findings import End
from trainmark.benchmarks.health.inspection import Inspection
from trainmark.core.result import Finding
from trainmark.core.units import capitalized, format_rate, name_all, plural


def why_not(inspection: Inspection) -> str | None:
    if not inspection.cuda:
        return "between CPUs they would only time the scheduler"
    if inspection.context.stored.system.shared_gpus:
        return "ranks shared a GPU"
    return None if any(len(own) > 1 for own in inspection.pool.ranks_of.values()) else "each host has one GPU"


def examine(inspection: Inspection, _seconds: float) -> None:
    """Every link is timed, which takes as long for any number of hosts."""
    pool, jobs = inspection.pool, LinkJobs(inspection, lambda rank: rank)

    def pairs() -> Iterator[Pair]:
        for own in pool.ranks_of.values():
            yield from schedule.both_ways(schedule.all_pairs(len(own)), own)

    surveyed = pool.retrying(lambda: jobs.survey(pairs(), (), 0.0))
    links, slow, doubts = pool.retrying(lambda: _find_slow(inspection, jobs, surveyed))
    by_host: dict[str, dict[Pair, LinkTimes]] = defaultdict(dict)
    slowest: dict[int, float] = {}
    for pair, times in links.items():
        by_host[pool.host_of(pair[0])][pair] = times
        slowest[pair[0]] = min(times.rate, slowest.get(pair[0], times.rate))
    if not slowest:
        raise UnfinishedError("no host is left")
    faults = list(_faults(inspection, by_host, slow, doubts))
    inspection.faults += faults
    inspection.without_floor.append(HOST_LINK_BANDWIDTH.title)
    for rank, rate in slowest.items():
        inspection.context.record(HOST_LINK_BANDWIDTH.metric(rate, inspection.labels(rank)))
    inspection.conclude(
        HOST_LINKS,
        f"for the worst of {plural(len(links) // 2, 'link')}",
        failed=faults,
        doubts=list(dict.fromkeys(doubts)),
        value=min(slowest.values()),
        unit=HOST_LINK_BANDWIDTH.unit,
    )


def _find_slow(
    inspection: Inspection, jobs: LinkJobs, surveyed: dict[Pair, LinkTimes]
) -> tuple[dict[Pair, LinkTimes], dict[Pair, Lag], list[str]]:
    """A link's peers are the links of all hosts that have the same GPUs."""
    by_gpu: dict[Hashable, dict[Pair, LinkTimes]] = defaultdict(dict)
    for pair, times in link_jobs.in_use(inspection, surveyed).items():
        by_gpu[inspection.gpus[pair[0]].name][pair] = times
    links, slow, doubts = dict[Pair, LinkTimes](), dict[Pair, Lag](), list[str]()
    tolerance = inspection.settings.tolerance
    for like in by_gpu.values():
        found, doubt = link_retests.find_slow(jobs, like, tolerance, peers.least_failing(tolerance))
        links, slow = links | like, slow | found
        doubts += [" ".join(doubt)] if doubt else []
    return links, slow, doubts


def _faults(
    inspection: Inspection,
    by_host: Mapping[str, dict[Pair, LinkTimes]],
    slow: dict[Pair, Lag],
    doubts: list[str],
) -> Iterator[Finding]:
    """A pattern of slower links is taken for the hosts' design only if most hosts have one."""
    pool, tolerance = inspection.pool, inspection.settings.tolerance
    slow_of = {
        host: own for host, links in by_host.items() if (own := {p: slow[p] for p in links if p in slow})
    }
    wired = {
        host: link_retests.without_wiring(own, pool.ranks_of[host], tolerance)
        for host, own in slow_of.items()
    }
    is_design = sum(bool(note or doubt) for _, note, doubt in wired.values()) > len(by_host) / 2
    for host, (left, note, doubt) in wired.items():
        if is_design and note:
            inspection.context.warn(note)
        if is_design and doubt:
            doubts.append(" ".join(doubt))
        ends = {rank: End(host, [rank], is_host=False) for rank in pool.ranks_of[host]}
        found = link_findings.findings(by_host[host], left if is_design else slow_of[host], ends, tolerance)
        if faults := peers.faults(list(found), tolerance):
            yield _finding(inspection, host, faults)


def _finding(inspection: Inspection, host: str, found: Sequence[Finding]) -> Finding:
    """One finding for the host, with the figures of the worst."""
    worst, ranks = found[0], sorted({rank for each in found for rank in each.ranks})
    gpus = " and ".join(map(inspection.device, ranks[:2]))
    subject = f"the links of {gpus}" if len(ranks) == 1 else f"the link between {gpus}"
    if len(ranks) > 2:
        subject = f"links of the GPUs {name_all([*map(inspection.pool.local_rank, ranks)])} of {host}"
    rate = f"{format_rate(worst.bandwidth)}, which is " if worst.bandwidth else "a latency that is "
    message = (
        f"{capitalized(subject)} gave {rate}{peers.shortfall(worst.slower_by or 0):.0%} slower than usual, "
        "also when measured again. Check the NVLinks, XGMI links or PCIe slots."
    )
    message += inspection.uuid_sentence(ranks[0]) if len(ranks) == 1 else ""
    update = {"subject": subject, "ranks": ranks, "message": message, "shares_uplink": False}
    return worst.model_copy(update={"kind": "slow_gpu_link", **update})
