"""The supervisor's handle on the fork server."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence

from trainmark.cluster.channel import Channel

_BOOT = (
    "import sys; sys.path[:] = sys.argv[4:]; from trainmark.cluster.forkserver import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split())"
)
GROUP_LIBRARIES = ("trainmark.cluster.worker.rank",)
# The first DDP wrapper or optimizer imports _dynamo, which costs more than torch itself.
TRAINING_LIBRARIES = (*GROUP_LIBRARIES, "torch._dynamo")
LOADING_LIBRARIES = ("trainmark.benchmarks.storage.epochs",)
# Read when a process starts or torch is imported, so a change needs a new server.
_STARTUP_VARIABLES = ("TORCH", "PYTORCH", "PYTHON", "OMP_", "MKL_", "OPENBLAS_", "KMP_", "MALLOC_", "LD_")
_KEPT_SERVERS = 4  # each holds up to 600 MiB that a later run could use
_EXIT_WAIT_S = 5.0
_LOCK = threading.Lock()


def rank_environment() -> dict[str, str]:
    """This process's variables. As in torchrun, a rank has one compute thread unless told otherwise."""
    return {"OMP_NUM_THREADS": "1"} | dict(os.environ)


class ForkServer:
    """Starts a fork server, without waiting for it. The server ends with this object, or at exit."""

    def __init__(self, libraries: tuple[str, ...]) -> None:
        self.libraries = libraries
        self.control, theirs = socket.socketpair()
        with theirs:
            words = [str(theirs.fileno()), str(os.getpid()), " ".join(libraries), *map(str, sys.path)]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *words],
                env=rank_environment(),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C goes to the supervisor alone, which ends the ranks in order
            )
        weakref.finalize(self, _end, self._process, self.control, os.getpid())

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def fork(self, preload: Sequence[str], output_fds: tuple[int, int]) -> tuple[Channel, Channel]:
        """Ask for a rank. Returns the server's channel about it, and the rank's own."""
        status, their_status = socket.socketpair()
        channel, their_channel = socket.socketpair()
        with their_status, their_channel:
            Channel(status).send(list(preload))
            self.hand_over(their_status, their_channel, output_fds)
        return Channel(status), Channel(channel)

    def hand_over(self, status: socket.socket, channel: socket.socket, output_fds: tuple[int, int]) -> None:
        """Ask for a rank for whoever holds the other ends of these sockets."""
        channel.setblocking(True)
        socket.send_fds(self.control, [b"f"], [status.fileno(), channel.fileno(), *output_fds])

    def extend(self, libraries: tuple[str, ...]) -> None:
        """Have the server import these too, without waiting for it."""
        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.suppress(ConnectionError):
            Channel(ours).send(libraries)
            socket.send_fds(self.control, [b"i"], [theirs.fileno()])
        self.libraries = libraries

    def cpu_s(self) -> float:
        """CPU time of the server and of every rank that it has reaped."""
        import psutil  # not above, since a command starts its server before it imports anything slow

        try:
            return sum(psutil.Process(self._process.pid).cpu_times()[:4])
        except psutil.Error:
            return 0.0


def _end(server: subprocess.Popen[bytes], control: socket.socket, owner: int) -> None:
    if os.getpid() != owner:
        return
    control.close()
    server.terminate()
    try:
        server.wait(_EXIT_WAIT_S)
    except subprocess.TimeoutExpired:
        server.kill()
        server.wait()


def warm_spawner(libraries: tuple[str, ...] = TRAINING_LIBRARIES) -> ForkServer:
    """This process's fork server for `libraries`. The last few are kept, so later jobs need not wait."""
    with _LOCK:
        if not _spawner(*_identity(), libraries).alive:
            _spawner.cache_clear()
        return _spawner(*_identity(), libraries)


def start_early(libraries: tuple[str, ...]) -> None:
    """Start a server with what is surely needed. It becomes the first that is asked for."""
    _unclaimed(*_identity()).append(ForkServer(libraries))


def _identity() -> tuple[int, frozenset[tuple[str, str]]]:
    return os.getpid(), frozenset(
        item for item in os.environ.items() if item[0].startswith(_STARTUP_VARIABLES)
    )


@functools.cache
def _unclaimed(_pid: int, _startup: frozenset[tuple[str, str]]) -> list[ForkServer]:
    return []


@functools.lru_cache(maxsize=_KEPT_SERVERS)
def _spawner(pid: int, startup: frozenset[tuple[str, str]], libraries: tuple[str, ...]) -> ForkServer:
    if early := _unclaimed(pid, startup):
        (spawner := early.pop()).extend(libraries)
        return spawner
    return ForkServer(libraries)
