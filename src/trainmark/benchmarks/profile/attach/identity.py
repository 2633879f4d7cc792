"""Which rank a process is, and what it runs on."""

from __future__ import annotations

import os
import platform
import socket
from typing import Any

import torch

_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)


def from_launcher() -> tuple[int, int]:
    """The rank and the world size of a process that has no process group to ask."""
    for names in _LAUNCHERS:
        rank, size = (os.environ.get(name, "") for name in names)
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            return int(rank), int(size)
    return 0, 1


def describe(rank: int, size: int, backend: str) -> dict[str, Any]:
    return {
        "rank": rank,
        "size": size,
        "backend": backend,
        "host": socket.gethostname(),
        "node": os.environ.get("SLURMD_NODENAME"),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "versions": {"python": platform.python_version(), "torch": str(torch.__version__)},
    }


def describe_device(device: torch.device | None) -> dict[str, Any]:
    if device is None or device.type != "cuda":
        return {"device": device.type if device else "cpu"}
    found = torch.cuda.get_device_properties(device)
    return {
        "device": "cuda",
        "gpu": {"index": device.index or 0, "name": found.name, "memory_bytes": found.total_memory},
    }
