"""A rank's share of a phase, split into streams of batches. Loaders differ in how they run the streams."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import numpy as np

from trainmark.core.errors import DataError
from trainmark.core.run_queue import CoreWait
from trainmark.data.aligned import PAGE_BYTES
from trainmark.data.batching import Allocate, Collator, shuffled
from trainmark.data.content import Content
from trainmark.data.dataset.inventory import Files
from trainmark.data.files import Reader, ReadStats
from trainmark.data.formats.base import Format
from trainmark.data.random_bytes import Array
from trainmark.data.records import MAX_FETCHED_BYTES, Record, Records
from trainmark.data.sampler import Order, Run, derive_seed
from trainmark.data.stores.base import Store
from trainmark.workload.phases import Phase
from trainmark.workload.schema import Workload

_MAX_OPEN_FILES = 256


@dataclass(slots=True)
class Batch:
    ids: list[int]
    data: Any = None
    """The samples' concatenated bytes, in the loader's own array type, or None if nothing was decoded."""
    cost: ReadStats = field(default_factory=ReadStats)
    failure: str | None = None
    """The error that ended the stream. It is not raised, since libraries reword a worker's exception."""


@dataclass(frozen=True)
class Feed:
    """The batches of one rank. It can be pickled. Plug-ins may use `streams`, `stream` and `workload`."""

    workload: Workload
    phase: Phase
    files: Files
    format_type: type[Format]
    store_type: type[Store]
    rank: int
    random_seed: int
    """The seed of shuffles that are set to `random`. It is new in each run, and the same on every rank."""
    skipped: int = 0
    """The number of steps to skip, because they were done before a restart. It requires `can_skip`."""

    @property
    def can_skip(self) -> bool:
        """Whether a restart can seek to a step. Otherwise it must read the earlier steps again."""
        return self.workload.loader_key in ("native", "pytorch") and not self._uses_shuffle_buffer

    @property
    def _uses_shuffle_buffer(self) -> bool:
        sequential = self.format_type.access == "sequential" and self.phase.samples_per_file > 1
        return sequential and self.workload.reader.sample_shuffle != "off"

    @property
    def streams(self) -> int:
        return min(self.workload.readers, self.phase.steps)

    @property
    def shuffle_size(self) -> int:
        """The size of one stream's part of the shuffle buffer."""
        return math.ceil(self.workload.reader.shuffle_size / self.streams)

    @property
    def read_by_tensorflow(self) -> bool:
        """Whether tf.data, if it is the loader, can read the files itself."""
        reader = self.workload.reader
        is_plain = not reader.odirect and reader.queue_depth == 1
        return self.workload.format_key == "tfrecord" and self.open_store().folder is not None and is_plain

    @property
    def request_bytes(self) -> float:
        """The usual size of what a reader asks its queue for."""
        files, access = self.files, self.format_type.access
        file_bytes = files.file_bytes(self.format_type)
        if access == "random":
            return files.sample_bytes
        if access == "sequential" and files.series.samples_per_file > 1 and file_bytes > MAX_FETCHED_BYTES:
            return self.workload.reader.transfer_size or self.store_type.scan_bytes
        return file_bytes

    def open_store(self) -> Store:
        return self.store_type(self.workload)

    def open_format(self) -> Format:
        codec = self.format_type(self.files.series)
        if self.files.surveyed:
            codec.take_survey(self.files.surveyed)
        return codec

    def reading_memory(self) -> memoryview:
        """Allocate a buffer that fits most reads and fault its pages in, for a stream to use every epoch."""
        size = self.files.sample_bytes
        if self.format_type.access == "whole":
            size = self.files.file_bytes(self.format_type)
        if self.format_type.access == "none" or self.workload.reader.queue_depth > 1:
            size = 0
        memory = Reader(self.open_store()).buffer(int(size) + PAGE_BYTES)
        np.frombuffer(memory, np.uint8)[: int(size) : PAGE_BYTES] = 0
        return memory

    def steps_of(self, index: int) -> int:
        return len(range(self.skipped + index, self.phase.steps, self.streams))

    def order(self, epoch: int) -> Order:
        reader, train = self.workload.reader, self.workload.train

        def seed(shuffle: str, what: str) -> int | None:
            if shuffle == "random":
                return derive_seed(self.random_seed, epoch, what)
            seed_epoch = epoch if train.seed_change_epoch else 0
            return derive_seed(train.seed, seed_epoch, what) if shuffle == "seed" else None

        seeds = seed(reader.file_shuffle, "files"), seed(reader.sample_shuffle, "samples")
        phase = self.phase
        return Order(phase.files, phase.samples_per_file, self.format_type.access, *seeds, phase.counts)

    def runs(self, epoch: int, index: int) -> Iterator[Run]:
        """Return one stream's samples. They are consecutive in the epoch's order, so few files are shared."""
        size = self.phase.batch_size
        done, stream = divmod(self.skipped + index, self.streams)
        before = sum(len(range(each, self.phase.steps, self.streams)) for each in range(stream))
        start = self.phase.first_position(self.rank) + size * (before + done)
        return self.order(epoch).runs(start, size * self.steps_of(index))

    def stream(
        self,
        epoch: int,
        index: int,
        buffers: int | None = None,
        records: Callable[[Reader], Iterator[Record]] | None = None,
        allocate: Allocate | None = None,
        memory: memoryview | None = None,
    ) -> Iterator[Batch]:
        """Yield one stream's batches. With `buffers`, a batch's memory is reused that many batches later."""
        # The CPU clock costs a system call, and is needed only to tell the readers' time from a save's.
        cpu_clock = time.thread_time if self.workload.workflow.checkpoint else lambda: 0.0
        waiting, start, cpu_s = CoreWait(), perf_counter(), cpu_clock()
        reader = Reader(self.open_store(), self.workload.reader.transfer_size, memory)
        source = records(reader) if records else self.read(reader, self.runs(epoch, index))
        if (preprocessor := Preprocessor(self, epoch, index)).needed:
            source = (preprocessor.apply(number, sample, reader.cost) for number, sample in source)
        if self._uses_shuffle_buffer and not records:
            seed = self.order(epoch).sample_seed
            copies = ((number, None if sample is None else sample.copy()) for number, sample in source)
            source = shuffled(copies, self.shuffle_size, random.Random(derive_seed(seed, self.rank, index)))
        collator = Collator(self.workload, self.phase.batch_size, buffers, allocate)
        retries = 0
        try:
            for left in range(self.steps_of(index), 0, -1):
                ids, data = collator.collate(source)
                if left == 1:
                    next(source, None)  # closes the files
                    reader.cost.core_wait_s = waiting.read_s() or 0.0
                stats, reader.cost = reader.cost, ReadStats()
                before, retries = retries, reader.store.retries or 0
                stats.retries += retries - before
                stats.ended = perf_counter()
                stats.busy_s = stats.ended - start
                stats.cpu_s = cpu_clock() - cpu_s
                yield Batch(ids, data, stats)
                start, cpu_s = perf_counter(), cpu_clock()
        except DataError as error:
            yield Batch([], failure=str(error))

    def find_read_error(self, runs: Iterable[Run]) -> DataError | None:
        """Find the first file that our own reader fails on, for a library whose error names no file."""
        try:
            for _ in self.read(Reader(self.open_store()), runs, decode=True):
                pass
        except DataError as error:
            return error
        return None

    def read(self, reader: Reader, runs: Iterable[Run], decode: bool = False) -> Iterator[Record]:
        """Yield these samples, without preprocessing or batching them."""
        settings, per_file, codec = self.workload.reader, self.phase.samples_per_file, self.open_format()
        if codec.access == "none":
            return ((index * per_file + item, None) for index, items in runs for item in items)
        decode = decode or settings.decode or settings.verify
        records = Records(reader, codec, self.files, self.phase, decode=decode)
        max_open = int(codec.mapped)
        if settings.read_type == "memory":
            max_open = max(1, _MAX_OPEN_FILES // self.streams)
        if settings.queue_depth == 1:
            return records.one_at_a_time(runs, max_open)
        return records.queued(runs, max_open, self.workload)


class Preprocessor:
    """Verifies each sample after it is read, and sleeps to emulate preprocessing."""

    def __init__(self, feed: Feed, epoch: int, index: int) -> None:
        self._feed = feed
        self._settings = feed.workload.reader
        self._format = feed.open_format()
        self._verifies = self._settings.verify and self._format.access != "none"
        self._sleeps = self._settings.preprocess_time.expected_s > 0
        self._generator = random.Random(
            derive_seed(feed.workload.train.seed, "preprocess", feed.phase.name, feed.rank, epoch, index)
        )
        self.needed = self._verifies or self._sleeps

    def apply(self, number: int, sample: Array | None, stats: ReadStats) -> Record:
        start = perf_counter()
        if self._verifies:
            self._verify(number, sample)
        verified = perf_counter()
        stats.verify_s += verified - start
        if self._sleeps:
            time.sleep(self._settings.preprocess_time.draw(self._generator))
            stats.preprocess_s += perf_counter() - verified
        return number, sample if self._settings.decode else None

    def _verify(self, number: int, sample: Array | None) -> None:
        files = self._feed.files
        index, item = divmod(number, self._feed.phase.samples_per_file)
        expected = self._format.as_stored(Content(files.series, index).block(item, 1)[0])
        if sample is None or not np.array_equal(_as_bytes(sample), _as_bytes(expected)):
            where = self._feed.open_store().where(files.namer()(index))
            raise DataError(f"sample {item} of {where} differs from what was generated")


def _as_bytes(sample: Array) -> Array:
    return np.ascontiguousarray(sample).reshape(-1).view(np.uint8)
