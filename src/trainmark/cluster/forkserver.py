"""The process that ranks are forked from. It imports torch or other libraries once, and never touches CUDA.

When a rank exits, or the supervisor closes its channel for that rank or dies, the server kills the rank's
Unix process group, reaps the rank, and reports its exit code. `multiprocessing`'s fork server will not do,
because it re-imports the user's main module and shares its preload list with the user's own pools.
"""

import contextlib
import gc
import importlib
import os
import select
import signal
import socket
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NoReturn

from trainmark.cluster.channel import Channel

_PARENT_CHECK_S = 0.5


@dataclass(frozen=True)
class Started:
    pid: int


@dataclass(frozen=True)
class Exited:
    code: int  # or minus the number of the signal that killed the rank


class _Server:
    def __init__(self, control: socket.socket, parent: int) -> None:
        self._control = control
        self._parent = parent
        self._children: dict[int, Channel] = {}
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()

    def serve(self) -> None:
        self._wakeup_writer.setblocking(False)
        signal.set_wakeup_fd(self._wakeup_writer.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        try:
            # A fork of the supervisor may keep the control socket open, so its closing is not proof enough.
            while os.getppid() == self._parent and self._poll():
                pass
        finally:
            for pid in list(self._children):
                self._kill_and_reap(pid)

    def _poll(self) -> bool:
        """Wait for events and handle them. Return False once the control socket has closed."""
        poller = select.poll()
        child_sockets = [status.socket for status in self._children.values()]
        for sock in (self._control, self._wakeup_reader, *child_sockets):
            poller.register(sock, select.POLLIN)
        ready = {fd for fd, _ in poller.poll(_PARENT_CHECK_S * 1000)}
        if self._wakeup_reader.fileno() in ready:
            self._wakeup_reader.recv(4096)
        for pid, status in list(self._children.items()):
            # WNOWAIT leaves it unreaped, so that its pid cannot be reused before its group is killed.
            exited = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if exited or status.socket.fileno() in ready:
                self._kill_and_reap(pid)
        if self._control.fileno() in ready:
            request, fds, _, _ = socket.recv_fds(self._control, 1, 4)
            if not request:
                return False
            if request == b"i":
                with socket.socket(fileno=fds[0]) as requester:
                    _import(Channel(requester).receive())
            else:
                self._fork(*fds)
        return True

    def _fork(self, status_fd: int, *rank_fds: int) -> None:
        status = Channel(socket.socket(fileno=status_fd))
        status.socket.setblocking(True)
        try:
            _import(status.receive())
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

    def _kill_and_reap(self, pid: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        _, wait_status = os.waitpid(pid, 0)
        status = self._children.pop(pid)
        with contextlib.suppress(OSError), status.socket:
            status.send(Exited(os.waitstatus_to_exitcode(wait_status)))


def _import(modules: Iterable[str]) -> None:
    gc.disable()  # importing torch allocates much and frees little
    for module in modules:
        importlib.import_module(module)
    gc.freeze()  # or the collector would dirty, and so copy, every page of the heap in each rank
    gc.enable()


def main(control_fd: int, parent: int, libraries: list[str]) -> NoReturn:
    _import((*libraries, "trainmark.cluster.worker.main"))
    _Server(socket.socket(fileno=control_fd), parent).serve()
    os._exit(0)  # tearing torch down takes a second, and there is nothing to save
