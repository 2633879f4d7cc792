"""Facts about this host."""

import contextlib
import math
import os
import platform
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from trainmark.core import open_files
from trainmark.core.errors import RunError, UsageError
from trainmark.core.result import Host
from trainmark.core.stalls import Deadline, StalledError
from trainmark.core.units import plural

SHARE_GPUS = "TRAINMARK_SHARE_GPUS"

_CGROUPS = Path("/sys/fs/cgroup")
_INFINIBAND = Path("/sys/class/infiniband")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd")
_DRIVER_TIMEOUT_S = 60.0  # without persistence mode, the driver takes seconds for each GPU


def usable_cpus() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def quota_cores() -> float:
    """Return the cgroup's CPU quota in cores, or infinity if there is none."""
    return min((int(fields[0]) / int(fields[1]) for _, fields in _cgroup_limits("cpu.max")), default=math.inf)


def cores() -> float:
    """Return the cores that this process may use, given its affinity and its cgroup's quota."""
    return min(len(usable_cpus()), quota_cores())


def identity() -> tuple[str, str]:
    """Return ids for the running kernel and for the network namespace."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/net").readlink())
    except OSError:
        return name(), ""


def name() -> str:
    return socket.gethostname()


def memory_bytes() -> int:
    return psutil.virtual_memory().total


def available_memory_bytes() -> int:
    limits = [int(fields[0]) - _anonymous_bytes(folder) for folder, fields in _cgroup_limits("memory.max")]
    return min([psutil.virtual_memory().available, *limits])


def wants_batch_scheduling(ranks: int, cores: float) -> bool:
    """SCHED_BATCH stops ranks that share a core from preempting each other at every small message."""
    return hasattr(os, "SCHED_BATCH") and ranks > cores and os.sched_getscheduler(0) == os.SCHED_OTHER


def allow_sockets(ranks: int) -> None:
    """Raise the limit on open files: each process group, and the supervisor, keep sockets to every rank."""
    open_files.allow_open_files(8 * ranks + 512)


def gpu_count() -> int:
    import torch

    try:
        return Deadline("the GPU driver", _DRIVER_TIMEOUT_S).run(torch.cuda.device_count)
    except StalledError as error:
        raise RunError(f"{error.strerror}; see whether nvidia-smi hangs too") from None


def has_gpu_driver() -> bool:
    return any(Path(driver).exists() for driver in _GPU_DRIVERS)


def may_share_gpus() -> bool:
    """Check whether the user allows more ranks than GPUs, in order to try the code of a larger job."""
    return os.environ.get(SHARE_GPUS) == "1"


def require_gpus(ranks: int, found: int) -> None:
    import torch

    if found == 0:
        cpu_only = not (torch.version.cuda or torch.version.hip)
        build = f", and torch {torch.__version__} has no CUDA" if cpu_only else ""
        raise UsageError(f"device cuda needs a GPU, but none was found{build}; use device cpu or emulated")
    if found < ranks and not may_share_gpus():
        raise UsageError(
            f"{ranks} ranks need a GPU each, but {plural(found, 'GPU')} found; "
            f"use at most {plural(found, 'rank')}, or device cpu or emulated"
        )


def describe() -> Host:
    pods_node = "KUBERNETES_SERVICE_HOST" in os.environ and os.environ.get("NODE_NAME")
    return Host(
        name=name(),
        ranks=0,
        memory_bytes=memory_bytes(),
        cpu=_cpu_name(),
        platform=platform.platform(),
        rdma_ports=rdma_ports(),
        node=os.environ.get("SLURMD_NODENAME") or pods_node or None,
        switch=_leaf_switch(),
    )


def _leaf_switch() -> str | None:
    """Slurm gives each task the path to its node through the topology, such as `spine1.leaf3.gpu07`."""
    kinds = os.environ.get("SLURM_TOPOLOGY_ADDR_PATTERN", "").split(".")
    path = zip(kinds, os.environ.get("SLURM_TOPOLOGY_ADDR", "").split("."), strict=False)
    switches = [name for kind, name in path if kind != "node" and name]
    return switches[-1] if switches else None


def rdma_ports() -> list[str]:
    """Return the active InfiniBand, RoCE and EFA ports, named as in NCCL_IB_HCA."""
    ports = []
    for state in sorted(_INFINIBAND.glob("*/ports/*/state")):
        with contextlib.suppress(OSError):
            if state.read_text().split()[-1:] == ["ACTIVE"]:
                ports.append(f"{state.parents[2].name}:{state.parent.name}")
    return ports


def _cpu_name() -> str:
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _cgroup_limits(name: str) -> Iterator[tuple[Path, list[str]]]:
    """Yield the folder and the fields of a cgroup v2 limit, for our cgroup and each ancestor that sets it."""
    try:
        own = _CGROUPS / Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
    except OSError:
        return
    for folder in (own, *own.parents):
        with contextlib.suppress(OSError):
            fields = (folder / name).read_text().split()
            if fields and fields[0].isdigit():
                yield folder, fields


def _anonymous_bytes(cgroup: Path) -> int:
    """Return a cgroup's anonymous memory. Its page cache is left out, since the kernel can reclaim that."""
    with contextlib.suppress(OSError):
        for line in (cgroup / "memory.stat").read_text().splitlines():
            if line.startswith("anon "):
                return int(line.split()[1])
    return 0
