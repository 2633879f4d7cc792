"""What a rank does: it writes its share of the data, or steps through the epochs."""

import itertools
import math
import multiprocessing
import os
import random
import tempfile
import time
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import perf_counter

from trainmark.analysis.timings import Timings
from trainmark.benchmarks.storage.epoch_stats import EpochStats
from trainmark.benchmarks.storage.saving import CheckpointJob, CheckpointWorker
from trainmark.cluster.host import counters
from trainmark.cluster.worker.base import Worker
from trainmark.core import allocator
from trainmark.core.errors import DataError
from trainmark.data import pagecache
from trainmark.data.catalog import LOADERS
from trainmark.data.dataset.generation import Generation, Written, write_share
from trainmark.data.feed import Batch, Feed
from trainmark.data.files import ReadStats
from trainmark.data.loaders.base import Loader
from trainmark.data.sampler import derive_seed

RAW_VALUES = 20_000
"""How many of a series' first values are saved, for each rank and epoch."""

_PROGRESS_EVERY_S = 0.2
_FOLD_EVERY = 2048
_TIMER_LATENCY_S = 250e-6
_RESIDENCY_FILES = 256
_NEARLY_ALL = 0.9


@dataclass(frozen=True)
class Training:
    feeds: Sequence[Feed]
    """Rank 0's feed for each phase."""
    evicts: bool
    cache_method: str | None
    """`kernel` or `residency`; None if the store shows no cache."""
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
    ids: "array[int]" = field(default_factory=lambda: array("q"))
    steps: StepList | None = None


def generate(worker: Worker, generation: Generation) -> Written:
    allocator.keep_freed_records()
    worker.progress("generating", 0.0)
    return write_share(generation, worker.index, lambda done: worker.progress("generating", done), worker.now)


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


def evict(worker: Worker, feed: Feed, *, sync: bool) -> None:
    """Evict this rank's share of all the files from its host's cache, since any host may hold any file."""
    for path in _paths(feed, range(worker.local_index, feed.phase.files, worker.local_size), companions=True):
        pagecache.evict(path, sync=sync)
        worker.tick()


def train(worker: Worker, training: Training) -> None:
    allocator.keep_freed_records()
    use_scratch(training.scratch[worker.host_index])
    feeds = [replace(feed, rank=worker.index) for feed in training.feeds]
    workload = feeds[0].workload
    worker.progress("starting its loader")
    loaders = [LOADERS.load(workload.loader_key)(feed) for feed in feeds]
    saver = CheckpointWorker(worker, training.checkpoints) if training.checkpoints else None
    for epoch in range(1, workload.train.epochs + 1):
        worker.report(_run_epoch(worker, training, loaders[0], epoch, saver))
        if saver and saver.is_due(epoch, past_the_last := feeds[0].phase.steps + 1):
            saver.save(epoch, past_the_last)
        for loader in loaders[1:]:
            if epoch in loader.feed.phase.epochs:
                worker.report(_run_epoch(worker, training, loader, epoch, None))
    if saver:
        saver.finish_save()
    worker.progress("stopping its loader")
    for loader in loaders:
        loader.close()


def _run_epoch(
    worker: Worker, training: Training, loader: Loader, epoch: int, saver: CheckpointWorker | None
) -> EpochRecord:
    feed, phase = loader.feed, loader.feed.phase
    worker.progress(f"preparing epoch {epoch}")
    loader.prepare(epoch)
    worker.idle_barrier()
    if training.evicts:
        worker.progress(f"evicting the data before epoch {epoch}")
        evict(worker, feed, sync=epoch == phase.epochs[0])
        worker.idle_barrier()
    resident = _resident_share(feed, epoch) if _needs_residency(feed, training.cache_method) else None
    record = EpochRecord(phase.name, epoch, steps=StepList() if training.lists_steps else None)
    worker.progress(f"{phase.activity} in epoch {epoch}", 0.0)
    host_before, meter = counters.host_user_s(), counters.UsageMeter()
    worker.barrier()
    batches = _run_steps(worker, loader, record, saver)
    worker.idle_barrier()  # so that nothing below competes with a rank that is still being timed
    stats = record.stats
    cpu_s, stats.user_s, fetched_bytes = meter.read()
    stats.cpu_s = max(0.0, cpu_s - stats.saving_cpu_s)
    stats.host_user_s = counters.host_user_s() - host_before if worker.placement.first_on_machine else 0.0
    stats.missed_bytes = stats.paged_bytes * (1 - (resident or 0.0))
    if training.cache_method == "kernel":
        stats.fetched_bytes, stats.missed_bytes = fetched_bytes, min(fetched_bytes, stats.missed_bytes)
    if (surplus := next(batches, None)) is not None:
        raise DataError(surplus.failure or f"the loader gave more than {phase.steps:,} batches")
    return record


