"""Which of a run's slow hosts, links and ranks are new or worse, and which the baseline had too."""

import statistics
from collections.abc import Collection, Iterator
from typing import NamedTuple

from trainmark.comparison.noise import Side
from trainmark.core.result import Finding

_Place = tuple[str, int]
"""A host's name and a local rank."""
_Path = tuple[_Place | None, _Place | None]
"""From where to where something is slow. None stands for every peer."""


class Fault(NamedTuple):
    finding: Finding
    is_regression: bool
    text: str


def faults(baseline: Side, run: Side, threshold: float) -> Iterator[Fault]:
    for finding in run.declarations.slow_peers:
        paths = _paths(run, finding)
        old = [
            (_paths(baseline, each), each)
            for each in baseline.result.findings
            if _is_like(each, finding, baseline)
        ]
        known = {path for own, _ in old for path in own}
        if new := [path for path in paths if not _is_among(path, known)]:
            loss = _loss_of_bandwidth(baseline, run, finding, new)
            is_new = loss is None or loss > threshold
            lead = "New in the run" if is_new else "As slow in the baseline, which did not name it"
            yield Fault(finding, is_new, f"{lead}: {finding.message}")
            continue
        if (loss := _loss_of_bandwidth(baseline, run, finding, paths)) is None:
            lags = (each.slower_by or 0.0 for own, each in old if any(_is_among(path, own) for path in paths))
            loss = 1 - (1 + min(lags)) / (1 + (finding.slower_by or 0.0))
        is_worse = loss > max(threshold, run.declarations.tolerance)
        lead = f"{loss:.0%} slower than in the baseline" if is_worse else "As in the baseline"
        yield Fault(finding, is_worse, f"{lead}: {finding.message}")


def places(side: Side, finding: Finding) -> list[_Place]:
    known = side.declarations.places
    own = [known[rank] for rank in finding.ranks if rank in range(len(known))]
    return own or [(host, 0) for host in finding.hosts] or [("", 0)]


def _is_like(old: Finding, new: Finding, baseline: Side) -> bool:
    """Whether both are slow at the same thing. The first release did not store a finding's bandwidth."""
    is_same_measure = (old.bandwidth is None) == (
        new.bandwidth is None
    ) or baseline.declarations.is_first_release
    return bool(old.slower_by) and old.cause == new.cause and is_same_measure


def _paths(side: Side, finding: Finding) -> set[_Path]:
    own = places(side, finding)
    is_cable = finding.kind == "slow_link" and len(own) == 2 and not finding.shares_uplink
    outward: set[_Path] = {(own[0], own[1])} if is_cable else {(each, None) for each in own}
    inward = {(target, source) for source, target in outward}
    return {"sending": outward, "receiving": inward, None: outward | inward}[finding.direction]


def _is_among(path: _Path, paths: Collection[_Path]) -> bool:
    """A slow host accounts for its cables, but no cable accounts for a host."""
    return any(each in paths for each in (path, (path[0], None), (None, path[1])))


def _loss_of_bandwidth(baseline: Side, run: Side, finding: Finding, paths: Collection[_Path]) -> float | None:
    """The median fraction of their rate that these paths' links have lost, if both runs timed them."""
    losses, known = [], run.declarations.places
    for key, after in run.metrics.items() if finding.bandwidth else ():
        ends, before = run.declarations.rank_labels(after), baseline.metrics.get(key)
        if before and after.unit == "bytes/s" and ends.keys() == {"source", "target"}:
            is_same = baseline.declarations.host_labels(before) == run.declarations.host_labels(after)
            if is_same and _is_among((known[ends["source"]], known[ends["target"]]), paths):
                losses.append(1 - after.value / before.value)
    return statistics.median_high(losses) if losses else None
