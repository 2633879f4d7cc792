"""Timing a model that takes several ranks, with new ranks for each visit to a world size.

Such a model fills its devices, so nothing of another size may stay on them, not even NCCL's buffers.
"""

import functools
import gc
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from trainmark.analysis import peers
from trainmark.benchmarks.base import Context
from trainmark.benchmarks.common import own_compute, slow_ranks
from trainmark.benchmarks.common.timeline import StepSeries
from trainmark.benchmarks.common.trainers import build_llm_trainer, build_trainer, data_group, llm_groups
from trainmark.benchmarks.scaling.blocks import (
    MIN_BASELINE_STEPS,
    StepBlock,
    Steps,
    schedule,
    time_block,
    warm_up,
)
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Check, host_of_each_rank
from trainmark.core.units import name_all, plural
from trainmark.training.benchmark_trainer import BaseTrainer
from trainmark.training.models.spec import TrainingSpec

_ROUNDS = 2
"""There and back cancels a steady drift. Each further round would build every model again."""


def measure(context: Context) -> tuple[Steps, list[list[float]]]:
    """Return the steps, and each rank's own compute times in the largest job."""
    settings, pool = context.settings, context.settings.ranks[-1]
    steps, compute_s = Steps(), list[list[float]]()
    # The copies of the smallest job hold more than the largest job does, unless each has its own memory.
    has_room = settings.device == "cuda" and not context.executor.shares_gpus(pool)
    at_once = has_room or (settings.is_llm and settings.device == "emulated")
    all_blocks = schedule(settings, context.cluster.layout(pool), settings.ranks[0], _ROUNDS)
    for size, visit in itertools.groupby(all_blocks, lambda each: each.size):
        blocks = list(visit)
        ranks = 1 + max(max(each.members) for each in blocks)
        by_rank = context.run(time_visit, context.spec, blocks, at_once, size == pool > 1, ranks=ranks)
        steps.add(blocks, [series for series, _ in by_rank])
        compute_s = [own_s for _, own_s in by_rank] if size == pool else compute_s
    return steps, compute_s


def slow_copy(context: Context, copies_s: Sequence[Sequence[float]]) -> Iterator[Check]:
    """Doubt that all peers are alike if a copy of the baseline was slow in both its visits.

    A slow link inside it shows in no rank's compute. The check gives way to a finding that names the fault.
    """
    size, pool = context.settings.ranks[0], context.settings.ranks[-1]
    if size == 1 or len(copies_s[0]) < MIN_BASELINE_STEPS or slow_ranks.shared_device(context, size):
        return
    host_of = host_of_each_rank(context.cluster.hosts(pool))
    alike = defaultdict(list)  # a copy that crosses hosts where the others do not is slower by design
    for index in range(len(copies_s)):
        hosts = host_of[index * size : (index + 1) * size]
        alike[tuple(map(hosts.index, hosts))].append(index)
    lags = {
        index: peers.confirmed_lag(copies_s[index], others_s)
        for indices in alike.values()
        for index in indices
        if (others_s := [time_s for other in indices if other != index for time_s in copies_s[other]])
    }
    worst = max(lags, key=lags.__getitem__, default=0)
    if peers.exceeds(lags.get(worst), context.settings.tolerance):
        first, last = worst * size, (worst + 1) * size - 1
        where = (
            f" on {name_all(list(dict.fromkeys(host_of[first : last + 1])))}" if len({*host_of}) > 1 else ""
        )
        yield peers.compared(
            plural(pool, "rank"),
            f"The smallest job takes {lags[worst]:.0%} longer on ranks {first} to {last}{where} than on the "
            "others, and no slow rank or link was found that explains it.",
            "Run links and breakdown on those ranks' hosts.",
        )


def time_visit(
    rank: Rank, spec: TrainingSpec, blocks: list[StepBlock], at_once: bool, compares: bool
) -> tuple[list[StepSeries | None], list[float]]:
    """Return this rank's step times in each block (None if it was idle), and its own compute times.

    With `at_once`, all copies of the job are built and warmed up together, instead of each in its turn.
    """
    size = blocks[0].size
    build = _builder(rank, spec, size)

    @functools.cache
    def warm_trainer() -> tuple[BaseTrainer, int]:
        trainer = build()
        return trainer, warm_up(rank, spec, trainer)

    if at_once:
        warm_trainer()
    times_s = []
    for done, block in enumerate(blocks):
        rank.progress(f"timing {plural(size, 'rank')}", done / len(blocks))
        rank.idle_barrier()
        times_s.append(time_block(rank, block, *warm_trainer()) if rank.index in block.members else None)
        if size < rank.world_size and not at_once:
            warm_trainer.cache_clear()
            gc.collect()
    rank.idle_barrier()
    rank.progress("comparing the ranks")
    return times_s, own_compute.time_passes(rank, warm_trainer()[0]) if compares else []


def _builder(rank: Rank, spec: TrainingSpec, size: int) -> Callable[[], BaseTrainer]:
    """All ranks make the groups together. Each copy can then build its model when it likes."""
    if spec.settings.is_llm:
        return functools.partial(build_llm_trainer, rank, spec, size, llm_groups(rank, spec, size))
    group = data_group(rank, spec.settings, size, rank.world_size // size)
    return functools.partial(build_trainer, rank, spec, group)
