"""The sampled counters, laid out as `iostat -o JSON` lays them out."""

import platform
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import psutil

from trainmark.compat.dlio.summary import MB

TIME_FORMAT = "%m/%d/%y %H:%M:%S"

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


def iostat(series: Mapping[tuple[str, str, str], list[float]], started: float) -> dict[str, Any]:
    values = {(name, device): each for (name, _, device), each in series.items()}
    devices = sorted({device for _, device in values if device})
    statistics = [
        {
            "timestamp": f"{datetime.fromtimestamp(started + offset_s):{TIME_FORMAT}}",
            "avg-cpu": {part: round(100 * values[f"cpu_{part}", ""][index], 2) for part in _CPU},
            "disk": [
                {"disk_device": device}
                | {key: round(values[name, device][index] * scale, 2) for key, (name, scale) in _DISK.items()}
                for device in devices
            ],
        }
        for index, offset_s in enumerate(values["sample_time", ""])
    ]
    system = platform.uname()
    host = {
        "nodename": system.node,
        "sysname": system.system,
        "release": system.release,
        "machine": system.machine,
        "number-of-cpus": psutil.cpu_count(),
        "date": f"{datetime.fromtimestamp(started):%m/%d/%y}",
        "statistics": statistics,
    }
    return {"sysstat": {"hosts": [host]}}
