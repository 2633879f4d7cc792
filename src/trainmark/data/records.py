"""Read runs of samples from a split's files: one request at a time, or many through a queue."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing

import numpy as np

from trainmark.core.open_files import allow_open_files
from trainmark.data import scattered
from trainmark.data.dataset.inventory import Files
from trainmark.data.files import FetchedFile, File, Reader, reading_from, unreadable
from trainmark.data.formats.base import Format, too_few
from trainmark.data.random_bytes import Array
from trainmark.data.read_ahead import OTHER_DESCRIPTORS, WHOLE, ReadAhead, Request
from trainmark.data.sampler import Run
from trainmark.data.scattered import Located
from trainmark.data.stores.local import Local
from trainmark.workload.phases import Phase
from trainmark.workload.schema import Workload

Record = tuple[int, Array | None]
"""A sample's ID within its split, and the sample if it was decoded."""

MAX_FETCHED_BYTES = 32 << 20
"""With a queue, a sequential format's files up to this size are fetched whole, many at a time."""

_MAX_LOCATED_FILES = 16384


class Records:
    """The sample `item` of the file `index` has the ID index * `phase.samples_per_file` + item."""

    def __init__(self, reader: Reader, codec: Format, files: Files, phase: Phase, *, decode: bool) -> None:
        self._reader, self._codec, self._files, self._name_of = reader, codec, files, files.namer()
        self._per_file, self._decode, self._held = phase.samples_per_file, decode, files.counter()
        self._phase = phase

    def one_at_a_time(self, runs: Iterable[Run], max_open: int) -> Iterator[Record]:
        """A random-access format keeps `max_open` files open, or with 0 opens a file for each sample."""
        kind, is_single = type(self._codec), self._files.series.samples_per_file == 1
        if kind.read is Format.read:
            only_checks = is_single and not self._decode and kind.pick is Format.pick
            return self._checked(runs) if only_checks else self._whole(runs)
        if self._codec.access != "random" or self._per_file == 1:
            return self._from_open_files(runs, 0)
        return self._from_open_files(runs if max_open else _single(runs), max_open)

    def queued(self, runs: Iterable[Run], max_open: int, workload: Workload) -> Iterator[Record]:
        codec, files, reader = self._codec, self._files, self._reader
        is_whole = codec.is_read_whole() or files.series.samples_per_file == 1
        if not is_whole and codec.access == "random":
            return self._located(iter(runs), max_open, workload)
        file_bytes = math.ceil(files.file_bytes(type(codec)))

        def is_fetched(run: Run) -> bool:
            is_small = file_bytes <= MAX_FETCHED_BYTES and not files.series.read_columns
            return is_small and len(run[1]) == self._held(run[0])

        def read() -> Iterator[Record]:
            with closing(ReadAhead(reader, workload, workload.reader.queue_depth, file_bytes)) as ahead:
                for fetches, group in [(True, runs)] if is_whole else itertools.groupby(runs, is_fetched):
                    yield from self._fetched(group, ahead) if fetches else self._from_open_files(group, 0)
                ahead.settle()

        return read()

    def _checked(self, runs: Iterable[Run]) -> Iterator[Record]:
        """`_whole` for files of one sample that is not decoded. Small ones are read a seventh faster so."""
        reader, check, name_of = self._reader, self._codec.check, self._name_of
        for index, _ in runs:
            try:
                data = reader.fetch(name_of(index))
                reader.cost.stored_bytes += len(data)
                if check(data) == 0:
                    raise too_few(0, 1)
            except Exception as error:
                raise unreadable(reader.store, name_of(index), error) from None
            yield index, None

    def _whole(self, runs: Iterable[Run]) -> Iterator[Record]:
        reader, pick, decode, per_file = self._reader, self._codec.pick, self._decode, self._per_file
        name_of, held = self._name_of, self._held
        for index, items in runs:
            try:
                data = reader.fetch(name_of(index))
                reader.cost.stored_bytes += len(data) * len(items) / held(index)
                for item, sample in zip(items, pick(data, items, decode), strict=True):
                    yield index * per_file + item, sample
            except Exception as error:
                raise unreadable(reader.store, name_of(index), error) from None

    def _from_open_files(self, runs: Iterable[Run], max_open: int) -> Iterator[Record]:
        reader, whole = self._reader, self._codec.is_read_whole()
        opened: dict[int, File] = {}
        try:
            for index, items in runs:
                file = opened.pop(index) if index in opened else File(reader, self._name_of(index), whole)
                opened[index] = file
                yield from self._of_file(file, index, items)
                if len(opened) > max_open:
                    opened.pop(next(iter(opened))).close()
        except Exception as error:
            raise unreadable(reader.store, self._name_of(index), error) from None
        finally:
            for file in opened.values():
                file.close()

    def _of_file(self, file: File, index: int, items: Sequence[int]) -> Iterator[Record]:
        self._reader.cost.stored_bytes += file.size * len(items) / self._held(index)
        first = index * self._per_file
        samples = self._codec.read(file, items, self._decode)
        return zip(map(first.__add__, items), samples, strict=True)

    def _fetched(self, runs: Iterable[Run], ahead: ReadAhead) -> Iterator[Record]:
        names = ((self._name_of(run[0]), run) for run in runs)
        for (name, (index, items)), data in ahead.read((each[0], 0, WHOLE, each) for each in names):
            try:
                yield from self._of_file(FetchedFile(self._reader, name, data), index, items)
            except Exception as error:
                raise unreadable(self._reader.store, name, error) from None

    def _located(self, runs: Iterator[Run], max_open: int, workload: Workload) -> Iterator[Record]:
        """Samples that are not plain ranges of their files are read one at a time."""
        if (first := next(runs, None)) is None:
            return
        reader, depth, runs = self._reader, workload.reader.queue_depth, itertools.chain([first], runs)
        with reading_from(reader.store, name := self._name_of(first[0])), reader.open(name) as file:
            is_plain = self._codec.locator(file) is not None
        is_small = self._files.sample_bytes <= scattered.MAX_SAMPLE_BYTES
        has_ring = isinstance(reader.store, Local) and reader.store.uses_uring()
        if not is_plain:
            yield from self.one_at_a_time(runs, max_open)
        elif is_small and has_ring and self._phase.files <= scattered.MAX_FILES:
            allow_open_files(workload.readers * self._phase.files + OTHER_DESCRIPTORS)
            planner = Reader(type(reader.store)(workload))
            reads = scattered.ScatteredReads(planner, depth, self._phase, self._locator(planner))
            yield from reads.read(reader, runs, self._decode)
        else:
            with closing(ReadAhead(reader, workload, depth)) as ahead:
                for number, data in ahead.read(self._requests(runs, ahead.planner)):
                    yield number, np.frombuffer(data, np.uint8) if self._decode else None

    def _requests(self, runs: Iterable[Run], planner: Reader) -> Iterator[Request[int]]:
        locate_in = self._locator(planner)
        for index, items in runs:
            name, locate, sample_bytes = locate_in(index)
            with reading_from(planner.store, name):
                for item in items:
                    planner.cost.stored_bytes += sample_bytes
                    yield name, *locate(item), index * self._per_file + item

    def _locator(self, planner: Reader) -> Callable[[int], Located]:
        codec = type(self._codec)(self._codec.series)  # its caches belong to the queue's thread

        @functools.lru_cache(_MAX_LOCATED_FILES)
        def locate_in(index: int) -> Located:
            with reading_from(planner.store, name := self._name_of(index)), planner.open(name) as file:
                if (locate := codec.locator(file)) is None:
                    raise ValueError("it is laid out unlike the first file; set reader.queue_depth=1")
                return Located(name, locate, file.size / self._held(index))

        return locate_in


def _single(runs: Iterable[Run]) -> Iterator[Run]:
    return ((index, (item,)) for index, items in runs for item in items)
