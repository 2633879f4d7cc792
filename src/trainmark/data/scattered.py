"""Read small samples from all over some files through io_uring, at a few microseconds each.

The general queue of read_ahead.py makes objects for each request, which costs more than a fast disk takes for
it. Here a block of samples shares one buffer and one prepared list of operations, and the files stay open.
"""

import contextlib
import itertools
import mmap
import operator
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from time import perf_counter
from typing import NamedTuple

import numpy as np

from trainmark.core.units import ceil_div
from trainmark.data.files import Reader, ReadStats, reading_from, unreadable
from trainmark.data.formats.base import Locate
from trainmark.data.random_bytes import Array
from trainmark.data.sampler import Run
from trainmark.data.stores import uring
from trainmark.data.stores.local import Local
from trainmark.workload.phases import Phase

MAX_SAMPLE_BYTES = 64 << 10
MAX_FILES = 1024

_BLOCKS = 8
_MAX_DEPTHS_IN_A_BLOCK = 2

_row = struct.Struct("5q").pack


class Located(NamedTuple):
    """What is known of a file before its samples are read."""

    name: str
    locate: Locate
    sample_bytes: float
    """One sample's share of the file."""


class _Block:
    """Consecutive samples of a reader. The tag of a sample's operation is its position among all of them."""

    def __init__(self, memory: Array, first_tag: int, rows: list[bytes], alignment: int) -> None:
        """A row holds a sample's ID, its file's index and descriptor, its offset and its length."""
        ids, self.files, descriptors, self.offsets, self.lengths = (
            np.frombuffer(b"".join(rows), np.int64).reshape(-1, 5).T
        )
        skips = self.offsets % alignment
        needed = skips + self.lengths
        spans = needed + -needed % alignment
        ends = spans.cumsum()
        self.memory = memory if len(memory) > ends[-1] else _allocate(2 * int(ends[-1]))
        self.ids: list[int] = ids.tolist()
        self.starts, self.needed = ends - spans + skips, needed.tolist()
        addresses = self.memory.ctypes.data + ends - spans
        self.operations = uring.reads(descriptors, self.offsets - skips, addresses, spans, first_tag)
        self.first_tag, self.left = first_tag, len(rows)
        self.got = [0] * len(rows)
        self.started_s: list[float] = []

    def samples(self) -> Iterator[Array]:
        spans = zip(self.starts.tolist(), (self.starts + self.lengths).tolist(), strict=True)
        return (self.memory[start:end] for start, end in spans)


