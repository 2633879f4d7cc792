"""What a way of saving checkpoints is, and the counted files that each goes through."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, BinaryIO, Protocol

from trainmark.data.files import PAGE_BYTES, writing_to
from trainmark.data.stores.base import Store
from trainmark.workload.schema import Workload
from trainmark.workload.shards import Layout

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

SLOWEST_SYNC_BYTES_PER_S = 4 << 20
"""A sync shows no progress, so it may take as long as the timeout and its bytes at this rate."""

_LARGEST_WRITE = 64 << 20


class ProgressReporter(Protocol):
    """The rank, as far as a mechanism must know it."""

    index: int

    def tick(self) -> None: ...

    def extend_timeout(self, seconds: float) -> AbstractContextManager[None]: ...

    def parked(self) -> AbstractContextManager[None]: ...


@dataclass
class Traffic:
    """What one rank moved for one checkpoint."""

    files: int = 0
    file_bytes: int = 0
    paged_bytes: int = 0
    """`file_bytes`, with files rounded up to whole pages."""
    making_s: float = 0.0
    """For which the writer waited for bytes to be made."""

    def add_file(self, size: int) -> None:
        self.files += 1
        self.file_bytes += size
        self.paged_bytes += size + -size % PAGE_BYTES


class CheckpointBackend(ABC):
    """One rank's part. Only `save` and `load` are timed; `folder` is a checkpoint's, within the store."""

    def __init__(self, workload: Workload, layout: Layout, store: Store, worker: ProgressReporter) -> None:
        self.traffic = Traffic()
        self.workload, self.layout, self.store, self.worker = workload, layout, store, worker

    @abstractmethod
    def prepare_save(self, seed: int | None) -> None: ...

    @abstractmethod
    def save(self, folder: str) -> Callable[[], float]:
        """Returns once training could go on, with a function that waits for the end and gives its time."""

    @abstractmethod
    def prepare_load(self, source: int) -> None:
        """`source` is the rank whose files this one will read."""

    @abstractmethod
    def load(self, folder: str, source: int) -> None: ...

    @abstractmethod
    def check_load(self, folder: str, source: int) -> None: ...

    @contextlib.contextmanager
    def writing(self, name: str, size_bytes: int) -> Iterator["Sink"]:
        """`size_bytes` is an estimate."""
        with writing_to(self.store, name), contextlib.ExitStack() as stack:
            file = stack.enter_context(
                self.store.stream(name, size_bytes, sync=self.workload.checkpoint.fsync)
            )
            yield (sink := Sink(file, self.worker.tick))
            with self.worker.extend_timeout(sink.tell() / SLOWEST_SYNC_BYTES_PER_S):
                stack.close()
        self.traffic.add_file(sink.tell())

    def finish_writing(self, folder: str) -> float:
        if self.workload.checkpoint.fsync and self.traffic.files:
            with writing_to(self.store, folder):
                self.store.sync_folder(folder)
        return perf_counter()


class Sink(io.RawIOBase):
    """Counts what is written, and shows that it moves. Closing it leaves the file to its store."""

    def __init__(self, file: BinaryIO, tick: Callable[[], None]) -> None:
        self._file, self._tick, self._size = file, tick, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer", /) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _LARGEST_WRITE):
            self._file.write(view[start : start + _LARGEST_WRITE])
            self._tick()
        self._size += len(view)
        return len(view)
