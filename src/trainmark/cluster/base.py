"""The hosts that a run's jobs are started on. A slot holds one rank, and N ranks take the first N slots."""

import contextlib
import functools
import itertools
import logging
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from trainmark.analysis.hosts import Readings
from trainmark.cluster.channel import RankChannels
from trainmark.cluster.host import facts, network
from trainmark.cluster.node_agent import NodeAgent, Slot, UnansweredError
from trainmark.cluster.resume import ResumeStore
from trainmark.cluster.task import Placement, ProcessState, Task
from trainmark.core.errors import RunError
from trainmark.core.launch_env import why_alone
from trainmark.core.result import Host

T = TypeVar("T")


@dataclass(frozen=True)
class Machine:
    """The ranks that run under one kernel, perhaps in several containers, and the CPUs that they share."""

    ranks: tuple[int, ...]
    cpus: frozenset[int]
    cores: float


@dataclass(eq=False)
class JoinError(RunError):
    """A launcher's processes did not form a job."""

    message: str
    joined: list[Host]
    rank: int | None = None
    """The first rank that is missing."""
    host: str | None = None
    """The missing ranks' host, if it is known and there is only one."""

    def __str__(self) -> str:
        return self.message


@dataclass(eq=False)
class HostError(RunError):
    """The processes of some hosts are gone, or cannot do what they were asked."""

    message: str
    hosts: list[str]

    def __str__(self) -> str:
        return self.message


@dataclass(frozen=True)
class Absent:
    """The ranks that never joined a job which goes on without them."""

    ranks: list[int]
    """These are the launcher's numbers."""
    hosts: list[str]
    """Their hosts, as far as the launcher knows them."""
    message: str


