"""How the processes that a launcher started find rank 0.

Rank 0 publishes an `Endpoint`, with its addresses and a secret, through a backend that suits the launcher.
Where the launcher has no way to pass one on, all processes derive the same endpoint from its variables.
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
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Protocol

import psutil

from trainmark.cluster.base import Cluster
from trainmark.cluster.executor import JobExecutor
from trainmark.cluster.host import network
from trainmark.cluster.launchers.local_folder import private_folder
from trainmark.cluster.launchers.obstacles import Resolver
from trainmark.cluster.private_files import read_privately, write_privately
from trainmark.cluster.spawner import GROUP_LIBRARIES
from trainmark.cluster.worker.base import Worker
from trainmark.core.errors import RankError, RunError, UsageError, install_command
from trainmark.core.launch_env import (
    DEFAULT_PORT,
    GIVE_MASTER_ADDR,
    LaunchEnv,
    derived_port,
    first_slurm_node,
    master_address,
    master_port,
)
from trainmark.core.units import format_seconds

_NAME = "trainmark"
_MAX_ADDRESSES = 12
_SCONTROL_TIMEOUT_S = 20.0
_JOB_VARIABLES = (
    "TRAINMARK_SECRET",
    "SLURM_JOB_ID",
    "SLURM_SRUN_COMM_PORT",
    "OMPI_MCA_orte_precondition_transports",
)
_OPEN_MPI_VARIABLES = {
    # Neither MPI_Init nor MPI_Finalize may wait for the other ranks.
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
    secret: str = field(default="", repr=False)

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
    """Passes the endpoint from rank 0 to the other processes. `str(backend)` names it in messages."""

    def propose(self) -> Endpoint:
        """Return where rank 0 should listen: by default on all its addresses, and on any port (0)."""
        addresses = [each.address for each in network.interfaces()[:_MAX_ADDRESSES]]
        return Endpoint((*addresses, network.LOOPBACK), (0,), secrets.token_hex(16))

    def publish(self, endpoint: Endpoint) -> None: ...

    def poll(self, deadline: float) -> Iterator[Endpoint]:
        """Yield the published endpoint again and again, until the deadline."""


def choose_backend(env: LaunchEnv, cluster: Cluster, timeout_s: float) -> RendezvousBackend:
    address, port = os.environ.get("MASTER_ADDR"), master_port(os.environ)
    if env.on_one_host:
        return _Folder(private_folder(env) / "endpoint")
    if env.kind == "torchrun" and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return _TorchrunStore(str(address), port or DEFAULT_PORT, cluster, timeout_s)
    if ":" in (master_address(os.environ) or ""):
        raise UsageError(f"MASTER_ADDR={address} is an IPv6 address, and the hosts meet over IPv4")
    if env.kind == "Slurm":
        first = derived_port(Endpoint((), ()).key)
        ports = (port,) if port else (first, first + 1, first + 2)
        return _Fixed(Endpoint((address or _first_slurm_node(timeout_s),), ports))
    if env.kind == "MPICH" and not address and "PMI_FD" in os.environ:
        return _Pmi(timeout_s)
    if address:
        return _Fixed(Endpoint((address,), (port or DEFAULT_PORT,)))
    return _Mpi(env, timeout_s)


def _until(deadline: float) -> Iterator[None]:
    pause_s = 0.01
    yield
    while time.monotonic() < deadline:
        time.sleep(pause_s := min(0.25, pause_s * 1.3))
        yield


def _first_slurm_node(timeout_s: float) -> str:
    """Return the first node's name, or its address from scontrol if the name does not resolve."""
    name = first_slurm_node(os.environ)
    try:
        Resolver(timeout_s).address_of(name)
    except socket.gaierror:
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            command = ["scontrol", "show", "node", name]
            shown = subprocess.run(command, capture_output=True, timeout=min(timeout_s, _SCONTROL_TIMEOUT_S))
            if found := re.search(r"NodeAddr=(\S+)", shown.stdout.decode(errors="replace")):
                return found[1]
    return name


@dataclass
class _Fixed(RendezvousBackend):
    endpoint: Endpoint

    def propose(self) -> Endpoint:
        return self.endpoint

    def publish(self, endpoint: Endpoint) -> None:
        pass

    def poll(self, deadline: float) -> Iterator[Endpoint]:
        return (self.endpoint for _ in _until(deadline))

    def __str__(self) -> str:
        return str(self.endpoint)


@dataclass
class _Folder(RendezvousBackend):
    path: Path

    def propose(self) -> Endpoint:
        return replace(super().propose(), addresses=(network.LOOPBACK,))

    def publish(self, endpoint: Endpoint) -> None:
        write_privately(self.path, endpoint.pack().encode())

    def poll(self, deadline: float) -> Iterator[Endpoint]:
        for _ in _until(deadline):
            if data := read_privately(self.path):
                yield Endpoint.unpack(data.decode())

    def __str__(self) -> str:
        return str(self.path.parent)


