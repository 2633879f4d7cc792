"""What a job loses after its first step, the speed-up without each loss, and its remedy."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from trainmark.benchmarks.profile import metrics, slow_ranks, stalls
from trainmark.benchmarks.profile.attach import protocol
from trainmark.benchmarks.profile.attach.protocol import COLUMNS
from trainmark.benchmarks.profile.job import Job
from trainmark.benchmarks.profile.series import Floats
from trainmark.benchmarks.profile.transfers import Transfers
from trainmark.core.result import Finding
from trainmark.core.units import capitalized, format_number, format_seconds, name_all

LOSS, PERIODIC_STALL = "loss_to_", "periodic_stall"
LEAST_LOSS = 0.10
_WORTH_A_NOTE = 0.03
_AIM = 0.05
"""The share that a remedy brings checkpoints or evaluations down to."""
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
HOST_BOUND = (
    "Use torch.compile, CUDA graphs or larger batches, and avoid calls that wait for the GPU, such as "
    "item(). The profiler itself adds to this time."
)
_COLLECT_LESS = (
    "Call gc.freeze() once the model and the data are built, or gc.disable() and then gc.collect() on all "
    "ranks in the same, rare step."
)


def to_parts(columns: Floats) -> Floats:
    """Count the columns that are no part of their own as `other`."""
    parts = columns[..., : len(metrics.PARTS)].copy()
    parts[..., protocol.OTHER] += columns[..., len(metrics.PARTS) :].sum(axis=-1)
    return parts


class Losses:
    """Make one only for a job that has finished at least two steps."""

    def __init__(self, job: Job, transfers: Transfers | None) -> None:
        self._job, self._transfers, account = job, transfers, job.account
        self._ranks = np.flatnonzero(account.steady_steps)
        self._slow, self._stalls = slow_ranks.find(job), list(stalls.periodic(account.series))
        seconds = account.steady.charged[self._ranks].mean(axis=0)
        seconds[protocol.PROFILER] = 0.0  # that is our own cost, and the job would not have it
        # After the last step, only these two are work of the training. The ranks that are done need not wait.
        closing, tail = [protocol.CHECKPOINT, protocol.EVALUATION], account.tail.own
        seconds[closing] += tail[:, closing].max(axis=0)
        self._own = (account.steady.own + tail)[self._ranks]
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

    def _compute_wait(self) -> float:
        """The slow ranks themselves do not wait, and would halve the mean of a job of two."""
        slow = {rank for each in self._slow for rank in each.ranks}
        healthy = [rank for rank in self._ranks if rank not in slow]
        return float(self._job.account.steady.waits[healthy, protocol.COMPUTE].mean()) / self._total_s

    def _loss(self, part: str, share: float) -> Finding:
        slow = [each for each in self._slow if _part_of(each.column) == part and each.share > share / 2]
        ranks = [rank for each in slow for rank in each.ranks]
        remedy = self._for_slow_ranks(part, ranks) if slow else getattr(self, f"_for_{part}")(share)
        subject, period = _SUBJECTS[part], "time after the first step"
        if self._job.is_from_traces:
            period = "traced time"
            if part == "other" and self._job.on_gpus and not slow and self._gc_share < share / 2:
                subject, remedy = (
                    "The GPU idles while the host launches kernels or runs Python for",
                    HOST_BOUND,
                )
        message = (
            f"{subject} {share:.0%} of the {period}. Without that, training would "
            f"be {_speed_up(share)} times as fast. {remedy}"
        )
        hosts = self._job.hosts(ranks)
        return Finding(kind=LOSS + part, ranks=ranks, hosts=hosts, cost=share / (1 - share), message=message)

    def _stall(self, stall: stalls.Stall) -> Finding:
        ranks = self._mostly_on(stall.column)
        where = f" on {self._job.name(ranks)}" if ranks else ""
        message = (
            f"About every {stall.every_steps:,.0f} steps, the job stalls for {format_seconds(stall.seconds)} "
            f"in {_STALLED_IN.get(stall.column, COLUMNS[stall.column])}{where}, which is "
            f"{stall.share:.0%} of the time."
        )
        if stall.column == protocol.GC and self._gc_share < LEAST_LOSS:  # or the loss has given the remedy
            message += f" {_COLLECT_LESS}"
        cost, hosts = stall.share / max(1 - stall.share, 1e-3), self._job.hosts(ranks)
        return Finding(kind=PERIODIC_STALL, ranks=ranks, hosts=hosts, cost=cost, message=message)

    def _mostly_on(self, column: int) -> list[int]:
        """The ranks that spend time on this, if they are at most half of all."""
        own = self._own[:, column]
        ranks: list[int] = self._ranks[own > own.max() / 4].tolist()
        return ranks if 2 * len(ranks) <= len(own) else []

    def _for_slow_ranks(self, part: str, ranks: list[int]) -> str:
        job = self._job
        who, hosts = job.name(ranks), job.hosts(ranks)
        lead = f"The others wait for {who}."
        if part == "data":
            return f"{lead} Check that host's way to the storage, and whether those samples are larger."
        if part == "other":
            return f"{lead} Run that code less often, or in the background."
        lead += " Unless that work is larger by design,"
        if len(job.hosts()) > len(hosts) > 0:
            return f"{lead} drain {name_all(hosts)} and run trainmark accept there."
        return f"{lead} check that device's clocks and what else runs on it."

    def _for_data(self, share: float) -> str:
        first = self._job.first
        if not (loader := first.state.loader):
            return "Give the DataLoader more workers, or make a sample cheaper to load."
        stalled = sum(
            each.share
            for each in self._stalls
            if each.column == protocol.DATA and each.every_steps > loader.workers
        )
        if loader.workers and not loader.persistent and stalled > share / 2:
            return "It comes in bursts, as when each epoch starts new workers. Set persistent_workers=True."
        # Without workers, loading takes `share` of a step. With them, each takes a whole step for its batch.
        needed = max(2, math.ceil(1.2 * (loader.workers or share) / (1 - share)))
        text = f"Raise the DataLoader's num_workers from {loader.workers} to {needed}"
        if first.identity.cores and needed > first.identity.cores:
            return (
                f"{text}. A rank can use {first.identity.cores} cores, so if loading keeps them busy, make a "
                "sample cheaper to load instead."
            )
        return f"{text}."

    def _for_compute(self, _: float) -> str:
        return (
            "No rank is always the slow one, so their work differs from step to step. Give them batches of "
            "equal size, as by packing sequences, and a core each."
        )

    def _for_communication(self, share: float) -> str:
        state, transfers = self._job.first.state, self._transfers
        facts = f"{transfers.sentence} " if transfers else ""
        if (syncs := state.synced_backwards / max(state.updates, state.steps, 1)) >= 1.5:
            how = (
                "model.no_sync()"
                if state.strategy != "fsdp"
                else "no_sync() or set_requires_gradient_sync(False)"
            )
            # FSDP still gathers the weights of each micro-batch.
            gain = (
                ""
                if state.strategy == "fsdp"
                else f", to be {_speed_up(share * (1 - 1 / syncs))} times as fast"
            )
            return (
                f"{facts}Gradients are reduced {format_number(round(syncs, 1))} times in a step. Run all "
                f"micro-batches but the last under {how}{gain}."
            )
        if transfers and transfers.is_slow:
            return f"{facts}Check the job's network interface, and run trainmark accept on its hosts."
        send_less = "Give each rank a larger batch, accumulate gradients, or reduce them in bf16."
        if transfers and transfers.expected_s is not None:
            return facts + send_less
        return f"{facts}{send_less} To see whether the network is at fault, give a run of accept to --from."

    def _for_optimizer(self, _: float) -> str:
        return "Make it with fused=True, or take fewer steps of larger batches."

    def _for_checkpoint(self, share: float) -> str:
        return (
            f"Save less often, {self._rarer(share)}, or in the background with "
            "torch.distributed.checkpoint.async_save."
        )

    def _for_evaluation(self, share: float) -> str:
        if ranks := self._mostly_on(protocol.EVALUATION):
            return (
                f"It runs only on {self._job.name(ranks)}. Share it among all ranks, or evaluate less often."
            )
        return f"Evaluate less often, {self._rarer(share)}, or on fewer samples."

    def _for_other(self, share: float) -> str:
        if self._gc_share > share / 2:
            return f"Most of it is garbage collection. {_COLLECT_LESS}"
        places = sum((Counter(each.state.places) for each in self._job.ranks.values()), Counter[str]())
        samples = sum(each.state.samples for each in self._job.ranks.values())
        found = [
            f"{place} ({count / samples:.0%})"
            for place, count in places.most_common(3)
            if count > samples / 10
        ]
        where = capitalized(f"the script was sampled at {name_all(found)}. ") if found else ""
        return f"{where}Move that work into the DataLoader's workers, or do it less often, as with logging."

    @staticmethod
    def _rarer(share: float) -> str:
        factor = math.ceil(share / (1 - share) * (1 - _AIM) / _AIM)
        return f"at {factor:,} times the interval to get under {_AIM:.0%}"


def _part_of(column: int) -> str:
    return COLUMNS[min(column, protocol.OTHER)]


def _speed_up(share: float) -> str:
    return format_number(round(1 / (1 - share), 2))
