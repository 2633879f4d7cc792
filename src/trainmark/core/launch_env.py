"""Read a launcher's variables: is this process one of several, and can it find the others?

The commands and `Trainer` both ask here, so a launch that cannot work is refused in one place.
"""

import ipaddress
import re
from collections.abc import Mapping
from typing import NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.host_lists import expand, listed_hosts
from trainmark.core.launch_parents import is_slurm_shell
from trainmark.core.units import plural

BY_HAND = "RANK and WORLD_SIZE"
DEFAULT_PORT = 29500
GIVE_MASTER_ADDR = "give all ranks MASTER_ADDR, the address of the first"

_ALONE = "This process joins no others"
_DERIVED_PORTS = range(20000, 29000, 3)  # below Linux's ephemeral ports
_MAX_RANKS = 2**20
_HOST_NAME = re.compile(r"[\w-]{1,63}(\.[\w-]{1,63})*\.?", re.ASCII)
_LIKE_A_RANK = re.compile(r"(?!.*LORA).*(RANK|RANK_?ID|PROCID)")


class _Variables(NamedTuple):
    kind: str
    rank: str
    size: str = "WORLD_SIZE"
    """Some launchers set no world size, so the user has to."""
    local_size: str = ""
    hosts: str = ""
    marker: str = ""
    """A variable that tells this launcher from others that set the same rank variable."""


