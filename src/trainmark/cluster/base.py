"""The hosts that a run's jobs are started on. A job of N ranks takes the first N seats."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from trainmark.analysis.hosts import Readings
from trainmark.cluster.channel import Channel
from trainmark.cluster.host import facts, network
from trainmark.cluster.node_agent import NodeAgent, Slot
from trainmark.cluster.resume import ResumeStore
from trainmark.cluster.task import Origin, Placement, Task
from trainmark.core.result import Host

T = TypeVar("T")

Link = tuple[Channel, Channel]
"""The fork server's channel about a rank, and the rank's own. The rank lives until the first is shut down."""


@dataclass(frozen=True)
class Machine:
    """What the ranks under one kernel share."""

    ranks: tuple[int, ...]
    cpus: frozenset[int]
    cores: float


class Cluster:
    """This host alone, with a seat for any number of ranks. `LaunchedCluster` extends it to a launcher's."""

    launcher: str | None = None
    size: int | None = None
    """The ranks that a launcher has started."""
    restarts_left = 0
    resume_store: ResumeStore | None = None
    warnings: Sequence[str] = ()

    def __init__(self, agent: NodeAgent | None = None) -> None:
        self.agent = agent or NodeAgent()

    def slots(self, ranks: int) -> list[Slot]:
        return [self._own_slot] * ranks

    def prepare(self, libraries: tuple[str, ...]) -> None:
        self.agent.prepare(libraries)

    def fork(self, ranks: int, preload: Sequence[str], output_fds: tuple[int, int]) -> Iterator[Link]:
        for _ in range(ranks):
            yield self.agent.spawner.fork(preload, output_fds)

    def ask(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> list[T]:
        """Call a method of the attendants of these ranks. Raises RunError if one does not answer."""
        return [method(self.agent, *args) for _ in ranks]

    def agent_ranks(self, ranks: int) -> range:
        """Of the first `ranks`, those that have an attendant of their own."""
        return range(1)

    def layout(self, ranks: int) -> tuple[int, ...]:
        """The number of ranks on each host."""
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
        """Rank 0's variables that steer torch, NCCL, Gloo and threading."""
        [slot] = self.slots(1)
        return slot.tuning_variables | _interface_variables(
            _on_loopback(slot) if len(self.layout(ranks)) == 1 else slot
        )

    def machines(self, ranks: int) -> list[Machine]:
        slots = self.slots(ranks)
        by_kernel: dict[str, list[int]] = {}
        for rank, slot in enumerate(slots):
            by_kernel.setdefault(slot.kernel, []).append(rank)
        return [
            Machine(tuple(members), frozenset().union(*(each.cpus for each in own)), _cores(own))
            for members in by_kernel.values()
            if (own := [slots[rank] for rank in members])
        ]

    def cores(self, ranks: int) -> float:
        return sum(machine.cores for machine in self.machines(ranks))

    def memory_bytes(self, ranks: int) -> int:
        return sum(each.memory_bytes or 0 for each in self.hosts(ranks))

    def free_memory(self, ranks: int) -> list[tuple[int, int]]:
        """For each host, its available bytes and its ranks."""
        return list(zip(self.on_hosts(ranks, facts.available_memory_bytes), self.layout(ranks), strict=True))

    def available_bytes(self, ranks: int) -> int:
        return usable_bytes(self.free_memory(ranks))

    def has_lost_a_process(self) -> bool:
        """Of those that a launcher started."""
        return False

    @contextlib.contextmanager
    def monitoring(
        self, ranks: int, *, disks: Sequence[str] | None = None, gpus: Collection[str] = ()
    ) -> Iterator[dict[str, Readings]]:
        """Samples every host, and the GPUs of these UUIDs. Their readings come as the block is left."""
        firsts, slots = self.first_ranks(ranks), self.slots(ranks)
        readings: dict[str, Readings] = {}
        self.ask(firsts, NodeAgent.start_monitor, disks, gpus)
        try:
            yield readings
        finally:
            answers = self.ask_reachable(firsts, NodeAgent.stop_monitor)
            for rank in firsts:
                silent = Readings(
                    0.0, notes=["trainmark's process did not answer, so its counters are missing"]
                )
                readings[slots[rank].host.name] = answers.get(rank) or silent

    def ask_reachable(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> dict[int, T]:
        """Like `ask`, for what must not hide an earlier failure: those that do not answer are left out."""
        return dict(zip(ranks, self.ask(ranks, method, *args), strict=True))

    def assign(self, task: Task, ranks: int, port: int) -> Iterator[Task]:
        """The task as each rank is to have it."""
        slots, layout, origin = self.slots(ranks), self.layout(ranks), Origin.here()
        machines = {rank: machine for machine in self.machines(ranks) for rank in machine.ranks}
        places = ((number, local) for number, count in enumerate(layout) for local in range(count))
        for rank, (number, local) in enumerate(places):
            slot, machine = slots[rank], machines[rank]
            slot = _on_loopback(slot) if len(layout) == 1 else slot
            variables = {
                "RANK": rank,
                "LOCAL_RANK": local,
                "GROUP_RANK": number,
                "WORLD_SIZE": ranks,
                "LOCAL_WORLD_SIZE": layout[number],
                "MASTER_ADDR": slot.supervisor_address,
                "MASTER_PORT": port,
                "TORCHELASTIC_USE_AGENT_STORE": True,  # or rank 0 of a new `env://` group would bind the port
            }
            yield replace(
                task,
                environment=task.environment
                | _interface_variables(slot)
                | {name: str(value) for name, value in variables.items()},
                origin=origin if rank == 0 or self.size is None else None,
                batch_scheduling=facts.wants_batch_scheduling(len(machine.ranks), machine.cores),
                placement=Placement(
                    slot.address,
                    slot.clock_offset_s,
                    max(layout),
                    rank == machine.ranks[0],
                    slot.cpus if self.launcher else None,
                ),
            )

    @functools.cached_property
    def _own_slot(self) -> Slot:
        return self.agent.describe()


def usable_bytes(free: Sequence[tuple[int, int]]) -> int:
    """The most that all ranks can hold of `Cluster.free_memory`, which the tightest host decides."""
    ranks = sum(count for _, count in free)
    return min(free_bytes * ranks // count for free_bytes, count in free)


def _interface_variables(slot: Slot) -> dict[str, str]:
    """Left alone, Gloo offers its peers whatever the host's name resolves to, which is often loopback.

    Between hosts NCCL chooses for itself, as it will in the user's job.
    """
    if slot.address == network.LOOPBACK:
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), network.LOOPBACK_INTERFACE)
    chosen = _gloo_interface(slot)
    return {"GLOO_SOCKET_IFNAME": chosen} if chosen else {}


def _gloo_interface(slot: Slot) -> str | None:
    return slot.tuning_variables.get("GLOO_SOCKET_IFNAME") or (
        slot.interface.name if slot.interface else None
    )


def _on_loopback(slot: Slot) -> Slot:
    return replace(slot, address=network.LOOPBACK, supervisor_address=network.LOOPBACK)


def _cores(slots: Sequence[Slot]) -> float:
    """Seats of one host are taken to share one quota."""
    quotas = {slot.host_key: slot.quota_cores for slot in slots}
    return min(len(frozenset().union(*(slot.cpus for slot in slots))), sum(quotas.values()))
