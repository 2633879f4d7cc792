"""How long gradient synchronisation takes, and how much of it a step has to wait for."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch.distributed as dist

from trainmark.analysis import figures
from trainmark.analysis.stats import mean, paired_ratio
from trainmark.benchmarks.context import Context, Observation
from trainmark.benchmarks.sweep import build_trainer, figure, timing, warn_of_overrun
from trainmark.cluster.rank import Rank
from trainmark.core.result import Check, Labels, Metric, Samples
from trainmark.training.audit import Audit, audit_gradients
from trainmark.training.recipe import Recipe
from trainmark.training.trainer import Trainer
from trainmark.training.workload import build_workload

_CHECK = "gradients_correct"


@dataclass(frozen=True)
class Measured:
    synchronised_s: list[float]
    """Forward and backward."""
    local_s: list[float]
    """Forward and backward with no collective."""
    update_s: list[float]
    sync_s: list[float]
    size_bytes: int
    messages: int
    audit: Audit


def measure(rank: Rank, recipe: Recipe) -> Measured:
    settings = recipe.settings
    trainer = local = build_trainer(rank, recipe, dist.group.WORLD)
    if settings.strategy == "fsdp":  # it gathers weights even under no_sync, so the baseline is a whole copy
        local = Trainer(
            build_workload(recipe, rank.device, rank.index, rank.world_size), recipe, rank.device, None
        )

    def time_together(work: Callable[[], None]) -> list[float]:
        rank.tick()
        trainer.align()
        return rank.time(work, repeat=1)

    synchronised_s, local_s, update_s = [], [], []
    rank.progress("warming up")
    rank.time(trainer.step, repeat=settings.warmup)
    rank.time(local.compute_local_gradients, repeat=min(settings.warmup, 1 if local is trainer else 2))
    for pair in range(settings.steps):
        rank.progress(f"timing {rank.world_size} ranks", pair / settings.steps)
        if pair % 2:  # each kind goes first in half of the pairs
            local_s += time_together(local.compute_local_gradients)
        synchronised_s += time_together(trainer.compute_gradients)
        # Timed apart: a sharded update is cheaper than the baseline's, and that is no gain in communication.
        update_s += time_together(trainer.finish_step)
        if not pair % 2:
            local_s += time_together(local.compute_local_gradients)

    rank.progress("checking the gradients")
    audit = audit_gradients(trainer)
    rank.progress("timing the messages alone")
    exchange = trainer.exchange()
    rank.time(exchange.send, repeat=min(settings.warmup, 2))
    sync_s = [time_together(exchange.send)[0] for _ in range(settings.steps)]
    return Measured(synchronised_s, local_s, update_s, sync_s, exchange.size_bytes, exchange.messages, audit)


def run(context: Context) -> Iterator[Observation]:
    audits: dict[int, list[Audit]] = {}
    for size in context.settings.ranks:
        if size > 1:
            by_rank = context.run(measure, context.recipe, ranks=size)
            audits[size] = [measured.audit for measured in by_rank]
            yield from _report(context, by_rank)
    yield _check(audits)


def _report(context: Context, by_rank: list[Measured]) -> Iterator[Observation]:
    size = len(by_rank)
    labels: Labels = {"ranks": size}
    synchronised_s = figures.slowest([measured.synchronised_s for measured in by_rank])
    local_s = figures.slowest([measured.local_s for measured in by_rank])
    update_s = figures.slowest([measured.update_s for measured in by_rank])
    exposed_s = [shared - alone for shared, alone in zip(synchronised_s, local_s, strict=True)]
    step_s = [passes + update for passes, update in zip(synchronised_s, update_s, strict=True)]
    warn_of_overrun(context, size, context.settings.paced_step_s(size), mean(local_s).value)
    yield Metric(name="gradient_bytes", unit="bytes", labels=labels, value=by_rank[0].size_bytes)
    yield Metric(name="gradient_messages", unit="count", labels=labels, value=by_rank[0].messages)
    yield from timing("sync_time", labels, figures.slowest([measured.sync_s for measured in by_rank]))
    yield from timing("exposed_sync_time", labels, exposed_s)
    yield Samples(name="synchronised_step_time", unit="seconds", labels=labels, values=step_s)
    yield figure("communication_overhead", "fraction", labels, paired_ratio(exposed_s, step_s))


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
