"""Evict files from the kernel's page cache, and measure how much of a read it served."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import psutil

CAN_EVICT = hasattr(os, "posix_fadvise")

_IN_MEMORY = {"tmpfs", "ramfs"}
# On these file systems the kernel counts every read from storage against the process that caused it.
_ACCOUNTED = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "nfs", "nfs4", "vfat", "exfat"}
# These cache a file's data only in the page cache. Any other may have a cache that no call here can see or
# empty, as GPFS, ZFS, BeeGFS and the daemon behind a FUSE mount do.
_PAGE_CACHE_ONLY = _ACCOUNTED | {
    "overlay",
    "squashfs",
    "erofs",
    "lustre",
    "ceph",
    "cifs",
    "smb3",
    "apfs",
    "hfs",
}
_WINDOW_BYTES = 256 << 10
_WINDOWS = 16
_WRITE_AND_WAIT = 7


def evict(path: Path, *, sync: bool) -> None:
    """Evict a file, without root. A reader will report a missing file.

    Dirty pages are written first. `sync` also makes them durable, which takes a flush of the device's cache.
    """
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            if sync or not _write_back(descriptor):
                with contextlib.suppress(OSError):
                    os.fdatasync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)


def _write_back(descriptor: int) -> bool:
    """Write a file's dirty pages, if this system can do that alone. For a clean file it costs nothing."""
    write_range, whole = getattr(_libc(), "sync_file_range", None), ctypes.c_int64(0)
    return write_range is not None and not write_range(descriptor, whole, whole, _WRITE_AND_WAIT)


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@contextlib.contextmanager
def keep_uncached(path: Path | None) -> Iterator[None]:
    """Evict the file after the block if it was uncached before, so that a probe does not warm the cache."""
    cold = path is not None and CAN_EVICT and resident_share([path]) == 0
    try:
        yield
    finally:
        if path and cold:
            evict(path, sync=False)


def mount_above(path: Path) -> Any:
    """Return a path's entry in this host's table of mounts, or None. The last at a point hides the others."""
    real = Path(os.path.realpath(path))
    with contextlib.suppress(OSError):
        above = [each for each in psutil.disk_partitions(all=True) if real.is_relative_to(each.mountpoint)]
        return max(reversed(above), key=lambda each: len(each.mountpoint), default=None)
    return None


def file_system_of(folder: Path) -> str:
    """Return the type of a folder's file system, as `mount` shows it."""
    return mount.fstype if (mount := mount_above(folder)) else "of unknown type"


def method_on(file_system: str) -> str | None:
    """Choose how to measure cache hits, or return None if they cannot be measured.

    `kernel` uses the kernel's per-process I/O accounting, and `residency` uses mincore. `memory` is for a
    RAM disk, where every read is a hit.
    """
    if file_system in _IN_MEMORY:
        return "memory"
    if file_system in _ACCOUNTED and ReadCounter().available:
        return "kernel"
    return "residency" if file_system in _PAGE_CACHE_ONLY else None


def resident_share(paths: Iterable[Path]) -> float | None:
    """Estimate the cached fraction of these files from windows spread over each, without reading them.

    Return None if the kernel does not show it for any of them.
    """
    resident = total = 0.0
    for path in paths:
        with contextlib.suppress(OSError, ValueError), _open_to_inspect(path) as file:
            size = os.fstat(file.fileno()).st_size
            with mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ) as mapping:
                resident += size * _resident_pages(np.frombuffer(mapping, np.uint8).ctypes.data, size)
            total += size
    return resident / total if total else None


def _open_to_inspect(path: Path) -> BinaryIO:
    """Raise PermissionError if mincore would call every page cached, whatever the truth.

    Linux does that unless the user may write the file, or counts as its owner, which O_NOATIME tests.
    """
    flags = 0 if os.access(path, os.W_OK, effective_ids=True) else getattr(os, "O_NOATIME", 0)
    return os.fdopen(os.open(path, os.O_RDONLY | flags), "rb", buffering=0)


def _resident_pages(address: int, size: int) -> float:
    mincore, found = _libc().mincore, b""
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
