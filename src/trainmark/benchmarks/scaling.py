"""Throughput at each size, against that of one rank alone.

One pool of ranks serves all sizes through subgroups. The steps are split into rounds, and each round
visits every size, in the opposite order to the last, so that a host that drifts treats all sizes alike.
"""

import functools
import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass

from trainmark.analysis import figures
from trainmark.analysis.stats import mean
from trainmark.benchmarks.context import Context, Observation
from trainmark.benchmarks.sweep import build_trainer, figure, timing, warn_of_overrun
from trainmark.cluster.rank import Rank
from trainmark.core.result import Finding, Labels
from trainmark.core.settings import Settings
from trainmark.core.units import format_seconds, plural
from trainmark.training.recipe import Recipe
from trainmark.training.trainer import Trainer

_LEAST_SOLO_STEPS = 4
_SHORT_STEP_S = 1.0


@dataclass(frozen=True)
class Block:
    """Steps that `members` take while the other ranks are idle."""

    members: range
    steps: int


def schedule(settings: Settings) -> list[Block]:
    pool, steps = settings.ranks[-1], settings.steps
    rounds = 4 if steps >= 40 else 2 if steps >= 4 else 1
    solo_steps = max(math.ceil(steps / pool), min(steps, _LEAST_SOLO_STEPS))
    totals = [(range(index, index + 1), solo_steps) for index in range(pool)]
    totals += [(range(size), steps) for size in settings.ranks if size > 1]
    return [
        Block(members, total * (turn + 1) // rounds - total * turn // rounds)
        for turn in range(rounds)
        for members, total in (totals[::-1] if turn % 2 else totals)
    ]


def time_blocks(rank: Rank, recipe: Recipe, blocks: list[Block], keep_trainers: bool) -> list[list[float]]:
    """This rank's step times in each block; none where it was idle."""
    settings = recipe.settings
    groups = {size: rank.subgroup(size) if size > 1 else None for size in settings.ranks}

    @functools.cache
    def warm_trainer(size: int) -> tuple[Trainer, int]:
        """A trainer, and the number of untimed steps that lead into each of its blocks."""
        trainer = build_trainer(rank, recipe, groups[size])
        rank.progress(f"warming up at {plural(size, 'rank')}")
        step_s = trainer.largest(min(rank.time(trainer.step, repeat=settings.warmup), default=math.inf))
        # A real device loses its clocks and caches while it is idle, which shows in a short step.
        return trainer, int(settings.device != "emulated" and step_s < _SHORT_STEP_S)

    def time_block(block: Block) -> list[float]:
        trainer, lead_in = warm_trainer(len(block.members))
        rank.progress(f"timing {plural(len(block.members), 'rank')}")
        trainer.align()
        return rank.time(trainer.step, warmup=lead_in, repeat=block.steps)

    for size in settings.ranks if keep_trainers else ():
        if size == 1 or rank.index < size:
            warm_trainer(size)
        rank.park()
    times_s, steps_done = [], 0
    for block in blocks:
        rank.progress(
            f"timing {plural(len(block.members), 'rank')}", steps_done / sum(b.steps for b in blocks)
        )
        times_s.append(time_block(block) if rank.index in block.members else [])
        if not keep_trainers:
            warm_trainer.cache_clear()
            gc.collect()
        rank.park()
        steps_done += block.steps
    return times_s


def run(context: Context) -> Iterator[Observation]:
    settings, blocks = context.settings, schedule(context.settings)
    pool = settings.ranks[-1]
    by_rank = context.run(time_blocks, context.recipe, blocks, _room_for_all_sizes(context), ranks=pool)
    step_s: dict[range, list[float]] = {}
    for index, block in enumerate(blocks):
        own_s = [by_rank[member][index] for member in block.members]
        step_s.setdefault(block.members, []).extend(figures.job_step_times(own_s))

    solo_s = [step_s[range(index, index + 1)] for index in range(pool)]
    baseline_s = figures.baseline_step(solo_s)
    alone = figures.throughput(settings.samples_per_step(1), baseline_s)
    warn_of_overrun(context, 1, settings.batch_s(1) * settings.accumulate, baseline_s.value)
    for index, times_s in enumerate(solo_s):
        yield from timing("solo_step_time", {"rank": index}, times_s)
    for index, excess in figures.slow_ranks(solo_s).items():
        took = format_seconds(mean(solo_s[index]).value)
        message = f"Rank {index} is {excess:.0%} slower than its peers: its step takes {took} on its own."
        yield Finding(kind="slow_rank", ranks=[index], message=message)
    yield figure("throughput", "samples/s", {"ranks": 1}, alone)
    yield from timing("step_time", {"ranks": 1}, figures.healthy_steps(solo_s))
    for size in settings.ranks[1:]:
        labels: Labels = {"ranks": size}
        together = figures.throughput(settings.samples_per_step(size), mean(step_s[range(size)]))
        yield figure("throughput", "samples/s", labels, together)
        yield from timing("step_time", labels, step_s[range(size)])
        yield figure(
            "scaling_efficiency", "fraction", labels, figures.scaling_efficiency(together, alone, size)
        )


def _room_for_all_sizes(context: Context) -> bool:
    """Whether each size can keep its own model between rounds, and leave most memory for activations."""
    recipe, sizes = context.recipe, context.settings.ranks
    if context.settings.device == "cuda":
        return sum(map(recipe.state_bytes, sizes)) < context.spare_bytes / 4
    copies = {size: size for size in sizes} | {1: sizes[-1]}
    return sum(recipe.state_bytes(size) * count for size, count in copies.items()) < context.spare_bytes / 2
