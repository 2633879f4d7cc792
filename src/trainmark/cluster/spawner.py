"""Start fork servers, ask them for ranks, and keep idle ones for later jobs."""

import contextlib
import functools
import os
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Sequence

from trainmark.cluster.channel import Channel, RankChannels

_BOOT = (
    "import sys; sys.path[:] = sys.argv[4:]; from trainmark.cluster.forkserver import main; "
    "main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3].split())"
)
GROUP_LIBRARIES = ("trainmark.cluster.worker.rank",)
# The first DDP wrapper or optimizer imports _dynamo, which costs more than torch itself.
TRAINING_LIBRARIES = (*GROUP_LIBRARIES, "torch._dynamo")
LOADING_LIBRARIES = ("trainmark.benchmarks.storage.epochs",)
# These are read when a process starts or imports torch, so a change to one needs a new server.
_STARTUP_VARIABLES = (
    *("TORCH", "PYTORCH", "PYTHON", "OMP_", "MKL_", "OPENBLAS_", "KMP_", "MALLOC_", "LD_"),
    *("HIP_", "HSA_", "ROCR_", "RCCL_", "UCX_"),  # a ROCm build of torch loads these libraries with itself
)
_MAX_IDLE_SERVERS = 4  # each holds up to 600 MiB that a later run could use
_EXIT_WAIT_S = 5.0
_QUEUE_TIMEOUT_S = 300.0  # hundreds of requests fit into the socket, and wait there while the server imports
_LOCK = threading.Lock()


def rank_environment() -> dict[str, str]:
    """Return this process's variables. As in torchrun, a rank has one compute thread by default."""
    return {"OMP_NUM_THREADS": "1"} | dict(os.environ)


class ForkServer:
    """Starts a fork server, without waiting for it. The server ends with this object, or at exit."""

    def __init__(self, libraries: tuple[str, ...]) -> None:
        self.libraries = libraries
        self.control, theirs = socket.socketpair()
        self.control.settimeout(_QUEUE_TIMEOUT_S)
        self._is_abandoned = False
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
        self.pid = self._process.pid
        weakref.finalize(self, _stop_server, self._process, self.control, os.getpid())

    @property
    def alive(self) -> bool:
        return not self._is_abandoned and self._process.poll() is None

    def abandon(self) -> None:
        """Kill a server that no longer answers, so that the next job gets a new one."""
        self._is_abandoned = True
        self._process.kill()

    def fork(self, preload: Sequence[str], output_fds: tuple[int, int]) -> RankChannels:
        """Ask the server for a rank, and return the supervisor's channels for it."""
        to_server, server_end = socket.socketpair()
        to_rank, rank_end = socket.socketpair()
        with server_end, rank_end:
            Channel(to_server).send(list(preload))
            self.fork_on(server_end, rank_end, output_fds)
        return RankChannels(Channel(to_server), Channel(to_rank))

    def fork_on(self, server_end: socket.socket, rank_end: socket.socket, output_fds: Sequence[int]) -> None:
        """Ask the server for a rank whose supervisor holds the other ends of these sockets."""
        rank_end.setblocking(True)
        socket.send_fds(self.control, [b"f"], [server_end.fileno(), rank_end.fileno(), *output_fds])

    def extend(self, libraries: tuple[str, ...]) -> None:
        """Have the server import these too, without waiting for it."""
        ours, theirs = socket.socketpair()
        with ours, theirs, contextlib.suppress(ConnectionError, TimeoutError):
            Channel(ours).send(libraries)
            socket.send_fds(self.control, [b"i"], [theirs.fileno()])
        self.libraries = libraries

    def cpu_s(self) -> float:
        """Return the CPU time of the server and of every rank that it has reaped."""
        import psutil  # not at the top, since a command starts its server before any slow import

        try:
            return sum(psutil.Process(self.pid).cpu_times()[:4])
        except psutil.Error:
            return 0.0


def _stop_server(server: subprocess.Popen[bytes], control: socket.socket, owner: int) -> None:
    if os.getpid() != owner:
        return
    control.close()
    for end in (server.terminate, server.kill):  # even SIGKILL does not end a process in state D
        end()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.wait(_EXIT_WAIT_S)


def get_fork_server(libraries: tuple[str, ...] = TRAINING_LIBRARIES) -> ForkServer:
    """Return a fork server that imports `libraries`. The last few are kept, so later jobs need not wait."""
    with _LOCK:
        if not _cached_server(*_cache_key(), libraries).alive:
            _cached_server.cache_clear()
        return _cached_server(*_cache_key(), libraries)


def start_early(libraries: tuple[str, ...]) -> None:
    """Start a server with libraries that are sure to be needed. The next `get_fork_server` takes it over."""
    _early_servers(*_cache_key()).append(ForkServer(libraries))


def _cache_key() -> tuple[int, frozenset[tuple[str, str]]]:
    startup = frozenset(item for item in os.environ.items() if item[0].startswith(_STARTUP_VARIABLES))
    return os.getpid(), startup


@functools.cache
def _early_servers(_pid: int, _startup: frozenset[tuple[str, str]]) -> list[ForkServer]:
    return []


@functools.lru_cache(maxsize=_MAX_IDLE_SERVERS)
def _cached_server(pid: int, startup: frozenset[tuple[str, str]], libraries: tuple[str, ...]) -> ForkServer:
    if early := _early_servers(pid, startup):
        (server := early.pop()).extend(libraries)
        return server
    return ForkServer(libraries)
