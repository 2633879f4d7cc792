"""Read a store's files into a reused buffer, and count every byte and every read."""

import io
import mmap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING

import numpy as np

from trainmark.core.errors import DataError, first_line
from trainmark.data.aligned import PAGE_BYTES, aligned_array
from trainmark.data.stores.base import Store
from trainmark.data.stores.queues import Source

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


ReadRanges = Callable[[str, Sequence[tuple[int, int]]], Iterator[memoryview]]


@dataclass(slots=True)
class ReadStats:
    """The bytes and the time that reading some samples took."""

    bytes_read: int = 0
    slack_bytes: int = 0
    """The rest of the last page of files that were read to their end, which the kernel fetches too."""
    stored_bytes: float = 0.0
    """The samples' share of the sizes of their files."""
    busy_s: float = 0.0
    """The reader's total time. Decoding and batching took busy_s - read_s - preprocess_s - verify_s."""
    read_s: float = 0.0
    """The time in reads, or with a queue the time for which the reader waited for it."""
    preprocess_s: float = 0.0
    verify_s: float = 0.0
    cpu_s: float = 0.0
    """The CPU time of the reader's thread, in a workload that has checkpoints."""
    core_wait_s: float = 0.0
    """How long the reader waited for a core, as far as the kernel says. A stream's last batch has it all."""
    queue_cpu_s: float = 0.0
    """The CPU time of the thread that drives the reader's queue, if it has one."""
    retries: int = 0
    ended: float = 0.0
    """When the last sample was ready, on a clock that a host's processes share."""
    latencies_s: list[float] = field(default_factory=list)
    """The time of each read. A file's first read includes the time to open it."""

    def add(self, other: "ReadStats") -> None:
        self.bytes_read += other.bytes_read
        self.slack_bytes += other.slack_bytes
        self.stored_bytes += other.stored_bytes
        self.busy_s += other.busy_s
        self.read_s += other.read_s
        self.preprocess_s += other.preprocess_s
        self.verify_s += other.verify_s
        self.cpu_s += other.cpu_s
        self.core_wait_s += other.core_wait_s
        self.queue_cpu_s += other.queue_cpu_s
        self.retries += other.retries
        self.ended = max(self.ended, other.ended)
        self.latencies_s += other.latencies_s


def cut_short(size: int, needed: int | None = None) -> ValueError:
    expected = f", and at least {needed:,} are needed" if needed else ", and its end is missing"
    return ValueError(f"it is cut short: it has {size:,} bytes{expected}")


def unreadable(store: Store, name: str, error: Exception) -> DataError:
    if isinstance(error, DataError):
        return error
    reason = first_line(error) or type(error).__name__
    if isinstance(error, OSError) and error.strerror:
        other = error.filename and not str(error.filename).endswith(name)
        reason = f"{error.strerror}: {error.filename}" if other else error.strerror
    return DataError(f"cannot read {store.where(name)}: {reason}")


@contextmanager
def reading_from(store: Store, name: str) -> Iterator[None]:
    """Turn any error of the store or the format into a DataError that names the file."""
    try:
        yield
    except Exception as error:
        raise unreadable(store, name, error) from None


@contextmanager
def writing_to(store: Store, name: str) -> Iterator[None]:
    """Turn the store's OSError into a DataError that names the file."""
    try:
        yield
    except OSError as error:
        raise DataError(f"cannot write {store.where(name)}: {error.strerror or error}") from None


