"""The kernel's counters for a rank with its workers, and for the host's CPUs."""

import contextlib
import time
from typing import NamedTuple

import psutil

from trainmark.cluster.host import facts


class Usage(NamedTuple):
    cpu_s: float
    user_s: float
    fetched_bytes: float
    """From storage, as opposed to the page cache."""


def _workers_usage() -> Usage:
    """Of all that descend from this process. Finding them takes milliseconds."""
    usages = [Usage(0.0, 0.0, 0)]
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            usages.append(_usage(process))
    return Usage(*map(sum, zip(*usages, strict=True)))


def _usage(process: psutil.Process) -> Usage:
    """Of one process, with the children that it has reaped."""
    times = process.cpu_times()
    return Usage(
        _precise_cpu_s(process.pid, times.user + times.system) + times.children_user + times.children_system,
        times.user + times.children_user,
        process.io_counters().read_bytes if hasattr(process, "io_counters") else 0,
    )


class UsageMeter:
    """What this process and its workers use from now on."""

    def __init__(self) -> None:
        self._own = psutil.Process()
        self._start = _workers_usage(), _usage(self._own)

    def read(self) -> Usage:
        own, workers = _usage(self._own), _workers_usage()
        parts = zip(own, workers, *self._start, strict=True)
        return Usage(*(max(0, a + b - c - d) for a, b, c, d in parts))


def _precise_cpu_s(pid: int, in_ticks: float) -> float:
    """Linux has a clock for each process, which is finer than its counters' hundredths of a second."""
    try:
        return time.clock_gettime(~pid << 3 | 2) if psutil.LINUX else in_ticks
    except OSError:
        return in_ticks


def fetched_bytes() -> float:
    """By this process, from storage as opposed to the page cache."""
    return _usage(psutil.Process()).fetched_bytes


def host_user_s() -> float:
    """On our CPUs. System time is left out, since much of it is the kernel's work on our reads."""
    cpus = psutil.cpu_times(percpu=True)
    ours = [cpus[index] for index in facts.usable_cpus() if index < len(cpus)]
    return sum(cpu.user + cpu.nice + getattr(cpu, "steal", 0.0) for cpu in ours)
