"""What a job loses after its first step, and the speed-up without each loss."""

from collections.abc import Iterator

import numpy as np

from trainmark.analysis.causes import LOSS
from trainmark.benchmarks.profile import metrics, remedies, slow_ranks, stalls
from trainmark.benchmarks.profile.attach import protocol
from trainmark.benchmarks.profile.attach.protocol import COLUMNS
from trainmark.benchmarks.profile.job import ProfiledJob
from trainmark.benchmarks.profile.series import Floats
from trainmark.benchmarks.profile.transfers import Transfers
from trainmark.core.result import Finding
from trainmark.core.units import format_seconds

PERIODIC_STALL = "periodic_stall"
LEAST_LOSS = 0.10
_WORTH_A_NOTE = 0.03
_SUBJECTS = {
    "data": "Waiting for data takes",
    "compute": "Waiting for ranks that compute more slowly takes",
    "communication": "Exposed communication takes",
    "optimizer": "The optimizer takes",
    "checkpoint": "Checkpoints take",
    "evaluation": "Evaluation takes",
    "other": "Code outside the data loader, the model and the optimizer takes",
}
_STALLED_IN = {
    protocol.GC: "garbage collection",
    protocol.DATA: "waiting for data",
    protocol.OTHER: "other code",
}


def to_parts(columns: Floats) -> Floats:
    """Count the columns that are no part of their own as `other`."""
    parts = columns[..., : len(metrics.PARTS)].copy()
    parts[..., protocol.OTHER] += columns[..., len(metrics.PARTS) :].sum(axis=-1)
    return parts


class Losses:
    """Make one only for a job that has finished at least two steps."""

    def __init__(self, job: ProfiledJob, transfers: Transfers | None) -> None:
        self._job, self._transfers, account = job, transfers, job.account
        self._ranks = np.flatnonzero(account.steady_steps)
        self._slow, self._stalls = slow_ranks.find(job), list(stalls.periodic(account.series))
        seconds = account.steady.charged[self._ranks].mean(axis=0)
        seconds[protocol.PROFILER] = 0.0  # that is our own cost, and the job would not have it
        # After the last step, only these two are work of the training. The ranks that are done need not wait.
        closing, tail = [protocol.CHECKPOINT, protocol.EVALUATION], account.tail.own
        seconds[closing] += tail[:, closing].max(axis=0)
        self._total_s = max(float(seconds.sum()), 1e-9)
        self._gc_share = float(seconds[protocol.GC]) / self._total_s
        self.shares = dict(zip(metrics.PARTS, (to_parts(seconds) / self._total_s).tolist(), strict=True))

    def observations(self) -> Iterator[Finding | str]:
        """The biggest loss comes first. What is too small to be a finding becomes a note."""
        lost = {part: self.shares[part] for part in _SUBJECTS} | {"compute": self._compute_wait()}
        for part, share in sorted(lost.items(), key=lambda each: -each[1]):
            if share >= LEAST_LOSS:
                yield self._loss(part, min(share, 0.999))
        for slow in self._slow:
            finding = slow.finding(self._job)
            yield finding if slow.share >= LEAST_LOSS else finding.message
        for stall in self._stalls:
            if stall.share >= _WORTH_A_NOTE:
                finding = self._stall(stall)
                yield finding if stall.share >= LEAST_LOSS else finding.message
        yield from self._between_the_passes()

    def _compute_wait(self) -> float:
        """The slow ranks themselves do not wait, and would halve the mean of a job of two."""
        slow = {rank for each in self._slow for rank in each.ranks}
        healthy = [rank for rank in self._ranks if rank not in slow]
        return float(self._job.account.steady.waits[healthy, protocol.COMPUTE].mean()) / self._total_s

    def _loss(self, part: str, share: float) -> Finding:
        job = self._job
        slow = (each for each in self._slow if each.share >= max(LEAST_LOSS, share / 2))
        ranks = [rank for each in slow if _part_of(each.column) == part for rank in each.ranks]
        subject = _SUBJECTS[part]
        remedy = remedies.for_slow_ranks(job, part, ranks) if ranks else self._remedy(part, share)
        if remedy is remedies.HOST_BOUND:
            subject = "The GPU idles while the host launches kernels or runs Python for"
        period = "traced time" if job.is_from_traces else "time after the first step"
        message = (
            f"{subject} {share:.0%} of the {period}. "
            f"Without that, training would be {remedies.speed_up(share)} times as fast. {remedy}"
        )
        cost = share / (1 - share)
        return Finding(kind=LOSS + part, ranks=ranks, hosts=job.hosts(ranks), cost=cost, message=message)

    def _remedy(self, part: str, share: float) -> str:
        job = self._job
        match part:
            case "data":
                return remedies.for_data(job, share, self._stalls)
            case "compute":
                return remedies.for_uneven_compute()
            case "communication":
                return remedies.for_communication(job, share, self._transfers)
            case "optimizer":
                return remedies.for_optimizer()
            case "checkpoint":
                return remedies.for_checkpoints(job, share)
            case "evaluation":
                return remedies.for_evaluation(job, share, share * self._total_s)
        if self._gc_share > share / 2:
            return f"Most of it is garbage collection. {remedies.COLLECT_LESS}"
        return remedies.HOST_BOUND if job.is_from_traces and job.on_gpus else remedies.for_other_code(job)

    def _between_the_passes(self) -> Iterator[str]:
        """That is usually the loss function, but some scripts fetch there. A GPU would hide that."""
        places, seconds = remedies.sampled(self._job, "compute")
        if places and not self._job.on_gpus and (share := seconds / self._total_s) >= 2 * LEAST_LOSS:
            yield (
                f"About {min(share, 1):.0%} of the time is the script's own code between the forward and the "
                f"backward pass, at {places}. It counts as compute, and is a loss if it loads data."
            )

    def _stall(self, stall: stalls.Stall) -> Finding:
        ranks = remedies.mostly_on(self._job, stall.column)
        where = f" on {self._job.name(ranks)}" if ranks else ""
        message = (
            f"About every {stall.every_steps:,.0f} steps, the job stalls for {format_seconds(stall.seconds)} "
            f"in {_STALLED_IN.get(stall.column, COLUMNS[stall.column])}{where}, which is "
            f"{stall.share:.0%} of the time."
        )
        if stall.column == protocol.GC and self._gc_share < LEAST_LOSS:  # or the loss has given the remedy
            message += f" {remedies.COLLECT_LESS}"
        cost, hosts = stall.share / max(1 - stall.share, 1e-3), self._job.hosts(ranks)
        return Finding(kind=PERIODIC_STALL, ranks=ranks, hosts=hosts, cost=cost, message=message)


def _part_of(column: int) -> str:
    return COLUMNS[min(column, protocol.OTHER)]
