"""Why communication overhead missed its target, and what its pass proves."""

from collections.abc import Iterator

from trainmark.analysis import causes, peers
from trainmark.analysis.causes import Candidate
from trainmark.analysis.targets import Evidence, Explanation
from trainmark.benchmarks.common.advice import less_communication
from trainmark.core.result import Finding, Metric, Result
from trainmark.core.units import format_bytes, format_rate, format_seconds, plural

# FSDP gathers the weights going forward and going back, and each time sends as much as for the gradients.
_FSDP_TRANSFERS = 3
_SLACK = 1.5


def explain(metric: Metric, evidence: Evidence) -> Explanation:
    settings, ranks = evidence.settings, int(metric.labels["ranks"])
    exposed_s, sync_s, size_bytes = (
        evidence.value(name, metric) or 0.0 for name in ("exposed_sync_time", "sync_time", "gradient_bytes")
    )
    facts = (
        f"A step waits {format_seconds(exposed_s)} for communication; "
        f"alone, its {format_bytes(size_bytes)} of gradients take {format_seconds(sync_s)}."
    )
    delay_s, advice = settings.inject.sync_delay or 0.0, less_communication(metric, evidence)
    links = list(slow_links(metric, evidence))
    transfer_s = max(0.0, sync_s - delay_s) * (_FSDP_TRANSFERS if settings.strategy == "fsdp" else 1)
    transfer = (
        "FSDP also gathers the weights, going forward and going back." if settings.strategy == "fsdp" else ""
    )
    here, cores = evidence.conditions.here(ranks), evidence.conditions.cores
    if settings.device != "cuda" and here > cores:
        transfer += f" The CPU moves them, and {here} ranks of a host share {cores:g} cores."
    own_s = min(transfer_s, exposed_s - delay_s) - sum(each.lost_s for each in links)
    found = [
        Candidate(
            "inject.sync_delay",
            delay_s,
            "Most of the wait is inject.sync_delay.",
            "Remove inject.sync_delay.",
        ),
        Candidate("moving the bytes", own_s, transfer.strip(), advice),
        *links,
    ]
    cause, own_advice = causes.explain(found, exposed_s)
    return f"{facts} {cause}".strip(), own_advice or advice


def slow_links(overhead: Metric, evidence: Evidence) -> Iterator[Candidate]:
    """Yield the slowest link that the gradients cross, with the time that it adds to a step."""
    exposed_s, sync_s, size_bytes = (
        evidence.value(name, overhead) or 0.0 for name in ("exposed_sync_time", "sync_time", "gradient_bytes")
    )
    ranks, is_fsdp = int(overhead.labels["ranks"]), evidence.settings.strategy == "fsdp"
    ring_bytes = size_bytes * (ranks - 1) / ranks * (1 if is_fsdp else 2)
    slow = [
        (each.bandwidth, each) for each in evidence.findings if each.bandwidth and _is_in_job(each, ranks)
    ]
    for bandwidth, finding in sorted(slow, key=lambda each: each[0]):
        # If the gradients took less time than this link would need, their ring does not cross it.
        if (crossing_s := ring_bytes / bandwidth) <= _SLACK * sync_s:
            added_s = (
                crossing_s * peers.shortfall(finding.slower_by or 0.0) * (_FSDP_TRANSFERS if is_fsdp else 1)
            )
            advice = "Mend it or leave it out of the job. `trainmark run links` times every link."
            yield Candidate(peers.subject(finding), min(added_s, exposed_s), finding.message, advice)
            return


def _is_in_job(finding: Finding, ranks: int) -> bool:
    """A job has the first ranks. It crosses a cable only if it has both ends."""
    is_cable = finding.kind == "slow_link" and not finding.shares_uplink
    return (max if is_cable else min)(finding.ranks) < ranks


def scope(result: Result) -> Iterator[str]:
    """A small model with a long step meets the target on a slow network, so say how slow."""
    checks = [
        each for each in result.checks if each.name == "communication_overhead" and each.verdict == "pass"
    ]
    syncs = result.select("sync_time")
    if not (checks and checks[0].target and syncs):
        return
    sync = max(syncs, key=lambda each: int(each.labels["ranks"]))
    size_bytes, exposed_s, overhead = (
        result.metric(name, benchmark=sync.benchmark, **sync.labels).value
        for name in ("gradient_bytes", "exposed_sync_time", "communication_overhead")
    )
    if overhead and (allowed_s := checks[0].target * exposed_s / overhead) > 0:
        ranks = plural(int(sync.labels["ranks"]), "rank")
        yield (
            f"The pass proves no more bandwidth than {format_rate(size_bytes / max(allowed_s, sync.value))}: "
            f"at that rate, the {format_bytes(size_bytes)} of gradients of {ranks} meet the target. "
            f"They went at {format_rate(size_bytes / sync.value)}. "
            "A larger model or a shorter step asks for more."
        )