class Reader:
    """One thread's access to a store. It owns a buffer, and adds up its ReadStats in `cost`."""

    def __init__(
        self, store: Store, transfer_bytes: int | None = None, memory: memoryview | None = None
    ) -> None:
        self.store = store
        self.transfer_bytes = transfer_bytes and transfer_bytes + -transfer_bytes % store.alignment
        """The most that one read asks for, if there is a limit."""
        self.cost = ReadStats()
        self.read_ahead: ReadRanges | None = None
        """Reads ranges of a file side by side, if this reader has a queue."""
        self._buffer = memory or memoryview(b"")
        self._last_size = 0
        self._trial: memoryview | None = None

    def buffer(self, size: int) -> memoryview:
        """Return a page-aligned buffer of at least `size` bytes. Earlier views stay valid if it grows."""
        if size > len(self._buffer):
            self._trial, self._buffer = None, aligned_array(size + size // 4 + PAGE_BYTES).data
        return self._buffer

    def fetch(self, name: str) -> memoryview:
        """Read a whole file into a view that is valid until the next read. For small files this is hot."""
        start = perf_counter()
        source = self.store.open_whole(name)
        try:
            view, got = self._buffer, 0
            # Each system call costs a turn at the GIL. So a file's size is not asked for if a read that had
            # room for more gave as many bytes as the last file had.
            if self._trial:
                got = source.read_into(0, self._trial)
            if not got or got != self._last_size:
                view, got = self._read_rest(source, got)
        finally:
            source.close()
        stats, seconds = self.cost, perf_counter() - start
        stats.bytes_read += got
        stats.slack_bytes += -got % PAGE_BYTES
        stats.read_s += seconds
        stats.latencies_s.append(seconds)
        return view[:got]

    def _read_rest(self, source: Source, got: int) -> tuple[memoryview, int]:
        """Read on from `got` to the end. A trial read is made only while the files have one size."""
        size, begun = source.size, self._buffer[:got]
        span = size + -size % self.store.alignment
        view, most = self.buffer(span + PAGE_BYTES), self.transfer_bytes or span
        if view.obj is not begun.obj:
            view[:got] = begun
        while got < size:
            if not (more := source.read_into(got, view[got : min(span, got + most)])):
                raise cut_short(got, size)
            got += more
        is_alike = size == self._last_size and self.store.folder is not None and not self.transfer_bytes
        self._last_size, self._trial = size, view[: span + PAGE_BYTES] if is_alike else None
        return view, size

    def open(self, name: str) -> "closing[File]":
        return closing(File(self, name))


class File:
    """An open file. Plug-ins may use `size` and `read`."""

    __slots__ = ("_map", "_open_s", "_source", "name", "reader", "size")

    def __init__(self, reader: Reader, name: str, whole: bool = False) -> None:
        start = perf_counter()
        self._source = reader.store.open_whole(name) if whole else reader.store.open(name)
        self._open_s = perf_counter() - start
        self._map: mmap.mmap | None = None
        self.reader = reader
        self.name = name
        self.size = self._source.size

    def read(self, offset: int, length: int) -> memoryview:
        """Read exactly this range into a view that is valid until the next read."""
        if offset < 0 or offset + length > self.size:
            raise cut_short(self.size, offset + length if offset >= 0 else None)
        alignment = self.reader.store.alignment
        skip = offset % alignment
        span = skip + length + -(skip + length) % alignment
        view = self.reader.buffer(span)
        if (got := self.read_into(offset - skip, view[:span])) < skip + length:
            raise cut_short(offset - skip + got, offset + length)
        return view[skip : skip + length]

    def read_into(self, offset: int, view: memoryview) -> int:
        """Fill `view`, or stop at the end of the file. Both arguments must be aligned."""
        start = perf_counter()
        wanted = min(len(view), self.size - offset)
        got, most = 0, self.reader.transfer_bytes or len(view)
        while got < wanted and (more := self._source.read_into(offset + got, view[got : got + most])):
            got += more
        self._count(offset, got, perf_counter() - start)
        return got

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> Iterator[memoryview]:
        """Like `read` for each offset and length in turn. A reader with a queue reads them side by side."""
        if self.reader.read_ahead:
            return self.reader.read_ahead(self.name, list(ranges))
        return (self.read(offset, length) for offset, length in ranges)

    def read_mapped(self, offset: int, length: int) -> memoryview:
        """Like `read`, but copy the bytes out of a memory mapping, which pages them in."""
        if (folder := self.reader.store.folder) is None or not length or offset + length > self.size:
            return self.read(offset, length)
        start = perf_counter()
        if self._map is None:
            with (folder / self.name).open("rb", buffering=0) as file:
                self._map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        view = self.reader.buffer(length)[:length]
        # NumPy releases the GIL, so one reader's page fault does not hold up the others.
        np.copyto(np.frombuffer(view, np.uint8), np.frombuffer(self._map, np.uint8, length, offset))
        self._count(offset, length, perf_counter() - start)
        return view

    def close(self) -> None:
        start = perf_counter()
        if self._map is not None:
            self._map.close()
        self._source.close()
        self.reader.cost.read_s += perf_counter() - start + self._open_s

    def _count(self, offset: int, size: int, seconds: float) -> None:
        stats = self.reader.cost
        seconds += self._open_s
        self._open_s = 0.0
        stats.bytes_read += size
        stats.read_s += seconds
        stats.latencies_s.append(seconds)
        if offset + size == self.size:
            stats.slack_bytes += -self.size % PAGE_BYTES


class FetchedFile(File):
    """A file that has been read into memory whole, and counted then."""

    __slots__ = ("data",)

    def __init__(self, reader: Reader, name: str, data: memoryview) -> None:
        self.reader, self.name, self.size, self.data = reader, name, len(data), data

    def read(self, offset: int, length: int) -> memoryview:
        if offset < 0 or offset + length > self.size:
            raise cut_short(self.size, offset + length if offset >= 0 else None)
        return self.data[offset : offset + length]

    read_mapped = read

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> Iterator[memoryview]:
        return (self.read(offset, length) for offset, length in ranges)


class FileObject(io.RawIOBase):
    """Wraps a File, or bytes that were read at `offset` of one, for libraries that need a file object."""

    def __init__(self, source: File | memoryview, offset: int = 0) -> None:
        self._source = source
        self._offset = offset
        self._size = source.size if isinstance(source, File) else offset + len(source)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        if (position := offset + (0, self._position, self._size)[whence]) < 0:
            raise OSError("the file is shorter than its format allows")
        self._position = position
        return position

    def readinto(self, buffer: "WriteableBuffer", /) -> int:
        view = memoryview(buffer).cast("B")
        if (size := min(len(view), self._size - self._position)) <= 0:
            return 0
        source, start = self._source, self._position - self._offset
        view[:size] = source.read(start, size) if isinstance(source, File) else source[start : start + size]
        self._position += size
        return size
