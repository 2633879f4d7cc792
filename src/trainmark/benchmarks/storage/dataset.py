"""A run's data set: found or generated before the epochs, and removed after them if that is asked."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import ParamSpec, TypeVar

from trainmark.benchmarks.storage import epochs, metrics, preflight, requirements
from trainmark.cluster import folders
from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor
from trainmark.core import stalls
from trainmark.core.errors import UsageError, without_os_errors
from trainmark.core.locks import Lock, LockedError
from trainmark.core.result import Metric
from trainmark.core.units import plural
from trainmark.data import pagecache, read_ahead
from trainmark.data.catalog import FORMATS, STORES
from trainmark.data.dataset import lifecycle, recognition
from trainmark.data.dataset.generation import Generation
from trainmark.data.dataset.inventory import Files, Inventory
from trainmark.data.dataset.manifest import Manifest
from trainmark.data.feed import Feed
from trainmark.data.locking import lock_in
from trainmark.data.series import Series, series_of
from trainmark.data.stores import uring
from trainmark.data.stores.local import Local
from trainmark.workload.locations import store_name
from trainmark.workload.phases import MEMORY_FACTOR, Phase
from trainmark.workload.reading import WorkloadRequest

T = TypeVar("T")
P = ParamSpec("P")

_WRITERS = 4
_WRITERS_SHARE_OF_MEMORY = 0.05


class Dataset:
    """The constructor and `check` may raise UsageError, and change no data. `unlock` must follow."""

    def __init__(
        self, request: WorkloadRequest, cluster: Cluster, phases: Sequence[Phase], warn: Callable[[str], None]
    ) -> None:
        self._request, self._phases, self._warn = request, phases, warn
        self._workload = workload = request.workload
        self._cluster = cluster
        self._format_type = FORMATS.load(workload.format_key)
        self._store_type = STORES.load(store_name(workload))
        self._wanted = {
            "train": self._format_type.adapt(series_of(workload, "train")),
            "valid": self._format_type.adapt(series_of(workload, "valid")),
        }
        self.reads = workload.loader_key != "synthetic"
        self.modules = [FORMATS.module(workload.format_key), self._store_type.__module__]
        """The modules that the ranks will need."""
        self._tasks: list[lifecycle.SplitTask] = []
        self._files: dict[str, Files] = {}
        self._deadline = stalls.Deadline("it", workload.timeout)
        self._lock: Lock | None = None

    def check(self) -> None:
        workload = self._workload
        # Looking at the data needs no O_DIRECT, and must work where there is none.
        buffered = workload.reader.model_copy(update={"odirect": False})
        self.store = store = self._store_type(workload.model_copy(update={"reader": buffered}))
        direct = bool(self._phases) and self.reads and workload.reader.odirect
        if direct and store.folder is None:
            raise UsageError(f"reader.odirect needs plain files, which {store_name(workload)} lacks")
        if self._phases and store.folder is None and workload.loader_key == "native_dali":
            raise UsageError("DALI's own readers need plain files; use reader.data_loader=dali")
        look = self._look
        look(preflight.refuse_unreachable, store)
        self._inventory = Inventory(
            store,
            self._format_type,
            look(Manifest, store),
            self._request.command,
            self._warn,
            workload.listings,
        )
        if workload.workflow.generate_data:
            self._tasks = look(lifecycle.tasks_for, self._inventory, list(self._wanted.values()))
        if self._tasks and store.folder:
            look(
                preflight.refuse_unshared, self._cluster, workload.ranks, store.folder, "dataset.data_folder"
            )
        written = {task.series.split for task in self._tasks}
        for phase in self._phases:
            wanted = self._wanted[phase.split]
            as_wanted = phase.split in written or not self.reads
            files = Files(wanted, wanted.sample_bytes) if as_wanted else look(self._find, wanted, phase)
            self._refuse_unreadable(phase, files)
            if store.folder and not as_wanted:
                copies = store.folder, files.namer(), phase.files
                look(preflight.refuse_other_copies, self._cluster, workload.ranks, *copies)
            self._files[phase.name] = files
        self._writers = self._count_writers()
        try:
            look(self._take_lock)
            if direct and store.folder:
                first = None if self._tasks else store.folder / self.first_name
                look(preflight.refuse_without_direct_io, store.folder, first, "reader.odirect")
        except BaseException:
            self.unlock()
            raise

    def _find(self, wanted: Series, phase: Phase) -> Files:
        """`dataset.num_files_generated` chooses among generated series. Only the files to read must exist."""
        if not any(map(wanted.has_names_of, self._inventory.manifest.finished)):
            wanted = wanted.model_copy(update={"files": phase.files})
        return recognition.as_found(self._inventory, self._workload, wanted, self._inventory.find(wanted))

    def unlock(self) -> None:
        if self._lock:
            self._lock.release()

    @property
    def ruled_bytes(self) -> float:
        """A sample's size for MLPerf's rule. It is the workload's, unless the files differ widely."""
        wanted, files = self._wanted["train"], self._files.get("train")
        if files and wanted.raw and not files.series.raw and files.listed is None:
            return self._format_type.file_bytes(files.series, files.sample_bytes)
        if files is None or Inventory.is_of_size(files.sample_bytes, wanted, probed=files.listed is not None):
            return requirements.ruled_bytes(wanted)
        return max(1.0, files.sample_bytes)

    @property
    def first_name(self) -> str:
        """The first file to train on."""
        return self._files["train"].namer()(0)

    @property
    def has_right_images(self) -> bool:
        """Whether the files are raw images if the workload asks for those, and only then."""
        return all(each.series.raw == self._wanted["train"].raw for each in self._files.values())

    def generate(self, executor: JobExecutor) -> Iterator[Metric]:
        tasks, inventory = self._tasks, self._inventory
        if not tasks:
            return
        series = [task.series for task in tasks]
        lock = self._lock
        assert lock
        self._change(lock.check)
        self._change(lifecycle.sweep, inventory, tasks)
        self._change(lifecycle.begin, inventory, tasks)
        resumes = self._change(lifecycle.needs_look, inventory, tasks)
        generation = Generation(
            self._workload, self._format_type, self._store_type, series, resumes, self._writers
        )
        try:
            shares = replace(executor, group=False).run(
                epochs.generate, generation, ranks=self._workload.ranks
            )
        except BaseException:
            with contextlib.suppress(OSError):
                self._deadline.run(lock.check)
                self._deadline.run(lifecycle.sweep, inventory, tasks)
            raise
        self._change(lock.check)
        self._change(lifecycle.finish, inventory, tasks)
        self._change(lock.hold, "read")
        files, size_bytes = sum(each.files for each in shares), sum(each.size_bytes for each in shares)
        yield metrics.GENERATED_FILES.metric(files)
        yield metrics.GENERATED_BYTES.metric(size_bytes)
        if files:
            elapsed_s = max(each.ended for each in shares) - min(each.started for each in shares)
            yield metrics.GENERATE_BANDWIDTH.metric(size_bytes / elapsed_s)
        if self.store.retries is not None:
            retries = self.store.retries + sum(each.retries for each in shares)
            yield metrics.RETRIES.metric(retries, {"phase": "generate"})
        if kept := sum(each.files for each in series) - files:
            self._warn(f"{kept:,} of the files were there before, and were kept.")
        if files:
            time.sleep(self._workload.storage.post_generation_settle_seconds)

    def feeds(self, random_seed: int) -> list[Feed]:
        """Make rank 0's feed for each phase."""
        workload, types = self._workload, (self._format_type, self._store_type)
        feeds = []
        for phase in self._phases:
            files = self._files[phase.name]
            series = files.series.model_copy(update={"read_columns": workload.reader.columns})
            feeds.append(Feed(workload, phase, replace(files, series=series), *types, 0, random_seed))
        if workload.reader.queue_depth > 1 and self._store_type is Local and (why := uring.why_unavailable()):
            self._warn(f"io_uring cannot be used here ({why}), so each request in flight takes a thread.")
        pair = workload.loader_key, workload.format_key
        if pair == ("tensorflow", "tfrecord") and not feeds[0].read_by_tensorflow:
            self._warn("TensorFlow cannot open these files itself, so tf.data runs trainmark's reader.")
        return feeds

    def is_evicted(self) -> bool:
        cache, files = self._workload.reader.cache, self._files["train"]
        if cache == "keep" or not self.reads or self.store.folder is None:
            return False
        size_bytes = self._phases[0].files * files.file_bytes(self._format_type)
        if cache == "auto" and size_bytes >= MEMORY_FACTOR * self._cluster.memory_bytes(self._workload.ranks):
            return False
        if not pagecache.CAN_EVICT:
            self._warn("This system cannot evict files, so epochs may be served from the page cache.")
        return pagecache.CAN_EVICT

    def remove(self) -> None:
        """Remove the generated files that the workload names, even a split that this run did not read."""
        finished = self._inventory.manifest.finished
        named = [each for each in finished if any(map(each.has_names_of, self._wanted.values()))]
        with without_os_errors(f"change {self.store.location}"):
            try:
                removed = self._deadline.run(self._remove, named)
            except LockedError as error:
                self._warn(f"dataset.keep_files=false removed nothing: {error.strerror}.")
                return
        used = [files for files in self._files.values() if self.reads]
        others = removed < sum(each.files for each in named) or any(each.series not in named for each in used)
        left = (
            "; it left the files that trainmark did not generate, or did under other names" if others else ""
        )
        if removed and self.store.folder:
            ranks, first = self._workload.ranks, [self.store.folder / named[0].namer()(0)]
            here, *elsewhere = self._cluster.on_hosts(ranks, folders.sizes, first)
            left += "; it left the other hosts' own copies" if any(each != here for each in elsewhere) else ""
        self._warn(f"dataset.keep_files=false removed {plural(removed, 'file')}{left}.")

    def _take_lock(self) -> None:
        """Files that trainmark has no record of are never replaced or removed, so they need no lock."""
        store, manifest = self.store, self._inventory.manifest
        if not (self._tasks or manifest.recorded):
            return
        if self._tasks and store.folder:
            store.folder.mkdir(parents=True, exist_ok=True)
        self._lock = lock_in(self._store_type(self._workload), "data")
        replaces = any(task.replaces for task in self._tasks)
        self._lock.hold("replace" if replaces else "add" if self._tasks else "read")
        now = Manifest(store).recorded
        if any(each not in now for each in manifest.recorded) or (self._tasks and now != manifest.recorded):
            raise UsageError(f"another run has just changed {store.location}; try again")

    def _remove(self, named: Sequence[Series]) -> int:
        if not named:
            return 0
        assert self._lock
        self._lock.hold("replace")
        inventory = replace(self._inventory, manifest=Manifest(self.store))  # others may have added to it
        removed = sum(lifecycle.remove(inventory, series) for series in named)
        if self.store.folder:
            lifecycle.remove_empty_folders(self.store.folder, named)
        return removed

    def _refuse_unreadable(self, phase: Phase, files: Files) -> None:
        workload = self._workload
        if workload.reader.verify and files.listed is not None:
            where = self.store.location if files.surveyed else self.store.where(phase.split)
            raise UsageError(
                f"reader.verify needs data that trainmark generated, and {where} "
                "has no manifest for these files; leave it out, or generate into another folder"
            )
        access, held = self._format_type.access, files.series.samples_per_file
        buffer_bytes = files.sample_bytes * (held if access == "whole" else files.series.group_rows or 1)
        keys = "reader.read_threads"
        if (depth := workload.reader.queue_depth) > 1:
            range_bytes = workload.reader.transfer_size or self.store.scan_bytes
            share_bytes = phase.steps * phase.batch_size * files.sample_bytes / workload.readers
            queued_bytes = min(share_bytes, read_ahead.held_bytes(depth, buffer_bytes, range_bytes))
            buffer_bytes, keys = max(buffer_bytes, queued_bytes), f"reader.queue_depth, {keys}"
        preflight.refuse_too_much_memory(
            self._cluster,
            workload.ranks,
            preflight.reading_bytes(workload, phase, access, held, files.sample_bytes, buffer_bytes),
            f"reading for {phase.name}",
            f"lower {keys}, the batch size or the record size",
            per_rank=True,
        )

    def _count_writers(self) -> int:
        """Several threads hide the wait for each file's sync, if their files fit in memory with ease."""
        if not self._tasks:
            return 0
        series, ranks = self._tasks[0].series, self._workload.ranks
        writers = self._workload.reader.write_threads
        held_bytes = ranks * writers * self._format_type(series).writing_bytes()
        smaller = "dataset.parquet.row_group_size" if series.group_rows else "the size of a file"
        advice = f"lower {smaller}{' or reader.write_threads' if writers > 1 else ''}"
        preflight.refuse_too_much_memory(
            self._cluster, ranks, held_bytes, "generating", advice, per_rank=True
        )
        if writers > 1:
            return writers
        return _WRITERS if held_bytes < _WRITERS_SHARE_OF_MEMORY * self._cluster.available_bytes(ranks) else 1

    def _look(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        with without_os_errors(f"use {self.store.location}", UsageError):
            return self._deadline.run(work, *args, **kwargs)

    def _change(self, work: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        with without_os_errors(f"change {self.store.location}"):
            return self._deadline.run(work, *args, **kwargs)