_TORCHRUN = _Variables("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", marker="TORCHELASTIC_RUN_ID")
_SLURM = _Variables(
    "Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "", "SLURM_STEP_NUM_NODES", "SLURM_STEP_NUM_TASKS"
)
# srun's plug-ins for MPI set these as well.
_GENERIC_MPI = (
    _Variables("MPI", "PMI_RANK", "PMI_SIZE", "PMI_LOCAL_SIZE"),
    _Variables("PALS", "PALS_RANKID", local_size="PALS_LOCAL_SIZE"),
    _Variables("ALPS", "ALPS_APP_PE"),
    _Variables("PMI", "PMI_ID", local_size="MPI_LOCALNRANKS"),
    _Variables("PMIx", "PMIX_RANK"),
)
_BY_HAND = _Variables(BY_HAND, "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PET_NNODES")
# The innermost launcher comes first: srun may start torchrun or MPI's daemons, which inherit its variables.
_LAUNCHERS = (
    _TORCHRUN,
    _Variables("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    _Variables("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", marker="MPI_LOCALNRANKS"),
    _Variables("MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    _Variables("jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_SIZE"),
    _Variables("Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", hosts="FLUX_JOB_NNODES"),
    _SLURM,
    *_GENERIC_MPI,
    _BY_HAND,
)


class LaunchEnv(NamedTuple):
    kind: str
    rank: int
    size: int
    marker: str
    """A variable that the launcher gives its ranks, and does not have itself."""
    local_size: int | None
    """The number of ranks on this host, if the launcher says."""
    on_one_host: bool
    on_several_hosts: bool
    """Both are false if the launcher does not say."""
    restarts_left: int
    """How many more times the launcher will restart the command after a failure."""


def find_launch_env(environment: Mapping[str, str]) -> LaunchEnv | None:
    """Describe the innermost launcher, or return None unless a launcher started several processes.

    Raise UsageError if the variables show that the processes cannot form one job.
    """
    seen = _launchers(environment)
    if _TORCHRUN in seen:
        _refuse_split_torchrun(seen, environment)
    else:
        _refuse_pods_without_torchrun(seen, environment)
    if (names := _innermost(seen, environment)) is None:
        return None
    rank, size = _number(environment, names.rank) or 0, _size(names, environment)
    local_size, hosts = _count(environment, names.local_size), _count(environment, names.hosts)
    if names is _SLURM and environment.get("SLURM_GTIDS"):
        local_size = len(environment["SLURM_GTIDS"].split(","))
    if size is None:
        raise UsageError(
            f"{names.rank}={rank} makes this one of several processes, and nothing says how many; set "
            f"{names.size} to their number on all of them"
        )
    if rank >= size:
        raise UsageError(
            f"this process was given rank {rank} in a job of {plural(size, 'rank')}; {names.rank} must be "
            f"from 0 to {size - 1}"
        )
    if names is not _BY_HAND and local_size and local_size > size:
        raise UsageError(f"{names.size}={size}, but {names.kind} started {local_size} ranks on this host")
    if names is _BY_HAND and not environment.get("MASTER_ADDR"):
        raise UsageError(f"RANK={rank} and WORLD_SIZE={size} do not say where rank 0 is; {GIVE_MASTER_ADDR}")
    master_port(environment)
    restarts, used = (
        _count(environment, f"TORCHELASTIC_{each}") for each in ("MAX_RESTARTS", "RESTART_COUNT")
    )
    return LaunchEnv(
        kind=names.kind,
        rank=rank,
        size=size,
        marker=names.marker or names.rank,
        local_size=local_size,
        # Processes that were started by hand have no parent in common, through which they could meet.
        on_one_host=names is not _BY_HAND and (hosts == 1 if hosts else local_size == size),
        on_several_hosts=hosts > 1 if hosts else (local_size or size) < size,
        restarts_left=(restarts or 0) - (used or 0) if names is _TORCHRUN else 0,
    )


def why_alone(environment: Mapping[str, str]) -> str | None:
    """Return a warning for a process that joins no others, if its variables suggest that it was meant to."""
    try:
        if launch := find_launch_env(environment):
            return (
                f"This ran on one host, apart from the other ranks of {launch.kind}; the commands join them."
            )
    except UsageError as error:
        return f"This ran on one host, apart from the launcher's other ranks: {error}."
    hint = _hint_of_peers(environment)
    return hint and f"{_ALONE}{hint[0]}. {hint[1]}".rstrip()


def trainer_joins(environment: Mapping[str, str]) -> bool:
    """Check whether torch's own variables describe a job. Raise UsageError if it cannot work.

    Other launchers' variables do not count, since their tasks may be the independent runs of a sweep.
    """
    if not all(environment.get(name) for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        return False
    others = {names.rank for names in _LAUNCHERS} - {"RANK"}
    launch = find_launch_env({name: value for name, value in environment.items() if name not in others})
    master_address(environment)
    takes_any_port = launch is None and environment.get("MASTER_PORT") == "0"  # no peer has to find it
    if not takes_any_port and master_port(environment) is None:
        raise UsageError("MASTER_ADDR is set, but MASTER_PORT is not; give all ranks the same free port")
    return True


def why_trainer_is_alone(environment: Mapping[str, str]) -> str | None:
    """Return a warning for a Trainer that joins no others, if a launcher may have started some."""
    if environment.get("WORLD_SIZE") == "1":
        return None
    try:
        is_launched = find_launch_env(environment) is not None
    except UsageError:
        is_launched = True
    if is_launched:
        seen = _launchers(environment)
        sign = f", though it has the variables of {seen[0].kind if seen else 'Kubeflow'}"
        sign = f", though it has {BY_HAND}" if seen == [_BY_HAND] else sign
    elif hint := _hint_of_peers(environment):
        sign = hint[0]
    else:
        return None
    return (
        f"{_ALONE}{sign}. Its Trainer trains alone. To train together, export RANK, WORLD_SIZE, MASTER_ADDR "
        "and MASTER_PORT in each process, or start them with torchrun. To silence this, set WORLD_SIZE=1."
    )


def _hint_of_peers(environment: Mapping[str, str]) -> tuple[str, str] | None:
    """Return the words that continue `_ALONE`, and the remedy for a command."""
    seen = _launchers(environment)
    if any(environment.get(names.size) for names in seen):  # the launcher has started just this one
        return None
    if seen and seen[0] is not _BY_HAND:
        return (
            f": {seen[0].rank} is set, and nothing says how many {seen[0].kind} started",
            f"Set {seen[0].size} to their number.",
        )
    if (tasks := _count(environment, "SLURM_STEP_NUM_TASKS") or 0) > 1:
        return (
            ": it was started from an interactive shell or a batch script, and not as one of the "
            f"{tasks} tasks of that Slurm step",
            "To start it on all, use srun.",
        )
    if (_count(environment, "WORLD_SIZE") or 0) > 1:
        return f": WORLD_SIZE is {environment['WORLD_SIZE']}, but RANK is not set", ""
    for name in sorted(environment.keys() - {"SLURM_PROCID"}):  # a batch script has that one too
        if _LIKE_A_RANK.fullmatch(name) and _count(environment, name) is not None:
            return f", though {name} suggests a launcher", "Set RANK, WORLD_SIZE and MASTER_ADDR."
    if (listed := listed_hosts(environment)) and len(listed.names) > 1:
        return (
            f", so it uses one of the {len(listed.names)} hosts in {listed.source}",
            "To use all, start it with a launcher, such as srun.",
        )
    return None


def master_address(environment: Mapping[str, str]) -> str | None:
    if (text := environment.get("MASTER_ADDR")) and not _HOST_NAME.fullmatch(text):
        try:
            ipaddress.IPv6Address(text)
        except ValueError:
            raise UsageError(
                f"MASTER_ADDR={text} is not one host's name or address; a port belongs in MASTER_PORT"
            ) from None
    return text or None


def master_port(environment: Mapping[str, str]) -> int | None:
    text = environment.get("MASTER_PORT")
    if text and not (text.isdecimal() and 0 < int(text) < 65536):
        raise UsageError(f"MASTER_PORT={text} is not a port")
    return int(text) if text else None


def derived_port(digest: bytes) -> int:
    """Map a hash of the job to a port, and the two after it.

    This must not change: a process of another version has to find rank 0, to be told that they differ.
    """
    return _DERIVED_PORTS[int.from_bytes(digest) % len(_DERIVED_PORTS)]


def first_slurm_node(environment: Mapping[str, str]) -> str:
    if not (nodes := expand(environment.get("SLURM_STEP_NODELIST", ""))):
        raise UsageError(f"SLURM_STEP_NODELIST does not say where rank 0 is; {GIVE_MASTER_ADDR}")
    return nodes[0]


def _launchers(environment: Mapping[str, str]) -> list[_Variables]:
    """List the launchers whose variables this process has, the innermost first."""
    seen = [
        names
        for names in _LAUNCHERS
        if environment.get(names.rank) and (names.marker or names.rank) in environment
    ]
    if _SLURM in seen and is_slurm_shell(environment):
        seen = [names for names in seen if names not in (_SLURM, *_GENERIC_MPI)]
    if _BY_HAND in seen and not (environment.get("WORLD_SIZE") or environment.get("MASTER_ADDR")):
        seen.remove(_BY_HAND)  # RANK is a common word
    return seen


def _innermost(seen: list[_Variables], environment: Mapping[str, str]) -> _Variables | None:
    """Return the first launcher that has started several processes."""
    for names in seen:
        if names is _SLURM and names is not seen[0]:
            continue  # it started the daemons of a launcher that has one rank
        size = _size(names, environment) or _count(environment, names.local_size) or 1
        if size > 1 or _number(environment, names.rank):
            return names
        if names is _TORCHRUN:
            break
    return None


def _refuse_split_torchrun(seen: list[_Variables], environment: Mapping[str, str]) -> None:
    outer = (names for names in seen if names.size != "WORLD_SIZE")
    copies = next((_count(environment, names.size) or 0 for names in outer), 0)
    if copies > (hosts := _count(environment, "GROUP_WORLD_SIZE") or 1):
        raise UsageError(
            f"the job has split: torchrun was started {copies} times, and this one's job of "
            f"{plural(_size(_TORCHRUN, environment) or 1, 'rank')} spans {hosts} of them; start one on each "
            f"host, with --nnodes {copies} and the same --rdzv-endpoint"
        )


def _refuse_pods_without_torchrun(seen: list[_Variables], environment: Mapping[str, str]) -> None:
    """Kubeflow gives each pod torchrun's options, as PET_ variables. It sets RANK only in some jobs."""
    if "LOCAL_RANK" in environment or any(names is not _BY_HAND for names in seen):
        return  # another program has started the pod's processes
    nodes = environment.get("PET_NNODES", "").rpartition(":")[2]  # an elastic job has MIN:MAX
    pods, size = int(nodes) if nodes.isdecimal() else None, _count(environment, "WORLD_SIZE") or 1
    remedy = "put torchrun before the command, as in: torchrun -m trainmark validate"
    if not seen and pods and pods > 1:
        raise UsageError(
            f"PET_NNODES={environment['PET_NNODES']} asks for several pods, and only torchrun can give this "
            f"one its rank; {remedy}"
        )
    if seen and size > (pods or size // (_count(environment, "PET_NPROC_PER_NODE") or 1)):
        raise UsageError(
            f"WORLD_SIZE={size} counts several ranks in each pod (PET_NPROC_PER_NODE), and this pod has "
            f"started only one; {remedy}"
        )


def _size(names: _Variables, environment: Mapping[str, str]) -> int | None:
    name = names.size if environment.get(names.size) else "WORLD_SIZE"
    if (size := _number(environment, name)) is not None and not 0 < size <= _MAX_RANKS:
        raise UsageError(f"{name}={size}: a world size must be from 1 to {_MAX_RANKS:,}")
    return size


def _number(environment: Mapping[str, str], name: str) -> int | None:
    """Return the value of a variable that the job depends on, or None if it is not set."""
    if (number := _count(environment, name)) is None and environment.get(name):
        raise UsageError(f"{name}={environment[name]}: must be a whole number, and not negative")
    return number


def _count(environment: Mapping[str, str], name: str) -> int | None:
    return int(text) if re.fullmatch(r"\d{1,18}", text := environment.get(name, "").strip()) else None
