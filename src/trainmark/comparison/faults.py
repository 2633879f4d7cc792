"""Which of a run's slow hosts, links and ranks are new or worse, and which the baseline had too."""

from collections.abc import Iterator
from typing import NamedTuple

from trainmark.analysis.verdicts import PEERS
from trainmark.comparison.noise import Side
from trainmark.core.result import Finding

_Places = frozenset[tuple[str, int]]


class Fault(NamedTuple):
    finding: Finding
    is_regression: bool
    text: str


def faults(baseline: Side, run: Side, threshold: float) -> Iterator[Fault]:
    old = [(places(baseline, each), each) for each in baseline.result.findings if each.slower_by]
    was_cleared = any(each.name == PEERS.name and each.verdict == "pass" for each in baseline.result.checks)
    for finding in run.declarations.slow_peers:
        own = places(run, finding)
        before = next((each for at, each in old if _covers(each, at, finding, own)), None)
        loss = _loss_of_bandwidth(baseline, run, finding)
        if before:
            if loss is None:
                loss = 1 - (1 + (before.slower_by or 0.0)) / (1 + (finding.slower_by or 0.0))
            is_worse = loss > max(threshold, run.declarations.tolerance)
            lead = f"{loss:.0%} slower than in the baseline" if is_worse else "As in the baseline"
            yield Fault(finding, is_worse, f"{lead}: {finding.message}")
        elif loss is not None and loss <= threshold and not was_cleared:
            yield Fault(finding, False, f"As slow in the baseline, which did not name it: {finding.message}")
        else:
            yield Fault(finding, True, f"New in the run: {finding.message}")


def places(side: Side, finding: Finding) -> _Places:
    """What a finding is about, as hosts' names with local ranks."""
    known = side.declarations.places
    own = frozenset(known[rank] for rank in finding.ranks if rank in range(len(known)))
    return own or frozenset((host, 0) for host in finding.hosts)


def _covers(old: Finding, before: _Places, new: Finding, now: _Places) -> bool:
    """Whether an old fault accounts for a new one, as a slow host does for its cables."""
    if old.cause != new.cause or _is_cable(old):
        return old.cause == new.cause and before == now
    return bool(before & now) if _is_cable(new) else now <= before


def _is_cable(finding: Finding) -> bool:
    return finding.kind == "slow_link" and len(finding.ranks) == 2


def _loss_of_bandwidth(baseline: Side, run: Side, finding: Finding) -> float | None:
    """The fraction of its rate that the fault's slowest link has lost, if both runs timed that link."""
    own = [
        (each.value, key)
        for key, each in run.metrics.items()
        if each.unit == "bytes/s"
        and "target" in each.labels
        and sum(each.labels.get(end) in finding.ranks for end in ("source", "target"))
        == (2 if _is_cable(finding) else 1)
    ]
    if not (own and finding.bandwidth):
        return None
    rate, key = min(own, key=lambda each: each[0])
    before = baseline.metrics.get(key)
    if not before or baseline.declarations.host_labels(before) != run.declarations.host_labels(
        run.metrics[key]
    ):
        return None
    return 1 - rate / before.value
