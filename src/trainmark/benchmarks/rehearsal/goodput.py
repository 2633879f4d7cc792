"""Where a rehearsal's wall time went, and what its costs imply for other jobs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class CheckpointInterval:
    """One rank's steps from a checkpoint or a start up to the next checkpoint or the end."""

    first_step: int
    started_at: float
    ended_at: float = 0.0
    waits_s: list[float] = field(default_factory=list)
    computes_s: list[float] = field(default_factory=list)
    syncs_s: list[float] = field(default_factory=list)
    """The time from the end of this rank's passes until it had the others' gradients."""
    warmup_s: float = 0.0
    """How much longer than usual the first step after a restart took."""
    checkpoint_s: float | None = None
    """The time of its checkpoint, or None for the run's last interval, which has none."""
    checkpoint_bytes: int = 0
    ids: list[int] = field(default_factory=list)


def split(by_rank: Sequence[CheckpointInterval]) -> dict[str, float]:
    """Split an interval into its parts, as means over the ranks.

    A rank that waits for gradients may be waiting for another's data. So a step's data wait is that of the
    rank that was ready last, and the rest of the waiting is communication.
    """
    data_s = waiting_s = 0.0
    for step in zip(*(zip(e.waits_s, e.computes_s, e.syncs_s, strict=True) for e in by_rank), strict=True):
        waited_s = statistics.fmean(wait_s + sync_s for wait_s, _, sync_s in step)
        data_s += min(waited_s, max(step, key=lambda times: times[0] + times[1])[0])
        waiting_s += waited_s
    parts = {
        "compute": statistics.fmean(math.fsum(each.computes_s) for each in by_rank),
        "data": data_s,
        "communication": waiting_s - data_s,
        "checkpoint": statistics.fmean(each.checkpoint_s or 0.0 for each in by_rank),
        "recovery": statistics.fmean(each.warmup_s for each in by_rank),
    }
    span_s = statistics.fmean(each.ended_at - each.started_at for each in by_rank)
    return parts | {"other": max(0.0, span_s - sum(parts.values()))}


@dataclass(frozen=True)
class Costs:
    computing: float
    """The share of training that is compute, between checkpoints and failures."""
    checkpoint_s: float
    restart_s: float

    def goodput(self, interval_s: float, mtbf_s: float | None) -> float:
        """The goodput in the long run, if failures come at random while the job runs.

        An interval and its checkpoint then take (mtbf + restart) * (e ** (their time / mtbf) - 1).
        """
        cycle_s = interval_s + self.checkpoint_s
        if mtbf_s is not None:
            cycle_s = (mtbf_s + self.restart_s) * math.expm1(min(cycle_s / mtbf_s, 700))
        return self.computing * interval_s / cycle_s


def best_interval_s(checkpoint_s: float, mtbf_s: float) -> float:
    """The interval at which `Costs.goodput` peaks, whatever the other costs are.

    It is near Young's sqrt(2 * checkpoint * mtbf) if failures are rare.
    """
    low, high = 0.0, 1.0  # as a share of the mtbf
    for _ in range(60):
        share = (low + high) / 2
        rising = math.expm1(-share - checkpoint_s / mtbf_s) + share < 0
        low, high = (share, high) if rising else (low, share)
    return high * mtbf_s
