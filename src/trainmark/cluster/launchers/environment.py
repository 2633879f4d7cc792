"""Read this process's rank and the world size from the variables that a launcher has set."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.units import plural

Kind = Literal["torchrun", "Open MPI", "MPICH", "Slurm", "MPI", "RANK and WORLD_SIZE"]


class _Variables(NamedTuple):
    kind: Kind
    marker: str
    """A variable that tells this launcher from others that set the same rank and size variables."""
    rank: str
    size: str
    local_size: str


# The innermost launcher comes first: srun may start torchrun or MPI's daemons, which inherit its variables.
_LAUNCHERS = (
    _Variables("torchrun", "TORCHELASTIC_RUN_ID", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    _Variables(
        "Open MPI",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_RANK",
        "OMPI_COMM_WORLD_SIZE",
        "OMPI_COMM_WORLD_LOCAL_SIZE",
    ),
    _Variables("MPICH", "MPI_LOCALNRANKS", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    _Variables("Slurm", "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
    _Variables("MPI", "PMI_RANK", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"),
    _Variables("RANK and WORLD_SIZE", "MASTER_ADDR", "RANK", "WORLD_SIZE", ""),
)


class LaunchEnv(NamedTuple):
    kind: Kind
    rank: int
    size: int
    marker: str
    on_one_host: bool
    """This is false if the launcher does not say."""
    restarts_left: int
    """How many more times the launcher will restart the command after a failure."""
    outer_size: int
    """How many copies of torchrun an outer launcher, such as srun, has started."""
    hosts: int


def find_launch_env(environment: Mapping[str, str]) -> LaunchEnv | None:
    """Describe the innermost launcher, or return None unless a launcher started several processes."""

    def number(name: str) -> int | None:
        return int(text) if (text := environment.get(name, "")).isdecimal() else None

    found = [
        (names, rank, size)
        for names in _LAUNCHERS
        if names.marker in environment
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
    return LaunchEnv(names.kind, rank, size, names.marker, on_one_host, restarts, outer_size, hosts)


def refuse_misplaced(env: LaunchEnv) -> None:
    if env.rank >= env.size:
        raise UsageError(f"this process was given rank {env.rank} in a job of {plural(env.size, 'rank')}")
    if env.outer_size > env.hosts:
        raise UsageError(
            f"the job has split: torchrun was started {env.outer_size} times, and this one's job of "
            f"{plural(env.size, 'rank')} spans {env.hosts} of them; start one on each host, with "
            f"--nnodes {env.outer_size} and the same --rdzv-endpoint"
        )


def first_node(node_list: str) -> str:
    """Return the first name of a Slurm node list, such as `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]


def private_folder(env: LaunchEnv) -> Path:
    """Return the path of a folder that the launcher's processes on this host share, also across restarts.

    It is named after the launcher's own process: the nearest ancestor that was not given a rank. It is not
    under TMPDIR, which may differ between ranks.
    """
    import psutil

    name = str(os.getppid())
    for ancestor in psutil.Process().parents():
        try:
            name = f"{ancestor.pid}-{round(100 * (ancestor.create_time() - psutil.boot_time()))}"
            if env.marker not in ancestor.environ():
                break
        except psutil.Error:
            break
    return Path(f"/tmp/trainmark-{os.getuid()}-{name}")
