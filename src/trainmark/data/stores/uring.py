"""A queue of reads from files, on Linux's io_uring.

No binding on PyPI serves here. `liburing` holds the GIL while it waits and has no wheel for Arm. `caio` reads
into memory of its own, which is not aligned as O_DIRECT needs. So this makes the three system calls itself.
"""

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import platform
import struct
import sys
import threading
from time import perf_counter

import numpy as np

from trainmark.data.random_bytes import Array
from trainmark.data.stores.queues import Read

_SETUP, _ENTER, _REGISTER = 425, 426, 427
_MACHINES = ("x86_64", "aarch64", "ppc64le")
"""The numbers and the byte order above and below hold on these."""
_OPENAT, _READ = 18, 22
_AT_FDCWD = -100
_GETEVENTS = 1
_IOWQ_MAX_WORKERS = 19
_COMPLETE_ON_WAIT = 1 << 12 | 1 << 13
"""SINGLE_ISSUER and DEFER_TASKRUN, of Linux 6.1. Completions then do not interrupt the thread."""
_FAST_POLL = 1 << 5
"""A feature of Linux 5.7, by which time the operations above existed."""
_SQES_OFFSET = 0x10000000
_SQE, _SQE_BYTES = struct.Struct("<B3xiQQIIQ"), 64
"""The operation, the descriptor, the offset, the address, the length, the flags, and the caller's number."""
_SQE_FIELDS = np.dtype(
    {
        "names": ["operation", "fd", "offset", "address", "size", "tag"],
        "formats": ["u1", "i4", "u8", "u8", "u4", "u8"],
        "offsets": [0, 4, 8, 16, 24, 32],
        "itemsize": _SQE_BYTES,
    }
)
_CQE = struct.Struct("<Qi4x")
_MAX_READ_BYTES = 1 << 30

_address, _first_byte = ctypes.addressof, ctypes.c_char.from_buffer


@functools.cache
def why_unavailable() -> str | None:
    """Say why this host has no io_uring. Containers often forbid it."""
    if sys.platform != "linux" or platform.machine() not in _MACHINES:
        return "this system has none"
    try:
        Ring(1).close()
    except OSError as error:
        return str(error.strerror)
    return None


def reads(descriptors: Array, offsets: Array, addresses: Array, sizes: Array, first_tag: int) -> Array:
    """Prepare reads for `Ring.submit`, as a row of bytes for each. Their tags count up."""
    rows = np.zeros((len(offsets), _SQE_BYTES), np.uint8)
    fields = rows.view(_SQE_FIELDS)[:, 0]
    fields["operation"], fields["fd"], fields["offset"] = _READ, descriptors, offsets
    fields["address"], fields["size"] = addresses, sizes
    fields["tag"] = np.arange(first_tag, first_tag + len(rows))
    return rows


