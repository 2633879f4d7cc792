"""When a host, link or rank counts as slower than its peers, and the check that it then fails."""

import math
import statistics
from collections.abc import Sequence

from trainmark.analysis.stats import percentile
from trainmark.analysis.verdicts import PEERS
from trainmark.core.result import Check, Finding
from trainmark.core.units import capitalized, name_all, name_ranks

_KINDS = ("slow_host", "slow_link", "slow_rank", "slow_device", "slow_adapter", "slow_uplink")
_WORTH_A_NOTE = 0.05
ADVICE = {
    "communication": "Mend it or leave it out of the job, and run links again.",
    "compute": "Check that device's clocks, temperature and power limit, and what else runs on it.",
    "loading": "Check that host's mount and its way to the storage.",
}


def shortfall(slower_by: float) -> float:
    """The fraction by which a rate is lower if the same work takes `slower_by` longer."""
    return slower_by / (1 + slower_by)


def exceeds(slower_by: float | None, tolerance: float) -> bool:
    """Whether the rate is further below its peers' than `tolerance` allows."""
    return shortfall(slower_by or 0.0) > tolerance


def least_noted(tolerance: float) -> float:
    """The smallest `slower_by` that is worth confirming."""
    return min(_WORTH_A_NOTE, tolerance)


def least_failing(tolerance: float) -> float:
    """The `slower_by` beyond which a rate `exceeds` the tolerance."""
    return tolerance / (1 - tolerance) if tolerance < 1 else math.inf


def confirmed_lag(own_s: Sequence[float], usual_s: Sequence[float]) -> float:
    """The fraction by which a suspect is surely slower than healthy peers that were timed in turns with it.

    That is its best time over their median, less 1. It is 0 unless the suspect's best time is also longer
    than three quarters of theirs, so a noisy host needs a larger difference.
    """
    best_s = min(own_s)
    return best_s / statistics.median(usual_s) - 1 if best_s > percentile(usual_s, 0.75) else 0.0


def faults(findings: Sequence[Finding], tolerance: float) -> list[Finding]:
    """The findings about peers that are slower than `tolerance` allows, the worst first."""
    slow = (each for each in findings if each.kind in _KINDS and exceeds(each.slower_by, tolerance))
    return sorted(slow, key=lambda each: -(each.slower_by or 0.0))


def is_tolerated(finding: Finding, tolerance: float) -> bool:
    return finding.kind in _KINDS and finding.slower_by is not None and not faults([finding], tolerance)


def note(finding: Finding, tolerance: float) -> str:
    """What is said in place of a finding that is tolerated."""
    lower = shortfall(finding.slower_by or 0.0)
    return (
        f"{capitalized(subject(finding))} is {lower:.0%} slower than its peers, "
        f"which is within the tolerance of {tolerance * 100:g}%."
    )


def subject(finding: Finding) -> str:
    """What a finding is about, such as "host node3"."""
    if finding.subject:
        return finding.subject
    hosts = name_all(finding.hosts) if finding.hosts else ""
    if finding.kind == "slow_link" and len(finding.hosts) > 1:
        return f"the link between {hosts}"
    if hosts and (finding.kind == "slow_host" or not finding.ranks):
        return f"host {hosts}"
    return name_ranks(finding.ranks, finding.hosts) if finding.ranks else "a rank"


def headline(slow: Sequence[Finding], predicate: str = "slow") -> str:
    names = list(dict.fromkeys(map(subject, slow)))
    return capitalized(f"{name_all(names)} {'is' if len(names) == 1 else 'are'} {predicate}")


def compared(what: str, doubt: str | None = None, advice: str | None = None) -> Check:
    """A benchmark yields this to say what it compared. With a doubt, it could not tell which are slow."""
    verdict = "inconclusive" if doubt else "pass"
    return Check(name=PEERS.name, verdict=verdict, reason=what, cause=doubt, advice=advice)


def judge(findings: Sequence[Finding], parts: Sequence[Check], tolerance: float) -> Check | None:
    """The one check of all peers, from the findings and from what the benchmarks said they `compared`."""
    limit = f"{tolerance * 100:g}%"
    if slow := faults(findings, tolerance):
        worst = slow[0]
        lower = f"{shortfall(worst.slower_by or 0.0):.0%}"
        return Check(
            name=PEERS.name,
            verdict="fail",
            headline=headline(slow),
            hosts=list(dict.fromkeys(host for each in slow for host in each.hosts)),
            reason=f"{subject(worst)} is {lower} slower than its peers, and tolerance is {limit}",
            cause=worst.message,
            advice=ADVICE.get(worst.cause or ""),
        )
    if doubtful := [each for each in parts if each.verdict != "pass"]:
        return doubtful[0].model_copy(update={"benchmark": ""})
    if not parts:
        return None
    what = name_all(list(dict.fromkeys(each.reason for each in parts)))
    return Check(name=PEERS.name, verdict="pass", reason=f"of {what}, none is over {limit} slower")
