"""Examine an installation and its host."""

import os
import platform
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.host import facts, limits
from trainmark.cluster.host.limits import Diagnostic
from trainmark.cluster.spawner import GROUP_LIBRARIES
from trainmark.core.errors import TrainmarkError, UsageError, first_line, install_command
from trainmark.core.jobs import CPUS_PER_GPU
from trainmark.core.launch_env import find_launch_env, why_alone
from trainmark.core.units import plural
from trainmark.core.version import VERSION
from trainmark.data.catalog import is_installed

_EXTRAS = {
    "hf": ("transformers", "Hugging Face models"),
    "parquet": ("pyarrow", "the parquet format"),
    "s3": ("botocore", "object stores"),
    "tensorflow": ("tensorflow", "the tensorflow loader"),
    "mpi": ("mpi4py", "several hosts under Open MPI"),
    "dali": ("nvidia.dali", "the DALI loaders"),
}
_NVIDIA_DRIVER = Path("/dev/nvidiactl")
_TRIAL_TIMEOUT_S = 30.0


def examine() -> Iterator[Diagnostic]:
    yield Diagnostic("versions", "ok", f"trainmark {VERSION}, Python {platform.python_version()}")
    yield from _torch()
    for extra, (library, use) in _EXTRAS.items():
        if is_installed(library):
            yield Diagnostic(f"extra {extra}", "ok", "installed")
        else:
            remedy = install_command(extra)
            message = f"{library} is missing, and is needed for {use}"
            yield Diagnostic(f"extra {extra}", "note", message, remedy)
    yield from _launcher()
    yield from _interfaces()
    yield from limits.examine()


def _torch() -> Iterator[Diagnostic]:
    try:
        (cluster := Cluster()).prepare(GROUP_LIBRARIES)  # it imports torch while this process does
        import torch
        import torch.distributed as dist
    except Exception as error:
        remedy = "Install it again, and see to the limits below"
        yield Diagnostic("torch", "problem", f"it cannot be loaded: {error}", remedy)
        return
    gpus = torch.cuda.device_count()
    yield _devices(gpus, torch.__version__)
    needed = ("gloo", "nccl") if gpus else ("gloo",)
    if missing := [name for name in needed if not (dist.is_available() and dist.is_backend_available(name))]:
        message = f"torch {torch.__version__} lacks {' and '.join(missing)}"
        yield Diagnostic("backends", "problem", message, "Install an official build of torch")
        return
    ranks = min(2, gpus or 2)
    try:  # joining includes an all-reduce
        JobExecutor(bool(gpus), _TRIAL_TIMEOUT_S, cluster=cluster).run(lambda _: None, ranks=ranks)
    except TrainmarkError as error:
        remedy = "See to the limits below, and let the firewall pass loopback"
        yield Diagnostic("backends", "problem", first_line(error), remedy)
    else:
        message = f"{plural(ranks, 'rank')} joined over {needed[-1]}, in torch {torch.__version__}"
        yield Diagnostic("backends", "ok", message)


def _devices(gpus: int, torch_version: str) -> Diagnostic:
    cores, visible = plural(facts.cores(), "core"), os.environ.get("CUDA_VISIBLE_DEVICES")
    if gpus:
        message = f"{plural(gpus, 'GPU')}, {cores}"
        if facts.cores() < CPUS_PER_GPU * gpus:
            message += f"; a rank needs {CPUS_PER_GPU}, or it starves NCCL's proxy thread"
            return Diagnostic("devices", "note", message, "Ask for more CPUs, as with srun --cpus-per-task")
        return Diagnostic("devices", "ok", message)
    # Slurm sets these for a step that has GPUs, and unsets them otherwise. Old versions set NoDevFiles.
    has_gres = "SLURM_GPUS_ON_NODE" in os.environ or visible not in (None, "NoDevFiles")
    if "SLURM_JOB_ID" in os.environ and not has_gres:
        message = f"this Slurm step has no GPU, so none was checked and compute is emulated; {cores}"
        return Diagnostic("devices", "note", message, "Ask for GPUs, as with srun --gpus-per-node 8")
    if visible in ("", "-1"):
        return Diagnostic(
            "devices", "note", f"CUDA_VISIBLE_DEVICES hides any GPU, so compute is emulated; {cores}"
        )
    if _NVIDIA_DRIVER.exists():
        message = f"the host has NVIDIA's driver, and torch {torch_version} finds no GPU"
        remedy = "Install a build of torch for this driver's CUDA"
        check = f"Check CUDA_VISIBLE_DEVICES={visible}. " if visible else ""
        return Diagnostic("devices", "problem", message, check + remedy)
    return Diagnostic("devices", "note", f"no GPU, so compute is emulated; {cores}")


def _launcher() -> Iterator[Diagnostic]:
    try:
        launch = find_launch_env(os.environ)
    except UsageError as error:
        yield Diagnostic("launcher", "problem", str(error))
        return
    if launch:
        yield Diagnostic("launcher", "ok", f"{launch.kind}, rank {launch.rank} of {launch.size}")
    elif note := why_alone(os.environ):
        yield Diagnostic("launcher", "note", note)


def _interfaces() -> Iterator[Diagnostic]:
    addresses, states = psutil.net_if_addrs(), psutil.net_if_stats()
    usable = {
        name: state
        for name, state in states.items()
        if state.isup
        and any(each.family in (socket.AF_INET, socket.AF_INET6) for each in addresses.get(name, ()))
    }
    if not {"lo", "lo0"} & usable.keys():
        message = "loopback is down, and the ranks talk over it"
        yield Diagnostic("interfaces", "problem", message, "ip link set lo up")
        return
    described = (
        f"{name} ({state.speed:,} Mbit/s)" if state.speed else name for name, state in usable.items()
    )
    yield Diagnostic("interfaces", "ok", ", ".join(described))
