"""Timing the ranks that seem to compute slowly again, before any is accused."""

import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from trainmark.analysis import formulas, peers
from trainmark.analysis.stragglers import RankToHost
from trainmark.analysis.verdicts import PEERS
from trainmark.benchmarks.base import Context
from trainmark.benchmarks.common.trainers import build_trainer
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Check, Finding, Unknown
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
) -> Iterator[Finding | Check | Unknown]:
    """Find slow ranks from steps without communication that all ranks took at once.

    With `is_repeated`, each value is the mean of many steps, and needs no further confirmation.
    """
    settings, size = context.settings, len(local_s)
    least = peers.least_noted(settings.tolerance)
    if size == 1:
        return
    if len(set(batch_sizes)) > 1 and settings.balance == "speed":  # a slow rank has a smaller share
        usual = statistics.median_high(batch_sizes)
        suspects = [rank for rank, own in enumerate(batch_sizes) if own * (1 + least) < usual]
        yield from _confirmed(
            context, _at_equal_shares(context, size), suspects, [1 / each for each in batch_sizes]
        )
        return
    if obstacle := _obstacle(context, local_s, batch_sizes):
        yield from not_compared(context, obstacle)
        return
    medians_s = list(map(statistics.median, local_s))
    typical_s = statistics.median_low(medians_s)
    lags = {rank: min(local_s[rank]) / typical_s - 1 for rank in formulas.slow_ranks(local_s, least)}
    suspects = [rank for rank, lag in lags.items() if lag > least]
    # A GPU that slows down with heat or with its host's power would not do so on its own.
    if not (is_repeated or settings.device == "cuda"):
        yield from _confirmed(context, _at_equal_shares(context, size), suspects, medians_s)
        return
    rank_to_host = RankToHost(context.cluster.hosts(size))
    for rank in suspects:
        took = format_seconds(min(local_s[rank]))
        predicate = f"computes {lags[rank]:.0%} longer than its peers: its passes take at least {took}"
        yield rank_to_host.slow_rank(rank, "compute", lags[rank], predicate)
    best = medians_s.index(min(medians_s))
    yield from _most_are_slow(context, best, local_s[best], local_s[medians_s.index(typical_s)])


def not_compared(context: Context, why: str) -> Iterator[Unknown]:
    if context.settings.ranks[-1] > 1 and context.plan.name_of("scaling") not in context.plan.benchmarks:
        message = f"Whether a rank computes slowly is unknown, because {why}. `trainmark run scaling` tells."
        yield Unknown(name=PEERS.name, message=message)


def _obstacle(context: Context, local_s: Sequence[Sequence[float]], batch_sizes: Sequence[int]) -> str | None:
    machines = context.cluster.machines(len(local_s))
    if context.executor.shares_gpus(len(local_s)):
        return "the ranks shared a GPU"
    if context.settings.device == "cpu" and any(len(each.ranks) > each.cores for each in machines):
        return "the ranks shared cores"
    if len(set(batch_sizes)) > 1:
        return "the ranks had unequal shares of the batch"
    if len(local_s[0]) < _MIN_STEPS_SIDE_BY_SIDE:
        return f"fewer than {_MIN_STEPS_SIDE_BY_SIDE} timings left out communication"
    return None


def _at_equal_shares(context: Context, size: int) -> TrainingSpec:
    settings = context.settings
    own_batch = {"mode": "weak", "batch_size": settings.rank_batch(size), "step_time": settings.batch_s(size)}
    return replace(context.spec, settings=settings.model_copy(update=own_batch))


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
) -> Iterator[Finding | Check]:
    """In a new job, the suspects, some typical ranks and one that is far ahead take steps in turns."""
    size, typical_s = len(medians_s), statistics.median_low(medians_s)
    others = sorted({*range(size)} - {*suspects}, key=lambda rank: abs(medians_s[rank] - typical_s))
    healthy = others[:_HEALTHY_RANKS] or [medians_s.index(min(medians_s))]
    suspects = [rank for rank in suspects if rank not in healthy]
    ahead = []
    if peers.exceeds(typical_s / min(medians_s) - 1, spec.settings.tolerance):
        ahead = [medians_s.index(min(medians_s))]
        healthy = [rank for rank in healthy if rank not in ahead] or [medians_s.index(typical_s)]
        suspects = [rank for rank in suspects if rank not in healthy]
    if not (suspects or ahead):
        return
    timed = {*suspects, *healthy, *ahead}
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
    for rank in ahead:
        yield from _most_are_slow(context, rank, steps_s[rank], usual_s)


def _most_are_slow(
    context: Context, best: int, best_s: Sequence[float], usual_s: Sequence[float]
) -> Iterator[Check]:
    """If most ranks are slow, none stands out from the typical one, but the best one does."""
    if (lower := peers.shortfall(peers.confirmed_lag(usual_s, best_s))) > context.settings.tolerance:
        name = RankToHost(context.cluster.hosts(context.settings.ranks[-1])).name(best)
        yield peers.compared(
            plural(context.settings.ranks[-1], "rank"),
            f"The usual rank is {lower:.0%} slower than {name}. Unless that is by design, most are slow.",
            "Compare the devices' models, clocks and power limits. If they are as designed, raise tolerance.",
        )
