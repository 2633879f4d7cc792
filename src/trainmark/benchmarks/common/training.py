"""What the training benchmarks share."""

from collections.abc import Iterator, Sequence

import torch.distributed as dist

from trainmark.analysis import stragglers
from trainmark.analysis.stats import Estimate, describe, mean
from trainmark.benchmarks.base import Context, Observation
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Finding, Labels, Metric, Samples
from trainmark.core.units import format_seconds, plural
from trainmark.training.benchmark_trainer import BenchmarkTrainer
from trainmark.training.engine import explain_out_of_memory
from trainmark.training.models.build import build_model
from trainmark.training.models.spec import TrainingSpec


def build_trainer(
    rank: Rank,
    spec: TrainingSpec,
    group: dist.ProcessGroup | None,
    *,
    fixed_buckets: bool = False,
    planned_ranks: int | None = None,
    known_shares: Sequence[int] = (),
) -> BenchmarkTrainer:
    """With `planned_ranks`, the group trains on the global batch of a job of that size, whatever its own.

    Trainers of the same `planned_ranks` make the same updates within rounding, if the model treats each
    sample on its own. One with `fixed_buckets` is to repeat itself exactly, so it is never balanced.
    """
    rank.progress("building the model")
    size = 1 if group is None else group.size()
    balances = spec.settings.balance != "none" and size > 1 and not fixed_buckets
    with explain_out_of_memory(rank.index, rank.device, "use a smaller model, or lower batch_size"):
        model = build_model(
            spec, rank.device, rank.index, planned_ranks or size, divisible=balances or bool(planned_ranks)
        )
        trainer = BenchmarkTrainer(model, spec, rank.device, group, fixed_buckets=fixed_buckets)
    if balances and known_shares:
        trainer.adopt_shares(known_shares)
    elif balances:
        rank.progress("balancing the batch")
        trainer.balance(rank.tick)
    return trainer


def report_shares(context: Context, benchmark: str, batch_sizes: Sequence[int]) -> Iterator[Observation]:
    """What the balancer chose, if it ran."""
    size, by = len(batch_sizes), context.settings.balance
    for index, samples in enumerate(batch_sizes):
        yield Metric(name="batch_share", unit="count", labels={"ranks": size, "rank": index}, value=samples)
    if len(set(batch_sizes)) > 1 and size == context.settings.ranks[-1]:
        least, most = min(batch_sizes), max(batch_sizes)
        yield Finding(
            kind="balanced",
            ranks=[batch_sizes.index(least)],
            message=f"In {benchmark} at {size} ranks, balance={by} gave "
            f"rank {batch_sizes.index(least)} {plural(least, 'sample')} of {sum(batch_sizes):,}, "
            f"and no rank over {most:,}.",
        )
    elif size == context.settings.ranks[-1]:
        context.warn(f"In {benchmark} at {size} ranks, balance={by} found nothing to gain.")


def figure(name: str, unit: str, labels: Labels, estimate: Estimate) -> Metric:
    return Metric(name=name, unit=unit, labels=labels, value=estimate.value, ci95=estimate.ci95)


def timing(name: str, labels: Labels, times_s: Sequence[float]) -> Iterator[Observation]:
    """The mean with its spread, and the samples themselves."""
    yield Samples(name=name, unit="seconds", labels=labels, values=list(times_s))
    yield figure(name, "seconds", labels, mean(times_s)).model_copy(update={"stats": describe(times_s)})


def slow_side_by_side(
    context: Context, local_s: Sequence[Sequence[float]], batch_sizes: Sequence[int]
) -> Iterator[Finding]:
    """Ranks that take turns on a core differ by chance, and ranks with unequal shares by design."""
    if len(set(batch_sizes)) > 1:
        return
    machines = context.executor.cluster.machines(len(local_s))
    if context.settings.device != "cpu" or all(len(each.ranks) <= each.cores for each in machines):
        yield from stragglers.computing_side_by_side(local_s, context.rank_to_host(len(local_s)))


def warn_of_overrun(context: Context, ranks: int, asked_s: float, took_s: float) -> None:
    """Emulation writes real gradients, which for a large model can take longer than it was to sleep."""
    if context.settings.device == "emulated" and took_s > asked_s * 1.1 + 0.002:
        context.warn(
            f"Emulated compute took {format_seconds(took_s)} a step at {plural(ranks, 'rank')}, not "
            f"{format_seconds(asked_s)}: the CPU could not write the gradients in time. Raise step_time."
        )
