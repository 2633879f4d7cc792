"""Lay out the sampled disk and CPU counters as `iostat -o JSON` does."""

import platform
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import psutil

from trainmark.analysis.hosts import Readings
from trainmark.compat.dlio.summary import MB

_CPU = ("user", "nice", "system", "iowait", "steal", "idle")
_DISK = {
    "r/s": ("disk_read_rate", 1),
    "w/s": ("disk_write_rate", 1),
    "rMB/s": ("disk_read_bandwidth", 1 / MB),
    "wMB/s": ("disk_write_bandwidth", 1 / MB),
    "r_await": ("disk_read_wait", 1000),
    "w_await": ("disk_write_wait", 1000),
    "aqu-sz": ("disk_queue_length", 1),
}


def describe_system() -> dict[str, object]:
    """Describe the host on which this is called, in iostat's keys."""
    system = platform.uname()
    return {
        "sysname": system.system,
        "release": system.release,
        "machine": system.machine,
        "number-of-cpus": psutil.cpu_count(),
    }


def iostat(by_host: Mapping[str, Readings], systems: Mapping[str, dict[str, object]]) -> dict[str, Any]:
    return {"sysstat": {"hosts": [_host(name, each, systems[name]) for name, each in by_host.items()]}}


def _host(name: str, readings: Readings, system: dict[str, object]) -> dict[str, Any]:
    values = {(counter, device): each for (counter, _, device), each in readings.series.items()}
    devices, started = sorted(readings.of("disk_queue_length")), readings.started
    statistics = [
        {
            "timestamp": f"{datetime.fromtimestamp(started + offset_s):%m/%d/%y %H:%M:%S}",
            "avg-cpu": {part: round(100 * values[f"cpu_{part}", ""][index], 2) for part in _CPU},
            "disk": [
                {"disk_device": device}
                | {key: round(values[name, device][index] * scale, 2) for key, (name, scale) in _DISK.items()}
                for device in devices
            ],
        }
        for index, offset_s in enumerate(values["sample_time", ""])
    ]
    date = f"{datetime.fromtimestamp(started):%m/%d/%y}"
    return {"nodename": name, **system, "date": date, "statistics": statistics}
