"""The largest size under steady load: does it slow down, and does it leak?"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch.distributed as dist

from trainmark.analysis import formulas
from trainmark.analysis.stats import mean, split
from trainmark.benchmarks.base import Context, Observation
from trainmark.benchmarks.common import timeline
from trainmark.benchmarks.common.timeline import StepSeries
from trainmark.benchmarks.common.training import (
    build_trainer,
    figure,
    report_shares,
    slow_side_by_side,
    timing,
)
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Finding, Labels, Metric
from trainmark.core.units import format_bytes, name_ranks, plural
from trainmark.training.devices import memory_in_use_bytes
from trainmark.training.models.spec import TrainingSpec

_WINDOWS = 20
_STRETCH_S = 1.0
_LOCAL_STEPS = 5
_NOTABLE_DRIFT = 0.05
_NOTABLE_GROWTH_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Endured:
    stretches: list[StepSeries]
    growth_bytes: int
    local_s: list[float]
    """Steps without communication, taken while the devices are still hot."""
    batch_sizes: list[int]


def endure(rank: Rank, spec: TrainingSpec) -> Endured:
    """Train in stretches of about a second. Between them, untimed, the ranks agree on whether to go on."""
    settings = spec.settings
    trainer = build_trainer(rank, spec, dist.group.WORLD)
    rank.progress("warming up")
    # The first two steps make the gradients, the momentum and the buckets, which are no leak.
    rank.time(trainer.step, repeat=max(2, settings.warmup))
    start_bytes = memory_in_use_bytes(rank.device)
    trainer.align()
    stretches: list[StepSeries] = []
    elapsed_s, steps = 0.0, 1
    while elapsed_s < settings.duration:
        rank.progress(f"training at {plural(rank.world_size, 'rank')}", elapsed_s / settings.duration)
        stretches.append(StepSeries(rank.time(trainer.step, repeat=steps), rank.now()))
        took_s = trainer.largest(sum(stretches[-1].times_s))
        elapsed_s += took_s
        steps = math.ceil(min(_STRETCH_S, settings.duration - elapsed_s) * steps / took_s)
    growth_bytes, local_s = memory_in_use_bytes(rank.device) - start_bytes, []
    if rank.world_size > 1 and settings.strategy == "ddp":
        rank.progress("comparing the ranks")
        local_s = rank.time(trainer.compute_local_gradients, repeat=_LOCAL_STEPS)
    return Endured(stretches, growth_bytes, local_s, trainer.batch_sizes)


def run(context: Context) -> Iterator[Observation]:
    size = context.settings.ranks[-1]
    by_rank = context.run(endure, context.spec, ranks=size)
    stretches = zip(*([each.times_s for each in endured.stretches] for endured in by_rank), strict=True)
    step_s = [time_s for stretch in stretches for time_s in formulas.job_step_times(stretch)]
    labels: Labels = {"ranks": size}
    samples = context.settings.samples_per_step(size)
    yield figure("throughput", "samples/s", labels, formulas.throughput(samples, mean(step_s)))
    yield from timing("step_time", labels, step_s)
    yield from timeline.samples({(size, index): endured.stretches for index, endured in enumerate(by_rank)})
    yield from report_shares(context, "sustained", by_rank[0].batch_sizes)
    end_s = 0.0
    for index, window_s in enumerate(split(step_s, _WINDOWS)):
        end_s += sum(window_s)
        window = labels | {"window": index, "end_s": round(end_s, 3)}
        yield Metric(
            name="window_throughput", unit="samples/s", labels=window, value=samples / mean(window_s).value
        )

    yield from slow_side_by_side(context, [endured.local_s for endured in by_rank], by_rank[0].batch_sizes)
    if drift := formulas.drift(step_s):
        yield figure("throughput_drift", "fraction", labels, drift)
        if drift.ci95 and drift.ci95[1] < -_NOTABLE_DRIFT:
            message = f"Throughput fell by {-drift.value:.0%} under load. Look for throttling, or other work."
            yield Finding(kind="throughput_drift", message=message)
    else:
        context.warn(f"Drift needs 3 steps, and duration held {len(step_s)}. Raise duration.")

    growth_bytes = max(endured.growth_bytes for endured in by_rank)
    yield Metric(name="memory_growth", unit="bytes", labels=labels, value=growth_bytes)
    if grown := [
        index for index, endured in enumerate(by_rank) if endured.growth_bytes > _NOTABLE_GROWTH_BYTES
    ]:
        message = (
            f"Memory grew by up to {format_bytes(growth_bytes)} after the warm-up on {name_ranks(grown)}."
        )
        yield Finding(kind="memory_growth", ranks=grown, message=message + " Look for a leak.")