class ScatteredReads:
    """A thread of its own drives the ring, as in read_ahead.py, and reads metadata through `planner`."""

    def __init__(
        self, planner: Reader, depth: int, phase: Phase, locate_in: Callable[[int], Located]
    ) -> None:
        self._planner, self._depth, self._per_file, self._locate_in = (
            planner,
            depth,
            phase.samples_per_file,
            locate_in,
        )
        # A block is ready only as a whole, so it is no larger than a batch, unless the depth needs that.
        self._size = min(_MAX_DEPTHS_IN_A_BLOCK * depth, max(phase.batch_size, ceil_div(depth, 2)))
        self._cpu_s = 0.0
        self._opened: dict[int, tuple[Locate, int, float]] = {}
        self._ready: SimpleQueue[tuple[_Block, ReadStats] | BaseException | None] = SimpleQueue()
        self._free: SimpleQueue[Array | None] = SimpleQueue()
        """The buffers that the reader is done with, or None once it wants no more."""

    def read(self, reader: Reader, runs: Iterable[Run], decode: bool) -> Iterator[tuple[int, Array | None]]:
        for _ in range(_BLOCKS):
            self._free.put(np.empty(0, np.uint8))
        threading.Thread(target=self._serve, args=(runs,), daemon=True).start()
        try:
            while True:
                start = perf_counter()
                if isinstance(ready := self._ready.get(), BaseException):
                    raise ready
                if ready is None:
                    return
                block, stats = ready
                stats.read_s = perf_counter() - start
                reader.cost.add(stats)
                yield from zip(block.ids, block.samples() if decode else itertools.repeat(None), strict=False)
                self._free.put(block.memory)
        finally:
            self._free.put(None)

    def _serve(self, runs: Iterable[Run]) -> None:
        try:
            with contextlib.ExitStack() as self._files:
                # It keeps the buffers alive until the ring has ended its reads.
                blocks: deque[_Block] = deque()
                with contextlib.closing(uring.Ring(self._depth)) as ring:
                    self._drive(ring, blocks, self._rows(runs))
            self._ready.put(None)
        except BaseException as error:
            self._ready.put(error)

    def _drive(self, ring: uring.Ring, blocks: deque[_Block], rows: Iterator[bytes]) -> None:
        """The ring is refilled first, so that all other work is done while the storage does its own."""
        size, planner, has_more = self._size, self._planner, True
        prepared = started = ended = 0
        while True:
            while has_more and prepared - started < self._depth and not (blocks and self._free.empty()):
                memory = self._free.get()
                taken = [] if memory is None else list(itertools.islice(rows, size))
                has_more = len(taken) == size
                if memory is not None and taken:
                    blocks.append(_Block(memory, prepared, taken, planner.store.alignment))
                    prepared += len(taken)
            started = self._refill(ring, blocks, started, min(prepared, ended + self._depth))
            if not blocks:
                return
            completions, now = ring.wait(), perf_counter()
            ended += len(completions)
            started = self._refill(ring, blocks, started, min(prepared, ended + self._depth))
            first, note = blocks[0].first_tag, planner.cost.latencies_s.append
            for tag, returned in completions:
                block, place = blocks[(tag - first) // size], tag % size
                block.got[place] = returned
                block.left -= 1
                note(now - block.started_s[place])
            while blocks and not blocks[0].left:
                self._deliver(blocks.popleft())

    def _refill(self, ring: uring.Ring, blocks: deque[_Block], started: int, until: int) -> int:
        """Submit the operations whose tags lie between these two."""
        while started < until:
            block = blocks[(started - blocks[0].first_tag) // self._size]
            operations = block.operations[started - block.first_tag : until - block.first_tag]
            block.started_s += [perf_counter()] * len(operations)
            ring.submit(operations)
            started += len(operations)
        return started

    def _rows(self, runs: Iterable[Run]) -> Iterator[bytes]:
        opened, per_file, planner = self._opened, self._per_file, self._planner
        for index, items in runs:
            locate, descriptor, sample_bytes = opened.get(index) or self._open(index)
            try:
                for item in items:
                    offset, length = locate(item)
                    planner.cost.stored_bytes += sample_bytes
                    yield _row(index * per_file + item, index, descriptor, offset, length)
            except Exception as error:
                raise unreadable(planner.store, self._locate_in(index).name, error) from None

    def _open(self, index: int) -> tuple[Locate, int, float]:
        store, located = self._planner.store, self._locate_in(index)
        assert isinstance(store, Local)
        with reading_from(store, located.name):
            source = self._files.enter_context(contextlib.closing(store.open(located.name)))
        self._opened[index] = located.locate, source.fd, located.sample_bytes
        return self._opened[index]

    def _deliver(self, block: _Block) -> None:
        """A read that failed or came short is repeated in the plain way, which raises its error."""
        planner, got = self._planner, block.got
        planner.cost.bytes_read += sum(got)
        for place in itertools.compress(itertools.count(), map(operator.lt, got, block.needed)):
            planner.cost.bytes_read -= min(0, got[place])  # an error's code
            name, start = self._locate_in(int(block.files[place])).name, block.starts[place]
            with reading_from(planner.store, name), planner.open(name) as file:
                data = file.read(int(block.offsets[place]), int(block.lengths[place]))
            block.memory[start : start + len(data)] = data
        stats, planner.cost = planner.cost, ReadStats()
        stats.queue_cpu_s = time.thread_time() - self._cpu_s
        self._cpu_s += stats.queue_cpu_s
        self._ready.put((block, stats))


def _allocate(size: int) -> Array:
    return np.frombuffer(mmap.mmap(-1, size or 1, mmap.MAP_PRIVATE), np.uint8)
