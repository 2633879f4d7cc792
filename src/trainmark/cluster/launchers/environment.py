"""What a launcher has told this process about its place in the job."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.units import plural

Kind = Literal["torchrun", "Open MPI", "MPICH", "Slurm", "MPI", "RANK and WORLD_SIZE"]


class _Names(NamedTuple):
    kind: Kind
    mark: str
    """A variable that tells this launcher from others that set the same."""
    rank: str
    size: str
    local_size: str


# The innermost first: srun may start torchrun or MPI's daemons, and they pass its variables on.
_LAUNCHERS = (
    _Names("torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Names(
        "Open MPI",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Names("MPICH", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Names("Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
    _Names("MPI", "PMI_RANK", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"),
    _Names("RANK and WORLD_SIZE", "MASTER_ADDR", "RANK", "WORLD_SIZE", ""),
)


class LaunchEnv(NamedTuple):
    kind: Kind
    rank: int
    size: int
    mark: str
    on_one_host: bool
    """As far as the launcher says."""
    restarts_left: int
    """How often it will yet start the command again after a failure."""
    outer_size: int
    """How many launchers like this one another has started."""
    hosts: int


def find_launch_env(environment: Mapping[str, str]) -> LaunchEnv | None:
    """None unless a launcher started several processes."""

    def number(name: str) -> int | None:
        return int(text) if (text := environment.get(name, "")).isdecimal() else None

    found = [
        (names, rank, size)
        for names in _LAUNCHERS
        if names.mark in environment
        and (rank := number(names.rank)) is not None
        and (size := number(names.size))
    ]
    if not found:
        return None
    (names, rank, size), *outer = found
    on_one_host = number(names.local_size) == size
    restarts = outer_size = hosts = 0
    if names.kind == "Slurm":
        on_one_host = number("SLURM_STEP_NUM_NODES") == 1
    elif names.kind == "torchrun":
        restarts = (number("TORCHELASTIC_MAX_RESTARTS") or 0) - (number("TORCHELASTIC_RESTART_COUNT") or 0)
        outer_size = next((count for each, _, count in outer if each.rank != "RANK"), 0)
        hosts = number("GROUP_WORLD_SIZE") or 1
    if size == 1 and outer_size <= 1:
        return None
    return LaunchEnv(names.kind, rank, size, names.mark, on_one_host, restarts, outer_size, hosts)


def refuse_misplaced(place: LaunchEnv) -> None:
    if place.rank >= place.size:
        raise UsageError(f"this process was given rank {place.rank} in a job of {plural(place.size, 'rank')}")
    if place.outer_size > place.hosts:
        raise UsageError(
            f"the job has split: torchrun was started {place.outer_size} times, and this one's job of "
            f"{plural(place.size, 'rank')} spans {place.hosts} of them; start one on each host, with "
            f"--nnodes {place.outer_size} and the same --rdzv-endpoint"
        )


def first_node(node_list: str) -> str:
    """Of a list in Slurm's short form, such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def private_folder(place: LaunchEnv) -> Path:
    """A folder for all that the launcher starts on this host, also after a restart. It is not made here.

    It is named after the launcher's own process: the nearest ancestor that was not given a rank. It is not
    under TMPDIR, which may differ between ranks.
    """
    import psutil

    name = str(os.getppid())
    for ancestor in psutil.Process().parents():
        try:
            name = f"{ancestor.pid}-{round(100 * (ancestor.create_time() - psutil.boot_time()))}"
            if place.mark not in ancestor.environ():
                break
        except psutil.Error:
            break
    return Path(f"/tmp/trainmark-{os.getuid()}-{name}")
