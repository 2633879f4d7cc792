"""Everything that differs between a GPU and a CPU: waiting for it, and reading its memory."""

import contextlib
import ctypes
import gc
import resource
from pathlib import Path

import psutil
import torch

_M_MMAP_THRESHOLD = -3
_RESET_PEAK = "5"


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished what it was given."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def memory_in_use_bytes(device: torch.device) -> int:
    """On a GPU, what all processes hold on it. On a CPU, what this process has resident and has not freed."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    _return_freed_memory()
    return psutil.Process().memory_info().rss


def _return_freed_memory() -> None:
    with contextlib.suppress(AttributeError):  # only glibc has it
        ctypes.CDLL(None).malloc_trim(0)


class PeakMeter:
    """A rank's peak memory in training. Make it before the model, so that the model counts."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # Left alone, glibc keeps freed tensors resident or not by chance, which would pass for imbalance.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 128 * 1024)
        self._start_bytes = 0 if device.type == "cuda" else memory_in_use_bytes(device)
        self._most_bytes = 0
        self._kernel_keeps_peak = False

    def begin_training(self) -> None:
        """Forget what building took. FSDP builds the whole model on every rank, which would hide the rest."""
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            _return_freed_memory()
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
                self._kernel_keeps_peak = True

    def sample(self) -> None:
        """A GPU's allocator keeps what it took, and Linux keeps a peak. Elsewhere only the samples count."""
        self._most_bytes = max(self._most_bytes, memory_in_use_bytes(self._device))

    def peak_bytes(self) -> int:
        kept_bytes = (
            1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if self._kernel_keeps_peak else 0
        )
        return max(self._most_bytes, kept_bytes) - self._start_bytes

    def allocator_peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else None
