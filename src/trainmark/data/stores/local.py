"""Files in a folder, on a local or a mounted file system."""

import io
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, cast

from trainmark.core import owned, stalls
from trainmark.data.stores import uring
from trainmark.data.stores.base import Store
from trainmark.data.stores.direct import DirectWriter
from trainmark.data.stores.queues import ReadQueue
from trainmark.workload.schema import Workload

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_SYNC_EVERY_BYTES = 1 << 30
_MAX_DEPTH = 16
_MAX_IDLE_FILES = 256


class _Source:
    __slots__ = ("fd",)

    def __init__(self, path: str, flags: int) -> None:
        self.fd = os.open(path, flags)

    @property
    def size(self) -> int:
        return os.lseek(self.fd, 0, os.SEEK_END)

    def read_into(self, offset: int, view: memoryview) -> int:
        return os.preadv(self.fd, (view,), offset)

    def close(self) -> None:
        os.close(self.fd)


class _SyncingFile(io.FileIO):
    """A file that syncs as it grows, so that the last sync of a huge file is not mistaken for a hang."""

    _unsynced = 0

    def write(self, data: "ReadableBuffer", /) -> int:
        written = super().write(data)
        self._unsynced += written
        if self._unsynced >= _SYNC_EVERY_BYTES:
            os.fsync(self.fileno())
            self._unsynced = 0
        return written


class Local(Store):
    folder: Path

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.folder = Path(self.location)
        self._made: set[str] = set()
        self._flags = os.O_RDONLY
        if workload.reader.odirect and hasattr(os, "O_DIRECT"):  # a run is refused where there is none
            self._flags |= os.O_DIRECT
            self.alignment = 4096

    def open(self, name: str) -> _Source:
        return _Source(f"{self.location}/{name}", self._flags)

    open_whole = open

    @classmethod
    def uses_uring(cls) -> bool:
        """A subclass that opens its files in another way gets threads, as does a host without io_uring."""
        return cls.open is Local.open and not uring.why_unavailable()

    @classmethod
    def open_queue(cls, workload: Workload, depth: int) -> ReadQueue:
        if not cls.uses_uring():
            return super().open_queue(workload, depth)
        store, idle = cls(workload), max(1, _MAX_IDLE_FILES // workload.readers)
        return uring.UringQueue(store.location, store._flags, depth, idle)

    def create(self, name: str) -> AbstractContextManager[BinaryIO]:
        return self._write_atomically(name, _SyncingFile, sync=True)

    def stream(self, name: str, size_bytes: int, *, sync: bool) -> AbstractContextManager[BinaryIO]:
        """Sync only at the end, if at all, because a sync along the way would stall the writer."""
        if self.alignment > 1 and size_bytes:
            return self._write_directly(name, size_bytes, sync=sync)
        return self._write_atomically(name, io.FileIO, sync=sync)

    def sync_folder(self, folder: str) -> None:
        for path in (self.folder / folder, self.folder):
            owned.sync_path(path)

    def sweep(self, folder: str, is_ours: Callable[[str], bool]) -> None:
        """Remove every temporary file. Their suffix shows that they are ours, so `is_ours` is not needed."""
        for name in [name for name in self.list(folder) if name.endswith(owned.DRAFT_SUFFIX)]:
            with suppress(owned.ForeignFileError):
                self.remove(name)

    @contextmanager
    def _write_directly(self, name: str, size_bytes: int, *, sync: bool) -> Iterator[BinaryIO]:
        with (
            self._write_atomically(name, io.FileIO, sync=sync) as file,
            DirectWriter(file.fileno(), size_bytes) as writer,
        ):
            yield cast(BinaryIO, writer)
            writer.finish()

    def _write_atomically(
        self, name: str, kind: type[io.FileIO], *, sync: bool
    ) -> AbstractContextManager[BinaryIO]:
        """The caller has judged what a file of this name holds. Links are refused here."""
        if (folder := name.rpartition("/")[0]) not in self._made:  # once, since small files are timed too
            owned.make_folder(self.folder, folder)
            self._made.add(folder)
        return owned.replacing(self.folder / name, owned.any_file, sync=sync, raw=kind)

    def list(self, folder: str) -> Iterator[str]:
        return self._walk(folder, ())

    def remove(self, name: str) -> None:
        owned.refuse_links(self.folder, name.rpartition("/")[0])
        if not owned.remove(self.folder / name, owned.any_file):
            raise owned.ForeignFileError(self.where(name), "a link or a special file")

    def _walk(self, folder: str, ancestors: tuple[Path, ...]) -> Iterator[str]:
        path = self.folder / folder
        if not path.is_dir() or (real := path.resolve()) in ancestors or len(ancestors) > _MAX_DEPTH:
            return
        with os.scandir(path) as entries:
            for entry in stalls.ticking(entries):
                name = f"{folder}/{entry.name}" if folder else entry.name
                if entry.is_file():
                    yield name
                elif not entry.name.startswith("."):
                    yield from self._walk(name, (*ancestors, real))
