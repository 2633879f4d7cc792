"""The checks that a run fails, or could not make, although its baseline was sound."""

from collections.abc import Iterator
from typing import NamedTuple

from trainmark.analysis.verdicts import PEERS
from trainmark.comparison.noise import Side
from trainmark.core.result import Check


class Lapses(NamedTuple):
    regressions: list[str]
    doubts: list[str]
    notes: list[str]
    headlines: list[str]


def lapses(baseline: Side, run: Side) -> Lapses:
    found = Lapses([], [], [], [])
    for before, after in _lapsed(baseline, run):
        has_failed = after is not None and after.verdict == "fail"
        if before.value is not None:  # it is a target, whose metric is judged with its noise
            if has_failed:
                found.notes.append(f"The target {before.name} was met in the baseline, and is now missed.")
        elif not has_failed:
            why = f": {after.reason}" if after and after.reason else ""
            found.doubts.append(
                f"The check {before.name} passed in the baseline, and the run could not make it{why}."
            )
        elif after and not _is_of_the_run(after):
            found.regressions.append(f"The check {before.name} passed in the baseline, and now fails.")
    # `faults.py` follows slow peers one by one. The other checks of a run may exist only if they fail.
    known = {
        (each.name, host)
        for each in baseline.result.checks
        if each.verdict == "fail"
        for host in each.hosts or [""]
    }
    for each in run.result.checks:
        if _is_of_the_run(each) and each.verdict == "fail" and each.headline and each.name != PEERS.name:
            if all((each.name, host) in known for host in each.hosts or [""]):
                found.notes.append(f"As in the baseline: {each.cause}")
            elif not baseline.declarations.is_first_release:
                found.regressions.append(f"New in the run: {each.cause}")
                found.headlines.append(each.headline)
            else:
                found.doubts.append(f"{each.headline}, which the baseline's release did not check.")
    return found


def _lapsed(baseline: Side, run: Side) -> Iterator[tuple[Check, Check | None]]:
    """Yield the checks that passed and no longer do, each with the run's. One that was turned off is not."""
    for before in baseline.result.checks:
        owner = baseline.identity(baseline.declarations.owner(before))
        namesakes = (each for each in run.result.checks if each.name == before.name)
        owners = {run.identity(run.declarations.owner(each)): each for each in namesakes}
        # The first release did not store which plug-in a check belongs to.
        after = owners.get(owner, owners.get("")) if owner else next(iter(owners.values()), None)
        if before.verdict == "pass" and (not after or (after.requested and after.verdict != "pass")):
            yield before, after


def _is_of_the_run(check: Check) -> bool:
    return not check.benchmark and check.headline is not None
