"""Timing steps with and without communication, and checking the gradients."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch.distributed as dist

from trainmark.analysis import formulas
from trainmark.analysis.formulas import PairedSteps
from trainmark.analysis.stats import mean, timing
from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common.trainers import build_trainer, time_pairs
from trainmark.benchmarks.common.training import report_shares, slow_side_by_side, warn_of_overrun
from trainmark.benchmarks.gradient_sync import metrics
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Check, Labels, Samples
from trainmark.training.audit import Audit, audit_gradients
from trainmark.training.models.spec import TrainingSpec

_CHECK = metrics.CORRECT.name


@dataclass(frozen=True)
class Measured:
    pairs: PairedSteps
    sync_s: list[float]
    size_bytes: int
    messages: int
    audit: Audit
    batch_sizes: list[int]


def measure(rank: Rank, spec: TrainingSpec) -> Measured:
    settings = spec.settings
    trainer = build_trainer(rank, spec, dist.group.WORLD)
    pairs = time_pairs(rank, spec, trainer, f"timing {rank.world_size} ranks")
    rank.progress("checking the gradients")
    audit = audit_gradients(trainer)
    rank.progress("timing the messages alone")
    assert trainer.engine.shared
    exchange = trainer.engine.shared.exchange()
    rank.time(exchange.send, repeat=min(settings.warmup, 2))
    sync_s = []
    for _ in range(settings.steps):
        rank.tick()
        sync_s.append(trainer.engine.time_aligned(exchange.send))
    return Measured(pairs, sync_s, exchange.size_bytes, exchange.messages, audit, trainer.batch_sizes)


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
                    context, [measured.pairs.local_s for measured in by_rank], by_rank[0].batch_sizes
                )
    yield _check(audits)


def _report(context: Context, by_rank: list[Measured]) -> Iterator[Observation]:
    size = len(by_rank)
    labels: Labels = {"ranks": size}
    pairs = PairedSteps.of_job([measured.pairs for measured in by_rank])
    warn_of_overrun(context, size, context.settings.fixed_step_s(size), mean(pairs.local_s).value)
    yield metrics.BYTES.metric(by_rank[0].size_bytes, labels)
    yield metrics.MESSAGES.metric(by_rank[0].messages, labels)
    yield from timing(metrics.SYNC_TIME, formulas.slowest([measured.sync_s for measured in by_rank]), labels)
    yield from timing(metrics.EXPOSED_TIME, pairs.exposed_s, labels)
    yield Samples(name="synchronised_step_time", unit="seconds", labels=labels, values=pairs.step_s)
    yield formulas.communication_overhead(pairs.exposed_s, pairs.step_s).metric(metrics.OVERHEAD, labels)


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
