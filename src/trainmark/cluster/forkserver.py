"""The process that ranks are forked from. It imports torch or other libraries once, and never touches CUDA.

When a rank exits, or the supervisor closes its channel for that rank or dies, the server kills the rank's
Unix process group, reaps the rank, and reports its exit code. `multiprocessing`'s fork server will not do,
because it re-imports the user's main module and shares its preload list with the user's own pools.
"""

import collections
import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from trainmark.cluster.channel import Channel

_PARENT_CHECK_S = 0.5
_NOTICE_INTERVAL_S = 1.0
_EXIT_WAIT_S = 3.0


@dataclass(frozen=True)
class Importing:
    """Says that the server makes progress. Importing torch from a cold network file system takes minutes."""


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Exited:
    code: int  # or minus the number of the signal that killed the rank


class _Request(NamedTuple):
    kind: bytes
    """`f` asks for a rank, and `i` for imports. It is empty if the control socket has closed."""
    fds: list[int]


class _Server:
    def __init__(self, control: socket.socket, parent: int) -> None:
        self._control = control
        self._parent = parent
        self._children: dict[int, Channel] = {}
        self._killed: set[int] = set()
        self._requests: collections.deque[_Request] = collections.deque()
        """Those that have been read and not yet served. Only the last can ask for a rank."""
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()

    def serve(self, libraries: Iterable[str]) -> None:
        _import(libraries, self._tell_next_supervisor)
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            # A fork of the supervisor may keep the control socket open, so its closing is not proof enough.
            while os.getppid() == self._parent and self._poll():
                pass
        finally:
            for pid in self._children:
                self._kill(pid)
            deadline = time.monotonic() + _EXIT_WAIT_S
            while self._children and time.monotonic() < deadline:
                self._reap()
                time.sleep(0.005)

    def _poll(self) -> bool:
        """Wait for events and handle them. Return False once the control socket has closed."""
        poller = select.poll()
        running = {pid: status.socket for pid, status in self._children.items() if pid not in self._killed}
        for sock in (self._control, self._wakeup_reader, *running.values()):
            poller.register(sock, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(0 if self._requests else _PARENT_CHECK_S * 1000)}
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)
        for pid, sock in running.items():
            if sock.fileno() in ready:
                self._kill(pid)
        self._reap()
        self._read_requests()
        if not self._requests:
            return True
        kind, fds = self._requests.popleft()
        if kind == b"i":
            with socket.socket(fileno=fds[0]) as requester:
                _import(Channel(requester).receive(), self._tell_next_supervisor)
        elif kind == b"f":
            self._fork(*fds)
        return bool(kind)

    def _read_requests(self) -> None:
        """Read up to the next request for a rank. A rank would inherit the sockets of any later one."""
        while all(each.kind == b"i" for each in self._requests) and _is_ready(self._control, select.POLLIN):
            self._requests.append(_Request(*socket.recv_fds(self._control, 1, 4)[:2]))

    def _tell_next_supervisor(self) -> None:
        self._read_requests()
        if self._requests and self._requests[-1].kind == b"f":
            with socket.socket(fileno=os.dup(self._requests[-1].fds[0])) as status:
                _tell_importing(status)

    def _fork(self, status_fd: int, *rank_fds: int) -> None:
        status = Channel(socket.socket(fileno=status_fd))
        status.socket.setblocking(True)
        try:
            _import(status.receive(), lambda: _tell_importing(status.socket))
            server = os.getpid()
            pid = os.fork()
            if pid == 0:
                status.socket.close()
                self._become_rank(server, *rank_fds)
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
            self._children[pid] = status
            status.send(Started(pid))
        except (EOFError, ConnectionError, TimeoutError):
            pass  # the supervisor was interrupted; the next poll kills the rank, if there is one
        finally:
            for fd in rank_fds:
                os.close(fd)

    def _become_rank(self, server: int, channel_fd: int, stdout_fd: int, stderr_fd: int) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            for sock in (self._control, self._wakeup_reader, self._wakeup_writer):
                sock.close()
            for status in self._children.values():
                status.socket.close()
            for fd, target in ((stdout_fd, 1), (stderr_fd, 2)):
                os.dup2(fd, target)
                os.close(fd)
            os.set_inheritable(channel_fd, False)
            worker = importlib.import_module("trainmark.cluster.worker.main")
            worker.serve(Channel(socket.socket(fileno=channel_fd)), server)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)

    def _kill(self, pid: int) -> None:
        self._killed.add(pid)
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)

    def _reap(self) -> None:
        """Report the ranks that have exited. One that hangs in the kernel must not hold up the others."""
        for pid in list(self._children):
            # WNOWAIT leaves it unreaped, so that its pid cannot be reused before its group is killed.
            if os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                self._kill(pid)
                _, wait_status = os.waitpid(pid, 0)
                self._killed.remove(pid)
                status = self._children.pop(pid)
                with contextlib.suppress(OSError), status.socket:
                    status.send(Exited(os.waitstatus_to_exitcode(wait_status)))


def _is_ready(sock: socket.socket, event: int) -> bool:
    poller = select.poll()
    poller.register(sock, event)
    return bool(poller.poll(0))


def _tell_importing(status: socket.socket) -> None:
    if _is_ready(status, select.POLLOUT):  # the supervisor may be waiting for another host first
        with contextlib.suppress(OSError):
            Channel(status).send(Importing())


class _ImportWatcher:
    """An entry of `sys.meta_path` that finds no module, but learns of each import."""

    def __init__(self, on_progress: Callable[[], None]) -> None:
        self._on_progress, self._last_at = on_progress, time.monotonic()

    def find_spec(self, *_: object, **__: object) -> None:
        if time.monotonic() - self._last_at > _NOTICE_INTERVAL_S:
            self._on_progress()
            self._last_at = time.monotonic()


def _import(modules: Iterable[str], on_progress: Callable[[], None]) -> None:
    gc.disable()  # importing torch allocates much and frees little
    sys.meta_path.insert(0, watcher := _ImportWatcher(on_progress))
    for module in modules:
        importlib.import_module(module)
    sys.meta_path.remove(watcher)
    gc.freeze()  # or the collector would dirty, and so copy, every page of the heap in each rank
    gc.enable()


def main(control_fd: int, parent: int, libraries: list[str]) -> NoReturn:
    _Server(socket.socket(fileno=control_fd), parent).serve((*libraries, "trainmark.cluster.worker.main"))
    os._exit(0)  # tearing torch down takes a second, and there is nothing to save
