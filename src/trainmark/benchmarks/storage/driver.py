"""One pass through a workload: generate the data, train on it, write checkpoints and clean up."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from trainmark.analysis.hosts import Readings
from trainmark.benchmarks.base import Context
from trainmark.benchmarks.hosts import measure as hosts
from trainmark.benchmarks.storage import (
    bottleneck,
    caches,
    depth_probe,
    epochs,
    mounts,
    preflight,
    profiling,
    saving,
    slow_peers,
)
from trainmark.benchmarks.storage.checkpoint_stats import CheckpointRecord
from trainmark.benchmarks.storage.checkpoints import Checkpoints
from trainmark.benchmarks.storage.collector import EpochCollector
from trainmark.benchmarks.storage.dataset import Dataset
from trainmark.cluster import folders
from trainmark.cluster.base import Cluster
from trainmark.cluster.channel import Heartbeat
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.spawner import GROUP_LIBRARIES, LOADING_LIBRARIES
from trainmark.core.errors import UsageError
from trainmark.core.result import Finding, Metric, Samples, Unknown
from trainmark.data.catalog import LOADERS
from trainmark.data.feed import Feed
from trainmark.data.survey import surveyed
from trainmark.workload.locations import at_checkpoints
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import WorkloadRequest
from trainmark.workload.shards import schedule_of

Record = epochs.EpochRecord | CheckpointRecord
Recording = Callable[[Metric | Samples | Unknown], None]
OnRecord = Callable[[int, Record], None]
"""Is given each rank's records as they arrive. Those of epochs then list every step."""


