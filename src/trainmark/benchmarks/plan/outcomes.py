"""From the forecast of a step to a row's metrics."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainmark.benchmarks.plan import metrics
from trainmark.benchmarks.plan.evidence import Measurements
from trainmark.benchmarks.plan.failures import Failures
from trainmark.benchmarks.plan.model import memory
from trainmark.benchmarks.plan.model.calibration import Calibration, Jobs
from trainmark.benchmarks.plan.model.work import Describer, stack
from trainmark.benchmarks.plan.rows import Row
from trainmark.core.result import Labels, Metric, MetricDef

LEAST_GOODPUT = 1e-6
"""Below this, a job hardly ever reaches its next checkpoint, and has no training time to speak of."""
_BATCH_ROWS = 1000  # forecast at a time, which bounds the arrays


class Figure(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    def scaled(self, factor: float) -> "Figure":
        return Figure(*(factor * each for each in self))

    def under(self, numerator: float) -> "Figure":
        return Figure(numerator / self.value, numerator / self.high, numerator / self.low)

    def times(self, other: "Figure") -> "Figure":
        """The product of two independent figures."""
        value = self.value * other.value
        down, up = (
            math.hypot(math.log(self[end] / self.value), math.log(other[end] / other.value)) for end in (1, 2)
        )
        return Figure(value, value * math.exp(-down), value * math.exp(up))

    def metric(self, definition: MetricDef, labels: Labels) -> Metric:
        return definition.metric(self.value, labels, (self.low, self.high))


@dataclass(frozen=True)
class Outcome:
    row: Row
    step_s: Figure
    parts_s: dict[str, float]
    peak_bytes: float
    failures: Failures

    @property
    def tokens_per_s(self) -> Figure:
        return self.step_s.under(self.row.case.job.tokens_per_step)

    @functools.cached_property
    def goodput(self) -> Figure:
        step_s = self.step_s.value
        values = self.failures.goodput(step_s), *self.failures.goodput_interval(step_s)
        return Figure(*(max(each, LEAST_GOODPUT / 2) for each in values))

    @property
    def kept_tokens_per_s(self) -> Figure:
        return self.tokens_per_s.times(self.goodput)

    def totals(self) -> tuple[Figure | None, Figure | None]:
        """Return the training's time and its cost, as far as the settings ask for them."""
        options = self.row.options
        if not options.tokens or self.goodput.value < LEAST_GOODPUT:
            return None, None
        time_s = self.kept_tokens_per_s.under(options.tokens)
        return time_s, None if options.price is None else time_s.scaled(self.row.ranks * options.price / 3600)

    def metrics(self, index: int) -> Iterator[Metric]:
        case, labels = self.row.case, Labels(row=index)
        yield self.step_s.metric(metrics.STEP_TIME, labels)
        yield self.tokens_per_s.metric(metrics.TOKENS_PER_SECOND, labels)
        if case.peak_flops and case.hardware.device != "cpu":
            yield self.step_s.under(case.model_flops / self.row.ranks / case.peak_flops).metric(
                metrics.MFU, labels
            )
        peak = Figure(1.0, 1 / memory.MARGIN, memory.MARGIN).scaled(self.peak_bytes)
        yield peak.metric(metrics.PEAK_MEMORY, labels)
        if gpu := case.hardware.accelerator:
            yield peak.scaled(1 / gpu.memory_bytes).metric(metrics.MEMORY_SHARE, labels)
        yield self.goodput.metric(metrics.GOODPUT, labels)
        for figure, definition in zip(self.totals(), (metrics.TRAINING_TIME, metrics.COST), strict=True):
            yield from [figure.metric(definition, labels)] if figure else ()
        for part, seconds in self.parts_s.items() if index < metrics.MOST_DETAILED_ROWS else ():
            yield metrics.TIME_SPENT.metric(seconds, labels | {"part": part})


@dataclass(frozen=True)
class Forecaster:
    calibration: Calibration
    evidence: Measurements

    def outcomes(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        for first in range(0, len(rows), _BATCH_ROWS):
            yield from self._of_batch(rows[first : first + _BATCH_ROWS])

    def _of_batch(self, rows: Sequence[Row]) -> Iterator[Outcome]:
        cases, descriptions, peaks = [each.case for each in rows], [], []
        for case in cases:
            describer = Describer()
            descriptions.append(describer.describe(case))
            peaks.append(memory.peak_bytes(case, describer))
        steps_s, margins, parts_s = self.calibration.forecast(Jobs.of(cases, stack(descriptions)))
        for index, row in enumerate(rows):
            step_s, margin = float(steps_s[index]), float(margins[index])
            yield Outcome(
                row,
                Figure(step_s, max(step_s / margin, row.case.least_step_s), step_s * margin),
                {part: float(times_s[index]) for part, times_s in parts_s._asdict().items()},
                peaks[index],
                Failures.of(row, self.evidence),
            )
