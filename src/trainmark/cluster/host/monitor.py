"""Sample a host's CPUs, memory, network, disks and GPUs."""

import os
import threading
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import psutil

from trainmark.analysis.hosts import Readings, Sample
from trainmark.cluster.host import nvml

_INTERVAL_S = 1.0
_CPU_PARTS = ("user", "nice", "system", "iowait", "steal", "idle")


class Monitor:
    """Samples each second from its creation, and once more when it is stopped.

    `disks` names the disks to sample. An empty list means all that are in use, and None means none.
    """

    def __init__(self, disks: Sequence[str] | None, uuids: Collection[str]) -> None:
        self._with_disks = disks is not None
        known = self._disk_counters()
        asked = [device.removeprefix("/dev/") for device in disks or ()]
        self._asked = [device for device in asked if device in known]
        self._disks = self._asked if asked else list(filter(_is_disk, known))
        self._readings = Readings(time.time(), [device for device in asked if device not in known])
        self._interfaces = list(psutil.net_io_counters(pernic=True))
        self._gpus = nvml.Sensors(uuids) if uuids else None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._start, self._last = time.monotonic(), self._read()
        self._thread.start()

    def stop(self) -> Readings:
        self._stop.set()
        self._thread.join()
        if self._gpus:
            self._readings.notes += self._gpus.close()
        series = self._readings.series
        used = {device for (_, _, device), values in series.items() if any(values)} | {*self._asked}
        self._readings.series = {key: values for key, values in series.items() if key[2] in used}
        return self._readings

    def _run(self) -> None:
        while not self._stop.wait(_INTERVAL_S - (time.monotonic() - self._start) % _INTERVAL_S):
            self._sample()
        self._sample()

    def _disk_counters(self) -> dict[str, Any]:
        return (psutil.disk_io_counters(perdisk=True) or {}) if self._with_disks else {}

    def _read(self) -> tuple[float, Any, dict[str, Any], dict[str, Any]]:
        now, cpu, nets = time.monotonic(), psutil.cpu_times(), psutil.net_io_counters(pernic=True)
        return now, cpu, nets, self._disk_counters()

    def _sample(self) -> None:
        (then, old_cpu, old_nets, old_disks), self._last = self._last, self._read()
        now, cpu, nets, disks = self._last
        memory = psutil.virtual_memory()
        samples = [
            Sample("sample_time", "seconds", "", now - self._start),
            *_cpu(cpu, old_cpu),
            Sample("memory_used", "bytes", "", memory.total - memory.available),
            *(self._gpus.read() if self._gpus else ()),
        ]
        for name in self._interfaces:
            for direction, field in (("receive", "bytes_recv"), ("send", "bytes_sent")):
                bandwidth = _increase(nets.get(name), old_nets.get(name), field) / (now - then)
                samples.append(Sample(f"network_{direction}_bandwidth", "bytes/s", name, bandwidth))
        for device in self._disks:
            samples += _disk(device, disks.get(device), old_disks.get(device), now - then)
        for name, unit, device, value in samples:
            self._readings.series.setdefault((name, unit, device), []).append(value)


def _increase(new: Any, old: Any, field: str) -> float:
    return max(0.0, getattr(new, field, 0.0) - getattr(old, field, 0.0)) if new and old else 0.0


def _cpu(new: Any, old: Any) -> Iterator[Sample]:
    spent = {part: _increase(new, old, part) for part in _CPU_PARTS}
    spent["system"] += _increase(new, old, "irq") + _increase(new, old, "softirq")
    if not any(spent.values()):  # the span was shorter than the counters' tick
        spent["idle"] = 1.0
    for part, spent_s in spent.items():
        yield Sample(f"cpu_{part}", "fraction", "", spent_s / sum(spent.values()))


def _disk(device: str, new: Any, old: Any, span_s: float) -> Iterator[Sample]:
    queued_s = 0.0
    for direction in ("read", "write"):
        fields = (f"{direction}_{what}" for what in ("bytes", "count", "time"))
        size, count, waited_ms = (_increase(new, old, field) for field in fields)
        yield Sample(f"disk_{direction}_bandwidth", "bytes/s", device, size / span_s)
        yield Sample(f"disk_{direction}_rate", "requests/s", device, count / span_s)
        yield Sample(f"disk_{direction}_wait", "seconds", device, waited_ms / 1e3 / (count or 1))
        queued_s += waited_ms / 1e3
    yield Sample("disk_queue_length", "count", device, queued_s / span_s)


def _is_disk(device: str) -> bool:
    """Return False for a partition, whose traffic is counted for its disk too."""
    return not psutil.LINUX or os.path.exists(f"/sys/block/{device.replace('/', '!')}")  # noqa: PTH110
