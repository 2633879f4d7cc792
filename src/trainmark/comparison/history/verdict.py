"""The changes in many runs, and whether anything is worse than it was."""

import os
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import get_args

import numpy as np

from trainmark.comparison.history import places
from trainmark.comparison.history.changes import change_points, labels_of, listed
from trainmark.comparison.history.record import MIN_RUNS, ChangePoint, History, LeftOut, Outcome, Run, Trend
from trainmark.comparison.history.runs import read
from trainmark.comparison.history.scale import Scale
from trainmark.comparison.history.series import Collector, Table, median
from trainmark.comparison.verdict import parse_threshold
from trainmark.core.result import Result
from trainmark.core.units import name_all, plural
from trainmark.declarations import Declarations

_FALSE_ALARMS = 0.01
"""The chance of a false step in any series of the cluster, and again in any of the hosts."""
_BLIND_TO = 0.25
_FAR_DEVIATIONS = 12
"""In median absolute deviations, which makes it eight standard deviations of a normal distribution."""


def history(paths: Iterable[str | os.PathLike[str]], threshold: float | str) -> History:
    limit, collector = parse_threshold(threshold, "the threshold"), Collector()
    saved, left_out = read(paths, collector)
    tables = list(collector.tables([each.columns for each in saved]))
    found = judge(tables, [each.run for each in saved], limit, left_out)
    return found.model_copy(update={"notes": [*found.notes, *(_scope(saved[-1].setup) if saved else ())]})


def judge(
    tables: Sequence[Table], runs: Sequence[Run], threshold: float, left_out: Sequence[LeftOut] = ()
) -> History:
    # Bonferroni's correction. The cluster's few series have their own share, or the hosts' would drown them.
    cluster_alarms = _FALSE_ALARMS / max(1, len(tables))
    host_alarms = _FALSE_ALARMS / max(1, sum(map(_series_of_hosts, tables)))
    changes: list[ChangePoint] = []
    trends: list[Trend] = []
    unsure: list[Trend] = []
    odd: dict[str, list[str]] = {}
    tested = 0
    for table in tables:
        scale = Scale(table, threshold)
        found = places.locate(table.places, scale.values, cluster_alarms, host_alarms)
        own = list(change_points(table, scale, found.changed, runs))
        changes += own
        trends.append(_trend(table, scale, found.detectable))
        if found.detectable and not own and _ends_worse(scale):
            unsure.append(trends[-1])
        tested += len(found.detectable)
        for each in found.changed:
            if scale.is_worse(each.last_run) and scale.counts(each.last_run):
                odd.setdefault(each.place.host or "the cluster", []).append(_name(trends[-1]))
    changes.sort(key=lambda each: (get_args(Outcome).index(each.verdict), -abs(each.change), each.run))
    is_worse = any(each.verdict == "regression" for each in changes)
    doubts = [] if is_worse else list(_doubts(trends, len(runs), len(left_out), threshold))
    if unsure and not is_worse:
        doubts.append(
            f"The last two runs are far worse than most earlier ones in {_names(unsure)}, but the earlier "
            "ones vary too much to call that a step. Leave out those that were disturbed, or give more runs."
        )
    return History(
        verdict="regression" if is_worse else "inconclusive" if doubts else "pass",
        reasons=doubts,
        threshold=threshold,
        changes=changes,
        runs=list(runs),
        left_out=list(left_out),
        notes=[*_last_run(odd), *(_untested(tables, trends) if len(runs) >= MIN_RUNS else ())],
        series=tested,
        trends=trends,
    )


def _ends_worse(scale: Scale) -> bool:
    """In a short history, one more bad run can raise the estimated noise enough to hide a step."""
    values = median(scale.values, axis=0)
    earlier, last = values[:-2][~np.isnan(values[:-2])], values[-2:]
    if len(earlier) < MIN_RUNS - 2:
        return False
    usual = float(np.median(earlier))
    least = _FAR_DEVIATIONS * float(np.median(np.abs(earlier - usual)))
    return all(scale.is_worse(each) and scale.counts(each) and abs(each) > least for each in last - usual)


def _series_of_hosts(table: Table) -> int:
    """At most one for each place, and one for each host that has several."""
    hosts = places.rows_by_host(table.places).values()
    return len(table.places) + sum(len(rows) > 1 for rows in hosts) if len(table.places) > 1 else 0


def _trend(table: Table, scale: Scale, detectable: Sequence[float]) -> Trend:
    has_several = len(table.places) > 1
    return Trend(
        benchmark=table.key.benchmark,
        name=table.key.name,
        unit=table.key.unit,
        labels=labels_of(table),
        caveat=table.key.caveat,
        better=table.definition.better,
        values=listed(median(table.values, axis=0)),
        lowest=listed(np.fmin.reduce(table.values)) if has_several else [],
        highest=listed(np.fmax.reduce(table.values)) if has_several else [],
        relative=scale.relative,
        detectable=scale.change(statistics.median(detectable)) if detectable else None,
    )


def _doubts(trends: Sequence[Trend], runs: int, left_out: int, threshold: float) -> Iterator[str]:
    """A history that could not have shown a large loss has not passed."""
    current = [each for each in trends if each.better and each.values[-1] is not None]
    detectable = [each.detectable for each in current if each.detectable is not None]
    if runs < MIN_RUNS:
        others = f", after leaving out {left_out:,}" if left_out else ""
        yield f"A history needs at least {MIN_RUNS} runs, and this one has {runs}{others}."
    elif not detectable:
        yield f"No metric of the latest run has both a known direction and {MIN_RUNS} values."
    elif min(detectable) > threshold + _BLIND_TO:
        yield f"Noise could hide a step of {threshold + _BLIND_TO:.0%} in every metric. Give more runs."


def _last_run(odd: dict[str, list[str]]) -> Iterator[str]:
    if odd:
        names = name_all(list(dict.fromkeys(name for own in odd.values() for name in own)))
        yield f"The latest run alone is worse on {name_all(list(odd))}, in {names}. One run is no step."


def _untested(tables: Sequence[Table], trends: Sequence[Trend]) -> Iterator[str]:
    is_tested: dict[str, bool] = {}
    for table in (each for each in tables if each.key.of_hosts):
        for place, count in zip(table.places, np.sum(~np.isnan(table.values), axis=1).tolist(), strict=True):
            is_tested[place.host] = is_tested.get(place.host, False) or count >= MIN_RUNS
    if rare := [host for host, tested in is_tested.items() if not tested]:
        yield f"Not tested, because they are in fewer than {MIN_RUNS} runs: {plural(len(rare), 'host')}."
    judged = [each for each in trends if each.better]
    if short := [each for each in judged if each.detectable is None and each.values[-1] is not None]:
        yield f"Not tested, because fewer than {MIN_RUNS} runs have them at this size: {_names(short)}."
    current = {_name(each) for each in judged if each.values[-1] is not None}
    if lacking := [each for each in judged if _name(each) not in current]:
        yield f"The latest run lacks {_names(lacking)}."


def _scope(latest: Result) -> Iterator[str]:
    declarations = Declarations(latest)
    if declarations.is_emulated:
        yield "Compute is EMULATED in these runs: no claim about GPUs or their links."
    elif declarations.device == "cpu":
        yield "These runs were on CPUs: no claim about GPUs or their links."
    elif latest.system.shared_gpus:
        yield "Ranks shared a GPU in these runs: no claim about links."


def _name(trend: Trend) -> str:
    return f"{trend.benchmark} {trend.name}"


def _names(trends: Sequence[Trend]) -> str:
    return name_all(list(dict.fromkeys(map(_name, trends))))
