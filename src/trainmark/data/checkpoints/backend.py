"""The base class of checkpoint backends, which counts the bytes that they write."""

import contextlib
import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from time import perf_counter
from typing import TYPE_CHECKING, BinaryIO, Protocol

from trainmark.data.aligned import PAGE_BYTES
from trainmark.data.files import writing_to
from trainmark.data.stores.base import Store
from trainmark.workload.locations import at_checkpoints
from trainmark.workload.schema import Workload
from trainmark.workload.shards import CheckpointLayout, Tensor

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

SLOWEST_SYNC_BYTES_PER_S = 4 << 20
"""A sync reports no progress, so its deadline is the timeout plus the file's size at this rate."""

_MAX_WRITE_BYTES = 64 << 20
_FRAMING_BYTES, _FRAMING_PER_TENSOR = 8192, 2048


def size_problem(file_bytes: int, tensors: Sequence[Tensor]) -> str | None:
    """Say what is wrong if a file of this size cannot be the one that holds these tensors."""
    size = sum(tensor.size_bytes for tensor in tensors)
    if tensors and not size <= file_bytes <= size + _FRAMING_BYTES + _FRAMING_PER_TENSOR * len(tensors):
        return f"has {file_bytes:,} bytes, where this model's tensors take {size:,}"
    return None


def for_checkpoint_io(workload: Workload) -> Workload:
    """Return the workload from which the store of the timed writes and reads is made."""
    placed = at_checkpoints(workload)
    reader = placed.reader.model_copy(update={"odirect": workload.checkpoint.odirect})
    return placed.model_copy(update={"reader": reader})


class ProgressReporter(Protocol):
    """The part of a worker that a backend uses to report progress."""

    index: int

    def tick(self) -> None: ...

    def extend_timeout(self, seconds: float) -> AbstractContextManager[None]: ...

    def parked(self) -> AbstractContextManager[None]: ...


@dataclass
class Traffic:
    """The files and bytes that one rank wrote or read for one checkpoint."""

    files: int = 0
    file_bytes: int = 0
    paged_bytes: int = 0
    """`file_bytes`, with files rounded up to whole pages."""
    retries: int = 0
    """The retries of a queue of reads, which the store does not see."""
    making_s: float = 0.0
    """The time for which the writer waited for tensor data to be generated."""

    def add_file(self, size: int) -> None:
        self.files += 1
        self.file_bytes += size
        self.paged_bytes += size + -size % PAGE_BYTES


class CheckpointBackend(ABC):
    """Saves and loads one rank's shards in a store's `folder`. Only `save` and `load` are timed."""

    def __init__(
        self, workload: Workload, layout: CheckpointLayout, store: Store, worker: ProgressReporter
    ) -> None:
        self.traffic = Traffic()
        self.workload, self.layout, self.store, self.worker = workload, layout, store, worker

    @abstractmethod
    def prepare_save(self, seed: int | None) -> None: ...

    @abstractmethod
    def save(self, folder: str) -> Callable[[], float]:
        """Save until training could continue. Return a function that waits for the end and gives its time."""

    @abstractmethod
    def prepare_load(self, source: int) -> None:
        """Prepare to load the files that the rank `source` wrote."""

    @abstractmethod
    def load(self, folder: str, source: int) -> None: ...

    @abstractmethod
    def check_load(self, folder: str, source: int) -> None: ...

    @contextlib.contextmanager
    def writing(self, name: str, size_bytes: int) -> Iterator["CountingWriter"]:
        """Open a file for writing, and count it in `traffic`. `size_bytes` is an estimate."""
        with writing_to(self.store, name), contextlib.ExitStack() as stack:
            sync = self.workload.checkpoint.fsync
            file = stack.enter_context(self.store.stream(name, size_bytes, sync=sync))
            yield (writer := CountingWriter(file, self.worker.tick))
            with self.worker.extend_timeout(writer.tell() / SLOWEST_SYNC_BYTES_PER_S):
                stack.close()
        self.traffic.add_file(writer.tell())

    def finish_writing(self, folder: str) -> float:
        if self.workload.checkpoint.fsync and self.traffic.files:
            with writing_to(self.store, folder):
                self.store.sync_folder(folder)
        return perf_counter()


class CountingWriter(io.RawIOBase):
    """Counts the bytes written and reports progress. Closing it does not close the store's file."""

    def __init__(self, file: BinaryIO, tick: Callable[[], None]) -> None:
        self._file, self._tick, self._size = file, tick, 0

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer", /) -> int:
        view = memoryview(data).cast("B")
        for start in range(0, len(view), _MAX_WRITE_BYTES):
            self._file.write(view[start : start + _MAX_WRITE_BYTES])
            self._tick()
        self._size += len(view)
        return len(view)
