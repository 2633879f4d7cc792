"""How the processes that a launcher started find the first of them.

The first makes a card with its addresses and a secret, and each launcher has a way to pass that on. Where
there is none, all work out the same card from the launcher's variables.
"""

import contextlib
import hashlib
import os
import re
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import psutil

from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.host import network
from trainmark.cluster.launchers import environment
from trainmark.cluster.launchers.environment import LaunchEnv
from trainmark.cluster.private_files import read_privately, write_privately
from trainmark.cluster.spawner import GROUP_LIBRARIES
from trainmark.cluster.worker.base import Worker
from trainmark.core.errors import RankError, RunError, UsageError
from trainmark.core.units import format_seconds

_NAME = "trainmark"
_MAX_ADDRESSES = 12
_USUAL_PORT = 29500
# Below those that Linux hands out by itself.
_SLURM_PORTS = range(20000, 29000, 3)
_JOB_VARIABLES = (
    "TRAINMARK_SECRET",
    "SLURM_JOB_ID",
    "SLURM_SRUN_COMM_PORT",
    "OMPI_MCA_orte_precondition_transports",
)
_FOR_OPEN_MPI = {
    # Neither its start nor its end is to wait for the other ranks.
    "OMPI_MCA_async_mpi_init": "1",
    "OMPI_MCA_async_mpi_finalize": "1",
    "OMPI_MCA_pmix_base_async_modex": "1",
    "OMPI_MCA_pmix_base_collect_data": "0",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,tcp",
}


@dataclass(frozen=True)
class Endpoint:
    addresses: tuple[str, ...]
    ports: tuple[int, ...]
    secret: str = ""

    @property
    def key(self) -> bytes:
        shared = () if self.secret else (os.environ.get(name, "") for name in _JOB_VARIABLES)
        return hashlib.sha256(os.fsencode("\n".join((self.secret, *shared)))).digest()

    @property
    def listening_address(self) -> str:
        return network.LOOPBACK if self.secret and self.addresses == (network.LOOPBACK,) else ""

    def __str__(self) -> str:
        return f"{' or '.join(self.addresses)}, port {self.ports[0]}"

    def pack(self) -> str:
        return f"{self.secret}/{self.ports[0]}/{','.join(self.addresses)}"

    @classmethod
    def unpack(cls, text: str) -> "Endpoint":
        secret, port, addresses = text.strip().split("/")
        return cls(tuple(addresses.split(",")), (int(port),), secret)


class RendezvousBackend(Protocol):
    def draft(self) -> Endpoint:
        """Where the first process is to listen. A port of 0 is any."""

    def post(self, card: Endpoint) -> None: ...

    def cards(self, deadline: float) -> Iterator[Endpoint]:
        """What the board shows, each time that it is asked, until the deadline."""

    def __str__(self) -> str:
        """Where a card was looked for."""


def board_for(place: LaunchEnv, cluster: Cluster, timeout_s: float) -> RendezvousBackend:
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if port and not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(f"MASTER_PORT={port} is not a port")
    if place.on_one_host:
        return _Folder(environment.private_folder(place) / "card")
    if place.kind == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _TorchrunStore(str(address), int(port or _USUAL_PORT), cluster, timeout_s)
    if place.kind == "Slurm":
        first = _SLURM_PORTS[int.from_bytes(Endpoint((), ()).key) % len(_SLURM_PORTS)]
        ports = (int(port),) if port else (first, first + 1, first + 2)
        return _Fixed(Endpoint((address or _first_slurm_node(),), ports))
    if place.kind == "MPICH" and not address and "PMI_FD" in os.environ:
        return _Pmi(timeout_s)
    if address:
        return _Fixed(Endpoint((address,), (int(port or _USUAL_PORT),)))
    return _Mpi(place, timeout_s)


def _own_card() -> Endpoint:
    addresses = [each.address for each in network.interfaces()[:_MAX_ADDRESSES]]
    return Endpoint((*addresses, network.LOOPBACK), (0,), secrets.token_hex(16))


def _until(deadline: float) -> Iterator[None]:
    pause_s = 0.01
    yield
    while time.monotonic() < deadline:
        time.sleep(pause_s := min(0.25, pause_s * 1.3))
        yield


def _first_slurm_node() -> str:
    """Its name, unless only Slurm knows that."""
    name = environment.first_node(os.environ.get("SLURM_STEP_NODELIST", ""))
    try:
        socket.gethostbyname(name)
    except OSError:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            shown = subprocess.run(["scontrol", "show", "node", name], capture_output=True, timeout=20)
            if found := re.search(r"NodeAddr=(\S+)", shown.stdout.decode(errors="replace")):
                return found[1]
    return name


@dataclass
class _Fixed:
    card: Endpoint

    def draft(self) -> Endpoint:
        return self.card

    def post(self, card: Endpoint) -> None:
        pass

    def cards(self, deadline: float) -> Iterator[Endpoint]:
        return (self.card for _ in _until(deadline))

    def __str__(self) -> str:
        return str(self.card)


@dataclass
class _Folder:
    path: Path

    def draft(self) -> Endpoint:
        return replace(_own_card(), addresses=(network.LOOPBACK,))

    def post(self, card: Endpoint) -> None:
        write_privately(self.path, card.pack().encode())

    def cards(self, deadline: float) -> Iterator[Endpoint]:
        for _ in _until(deadline):
            if data := read_privately(self.path):
                yield Endpoint.unpack(data.decode())

    def __str__(self) -> str:
        return str(self.path.parent)


