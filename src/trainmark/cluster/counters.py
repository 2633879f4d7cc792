"""The kernel's counters for a rank with its workers, and for the host's CPUs and disks."""

import contextlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil

from trainmark.cluster import host

_INTERVAL_S = 1.0
_CPU_PARTS = ("user", "nice", "system", "iowait", "steal", "idle")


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
    ours = [cpus[index] for index in host.usable_cpus() if index < len(cpus)]
    return sum(cpu.user + cpu.nice + getattr(cpu, "steal", 0.0) for cpu in ours)


class Monitor:
    """Samples the CPUs and disks each second while it is entered, and once more at the end."""

    def __init__(self, devices: Sequence[str]) -> None:
        self.series: dict[tuple[str, str, str], list[float]] = defaultdict(list)
        """By name, unit and device. The device is empty for the CPUs and for `sample_time`."""
        known = psutil.disk_io_counters(perdisk=True) or {}
        asked = [device.removeprefix("/dev/") for device in devices]
        self.missing = [device for device in asked if device not in known]
        self._devices = (
            [device for device in asked if device in known] if asked else list(filter(_is_disk, known))
        )
        self._keeps_idle = bool(asked)
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "Monitor":
        self.started, self._start = time.time(), time.monotonic()
        self._last = self._read()
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()
        used = {device for (_, _, device), values in self.series.items() if self._keeps_idle or any(values)}
        self.series = {key: values for key, values in self.series.items() if key[2] in used}

    def _run(self) -> None:
        while not self._stop.wait(_INTERVAL_S - (time.monotonic() - self._start) % _INTERVAL_S):
            self._sample()
        self._sample()

    @staticmethod
    def _read() -> tuple[float, Any, dict[str, Any]]:
        return time.monotonic(), psutil.cpu_times(), psutil.disk_io_counters(perdisk=True) or {}

    def _sample(self) -> None:
        (then, old_cpu, old_disks), self._last = self._last, self._read()
        now, cpu, disks = self._last
        span_s = now - then
        self.series["sample_time", "seconds", ""].append(now - self._start)
        spent = {
            part: max(0.0, getattr(cpu, part, 0.0) - getattr(old_cpu, part, 0.0)) for part in cpu._fields
        }
        spent["system"] += spent.get("irq", 0.0) + spent.get("softirq", 0.0)
        whole = sum(spent.get(part, 0.0) for part in _CPU_PARTS) or 1.0
        for part in _CPU_PARTS:
            self.series[f"cpu_{part}", "fraction", ""].append(spent.get(part, 0.0) / whole)
        for device in self._devices:
            new, old = disks.get(device), old_disks.get(device)
            queued_s = 0.0
            for way in ("read", "write"):
                size, count, waited_ms = (
                    getattr(new, f"{way}_{what}") - getattr(old, f"{way}_{what}") if new and old else 0
                    for what in ("bytes", "count", "time")
                )
                self.series[f"disk_{way}_bandwidth", "bytes/s", device].append(size / span_s)
                self.series[f"disk_{way}_rate", "requests/s", device].append(count / span_s)
                self.series[f"disk_{way}_wait", "seconds", device].append(waited_ms / 1e3 / (count or 1))
                queued_s += waited_ms / 1e3
            self.series["disk_queue_length", "count", device].append(queued_s / span_s)


def _is_disk(device: str) -> bool:
    """As opposed to a partition, whose traffic its disk counts too."""
    return not psutil.LINUX or os.path.exists(f"/sys/block/{device.replace('/', '!')}")  # noqa: PTH110
