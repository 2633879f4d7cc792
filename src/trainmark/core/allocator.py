"""Telling glibc's allocator what to do with freed memory. With another C library, these do nothing."""

import contextlib
import ctypes

_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def keep_freed_records() -> None:
    """glibc hands a freed record's pages back to the kernel, and faulting them in again costs more than
    reading the next record. Blocks above 32 MiB still go back."""
    _call("mallopt", _M_MMAP_THRESHOLD, 32 << 20)
    _call("mallopt", _M_TRIM_THRESHOLD, 256 << 20)
    _call("mallopt", _M_TOP_PAD, 64 << 20)


def keep_freed_tensors(keep: bool) -> None:
    """Left alone, glibc keeps freed tensors resident or not by chance, which would pass for imbalance.

    Its own tuning cannot be turned on again, so `keep` sets the limits at which that tuning ends.
    """
    limit_bytes = 32 << 20 if keep else 128 << 10
    _call("mallopt", _M_MMAP_THRESHOLD, limit_bytes)
    _call("mallopt", _M_TRIM_THRESHOLD, 2 * limit_bytes)


def return_freed_memory() -> None:
    _call("malloc_trim", 0)


def _call(function: str, *args: int) -> None:
    with contextlib.suppress(AttributeError):
        getattr(ctypes.CDLL(None), function)(*args)
