"""Timing steps with and without communication, in turns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from trainmark.analysis import formulas
from trainmark.cluster.worker.rank import Rank
from trainmark.training.benchmark_trainer import BenchmarkTrainer
from trainmark.training.models.build import build_model
from trainmark.training.models.spec import TrainingSpec


@dataclass(frozen=True)
class Turns:
    synchronised_s: list[float] = field(default_factory=list)
    """Forward and backward."""
    local_s: list[float] = field(default_factory=list)
    """Forward and backward with no collective."""
    update_s: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class JobTurns:
    """Of each part of each turn, the slowest rank's time."""

    step_s: list[float]
    exposed_s: list[float]
    """What the passes took beyond those with no collective. Empty without a baseline, as is the next."""
    local_s: list[float]
    update_s: list[float]

    @classmethod
    def of(cls, by_rank: Sequence[Turns]) -> "JobTurns":
        shared_s = formulas.slowest([each.synchronised_s for each in by_rank])
        local_s = formulas.slowest([each.local_s for each in by_rank])
        update_s = formulas.slowest([each.update_s for each in by_rank])
        step_s = [shared + update for shared, update in zip(shared_s, update_s, strict=True)]
        exposed_s = [shared - alone for shared, alone in zip(shared_s, local_s, strict=bool(local_s))]
        return cls(step_s, exposed_s, local_s, update_s)


def time_together(rank: Rank, trainer: BenchmarkTrainer, work: Callable[[], None]) -> float:
    rank.tick()
    trainer.align()
    return rank.time(work, repeat=1)[0]


def time_turns(
    rank: Rank, spec: TrainingSpec, trainer: BenchmarkTrainer, phase: str, *, with_baseline: bool = True
) -> Turns:
    settings, local, turns = spec.settings, trainer, Turns()
    # FSDP gathers weights even under no_sync, so its baseline is a whole copy.
    if settings.strategy == "fsdp" and with_baseline:
        model = build_model(spec, rank.device, rank.index, rank.world_size)
        local = BenchmarkTrainer(model, spec, rank.device, None)
    rank.progress("warming up")
    rank.time(trainer.step, repeat=settings.warmup)
    if with_baseline:
        rank.time(local.compute_local_gradients, repeat=min(settings.warmup, 1 if local is trainer else 2))
    for pair in range(settings.steps):
        rank.progress(phase, pair / settings.steps)
        if with_baseline and pair % 2:  # each kind goes first in half of the pairs
            turns.local_s.append(time_together(rank, trainer, local.compute_local_gradients))
        turns.synchronised_s.append(time_together(rank, trainer, trainer.compute_gradients))
        # Timed apart: a sharded update is cheaper than the baseline's, and that is no gain in communication.
        turns.update_s.append(time_together(rank, trainer, trainer.finish_step))
        if with_baseline and not pair % 2:
            turns.local_s.append(time_together(rank, trainer, local.compute_local_gradients))
    return turns
