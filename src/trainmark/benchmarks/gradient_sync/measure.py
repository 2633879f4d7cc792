"""How long gradient synchronisation takes, and how much of it a step has to wait for."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch.distributed as dist

from trainmark.analysis import formulas
from trainmark.analysis.stats import mean, paired_ratio
from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common.paired_steps import JobTurns, Turns, time_together, time_turns
from trainmark.benchmarks.common.training import (
    build_trainer,
    figure,
    report_shares,
    slow_side_by_side,
    timing,
    warn_of_overrun,
)
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Check, Labels, Metric, Samples
from trainmark.training.audit import Audit, audit_gradients
from trainmark.training.models.spec import TrainingSpec

_CHECK = "gradients_correct"


@dataclass(frozen=True)
class Measured:
    turns: Turns
    sync_s: list[float]
    size_bytes: int
    messages: int
    audit: Audit
    batch_sizes: list[int]


def measure(rank: Rank, spec: TrainingSpec) -> Measured:
    settings = spec.settings
    trainer = build_trainer(rank, spec, dist.group.WORLD)
    turns = time_turns(rank, spec, trainer, f"timing {rank.world_size} ranks")
    rank.progress("checking the gradients")
    audit = audit_gradients(trainer)
    rank.progress("timing the messages alone")
    exchange = trainer.exchange()
    rank.time(exchange.send, repeat=min(settings.warmup, 2))
    sync_s = [time_together(rank, trainer, exchange.send) for _ in range(settings.steps)]
    return Measured(turns, sync_s, exchange.size_bytes, exchange.messages, audit, trainer.batch_sizes)


def run(context: Context) -> Iterator[Observation]:
    audits: dict[int, list[Audit]] = {}
    for size in context.settings.ranks:
        if size > 1:
            by_rank = context.run(measure, context.spec, ranks=size)
            audits[size] = [measured.audit for measured in by_rank]
            yield from _report(context, by_rank)
            yield from report_shares(context, "gradient-sync", by_rank[0].batch_sizes)
            if size == context.settings.ranks[-1]:
                yield from slow_side_by_side(
                    context, [measured.turns.local_s for measured in by_rank], by_rank[0].batch_sizes
                )
    yield _check(audits)


def _report(context: Context, by_rank: list[Measured]) -> Iterator[Observation]:
    size = len(by_rank)
    labels: Labels = {"ranks": size}
    turns = JobTurns.of([measured.turns for measured in by_rank])
    warn_of_overrun(context, size, context.settings.fixed_step_s(size), mean(turns.local_s).value)
    yield Metric(name="gradient_bytes", unit="bytes", labels=labels, value=by_rank[0].size_bytes)
    yield Metric(name="gradient_messages", unit="count", labels=labels, value=by_rank[0].messages)
    yield from timing("sync_time", labels, formulas.slowest([measured.sync_s for measured in by_rank]))
    yield from timing("exposed_sync_time", labels, turns.exposed_s)
    yield Samples(name="synchronised_step_time", unit="seconds", labels=labels, values=turns.step_s)
    yield figure("communication_overhead", "fraction", labels, paired_ratio(turns.exposed_s, turns.step_s))


def _check(audits: dict[int, list[Audit]]) -> Check:
    for size, by_rank in audits.items():
        for index, audit in enumerate(by_rank):
            if audit.wrong:
                more = f" and {len(audit.wrong) - 1} more" if len(audit.wrong) > 1 else ""
                return Check(
                    name=_CHECK,
                    verdict="fail",
                    reason=f"at {size} ranks",
                    cause=f"On rank {index}, the gradient of {audit.wrong[0]}{more} is not the ranks' mean.",
                    advice="If the model does not change its gradients or hide them from DDP, "
                    "suspect the network or the device's memory.",
                )
    if not audits:
        return Check(name=_CHECK, verdict="skipped", reason="it needs at least 2 ranks")
    if not all(by_rank[0].compared for by_rank in audits.values()):
        return Check(
            name=_CHECK, verdict="skipped", reason="the model's gradients are all zero or not finite"
        )
    return Check(name=_CHECK, verdict="pass", reason=f"at {', '.join(map(str, audits))} ranks")
