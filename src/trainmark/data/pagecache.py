"""Evict files from the kernel's page cache, and measure how much of a read it served."""

import contextlib
import ctypes
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import psutil

CAN_EVICT = hasattr(os, "posix_fadvise")

_IN_MEMORY = {"tmpfs", "ramfs"}
# On these file systems the kernel counts every read from storage against the process that caused it.
_ACCOUNTED = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "nfs", "nfs4", "vfat", "exfat"}
_WINDOW_BYTES = 256 << 10
_WINDOWS = 16


def evict(path: Path, *, sync: bool) -> None:
    """Evict a file, without root. `sync` flushes dirty pages first. A reader will report a missing file."""
    with contextlib.suppress(OSError), path.open("rb", buffering=0) as file:
        if sync:
            with contextlib.suppress(OSError):
                os.fdatasync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@contextlib.contextmanager
def keep_uncached(path: Path | None) -> Iterator[None]:
    """Evict the file after the block if it was uncached before, so that a probe does not warm the cache."""
    cold = path is not None and CAN_EVICT and resident_share([path]) == 0
    try:
        yield
    finally:
        if path and cold:
            evict(path, sync=False)


def method_for(folder: Path | None) -> str | None:
    """Choose how to measure cache hits: `kernel` if the kernel's per-process I/O accounting covers this
    folder's file system, and otherwise `residency`, which uses mincore. `memory` uses mincore on a RAM
    disk, where the accounting would count only unrelated reads, such as those of the program's own code."""
    if folder is None:
        return None
    real = folder.resolve()
    mounts = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
    innermost = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    file_system = innermost.fstype if innermost else None
    if file_system in _IN_MEMORY:
        return "memory"
    return "kernel" if file_system in _ACCOUNTED and ReadCounter().available else "residency"


def resident_share(paths: Iterable[Path]) -> float | None:
    """Estimate the cached fraction of these files from windows spread over each, without reading them."""
    resident = total = 0.0
    for path in paths:
        with contextlib.suppress(OSError, ValueError), path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            with mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) as mapping:
                resident += size * _resident_pages(np.frombuffer(mapping, np.uint8).ctypes.data, size)
            total += size
    return resident / total if total else None


def _resident_pages(address: int, size: int) -> float:
    mincore, found = ctypes.CDLL(None).mincore, b""
    for start in range(0, size, _WINDOW_BYTES * math.ceil(size / (_WINDOW_BYTES * _WINDOWS))):
        length = min(_WINDOW_BYTES, size - start)
        pages = ctypes.create_string_buffer(math.ceil(length / mmap.PAGESIZE))
        if mincore(ctypes.c_void_p(address + start), ctypes.c_size_t(length), pages):
            raise OSError("mincore failed")
        found += pages.raw
    return sum(page & 1 for page in found) / len(found)


class ReadCounter:
    """Counts the bytes that this process's read calls have returned since the counter was created."""

    def __init__(self) -> None:
        self._own = 0
        self._start = self._total()
        self.available = self._start is not None

    def bytes_read(self) -> int:
        return (self._total() or 0) - (self._start or 0)

    def _total(self) -> int | None:
        try:
            text = Path("/proc/self/io").read_bytes()
        except OSError:
            return None
        own, self._own = self._own, self._own + len(text)
        return int(text.split()[1]) - own
