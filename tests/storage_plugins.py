"""Stores with a planted slow stretch and a planted bandwidth limit."""

import os
import re
import threading
import time
from pathlib import Path

from io_plugins import Slow

ENTRY_POINTS = """\
[trainmark.stores]
stalling = storage_plugins:Stalling
limited = storage_plugins:Limited
"""
LIMIT_BYTES_PER_S = 400_000
LATENCY_S = 0.02


class _Delayed:
    def __init__(self, data, wait):
        self.size, self._data, self._wait = len(data), data, wait

    def read_into(self, offset, view):
        piece = self._data[offset : offset + len(view)]
        if piece and "RANK" in os.environ:
            self._wait(len(piece))
        view[: len(piece)] = piece
        return len(piece)

    def close(self):
        pass


class Stalling(Slow):
    """A read takes 5 ms, and in files 40 to 44 it takes 100 ms. Each of those logs when it began."""

    def open(self, name):
        number = re.search(r"_(\d+)_of_", name)
        is_slow = number and 40 <= int(number[1]) < 45

        def wait(_):
            with Path("reads").open("a") as log:
                log.write(f"{time.monotonic()} {int(bool(is_slow))}\n")
            time.sleep(0.1 if is_slow else 0.005)

        return _Delayed(Path(self.where(name)).read_bytes(), wait)


class Limited(Slow):
    """A read takes LATENCY_S or more, and the reads of one process share LIMIT_BYTES_PER_S."""

    _lock, _free_at = threading.Lock(), 0.0

    def open(self, name):
        return _Delayed(Path(self.where(name)).read_bytes(), self._wait)

    @classmethod
    def _wait(cls, size_bytes):
        with cls._lock:
            now = time.monotonic()
            cls._free_at = done = max(now, cls._free_at) + size_bytes / LIMIT_BYTES_PER_S
        time.sleep(max(LATENCY_S, done - now))


def install(folder, monkeypatch):
    (info := folder / "site" / "storage_plugins-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: storage-plugins\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(info.parent)
