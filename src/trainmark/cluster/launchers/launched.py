"""The supervisor's hold on the other processes that a launcher started."""

import contextlib
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from trainmark.cluster.base import Cluster, Link
from trainmark.cluster.channel import Channel
from trainmark.cluster.host import facts
from trainmark.cluster.launchers import membership
from trainmark.cluster.launchers.auth import AuthListener
from trainmark.cluster.launchers.environment import LaunchEnv
from trainmark.cluster.launchers.rendezvous import board_for
from trainmark.cluster.node_agent import NodeAgent, Slot
from trainmark.core.errors import RunError
from trainmark.core.units import format_seconds, name_ranks

T = TypeVar("T")

_FAILED = 3
_CLOCK_READINGS = 5
_TIDYING_S = 5.0
_MIN_PATIENCE_S = 10.0


@dataclass(frozen=True)
class Call:
    number: int
    method: Callable[..., object]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Fork:
    number: int
    rank: int
    quiet: bool


class LaunchedCluster(Cluster):
    """Each of the others exits with `exit_code` when this closes."""

    def __init__(self, place: LaunchEnv, timeout_s: float) -> None:
        super().__init__()
        self.exit_code, self.launcher, self.size = _FAILED, place.kind, place.size
        self._place, self._timeout_s = place, timeout_s
        self._patience_s = max(timeout_s, _MIN_PATIENCE_S)
        self._hellos: queue.SimpleQueue[tuple[membership.Hello, Channel]] = queue.SimpleQueue()
        self._forked: queue.SimpleQueue[tuple[Fork, int, Channel]] = queue.SimpleQueue()
        self._lines: dict[int, Channel] = {}
        """By rank. Rank 0's attendant is in this process."""
        self._callers: list[Channel] = []
        self._lost: set[int] = set()
        self._slots: list[Slot] = []
        self._door: AuthListener | None = None
        self._number = 0

    def __enter__(self) -> "LaunchedCluster":
        return self

    def __exit__(self, *_error: object) -> None:
        if self._door:
            self._door.close()
        while not self._hellos.empty():
            self._callers.append(self._hellos.get()[1])
        for channel in self._callers:
            with contextlib.suppress(OSError), channel.socket:
                channel.socket.settimeout(1)
                channel.send(self.exit_code)

    def gather(self) -> None:
        """Wait for all, and refuse unless they are one job."""
        facts.allow_open_files(self._place.size)
        hellos = self._meet()
        membership.refuse_differences(hellos)
        self.restarts_left = min(each["restarts_left"] for each in hellos)
        self._slots = self.ask(range(len(hellos)), NodeAgent.describe)
        slots = [self._slots[0], *map(self._locate, range(1, len(hellos)))]
        order = membership.rank_to_host(slots)
        self._lines = {rank: self._lines[theirs] for rank, theirs in enumerate(order) if rank}
        self._slots = membership.settle([slots[theirs] for theirs in order])
        self.warnings = list(membership.notes_on(self._slots, order))
        if hasattr(os, "sched_setaffinity"):  # the supervisor must not crowd rank 0 off its one core
            with contextlib.suppress(OSError):
                os.sched_setaffinity(
                    0, {cpu for slot in self.slots(self.layout(len(slots))[0]) for cpu in slot.cpus}
                )

    def slots(self, ranks: int) -> list[Slot]:
        if ranks > len(self._slots):
            raise RunError(f"a job needs {ranks} ranks, and the launcher has started {len(self._slots)}")
        return self._slots[:ranks]

    def agent_ranks(self, ranks: int) -> range:
        return range(ranks)

    def prepare(self, libraries: tuple[str, ...]) -> None:
        self.ask(range(len(self._slots) or 1), NodeAgent.prepare, libraries)

    def fork(self, ranks: int, preload: Sequence[str], output_fds: tuple[int, int]) -> Iterator[Link]:
        self._number += 1
        self._require(range(ranks))
        for rank in range(1, ranks):
            self._send(rank, Fork(self._number, rank, quiet=not {*output_fds} <= {1, 2}))
        self._require(range(ranks))
        yield self.agent.spawner.fork(preload, output_fds)
        arrived: dict[tuple[int, int], Channel] = {}
        deadline = time.monotonic() + self._patience_s
        try:
            for rank in range(1, ranks):
                while not ((rank, 0) in arrived and (rank, 1) in arrived):
                    with contextlib.suppress(queue.Empty):
                        fork, part, channel = self._forked.get(timeout=0.2)
                        if fork.number == self._number:
                            arrived[fork.rank, part] = channel
                        else:
                            channel.socket.close()
                        continue
                    if time.monotonic() > deadline or self._lines[rank].is_closed():
                        self._lost.add(rank)
                        self._require([rank])
                arrived[rank, 0].send(list(preload))
                yield arrived.pop((rank, 0)), arrived.pop((rank, 1))
        finally:
            for channel in arrived.values():
                channel.socket.close()

    def ask(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> list[T]:
        answers = self._ask(ranks, method, args, self._patience_s)
        self._lost |= {*ranks} - answers.keys()
        self._require(ranks)
        return [answers[rank] for rank in ranks]

    def ask_reachable(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> dict[int, T]:
        return self._ask(ranks, method, args, _TIDYING_S)

    def has_lost_a_process(self) -> bool:
        return any(line.is_closed() for line in self._lines.values())

    def _ask(
        self, ranks: Sequence[int], method: Callable[..., T], args: tuple[Any, ...], patience_s: float
    ) -> dict[int, T]:
        self._number += 1
        for rank in filter(None, ranks):
            self._send(rank, Call(self._number, method, args))
        answers = {0: method(self.agent, *args)} if 0 in ranks else {}
        deadline = time.monotonic() + patience_s
        for rank in (each for each in ranks if each and each not in self._lost):
            try:
                self._lines[rank].socket.settimeout(max(0.002, deadline - time.monotonic()))
                while (answer := self._lines[rank].receive())[0] != self._number:
                    pass  # to a question that was given up
            except (EOFError, OSError):
                continue
            _, failure, answers[rank] = answer
            if failure:
                raise RunError(f"{self._name([rank])}: {failure}")
        return answers

    def _meet(self) -> list[membership.Hello]:
        place, board = self._place, board_for(self._place, Cluster(self.agent), self._timeout_s)
        card = board.draft()
        try:
            self._door = door = AuthListener(card.listening_address, card.ports, card.key, self._admit)
        except OSError as error:
            raise RunError(
                f"rank 0 cannot listen on port {card.ports[-1]}: {os.strerror(error.errno or 0)}; see that "
                "no other process has rank 0, or choose another MASTER_PORT"
            ) from None
        board.post(card := replace(card, ports=(door.port,)))
        joined, deadline = {0: membership.hello(place)}, time.monotonic() + self._timeout_s
        while len(joined) < place.size:
            try:
                hello, channel = self._hellos.get(timeout=max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                missing = name_ranks([rank for rank in range(place.size) if rank not in joined])
                strangers = ", ".join(sorted(door.strangers))
                advice = "all must run this command, and be able to reach that address"
                if strangers:
                    advice = f"a process at {strangers} is of another job, or has another TRAINMARK_SECRET"
                raise RunError(
                    f"{missing} never joined at {card} within {format_seconds(self._timeout_s)}; {advice}"
                ) from None
            self._callers.append(channel)
            membership.refuse_stranger(hello, joined)
            joined[hello["rank"]], self._lines[hello["rank"]] = hello, channel
        return [hello for _, hello in sorted(joined.items())]

    def _admit(self, message: Any, channel: Channel) -> None:
        """Runs in the door's threads."""
        if isinstance(message, dict):
            self._hellos.put((message, channel))  # type: ignore[arg-type]
        elif isinstance(message, int):  # a signal that another process got
            channel.socket.close()
            os.kill(os.getpid(), message)
        else:
            fork, part = message
            self._forked.put((fork, part, channel))

    def _locate(self, rank: int) -> Slot:
        slot, line = self._slots[rank], self._lines[rank].socket
        readings = []
        for _ in range(_CLOCK_READINGS):
            before = time.monotonic()
            [theirs] = self.ask([rank], NodeAgent.call, time.monotonic)
            after = time.monotonic()
            readings.append((after - before, (before + after) / 2 - theirs))
        return replace(
            slot,
            address=line.getpeername()[0],
            supervisor_address=line.getsockname()[0],
            clock_offset_s=min(readings)[1],
        )

    def _send(self, rank: int, message: object) -> None:
        if rank not in self._lost:
            try:
                self._lines[rank].socket.settimeout(self._patience_s)
                self._lines[rank].send(message)
            except OSError:
                self._lost.add(rank)

    def _require(self, ranks: Sequence[int]) -> None:
        if lost := [rank for rank in ranks if rank in self._lost]:
            raise RunError(f"the process that the launcher started for {self._name(lost)} is gone or frozen")

    def _name(self, ranks: Sequence[int]) -> str:
        return name_ranks(ranks) + (f" on {self._slots[ranks[0]].host.name}" if self._slots else "")
