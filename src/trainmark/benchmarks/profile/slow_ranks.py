"""The ranks that keep the others waiting in step after step."""

from typing import Literal, NamedTuple

import numpy as np

from trainmark.benchmarks.profile.account import WORK, usual
from trainmark.benchmarks.profile.attach import protocol
from trainmark.benchmarks.profile.job import ProfiledJob
from trainmark.core.result import Finding
from trainmark.core.units import capitalized, format_seconds

SLOW_RANK = "slow_rank"
_LEAST_SHARE = 0.05
_MOST_STEPS = 0.6
"""A rank is slow only if it is late in this share of the steps. A single long pause is no reason to drain."""
_LEAST_STEPS = 2
_DOING = {
    protocol.DATA: "waits for data",
    protocol.COMPUTE: "computes",
    protocol.OPTIMIZER: "is in the optimizer",
    protocol.OTHER: "is in other code",
    protocol.GC: "collects garbage",
}
_CAUSES: dict[int, Literal["compute", "loading"]] = {
    protocol.DATA: "loading",
    protocol.COMPUTE: "compute",
    protocol.OPTIMIZER: "compute",
}


class Slow(NamedTuple):
    """The ranks of one host that are slow in the same part."""

    ranks: list[int]
    column: int
    own_s: float
    usual_s: float
    """The time of that part in a step, on them and on a healthy rank."""
    slower_by: float
    share: float
    """What the others' wait for them takes of the time."""

    def finding(self, job: ProfiledJob) -> Finding:
        place = job.ranks[self.ranks[0]].state.places.get("other") if self.column == protocol.OTHER else None
        where = f", mostly at {next(iter(place))}" if place else ""
        is_one = len(self.ranks) == 1
        message = (
            f"{capitalized(job.name(self.ranks))} {'is' if is_one else 'are'} slow: in a step, "
            f"{'it' if is_one else 'each'} {_DOING[self.column]} for {format_seconds(self.own_s)}{where}, "
            f"and the usual rank for {format_seconds(self.usual_s)}. "
            f"The others wait for {self.share:.0%} of the time."
        )
        return Finding(
            kind=SLOW_RANK,
            ranks=self.ranks,
            hosts=job.hosts(self.ranks),
            cause=_CAUSES.get(self.column),
            slower_by=self.slower_by,
            cost=self.share / (1 - self.share),
            message=message,
        )


def find(job: ProfiledJob) -> list[Slow]:
    """The slowest come first."""
    account = job.account
    ranks = np.flatnonzero(account.steady_steps >= _LEAST_STEPS)
    if len(ranks) < 2:
        return []
    steps = account.steady_steps[ranks]
    own, waits = account.steady.own[ranks] / steps[:, None], account.steady.waits[ranks] / steps[:, None]
    step_s, work_s = float(own.sum(axis=1).mean()), own[:, WORK].sum(axis=1)
    excess_s, usual_parts = work_s - usual(work_s), usual(own)
    is_slow = (excess_s > _LEAST_SHARE * step_s) & (account.late_steps[ranks] >= _MOST_STEPS * steps)
    waited_s = float(np.median(waits[~is_slow][:, WORK].sum(axis=1)))
    groups: dict[tuple[str, int], list[int]] = {}
    for index in np.flatnonzero(is_slow):
        column = WORK[int((own[index] - usual_parts)[WORK].argmax())]
        groups.setdefault((job.ranks[int(ranks[index])].identity.host, column), []).append(int(index))
    found = []
    for (_, column), members in groups.items():
        late_s = float(excess_s[members].max())
        slower_by, share = late_s / max(float(usual(work_s)), 1e-6), min(late_s, waited_s) / step_s
        own_s, usual_s = float(own[members, column].mean()), float(usual_parts[column])
        found.append(Slow(ranks[members].tolist(), column, own_s, usual_s, slower_by, min(share, 0.999)))
    return sorted((each for each in found if each.share >= _LEAST_SHARE), key=lambda each: -each.share)
