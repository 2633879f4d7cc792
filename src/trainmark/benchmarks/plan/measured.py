"""The measured steps that calibrate a forecast: those of `--measured` and of `--from`."""

import itertools
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from trainmark.benchmarks.plan.model.calibration import Calibration, Jobs
from trainmark.benchmarks.plan.model.case import Case
from trainmark.benchmarks.plan.model.parameters import Priors
from trainmark.core.errors import UsageError
from trainmark.core.jobs import Device
from trainmark.core.units import format_bytes, format_number, format_seconds, name_all
from trainmark.parallel import shape

_LEAST_WEIGHT_BYTES = 2
_FAR_OFF = 1.5
"""A run that differs by this factor from what the others forecast gets a note."""
_UNLIKE_ANY = 5
_MOST_VERIFIED = 4
_WRONG_UNIT = 300
"""The slowest published runs take under 100 times their forecast. Milliseconds give 1,000 times."""


class MeasuredStep(NamedTuple):
    where: str
    case: Case
    step_s: float


def calibrate(steps: Sequence[MeasuredStep], device: Device) -> tuple[Calibration, list[str]]:
    """Return the calibration, and notes on the steps that the model does not explain."""
    blind = Calibration(Priors.on(device))
    if not steps:
        return blind, []
    jobs = Jobs.of([each.case for each in steps])
    factors = [float(each.step_s / own) for each, own in zip(steps, blind.forecast(jobs).step_s, strict=True)]
    for step, factor in zip(steps, factors, strict=True):
        if reason := _why_impossible(step, factor):
            raise UsageError(f"{step.where}: {reason}")
    calibration = Calibration(Priors.on(device), jobs, [each.step_s for each in steps])
    return calibration, list(_notes(steps, calibration, min(factors)))


class Verified(NamedTuple):
    """A step of `--from`, and what a plan without that run forecasts of it."""

    step: MeasuredStep
    forecast_s: float
    margin: float
    """The factor from the forecast to either end of its 95% interval."""

    def notes(self) -> Iterator[str]:
        low_s, high_s = self.forecast_s / self.margin, self.forecast_s * self.margin
        if not low_s <= self.step.step_s <= high_s:
            yield (
                f"A step of {self.step.where} took {format_seconds(self.step.step_s)}, outside the "
                f"{format_seconds(low_s)} to {format_seconds(high_s)} that was forecast without it. The plan "
                "now follows that run, so make sure that nothing disturbed it."
            )


def verified(steps: Sequence[MeasuredStep], count: int, device: Device) -> Iterator[Verified]:
    """Yield some of the first `count` steps, which are those of `--from`. The latest runs are preferred."""
    for where, own in itertools.groupby(steps[:count][-_MOST_VERIFIED:], lambda each: each.where):
        calibration, _ = calibrate([each for each in steps if each.where != where], device)
        for step in own:
            steps_s, margins, _parts = calibration.forecast(Jobs.of([step.case]))
            yield Verified(step, float(steps_s[0]), float(margins[0]))


def mean_error(steps: Sequence[MeasuredStep], calibration: Calibration) -> float:
    pairs = zip(steps, calibration.left_out_s, strict=True)
    return statistics.fmean(abs(own_s / each.step_s - 1) for each, own_s in pairs)


def _why_impossible(step: MeasuredStep, factor: float) -> str | None:
    case, seconds = step.case, format_seconds(step.step_s)
    job, gpu = case.job, case.hardware.gpu
    if step.step_s < case.least_step_s:
        rate = (
            "the emulated rate" if case.hardware.device == "emulated" else f"the peak of {case.hardware.name}"
        )
        return (
            f"a step of {seconds} is impossible, since its {job.tokens_per_step:,} tokens take "
            f"{format_seconds(case.least_step_s)} at {rate}; check ranks, global_batch and precision"
        )
    if gpu is None:
        return None
    layout = job.layout
    ways = layout.tp * layout.pp * max(layout.ep, layout.shard if layout.strategy == "fsdp" else 1)
    if (weights_bytes := _LEAST_WEIGHT_BYTES * shape.parameters(job.llm) / ways) > gpu.memory_bytes:
        return (
            f"this run is impossible, since in {layout} a rank's weights alone take "
            f"{format_bytes(weights_bytes)}, and {gpu.name} has {format_bytes(gpu.memory_bytes)}; check "
            "strategy"
        )
    if factor > _WRONG_UNIT:
        return (
            f"a step of {seconds} is {format_number(factor)} times as long as this job should take; a bare "
            "number means seconds, so write milliseconds as in 840ms"
        )
    return None


def _notes(steps: Sequence[MeasuredStep], calibration: Calibration, least_factor: float) -> Iterator[str]:
    if least_factor > _UNLIKE_ANY and steps[0].case.hardware.device == "cuda":
        yield (
            f"The measured steps take {format_number(least_factor)} times as long as usual, or more. "
            "The forecast follows them, so check global_batch, and the cluster with trainmark accept."
        )
    odd = [
        f"{each.where} ({format_seconds(each.step_s)}, not {format_seconds(own_s)})"
        for each, own_s in zip(steps, calibration.left_out_s, strict=True)
        if not 1 / _FAR_OFF < each.step_s / own_s < _FAR_OFF
    ]
    if odd and len(steps) > 1:
        outcome = "and so count less" if len(steps) > 2 else "so check them"
        yield f"These steps are far from what the others forecast, {outcome}: {name_all(odd)}."
