"""Everything that differs between a GPU and a CPU: waiting for it, and reading its memory."""

import contextlib
import ctypes
import resource
import sys

import psutil
import torch

_M_MMAP_THRESHOLD = -3


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def memory_in_use_bytes(device: torch.device) -> int:
    """On a GPU, what all processes hold on it. On a CPU, what this process has resident and has not freed."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)
    return psutil.Process().memory_info().rss


class PeakMeter:
    """A rank's peak memory from now on. Use it once in a new process, as a resident peak cannot be reset."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Left alone, glibc keeps freed tensors resident or not by chance, which would pass for imbalance.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
        self._start_bytes = memory_in_use_bytes(device)
        self._most_bytes = 0

    def sample(self) -> None:
        """Call it after each step. A GPU's allocator keeps what it took, so a step's peak is still in use."""
        self._most_bytes = max(self._most_bytes, memory_in_use_bytes(self._device))

    def peak_bytes(self) -> int:
        if self._device.type == "cuda":
            return self._most_bytes
        unit_bytes = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes - self._start_bytes

    def allocator_peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else None
