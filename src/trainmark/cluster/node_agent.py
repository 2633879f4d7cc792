"""The node agent, which forks ranks for the supervisor and answers its questions about the host."""

import logging
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from trainmark.analysis.hosts import Readings
from trainmark.cluster.host import facts, network
from trainmark.cluster.host.monitor import Monitor
from trainmark.cluster.spawner import TRAINING_LIBRARIES, ForkServer, get_fork_server, rank_environment
from trainmark.core.errors import RunError
from trainmark.core.jobs import DEFAULT_TIMEOUT_S
from trainmark.core.result import Host
from trainmark.core.stalls import Deadline, StalledError

T = TypeVar("T")

MIN_ANSWER_S = 10.0

_LOG = logging.getLogger(__name__)
# The variables that configure torch, its communication libraries and threading begin with these.
_TUNING_PREFIXES = (
    *("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "CUDA_", "CUBLAS_", "OMP_", "MKL_"),
    *("FI_", "OFI_", "UCX_"),  # libfabric, NCCL's plug-in for it, and UCX
    *("RCCL_", "HSA_", "HIP_", "ROCR_"),  # ROCm
)


@dataclass(frozen=True)
class Slot:
    """Where one rank runs: its host, its CPUs and its network."""

    host: Host
    kernel: str
    """The kernel's boot id. Containers on one machine count as separate hosts, but share its CPUs."""
    network_namespace: str
    cpus: frozenset[int]
    quota_cores: float
    interfaces: tuple[network.Interface, ...]
    tuning_variables: dict[str, str]
    address: str = network.LOOPBACK
    supervisor_address: str = network.LOOPBACK
    clock_offset_s: float = 0.0
    """The supervisor's monotonic clock minus this slot's."""

    @property
    def host_key(self) -> tuple[str, str, str]:
        return self.host.name, self.kernel, self.network_namespace

    @property
    def interface(self) -> network.Interface | None:
        """The interface over which this slot reaches the other hosts."""
        return next((each for each in self.interfaces if each.address == self.address), None)


class UnansweredError(RunError):
    """A host's file system or GPU driver has stalled."""


class NodeAgent:
    """Each process of a launcher has one. The supervisor calls its own directly, and the others remotely."""

    def __init__(self, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        self._server: ForkServer | None = None
        self._monitor: Monitor | None = None
        self.set_timeout(timeout_s)

    def set_timeout(self, timeout_s: float) -> None:
        """Limit the requests that can block for ever, in a file system or in the GPUs' driver."""
        timeout_s, host = max(timeout_s, MIN_ANSWER_S), facts.name()
        self._files = Deadline(f"a file system of {host}", timeout_s)
        self._counters = Deadline(f"the reading of {host}'s counters", timeout_s)

    @property
    def fork_server(self) -> ForkServer:
        if self._server is None or not self._server.alive:
            self._server = get_fork_server(self._server.libraries if self._server else TRAINING_LIBRARIES)
            _LOG.debug("Fork server %d imports %s", self._server.pid, self._server.libraries)
        return self._server

    def prepare(self, libraries: tuple[str, ...]) -> int:
        """Have the fork server import these, without waiting for it, and return its pid."""
        if self._server is None:
            self._server = get_fork_server(libraries)
        elif libraries != self._server.libraries:
            self._server.extend(libraries)
        return self._server.pid

    def describe(self) -> Slot:
        variables = {
            name: os.fsencode(value).decode(errors="replace")
            for name, value in sorted(rank_environment().items())
            if name.startswith(_TUNING_PREFIXES)
        }
        cpus, interfaces = frozenset(facts.usable_cpus()), tuple(network.interfaces())
        return Slot(facts.describe(), *facts.identity(), cpus, facts.quota_cores(), interfaces, variables)

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return _within(self._files, function, *args)

    def clock(self) -> float:
        return time.monotonic()

    def cpu_times(self) -> tuple[float, list[float]]:
        """Return the CPU time of this process and its finished ranks, and each CPU's busy time."""
        # Interrupt time is left out: on loopback it is mostly our own traffic.
        busy_s = [
            cpu.user + cpu.nice + cpu.system + getattr(cpu, "steal", 0.0)
            for cpu in psutil.cpu_times(percpu=True)
        ]
        return time.process_time() + self.fork_server.cpu_s(), busy_s

    def start_monitor(self, disks: Sequence[str] | None, gpus: Collection[str]) -> None:
        self.stop_monitor()
        self._monitor = _within(self._counters, Monitor, disks, gpus)

    def stop_monitor(self) -> Readings | None:
        monitor, self._monitor = self._monitor, None
        return _within(self._counters, monitor.stop) if monitor else None


def _within(deadline: Deadline, function: Callable[..., T], *args: Any) -> T:
    try:
        return deadline.run(function, *args)
    except StalledError as error:
        raise UnansweredError(error.strerror) from None
