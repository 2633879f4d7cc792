"""The cluster under a launcher. Rank 0's process is the supervisor, and the others are its node agents."""

import contextlib
import logging
import os
import queue
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from trainmark.cluster.base import Cluster
from trainmark.cluster.channel import Channel, RankChannels
from trainmark.cluster.host import facts
from trainmark.cluster.launchers import membership
from trainmark.cluster.launchers.auth import AuthListener
from trainmark.cluster.launchers.rendezvous import choose_backend
from trainmark.cluster.node_agent import NodeAgent, Slot
from trainmark.core.errors import RunError
from trainmark.core.launch_env import LaunchEnv
from trainmark.core.units import format_seconds, name_ranks

T = TypeVar("T")

_LOG = logging.getLogger(__name__)
_FAILED_EXIT_CODE = 3
_CLOCK_READINGS = 5
_CLEANUP_TIMEOUT_S = 5.0
_MIN_REPLY_TIMEOUT_S = 10.0


@dataclass(frozen=True)
class Call:
    request_id: int
    method: Callable[..., object]
    args: tuple[Any, ...]


@dataclass(frozen=True)
class Fork:
    request_id: int
    rank: int
    quiet: bool


class LaunchedCluster(Cluster):
    """Has one slot for each process of the launcher. When it closes, the others exit with `exit_code`."""

    def __init__(self, env: LaunchEnv, timeout_s: float) -> None:
        super().__init__()
        self.exit_code, self.launcher, self.size = _FAILED_EXIT_CODE, env.kind, env.size
        self._env, self._timeout_s = env, timeout_s
        self._reply_timeout_s = max(timeout_s, _MIN_REPLY_TIMEOUT_S)
        self._hellos: queue.SimpleQueue[tuple[membership.Hello, Channel]] = queue.SimpleQueue()
        self._forked: queue.SimpleQueue[tuple[Fork, str, Channel]] = queue.SimpleQueue()
        self._agents: dict[int, Channel] = {}
        """The channel to each node agent, by rank. Rank 0's agent is in this process, and needs none."""
        self._connections: list[Channel] = []
        self._lost: set[int] = set()
        self._slots: list[Slot] = []
        self._listener: AuthListener | None = None
        self._request_id = 0
        self._notes: list[str] = []

    @property
    def warnings(self) -> list[str]:
        return self._notes

    def __enter__(self) -> "LaunchedCluster":
        return self

    def __exit__(self, *_error: object) -> None:
        if self._listener:
            self._listener.close()
        while not self._hellos.empty():
            self._connections.append(self._hellos.get()[1])
        _LOG.debug("Sending exit code %d to the other processes", self.exit_code)
        for channel in self._connections:
            with contextlib.suppress(OSError), channel.socket:
                channel.socket.settimeout(1)
                channel.send(self.exit_code)

    def gather(self) -> None:
        """Wait for all processes to join, and raise an error unless they form one job."""
        facts.allow_open_files(self._env.size)
        hellos = self._rendezvous()
        membership.refuse_differences(hellos)
        self.restarts_left = min(each["restarts_left"] for each in hellos)
        self._slots = self.ask(range(len(hellos)), NodeAgent.describe)
        slots = [self._slots[0], *map(self._measure_slot, range(1, len(hellos)))]
        order = membership.order_by_host(slots)
        self._agents = {rank: self._agents[theirs] for rank, theirs in enumerate(order) if rank}
        self._slots = membership.assign_addresses([slots[theirs] for theirs in order])
        for rank, slot in enumerate(self._slots):
            message = "rank %d (the launcher's %d) is on %s at %s, with a clock offset of %+.6f s"
            _LOG.debug(message, rank, order[rank], slot.host.name, slot.address, slot.clock_offset_s)
        self._notes = list(membership.notes_on(self._slots, order))
        if hasattr(os, "sched_setaffinity"):  # the supervisor must not crowd rank 0 off its one core
            first_host = self.slots(self.layout(len(slots))[0])
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, {cpu for slot in first_host for cpu in slot.cpus})

    def slots(self, ranks: int) -> list[Slot]:
        if ranks > len(self._slots):
            raise RunError(f"a job needs {ranks} ranks, and the launcher has started {len(self._slots)}")
        return self._slots[:ranks]

    def prepare(self, libraries: tuple[str, ...]) -> None:
        pids = self.ask(range(len(self._slots) or 1), NodeAgent.prepare, libraries)
        _LOG.debug("Fork servers %s, by rank, import %s", pids, libraries)

    def fork(self, ranks: int, preload: Sequence[str], output_fds: tuple[int, int]) -> Iterator[RankChannels]:
        self._request_id += 1
        self._raise_if_lost(range(ranks))
        for rank in range(1, ranks):
            self._send(rank, Fork(self._request_id, rank, quiet=not {*output_fds} <= {1, 2}))
        self._raise_if_lost(range(ranks))
        yield self.agent.fork_server.fork(preload, output_fds)
        arrived: dict[tuple[int, str], Channel] = {}
        deadline = time.monotonic() + self._reply_timeout_s
        try:
            for rank in range(1, ranks):
                while not ((rank, "server") in arrived and (rank, "rank") in arrived):
                    with contextlib.suppress(queue.Empty):
                        fork, end, channel = self._forked.get(timeout=0.2)
                        if fork.request_id == self._request_id:
                            arrived[fork.rank, end] = channel
                        else:
                            channel.socket.close()
                        continue
                    if time.monotonic() > deadline or self._agents[rank].is_closed():
                        self._lost.add(rank)
                        self._raise_if_lost([rank])
                arrived[rank, "server"].send(list(preload))
                yield RankChannels(arrived.pop((rank, "server")), arrived.pop((rank, "rank")))
        finally:
            for channel in arrived.values():
                channel.socket.close()

    def ask(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> list[T]:
        answers = self._ask(ranks, method, args, self._reply_timeout_s)
        self._lost |= {*ranks} - answers.keys()
        self._raise_if_lost(ranks)
        return [answers[rank] for rank in ranks]

    def ask_reachable(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> dict[int, T]:
        return self._ask(ranks, method, args, _CLEANUP_TIMEOUT_S)

    def has_lost_a_process(self) -> bool:
        return any(connection.is_closed() for connection in self._agents.values())

    def _ask(
        self, ranks: Sequence[int], method: Callable[..., T], args: tuple[Any, ...], timeout_s: float
    ) -> dict[int, T]:
        self._request_id += 1
        for rank in filter(None, ranks):
            self._send(rank, Call(self._request_id, method, args))
        answers = {0: method(self.agent, *args)} if 0 in ranks else {}
        deadline = time.monotonic() + timeout_s
        for rank in (each for each in ranks if each and each not in self._lost):
            try:
                self._agents[rank].socket.settimeout(max(0.002, deadline - time.monotonic()))
                while (answer := self._agents[rank].receive())[0] != self._request_id:
                    pass  # a late answer to a request that timed out
            except (EOFError, OSError):
                continue
            _, failure, answers[rank] = answer
            if failure:
                raise RunError(f"{self._name([rank])}: {failure}")
        return answers

    def _rendezvous(self) -> list[membership.Hello]:
        env, backend = self._env, choose_backend(self._env, Cluster(self.agent), self._timeout_s)
        endpoint = backend.propose()
        address, ports = endpoint.listening_address, endpoint.ports
        try:
            self._listener = AuthListener(address, ports, endpoint.key, self._on_connect)
        except OSError as error:
            raise RunError(
                f"rank 0 cannot listen on port {ports[-1]}: {os.strerror(error.errno or 0)}; see that "
                "no other process has rank 0, or choose another MASTER_PORT"
            ) from None
        backend.publish(endpoint := replace(endpoint, ports=(self._listener.port,)))
        _LOG.debug("Under %s, rank 0 listens at %s, and is found through %s", env.kind, endpoint, backend)
        joined, deadline = {0: membership.hello(env)}, time.monotonic() + self._timeout_s
        while len(joined) < env.size:
            try:
                hello, channel = self._hellos.get(timeout=max(0.0, deadline - time.monotonic()))
            except queue.Empty:
                missing = name_ranks([rank for rank in range(env.size) if rank not in joined])
                rejected = ", ".join(sorted(self._listener.rejected_addresses))
                advice = "all must run this command, and be able to reach that address"
                if rejected:
                    advice = f"a process at {rejected} is of another job, or has another TRAINMARK_SECRET"
                raise RunError(
                    f"{missing} never joined at {endpoint} within {format_seconds(self._timeout_s)}; {advice}"
                ) from None
            self._connections.append(channel)
            _LOG.debug("The launcher's rank %d has joined from %s", hello["rank"], hello["host"])
            membership.refuse_split_job(hello, joined)
            joined[hello["rank"]], self._agents[hello["rank"]] = hello, channel
        return [hello for _, hello in sorted(joined.items())]

    def _on_connect(self, message: Any, channel: Channel) -> None:
        """Route a new connection by its first message. This runs in the listener's threads."""
        if isinstance(message, dict):
            self._hellos.put((message, channel))  # type: ignore[arg-type]
        elif isinstance(message, int):  # a signal that another process got
            channel.socket.close()
            os.kill(os.getpid(), message)
        else:  # one of the two sockets of a new rank
            fork, end = message
            self._forked.put((fork, end, channel))

    def _measure_slot(self, rank: int) -> Slot:
        """Return the slot with its addresses, and the clock offset from the fastest round trip."""
        slot, connection = self._slots[rank], self._agents[rank].socket
        readings = []
        for _ in range(_CLOCK_READINGS):
            before = time.monotonic()
            [theirs] = self.ask([rank], NodeAgent.call, time.monotonic)
            after = time.monotonic()
            readings.append((after - before, (before + after) / 2 - theirs))
        peer, local = connection.getpeername()[0], connection.getsockname()[0]
        return replace(slot, address=peer, supervisor_address=local, clock_offset_s=min(readings)[1])

    def _send(self, rank: int, message: object) -> None:
        if rank not in self._lost:
            try:
                self._agents[rank].socket.settimeout(self._reply_timeout_s)
                self._agents[rank].send(message)
            except OSError:
                self._lost.add(rank)

    def _raise_if_lost(self, ranks: Sequence[int]) -> None:
        if lost := [rank for rank in ranks if rank in self._lost]:
            raise RunError(f"the process that the launcher started for {self._name(lost)} is gone or frozen")

    def _name(self, ranks: Sequence[int]) -> str:
        return name_ranks(ranks) + (f" on {self._slots[ranks[0]].host.name}" if self._slots else "")
