"""The cluster under a launcher. Rank 0's process is the supervisor, and the others are its node agents."""

import contextlib
import logging
import os
import queue
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import psutil

from trainmark.cluster.base import Cluster, HostError, JoinError
from trainmark.cluster.channel import Channel, RankChannels
from trainmark.cluster.host import facts
from trainmark.cluster.launchers import membership
from trainmark.cluster.launchers.auth import AuthListener
from trainmark.cluster.launchers.joining import Arrivals
from trainmark.cluster.launchers.obstacles import Patience
from trainmark.cluster.launchers.rendezvous import choose_backend
from trainmark.cluster.node_agent import MIN_ANSWER_S, NodeAgent, Slot, UnansweredError
from trainmark.core.errors import RunError
from trainmark.core.launch_env import LaunchEnv
from trainmark.core.units import name_ranks

T = TypeVar("T")

_LOG = logging.getLogger(__name__)
_FAILED_EXIT_CODE = 3
_CLOCK_READINGS = 5
_POLL_S = 0.2
_LAST_LOOK_S = 0.002
_CLEANUP_TIMEOUT_S = 5.0
_REPLY_MARGIN_S = 3.0  # an agent gives up first, so that it can say what has stalled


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


def ignore_failure_notices() -> None:
    """MPICH tells of a dead process by SIGUSR1, whose handler crashes once the rendezvous has ended MPI."""
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)


