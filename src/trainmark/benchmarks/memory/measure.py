"""Measuring each rank's peak memory over a few steps."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist

from trainmark.analysis import formulas
from trainmark.analysis.stats import mean
from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common import tokens
from trainmark.benchmarks.common.trainers import build_trainer
from trainmark.benchmarks.common.training import report_shares
from trainmark.benchmarks.memory import comparing
from trainmark.benchmarks.memory.metrics import ALLOCATOR_PEAK, ESTIMATE, IMBALANCE, NOISE_BYTES, PEAK
from trainmark.cluster.worker.rank import Rank
from trainmark.core.allocator import keep_freed_activations
from trainmark.core.result import Finding, Labels, Metric, Unknown
from trainmark.core.units import plural
from trainmark.parallel.job import LlmJob
from trainmark.parallel.layout import Layout
from trainmark.parallel.memory import bytes_by_stage
from trainmark.training.devices import PeakMeter
from trainmark.training.models.spec import TrainingSpec

# The first step makes the optimizer's state, the second rebuilds DDP's buckets, the third is like the rest.
_STEPS = 3
_TIMED_STEPS = 3


@dataclass(frozen=True)
class Measured:
    peak_bytes: int
    allocator_bytes: int | None
    batch_sizes: list[int]
    step_s: list[float]
    """Further steps, which only a language model takes."""


def measure(rank: Rank, spec: TrainingSpec, is_timed: bool) -> Measured:
    meter, inject = PeakMeter(rank.device), spec.settings.inject
    ballast_bytes = inject.ballast if inject.ballast and rank.index == inject.ballast_rank else 0
    _ballast = torch.ones(ballast_bytes, dtype=torch.uint8, device=rank.device)
    trainer = build_trainer(rank, spec, dist.group.WORLD)
    meter.begin_training()
    between_bytes = []
    for step in range(_STEPS):
        rank.progress(f"training at {plural(rank.world_size, 'rank')}", step / _STEPS)
        trainer.engine.run_passes(midway=meter.sample)
        trainer.engine.update()
        trainer.peers.align()
        meter.sample()
        between_bytes.append(meter.now_bytes())
    # An emulator's own peak depends on which of Gloo's passing copies happen to overlap.
    peak_bytes = min(between_bytes) if _holds_no_model(spec) else meter.peak_bytes()
    allocator_bytes, step_s = meter.allocator_peak_bytes(), []
    if is_timed:  # the steps above were slowed by sampling, and by returning freed memory at once
        rank.progress("timing a few steps")
        keep_freed_activations()
        rank.time(trainer.step, repeat=1)
        trainer.peers.align()
        step_s = rank.time(trainer.step, repeat=_TIMED_STEPS)
    return Measured(peak_bytes, allocator_bytes, trainer.batch_sizes, step_s)


def _holds_no_model(spec: TrainingSpec) -> bool:
    return spec.settings.is_llm and spec.settings.device == "emulated"


def run(context: Context) -> Iterator[Observation]:
    settings, spec = context.settings, context.spec
    for size in settings.ranks:
        by_rank = context.run(measure, spec, tokens.has_tokens(spec), ranks=size)
        layout, peaks = Layout.of(settings, size), []
        for index, measured in enumerate(by_rank):
            peaks.append(PEAK.metric(measured.peak_bytes, labels := _labels(layout, index)))
            yield peaks[-1]
            if measured.allocator_bytes is not None:
                yield ALLOCATOR_PEAK.metric(measured.allocator_bytes, labels)
        if settings.is_llm:
            yield from _estimates(context, size)
        if by_rank[0].step_s:
            step_s = formulas.job_step_times([measured.step_s for measured in by_rank])
            yield from tokens.rates(context, size, mean(step_s))
        yield from report_shares(context, "memory", by_rank[0].batch_sizes)
        if size > 1:
            yield from _imbalance(context, peaks)


def _labels(layout: Layout, rank: int) -> Labels:
    stage: Labels = {"stage": layout.index("pp", rank)} if layout.pp > 1 else {}
    return {"ranks": layout.ranks, "rank": rank, **stage}


def _estimates(context: Context, size: int) -> Iterator[Metric]:
    job = LlmJob.of(context.settings, size)
    by_stage = bytes_by_stage(job, context.settings.optimizer)
    for rank in range(size):
        yield ESTIMATE.metric(by_stage[job.layout.index("pp", rank)], _labels(job.layout, rank))


def _imbalance(context: Context, peaks: Sequence[Metric]) -> Iterator[Observation]:
    size, settings = len(peaks), context.settings
    least, most = comparing.furthest_apart(peaks)
    imbalance = IMBALANCE.metric(formulas.imbalance([least.value, most.value]), {"ranks": size})
    if _holds_no_model(context.spec):
        # Equal buffers prove nothing about the model, so they never pass. What a rank surely has more counts.
        if most.value - least.value <= NOISE_BYTES:
            return
        if imbalance.value >= settings.targets.limit(IMBALANCE.name):
            yield imbalance
        else:
            message = f"At {size} ranks: {comparing.excess(least, most)}"
            yield Finding(kind="extra_memory", ranks=[int(most.labels["rank"])], message=message)
    elif context.executor.shares_gpus(size):
        yield _unknown(size, "ranks on one GPU see the same total")
    elif size == settings.parallel.pp:
        yield _unknown(size, "each pipeline stage has only 1 rank, and stages differ by design")
    else:
        yield imbalance


def _unknown(size: int, why: str) -> Unknown:
    return Unknown(name=IMBALANCE.name, message=f"The memory imbalance at {size} ranks is unknown: {why}.")
