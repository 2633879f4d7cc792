"""What one of a launcher's processes offers the supervisor: a fork server, and a view of its host."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from trainmark.analysis.hosts import Readings
from trainmark.cluster.host import facts, network
from trainmark.cluster.host.monitor import Monitor
from trainmark.cluster.spawner import TRAINING_LIBRARIES, ForkServer, rank_environment, warm_spawner
from trainmark.core.result import Host

T = TypeVar("T")

_STEERING = ("NCCL_", "GLOO_", "TORCH_", "PYTORCH_", "CUDA_", "CUBLAS_", "OMP_", "MKL_")


@dataclass(frozen=True)
class Slot:
    host: Host
    kernel: str
    """Containers of one machine count as hosts, but they share its CPUs."""
    namespace: str
    cpus: frozenset[int]
    quota_cores: float
    interfaces: tuple[network.Interface, ...]
    tuning_variables: dict[str, str]
    """The variables that steer torch, NCCL, Gloo and threading."""
    address: str = network.LOOPBACK
    supervisor_address: str = network.LOOPBACK
    clock_offset_s: float = 0.0
    """Added to its monotonic clock, this gives the supervisor's."""

    @property
    def host_key(self) -> tuple[str, str, str]:
        return self.host.name, self.kernel, self.namespace

    @property
    def interface(self) -> network.Interface | None:
        """The one that it reaches the other hosts over."""
        return next((each for each in self.interfaces if each.address == self.address), None)


class NodeAgent:
    """The supervisor calls these methods on its own attendant, and sends such calls to the others."""

    def __init__(self) -> None:
        self._spawner: ForkServer | None = None
        self._monitor = contextlib.ExitStack()
        self._readings: Readings | None = None

    @property
    def spawner(self) -> ForkServer:
        if self._spawner is None or not self._spawner.alive:
            self._spawner = warm_spawner(self._spawner.libraries if self._spawner else TRAINING_LIBRARIES)
        return self._spawner

    def prepare(self, libraries: tuple[str, ...]) -> None:
        """Have the fork server import these, without waiting for it."""
        if self._spawner is None:
            self._spawner = warm_spawner(libraries)
        elif libraries != self._spawner.libraries:
            self._spawner.extend(libraries)

    def describe(self) -> Slot:
        tuning_variables = {
            name: os.fsencode(value).decode(errors="replace")
            for name, value in sorted(rank_environment().items())
            if name.startswith(_STEERING)
        }
        cpus, interfaces = frozenset(facts.usable_cpus()), tuple(network.interfaces())
        return Slot(
            facts.describe(), *facts.identity(), cpus, facts.quota_cores(), interfaces, tuning_variables
        )

    def call(self, function: Callable[..., T], *args: Any) -> T:
        return function(*args)

    def cpu_times(self) -> tuple[float, list[float]]:
        """The CPU time of this process and of its finished ranks, and how long each CPU has been busy."""
        # Interrupt time is left out: on loopback it is mostly our own traffic.
        busy_s = [
            cpu.user + cpu.nice + cpu.system + getattr(cpu, "steal", 0.0)
            for cpu in psutil.cpu_times(percpu=True)
        ]
        return time.process_time() + self.spawner.cpu_s(), busy_s

    def start_monitor(self, disks: Sequence[str] | None, gpus: Collection[str]) -> None:
        self._monitor.close()
        self._readings = self._monitor.enter_context(Monitor(disks, gpus))

    def stop_monitor(self) -> Readings | None:
        self._monitor.close()
        return self._readings
