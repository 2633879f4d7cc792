"""The check of one kind of rate, which is judged twice: against its peers, and against its floor."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from trainmark.analysis.retests import Standing
from trainmark.benchmarks.health.inspection import Inspection
from trainmark.benchmarks.health.metrics import check_of
from trainmark.core.result import MetricDef
from trainmark.core.units import capitalized, format_value, name_all, plural, uncapitalized
from trainmark.parallel.accelerators import Floor


class Figure(NamedTuple):
    """The rate of a device, an adapter or a group of ranks."""

    subject: str
    ranks: Sequence[int]
    standing: Standing
    floor: Floor | None
    kind: object = None
    """Figures of one kind have the same floor."""


def judge(
    inspection: Inspection,
    rate: MetricDef,
    figures: Sequence[Figure],
    noun: str,
    doubts: Sequence[str] = (),
    shown: Figure | None = None,
) -> list[Figure]:
    """Conclude the rate's check, and return the figures that show a fault of their own.

    The check has the value of the worst figure. If none has missed, it has that of `shown`, if given.
    """
    check, tolerance, pool = check_of(rate), inspection.settings.tolerance, inspection.pool
    if not figures:
        inspection.conclude(check, "nothing was measured", doubts=doubts or [f"No {noun} gave {rate.name}."])
        return []
    suspects = [each for each in figures if each.standing.is_suspect(tolerance)]
    sure = [each for each in suspects if each.standing.retested]
    # A suspect on a host that has been lost since needs no verdict.
    if unsure := [
        e for e in suspects if not e.standing.retested and pool.host_of(e.ranks[0]) in pool.ranks_of
    ]:
        names = name_all([each.subject for each in unsure])
        doubts = [
            *doubts,
            f"{capitalized(names)} seemed slow in {uncapitalized(rate.title)}, "
            "but could not be measured again.",
        ]
    general = _general_misses(inspection, figures)
    named = [each for each in sure if each.standing.is_slow(tolerance) or each.kind not in general]
    has_floor = any(each.floor for each in figures)
    worst = _worst(sure) if sure else shown or _worst(figures)
    fields: dict[str, Any] = {
        "value": worst.standing.value,
        "target": worst.standing.floor,
        "unit": rate.unit,
    }
    if not has_floor and any(each.standing.share is not None for each in figures):
        inspection.without_floor.append(rate.title)
    elif not has_floor:
        inspection.not_covered(f"{uncapitalized(rate.title)}, with neither a floor nor a peer")
        if not doubts:
            inspection.does_not_apply(check, "it has neither a floor nor a peer")
            return []
    for count, total in general.values():
        fields |= general_miss(rate, count, total, noun)
    source = f"; the floor is {worst.floor.source}" if worst.floor else ""
    among = "" if worst is shown or len(figures) == 1 else f", the worst of {plural(len(figures), noun)}"
    reason = f"for {worst.subject}{among}{source}"
    inspection.conclude(check, reason, failed=sure, doubts=doubts, **fields)
    return named


def _worst(figures: Sequence[Figure]) -> Figure:
    judged = [each for each in figures if each.floor] or figures
    return min(judged, key=lambda each: each.standing.value / (each.standing.floor or 1))


def _general_misses(inspection: Inspection, figures: Sequence[Figure]) -> dict[object, tuple[int, int]]:
    """Find the kinds of figure whose floor most hosts miss, with how many miss it and how many there are."""
    by_kind, found = defaultdict(list), {}
    for each in figures:
        by_kind[each.kind].append(each)
    for kind, own in by_kind.items():
        low = [each for each in own if each.standing.retested and each.standing.is_below_floor]
        hosts = [{inspection.pool.host_of(each.ranks[0]) for each in some} for some in (low, own)]
        if len(hosts[0]) > max(1, len(hosts[1]) / 2):
            found[kind] = len(low), len(own)
    return found


def general_miss(rate: MetricDef, count: int, total: int, noun: str) -> dict[str, str]:
    """The fields of a check whose floor most hosts miss. Taking them all out would help nobody."""
    return {
        "headline": f"{count:,} of {plural(total, noun)} are below the floor for {rate.name}",
        "cause": "Most hosts miss the floor, so the fault is the cluster's, and none is taken out for it.",
        "advice": "Check the floor, and what the hosts share: a setting, a firmware or the switches.",
    }


def describe(inspection: Inspection, rate: MetricDef, figure: Figure) -> str:
    """Such as `gemm is 510 TFLOP/s, 28% below its peers`."""
    standing, misses = figure.standing, []
    if standing.is_slow(inspection.settings.tolerance):
        misses.append(f"{1 - (standing.share or 1):.0%} below its peers")
    if figure.floor and standing.is_below_floor:
        misses.append(
            f"under the floor of {format_value(figure.floor.value, rate.unit)} ({figure.floor.source})"
        )
    return f"{rate.name} is {format_value(standing.value, rate.unit)}, {' and '.join(misses)}"
