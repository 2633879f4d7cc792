"""The supervisor's hold on the other processes that a launcher started."""

import contextlib
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from trainmark.cluster import host, roster
from trainmark.cluster.channel import Channel
from trainmark.cluster.door import Door
from trainmark.cluster.launcher import Place
from trainmark.cluster.rendezvous import board_for
from trainmark.cluster.seat import Attendant, Seat
from trainmark.cluster.site import Link, Site
from trainmark.core.errors import RunError
from trainmark.core.units import format_seconds, name_ranks

T = TypeVar("T")

_FAILED = 3
_CLOCK_READINGS = 5
_TIDYING_S = 5.0
_LEAST_PATIENCE_S = 10.0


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


class Leader(Site):
    """Each of the others exits with `exit_code` when this closes."""

    def __init__(self, place: Place, timeout_s: float) -> None:
        super().__init__()
        self.exit_code, self.launcher, self.size = _FAILED, place.kind, place.size
        self._place, self._timeout_s = place, timeout_s
        self._patience_s = max(timeout_s, _LEAST_PATIENCE_S)
        self._hellos: queue.SimpleQueue[tuple[roster.Hello, Channel]] = queue.SimpleQueue()
        self._forked: queue.SimpleQueue[tuple[Fork, int, Channel]] = queue.SimpleQueue()
        self._lines: dict[int, Channel] = {}
        """By rank. Rank 0's attendant is in this process."""
        self._callers: list[Channel] = []
        self._lost: set[int] = set()
        self._seats: list[Seat] = []
        self._door: Door | None = None
        self._number = 0

    def __enter__(self) -> "Leader":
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
        host.allow_open_files(self._place.size)
        hellos = self._meet()
        roster.refuse_differences(hellos)
        self.restarts_left = min(each["restarts_left"] for each in hellos)
        self._seats = self.ask(range(len(hellos)), Attendant.describe)
        seats = [self._seats[0], *map(self._locate, range(1, len(hellos)))]
        order = roster.seating(seats)
        self._lines = {rank: self._lines[theirs] for rank, theirs in enumerate(order) if rank}
        self._seats = roster.settle([seats[theirs] for theirs in order])
        self.warnings = list(roster.notes_on(self._seats, order))
        if hasattr(os, "sched_setaffinity"):  # the supervisor must not crowd rank 0 off its one core
            with contextlib.suppress(OSError):
                os.sched_setaffinity(
                    0, {cpu for seat in self.seats(self.layout(len(seats))[0]) for cpu in seat.cpus}
                )

    def seats(self, ranks: int) -> list[Seat]:
        if ranks > len(self._seats):
            raise RunError(f"a job needs {ranks} ranks, and the launcher has started {len(self._seats)}")
        return self._seats[:ranks]

    def attended(self, ranks: int) -> range:
        return range(ranks)

    def prepare(self, libraries: tuple[str, ...]) -> None:
        self.ask(range(len(self._seats) or 1), Attendant.prepare, libraries)

    def fork(self, ranks: int, preload: Sequence[str], output_fds: tuple[int, int]) -> Iterator[Link]:
        self._number += 1
        self._require(range(ranks))
        for rank in range(1, ranks):
            self._send(rank, Fork(self._number, rank, quiet=not {*output_fds} <= {1, 2}))
        self._require(range(ranks))
        yield self.attendant.spawner.fork(preload, output_fds)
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
        answers = {0: method(self.attendant, *args)} if 0 in ranks else {}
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

    def _meet(self) -> list[roster.Hello]:
        place, board = self._place, board_for(self._place, Site(self.attendant), self._timeout_s)
        card = board.draft()
        try:
            self._door = door = Door(card.listening_address, card.ports, card.key, self._admit)
        except OSError as error:
            raise RunError(
                f"rank 0 cannot listen on port {card.ports[-1]}: {os.strerror(error.errno or 0)}; see that "
                "no other process has rank 0, or choose another MASTER_PORT"
            ) from None
        board.post(card := replace(card, ports=(door.port,)))
        joined, deadline = {0: roster.hello(place)}, time.monotonic() + self._timeout_s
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
            roster.refuse_stranger(hello, joined)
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

    def _locate(self, rank: int) -> Seat:
        seat, line = self._seats[rank], self._lines[rank].socket
        readings = []
        for _ in range(_CLOCK_READINGS):
            before = time.monotonic()
            [theirs] = self.ask([rank], Attendant.call, time.monotonic)
            after = time.monotonic()
            readings.append((after - before, (before + after) / 2 - theirs))
        return replace(
            seat,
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
        return name_ranks(ranks) + (f" on {self._seats[ranks[0]].host.name}" if self._seats else "")
