"""What a rank does: it writes its share of the data, or steps through the epochs."""

import itertools
import math
import multiprocessing
import os
import random
import tempfile
import time
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter

from trainmark.analysis.timings import Timings
from trainmark.benchmarks.storage import caches, eviction
from trainmark.benchmarks.storage.epoch_stats import EpochStats
from trainmark.benchmarks.storage.profiling import Profiler
from trainmark.benchmarks.storage.saving import CheckpointJob, CheckpointWorker
from trainmark.benchmarks.storage.timeline import BatchLog, Timeline
from trainmark.cluster.host import counters
from trainmark.cluster.worker.base import Worker
from trainmark.core import allocator
from trainmark.core.errors import DataError
from trainmark.data.catalog import LOADERS
from trainmark.data.dataset.generation import Generation, Written, write_share
from trainmark.data.feed import Batch, Feed
from trainmark.data.files import ReadStats
from trainmark.data.loaders.base import Loader
from trainmark.data.sampler import derive_seed
from trainmark.workload.phases import counted_steps

RAW_VALUES = 20_000
"""How many of a series' first values are saved, for each rank and epoch."""

_PROGRESS_EVERY_S = 0.2
_FOLD_EVERY = 2048
_TIMER_LATENCY_S = 250e-6
_RESIDENCY_FILES = 256
_NEARLY_ALL = 0.9
_PROCESS_LOADERS = ("pytorch", "dali")


@dataclass(frozen=True)
class Training:
    feeds: Sequence[Feed]
    """Rank 0's feed for each phase."""
    evicts: bool
    cpus: Mapping[int, frozenset[int]]
    """The CPUs that each machine's ranks may use, by its first rank."""
    scratch: Sequence[Path]
    """A temporary folder on each host."""
    checkpoints: CheckpointJob | None
    lists_steps: bool


@dataclass
class StepList:
    """Every step of an epoch. A checkpoint ends a block of them."""

    waits_s: "array[float]" = field(default_factory=lambda: array("d"))
    computes_s: "array[float]" = field(default_factory=lambda: array("d"))
    busy_s: "array[float]" = field(default_factory=lambda: array("d"))
    """From the start of the wait to the end of the compute."""
    wholes_s: "array[float]" = field(default_factory=lambda: array("d"))
    """The same, with the barrier."""
    blocks: list[tuple[int, float]] = field(default_factory=list)
    """The first step of each block, and its start by the wall clock."""
    counted: range = range(0)


@dataclass
class EpochRecord:
    phase: str
    epoch: int
    stats: EpochStats = field(default_factory=EpochStats)
    waits: Timings = field(default_factory=lambda: Timings(RAW_VALUES))
    step_times: Timings = field(default_factory=lambda: Timings(RAW_VALUES))
    reads: Timings = field(default_factory=lambda: Timings(RAW_VALUES))
    computes_s: "array[float]" = field(default_factory=lambda: array("d"))
    """The compute time of the first steps, if it is random."""
    cache_unknown: str | None = None
    ids: "array[int]" = field(default_factory=lambda: array("q"))
    steps: StepList | None = None
    timeline: Timeline = field(default_factory=Timeline)


def generate(worker: Worker, generation: Generation) -> Written:
    allocator.keep_freed_records()
    worker.progress("generating", 0.0)
    (profiler := Profiler(worker, generation.workload, generating=True)).begin()
    share = write_share(
        generation, worker.index, lambda done: worker.progress("generating", done), worker.now
    )
    profiler.end()
    return share


def use_scratch(scratch: Path) -> None:
    """Loaders' libraries leave files behind when they are killed. This folder goes with the job."""
    tempfile.tempdir = os.environ["TMPDIR"] = str(scratch)
    config = multiprocessing.current_process()._config  # type: ignore[attr-defined]
    # So do their semaphores, which the supervisor then finds by this name.
    config["semprefix"] = f"/{scratch.name}"
    # Workers connect through sockets in this folder. A socket's path has at most 107 bytes however long
    # TMPDIR is, so on Linux the folder is reached through a descriptor that this rank keeps open.
    if (descriptors := Path("/proc/self/fd")).is_dir():
        config["tempdir"] = str(descriptors.resolve() / str(os.open(scratch, os.O_RDONLY)))


