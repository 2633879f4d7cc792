"""Tuning the C library's allocator for a rank that moves much data."""

import contextlib
import ctypes
import sys

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """glibc hands a freed record's pages back to the kernel, and faulting them in again costs more than
    reading the next record. Blocks above 32 MiB still go back."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):
            for option, size in (
                (_M_MMAP_THRESHOLD, 32 << 20),
                (_M_TRIM_THRESHOLD, 256 << 20),
                (_M_TOP_PAD, 64 << 20),
            ):
                ctypes.CDLL(None).mallopt(option, size)