class LaunchedCluster(Cluster):
    """Has one slot for each process of the launcher. When it closes, the others exit with `exit_code`."""

    def __init__(self, env: LaunchEnv, timeout_s: float, *, needs_all: bool = True) -> None:
        """Unless it `needs_all`, the job goes on if at least half of the processes join."""
        super().__init__(NodeAgent(timeout_s))
        self.exit_code, self.launcher, self.size = _FAILED_EXIT_CODE, env.kind, env.size
        self._env, self._timeout_s, self._needs_all = env, timeout_s, needs_all
        self._reply_timeout_s = max(timeout_s, MIN_ANSWER_S) + _REPLY_MARGIN_S
        self._arrivals = Arrivals(env, timeout_s, needs_all)
        self._forked: queue.SimpleQueue[tuple[Fork, str, Channel]] = queue.SimpleQueue()
        self._agents: dict[int, Channel] = {}
        """The channel to each node agent, by rank. Rank 0's agent is in this process, and needs none."""
        self._lost: set[int] = set()
        self._slots: list[Slot] = []
        self._host_names = {0: facts.name()}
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
        _LOG.debug("Sending exit code %d to the other processes", self.exit_code)
        for channel in self._arrivals.connections:
            with contextlib.suppress(OSError), channel.socket:
                channel.socket.settimeout(1)
                channel.send(self.exit_code)

    def gather(self, say: Callable[[str], None] = _LOG.debug) -> None:
        """Wait for all processes to join. Raise UsageError or JoinError unless they form one job."""
        facts.allow_sockets(self._env.size)
        try:
            self._place(self._rendezvous(say))
            if not self._needs_all:
                ignore_failure_notices()
            self.joining_s = max(0.0, time.time() - psutil.Process().create_time())
        except JoinError:
            raise
        except RunError as error:
            raise JoinError(str(error), self._arrivals.hosts()) from None

    def _place(self, hellos: Sequence[membership.Hello]) -> None:
        """Learn each process's slot, and number the ranks host by host."""
        self._agents = self._arrivals.channels
        self._host_names = {each["rank"]: each["host"] for each in hellos}
        self.restarts_left = min(each["restarts_left"] for each in hellos)
        slots = self._find_slots(list(self._host_names))
        self.absent, self.size = self._arrivals.absent(slots.keys()), len(slots)
        order = membership.order_by_host(slots)
        self._agents = {rank: self._agents[theirs] for rank, theirs in enumerate(order) if rank}
        self._slots = membership.assign_addresses([slots[theirs] for theirs in order])
        self._host_names, self._lost = {rank: slot.host.name for rank, slot in enumerate(self._slots)}, set()
        for rank, slot in enumerate(self._slots):
            message = "rank %d (the launcher's %d) is on %s at %s, with a clock offset of %+.6f s"
            _LOG.debug(message, rank, order[rank], slot.host.name, slot.address, slot.clock_offset_s)
        self._notes = list(membership.notes_on(self._slots, order))
        if hasattr(os, "sched_setaffinity"):  # the supervisor must not crowd rank 0 off its one core
            first_host = self.slots(self.layout(len(slots))[0])
            with contextlib.suppress(OSError):
                os.sched_setaffinity(0, {cpu for slot in first_host for cpu in slot.cpus})

    def _find_slots(self, ranks: Sequence[int]) -> dict[int, Slot]:
        """Return the slot of each of the launcher's ranks, except lost ones that the job can spare."""
        described, failures = self._ask(ranks, NodeAgent.describe, (), self._reply_timeout_s)
        self._lost |= {*ranks} - described.keys() - failures.keys()
        if self._needs_all:
            self._raise_if_lost(ranks)
        slots = {0: described[0]}
        for rank in ranks[1:]:
            try:
                [slot] = [described[rank]] if rank in described else self.ask([rank], NodeAgent.describe)
                slots[rank] = self._measure_slot(rank, slot)
            except HostError:
                if self._needs_all:
                    raise
        return slots

    def slots(self, ranks: int) -> list[Slot]:
        if ranks > len(self._slots):
            raise RunError(f"a job needs {ranks} ranks, and the launcher has started {len(self._slots)}")
        return self._slots[:ranks]

    def prepare(self, libraries: tuple[str, ...]) -> None:
        pids = self.ask(range(len(self._slots) or 1), NodeAgent.prepare, libraries)
        _LOG.debug("Fork servers %s, by rank, import %s", pids, libraries)

    def fork(
        self, ranks: Sequence[int], preload: Sequence[str], output_fds: tuple[int, int]
    ) -> Iterator[RankChannels]:
        self._request_id += 1
        self._raise_if_lost(ranks)
        for rank in filter(None, ranks):
            self._send(rank, Fork(self._request_id, rank, quiet=not {*output_fds} <= {1, 2}))
        self._raise_if_lost(ranks)
        arrived: dict[tuple[int, str], Channel] = {}
        silent_s = 0.0  # polls are counted, so that a suspended job loses no process
        try:
            for rank in ranks:
                if rank == 0:
                    yield self.agent.fork_server.fork(preload, output_fds)
                    continue
                while not ((rank, "server") in arrived and (rank, "rank") in arrived):
                    with contextlib.suppress(queue.Empty):
                        fork, end, channel = self._forked.get(timeout=_POLL_S)
                        if fork.request_id == self._request_id:
                            arrived[fork.rank, end] = channel
                        else:
                            channel.socket.close()
                        continue
                    silent_s += _POLL_S
                    if silent_s > self._reply_timeout_s or self._agents[rank].is_closed():
                        self._lost.add(rank)
                        self._raise_if_lost([rank])
                arrived[rank, "server"].send(list(preload))
                yield RankChannels(arrived.pop((rank, "server")), arrived.pop((rank, "rank")))
        finally:
            for channel in arrived.values():
                channel.socket.close()

    def ask(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> list[T]:
        answers, failures = self._ask(ranks, method, args, self._reply_timeout_s)
        self._lost |= {*ranks} - answers.keys() - failures.keys()
        self._raise_if_lost(ranks)
        for rank, failure in failures.items():
            raise HostError(f"{self._name([rank])}: {failure}", [self._host_names[rank]])
        return [answers[rank] for rank in ranks]

    def ask_reachable(self, ranks: Sequence[int], method: Callable[..., T], *args: Any) -> dict[int, T]:
        answers, failures = self._ask(ranks, method, args, _CLEANUP_TIMEOUT_S)
        if failures:
            _LOG.debug("%s failed, by rank: %s", method.__name__, failures)
        return answers

    def has_lost_a_process(self) -> bool:
        return any(connection.is_closed() for connection in self._agents.values())

    def _ask(
        self, ranks: Sequence[int], method: Callable[..., T], args: tuple[Any, ...], timeout_s: float
    ) -> tuple[dict[int, T], dict[int, str]]:
        """Return the answers and the failures, by rank. An agent that is silent has neither."""
        self._request_id += 1
        for rank in filter(None, ranks):
            self._send(rank, Call(self._request_id, method, args))
        answers, failures = dict[int, T](), dict[int, str]()
        if 0 in ranks:
            try:
                answers[0] = method(self.agent, *args)
            except UnansweredError as error:
                failures[0] = str(error)
        for rank in (each for each in ranks if each and each not in self._lost):
            try:
                while (reply := self._agents[rank].receive(timeout_s))[0] != self._request_id:
                    pass  # a late answer to a request that timed out
            except TimeoutError:
                timeout_s = _LAST_LOOK_S  # the others have had as long
                continue
            except (EOFError, OSError):
                continue
            _, failure, answer = reply
            if failure:
                failures[rank] = failure
            else:
                answers[rank] = answer
        return answers, failures

    def _rendezvous(self, say: Callable[[str], None]) -> list[membership.Hello]:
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
        return self._arrivals.wait(endpoint, self._listener, Patience(env, self._timeout_s, say))

    def _on_connect(self, message: Any, address: str, channel: Channel) -> None:
        """Route a new connection by its first message. This runs in the listener's threads."""
        if isinstance(message, dict):
            self._arrivals.put(message, address, channel)  # type: ignore[arg-type]
        elif isinstance(message, int):  # a signal that another process got
            channel.socket.close()
            os.kill(os.getpid(), message)
        else:  # one of the two sockets of a new rank
            fork, end = message
            self._forked.put((fork, end, channel))

    def _measure_slot(self, rank: int, slot: Slot) -> Slot:
        """Return the slot with its addresses, and the clock offset from the fastest round trip."""
        connection, readings = self._agents[rank].socket, []
        for _ in range(_CLOCK_READINGS):
            before = time.monotonic()
            [theirs] = self.ask([rank], NodeAgent.clock)
            after = time.monotonic()
            readings.append((after - before, (before + after) / 2 - theirs))
        peer, local = self._arrivals.addresses[rank], connection.getsockname()[0]
        return replace(slot, address=peer, supervisor_address=local, clock_offset_s=min(readings)[1])

    def _send(self, rank: int, message: object) -> None:
        if rank not in self._lost:
            try:
                self._agents[rank].send(message, self._reply_timeout_s)
            except OSError:
                self._lost.add(rank)

    def _raise_if_lost(self, ranks: Sequence[int]) -> None:
        if lost := [rank for rank in ranks if rank in self._lost]:
            message = f"the process that the launcher started for {self._name(lost)} is gone or frozen"
            raise HostError(message, self._hosts_of(lost))

    def _hosts_of(self, ranks: Sequence[int]) -> list[str]:
        return list(dict.fromkeys(self._host_names[rank] for rank in ranks))

    def _name(self, ranks: Sequence[int]) -> str:
        return name_ranks(ranks, self._hosts_of(ranks))
