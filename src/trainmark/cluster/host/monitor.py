"""Sample a host's CPUs, memory, network, disks and GPUs."""

import contextlib
import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence

import psutil

from trainmark.analysis.hosts import Readings, Sample
from trainmark.cluster.host import nvml

_INTERVAL_S = 1.0
_CPU_PARTS = ("user", "nice", "system", "iowait", "steal", "idle")
_DISK_FIELDS = tuple(f"{way}_{what}" for way in ("read", "write") for what in ("bytes", "count", "time"))
_CLOCK = ("clock", "")

Totals = dict[tuple[str, str], float]
"""The kernel's running counts, or their increase, by the name of the count and the device."""


class Monitor:
    """Samples each second from its creation, and once more when it is stopped.

    `disks` names the disks to sample. An empty list means all that are in use, and None means none.
    """

    def __init__(self, disks: Sequence[str] | None, uuids: Collection[str]) -> None:
        self._with_disks = disks is not None
        started, totals = time.time(), read_totals(with_disks=self._with_disks)
        known, interfaces = _devices(totals, "read_bytes"), _devices(totals, "receive")
        asked = [device.removeprefix("/dev/") for device in disks or ()]
        self._asked = [device for device in asked if device in known]
        self._devices = {"", *interfaces, *(self._asked if asked else filter(_is_disk, known))}
        missing = [device for device in asked if device not in known]
        self._readings = Readings(started, missing, has_interfaces=bool(interfaces), has_gpus=bool(uuids))
        self._gpus = nvml.Sensors(uuids) if uuids else None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._last = {key: value for key, value in totals.items() if key[1] in self._devices}
        self._start, self._cpus_tick = totals[_CLOCK], False
        self._thread.start()

    def stop(self) -> Readings:
        self._stop.set()
        self._thread.join()
        if self._gpus:
            self._readings.notes += self._gpus.close()
        series = self._readings.series
        used = {device for (_, _, device), values in series.items() if any(values)} | {*self._asked}
        used |= {device for name, _, device in series if name.startswith("gpu_")}
        self._readings.series = {key: values for key, values in series.items() if key[2] in used}
        return self._readings

    def _run(self) -> None:
        while not self._stop.wait(_INTERVAL_S - (time.monotonic() - self._start) % _INTERVAL_S):
            self._sample()
        self._sample()

    def _sample(self) -> None:
        totals = read_totals(with_disks=self._with_disks)
        now = {key: totals.get(key, value) for key, value in self._last.items()}  # a device may have gone
        grown = increase(now, self._last)
        # Within one tick of the CPUs' counters nothing is known, so the next sample takes in that time.
        if not _cpu_s(grown) and self._cpus_tick:
            return
        self._cpus_tick = bool(_cpu_s(grown))
        self._last, memory = now, psutil.virtual_memory()
        for name, unit, device, value in (
            Sample("sample_time", "seconds", "", now[_CLOCK] - self._start),
            *rates(grown),
            Sample("memory_used", "bytes", "", memory.total - memory.available),
            *(self._gpus.read() if self._gpus else ()),
        ):
            self._readings.series.setdefault((name, unit, device), []).append(value)


def read_totals(*, with_disks: bool) -> Totals:
    """Read the counts of the CPUs, the interfaces and the disks. A sandbox may hide the last two."""
    cpu = psutil.cpu_times()._asdict()
    cpu["system"] += cpu.get("irq", 0.0) + cpu.get("softirq", 0.0)
    totals = {_CLOCK: time.monotonic()} | {(part, ""): cpu.get(part, 0.0) for part in _CPU_PARTS}
    with contextlib.suppress(OSError):
        for name, net in psutil.net_io_counters(pernic=True).items():
            totals |= {("receive", name): net.bytes_recv, ("send", name): net.bytes_sent}
    with contextlib.suppress(OSError, NotImplementedError):
        for name, disk in (psutil.disk_io_counters(perdisk=True) or {}).items() if with_disks else ():
            totals |= {(field, name): getattr(disk, field) for field in _DISK_FIELDS}
    return totals


def increase(new: Totals, old: Totals) -> Totals:
    return {key: max(0.0, value - old[key]) for key, value in new.items() if key in old}


def rates(grown: Totals) -> Iterator[Sample]:
    """Turn the increase over some time into shares and rates. The CPUs have none within one tick."""
    span_s = grown[_CLOCK]
    if cpu_s := _cpu_s(grown):
        yield from (Sample(f"cpu_{part}", "fraction", "", grown[part, ""] / cpu_s) for part in _CPU_PARTS)
    for name in _devices(grown, "receive"):
        for way in ("receive", "send"):
            yield Sample(f"network_{way}_bandwidth", "bytes/s", name, grown[way, name] / span_s)
    for device in _devices(grown, "read_bytes"):
        queued_s = 0.0
        for way in ("read", "write"):
            size, count, waited_ms = (grown[f"{way}_{what}", device] for what in ("bytes", "count", "time"))
            yield Sample(f"disk_{way}_bandwidth", "bytes/s", device, size / span_s)
            yield Sample(f"disk_{way}_rate", "requests/s", device, count / span_s)
            yield Sample(f"disk_{way}_wait", "seconds", device, waited_ms / 1e3 / (count or 1))
            queued_s += waited_ms / 1e3
        yield Sample("disk_queue_length", "count", device, queued_s / span_s)


def _cpu_s(grown: Totals) -> float:
    return sum(grown[part, ""] for part in _CPU_PARTS)


def _devices(totals: Totals, count: str) -> list[str]:
    return [device for name, device in totals if name == count]


def _is_disk(device: str) -> bool:
    """Return False for a partition, whose traffic is counted for its disk too."""
    return not psutil.LINUX or os.path.exists(f"/sys/block/{device.replace('/', '!')}")  # noqa: PTH110
