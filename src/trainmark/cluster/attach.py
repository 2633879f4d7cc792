"""Running as one of the processes that `mpiexec` or `srun` started on one host.

The first becomes the supervisor. Each of the others starts a fork server and lends it to the first, so that
its rank keeps the cores and the variables that the launcher gave it. No MPI library is involved.
"""

import contextlib
import os
import shutil
import signal
import socket
import stat
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from trainmark.cluster import host
from trainmark.cluster.channel import Channel
from trainmark.cluster.spawner import Forker, rank_environment, warm_spawner
from trainmark.core.errors import RunError, UsageError
from trainmark.core.units import format_seconds, name_ranks

JOIN_TIMEOUT_S = 60.0

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# For each launcher: the variables of the rank, of the job's size, and of its ranks on this host.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("OMPI_COMM_WORLD_LOCAL_SIZE",)),
    ("PMI_RANK", "PMI_SIZE", ("MPI_LOCALNRANKS", "PMI_LOCAL_SIZE", "PALS_LOCAL_SIZE")),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ()),
)


class Place(NamedTuple):
    rank: int
    size: int
    variable: str
    """The one that holds the rank."""
    spans_hosts: bool


@dataclass(frozen=True)
class _Hello:
    rank: int
    arguments: list[str]
    cpus: list[int]
    environment: dict[str, str]


def find_place(environment: Mapping[str, str]) -> Place | None:
    """None unless a launcher started several processes."""

    def number(name: str) -> int | None:
        return int(text) if (text := environment.get(name, "")).isdecimal() else None

    for variable, size_name, local_names in _LAUNCHERS:
        if (rank := number(variable)) is None or (size := number(size_name)) is None:
            continue
        here = next(filter(None, map(number, local_names)), None)
        spans_hosts = here < size if here else (number("SLURM_STEP_NUM_NODES") or 1) > 1
        return Place(rank, size, variable, spans_hosts) if size > 1 else None
    return None


class Peers:
    """The first process's hold on the others. Each exits with `exit_code` when this closes."""

    def __init__(self, place: Place) -> None:
        self.exit_code, self.size = 1, place.size
        self._place = place
        self._joined: dict[int, tuple[Channel, _Hello]] = {}

    def __enter__(self) -> "Peers":
        return self

    def __exit__(self, *_error: object) -> None:
        for channel, _ in self._joined.values():
            with contextlib.suppress(OSError), channel.socket:
                channel.send(self.exit_code)

    def gather(self) -> None:
        size, deadline = self._place.size, time.monotonic() + JOIN_TIMEOUT_S
        with _listening(_meeting_point(self._place)) as listener:
            while missing := [rank for rank in range(1, size) if rank not in self._joined]:
                try:
                    listener.settimeout(max(0.001, deadline - time.monotonic()))
                    channel = Channel(listener.accept()[0])
                    channel.socket.settimeout(JOIN_TIMEOUT_S)
                    hello: _Hello = channel.receive()
                    channel.send(os.getpid())
                except (EOFError, OSError):
                    raise RunError(
                        f"{name_ranks(missing)} never joined at {listener.getsockname()} within "
                        f"{format_seconds(JOIN_TIMEOUT_S)}; all must run this command, on one host"
                    ) from None
                self._joined[hello.rank] = channel, hello
        if others := [
            rank for rank, (_, each) in sorted(self._joined.items()) if each.arguments != sys.argv[1:]
        ]:
            raise UsageError(f"{name_ranks(others)} got other arguments than rank 0; give all the same")

    def forkers(self, libraries: tuple[str, ...]) -> list[Forker]:
        """One for each rank. The supervisor then counts, and may use, the cores of all."""
        forkers: list[Forker] = [warm_spawner(libraries)]
        try:
            for channel, _ in self._joined.values():
                channel.send(libraries)
            for _, (channel, hello) in sorted(self._joined.items()):
                (control,) = socket.recv_fds(channel.socket, 1, 1)[1]
                forkers.append(Forker(socket.socket(fileno=control), hello.environment))
        except (OSError, ValueError):
            raise RunError("one of the processes that the launcher started has ended") from None
        if hasattr(os, "sched_setaffinity"):
            with contextlib.suppress(OSError):
                os.sched_setaffinity(
                    0, {*host.usable_cpus()}.union(*(each.cpus for _, each in self._joined.values()))
                )
        return forkers


def follow(place: Place) -> int:
    """What every process but the first does. Returns the first's exit code, for as long as that one lives."""
    path, deadline = _meeting_point(place), time.monotonic() + JOIN_TIMEOUT_S
    with socket.socket(socket.AF_UNIX) as connection:
        while not _is_private(path.parent) or connection.connect_ex(str(path)):
            if time.monotonic() > deadline:
                raise RunError(
                    f"rank {place.rank} found no rank 0 at {path} within {format_seconds(JOIN_TIMEOUT_S)}"
                )
            time.sleep(0.02)
        channel = Channel(connection)
        try:
            channel.send(_Hello(place.rank, sys.argv[1:], host.usable_cpus(), rank_environment()))
            first = channel.receive()
            for number in _SIGNALS:  # so that it saves what finished, and ends the ranks in order
                if signal.getsignal(number) != signal.SIG_IGN:
                    signal.signal(number, lambda received, _: _pass_on(first, received))
            while not isinstance(message := channel.receive(), int):
                socket.send_fds(connection, [b"s"], [warm_spawner(message).control.fileno()])
        except (EOFError, OSError):
            return 1
    return message


def _pass_on(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)


def _meeting_point(place: Place) -> Path:
    """Named after the launcher's own process: the nearest ancestor that was not given a rank.

    It is not under TMPDIR, which may differ between ranks, or be too long for a socket's name.
    """
    if place.spans_hosts:
        raise UsageError(f"the {place.size} ranks lie on several hosts, and this version runs on one")
    launcher = os.getppid()
    for ancestor in psutil.Process().parents():
        launcher = ancestor.pid
        try:
            if place.variable not in ancestor.environ():
                break
        except psutil.Error:
            break
    return Path(f"/tmp/trainmark-{os.getuid()}-{launcher}/socket")


def _is_private(folder: Path) -> bool:
    """Messages are pickles, so no other user may be able to send one."""
    try:
        found = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.getuid() and not found.st_mode & 0o077


@contextlib.contextmanager
def _listening(path: Path) -> Iterator[socket.socket]:
    if _is_private(path.parent):
        shutil.rmtree(path.parent, ignore_errors=True)  # of a run that was killed
    try:
        path.parent.mkdir(0o700)
    except OSError as error:
        raise RunError(f"cannot make {path.parent}, where the ranks meet: {error.strerror}") from None
    try:
        with socket.create_server(str(path), family=socket.AF_UNIX, backlog=1024) as listener:
            yield listener
    finally:
        shutil.rmtree(path.parent, ignore_errors=True)