@dataclass
class _TorchrunStore(RendezvousBackend):
    """torchrun's TCPStore. After a restart it may still hold the old endpoint, so it is read repeatedly.

    The restart count cannot tell the endpoints apart, since it may differ between hosts.
    """

    address: str
    port: int
    cluster: Cluster
    timeout_s: float

    def publish(self, endpoint: Endpoint) -> None:
        self._exchange(endpoint.pack())

    def poll(self, deadline: float) -> Iterator[Endpoint]:
        for _ in _until(deadline):
            if text := self._exchange(None):
                yield Endpoint.unpack(text)

    def _exchange(self, text: str | None) -> str | None:
        """Use the store from a rank, since the fork server imports torch anyway and this process need not."""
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
class _Pmi(RendezvousBackend):
    """The name service of MPICH's launcher. It needs no barrier, so a missing rank blocks no other."""

    timeout_s: float

    def publish(self, endpoint: Endpoint) -> None:
        with self._connect() as pmi:
            self._ask(pmi, f"publish_name service={_NAME} port={endpoint.pack()}", "publish_result")

    def poll(self, deadline: float) -> Iterator[Endpoint]:
        with self._connect() as pmi:
            request = f"lookup_name service={_NAME}"
            answers = (self._ask(pmi, request, "lookup_result") for _ in _until(deadline))
            text = next((each["port"] for each in answers if each.get("rc", "0") == "0"), None)
        if text:
            yield from _Fixed(Endpoint.unpack(text)).poll(deadline)

    @contextlib.contextmanager
    def _connect(self) -> Iterator[socket.socket]:
        try:
            with socket.socket(fileno=os.dup(int(os.environ["PMI_FD"]))) as pmi:
                pmi.settimeout(self.timeout_s)
                self._ask(pmi, "init pmi_version=1 pmi_subversion=1", "response_to_init")
                yield pmi
                self._ask(pmi, "finalize", "finalize_ack")
        except (OSError, KeyError) as error:
            raise RunError(
                f"cannot talk to mpiexec ({error}), which answers only the first command that it starts; "
                f"{GIVE_MASTER_ADDR}"
            ) from None

    @staticmethod
    def _ask(pmi: socket.socket, request: str, expected: str) -> dict[str, str]:
        pmi.sendall(f"cmd={request}\n".encode())
        with pmi.makefile("rb", buffering=0) as answers:
            answer = dict(re.findall(r"(\w+)=(\S*)", answers.readline().decode(errors="replace")))
        if answer.get("cmd") != expected:
            raise OSError(f"it did not answer {request.split()[0]}")
        return answer

    def __str__(self) -> str:
        return "mpiexec's name service"


def _open_mpi_variables() -> dict[str, str]:
    """Point mpi4py at the launcher's own MPI library, since it would load whichever it finds first."""
    library = Path("libmpi.so.40")
    for ancestor in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if ancestor.name().startswith(("prte", "orte", "mpiexec", "mpirun")):
                # It lies beside the launcher's programs, if not among the system's libraries.
                library = next(Path(ancestor.exe()).parent.parent.glob(f"lib*/{library}"), library)
                break
    return _OPEN_MPI_VARIABLES | {"MPI4PY_LIBMPI": str(library)}


@dataclass
class _Mpi(RendezvousBackend):
    """Uses MPI from a subprocess, because MPI may block forever and is not safe to fork."""

    env: LaunchEnv
    timeout_s: float

    def publish(self, endpoint: Endpoint) -> None:
        self._relay(endpoint.pack())

    def poll(self, deadline: float) -> Iterator[Endpoint]:
        return _Fixed(Endpoint.unpack(self._relay(""))).poll(deadline)

    def _relay(self, text: str) -> str:
        other_way = f"or {GIVE_MASTER_ADDR}"
        try:
            done = subprocess.run(
                [sys.executable, "-m", "trainmark.cluster.launchers.mpi_relay"],
                input=text,
                capture_output=True,
                text=True,
                errors="replace",
                env=(_open_mpi_variables() if self.env.kind == "Open MPI" else {}) | dict(os.environ),
                timeout=self.timeout_s,
                close_fds=False,
            )
        except subprocess.TimeoutExpired:
            raise RunError(
                f"rank {self.env.rank} did not hear from {'rank 0' if self.env.rank else 'all'} "
                f"through MPI within {format_seconds(self.timeout_s)}; all must run this command"
            ) from None
        if "No module named 'mpi4py'" in done.stderr:
            raise UsageError(
                f"ranks on several hosts of {self.env.kind} find each other through mpi4py; run "
                f"{install_command('mpi')}, {other_way}"
            )
        if done.returncode or not (found := re.search(r"^(\d+) (\S*) *$", done.stdout, re.M)):
            said = [each for each in done.stderr.splitlines() if each.strip("-* ")] or ["it said nothing"]
            raise RunError(f"MPI failed on rank {self.env.rank}: {said[-1]}; mend that, {other_way}")
        if int(found[1]) != self.env.size:
            raise UsageError(
                f"the job has split: {self.env.kind} started {self.env.size} ranks, and the MPI library "
                f"sees {found[1]}, so it is not the launcher's; set MPI4PY_LIBMPI to that, {other_way}"
            )
        return found[2]

    def __str__(self) -> str:
        return "MPI"