def _syscall(*arguments: int) -> int:
    if (returned := int(_libc().syscall(*arguments))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return returned


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall.argtypes, libc.syscall.restype = [ctypes.c_long] * 7, ctypes.c_long
    return libc


class Ring:
    """The submission and completion rings. At most `entries` operations may be unfinished."""

    def __init__(self, entries: int) -> None:
        params = (ctypes.c_uint32 * 30)()
        params[2] = _COMPLETE_ON_WAIT
        try:
            self._fd = _syscall(_SETUP, entries, _address(params), 0, 0, 0, 0)
        except OSError:
            params[2] = 0
            self._fd = _syscall(_SETUP, entries, _address(params), 0, 0, 0, 0)
        sq_entries, cq_entries, features = params[0], params[1], params[5]
        sq_tail, sq_array, cq_head, cq_tail, self._cqes = (params[at] for at in (11, 16, 20, 21, 25))
        if not features & _FAST_POLL:
            os.close(self._fd)
            raise OSError(errno.ENOSYS, "it needs Linux 5.7")
        size = max(sq_array + 4 * sq_entries, self._cqes + _CQE.size * cq_entries)
        self._rings = mmap.mmap(self._fd, size)
        self._sqes = mmap.mmap(self._fd, _SQE_BYTES * sq_entries, offset=_SQES_OFFSET)
        self._words = memoryview(self._rings).cast("I")
        for index in range(sq_entries):
            self._words[sq_array // 4 + index] = index
        self._sq_tail, self._cq_head, self._cq_tail = sq_tail // 4, cq_head // 4, cq_tail // 4
        self._sq_entries, self._cq_entries = sq_entries, cq_entries
        self._added = self._submitted = self._ended = 0
        self._fence = threading.Lock()
        self._fence.acquire()
        # A file system that cannot read asynchronously gets kernel threads, by default four for each CPU.
        workers = (ctypes.c_uint32 * 2)(entries, entries)
        _libc().syscall(_REGISTER, self._fd, _IOWQ_MAX_WORKERS, _address(workers), 2, 0, 0)

    def add(
        self, operation: int, fd: int, offset: int, address: int, size: int, flags: int, tag: int
    ) -> None:
        at = self._added % self._sq_entries * _SQE_BYTES
        _SQE.pack_into(self._sqes, at, operation, fd, offset, address, size, flags, tag)
        self._added += 1

    def submit(self, operations: Array) -> None:
        """Add prepared operations, and start them without waiting."""
        data, at = operations.tobytes(), self._added % self._sq_entries * _SQE_BYTES
        room = min(len(data), len(self._sqes) - at)
        self._sqes[at : at + room] = data[:room]
        self._sqes[: len(data) - room] = data[room:]
        self._added += len(operations)
        self._enter(0, 0)

    def wait(self) -> list[tuple[int, int]]:
        """Submit what was added, and wait for a completion. Return each one's tag and result."""
        words = self._words
        self._enter(1, _GETEVENTS)
        head, tail = words[self._cq_head], words[self._cq_tail]
        self._fence.release()  # these two order the reads of the tail and of the entries, as Arm needs
        self._fence.acquire()
        first, count = head % self._cq_entries, (tail - head) & 0xFFFFFFFF
        wrapped = max(0, first + count - self._cq_entries)
        ended = [*self._completions(first, count - wrapped), *self._completions(0, wrapped)]
        words[self._cq_head], self._ended = tail, self._ended + count
        return ended

    def close(self) -> None:
        """Wait for the unfinished operations first, since the kernel may still write to their buffers."""
        while self._ended < self._added:
            self.wait()
        self._words.release()
        self._rings.close()
        self._sqes.close()
        os.close(self._fd)

    def _enter(self, awaited: int, flags: int) -> None:
        self._words[self._sq_tail] = self._added & 0xFFFFFFFF
        with contextlib.suppress(InterruptedError, BlockingIOError):
            self._submitted += _syscall(_ENTER, self._fd, self._added - self._submitted, awaited, flags, 0, 0)

    def _completions(self, first: int, count: int) -> list[tuple[int, int]]:
        start = self._cqes + first * _CQE.size
        return list(_CQE.iter_unpack(self._rings[start : start + count * _CQE.size]))


class _File:
    __slots__ = ("fd", "name", "path", "size", "users", "waiting")

    def __init__(self, name: str, path: str) -> None:
        self.name, self.path = name, ctypes.create_string_buffer(os.fsencode(path))
        self.fd, self.size, self.users = -1, 0, 0
        self.waiting: list[Read] = []


class UringQueue:
    """Opens files and reads them through one ring. It keeps `max_idle` files open for later reads."""

    retries = 0

    def __init__(self, folder: str, flags: int, depth: int, max_idle: int) -> None:
        self._folder, self._flags, self._max_open = folder, flags | os.O_CLOEXEC, depth + max_idle
        self._ring = Ring(depth)
        self._files: dict[str, _File] = {}
        self._running: dict[int, tuple[_File, Read | None]] = {}
        """The operations in the kernel's hands by their tags. One without a read is opening its file."""
        self._unstarted: list[Read] = []
        self._tag = 0

    def submit(self, read: Read) -> None:
        self._unstarted.append(read)
        file = self._files.get(read.name) or self._open(read.name)
        file.users += 1
        if file.fd < 0:
            file.waiting.append(read)
        else:
            self._read(file, read)

    def wait(self) -> list[Read]:
        ended: list[Read] = []
        start, running = perf_counter(), self._running
        for each in self._unstarted:
            each.seconds = -start
        self._unstarted.clear()
        while not ended:
            completions, now = self._ring.wait(), perf_counter()
            for tag, returned in completions:
                file, read = running.pop(tag)
                if read is None:
                    ended += self._opened(file, returned)
                    continue
                if returned < 0:
                    read.error = OSError(-returned, os.strerror(-returned))
                elif returned:
                    read.got += returned
                    if read.got < len(read.view) and read.offset + read.got < file.size:
                        self._read(file, read)
                        continue
                file.users -= 1
                read.size = file.size
                read.seconds += now
                ended.append(read)
        return ended

    def close(self) -> None:
        while self._running:
            for tag, returned in self._ring.wait():
                file, read = self._running.pop(tag)
                file.fd = file.fd if read else returned
        for file in self._files.values():
            if file.fd >= 0:
                os.close(file.fd)
        self._ring.close()

    def _open(self, name: str) -> _File:
        if len(self._files) >= self._max_open:
            os.close(self._files.pop(next(each.name for each in self._files.values() if not each.users)).fd)
        file = self._files[name] = _File(name, f"{self._folder}/{name}")
        self._tag += 1
        self._running[self._tag] = file, None
        self._ring.add(_OPENAT, _AT_FDCWD, 0, _address(file.path), 0, self._flags, self._tag)
        return file

    def _opened(self, file: _File, returned: int) -> list[Read]:
        """Start the reads that waited for a file, or return them with its error."""
        waiting, file.waiting, file.fd = file.waiting, [], returned
        try:
            if returned < 0:
                raise OSError(-returned, os.strerror(-returned))
            file.size = os.lseek(file.fd, 0, os.SEEK_END)
        except OSError as error:
            del self._files[file.name]
            if returned >= 0:
                os.close(returned)
            for read in waiting:
                read.error = error
            return waiting
        for read in waiting:
            self._read(file, read)
        return []

    def _read(self, file: _File, read: Read) -> None:
        got, tag = read.got, self._tag + 1
        self._tag, self._running[tag] = tag, (file, read)
        size = min(len(read.view) - got, _MAX_READ_BYTES)
        self._ring.add(
            _READ, file.fd, read.offset + got, _address(_first_byte(read.view)) + got, size, 0, tag
        )
