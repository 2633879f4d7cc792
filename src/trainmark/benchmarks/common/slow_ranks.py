"""Timing the ranks that seem to compute slowly again, before any is accused."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from trainmark.analysis import formulas, peers
from trainmark.analysis.stragglers import RankToHost
from trainmark.benchmarks.base import Context
from trainmark.benchmarks.common.trainers import build_trainer
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Check, Finding
from trainmark.core.units import format_seconds, plural
from trainmark.training.models.spec import TrainingSpec

_TURNS, _HEALTHY_RANKS = 6, 2
_MIN_STEPS_SIDE_BY_SIDE = 5


def alone(context: Context, solo_s: Sequence[Sequence[float]]) -> Iterator[Finding | Check]:
    """Find slow ranks from the steps that each took while the other ranks of its host were idle."""
    if len(solo_s) > 1:
        least = peers.least_noted(context.settings.tolerance)
        medians_s = list(map(statistics.median, solo_s))
        typical_s = statistics.median_low(medians_s)
        # The best steps are compared, so that a busy host does not hide a slow rank.
        bests_s = list(map(min, solo_s))
        best_s = statistics.median_low(bests_s)
        suspects = [
            rank
            for rank, (median_s, own_s) in enumerate(zip(medians_s, bests_s, strict=True))
            if own_s > (1 + least) * best_s and median_s > typical_s
        ]
        yield from _confirmed(context, context.spec, suspects, medians_s)
        yield peers.compared(plural(len(solo_s), "rank"))


def side_by_side(
    context: Context,
    local_s: Sequence[Sequence[float]],
    batch_sizes: Sequence[int],
    is_repeated: bool = False,
) -> Iterator[Finding]:
    """Find slow ranks from steps without communication that all ranks took at once.

    It does not look if the ranks differ by chance (they share cores or a GPU) or by design (unequal shares).
    With `is_repeated`, each value is the mean of many steps, and needs no further confirmation.
    """
    settings, size = context.settings, len(local_s)
    crowded = any(len(each.ranks) > each.cores for each in context.cluster.machines(size))
    by_chance = context.executor.shares_gpus(size) or (settings.device == "cpu" and crowded)
    if by_chance or len(set(batch_sizes)) > 1 or len(local_s[0]) < _MIN_STEPS_SIDE_BY_SIDE:
        return
    medians_s, least = list(map(statistics.median, local_s)), peers.least_noted(settings.tolerance)
    typical_s = statistics.median_low(medians_s)
    lags = {rank: min(local_s[rank]) / typical_s - 1 for rank in formulas.slow_ranks(local_s, least)}
    suspects = [rank for rank, lag in lags.items() if lag > least]
    # A GPU that slows down with heat or with its host's power would not do so on its own.
    if is_repeated or settings.device == "cuda":
        rank_to_host = RankToHost(context.cluster.hosts(size))
        for rank in suspects:
            took = format_seconds(min(local_s[rank]))
            predicate = f"computes {lags[rank]:.0%} longer than its peers: its passes take at least {took}"
            yield rank_to_host.slow_rank(rank, "compute", lags[rank], predicate)
        return
    own_batch = {"mode": "weak", "batch_size": settings.rank_batch(size), "step_time": settings.batch_s(size)}
    spec = replace(context.spec, settings=settings.model_copy(update=own_batch))
    yield from _confirmed(context, spec, suspects, medians_s)


def time_turns(rank: Rank, spec: TrainingSpec, turns: Sequence[Collection[int]]) -> list[float]:
    """The ranks of a turn each take a step alone, while all others are idle."""
    trainer, steps_s = None, []
    for done, members in enumerate(turns):
        if rank.index in members:
            warmup = 2 if trainer is None else int(spec.settings.device != "emulated")
            trainer = trainer or build_trainer(rank, spec, None)
            rank.progress("confirming slow ranks", done / len(turns))
            steps_s += rank.time(trainer.step, warmup=warmup, repeat=1)
        rank.idle_barrier()
    return steps_s


def _confirmed(
    context: Context, spec: TrainingSpec, suspects: Sequence[int], medians_s: Sequence[float]
) -> Iterator[Finding]:
    """In a new job, the suspects and some typical ranks take steps in turns."""
    size, typical_s = len(medians_s), statistics.median_low(medians_s)
    others = sorted({*range(size)} - {*suspects}, key=lambda rank: abs(medians_s[rank] - typical_s))
    healthy = others[:_HEALTHY_RANKS] or [medians_s.index(min(medians_s))]
    if not (suspects := [rank for rank in suspects if rank not in healthy]):
        return
    timed = {*suspects, *healthy}
    by_machine = [[rank for rank in each.ranks if rank in timed] for each in context.cluster.machines(size)]
    turns = [{own[at] for own in by_machine if at < len(own)} for at in range(max(map(len, by_machine)))]
    steps_s = context.run(time_turns, spec, turns * _TURNS, ranks=size)
    usual_s = [step_s for rank in healthy for step_s in steps_s[rank]]
    rank_to_host = RankToHost(context.cluster.hosts(size))
    for rank in suspects:
        if (lag := peers.confirmed_lag(steps_s[rank], usual_s)) > peers.least_noted(spec.settings.tolerance):
            took = format_seconds(min(steps_s[rank]))
            predicate = f"takes {lag:.0%} longer than its peers: its step takes at least {took} on its own"
            yield rank_to_host.slow_rank(rank, "compute", lag, predicate)
