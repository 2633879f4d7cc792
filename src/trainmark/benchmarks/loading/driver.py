"""Generates the data, trains on it and tidies up, and says what it observes as it goes."""

import contextlib
import secrets
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace

from trainmark.benchmarks.context import Observation
from trainmark.benchmarks.loading import epochs, preflight
from trainmark.benchmarks.loading.figures import Figures, counter_figures
from trainmark.cluster import host
from trainmark.cluster.counters import Monitor
from trainmark.cluster.local import LocalCluster
from trainmark.cluster.spawner import GROUP_LIBRARIES
from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Metric
from trainmark.core.workload.phases import MEMORY_FACTOR, Phase, phases_of
from trainmark.core.workload.reading import Request
from trainmark.data import pagecache, upkeep
from trainmark.data.catalog import FORMATS, LOADERS, STORES
from trainmark.data.feed import Feed
from trainmark.data.generation import Generation
from trainmark.data.inventory import Files, Inventory
from trainmark.data.manifest import Manifest
from trainmark.data.series import series_of

_WRITERS = 4
_WRITERS_SHARE_OF_MEMORY = 0.05


class Driver:
    """Making one and entering it raise UsageError, and change no data. `run` does the work."""

    def __init__(self, request: Request, warn: Callable[[str], None]) -> None:
        self._request, self._warn = request, warn
        self._workload = workload = request.workload
        self._phases = phases_of(workload)
        preflight.refuse_contradictions(workload, self._phases)
        preflight.refuse_impossible(workload, self._phases)
        for note in preflight.notes_on(workload, self._phases):
            warn(note)
        self._format_type = FORMATS.load(workload.dataset.format)
        self._store_type = STORES.load(workload.storage.storage_type)
        self._wanted = {
            "train": self._format_type.adapt(series_of(workload, "train")),
            "valid": self._format_type.adapt(series_of(workload, "valid")),
        }
        self._reads = workload.reader.data_loader != "synthetic"
        self.has_group = bool(self._phases) and workload.ranks > 1
        self.libraries: tuple[str, ...] = GROUP_LIBRARIES if self.has_group else ()
        """For the fork server to import."""
        if self._phases:
            module = LOADERS.module(workload.reader.data_loader)
            self.libraries += (module,) if workload.reader.data_loader in LOADERS.built_in else ()
        self.figures = Figures(workload, self._phases)
        self.random_seed = secrets.randbits(48)
        self._tasks: list[upkeep.Task] = []
        self._files: dict[str, Files] = {}
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> "Driver":
        workload, store = self._workload, self._store_type(self._workload)
        direct = bool(self._phases) and self._reads and workload.reader.odirect
        if direct and store.folder is None:
            raise UsageError(f"reader.odirect needs plain files, which {workload.storage.storage_type} lacks")
        if self._phases and store.folder is None and workload.reader.data_loader == "native_dali":
            raise UsageError("DALI's own readers need plain files; use reader.data_loader=dali")
        # Looking at the data needs no O_DIRECT, and must work where there is none.
        buffered = workload.model_copy(
            update={"reader": workload.reader.model_copy(update={"odirect": False})}
        )
        store = self._store_type(buffered)

        def take_stock() -> None:
            self._inventory = Inventory(
                store, self._format_type, Manifest(store), self._request.command, self._warn
            )

        take_stock()
        if workload.workflow.generate_data:
            self._tasks = upkeep.tasks_for(self._inventory, list(self._wanted.values()))
        written = {task.series.split for task in self._tasks}
        for phase in self._phases:
            wanted = self._wanted[phase.split]
            as_wanted = phase.split in written or not self._reads
            files = Files(wanted, wanted.sample_bytes) if as_wanted else self._inventory.find(wanted)
            self._refuse_unreadable(phase, files)
            self._files[phase.name] = files
        self._writers = self._count_writers()
        with contextlib.ExitStack() as stack:
            if self._tasks:
                stack.enter_context(upkeep.locked(store.folder))
                if Manifest(store).recorded != self._inventory.manifest.recorded:
                    raise UsageError(f"another run has just changed {store.location}; try again")
            if direct and store.folder:
                first = None if self._tasks else store.folder / self._files["train"].namer()(0)
                preflight.refuse_without_direct_io(store.folder, first)
            self._lock = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def run(self, cluster: LocalCluster, record: Callable[[Observation], None]) -> None:
        with self._monitoring(record):
            if self._tasks:
                with self._lock:
                    self._generate(replace(cluster, group=False), record)
            if self._phases:
                self._train(cluster, record)
        if not self._workload.dataset.keep_files:
            self._remove()

    def _refuse_unreadable(self, phase: Phase, files: Files) -> None:
        workload = self._workload
        if workload.reader.verify and files.listed is not None:
            where = self._inventory.store.where(phase.split)
            raise UsageError(
                f"reader.verify needs data that trainmark generated, and {where} "
                "has no manifest for these files; leave it out, or generate into another folder"
            )
        access, held = self._format_type.access, files.series.samples_per_file
        preflight.refuse_too_much_memory(
            preflight.reading_bytes(workload, phase, access, held, files.sample_bytes),
            f"reading for {phase.name}",
            "lower -n, reader.read_threads, the batch size or the record size",
        )

    def _count_writers(self) -> int:
        """Several threads hide the wait for each file's sync, if their files fit in memory with ease."""
        if not self._tasks:
            return 0
        series = self._tasks[0].series
        held_bytes = self._workload.ranks * self._format_type(series).writing_bytes()
        preflight.refuse_too_much_memory(held_bytes, "generating", "lower -n or the size of a file")
        return _WRITERS if held_bytes < _WRITERS_SHARE_OF_MEMORY * host.available_memory_bytes() else 1

    def _generate(self, cluster: LocalCluster, record: Callable[[Observation], None]) -> None:
        tasks, inventory = self._tasks, self._inventory
        series, resumes = [task.series for task in tasks], any(task.present for task in tasks)
        generation = Generation(
            self._workload, self._format_type, self._store_type, series, resumes, self._writers
        )
        with self._writing():
            upkeep.sweep(inventory)
            upkeep.begin(inventory, tasks)
        try:
            cluster = replace(cluster, preload=_preload(self._workload.dataset.format))
            shares = cluster.run(epochs.generate, generation, ranks=self._workload.ranks)
        except BaseException:
            upkeep.sweep(inventory)
            raise
        with self._writing():
            upkeep.finish(inventory, tasks)
        files, size_bytes = sum(each.files for each in shares), sum(each.size_bytes for each in shares)
        record(Metric(name="generated_files", unit="count", value=files))
        record(Metric(name="generated_bytes", unit="bytes", value=size_bytes))
        if files:
            elapsed_s = max(each.ended for each in shares) - min(each.started for each in shares)
            record(Metric(name="generate_bandwidth", unit="bytes/s", value=size_bytes / elapsed_s))
        if kept := sum(each.files for each in series) - files:
            self._warn(f"{kept:,} of the files had been generated before, and were kept.")

    def _train(self, cluster: LocalCluster, record: Callable[[Observation], None]) -> None:
        workload, folder = self._workload, self._inventory.store.folder
        feeds = [
            Feed(
                workload,
                phase,
                self._files[phase.name],
                self._format_type,
                self._store_type,
                0,
                self.random_seed,
            )
            for phase in self._phases
        ]
        pair = workload.reader.data_loader, workload.dataset.format
        if pair == ("tensorflow", "tfrecord") and not feeds[0].read_by_tensorflow:
            self._warn("TensorFlow cannot open these files itself, so tf.data runs trainmark's reader.")
        method = None
        if folder is not None and self._reads:
            method = "kernel" if pagecache.is_accounted(folder) else "residency"
        self.figures.sees_cache = method is not None
        if workload.reader.odirect and method == "residency":
            method = None  # what is resident does not serve a direct read

        def on_report(rank: int, epoch: epochs.EpochRecord) -> None:
            for observation in self.figures.take(rank, epoch):
                record(observation)

        with tempfile.TemporaryDirectory(prefix="trainmark-", ignore_cleanup_errors=True) as scratch:
            training = epochs.Training(feeds, self._evicts(), method, scratch)
            cluster = replace(cluster, on_report=on_report, preload=_preload(workload.dataset.format))
            cluster.run(epochs.train, training, ranks=workload.ranks)

    def _evicts(self) -> bool:
        cache, files = self._workload.reader.cache, self._files["train"]
        if cache == "keep" or not self._reads or self._inventory.store.folder is None:
            return False
        size_bytes = self._phases[0].files * self._format_type.file_bytes(files.series, files.sample_bytes)
        if cache == "auto" and size_bytes >= MEMORY_FACTOR * host.memory_bytes():
            return False
        if not pagecache.CAN_EVICT:
            self._warn("This system cannot evict files, so epochs may be served from the page cache.")
        return pagecache.CAN_EVICT

    def _remove(self) -> None:
        inventory, used = self._inventory, [files for files in self._files.values() if self._reads]
        ours = [task.series for task in self._tasks] + [
            files.series for files in used if files.listed is None
        ]
        # A split that was generated with the rest goes with it, also if this run did not read it.
        ours = [each for each in inventory.manifest.finished if each in ours or each in self._wanted.values()]
        with self._writing():
            for series in ours:
                upkeep.remove(inventory, series)
        if ours and inventory.store.folder:
            upkeep.remove_empty_folders(inventory.store.folder, ours)
        if any(files.listed is not None for files in used):
            self._warn("dataset.keep_files=false left the files that trainmark did not generate.")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"cannot change {self._inventory.store.location}: {error.strerror or error}"
            ) from None

    @contextlib.contextmanager
    def _monitoring(self, record: Callable[[Observation], None]) -> Iterator[None]:
        profiling = self._workload.profiling
        if not self._workload.workflow.profiling or profiling.profiler == "none":
            yield
            return
        monitor = Monitor(profiling.iostat_devices)
        if monitor.missing:
            self._warn(f"profiling.iostat_devices: this host has no disk {', '.join(monitor.missing)}.")
        try:
            with monitor:
                yield
        finally:
            for observation in counter_figures(monitor.series, host.name()):
                record(observation)


def _preload(format_name: str) -> list[str]:
    built_in = [FORMATS.module(format_name)] if format_name in FORMATS.built_in else []
    return [epochs.__name__, *built_in]
