"""Measuring each rank's peak memory over a few steps."""

from collections.abc import Iterator

import torch
import torch.distributed as dist

from trainmark.analysis import formulas
from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common.trainers import build_trainer
from trainmark.benchmarks.common.training import report_shares
from trainmark.benchmarks.memory.metrics import ALLOCATOR_PEAK, IMBALANCE, PEAK
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Labels, Unknown
from trainmark.core.units import plural
from trainmark.training.devices import PeakMeter
from trainmark.training.models.spec import TrainingSpec

# The first step makes the optimizer's state, the second rebuilds DDP's buckets, the third is like the rest.
_STEPS = 3


def measure(rank: Rank, spec: TrainingSpec) -> tuple[int, int | None, list[int]]:
    """Return this rank's peak, the allocator's peak on a GPU, and the balancer's shares."""
    meter, inject = PeakMeter(rank.device), spec.settings.inject
    ballast_bytes = inject.ballast if inject.ballast and rank.index == inject.ballast_rank else 0
    _ballast = torch.ones(ballast_bytes, dtype=torch.uint8, device=rank.device)
    trainer = build_trainer(rank, spec, dist.group.WORLD)
    meter.begin_training()
    for step in range(_STEPS):
        rank.progress(f"training at {plural(rank.world_size, 'rank')}", step / _STEPS)
        trainer.engine.run_passes(midway=meter.sample)
        trainer.engine.update()
        trainer.peers.align()
        meter.sample()
    return meter.peak_bytes(), meter.allocator_peak_bytes(), trainer.batch_sizes


def run(context: Context) -> Iterator[Observation]:
    for size in context.settings.ranks:
        peaks = context.run(measure, context.spec, ranks=size)
        for index, (peak_bytes, allocator_bytes, _) in enumerate(peaks):
            labels: Labels = {"ranks": size, "rank": index}
            yield PEAK.metric(peak_bytes, labels)
            if allocator_bytes is not None:
                yield ALLOCATOR_PEAK.metric(allocator_bytes, labels)
        yield from report_shares(context, "memory", peaks[0][2])
        if context.executor.shares_gpus(size):
            message = f"The memory imbalance at {size} ranks is unknown: ranks on one GPU see the same total."
            yield Unknown(name=IMBALANCE.name, message=message)
        elif size > 1:
            yield IMBALANCE.metric(formulas.imbalance([peak for peak, *_ in peaks]), {"ranks": size})
