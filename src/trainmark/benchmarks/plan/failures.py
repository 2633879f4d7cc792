"""What failures, checkpoints and restarts cost a training, through the goodput model of `rehearsal`."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from trainmark.benchmarks.plan.evidence import Measured, Measurements
from trainmark.benchmarks.plan.model import memory
from trainmark.benchmarks.plan.rows import Row
from trainmark.benchmarks.rehearsal.goodput import Costs, best_interval_s
from trainmark.core.result import Input, Interval
from trainmark.core.units import ceil_div, format_rate, format_span, plural

_HOST_BYTES_PER_S, _STORE_BYTES_PER_S = 1e9, 100e9
_RESTART_S = 600.0
_DOUBT = {"measured": 1.5, "given": 1.0, "assumed": 2.0}
"""The interval takes a cost as this many times larger and smaller. Measured ones are from smaller jobs."""
ALLOWED_LOSS = 0.05
"""The storage that a job needs keeps checkpoints and redone work under about this share of the time."""
_LONGEST_CHECKPOINT_S = 300.0

Origin = Literal["measured", "given", "assumed"]


@dataclass(frozen=True)
class Failures:
    size: Input
    checkpoint: Input
    restart: Input
    mtbf: Input | None
    every_s: float | None

    @classmethod
    def of(cls, row: Row, evidence: Measurements) -> Self:
        options, own = row.options, row.options.projection
        hosts = ceil_div(row.ranks, options.gpus_per_host)
        size = _input("Checkpoint size", "bytes", "projection.checkpoint_size", own.checkpoint_size) or Input(
            name="Checkpoint size",
            value=memory.checkpoint_bytes(row.case),
            unit="bytes",
            origin="assumed",
            source="the weights and the optimizer's state, in fp32",
        )
        rate, origin, source = _rate(row, evidence.writing, hosts)
        checkpoint = _input("Checkpoint time", "seconds", "projection.checkpoint_time", own.checkpoint_time)
        checkpoint = checkpoint or _seconds("Checkpoint time", size.value / rate, origin, source)
        loading_s = size.value / _rate(row, evidence.reading or evidence.writing, hosts)[0]
        if not (restart := _input("Restart time", "seconds", "projection.restart_time", own.restart_time)):
            start_s, path = evidence.restart_s or (_RESTART_S, "")
            source = f"{format_span(start_s)}{f' in {path}' if path else ''}, and reading the checkpoint"
            restart = _seconds("Restart time", start_s + loading_s, "measured" if path else "assumed", source)
        title = "Time between failures"
        mtbf = _input(title, "seconds", "mtbf", options.mtbf)
        if "mtbf" not in row.given:
            origin = "given" if "projection.host_mtbf" in row.given else "assumed"
            source = f"projection.host_mtbf of {format_span(own.host_mtbf)} / {plural(hosts, 'host')}"
            mtbf = _seconds(title, own.host_mtbf / hosts, origin, source)
        return cls(size, checkpoint, restart, mtbf, options.checkpoint_every)

    @property
    def inputs(self) -> list[Input]:
        return [each for each in (self.mtbf, self.size, self.checkpoint, self.restart) if each]

    def interval_s(self, step_s: float) -> float | None:
        """The training time between checkpoints. A job that never fails needs none, unless it is asked."""
        best_s = best_interval_s(self.checkpoint.value, self.mtbf.value) if self.mtbf else None
        seconds = self.every_s or best_s
        return seconds and max(seconds, step_s)

    def goodput(self, step_s: float) -> float:
        """The share of the wall time that goes to steps which no failure undoes."""
        if (interval_s := self.interval_s(step_s)) is None:
            return 1.0
        costs = Costs(1.0, self.checkpoint.value, self.restart.value)
        return costs.goodput(interval_s, self.mtbf.value if self.mtbf else None)

    def goodput_interval(self, step_s: float) -> Interval:
        worse, better = (self._doubted(power).goodput(step_s) for power in (1, -1))
        return worse, better

    def faster_checkpoints(self, factor: float) -> Self:
        return replace(self, checkpoint=_times(self.checkpoint, 1 / factor))

    def rarer(self, factor: float) -> Self:
        return replace(self, mtbf=self.mtbf and _times(self.mtbf, factor))

    @property
    def needed_bytes_per_s(self) -> float:
        """At the best interval, checkpoints and redone work take about sqrt(2 x checkpoint / mtbf)."""
        allowed_s = ALLOWED_LOSS**2 * self.mtbf.value / 2 if self.mtbf else math.inf
        allowed_s = ALLOWED_LOSS * self.every_s if self.every_s else allowed_s
        return self.size.value / min(allowed_s, _LONGEST_CHECKPOINT_S)

    def _doubted(self, power: int) -> Self:
        def moved(cost: Input, sign: int) -> Input:
            return _times(cost, _DOUBT[cost.origin] ** (sign * power))

        mtbf = self.mtbf and moved(self.mtbf, -1)
        return replace(self, checkpoint=moved(self.checkpoint, 1), restart=moved(self.restart, 1), mtbf=mtbf)


def _rate(row: Row, measured: Measured[tuple[float, int]] | None, hosts: int) -> tuple[float, Origin, str]:
    """More hosts than were measured get no more, since the store may have been the limit."""
    if given := row.options.checkpoint_bandwidth:
        return given, "given", f"checkpoint_bandwidth of {format_rate(given)}"
    if measured:
        (rate, own_hosts), path = measured
        source = f"{format_rate(rate)} on {plural(own_hosts, 'host')} in {path}"
        return rate * min(1.0, hosts / own_hosts), "measured", source
    source = f"{format_rate(_HOST_BYTES_PER_S)} for each host, up to {format_rate(_STORE_BYTES_PER_S)}"
    return min(hosts * _HOST_BYTES_PER_S, _STORE_BYTES_PER_S), "assumed", source


def _input(name: str, unit: str, key: str, given: float | None) -> Input | None:
    return None if given is None else Input(name=name, value=given, unit=unit, origin="given", source=key)


def _seconds(name: str, value: float, origin: Origin, source: str) -> Input:
    return Input(name=name, value=value, unit="seconds", origin=origin, source=source)


def _times(cost: Input, factor: float) -> Input:
    return cost.model_copy(update={"value": cost.value * factor})
