"""Append to a file with O_DIRECT, several aligned blocks at a time."""

import ctypes
import errno
import fcntl
import io
import os
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np

from trainmark.data.aligned import PAGE_BYTES, aligned_array
from trainmark.data.random_bytes import Array

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

_BLOCK_BYTES = 4 << 20
_WRITES_AT_ONCE = 16


class DirectWriter(io.RawIOBase):
    """Writes to an open, empty file of about `size_bytes`. The file is complete only after `finish`."""

    def __init__(self, fd: int, size_bytes: int) -> None:
        self._fd, self._size, self._used = fd, 0, 0
        self._pool = ThreadPoolExecutor(_WRITES_AT_ONCE)
        self._in_flight: deque[Future[Array]] = deque()
        self._block = aligned_array(_BLOCK_BYTES)
        fcntl.fcntl(fd, fcntl.F_SETFL, fcntl.fcntl(fd, fcntl.F_GETFL) | os.O_DIRECT)
        # Local file systems run one write at a time while they must allocate. Not `os.posix_fallocate`, which
        # writes to every block on a file system that cannot allocate ahead.
        ctypes.CDLL(None).fallocate(fd, 0, ctypes.c_int64(0), ctypes.c_int64(size_bytes))

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: "ReadableBuffer", /) -> int:
        rest = whole = np.frombuffer(memoryview(data), np.uint8)
        while len(rest):
            size = min(len(rest), _BLOCK_BYTES - self._used)
            self._block[self._used : self._used + size] = rest[:size]
            self._used, self._size, rest = self._used + size, self._size + size, rest[size:]
            if self._used == _BLOCK_BYTES:
                self._send()
                is_full = len(self._in_flight) > _WRITES_AT_ONCE
                self._block = self._in_flight.popleft().result() if is_full else aligned_array(_BLOCK_BYTES)
        return len(whole)

    def finish(self) -> None:
        """The last block is written up to a whole page, and the file is then cut to its size."""
        self._block[self._used : self._used + -self._used % PAGE_BYTES] = 0
        self._send()
        while self._in_flight:
            self._in_flight.popleft().result()
        os.ftruncate(self._fd, self._size)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        super().close()

    def _send(self) -> None:
        size = self._used + -self._used % PAGE_BYTES
        self._in_flight.append(self._pool.submit(self._write, self._block, size, self._size - self._used))
        self._used = 0

    def _write(self, block: Array, size: int, offset: int) -> Array:
        done = 0
        while done < size:
            if (
                not (written := os.pwrite(self._fd, block[done:size].data, offset + done))
                or written % PAGE_BYTES
            ):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            done += written
        return block