def _run_steps(
    worker: Worker, loader: Loader, record: EpochRecord, saver: CheckpointWorker | None
) -> Iterator[Batch]:
    """The timed loop. A step is the wait for a batch, the compute, and in training a barrier.

    The clock stands still during a checkpoint.
    """
    feed, stats = loader.feed, record.stats
    phase, doing = feed.phase, f"{feed.phase.activity} in epoch {record.epoch}"
    counted = counted_steps(feed)
    accelerator = _Accelerator(feed, record.epoch)
    has_barrier = phase.name == "train" and worker.world_size > 1
    read_stats = ReadStats()
    waits_s: list[float] = []
    steps_s: list[float] = []
    keeps_ids = feed.workload.reader.verify
    if listed := record.steps:
        listed.counted = counted
        listed.blocks.append((0, time.time()))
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
        waits_s.append(arrived - mark)
        if keeps_ids:
            record.ids.extend(batch.ids[: RAW_VALUES - len(record.ids)])
        if len(waits_s) + len(read_stats.latencies_s) >= _FOLD_EVERY:
            _fold(record, waits_s, steps_s, read_stats)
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
            stats.wait_s += arrived - mark
            stats.barrier_s += ended - computed
        steps_s.append(ended - mark)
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
    _fold(record, waits_s, steps_s, read_stats)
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


def counted_steps(feed: Feed) -> range:
    """The steps that count towards utilization. If the exclusions would leave none, all count."""
    excluded, steps = feed.workload.output.metric, feed.phase.steps
    return range(excluded.exclude_start_steps, steps - excluded.exclude_end_steps) or range(steps)


def _fold(record: EpochRecord, waits_s: list[float], steps_s: list[float], read_stats: ReadStats) -> None:
    for timings, values in (
        (record.waits, waits_s),
        (record.step_times, steps_s),
        (record.reads, read_stats.latencies_s),
    ):
        timings.add(values)
        values.clear()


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
        self._ahead_s = self._asked_s = self._begun = 0.0

    def begin(self, now: float) -> None:
        self._begun = now
        self._asked_s = self._time.draw(self._generator) * self._factor - self._ahead_s

    def finish(self) -> float:
        """Sleep to the end of the step's compute, and return the seconds that count as compute."""
        if self._asked_s <= 0:
            self._ahead_s = -self._asked_s
            return 0.0
        if (left_s := self._begun + self._asked_s - perf_counter()) > 0:
            time.sleep(left_s)
        self._ahead_s = min(perf_counter() - self._begun - self._asked_s, _TIMER_LATENCY_S)
        return self._asked_s + self._ahead_s


def _paths(feed: Feed, indexes: Sequence[int], *, companions: bool) -> Iterator[Path]:
    folder, codec = feed.open_store().folder, feed.open_format()
    assert folder is not None
    for name in map(feed.files.namer(), indexes):
        yield from (folder / each for each in (name, *(codec.companions(name) if companions else ())))


def _needs_residency(feed: Feed, method: str | None) -> bool:
    """Where files are read in part, read-ahead in some hides cache hits in others from the kernel's count."""
    if method != "kernel" or feed.workload.reader.odirect or feed.open_format().is_read_whole():
        return method in ("residency", "memory")
    return feed.phase.samples < _NEARLY_ALL * feed.phase.files * feed.files.series.samples_per_file


def _resident_share(feed: Feed, epoch: int) -> float | None:
    """The cached share of a sample of the files that this rank is about to read."""
    samples = feed.phase.steps * feed.phase.batch_size
    first, order = feed.phase.first_position(feed.rank), feed.order(epoch)
    places = range(first, first + samples, math.ceil(samples / _RESIDENCY_FILES))
    files = {file for file, _ in itertools.chain.from_iterable(order.runs(place, 1) for place in places)}
    return pagecache.resident_share(_paths(feed, sorted(files), companions=False))