def train(worker: Worker, training: Training) -> None:
    allocator.keep_freed_records()
    use_scratch(training.scratch[worker.host_index])
    feeds = [replace(feed, rank=worker.index) for feed in training.feeds]
    workload = feeds[0].workload
    worker.progress("starting its loader")
    loaders = [LOADERS.load(workload.loader_key)(feed) for feed in feeds]
    saver = CheckpointWorker(worker, training.checkpoints) if training.checkpoints else None
    profiler = saver.profiler if saver else Profiler(worker, workload)
    for epoch in range(1, workload.train.epochs + 1):
        worker.report(_run_epoch(worker, training, profiler, loaders[0], epoch, saver))
        if saver and saver.is_due(epoch, past_the_last := feeds[0].phase.steps + 1):
            saver.save(epoch, past_the_last)
        for loader in loaders[1:]:
            if epoch in loader.feed.phase.epochs:
                worker.report(_run_epoch(worker, training, profiler, loader, epoch, None))
    if saver:
        saver.finish_save()
    worker.progress("stopping its loader")
    for loader in loaders:
        loader.close()


def _run_epoch(
    worker: Worker,
    training: Training,
    profiler: Profiler,
    loader: Loader,
    epoch: int,
    saver: CheckpointWorker | None,
) -> EpochRecord:
    feed, phase = loader.feed, loader.feed.phase
    worker.progress(f"preparing epoch {epoch}")
    loader.prepare(epoch)
    worker.idle_barrier()
    if training.evicts:
        worker.progress(f"evicting the data before epoch {epoch}")
        eviction.before_epoch(worker, feed, epoch)
        worker.idle_barrier()
    if feed.workload.reader.cache != "keep":
        caches.flush(worker, feed.workload)
    watch = _watch_cache(feed, epoch, evicted=training.evicts)
    record = EpochRecord(phase.name, epoch, steps=StepList() if training.lists_steps else None)
    stats, cpus = record.stats, training.cpus.get(worker.index, frozenset())
    worker.progress(f"{phase.activity} in epoch {epoch}", 0.0)
    meter = counters.UsageMeter()
    worker.barrier()  # so that the host's counters do not count the other ranks' making of their meters
    profiler.begin()
    (user_s, system_s), start = counters.host_cpu_s(cpus), perf_counter()
    worker.barrier()
    batches = _run_steps(worker, loader, record, saver)
    worker.idle_barrier()  # so that nothing below competes with a rank that is still being timed
    (user_after_s, system_after_s), stats.metered_s = counters.host_cpu_s(cpus), perf_counter() - start
    stats.host_user_s, stats.host_system_s = user_after_s - user_s, system_after_s - system_s
    profiler.end()
    cpu_s, stats.user_s, fetched_bytes = meter.read()
    stats.cpu_s = max(0.0, cpu_s - stats.saving_cpu_s)
    stats.missed_bytes, record.cache_unknown = watch.missed(stats.paged_bytes, fetched_bytes)
    stats.fetched_bytes = fetched_bytes if watch.counts_fetches else 0.0
    if (surplus := next(batches, None)) is not None:
        raise DataError(surplus.failure or f"the loader gave more than {phase.steps:,} batches")
    return record


