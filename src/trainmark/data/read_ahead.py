"""Keep `reader.queue_depth` requests in flight for one reader, and hand it their bytes in order.

A thread of its own drives the store's queue. So the queue stays full, and a request is timed to its real end,
while the reader decodes or waits for its rank to take a batch.
"""

import contextlib
import functools
import heapq
import mmap
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from queue import SimpleQueue
from time import perf_counter
from typing import Any, TypeVar

from trainmark.core.open_files import allow_open_files
from trainmark.core.units import ceil_div
from trainmark.data.aligned import PAGE_BYTES
from trainmark.data.files import Reader, ReadStats, cut_short, unreadable
from trainmark.data.stores.queues import Read, ReadQueue
from trainmark.workload.schema import Workload

T = TypeVar("T")

WHOLE = -1
Request = tuple[str, int, int, T]
"""A file's name, an offset, a length or WHOLE, and a tag that comes back with the bytes."""

_SMALL_BYTES = 64 << 10
_GROUP_BYTES = 1 << 20
_HUGE_PAGE_BYTES = 2 << 20
OTHER_DESCRIPTORS = 1024


def held_bytes(depth: int, request_bytes: float, range_bytes: int) -> float:
    """Estimate the memory that one reader's requests take, in flight or waiting for the reader."""
    return max(2, ceil_div(4 * depth, _weight(int(request_bytes), range_bytes))) * request_bytes


def _weight(size: int, range_bytes: int) -> int:
    """A reader holds requests up to a weight of 4 x depth. So a slow one does not empty the queue at once."""
    return 1 if size <= _SMALL_BYTES else 2 * ceil_div(size, range_bytes)


class _Slot:
    """A reused buffer, and the request that it serves."""

    __slots__ = ("data", "error", "length", "memory", "number", "offset", "tag", "unfinished", "weight")

    def __init__(self) -> None:
        self.memory = self.data = memoryview(b"")
        self.error: Exception | None = None
        self.tag: Any = None
        self.length = self.number = self.offset = self.unfinished = self.weight = 0


_Group = tuple[list[_Slot], ReadStats]
"""Requests that have ended, and what was read since the last group. An empty one ends the requests."""


class ReadAhead:
    """Gives a reader a queue until `close`. It serves one series of requests at a time.

    The requests are drawn on the other thread, so what makes them must read through `planner`.
    """

    def __init__(self, reader: Reader, workload: Workload, depth: int, file_bytes: int = 0) -> None:
        """`file_bytes` is the likely size of a file that is read whole."""
        store_type = type(reader.store)
        allow_open_files(workload.readers * depth + OTHER_DESCRIPTORS)
        open_queue = functools.partial(store_type.open_queue, workload, depth)
        self.planner = Reader(store_type(workload), reader.transfer_bytes)
        self._reader, self._pump = reader, _Pump(self.planner, depth, file_bytes)
        reader.read_ahead = self._read_ranges
        self._is_serving = False
        threading.Thread(target=self._pump.serve, args=(open_queue,), daemon=True).start()

    def read(self, requests: Iterable[Request[T]]) -> Iterator[tuple[T, memoryview]]:
        """Yield each request's tag and bytes, which are valid until the next are taken."""
        self.settle()
        self._is_serving = True
        self._pump.series.put(iter(requests))
        while slots := self._take():
            for slot in slots:
                if slot.error:
                    raise slot.error
                yield slot.tag, slot.data
            self._pump.returned.put(slots)

    def _read_ranges(self, name: str, ranges: Sequence[tuple[int, int]]) -> Iterator[memoryview]:
        return (data for _, data in self.read([(name, offset, length, None) for offset, length in ranges]))

    def settle(self) -> None:
        """Give up the requests that were not taken. Those that were started are awaited, and counted."""
        if self._is_serving:
            self._pump.returned.put(None)
            while self._take():
                pass

    def close(self) -> None:
        self._reader.read_ahead = None
        self._pump.returned.put(None)
        self._pump.series.put(None)

    def _take(self) -> list[_Slot]:
        start = perf_counter()
        if isinstance(group := self._pump.ready.get(), BaseException):
            self._is_serving = False
            raise group
        slots, stats = group
        stats.read_s = perf_counter() - start
        self._reader.cost.add(stats)
        if not slots:
            self._is_serving = False
            self._pump.returned = SimpleQueue()
        return slots


