"""Turning what the ranks recorded into the parts of a step, its bytes and its memory."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

import numpy as np

from trainmark.analysis import formulas
from trainmark.analysis.formulas import PairedSteps
from trainmark.analysis.stats import Estimate, mean, timing
from trainmark.analysis.stragglers import RankToHost
from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.breakdown import losses, metrics
from trainmark.benchmarks.breakdown.recording import Recorded, Steps, record
from trainmark.benchmarks.common import replay, time_parts, tokens
from trainmark.benchmarks.common.layout_check import check_layout
from trainmark.benchmarks.common.replay import Split, Times
from trainmark.benchmarks.common.training import report_shares, warn_of_overrun
from trainmark.core.result import Labels, Metric
from trainmark.core.settings import Settings
from trainmark.parallel import memory
from trainmark.parallel.job import LlmJob
from trainmark.parallel.layout import Layout


def run(context: Context) -> Iterator[Observation]:
    spec, size = context.spec, context.settings.ranks[-1]
    settings = spec.settings
    labels: Labels = {"ranks": size}
    by_rank = context.run(record, spec, ranks=size)
    if pairs := [each.steps for each in by_rank if isinstance(each.steps, PairedSteps)]:
        step_s, split = split_pairs(pairs, has_optimizer=settings.device != "emulated")
        batches = [1] * len(step_s)
        warn_of_overrun(context, size, settings.fixed_step_s(size), float(split.parts_s["compute"].mean()))
    else:
        steps = [each.steps for each in by_rank if isinstance(each.steps, Steps)]
        step_s, batches = formulas.slowest([each.step_s for each in steps]), steps[0].batches
        split = _split_steps(settings, steps, step_s)

    def per_step(times_s: Times) -> Estimate:
        return Estimate(float(np.average(times_s, weights=batches)), mean(times_s.tolist()).margin)

    yield from timing(metrics.STEP_TIME, step_s, labels)
    yield from tokens.rates(context, size, mean(step_s))
    for part in time_parts.OF_A_STEP:
        yield per_step(split.parts_s[part]).metric(metrics.TIME_SPENT, labels | {"part": part})
    yield per_step(split.straggler_s).metric(metrics.STRAGGLER_TIME, labels)
    for stage, own in enumerate(split.stages_s if settings.parallel.pp > 1 else ()):
        for part, seconds in own.items():
            yield metrics.STAGE_TIME.metric(seconds, labels | {"stage": stage, "part": part})
    yield from _message_bytes(by_rank)
    yield from _memory(by_rank)
    yield from _estimates(settings, size)
    yield from report_shares(context, "breakdown", by_rank[0].batch_sizes)
    spent_s = {part: per_step(times_s).value for part, times_s in split.parts_s.items()}
    hosts = RankToHost(context.cluster.hosts(size))
    yield losses.main_loss(settings, split, spent_s, hosts, context.plan.room)
    if settings.is_llm and settings.device != "emulated" and size > 1:
        yield check_layout(context, metrics.CORRECT.name, [size])


def split_pairs(by_rank: Sequence[PairedSteps], *, has_optimizer: bool) -> tuple[list[float], Split]:
    """Split the steps of a model that every rank runs whole, by the same passes without communication."""
    pairs = PairedSteps.of_job(by_rank)
    passes_s, local_s, update_s = map(np.array, (pairs.synchronised_s, pairs.local_s, pairs.update_s))
    # Noise may make single pairs negative, and leaving those out would bias the mean.
    is_exposed = len(by_rank) > 1 and passes_s.mean() > local_s.mean()
    compute_s = local_s if is_exposed else passes_s
    parts_s = dict.fromkeys(time_parts.OF_A_STEP, np.zeros_like(passes_s)) | {
        "compute": compute_s,
        "dp": passes_s - compute_s,
        "optimizer" if has_optimizer else "other": update_s,
    }
    own_s = np.array([each.local_s for each in by_rank])
    straggler_s = np.minimum(local_s - np.quantile(own_s, 0.5, axis=0, method="lower"), compute_s)
    return pairs.step_s, Split(parts_s, straggler_s, own_s)


def _split_steps(settings: Settings, by_rank: Sequence[Steps], step_s: Sequence[float]) -> Split:
    size, edges = len(by_rank), itertools.accumulate(by_rank[0].batches, initial=0)
    means_s = np.array([statistics.fmean(step_s[start:end]) for start, end in itertools.pairwise(edges)])
    segments_s = [each.segments_s for each in by_rank]
    return replay.split(Layout.of(settings, size), settings.micro_batches(size), segments_s, means_s)


def _message_bytes(by_rank: Sequence[Recorded]) -> Iterator[Metric]:
    for axis, op in sorted({key for each in by_rank for key in each.message_bytes}):
        most_bytes = max(each.message_bytes.get((axis, op), 0) for each in by_rank)
        yield metrics.MESSAGE_BYTES.metric(most_bytes, {"ranks": len(by_rank), "axis": axis, "op": op})


def _memory(by_rank: Sequence[Recorded]) -> Iterator[Metric]:
    for index, each in enumerate(by_rank):
        labels: Labels = {"ranks": len(by_rank), "rank": index}
        yield metrics.PEAK.metric(each.peak_bytes, labels)
        if each.allocator_bytes is not None:
            yield metrics.ALLOCATOR_PEAK.metric(each.allocator_bytes, labels)


def _estimates(settings: Settings, size: int) -> Iterator[Metric]:
    if settings.is_llm:
        for stage, size_bytes in enumerate(
            memory.bytes_by_stage(LlmJob.of(settings, size), settings.optimizer)
        ):
            yield metrics.ESTIMATED_MEMORY.metric(size_bytes, {"ranks": size, "stage": stage})
