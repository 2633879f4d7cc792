"""Everything that differs between a GPU and a CPU: synchronizing, timing, and reading its memory."""

import contextlib
import gc
import itertools
import os
import re
import resource
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import psutil
import torch

from trainmark.core.allocator import keep_freed_tensors, return_freed_memory

_RESET_PEAK = "5"


def synchronize(device: torch.device) -> None:
    """Wait until the device has finished its queued work."""
    if device.type == "cuda":
        # CUDA's own wait spins without yielding, which starves NCCL's proxy thread if the rank has one CPU.
        stream = torch.cuda.current_stream(device)
        while not stream.query():
            os.sched_yield()
        torch.cuda.synchronize(device)  # the other streams, which seldom have work left


class Stopwatch:
    """Times the device's work from now to each mark, without waiting for the device in between."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._times: list[float] = []
        self._events: list[torch.cuda.Event] = []
        self.mark()

    def mark(self) -> None:
        if self._stream is not None:
            self._events.append(torch.cuda.Event(enable_timing=True))
            self._events[-1].record(self._stream)
        else:
            self._times.append(time.perf_counter())

    def spans_s(self) -> list[float]:
        synchronize(self._device)
        if self._events:
            return [start.elapsed_time(end) / 1e3 for start, end in itertools.pairwise(self._events)]
        return [end - start for start, end in itertools.pairwise(self._times)]


@contextlib.contextmanager
def own_random_numbers(device: torch.device, keys: Sequence[int] = ()) -> Iterator[None]:
    """Seed torch's generators from `keys` inside the block, and restore their states after it."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    seed = int(np.random.SeedSequence(list(keys)).generate_state(1)[0])
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator, and CUDA outside torch's allocator, raise a plain RuntimeError.
    texts = ("DefaultCPUAllocator", "std::bad_alloc", "CUDA error: out of memory", "STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(t in str(error) for t in texts)


def memory_held_bytes(device: torch.device) -> int:
    """Return the memory that all processes hold on the GPU, or on a CPU this process's resident size."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return psutil.Process().memory_info().rss


def memory_in_use_bytes(device: torch.device) -> int:
    """Like `memory_held_bytes`, but on a CPU leave out freed memory and mapped files."""
    if device.type == "cuda":
        return memory_held_bytes(device)
    return_freed_memory()
    return memory_held_bytes(device) - _mapped_file_bytes()


def _mapped_file_bytes() -> int:
    """Return how much of the resident memory is the page cache's, or 0 if the system does not tell.

    It is mostly torch's code. How much of that Linux maps depends on how the libraries came into the cache.
    """
    with contextlib.suppress(OSError):
        if found := re.search(rb"^RssFile:\s*(\d+) kB", Path("/proc/self/status").read_bytes(), re.MULTILINE):
            return 1024 * int(found[1])
    return 0


def allocator_bytes(device: torch.device) -> int:
    """Return the memory that torch's allocator holds on a GPU for this process, or 0 on a CPU."""
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


class PeakMeter:
    """Measures a rank's peak memory in training. Create it before the model, so that the model counts."""

    def __init__(self, device: torch.device, *, growth_only: bool = True) -> None:
        self._device = device
        keep_freed_tensors(False)
        self._start_bytes = memory_in_use_bytes(device) if growth_only and device.type != "cuda" else 0
        self._max_bytes = self._max_file_bytes = 0
        self._kernel_keeps_peak = False

    def begin_training(self) -> None:
        """Reset the peak. A user's model may be whole on each rank at first, which would hide the rest."""
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            keep_freed_tensors(False)
            return_freed_memory()
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_text(_RESET_PEAK)
                self._kernel_keeps_peak = True

    def sample(self) -> None:
        """Sample the memory. A GPU's allocator and Linux keep the peak; elsewhere only samples find it."""
        self._max_bytes = max(self._max_bytes, memory_in_use_bytes(self._device))
        if self._kernel_keeps_peak:
            # The kernel's peak includes mapped files. More are mapped as new code runs, so subtract them now.
            rss_bytes = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            self._max_file_bytes = max(self._max_file_bytes, _mapped_file_bytes())
            self._max_bytes = max(self._max_bytes, rss_bytes - self._max_file_bytes)

    def now_bytes(self) -> int:
        return memory_in_use_bytes(self._device) - self._start_bytes

    def peak_bytes(self) -> int:
        """Return the peak up to the last sample."""
        return self._max_bytes - self._start_bytes

    def allocator_peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated(self._device) if self._device.type == "cuda" else None