class Driver:
    """The constructor and `__enter__` may raise UsageError, and change no data. `run` does the work."""

    def __init__(
        self,
        request: WorkloadRequest,
        cluster: Cluster,
        warn: Callable[[str], None],
        on_record: OnRecord | None = None,
        *,
        seeks_cause: bool = True,
    ) -> None:
        """With `seeks_cause`, reads that held up the steps are tried again with a deeper queue."""
        self._seeks_cause = seeks_cause
        self.cluster, self._warn, self._on_record = cluster, warn, on_record
        if request.refusal:
            raise UsageError(request.refusal)
        request = surveyed(request, warn)
        self.workload = workload = request.workload
        self._phases = phases = phases_of(workload)
        schedule = schedule_of(workload, phases[0].steps if phases else 0)
        preflight.refuse_contradictions(workload, phases, schedule)
        preflight.refuse_impossible(workload, phases, cluster.size)
        for note in preflight.notes_on(workload, phases, schedule, len(cluster.layout(workload.ranks))):
            warn(note)
        self.random_seed = secrets.randbits(48)
        self.dataset = (
            Dataset(request, cluster, phases, warn) if phases or workload.workflow.generate_data else None
        )
        self.checkpoints = (
            Checkpoints(request, cluster, schedule, self.random_seed, warn) if schedule else None
        )
        self.collector = EpochCollector(workload, phases, cluster)
        self.profile: dict[str, Readings] = {}
        """Each host's counters, if the workload asks for profiling."""
        through_dcp = bool(schedule) and workload.checkpoint.mechanism != "files"
        self.has_group = through_dcp or (bool(phases or schedule) and workload.ranks > 1)
        self.libraries: tuple[str, ...] = LOADING_LIBRARIES + (GROUP_LIBRARIES if self.has_group else ())
        """The modules for the fork server to import."""
        if phases:
            module = LOADERS.module(workload.loader_key)
            self.libraries += (module,) if workload.loader_key in LOADERS.built_in else ()

    def __enter__(self) -> "Driver":
        caches.refuse_missing_command(self.workload, self.cluster)
        with contextlib.ExitStack() as locks:
            for part in (self.checkpoints, self.dataset):
                if part:
                    part.check()
                    locks.callback(part.unlock)
            self._locks = locks.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._locks.close()

    def run(self, context: Context, stage: str, record: Recording) -> None:
        """`stage` is what the progress line calls the work that follows generating."""
        dataset, checkpoints, profile = self.dataset, self.checkpoints, profiling.Profile()
        slots = self.cluster.slots(self.workload.ranks)
        self._record_storage(context)

        def on_heartbeat(heartbeat: Heartbeat) -> None:
            if heartbeat.done is not None and heartbeat.phase != "returning its value":
                generates = heartbeat.phase == "generating"
                context.progress("generating" if generates else stage, heartbeat.phase, heartbeat.done)

        def on_report(rank: int, report: Record | profiling.TimedSpan) -> None:
            if isinstance(report, profiling.TimedSpan):
                profile.take(report)
                return
            if self._on_record:
                self._on_record(rank, report)
            observations: Iterator[Metric | Samples]
            if isinstance(report, epochs.EpochRecord):
                observations = self.collector.take(rank, report)
            else:
                assert checkpoints
                report = replace(report, began=report.began + slots[rank].clock_offset_s)
                observations = checkpoints.collector.take(rank, report)
            for observation in observations:
                record(observation)

        modules = (name for part in (dataset, checkpoints) if part for name in part.modules)
        preload = [name for name in modules if name.startswith("trainmark.")]
        executor = replace(
            context.executor,
            preload=preload,
            on_heartbeat=on_heartbeat,
            group=self.has_group,
            on_report=on_report,
        )
        with self._monitoring(profile, record), self._saving_timeline(record):
            for metric in dataset.generate(executor) if dataset else ():
                record(metric)
            with checkpoints.removing_drafts() if checkpoints else contextlib.nullcontext():
                if dataset and self._phases:
                    self._train(executor, dataset)
                elif checkpoints:
                    executor.run(saving.write_and_read, checkpoints.job, ranks=self.workload.ranks)
        if dataset and not self.workload.dataset.keep_files:
            dataset.remove()

    def _record_storage(self, context: Context) -> None:
        workload, dataset, places = self.workload, self.dataset, []
        if dataset and (dataset.reads or workload.workflow.generate_data):
            # A split, or a file, may be a link to another file system.
            name = dataset.first_name if self._phases else "train"
            places.append(mounts.find("data", dataset.store, name, workload, self.cluster))
        if self.checkpoints:
            placed = at_checkpoints(workload)
            store = self.checkpoints.job.store_type(placed)
            places.append(mounts.find("checkpoints", store, "", placed, self.cluster))
        for found in places:
            system = context.stored.system
            storage = mounts.merged([*system.storage, *found])
            context.stored.system = system.model_copy(update={"storage": storage})
            for warning in mounts.warnings(found):
                self._warn(warning)

    @contextlib.contextmanager
    def _saving_timeline(self, record: Recording) -> Iterator[None]:
        """A run that fails or is interrupted keeps the timeline of what had finished."""
        try:
            yield
        finally:
            timeline = self.collector.timeline
            for phase, own in self.checkpoints.collector.finished.items() if self.checkpoints else ():
                for number, each in enumerate(own, start=1):
                    timeline.add_span(phase, number, each.began, each.began + each.elapsed_s)
            for samples in timeline.samples():
                record(samples)

    def _train(self, executor: JobExecutor, dataset: Dataset) -> None:
        workload, collector = self.workload, self.collector
        collector.sees_cache = dataset.reads and dataset.store.folder is not None
        collector.counts_retries = dataset.store.retries is not None
        cpus = {each.ranks[0]: each.cpus for each in self.cluster.machines(workload.ranks)}
        job = self.checkpoints.job if self.checkpoints else None
        feeds, lists_steps = dataset.feeds(self.random_seed), self._on_record is not None
        scratch = folders.make(self.cluster, workload.ranks, None, "trainmark-")
        try:
            training = epochs.Training(feeds, dataset.is_evicted(), cpus, scratch, job, lists_steps)
            executor.run(epochs.train, training, ranks=workload.ranks)
        finally:
            folders.remove(self.cluster, workload.ranks, scratch)
        sums, layout = collector.sums_by_phase["train"], self.cluster.layout(workload.ranks)
        collector.slow_readers += slow_peers.confirmed(
            slow_peers.suspects(sums, layout, workload.tolerance),
            partial(executor.run, slow_peers.take_turns, feeds[0], ranks=workload.ranks),
            collector.rank_to_host,
            workload.tolerance,
        )
        if self._seeks_cause:
            self._probe_depth(executor, feeds[0])

    def _probe_depth(self, executor: JobExecutor, feed: Feed) -> None:
        evidence, ranks = self.collector.evidence("train"), self.workload.ranks
        if bottleneck.suspects_storage(evidence):
            self.collector.deeper = depth_probe.probe(
                evidence,
                feed,
                self.cluster.available_bytes(ranks),
                lambda turns: executor.run(depth_probe.take_turns, feed, turns, ranks=ranks),
            )

    @contextlib.contextmanager
    def _monitoring(self, profile: profiling.Profile, record: Recording) -> Iterator[None]:
        profiles = profiling.is_profiled(self.workload)
        readings: dict[str, Readings] = {}
        try:
            disks = self.workload.profiling.iostat_devices if profiles else None
            with self.cluster.monitoring(self.workload.ranks, disks=disks) as readings:
                yield
        finally:
            self.profile = {name: each for name, each in readings.items() if profiles and each.of("cpu_idle")}
            for warning in hosts.warnings(readings, {}):
                self._warn(warning)
            saved = set()
            for index, (name, each) in enumerate(readings.items()):
                each.timed_means = profile.means(index)
                if missing := ", ".join(each.missing_disks):
                    self._warn(f"profiling.iostat_devices: {name} has no disk {missing}.")
                for counter in profile.observations(index, name, each) if name in self.profile else ():
                    saved.add(counter.name)
                    record(counter)
            for observation in hosts.observations(readings, "io"):
                if not isinstance(observation, Finding) and observation.name not in saved:
                    record(observation)
