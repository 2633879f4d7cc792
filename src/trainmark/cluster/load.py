"""Measuring how much of the host's CPU went to other work while a benchmark ran."""

import time

import psutil

from trainmark.cluster import host
from trainmark.cluster.spawner import Spawner


class LoadMeter:
    """Read it between jobs: a rank's CPU time is known once the rank is reaped."""

    def __init__(self, spawner: Spawner) -> None:
        self._spawner = spawner
        self._start = time.monotonic()
        self._other_s = self._other_cpu_s()

    def other_cores(self) -> float:
        """Cores' worth of our CPUs that other processes or virtual machines used since the meter was made."""
        # The counters tick in hundredths of a second, which says nothing about a span much under a second.
        return max(0.0, self._other_cpu_s() - self._other_s) / max(time.monotonic() - self._start, 1.0)

    def _other_cpu_s(self) -> float:
        cpus = psutil.cpu_times(percpu=True)
        ours = [cpus[index] for index in host.usable_cpus() if index < len(cpus)]
        # Interrupt time is left out: on loopback it is mostly our own traffic.
        busy_s = sum(cpu.user + cpu.nice + cpu.system + getattr(cpu, "steal", 0.0) for cpu in ours)
        return busy_s - time.process_time() - self._spawner.cpu_s()
