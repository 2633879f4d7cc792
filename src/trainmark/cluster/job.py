"""The supervisor of one job: it holds the rendezvous store, starts the ranks, listens, and reaps them."""

import contextlib
import pickle
import selectors
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any

from trainmark.cluster.base import Cluster, Link
from trainmark.cluster.channel import Heartbeat, Reported, Returned
from trainmark.cluster.failure_detection import Watch, find_death, find_error, find_silence
from trainmark.cluster.forkserver import Exited
from trainmark.cluster.host.network import LOOPBACK
from trainmark.cluster.task import Task
from trainmark.core.errors import RankError, RunError

_START_TIMEOUT_S = 300.0  # importing torch from a cold network file system can take minutes
_REAP_TIMEOUT_S = 30.0
# Another host may never answer, and a scheduler's SIGKILL follows its SIGTERM within half a minute.
_HURRIED_REAP_S = 5.0
_TURN_S = 0.05
# A killed rank's sockets close before its exit is reported, on a GPU long before, so a peer's error can
# arrive first. An error is believed once every other rank has shown that it lives, or after this long.
_ERROR_GRACE_S = 5.0
_SERVER_LOST = "the process that starts the ranks has ended; if it failed, its error is printed above"


class Job:
    """Use it as a context manager: on the way out, no process of the job is left."""

    def __init__(
        self, cluster: Cluster, ranks: int, task: Task, preload: Sequence[str], output_fds: tuple[int, int]
    ) -> None:
        self._cluster = cluster  # its fork server lasts only while something holds it
        self._task, self._reap_s = task, _REAP_TIMEOUT_S
        spans_hosts = len(cluster.layout(ranks)) > 1
        self._hosts = [slot.host.name if spans_hosts else None for slot in cluster.slots(ranks)]
        self._links: list[Link] = []
        self._watches: list[Watch] = []
        self._reports: list[tuple[int, object]] = []
        self._answered = False
        self._stack = contextlib.ExitStack()
        try:
            address = "" if spans_hosts else LOOPBACK
            port = self._stack.enter_context(_store(address, task.timeout_s)) if task.group else 0
            self._selector = self._stack.enter_context(selectors.DefaultSelector())
            self._stack.callback(self._reap)
            for link in cluster.fork(ranks, preload, output_fds):
                self._links.append(link)
            for rank, own_task in enumerate(cluster.assign(task, ranks, port)):
                self._start(rank, own_task)
        except BaseException as error:
            self._stack.close()
            if isinstance(error, EOFError | ConnectionError):
                raise RunError(_SERVER_LOST) from None
            if isinstance(error, OSError):
                raise RunError(f"cannot start {ranks} ranks: {error}") from None
            raise

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._reap_s = _HURRIED_REAP_S if failure and any(self._hosts) else _REAP_TIMEOUT_S
        self._stack.close()

    def wait(
        self,
        on_heartbeat: Callable[[Heartbeat], None] | None = None,
        on_report: Callable[[int, Any], None] | None = None,
    ) -> list[Any]:
        """The ranks' values in rank order. Raises RankError as soon as one has failed."""
        for watch in self._watches:
            watch.heard_at = watch.moved_at = time.monotonic()
        heard_after: float | None = None  # a rank that is heard after this has outlived the first error
        while not all(isinstance(watch.answer, Returned) for watch in self._watches):
            now = self._listen()
            while on_report and self._reports:
                on_report(*self._reports.pop(0))
            if failure := find_death(self._watches):
                raise failure
            if failure := find_error(self._watches):
                heard_after = heard_after or time.monotonic() + _TURN_S
                alive = all(watch.answer or watch.spoke_at > heard_after for watch in self._watches)
                if alive or now - heard_after > _ERROR_GRACE_S:
                    raise failure
            elif failure := find_silence(self._watches, now, self._task.timeout_s):
                raise failure
            if on_heartbeat:
                on_heartbeat(self._watches[0].heartbeat)
        return [_value(watch) for watch in self._watches]

    def _start(self, rank: int, task: Task) -> None:
        status, channel = self._links[rank]
        status.socket.settimeout(_START_TIMEOUT_S)
        status.receive()
        watch = Watch(rank, heard_at=0.0, moved_at=0.0, host=self._hosts[rank])
        self._watches.append(watch)
        channel.socket.settimeout(self._task.timeout_s)
        # If the rank is dead or frozen already, `wait` finds out and names it.
        with contextlib.suppress(ConnectionError, TimeoutError):
            channel.send(task)
        self._selector.register(status.socket, selectors.EVENT_READ, (watch, status))
        self._selector.register(channel.socket, selectors.EVENT_READ, (watch, channel))
        self._note(watch, status.pending())

    def _listen(self) -> float:
        """Take in what has arrived, and return the time up to which the ranks have been heard."""
        before = time.monotonic()
        ready = self._selector.select(_TURN_S)
        now = time.monotonic()
        for key, _ in ready:
            watch, channel = key.data
            try:
                self._note(watch, channel.poll())
                watch.heard_at = now
                if channel is self._links[watch.rank][1]:  # the other brings the news of its exit, in pieces
                    watch.spoke_at = now
            except EOFError:
                self._selector.unregister(channel.socket)
                if channel is self._links[watch.rank][0] and watch.exit_code is None:
                    if watch.host:
                        raise watch.blame("its host has dropped the connection") from None
                    raise RunError(_SERVER_LOST) from None
        if self._answered:  # one that was parked has waited for that rank, up to now
            for watch in self._watches:
                watch.moved_at = now if watch.heartbeat.parked else watch.moved_at
            self._answered = False
        # Time for which the supervisor itself was stopped, as by Ctrl-Z, is not the ranks' silence.
        if now - before > 10 * _TURN_S:
            for watch in self._watches:
                watch.heard_at = watch.moved_at = now
        return before

    def _note(self, watch: Watch, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, Exited):
                watch.exit_code = message.code
            elif isinstance(message, Reported):
                self._reports.append((watch.rank, message.value))
            elif isinstance(message, Heartbeat):
                if message.activity != watch.heartbeat.activity:
                    watch.moved_at = time.monotonic()
                watch.heartbeat = message
            else:
                watch.answer, self._answered = message, True

    def _reap(self) -> None:
        for link in self._links:
            for channel in link:
                with contextlib.suppress(OSError):
                    channel.socket.shutdown(socket.SHUT_WR)
        deadline = time.monotonic() + self._reap_s
        for rank, (status, channel) in enumerate(self._links):
            with contextlib.suppress(EOFError, OSError), status.socket, channel.socket:
                # The server closes this once the rank is reaped. One that it never started needs no wait.
                while rank < len(self._watches):
                    status.socket.settimeout(max(deadline - time.monotonic(), 0.001))
                    status.receive()


@contextlib.contextmanager
def _store(address: str, timeout_s: float) -> Iterator[int]:
    """Serve the rendezvous on a port that stays bound from the moment it is chosen."""
    import torch.distributed as dist

    listener = socket.create_server((address, 0), backlog=65535)
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        wait_for_workers=False,
        timeout=timedelta(seconds=max(timeout_s, 30)),
        master_listen_fd=listener.detach(),
    )
    try:
        yield port
    finally:
        del store


def _value(watch: Watch) -> Any:
    assert isinstance(watch.answer, Returned)
    data, watch.answer = watch.answer.value, Returned(b"")
    try:
        return pickle.loads(data)
    except Exception as error:
        raise RankError(watch.rank, "returning its value", f"it cannot be rebuilt here: {error!r}") from error
