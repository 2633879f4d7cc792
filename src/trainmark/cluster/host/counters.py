"""Read the kernel's counters for a rank with its workers, and for the host's CPUs."""

import contextlib
import time
from collections.abc import Collection
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    cpu_s: float
    user_s: float
    fetched_bytes: float
    """The bytes that were read from storage, as opposed to the page cache."""


def _workers_usage() -> Usage:
    """Return the total usage of this process's descendants. Finding them takes milliseconds."""
    usages = [Usage(0.0, 0.0, 0)]
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            usages.append(_usage(process))
    return Usage(*map(sum, zip(*usages, strict=True)))


def _usage(process: psutil.Process) -> Usage:
    """Return the usage of one process, with the children that it has reaped."""
    times = process.cpu_times()
    return Usage(
        _precise_cpu_s(process.pid, times.user + times.system) + times.children_user + times.children_system,
        times.user + times.children_user,
        process.io_counters().read_bytes if hasattr(process, "io_counters") else 0,
    )


class UsageMeter:
    """Measures what this process and its loader workers use from now on."""

    def __init__(self) -> None:
        self._own = psutil.Process()
        self._start = _workers_usage(), _usage(self._own)

    def read(self) -> Usage:
        own, workers = _usage(self._own), _workers_usage()
        fields = zip(own, workers, *self._start, strict=True)
        return Usage(*(max(0, mine + theirs - sum(at_start)) for mine, theirs, *at_start in fields))


def _precise_cpu_s(pid: int, in_ticks: float) -> float:
    """Read the process's CPU clock on Linux, which is finer than the counters' 10 ms ticks."""
    try:  # the clock's id is what clock_getcpuclockid(pid) would give
        return time.clock_gettime(~pid << 3 | 2) if psutil.LINUX else in_ticks
    except OSError:
        return in_ticks


def fetched_bytes() -> float:
    """Return the bytes that this process has read from storage, as opposed to the page cache."""
    return _usage(psutil.Process()).fetched_bytes


def host_cpu_s(indexes: Collection[int]) -> tuple[float, float]:
    """Return the user time and the system time of these CPUs. Time stolen by a hypervisor counts as user."""
    cpus = psutil.cpu_times(percpu=True)
    ours = [cpus[index] for index in indexes if index < len(cpus)]
    user_s = sum(cpu.user + cpu.nice + getattr(cpu, "steal", 0.0) for cpu in ours)
    return user_s, sum(cpu.system for cpu in ours)
