"""The supervisor's side of a workload's checkpoints: refusing what cannot work, and cleaning up."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from trainmark.benchmarks.storage import preflight
from trainmark.benchmarks.storage.checkpoint_stats import CheckpointCollector
from trainmark.benchmarks.storage.saving import CheckpointJob
from trainmark.cluster.base import Cluster
from trainmark.core import owned, stalls
from trainmark.core.errors import UsageError, without_os_errors
from trainmark.core.units import plural
from trainmark.data.catalog import STORES
from trainmark.data.checkpoints.directory import UNFINISHED, CheckpointDirectory
from trainmark.data.dataset.lifecycle import nearest_existing
from trainmark.data.locking import lock_in
from trainmark.data.stores.local import Local
from trainmark.workload.locations import at_checkpoints, store_name
from trainmark.workload.reading import WorkloadRequest
from trainmark.workload.shards import CheckpointLayout, Schedule, folder_name

_REMEDY = "move it away, or set checkpoint.checkpoint_folder"


class Checkpoints:
    """The constructor and `check` may raise UsageError, and change no checkpoint. `unlock` must follow."""

    def __init__(
        self,
        request: WorkloadRequest,
        cluster: Cluster,
        schedule: Schedule,
        seed: int,
        warn: Callable[[str], None],
    ) -> None:
        self._request, self._schedule, self._warn = request, schedule, warn
        self._cluster, self._ranks = cluster, request.workload.ranks
        workload, placed = request.workload, at_checkpoints(request.workload)
        self.layout = layout = CheckpointLayout(workload)
        store_type = STORES.load(store_name(placed))
        store = store_type(placed)
        self._deadline = stalls.Deadline("it", workload.timeout)
        self.job = CheckpointJob(workload, schedule, store_type, seed, request.drop_in)
        self.collector = CheckpointCollector(
            workload,
            layout,
            cluster.cores(workload.ranks),
            sees_cache=store.folder is not None,
            counts_retries=store.retries is not None,
        )
        self.modules = [
            store_type.__module__,
            *(["trainmark.data.checkpoints.dcp"] if layout.kind == "dcp" else []),
        ]
        """The modules that the ranks will need."""
        self.is_synced = workload.checkpoint.fsync or store.folder is None
        self.location = store.location
        self._directory = CheckpointDirectory(store, layout, replaces_dlio=request.drop_in)
        self._lock = lock_in(store_type(placed), "checkpoints")
        self._new_folders: list[Path] = []
        self._interrupted: list[str] = []

    def check(self) -> None:
        directory, schedule = self._directory, self._schedule
        streams, is_direct = self.layout.kind != "dcp", self._request.workload.checkpoint.odirect
        if is_direct and not isinstance(directory.store, Local):
            raise UsageError(f"checkpoint.odirect needs a file system, and {self.location} is none")
        advice = "use a host with more memory" if streams else "use checkpoint.mechanism=files, which streams"
        preflight.refuse_too_much_memory(
            self._cluster, self._ranks, self.layout.memory_bytes, "checkpointing", advice, per_rank=streams
        )
        try:
            with without_os_errors(f"use {self.location}", UsageError):
                self._deadline.run(preflight.refuse_unreachable, directory.store)
                self._deadline.run(self._check_writing if schedule.writes else self._check_reading)
                if is_direct and (root := directory.store.folder):
                    first = None if schedule.writes else root / folder_name(1, 1) / directory.names(0)[0]
                    self._deadline.run(preflight.refuse_without_direct_io, root, first, "checkpoint.odirect")
        except BaseException:
            self.unlock()
            raise
        if schedule.writes and not self.is_synced:
            cache = "a device's or a server's cache" if is_direct else "the page cache"
            self._warn(f"checkpoint.fsync is false, so the rate of saving may be that of {cache}.")

    def unlock(self) -> None:
        """Also remove the folders that were made only to hold the lock, if the run wrote nothing."""
        self._lock.release()
        with contextlib.suppress(OSError):
            while self._new_folders:
                stalls.Deadline("it", stalls.SHORTEST_S).run(self._new_folders.pop(0).rmdir)

    @contextlib.contextmanager
    def removing_drafts(self) -> Iterator[None]:
        """Remove the half-written files of earlier runs, and this one's if it fails."""
        self._sweep(self._interrupted)
        try:
            yield
        except BaseException:
            done = len(self.collector.finished.get("save", ()))
            self._sweep(list(itertools.islice(self._schedule.written(), done, done + 2)))
            raise
        with without_os_errors(f"use {self.location}"):
            self._deadline.run(self._lock.check)

    def _sweep(self, folders: list[str]) -> None:
        with contextlib.suppress(OSError):
            self._deadline.run(self._lock.check)
            for folder in folders:
                self._deadline.run(self._directory.sweep, folder)

    def _check_reading(self) -> None:
        self._lock.hold("read")
        reads = self._schedule.reads
        self._directory.refuse_unless_whole((folder_name(1, step) for step in reads), len(reads))

    def _check_writing(self) -> None:
        directory = self._directory
        if root := directory.store.folder:
            parent = nearest_existing(root)
            if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
                raise UsageError(
                    f"{parent} is not a folder that can be written; set checkpoint.checkpoint_folder"
                )
            preflight.refuse_unshared(self._cluster, self._ranks, root, "checkpoint.checkpoint_folder")
            whole = root.absolute()
            self._new_folders = [each for each in (whole, *whole.parents) if not os.path.lexists(each)]
            root.mkdir(parents=True, exist_ok=True)
        self._lock.hold("replace")
        try:
            replaced = directory.replaced(self._schedule)
        except owned.ForeignFileError as error:
            raise UsageError(f"{error.strerror}; {_REMEDY}") from None
        foreign = []
        for folder, names in replaced.items():
            try:
                directory.refuse_foreign(folder, names)
            except owned.ForeignFileError as error:
                foreign.append(error.strerror)
        if foreign:
            raise UsageError(
                f"this would replace {plural(len(foreign), 'checkpoint')} that trainmark did not write, in "
                f"whole or in part: {foreign[0]}; {_REMEDY}"
            )
        directory.refuse_too_large(self._schedule.writes, replaced)
        self._interrupted = [folder for folder, names in replaced.items() if UNFINISHED in names]
        if replaced:
            self._warn(
                f"This replaces {plural(len(replaced), 'earlier checkpoint')} in {directory.store.location}."
            )
