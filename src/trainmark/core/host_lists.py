"""The hosts that a scheduler or a launcher has given the job."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from trainmark.core.stalls import open_to_read

_NODE_LISTS = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST")
# The host files of Open MPI (as in Kubeflow's MPIJob), MPICH, Intel MPI, PBS, LSF and Grid Engine.
_HOST_FILES = (
    "OMPI_MCA_orte_default_hostfile",
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
    "PBS_NODEFILE",
    "LSB_DJOB_HOSTFILE",
    "PE_HOSTFILE",
)


class HostList(NamedTuple):
    source: str
    """Where the names come from, as a message would say it."""
    names: list[str]


def listed_hosts(environment: Mapping[str, str], *, whole_job: bool = True) -> HostList | None:
    """Return the hosts of the scheduler's job, or else only those of the Slurm step, if there is one."""
    for name in reversed(_NODE_LISTS) if whole_job else _NODE_LISTS:
        if names := expand(environment.get(name, "")):
            return HostList(name, names)
    for name in _HOST_FILES:
        if environment.get(name) and (names := read_host_file(Path(environment[name]))):
            return HostList(name, names)
    return None


def expand(node_list: str) -> list[str]:
    """List the names in Slurm's notation, such as `gpu[07-09,12],cpu1`."""
    return [name for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", node_list) for name in _expand_item(item)]


def read_host_file(path: Path) -> list[str]:
    """Return the first name of each line, once. A file that cannot be read lists none."""
    with contextlib.suppress(OSError), open_to_read(path) as file:
        text = file.read().decode(errors="replace")
        return list(dict.fromkeys(re.findall(r"^[ \t]*([\w.-]+)", text, re.M)))
    return []


def _expand_item(item: str) -> list[str]:
    if not (found := re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", item)):
        return [item]
    prefix, ranges, rest = found.groups()
    return [
        f"{prefix}{number:0{len(first)}}{suffix}"
        for first, last in re.findall(r"(\d+)(?:-(\d+))?", ranges)
        for number in range(int(first), int(last or first) + 1)
        for suffix in _expand_item(rest)
    ]