class Cluster:
    """This host alone, with any number of slots. `LaunchedCluster` has the slots of a launcher instead."""

    launcher: str | None = None
    size: int | None = None
    """The world size that a launcher has fixed, or None without a launcher."""
    restarts_left = 0
    resume_store: ResumeStore | None = None
    nccl_advice = ""
    """What is known to trouble NCCL in this launch, to be said beside its error."""
    join_error: JoinError | None = None
    """If this is set, nothing can run, and the command only saves the failure."""
    absent: Absent | None = None
    joining_s = 0.0
    """The time from the start of this process until the launcher's others had joined."""

    def __init__(self, agent: NodeAgent | None = None) -> None:
        self.agent = agent or NodeAgent()

    @property
    def warnings(self) -> list[str]:
        """What the user should know about how the command was launched."""
        return [note] if (note := why_alone(os.environ)) else []

    def slots(self, ranks: int) -> list[Slot]:
        return [self._own_slot] * ranks

    def is_local(self, ranks: int) -> bool:
        """Check whether a job of this size runs wholly on the supervisor's host."""
        return len(self.layout(ranks)) == 1

    def is_forked_here(self, rank: int) -> bool:
        """Check whether this rank comes from the supervisor's own fork server."""
        return rank == 0 or self.size is None

    def prepare(self, libraries: tuple[str, ...]) -> None:
        pid = self.agent.prepare(libraries)
        logging.getLogger(__name__).debug("Fork server %d imports %s", pid, libraries)

    def fork(
        self, ranks: Sequence[int], preload: Sequence[str], output_fds: tuple[int, int]
    ) -> Iterator[RankChannels]:
        for _ in ranks:
            yield self.agent.fork_server.fork(preload, output_fds)

    def ask(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> list[T]:
        """Call a method on the node agents of these ranks. Raise RunError if one does not answer."""
        return [method(self.agent, *args) for _ in ranks]

    def layout(self, ranks: int) -> tuple[int, ...]:
        """Return the number of ranks on each host."""
        by_host = itertools.groupby(self.slots(ranks), key=lambda slot: slot.host_key)
        return tuple(len(list(slots)) for _, slots in by_host)

    def first_ranks(self, ranks: int) -> list[int]:
        return [0, *itertools.accumulate(self.layout(ranks)[:-1])]

    def on_hosts(self, ranks: int, function: Callable[..., T], *args: Any) -> list[T]:
        """Call a quick function on each host, outside any rank."""
        return self.ask(self.first_ranks(ranks), NodeAgent.call, function, *args)

    def hosts(self, ranks: int) -> list[Host]:
        slots, layout, found = self.slots(ranks), self.layout(ranks), []
        for first, count in zip(self.first_ranks(ranks), layout, strict=True):
            slot = slots[first]
            update: dict[str, object] = {"ranks": count, "cores": _cores(slots[first : first + count])}
            if len(layout) > 1:
                update |= {"address": slot.address, "interface": _gloo_interface(slot)}
            found.append(slot.host.model_copy(update=update))
        return found

    def tuning_variables(self, ranks: int) -> dict[str, str]:
        """Return rank 0's environment variables that configure torch, NCCL, Gloo and threading."""
        [slot] = self.slots(1)
        slot = _on_loopback(slot) if len(self.layout(ranks)) == 1 else slot
        return slot.tuning_variables | _interface_variables(slot)

    def machines(self, ranks: int) -> list[Machine]:
        by_kernel: dict[str, dict[int, Slot]] = {}
        for rank, slot in enumerate(self.slots(ranks)):
            by_kernel.setdefault(slot.kernel, {})[rank] = slot
        return [Machine(tuple(own), _cpus(own.values()), _cores(own.values())) for own in by_kernel.values()]

    def cores(self, ranks: int) -> float:
        return sum(machine.cores for machine in self.machines(ranks))

    def hosts_short_of_cpus(self, ranks: int, each: int) -> list[str]:
        """Name the hosts where a rank is bound to fewer CPUs than that, or where its share is smaller."""
        slots = self.slots(ranks)
        names = (
            slots[rank].host.name
            for machine in self.machines(ranks)
            for rank in machine.ranks
            if min(len(slots[rank].cpus), machine.cores / len(machine.ranks)) < each
        )
        return list(dict.fromkeys(names))

    def memory_bytes(self, ranks: int) -> int:
        return sum(each.memory_bytes or 0 for each in self.hosts(ranks))

    def free_memory(self, ranks: int) -> list[tuple[int, int]]:
        """Return each host's available bytes and its number of ranks."""
        return list(zip(self.on_hosts(ranks, facts.available_memory_bytes), self.layout(ranks), strict=True))

    def available_bytes(self, ranks: int) -> int:
        return usable_bytes(self.free_memory(ranks))

    def has_lost_a_process(self) -> bool:
        """Check whether one of the processes that a launcher started has gone."""
        return False

    @contextlib.contextmanager
    def monitoring(
        self, ranks: int, *, disks: Sequence[str] | None = None, gpus: Collection[str] = ()
    ) -> Iterator[dict[str, Readings]]:
        """Sample every host, and the GPUs of these UUIDs. The dict is filled, by host name, on exit."""
        first_ranks, slots = self.first_ranks(ranks), self.slots(ranks)
        readings: dict[str, Readings] = {}
        self.ask(first_ranks, NodeAgent.start_monitor, disks, gpus)
        try:
            yield readings
        finally:
            answers = self.ask_reachable(first_ranks, NodeAgent.stop_monitor)
            note = "trainmark's process did not answer, so its counters are missing"
            for rank in first_ranks:
                readings[slots[rank].host.name] = answers.get(rank) or Readings(0.0, notes=[note])

    def ask_reachable(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> dict[int, T]:
        """Like `ask`, but leave out agents that do not answer, so that no earlier failure is hidden."""
        try:
            return dict(zip(ranks, self.ask(ranks, method, *args), strict=True))
        except UnansweredError:
            return {}

    def assign(self, task: Task, ranks: int, port: int) -> Iterator[Task]:
        """Yield a copy of the task for each rank, with torchrun's variables and the rank's placement."""
        slots, layout, process_state = self.slots(ranks), self.layout(ranks), ProcessState.current()
        machines = {rank: machine for machine in self.machines(ranks) for rank in machine.ranks}
        positions = ((host, local) for host, count in enumerate(layout) for local in range(count))
        is_local, largest_host = self.is_local(ranks), max(layout)
        for rank, (host_index, local_rank) in enumerate(positions):
            slot, machine = slots[rank], machines[rank]
            slot = _on_loopback(slot) if is_local else slot
            variables = {
                "RANK": rank,
                "LOCAL_RANK": local_rank,
                "GROUP_RANK": host_index,
                "WORLD_SIZE": ranks,
                "LOCAL_WORLD_SIZE": layout[host_index],
                "MASTER_ADDR": slot.supervisor_address,
                "MASTER_PORT": port,
                "TORCHELASTIC_USE_AGENT_STORE": True,  # or rank 0 of a new `env://` group would bind the port
            }
            cpus = slot.cpus if self.launcher else None
            as_text = {name: str(value) for name, value in variables.items()}
            yield replace(
                task,
                extra_variables=task.extra_variables | _interface_variables(slot) | as_text,
                process_state=process_state if self.is_forked_here(rank) else None,
                batch_scheduling=facts.wants_batch_scheduling(len(machine.ranks), machine.cores),
                placement=Placement(slot.address, slot.clock_offset_s, largest_host, cpus),
            )

    @functools.cached_property
    def _own_slot(self) -> Slot:
        return self.agent.describe()


def usable_bytes(free: Sequence[tuple[int, int]]) -> int:
    """Return world size * min(free bytes / ranks) over the hosts, as `Cluster.free_memory` gives them."""
    ranks = sum(count for _, count in free)
    return min(free_bytes * ranks // count for free_bytes, count in free)


def _interface_variables(slot: Slot) -> dict[str, str]:
    """Choose Gloo's interface, since by default it uses what the host's name resolves to: often loopback.

    Between hosts NCCL is left to choose for itself, as it will in the user's job.
    """
    if slot.address == network.LOOPBACK:
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), network.LOOPBACK_INTERFACE)
    chosen = _gloo_interface(slot)
    return {"GLOO_SOCKET_IFNAME": chosen} if chosen else {}


def _gloo_interface(slot: Slot) -> str | None:
    default = slot.interface.name if slot.interface else None
    return slot.tuning_variables.get("GLOO_SOCKET_IFNAME") or default


def _on_loopback(slot: Slot) -> Slot:
    return replace(slot, address=network.LOOPBACK, supervisor_address=network.LOOPBACK)


def _cpus(slots: Collection[Slot]) -> frozenset[int]:
    return frozenset().union(*(slot.cpus for slot in slots))


def _cores(slots: Collection[Slot]) -> float:
    quotas = {slot.host_key: slot.quota_cores for slot in slots}  # a host's slots share one cgroup quota
    return min(len(_cpus(slots)), sum(quotas.values()))
