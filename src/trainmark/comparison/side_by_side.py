"""Two runs beside each other, without a verdict: what they ran on, and their main figures."""

from collections.abc import Iterator
from typing import Literal

from pydantic import Field

from trainmark.comparison.fairness import Difference, differences
from trainmark.comparison.noise import Side
from trainmark.comparison.verdict import unfinished
from trainmark.core.result import Labels, Metric, Mount, Record, Result, Status

_STATISTICS = ("median", "p99")


class Shown(Record):
    path: str
    status: Status
    storage: list[Mount]
    notes: list[str]
    """Its errors, findings and warnings, which may qualify its figures."""


class Figure(Record):
    benchmark: str
    name: str
    unit: str
    labels: Labels
    statistic: str | None = None
    """Which of the metric's stats this is, if not its value."""
    a: float | None
    b: float | None
    ratio: float | None
    """b / a, if both runs have the figure and a is above 0."""
    better: Literal["higher", "lower"] | None
    caveat: str | None = None


class SideBySide(Record):
    schema_version: Literal[1] = Field(default=1, alias="schema")
    a: Shown
    b: Shown
    differences: list[Difference]
    """In each, `baseline` is A's value and `run` is B's."""
    figures: list[Figure]


def side_by_side(paths: tuple[str, str], first: Result, second: Result) -> SideBySide:
    a, b = Side(first), Side(second)
    a.align(b)
    b.align(a)
    figures = [
        figure
        for key, metric in (a.metrics | b.metrics).items()
        for figure in _figures(b if key in b.metrics else a, metric, a.metrics.get(key), b.metrics.get(key))
    ]
    figures.sort(key=lambda each: each.unit != "bytes/s")
    return SideBySide(
        a=_shown(paths[0], a),
        b=_shown(paths[1], b),
        differences=list(differences(first, second)),
        figures=figures,
    )


def _shown(path: str, side: Side) -> Shown:
    result = side.result
    notes = [] if result.status == "complete" else [unfinished("run", result)]
    notes += ["It is a forecast, and measured nothing."] if result.forecast else []
    notes += ["Compute is EMULATED."] if side.declarations.is_emulated else []
    notes += [each.message for each in result.findings]
    notes += [each.message for each in result.unknown]
    return Shown(
        path=path, status=result.status, storage=result.system.storage, notes=[*notes, *result.warnings]
    )


def _figures(side: Side, metric: Metric, a: Metric | None, b: Metric | None) -> Iterator[Figure]:
    declared = side.definition(metric)
    better = declared.better if declared else None
    is_asked_for = declared and declared.side_by_side
    if (declared and not (better or is_asked_for)) or side.declarations.benchmarks[
        metric.benchmark
    ].background:
        return
    if "epoch" in metric.labels:
        return
    for statistic in _STATISTICS if is_asked_for and metric.stats else (None,):
        first, second = (
            None if each is None else getattr(each.stats, statistic, None) if statistic else each.value
            for each in (a, b)
        )
        if first or second:
            yield Figure(
                **metric.model_dump(include={"benchmark", "name", "unit", "labels"}),
                statistic=statistic,
                a=first,
                b=second,
                ratio=second / first if first and first > 0 and second is not None else None,
                better=better,
                caveat=metric.caveat or (a.caveat if a else None),
            )