@dataclass
class _TorchrunStore:
    """After a restart it may still show the last card, so it is read again and again.

    The restart count cannot tell the cards apart, since it may differ between hosts.
    """

    address: str
    port: int
    cluster: Cluster
    timeout_s: float

    def draft(self) -> Endpoint:
        return _own_card()

    def post(self, card: Endpoint) -> None:
        self._exchange(card.pack())

    def cards(self, deadline: float) -> Iterator[Endpoint]:
        for _ in _until(deadline):
            if text := self._exchange(None):
                yield Endpoint.unpack(text)

    def _exchange(self, text: str | None) -> str | None:
        """In a rank, since the fork server imports torch anyway and this process need not."""
        self.cluster.prepare(GROUP_LIBRARIES)
        executor = JobExecutor(False, self.timeout_s + 5, cluster=self.cluster, group=False)
        try:
            return executor.run(_use_store, self.address, self.port, text, self.timeout_s, ranks=1)[0]
        except RankError as error:
            raise RunError(f"cannot reach {self}: {error.reason}") from None

    def __str__(self) -> str:
        return f"torchrun's store at {self.address}, port {self.port}"


def _use_store(_: Worker, address: str, port: int, text: str | None, timeout_s: float) -> str | None:
    import torch.distributed as dist

    store = dist.TCPStore(address, port, timeout=timedelta(seconds=timeout_s))
    name = f"{_NAME}/{os.environ['TORCHELASTIC_RUN_ID']}"
    if text:
        store.set(name, text)
    return store.get(name).decode() if store.check([name]) else None


@dataclass
class _Pmi:
    """The name service of MPICH's launcher. It needs no barrier, so a rank that is missing holds up none."""

    timeout_s: float

    def draft(self) -> Endpoint:
        return _own_card()

    def post(self, card: Endpoint) -> None:
        with self._talking() as line:
            self._ask(line, f"publish_name service={_NAME} port={card.pack()}", "publish_result")

    def cards(self, deadline: float) -> Iterator[Endpoint]:
        with self._talking() as line:
            answers = (
                self._ask(line, f"lookup_name service={_NAME}", "lookup_result") for _ in _until(deadline)
            )
            text = next((each["port"] for each in answers if each.get("rc", "0") == "0"), None)
        if text:
            yield from _Fixed(Endpoint.unpack(text)).cards(deadline)

    @contextlib.contextmanager
    def _talking(self) -> Iterator[socket.socket]:
        try:
            with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as line:
                line.settimeout(self.timeout_s)
                self._ask(line, "init pmi_version=1 pmi_subversion=1", "response_to_init")
                yield line
                self._ask(line, "finalize", "finalize_ack")
        except (OSError, KeyError) as error:
            raise RunError(
                f"cannot talk to mpiexec ({error}), which answers only the first command that it starts; "
                "give all ranks MASTER_ADDR, the address of the first"
            ) from None

    @staticmethod
    def _ask(line: socket.socket, request: str, expected: str) -> dict[str, str]:
        line.sendall(f"cmd={request}\n".encode())
        with line.makefile("rb", buffering=0) as answers:
            answer = dict(re.findall(r"(\w+)=(\S*)", answers.readline().decode(errors="replace")))
        if answer.get("cmd") != expected:
            raise OSError(f"it did not answer {request.split()[0]}")
        return answer

    def __str__(self) -> str:
        return "mpiexec's name service"


def _open_mpi_variables() -> dict[str, str]:
    """mpi4py would load whichever MPI it finds first. The launcher's lies beside its programs, if not among
    the system's libraries."""
    library = Path("libmpi.so.40")
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if ancestor.name().startswith(("prte", "orte", "mpiexec", "mpirun")):
                library = next(Path(ancestor.exe()).parent.parent.glob(f"lib*/{library}"), library)
                break
    return _FOR_OPEN_MPI | {"MPI4PY_LIBMPI": str(library)}


@dataclass
class _Mpi:
    """In a process of its own, because MPI may wait without end, and dislikes forks."""

    place: LaunchEnv
    timeout_s: float

    def draft(self) -> Endpoint:
        return _own_card()

    def post(self, card: Endpoint) -> None:
        self._relay(card.pack())

    def cards(self, deadline: float) -> Iterator[Endpoint]:
        return _Fixed(Endpoint.unpack(self._relay(""))).cards(deadline)

    def _relay(self, text: str) -> str:
        other_way = "or give all ranks MASTER_ADDR, the address of the first"
        try:
            done = subprocess.run(
                [sys.executable, "-m", "trainmark.cluster.launchers.mpi_relay"],
                input=text,
                capture_output=True,
                text=True,
                errors="replace",
                env=(_open_mpi_variables() if self.place.kind == "Open MPI" else {}) | dict(os.environ),
                timeout=self.timeout_s,
                close_fds=False,
            )
        except subprocess.TimeoutExpired:
            raise RunError(
                f"rank {self.place.rank} did not hear from {'rank 0' if self.place.rank else 'all'} "
                f"through MPI within {format_seconds(self.timeout_s)}; all must run this command"
            ) from None
        if "No module named 'mpi4py'" in done.stderr:
            raise UsageError(
                f"ranks on several hosts of {self.place.kind} find each other through mpi4py; run "
                f"pip install '.[mpi]' in trainmark's folder, {other_way}"
            )
        if done.returncode or not (found := re.search(r"^(\d+) (\S*) *$", done.stdout, re.M)):
            said = [line for line in done.stderr.splitlines() if line.strip("-* ")] or ["it said nothing"]
            raise RunError(f"MPI failed on rank {self.place.rank}: {said[-1]}; mend that, {other_way}")
        if int(found[1]) != self.place.size:
            raise UsageError(
                f"the job has split: {self.place.kind} started {self.place.size} ranks, and the MPI library "
                f"sees {found[1]}, so it is not the launcher's; set MPI4PY_LIBMPI to that, {other_way}"
            )
        return found[2]

    def __str__(self) -> str:
        return "MPI"