def _run_steps(
    worker: Worker, loader: Loader, record: EpochRecord, saver: CheckpointWorker | None
) -> Iterator[Batch]:
    """The timed loop. A step is the wait for a batch, the compute, and in training a barrier.

    The clock stands still during a checkpoint, while the readers go on.
    """
    feed, stats = loader.feed, record.stats
    phase, doing = feed.phase, f"{feed.phase.activity} in epoch {record.epoch}"
    counted = counted_steps(feed.workload, phase)
    accelerator = _Accelerator(feed, record.epoch)
    has_barrier = phase.name == "train" and worker.world_size > 1
    read_stats = ReadStats()
    waits_s: list[float] = []
    steps_s: list[float] = []
    keeps_ids, keeps_computes, pauses = feed.workload.reader.verify, not phase.compute.constant, _Pauses()
    log = BatchLog(record.timeline, worker.now() - perf_counter())
    record.timeline.is_timed = feed.workload.loader_key != "native_dali"  # it reads ahead unseen
    if listed := record.steps:
        listed.counted = counted
        listed.blocks.append((0, time.time()))
    began = worker.now()
    start = mark = shown = perf_counter()
    batches = iter(loader.batches(record.epoch))
    for step in range(phase.steps):
        batch = next(batches, None)
        arrived = perf_counter()
        if batch is None or len(batch.ids) != phase.batch_size:
            raise DataError(
                (batch and batch.failure) or f"the loader gave no whole batch for step {step + 1}"
            )
        accelerator.begin(arrived)
        # Bookkeeping runs while the emulated accelerator does, as a host's work would.
        read_stats.add(batch.cost)
        pauses.add_batch(batch.cost)
        log.add(batch.cost)
        waits_s.append(arrived - mark)
        if keeps_ids:
            record.ids.extend(batch.ids[: RAW_VALUES - len(record.ids)])
        if len(waits_s) + len(read_stats.latencies_s) >= _FOLD_EVERY:
            _fold(record, waits_s, steps_s, read_stats, log)
        if arrived - shown > _PROGRESS_EVERY_S:
            worker.progress(doing, step / phase.steps)
            shown = arrived
        compute_s = accelerator.finish()
        computed = perf_counter()
        if has_barrier:
            worker.barrier()
        ended = perf_counter()
        if step in counted:
            stats.counted_s += ended - mark
            stats.compute_s += compute_s
            stats.drawn_s += accelerator.drawn_s
            stats.wait_s += arrived - mark
            stats.handover_s += arrived - max(mark, batch.cost.ended or arrived)
            stats.barrier_s += ended - computed
        steps_s.append(ended - mark)
        if keeps_computes and step < RAW_VALUES:
            record.computes_s.append(compute_s)
        if listed:
            listed.waits_s.append(arrived - mark)
            listed.computes_s.append(compute_s)
            listed.busy_s.append(computed - mark)
            listed.wholes_s.append(ended - mark)
        mark = ended
        if saver and saver.is_due(record.epoch, step + 1):
            cpu_s = time.process_time()
            saver.save(record.epoch, step + 1)
            stats.saving_cpu_s += time.process_time() - cpu_s
            worker.progress(doing)
            worker.barrier()
            if listed:
                listed.blocks.append((step + 1, time.time()))
            mark = perf_counter()
            start += mark - ended
            if step + 1 < phase.steps:
                pauses.add(ended, mark)
    record.timeline.cover(began, worker.now())
    _fold(record, waits_s, steps_s, read_stats, log)
    stats.overlap_s, stats.core_wait_s = pauses.overlap_s, read_stats.core_wait_s
    stats.queue_cpu_s = read_stats.queue_cpu_s
    if feed.workload.loader_key not in _PROCESS_LOADERS:  # their readers' time is in this process's
        stats.saving_cpu_s = max(0.0, stats.saving_cpu_s - pauses.readers_cpu_s)
    stats.steps, stats.counted_steps = phase.steps, len(counted)
    stats.samples = phase.steps * phase.batch_size
    stats.elapsed_s, stats.supplied_s = mark - start, max(0.0, (read_stats.ended or arrived) - start)
    stats.bytes_read, stats.paged_bytes = (
        read_stats.bytes_read,
        read_stats.bytes_read + read_stats.slack_bytes,
    )
    stats.stored_bytes, stats.busy_s, stats.read_s = (
        read_stats.stored_bytes,
        read_stats.busy_s,
        read_stats.read_s,
    )
    stats.preprocess_s, stats.verify_s, stats.retries = (
        read_stats.preprocess_s,
        read_stats.verify_s,
        read_stats.retries,
    )
    return batches