class _Pump:
    """The thread's side. A request that is larger than `range_bytes` is read in ranges side by side."""

    def __init__(self, planner: Reader, depth: int, file_bytes: int) -> None:
        self.series: SimpleQueue[Iterator[Request[Any]] | None] = SimpleQueue()
        self.ready: SimpleQueue[_Group | BaseException] = SimpleQueue()
        self.returned: SimpleQueue[list[_Slot] | None] = SimpleQueue()
        """The slots that the reader is done with, or None once it wants no more."""
        self._planner, self._depth, self._file_bytes = planner, depth, file_bytes
        self._alignment = planner.store.alignment
        self._range_bytes = planner.transfer_bytes or planner.store.scan_bytes
        self._slots: list[_Slot] = []
        self._later: list[tuple[int, int, Read]] = []
        """A heap of the ranges that wait for room in the queue, the reader's next one first."""
        self._cpu_s, self._retries = 0.0, 0

    def serve(self, open_queue: Callable[[], ReadQueue]) -> None:
        try:
            self._queue = open_queue()
            try:
                while requests := self.series.get():
                    self._run(requests)
            finally:
                self._queue.close()
        except BaseException as error:
            self.ready.put(error)

    def _run(self, requests: Iterator[Request[Any]]) -> None:
        queue, depth, later, returned = self._queue, self._depth, self._later, self.returned
        free = list(self._slots)
        window: deque[_Slot] = deque()
        in_flight = held = weight = number = 0
        has_more = True
        while True:
            while not returned.empty() or (has_more and held > 1 and weight >= 4 * depth and not window):
                if (slots := returned.get()) is None:
                    has_more = False
                    later.clear()
                    window.clear()
                    continue
                free += slots
                held -= len(slots)
                weight -= sum([slot.weight for slot in slots])
            while has_more and in_flight < depth and (weight < 4 * depth or held < 2):
                if (request := next(requests, None)) is None:
                    has_more = False
                    break
                window.append(slot := free.pop() if free else self._new_slot())
                slot.number = number = number + 1
                queue.submit(self._begin(slot, *request))
                in_flight, held, weight = in_flight + 1, held + 1, weight + slot.weight
            while later and in_flight < depth:
                queue.submit(heapq.heappop(later)[2])
                in_flight += 1
            if not in_flight:
                self.ready.put(([], self._stats()))
                return
            in_flight -= len(ended := queue.wait())
            self._account(ended, is_wanted=bool(window))
            self._deliver(window)

    def _new_slot(self) -> _Slot:
        self._slots.append(_Slot())
        return self._slots[-1]

    def _begin(self, slot: _Slot, name: str, offset: int, length: int, tag: Any) -> Read:
        """Return a request's first read. That of a whole file also tells how much more there is."""
        slot.tag, slot.length, slot.unfinished, slot.error = tag, length, 1, None
        slot.offset, skip = offset, offset % self._alignment
        span = self._file_bytes if length == WHOLE else skip + length
        span += -span % self._alignment
        slot.weight = 1 if span <= _SMALL_BYTES else _weight(span, self._range_bytes)
        first = min(4 * span if length == WHOLE else span, self._range_bytes) or self._alignment
        if len(slot.memory) < span or len(slot.memory) < first:
            slot.memory = _allocate(max(first, span + span // 4), span)
        if length != WHOLE:
            slot.data = slot.memory[skip : skip + length]
            if span > first:
                self._add_ranges(slot, name, offset - skip, first, span)
        return Read(name, offset - skip, slot.memory[:first], slot)

    def _add_ranges(self, slot: _Slot, name: str, offset: int, start: int, stop: int) -> None:
        for at in range(start, stop, self._range_bytes):
            view = slot.memory[at : min(stop, at + self._range_bytes)]
            heapq.heappush(self._later, (slot.number, at, Read(name, offset + at, view, slot)))
            slot.unfinished += 1

    def _account(self, ended: list[Read], *, is_wanted: bool) -> None:
        stats = self._planner.cost
        stats.bytes_read += sum([read.got for read in ended])
        stats.latencies_s += [read.seconds for read in ended if not read.error]
        for read in ended:
            slot = read.owner
            slot.unfinished -= 1
            # A full read from the middle of a file needs nothing more, and is the case that must be fast.
            if read.got != len(read.view) or slot.length == WHOLE or read.offset + read.got == read.size:
                stats.slack_bytes += -read.size % PAGE_BYTES if read.offset + read.got == read.size else 0
                if problem := read.error or (self._follow(slot, read) if is_wanted else None):
                    slot.error = slot.error or unreadable(self._planner.store, read.name, problem)

    def _follow(self, slot: _Slot, read: Read) -> ValueError | None:
        """Ask for the rest of a whole file, and return what is wrong if the read came short."""
        if slot.length == WHOLE:
            slot.length, span = read.size, read.size + -read.size % self._alignment
            if span > len(slot.memory):
                slot.memory = _allocate(span + span // 4, span)
                slot.memory[: read.got] = read.view[: read.got]
            slot.data = slot.memory[: read.size]
            if read.size > len(read.view):
                self._add_ranges(slot, read.name, 0, len(read.view), span)
        needed = min(read.offset + len(read.view), slot.offset + slot.length)
        return cut_short(read.size, needed) if read.offset + read.got < needed else None

    def _deliver(self, window: deque[_Slot]) -> None:
        """Small requests go in groups, since waking the reader costs more than one of them."""
        while window and not window[0].unfinished:
            slots, size = [], 0
            while window and not window[0].unfinished and size < _GROUP_BYTES:
                slots.append(slot := window.popleft())
                size += slot.length
            self.ready.put((slots, self._stats()))

    def _stats(self) -> ReadStats:
        stats, self._planner.cost = self._planner.cost, ReadStats()
        cpu_s, retries = time.thread_time(), self._queue.retries + (self._planner.store.retries or 0)
        stats.queue_cpu_s, stats.retries = cpu_s - self._cpu_s, retries - self._retries
        self._cpu_s, self._retries = cpu_s, retries
        return stats


def _allocate(size: int, used: int) -> memoryview:
    """Return page-aligned memory, of which only the part that is written to takes any room."""
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if used >= _HUGE_PAGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)
