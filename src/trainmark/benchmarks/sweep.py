"""What the training benchmarks share."""

from collections.abc import Iterator, Sequence

import torch.distributed as dist

from trainmark.analysis.stats import Estimate, describe, mean
from trainmark.benchmarks.context import Context, Observation
from trainmark.cluster.rank import Rank
from trainmark.core.result import Labels, Metric, Samples
from trainmark.core.units import format_seconds, plural
from trainmark.training.recipe import Recipe
from trainmark.training.trainer import Trainer
from trainmark.training.workload import build_workload


def build_trainer(
    rank: Rank, recipe: Recipe, group: dist.ProcessGroup | None, *, fixed_buckets: bool = False
) -> Trainer:
    rank.progress("building the model")
    workload = build_workload(recipe, rank.device, rank.index, 1 if group is None else group.size())
    return Trainer(workload, recipe, rank.device, group, fixed_buckets=fixed_buckets)


def figure(name: str, unit: str, labels: Labels, estimate: Estimate) -> Metric:
    return Metric(name=name, unit=unit, labels=labels, value=estimate.value, ci95=estimate.ci95)


def timing(name: str, labels: Labels, times_s: Sequence[float]) -> Iterator[Observation]:
    """The mean with its spread, and the samples themselves."""
    yield Samples(name=name, unit="seconds", labels=labels, values=list(times_s))
    yield figure(name, "seconds", labels, mean(times_s)).model_copy(update={"stats": describe(times_s)})


def warn_of_overrun(context: Context, ranks: int, asked_s: float, took_s: float) -> None:
    """Emulation writes real gradients, which for a large model can take longer than it was to sleep."""
    if context.settings.device == "emulated" and took_s > asked_s * 1.1 + 0.002:
        context.warn(
            f"Emulated compute took {format_seconds(took_s)} a step at {plural(ranks, 'rank')}, not "
            f"{format_seconds(asked_s)}: the CPU could not write the gradients in time. Raise step_time."
        )
