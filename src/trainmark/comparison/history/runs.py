"""Reading the runs, putting them in order, and choosing those that can be set against each other."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from trainmark.analysis.verdicts import SUSPENDED
from trainmark.comparison.fairness import STORAGE_NAMES, Difference, differences
from trainmark.comparison.history.record import LeftOut, Run
from trainmark.comparison.history.series import Collector, Column, Key
from trainmark.core.folder import load
from trainmark.core.result import Host, Result
from trainmark.core.units import name_all
from trainmark.declarations import Declarations

_SIZE = {("hardware", "hosts"), ("setting", "ranks")}
"""Hosts come and go. A metric that depends on their number is followed for each world size."""
_UNFINISHED = {
    "failed": "It failed.",
    "interrupted": "It was interrupted.",
    "running": "It is still running, or was killed.",
}


class Saved(NamedTuple):
    """What is kept of a result."""

    run: Run
    setup: Result
    """The result with only its typical hosts, and only those metrics that show how it was timed."""
    columns: dict[Key, Column]


def read(paths: Iterable[str | os.PathLike[str]], collector: Collector) -> tuple[list[Saved], list[LeftOut]]:
    """Return the runs that are like the latest one, the oldest first, and those that are left out."""
    found = [_read(os.fspath(path), collector) for path in paths]
    left_out = [each for each in found if isinstance(each, LeftOut)]
    usable = [each for each in found if isinstance(each, Saved)]
    usable.sort(key=lambda each: (each.run.started, each.run.path))
    kept: list[Saved] = []
    for each in usable:
        if twin := next((other for other in kept if _is_same(each, other)), None):
            left_out.append(LeftOut(path=each.run.path, reason=f"It is the same run as {twin.run.path}."))
        elif unlike := list(filter(_is_unfair, differences(each.setup, usable[-1].setup))):
            left_out.append(LeftOut(path=each.run.path, reason=_unlike(unlike)))
        elif _is_timed_otherwise(each.setup, usable[-1].setup):
            left_out.append(LeftOut(path=each.run.path, reason="An earlier release timed it in another way."))
        else:
            kept.append(_after(kept[-1], each) if kept else each)
    return kept, left_out


def _read(path: str, collector: Collector) -> Saved | LeftOut:
    result = load(path)
    if result.forecast:
        return LeftOut(path=path, reason="It is a forecast, and measured nothing.")
    if result.status != "complete":
        return LeftOut(path=path, reason=_UNFINISHED[result.status])
    if any(each.name == SUSPENDED.name and not each.benchmark for each in result.checks):
        return LeftOut(path=path, reason="It was suspended while it measured.")
    if result.started is None:
        return LeftOut(path=path, reason="It does not say when it started.")
    hosts = result.system.hosts
    run = Run(
        path=path,
        started=_utc(result.started),
        hosts=len(hosts),
        ranks=sum(each.ranks for each in hosts),
        differences=[],
    )
    system = result.system.model_copy(update={"hosts": _typical(hosts)})
    declarations = Declarations(result)
    metrics = [each for each in result.metrics if declarations.benchmarks[each.benchmark].comparable]
    setup = result.model_copy(update={"system": system, "metrics": metrics, "checks": [], "findings": []})
    return Saved(run, setup, collector.columns(declarations))


def _utc(time: datetime) -> datetime:
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def _typical(hosts: Sequence[Host]) -> list[Host]:
    """The commonest host, once with each model of CPU and of GPU that the run had.

    One host that has lost a GPU or some memory is a fault to be found, so it leaves no run out.
    """

    def kind(host: Host) -> str:
        return repr(
            (host.ranks, host.cores, host.memory_bytes, host.interface, host.platform, host.nccl_transports)
        )

    counts = Counter(map(kind, hosts))
    commonest = max(hosts, key=lambda each: (counts[kind(each)], kind(each)), default=None)
    if commonest is None:
        return []
    gpus = list({gpu.name: gpu for each in hosts for gpu in each.gpus}.values())
    cpus: list[str | None] = [*{each.cpu for each in hosts if each.cpu}]
    return [commonest.model_copy(update={"cpu": cpu, "gpus": gpus}) for cpu in cpus or [None]]


def _is_same(first: Saved, second: Saved) -> bool:
    def numbers(saved: Saved) -> object:
        return {key: (column.rows, column.values.tobytes()) for key, column in saved.columns.items()}

    return first.run.started == second.run.started and numbers(first) == numbers(second)


def _is_timed_otherwise(earlier: Result, latest: Result) -> bool:
    """Whether `compare` would have to convert some of the latest run's metrics to match the earlier one."""
    before, after = Declarations(earlier), Declarations(latest)
    for name, benchmark in after.benchmarks.items():
        if benchmark.comparable and name in before.benchmarks:
            own = after.own_result(name)
            if set(map(id, benchmark.comparable(own, before.own_result(name)))) - set(map(id, own.metrics)):
                return True
    return False


def _is_noted(difference: Difference) -> bool:
    """New software is what a history is meant to test, and so is a new mount or an injected fault."""
    name = difference.name
    return difference.kind == "software" or name.startswith("inject.") or name in STORAGE_NAMES


def _is_unfair(difference: Difference) -> bool:
    return not _is_noted(difference) and (difference.kind, difference.name) not in _SIZE


def _unlike(found: Sequence[Difference]) -> str:
    facts = name_all([f"{each.name} is {each.baseline} instead of {each.run}" for each in found])
    return f"It is unlike the latest run: {facts}."


def _after(earlier: Saved, later: Saved) -> Saved:
    noted = list(filter(_is_noted, differences(earlier.setup, later.setup)))
    return later._replace(run=later.run.model_copy(update={"differences": noted}))
