"""Read a file from front to back in small pieces, for formats whose records follow each other."""

import itertools
from collections.abc import Iterator
from typing import Protocol

import numpy as np

from trainmark.core import stalls
from trainmark.data.files import FetchedFile, File, cut_short


class Scan(Protocol):
    @property
    def position(self) -> int: ...

    def take(self, length: int) -> memoryview:
        """Return the next bytes in a view that is valid until the next call."""


def scan_from(file: File, start: int, likely_end: int) -> Scan:
    """Past `likely_end`, the scan reads no further ahead than it must."""
    return (_RangeScan if file.reader.read_ahead else _BufferedScan)(file, start, likely_end)


class _BufferedScan:
    """Reads a file sequentially in large requests, and returns it in small pieces."""

    def __init__(self, file: File, start: int, likely_end: int) -> None:
        self._file = file
        self._likely_end = likely_end
        self._alignment = file.reader.store.alignment
        self._next = start - start % self._alignment
        self._view = memoryview(b"")
        self._low, self._high = start - self._next, 0

    @property
    def position(self) -> int:
        return self._next - (self._high - self._low)

    def take(self, length: int) -> memoryview:
        if self._high - self._low < length:
            self._fill(length)
        self._low += length
        return self._view[self._low - length : self._low]

    def _fill(self, length: int) -> None:
        file, end = self._file, self.position + length
        if end > file.size:
            raise cut_short(file.size, end)
        transfer = file.reader.transfer_bytes
        missing, scan_bytes = end - self._next, file.reader.store.scan_bytes
        ahead = missing + -missing % transfer if transfer else max(missing, scan_bytes)
        size = self._aligned(max(missing, min(ahead, self._likely_end - self._next)))
        if self._high + size > len(self._view):
            unread = self._high - self._low
            high = self._aligned(max(unread, 0))
            view = file.reader.buffer(high + size + scan_bytes)
            if unread > 0:
                view[high - unread : high] = self._view[self._low : self._high]
            self._view, self._low, self._high = view, high - unread, high
        stop = self._high + size
        while self._high < stop and self._next < file.size:
            piece = self._view[self._high : min(stop, self._high + (transfer or size))]
            if not (got := file.read_into(self._next, piece)):
                raise cut_short(self._next, end)
            self._high += got
            self._next += got

    def _aligned(self, size: int) -> int:
        return size + -size % self._alignment


class _RangeScan:
    """The same for a reader with a queue. A piece is copied only if it spans two ranges."""

    def __init__(self, file: File, start: int, likely_end: int) -> None:
        self.position, self._size = start, file.size
        step = file.reader.transfer_bytes or file.reader.store.scan_bytes
        step = file.size if isinstance(file, FetchedFile) else step
        likely_end = min(file.size, max(start, likely_end + -likely_end % file.reader.store.alignment))

        def ranges(first: int, end: int) -> Iterator[tuple[int, int]]:
            edges = itertools.chain([first], range(first - first % step + step, end, step), [end])
            return ((low, high - low) for low, high in itertools.pairwise(edges) if high > low)

        beyond = itertools.starmap(file.read, ranges(likely_end, file.size))
        self._ranges = itertools.chain(file.read_ranges(ranges(start, likely_end)), beyond)
        self._rest = memoryview(b"")

    def take(self, length: int) -> memoryview:
        if (end := self.position + length) > self._size:
            raise cut_short(self._size, end)
        self.position = end
        if length and not self._rest:
            self._rest = next(self._ranges)
        if length <= len(self._rest):
            piece, self._rest = self._rest[:length], self._rest[length:]
            return piece
        joined, got = np.empty(length, np.uint8).data, 0
        while got < length:
            rest = self._rest or next(self._ranges)
            size = min(len(rest), length - got)
            joined[got : got + size], self._rest = rest[:size], rest[size:]
            got += size
        return joined


class HeaderReader:
    """Reads small pieces at growing offsets. An object is fetched in large ranges, to save round trips."""

    def __init__(self, file: File) -> None:
        self._file, self._start, self._window = file, 0, b""
        store = file.reader.store
        self._least_bytes = 0 if store.folder else store.scan_bytes

    def read(self, offset: int, length: int) -> memoryview:
        if not self._start <= offset <= self._start + len(self._window) - length:
            stalls.tick()
            size = max(length, min(self._least_bytes, self._file.size - offset))
            self._start, self._window = offset, bytes(self._file.read(offset, size))
        return memoryview(self._window)[offset - self._start : offset - self._start + length]
