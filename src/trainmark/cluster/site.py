"""The hosts that a run's jobs are started on. A job of N ranks takes the first N seats."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from trainmark.analysis.hosts import Readings
from trainmark.cluster import host, network
from trainmark.cluster.bookmarks import Bookmarks
from trainmark.cluster.channel import Channel
from trainmark.cluster.seat import Attendant, Seat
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


class Site:
    """This host alone, with a seat for any number of ranks. `Leader` extends it to a launcher's."""

    launcher: str | None = None
    size: int | None = None
    """The ranks that a launcher has started."""
    restarts_left = 0
    bookmarks: Bookmarks | None = None
    warnings: Sequence[str] = ()

    def __init__(self, attendant: Attendant | None = None) -> None:
        self.attendant = attendant or Attendant()

    def seats(self, ranks: int) -> list[Seat]:
        return [self._own_seat] * ranks

    def prepare(self, libraries: tuple[str, ...]) -> None:
        self.attendant.prepare(libraries)

    def fork(self, ranks: int, preload: Sequence[str], output_fds: tuple[int, int]) -> Iterator[Link]:
        for _ in range(ranks):
            yield self.attendant.spawner.fork(preload, output_fds)

    def ask(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> list[T]:
        """Call a method of the attendants of these ranks. Raises RunError if one does not answer."""
        return [method(self.attendant, *args) for _ in ranks]

    def attended(self, ranks: int) -> range:
        """Of the first `ranks`, those that have an attendant of their own."""
        return range(1)

    def layout(self, ranks: int) -> tuple[int, ...]:
        """The number of ranks on each host."""
        by_host = itertools.groupby(self.seats(ranks), key=lambda seat: seat.host_key)
        return tuple(len(list(seats)) for _, seats in by_host)

    def first_ranks(self, ranks: int) -> list[int]:
        return [0, *itertools.accumulate(self.layout(ranks)[:-1])]

    def on_hosts(self, ranks: int, function: Callable[..., T], *args: Any) -> list[T]:
        """Call a quick function on each host, outside any rank."""
        return self.ask(self.first_ranks(ranks), Attendant.call, function, *args)

    def hosts(self, ranks: int) -> list[Host]:
        seats, layout, found = self.seats(ranks), self.layout(ranks), []
        for first, count in zip(self.first_ranks(ranks), layout, strict=True):
            seat = seats[first]
            update: dict[str, object] = {"ranks": count, "cores": _cores(seats[first : first + count])}
            if len(layout) > 1:
                update |= {"address": seat.address, "interface": _gloo_interface(seat)}
            found.append(seat.host.model_copy(update=update))
        return found

    def steering(self, ranks: int) -> dict[str, str]:
        """Rank 0's variables that steer torch, NCCL, Gloo and threading."""
        [seat] = self.seats(1)
        return seat.steering | _interface_variables(
            _on_loopback(seat) if len(self.layout(ranks)) == 1 else seat
        )

    def machines(self, ranks: int) -> list[Machine]:
        seats = self.seats(ranks)
        by_kernel: dict[str, list[int]] = {}
        for rank, seat in enumerate(seats):
            by_kernel.setdefault(seat.kernel, []).append(rank)
        return [
            Machine(tuple(members), frozenset().union(*(each.cpus for each in own)), _cores(own))
            for members in by_kernel.values()
            if (own := [seats[rank] for rank in members])
        ]

    def cores(self, ranks: int) -> float:
        return sum(machine.cores for machine in self.machines(ranks))

    def memory_bytes(self, ranks: int) -> int:
        return sum(each.memory_bytes or 0 for each in self.hosts(ranks))

    def free_memory(self, ranks: int) -> list[tuple[int, int]]:
        """For each host, its available bytes and its ranks."""
        return list(zip(self.on_hosts(ranks, host.available_memory_bytes), self.layout(ranks), strict=True))

    def available_bytes(self, ranks: int) -> int:
        return in_equal_shares(self.free_memory(ranks))

    def has_lost_a_process(self) -> bool:
        """Of those that a launcher started."""
        return False

    @contextlib.contextmanager
    def monitoring(
        self, ranks: int, *, disks: Sequence[str] | None = None, gpus: Collection[str] = ()
    ) -> Iterator[dict[str, Readings]]:
        """Samples every host, and the GPUs of these UUIDs. Their readings come as the block is left."""
        firsts, seats = self.first_ranks(ranks), self.seats(ranks)
        readings: dict[str, Readings] = {}
        self.ask(firsts, Attendant.start_monitor, disks, gpus)
        try:
            yield readings
        finally:
            answers = self.ask_reachable(firsts, Attendant.stop_monitor)
            for rank in firsts:
                silent = Readings(
                    0.0, notes=["trainmark's process did not answer, so its counters are missing"]
                )
                readings[seats[rank].host.name] = answers.get(rank) or silent

    def ask_reachable(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> dict[int, T]:
        """Like `ask`, for what must not hide an earlier failure: those that do not answer are left out."""
        return dict(zip(ranks, self.ask(ranks, method, *args), strict=True))

    def assign(self, task: Task, ranks: int, port: int) -> Iterator[Task]:
        """The task as each rank is to have it."""
        seats, layout, origin = self.seats(ranks), self.layout(ranks), Origin.here()
        machines = {rank: machine for machine in self.machines(ranks) for rank in machine.ranks}
        places = ((number, local) for number, count in enumerate(layout) for local in range(count))
        for rank, (number, local) in enumerate(places):
            seat, machine = seats[rank], machines[rank]
            seat = _on_loopback(seat) if len(layout) == 1 else seat
            variables = {
                "RANK": rank,
                "LOCAL_RANK": local,
                "GROUP_RANK": number,
                "WORLD_SIZE": ranks,
                "LOCAL_WORLD_SIZE": layout[number],
                "MASTER_ADDR": seat.supervisor_address,
                "MASTER_PORT": port,
                "TORCHELASTIC_USE_AGENT_STORE": True,  # or rank 0 of a new `env://` group would bind the port
            }
            yield replace(
                task,
                environment=task.environment
                | _interface_variables(seat)
                | {name: str(value) for name, value in variables.items()},
                origin=origin if rank == 0 or self.size is None else None,
                batch_scheduling=host.wants_batch_scheduling(len(machine.ranks), machine.cores),
                placement=Placement(
                    seat.address,
                    seat.clock_offset_s,
                    max(layout),
                    rank == machine.ranks[0],
                    seat.cpus if self.launcher else None,
                ),
            )

    @functools.cached_property
    def _own_seat(self) -> Seat:
        return self.attendant.describe()


def in_equal_shares(free: Sequence[tuple[int, int]]) -> int:
    """The most that all ranks can hold of `Site.free_memory`, which the tightest host decides."""
    ranks = sum(count for _, count in free)
    return min(free_bytes * ranks // count for free_bytes, count in free)


def _interface_variables(seat: Seat) -> dict[str, str]:
    """Left alone, Gloo offers its peers whatever the host's name resolves to, which is often loopback.

    Between hosts NCCL chooses for itself, as it will in the user's job.
    """
    if seat.address == network.LOOPBACK:
        return dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), network.LOOPBACK_INTERFACE)
    chosen = _gloo_interface(seat)
    return {"GLOO_SOCKET_IFNAME": chosen} if chosen else {}


def _gloo_interface(seat: Seat) -> str | None:
    return seat.steering.get("GLOO_SOCKET_IFNAME") or (seat.interface.name if seat.interface else None)


def _on_loopback(seat: Seat) -> Seat:
    return replace(seat, address=network.LOOPBACK, supervisor_address=network.LOOPBACK)


def _cores(seats: Sequence[Seat]) -> float:
    """Seats of one host are taken to share one quota."""
    quotas = {seat.host_key: seat.quota_cores for seat in seats}
    return min(len(frozenset().union(*(seat.cpus for seat in seats))), sum(quotas.values()))