def _fold(
    record: EpochRecord, waits_s: list[float], steps_s: list[float], read_stats: ReadStats, log: BatchLog
) -> None:
    log.fold(read_stats.latencies_s)
    for timings, values in (
        (record.waits, waits_s),
        (record.step_times, steps_s),
        (record.reads, read_stats.latencies_s),
    ):
        timings.add(values)
        values.clear()


@dataclass
class _Pause:
    start: float
    end: float
    read_until: float


class _Pauses:
    """The checkpoints between an epoch's steps, and how much of them the readers used to prefetch."""

    def __init__(self) -> None:
        self._pauses: list[_Pause] = []
        self.readers_cpu_s = 0.0

    @property
    def overlap_s(self) -> float:
        return sum(each.read_until - each.start for each in self._pauses)

    def add(self, start: float, end: float) -> None:
        self._pauses.append(_Pause(start, end, read_until=start))

    def add_batch(self, cost: ReadStats) -> None:
        for pause in reversed(self._pauses):
            if not cost.ended:  # a library that reads by itself does not say when, so it may have used all
                pause.read_until = pause.end
                return
            if pause.end <= (started := cost.ended - cost.busy_s):
                return
            if (until := min(cost.ended, pause.end)) > pause.start and cost.busy_s:
                pause.read_until = max(pause.read_until, until)
                self.readers_cpu_s += cost.cpu_s * (until - max(started, pause.start)) / cost.busy_s


class _Accelerator:
    """Sleeps for each step's compute.

    A timer always fires a little late, so that much is taken off the next sleep. Any further delay is the
    client's, and is not counted as compute.
    """

    def __init__(self, feed: Feed, epoch: int) -> None:
        workload = feed.workload
        self._time = feed.phase.compute
        self._factor = 1 + workload.inject.slow_by * (feed.rank == workload.inject.slow_rank)
        self._generator = random.Random(derive_seed(workload.train.seed, feed.phase.name, feed.rank, epoch))
        self.drawn_s = self._ahead_s = self._asked_s = self._begun = 0.0

    def begin(self, now: float) -> None:
        self._begun, self.drawn_s = now, self._time.draw(self._generator)
        self._asked_s = self.drawn_s * self._factor - self._ahead_s

    def finish(self) -> float:
        """Sleep to the end of the step's compute, and return the seconds that count as compute."""
        if self._asked_s <= 0:
            self._ahead_s = -self._asked_s
            return 0.0
        if (left_s := self._begun + self._asked_s - perf_counter()) > 0:
            time.sleep(left_s)
        self._ahead_s = min(perf_counter() - self._begun - self._asked_s, _TIMER_LATENCY_S)
        return self._asked_s + self._ahead_s


def _watch_cache(feed: Feed, epoch: int, *, evicted: bool) -> caches.CacheWatch:
    held = sum(feed.phase.counts) or feed.phase.files * feed.files.series.samples_per_file
    reads_all = feed.phase.samples >= _NEARLY_ALL * held
    return caches.CacheWatch(
        feed.workload,
        None if feed.workload.loader_key == "synthetic" else feed.open_store().folder,
        _next_files(feed, epoch),
        in_part=not (reads_all or feed.open_format().is_read_whole()),
        evicted=evicted,
        direct=feed.workload.reader.odirect,
    )


def _next_files(feed: Feed, epoch: int) -> Iterator[Path]:
    """A sample of the files that this rank is about to read."""
    samples = feed.phase.steps * feed.phase.batch_size
    first, order = feed.phase.first_position(feed.rank), feed.order(epoch)
    places = range(first, first + samples, math.ceil(samples / _RESIDENCY_FILES))
    files = {file for file, _ in itertools.chain.from_iterable(order.runs(place, 1) for place in places)}
    yield from eviction.paths_of(feed, sorted(files), companions=False)
