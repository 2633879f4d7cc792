"""Read runs of samples from a split's files: one request at a time, or many through a queue."""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from trainmark.data.dataset.inventory import Files
from trainmark.data.files import FetchedFile, File, Reader, reading_from, unreadable
from trainmark.data.formats.base import Format, Locate
from trainmark.data.random_bytes import Array
from trainmark.data.read_ahead import WHOLE, ReadAhead, Request
from trainmark.data.sampler import Run

Record = tuple[int, Array | None]
"""A sample's ID within its split, and the sample if it was decoded."""

MAX_FETCHED_BYTES = 32 << 20
"""With a queue, a sequential format's files up to this size are fetched whole, many at a time."""

_MAX_LOCATED_FILES = 16384


class Records:
    """The sample `item` of the file `index` has the ID index * `per_file` + item."""

    def __init__(self, reader: Reader, codec: Format, files: Files, per_file: int, *, decode: bool) -> None:
        self._reader, self._codec, self._files, self._name_of = reader, codec, files, files.namer()
        self._per_file, self._decode, self._held = per_file, decode, files.counter()

    def one_at_a_time(self, runs: Iterable[Run], max_open: int) -> Iterator[Record]:
        """A random-access format keeps `max_open` files open, or with 0 opens a file for each sample."""
        if type(self._codec).read is Format.read:
            return self._whole(runs)
        if self._codec.access != "random" or self._per_file == 1:
            return self._from_open_files(runs, 0)
        return self._from_open_files(runs if max_open else _single(runs), max_open)

    def queued(self, runs: Iterable[Run], max_open: int, ahead: ReadAhead) -> Iterator[Record]:
        codec = self._codec
        if codec.is_read_whole() or self._files.series.samples_per_file == 1:
            yield from self._fetched(runs, ahead)
        elif codec.access == "sequential":
            is_small = self._files.file_bytes(type(codec)) <= MAX_FETCHED_BYTES
            groups = itertools.groupby(runs, lambda run: is_small and len(run[1]) == self._held(run[0]))
            for is_fetched, group in groups:
                yield from self._fetched(group, ahead) if is_fetched else self._from_open_files(group, 0)
        elif first := next(runs := iter(runs), None):
            runs = itertools.chain([first], runs)
            if self._locate(self._reader, first[0], self._codec)[1]:
                yield from self._located(runs, ahead)
            else:
                yield from self.one_at_a_time(runs, max_open)
        ahead.settle()

    def _whole(self, runs: Iterable[Run]) -> Iterator[Record]:
        """For small files this is hot."""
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

    def _located(self, runs: Iterable[Run], ahead: ReadAhead) -> Iterator[Record]:
        """For small samples this is hot."""
        planner, per_file = ahead.planner, self._per_file
        codec = type(self._codec)(self._codec.series)  # its caches belong to the other thread
        locate_in = functools.lru_cache(_MAX_LOCATED_FILES)(lambda index: self._locate(planner, index, codec))

        def requests() -> Iterator[Request[int]]:
            for index, items in runs:
                name, locate, sample_bytes = locate_in(index)
                try:
                    if locate is None:
                        raise ValueError("it is laid out unlike the first file; set reader.queue_depth=1")
                    for item in items:
                        offset, length = locate(item)
                        planner.cost.stored_bytes += sample_bytes
                        yield name, offset, length, index * per_file + item
                except Exception as error:
                    raise unreadable(planner.store, name, error) from None

        if self._decode:
            return ((number, np.frombuffer(data, np.uint8)) for number, data in ahead.read(requests()))
        return ((number, None) for number, _ in ahead.read(requests()))

    def _locate(self, reader: Reader, index: int, codec: Format) -> tuple[str, Locate | None, float]:
        name = self._name_of(index)
        with reading_from(reader.store, name), reader.open(name) as file:
            return name, codec.locator(file), file.size / self._held(index)


def _single(runs: Iterable[Run]) -> Iterator[Run]:
    return ((index, (item,)) for index, items in runs for item in items)
