"""`--sweep`: running a workload at one point of a grid after another. It has no target, and so no verdict."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

from trainmark.analysis.causes import MOST
from trainmark.benchmarks.base import Context, Observation, Summary
from trainmark.benchmarks.storage import levelling, metrics
from trainmark.benchmarks.storage.driver import Driver
from trainmark.benchmarks.storage.grid import Grid, GridPoint, at_point
from trainmark.benchmarks.storage.levelling import Limit, Measured
from trainmark.benchmarks.storage.own_data import with_own_data
from trainmark.benchmarks.storage.sweep_view import PHASES, is_numeric, show_point, show_swept
from trainmark.core import keys
from trainmark.core.errors import UsageError
from trainmark.core.result import Finding, Metric, Samples, Status, Unknown
from trainmark.core.units import format_rate, plural
from trainmark.workload.reading import WorkloadRequest
from trainmark.workload.schema import Workload

_SHORTEST_S = 1.0


class Sweep:
    """The constructor is the benchmark's `prepare`: it checks every point, and changes no data."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._grid = _surveyed(context, context.options)
        self._measured: dict[str, dict[int, Measured]] = {phase: {} for phase in PHASES}
        self._notes: dict[str, dict[int, list[str | Unknown]]] = {phase: {} for phase in PHASES}
        self._slow: dict[object, str] = {}
        self._short_points = 0
        points, workflow = self._grid.points, self._grid.request.workload.workflow
        if not (workflow.train or workflow.checkpoint):
            raise UsageError("a sweep needs a workload that trains or checkpoints")
        libraries: dict[str, None] = {}
        for index, point in enumerate(points):
            context.progress("preparing", f"checking {point}", index / len(points))
            with at_point(point), _advising_to_generate(point):
                with Driver(point.request, context.cluster, context.warn) as driver:
                    libraries |= dict.fromkeys(driver.libraries)
                if driver.checkpoints and index == 0:
                    context.store_setting("checkpoint_location", driver.checkpoints.location)
        context.cluster.prepare(tuple(libraries))

    def run(self) -> list[Observation]:
        for index, point in enumerate(self._grid.points):
            self._run_point(index, point)
            self._context.save()
        return []

    def _run_point(self, index: int, point: GridPoint) -> None:
        context, warnings = self._context, list[str]()

        def record(observation: Metric | Samples | Unknown) -> None:
            """Of the raw samples, only those are kept from which `compare` takes the noise."""
            if isinstance(observation, Unknown):
                context.record(observation)
            elif observation.name == "step_time" or (
                isinstance(observation, Metric) and "epoch" not in observation.labels
            ):
                labels = observation.labels | point.labels
                labels |= {"during": show_point(point.labels)} if "during" in labels else {}
                context.record(observation.model_copy(update={"labels": labels}))

        request = self._request_of(index)
        with at_point(point), Driver(request, context.cluster, warnings.append, seeks_cause=False) as driver:
            warnings.clear()  # these were given at its check, or are about earlier points' files
            driver.run(context, f"point {index + 1} of {len(self._grid.points)}, {point}", record)
        for warning in warnings:
            context.warn(warning)
        for metric in (*self._take_reading(index, driver), *self._take_checkpoints(index, driver)):
            record(metric)

    def _request_of(self, index: int) -> WorkloadRequest:
        """Of the points that share a data set, only the first generates it, and only the last removes it."""
        places = list(map(_place_of_data, self._grid.points))
        request = self._grid.points[index].request
        workload = request.workload
        generates = workload.workflow.generate_data and places[index] not in places[:index]
        keeps = workload.dataset.keep_files or places[index] in places[index + 1 :]
        update = {
            "workflow": workload.workflow.model_copy(update={"generate_data": generates}),
            "dataset": workload.dataset.model_copy(update={"keep_files": keeps}),
        }
        return replace(request, workload=workload.model_copy(update=update))

    def _take_reading(self, index: int, driver: Driver) -> Iterator[Metric]:
        collector = driver.collector
        yield from collector.overall()
        if (sums := collector.sums_by_phase.get("train")) is None:
            return
        if sums.reads.count:
            yield metrics.REQUEST_RATE.metric(sums.reads.count / sums.reading_s, {"phase": "train"})
        if sums.total.bytes_read:
            self._measured["train"][index] = levelling.of_reading(collector.evidence("train"))
            self._notes["train"][index] = [*collector.warnings(), *collector.unknown()]
        self._short_points += sums.elapsed_s < _SHORTEST_S
        for each in collector.slower_than_peers():
            self._slow[each.kind, each.cause, *each.ranks] = (
                f"With {self._grid.points[index]}: {each.message}"
            )

    def _take_checkpoints(self, index: int, driver: Driver) -> Iterator[Metric]:
        if not driver.checkpoints:
            return
        saved, ranks = driver.checkpoints.collector, driver.workload.ranks
        yield from (totals := list(saved.totals()))
        for metric in (each for each in totals if each.name == metrics.CHECKPOINT_BANDWIDTH.name):
            phase = str(metric.labels["phase"])
            limit = (
                levelling.cache_limit(saved.cached_fraction) if saved.sees_cache and phase == "load" else None
            )
            if phase == "save" and not driver.checkpoints.is_synced:
                limit = Limit("cache_limit", "This may be the page cache's rate; set checkpoint.fsync=true.")
            elif phase == "save" and saved.making_share > MOST:
                limit = levelling.client_limit("its CPU could not make the bytes any faster")
            elif phase == "save" and saved.is_cpu_bound:
                limit = levelling.client_limit("the ranks kept all their cores busy")
            elif not limit and ranks > driver.cluster.cores(ranks):
                limit = Limit("no_limit_found", "There were more ranks than cores, which may be the limit.")
            self._measured[phase][index] = Measured(metric.value, limit)
            self._notes[phase][index] = [*saved.warnings(), *saved.unknown()] if phase == "load" else []

    def summarize(self, status: Status) -> Iterator[Summary]:
        points = self._grid.points
        for phase, measured in self._measured.items():
            if not measured:
                continue
            best = max(measured, key=lambda index: measured[index].rate)
            for note in self._notes[phase][best]:
                yield f"With {points[best]}: {note}" if isinstance(note, str) else note
            if status == "complete":
                yield from self._conclusions(phase, best)
        yield from self._slow.values()
        if self._short_points:
            yield (
                f"{self._short_points} of {plural(len(points), 'point')} read for under {_SHORTEST_S:g} s, "
                "which is too short to rely on. Use more files or epochs."
            )

    def _conclusions(self, phase: str, best: int) -> Iterator[Finding]:
        """Follow each key through the best point, with the other keys held."""
        points, measured, what = self._grid.points, self._measured[phase], PHASES[phase]
        at = points[best].labels
        for key, values in self._grid.values.items():
            held = {name: value for name, value in at.items() if name != key}
            line = {
                points[index].labels[key]: each
                for index, each in measured.items()
                if held.items() <= points[index].labels.items()
            }
            subject = f"With {show_point(held)}, {what.lower()}" if held else what
            if len(line) > 1 and is_numeric(values):
                ordered = [(float(x), show_swept(key, x), line[x]) for x in sorted(line, key=float)]
                yield levelling.conclude(subject, key, ordered)
            elif len(line) > 1:
                rate, limit = measured[best].rate, measured[best].limit
                kind, text = limit or ("no_limit_found", "")
                message = f"{subject} is highest with {key}={at[key]}, at {format_rate(rate)}. {text}"
                yield Finding(kind=kind, subject=key, bandwidth=rate, message=message.rstrip())


def _surveyed(context: Context, grid: Grid) -> Grid:
    """Count a user's own files once for all the points that read them."""
    found: dict[object, Workload] = {}
    points = []
    for point in grid.points:
        workload = point.request.workload
        data = workload.model_dump_json(include={"dataset", "storage", "mlperf"}), workload.loader_key
        if data not in found:
            with at_point(point):
                found[data] = with_own_data(context, point.request).workload
        fitted = workload.model_copy(update={"dataset": found[data].dataset}).with_listings(
            found[data].listings
        )
        points.append(replace(point, request=replace(point.request, workload=fitted)))
    return replace(grid, points=points)


def _place_of_data(point: GridPoint) -> object:
    workload = point.request.workload
    storage = keys.flatten(workload.storage.model_dump())
    naming = ("storage_type", "storage_root", "storage_options.endpoint_url")
    return workload.dataset.data_folder, [storage.get(key) for key in naming]


@contextlib.contextmanager
def _advising_to_generate(point: GridPoint) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        workload = point.request.workload
        if workload.workflow.generate_data or not point.has_own_data:
            raise
        raise UsageError(
            f"{error}. Each value that changes the files has a data set of its own, which "
            "workflow.generate_data=true writes"
        ) from None
