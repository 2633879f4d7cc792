"""What a rank does at a checkpoint, and in a run of checkpoints alone."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from time import perf_counter

from trainmark.benchmarks.storage import caches
from trainmark.benchmarks.storage.checkpoint_stats import CheckpointRecord
from trainmark.benchmarks.storage.profiling import Profiler
from trainmark.cluster.host import counters
from trainmark.cluster.worker.base import Worker
from trainmark.core.errors import DataError
from trainmark.data import pagecache
from trainmark.data.checkpoints.backend import (
    SLOWEST_SYNC_BYTES_PER_S,
    CheckpointBackend,
    Traffic,
    for_checkpoint_io,
)
from trainmark.data.checkpoints.directory import CheckpointDirectory
from trainmark.data.checkpoints.streamed import Streamed
from trainmark.data.sampler import derive_seed
from trainmark.data.stores.base import Store
from trainmark.workload.locations import at_checkpoints
from trainmark.workload.schema import Workload
from trainmark.workload.shards import CheckpointLayout, Schedule, folder_name


@dataclass(frozen=True)
class CheckpointJob:
    workload: Workload
    schedule: Schedule
    store_type: type[Store]
    seed: int
    """It is new in each run, so that storage which deduplicates gains nothing from an earlier one."""
    replaces_dlio: bool
    """Whether DLIO's checkpoints may be replaced too, as by the drop-in."""


def write_and_read(worker: Worker, job: CheckpointJob) -> None:
    saver, schedule = CheckpointWorker(worker, job), job.schedule
    pause_s = abs(job.workload.checkpoint.time_between_checkpoints)
    total = schedule.writes + len(schedule.reads)
    work = (
        (act, step)
        for act, steps in ((saver.save, schedule.steps), (saver.load, schedule.reads))
        for step in steps
    )
    for done, (act, step) in enumerate(work):
        worker.progress("pausing between checkpoints", done / total)
        with worker.extend_timeout(pause_s):
            time.sleep(pause_s)
        act(1, step)
    saver.finish_save()


class CheckpointWorker:
    """Ranks begin each checkpoint together. Its time is the slowest rank's."""

    def __init__(self, worker: Worker, job: CheckpointJob) -> None:
        worker.progress("preparing for checkpoints")
        self._worker, self._job, self._settings = worker, job, job.workload.checkpoint
        self._layout = layout = CheckpointLayout(job.workload)
        store = job.store_type(at_checkpoints(job.workload))
        self._directory = CheckpointDirectory(store, layout, replaces_dlio=job.replaces_dlio)
        kind: type[CheckpointBackend] = Streamed
        if layout.kind == "dcp":
            from trainmark.data.checkpoints.dcp import Dcp  # it imports torch

            kind = Dcp
        self._backend = kind(job.workload, layout, job.store_type(for_checkpoint_io(job.workload)), worker)
        self._pending: tuple[CheckpointRecord, float, Callable[[], float]] | None = None
        self._retries = 0
        self.profiler = Profiler(worker, job.workload)
        self.is_due = job.schedule.is_due

    def save(self, epoch: int, step: int) -> None:
        worker, backend, folder = self._worker, self._backend, folder_name(epoch, step)
        self.finish_save(blocks=True)
        worker.progress(f"preparing {folder}")
        self._make_room(folder)
        backend.prepare_save(
            derive_seed(self._job.seed, folder) % 2**63 if self._settings.randomize_tensor else None
        )
        backend.traffic = Traffic()
        worker.idle_barrier()
        self.profiler.begin()
        worker.idle_barrier()  # no rank's time includes the reading of the counters
        worker.progress(f"saving {folder}")
        record = CheckpointRecord("save", epoch, step, time.time())
        cpu_s, start = time.process_time(), perf_counter()
        wait = backend.save(folder)
        if self._settings.rank_sync:
            worker.idle_barrier()
        record.blocked_s = record.elapsed_s = perf_counter() - start
        record.cpu_s, self._pending = time.process_time() - cpu_s, (record, start, wait)
        if self._settings.mechanism != "dcp_async":
            self.finish_save()

    def finish_save(self, *, blocks: bool = False) -> None:
        """Wait for the last save to end. With `blocks`, the run would otherwise have gone on."""
        if self._pending is None:
            return
        (record, start, wait), self._pending = self._pending, None
        worker, folder = self._worker, folder_name(record.epoch, record.step)
        worker.progress(f"saving {folder}")
        asked = perf_counter()
        ended = wait()
        record.elapsed_s = max(record.elapsed_s, ended - start)
        # Without training there is nothing that the wait could hold up.
        if blocks and self._job.workload.workflow.train:
            record.blocked_s += max(0.0, ended - asked)
        worker.idle_barrier()
        self.profiler.end()
        if worker.index == 0:
            with self._changing(folder):
                self._directory.finish(folder)
        self._report(record)

    def load(self, epoch: int, step: int) -> None:
        worker, backend, folder = self._worker, self._backend, folder_name(epoch, step)
        self.finish_save()
        shift = worker.placement.largest_host * self._settings.recovery_rank_shift
        source, root = (worker.index + shift) % worker.world_size, self._directory.store.folder
        paths = [root / folder / name for name in self._directory.names(source)] if root else []
        worker.progress(f"evicting {folder}")
        for path in paths if pagecache.CAN_EVICT else ():
            with worker.extend_timeout(self._layout.rank_bytes(source) / SLOWEST_SYNC_BYTES_PER_S):
                pagecache.evict(path, sync=True)
        caches.flush(worker, self._job.workload)
        watch = caches.CacheWatch(self._job.workload, root, paths, direct=self._settings.odirect)
        backend.prepare_load(source)
        backend.traffic = traffic = Traffic()
        worker.idle_barrier()
        self.profiler.begin()
        worker.idle_barrier()
        worker.progress(f"loading {folder}")
        record, fetched_bytes = CheckpointRecord("load", epoch, step, time.time()), counters.fetched_bytes()
        start = perf_counter()
        backend.load(folder, source)
        if self._settings.rank_sync:
            worker.idle_barrier()
        record.blocked_s = record.elapsed_s = perf_counter() - start
        fetched_bytes = counters.fetched_bytes() - fetched_bytes
        record.fetched_bytes, record.cache_unknown = watch.missed(traffic.paged_bytes, fetched_bytes)
        worker.idle_barrier()  # so that checking does not compete with a rank that is still being timed
        self.profiler.end()
        worker.progress(f"checking {folder}")
        backend.check_load(folder, source)
        self._report(record)

    def _make_room(self, folder: str) -> None:
        """Remove an earlier checkpoint of this name first, so that its removal is not timed."""
        worker, directory = self._worker, self._directory
        if worker.index == 0:
            with self._changing(folder):
                directory.begin(folder)
                with worker.extend_timeout(self._job.workload.timeout):
                    directory.clear_strays(folder)
        worker.idle_barrier()
        with self._changing(folder):
            directory.clear(folder, directory.names(worker.index), worker.tick)

    def _report(self, record: CheckpointRecord) -> None:
        traffic, retries = (
            self._backend.traffic,
            sum(each.store.retries or 0 for each in (self._directory, self._backend)),
        )
        record.file_bytes, record.paged_bytes = traffic.file_bytes, traffic.paged_bytes
        record.making_s, record.retries = traffic.making_s, retries - self._retries + traffic.retries
        self._retries = retries
        self._worker.report(record)

    @contextlib.contextmanager
    def _changing(self, folder: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = self._directory.store.where(folder)
            raise DataError(f"cannot write to {where}: {error.strerror or error}") from None
