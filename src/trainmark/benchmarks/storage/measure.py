"""Running a workload once, and its totals."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from trainmark.benchmarks.base import Context, Observation, Summary
from trainmark.benchmarks.storage import metrics, mlperf
from trainmark.benchmarks.storage.driver import Driver, Record
from trainmark.benchmarks.storage.own_data import with_own_data
from trainmark.core.result import Check, Status
from trainmark.core.units import name_all


class Observer(Protocol):
    """Follows a run step by step, as `dlio_benchmark` must to write DLIO's files."""

    def begin(self, driver: Driver, warnings: Sequence[str]) -> None:
        """The input was accepted, and the work is about to start."""

    def take(self, rank: int, record: Record) -> None: ...


def prepare(context: Context, observer: Observer | None = None) -> Driver:
    request = with_own_data(context, context.options)
    driver = Driver(request, context.cluster, context.warn, observer.take if observer else None)
    context.cluster.prepare(driver.libraries)  # the fork server imports them while the data is checked
    context.progress("preparing", "looking at the data", None)
    context.resources.enter_context(driver)
    if "random" in (request.workload.reader.file_shuffle, request.workload.reader.sample_shuffle):
        context.store_setting("random_seed", driver.random_seed)
    if driver.checkpoints:
        context.store_setting("checkpoint_location", driver.checkpoints.location)
    return driver


def run(context: Context, observer: Observer | None = None) -> list[Observation]:
    driver: Driver = context.prepared
    if observer:
        observer.begin(driver, context.stored.warnings)
    driver.run(context, "reading" if driver.workload.workflow.train else "checkpointing", context.record)
    return []


def summarize(context: Context, status: Status) -> Iterator[Summary]:
    driver: Driver = context.prepared
    totals = list(driver.collector.overall())
    yield from driver.collector.conclusions()
    yield from driver.collector.warnings()
    yield from driver.collector.unknown()
    saved = driver.checkpoints.collector if driver.checkpoints else None
    if saved:
        totals += saved.totals()
        yield from saved.findings()
        yield from saved.warnings()
        yield from saved.unknown()
    yield from totals
    if ignored := context.options.ignored:
        yield Check(
            name=metrics.UNDERSTOOD.name,
            verdict="inconclusive",
            reason=f"ignored: {name_all(ignored)}",
            cause="The command line has an unknown key, so this may not be the workload that was meant.",
            advice="Correct the key, or leave it out.",
        )
    if status == "complete":
        yield from driver.collector.comparison()
        yield from mlperf.rules_of(context, totals)
