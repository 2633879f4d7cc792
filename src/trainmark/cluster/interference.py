"""Measure how much of the hosts' CPUs went to other work while a benchmark ran."""

import time

from trainmark.analysis.verdicts import Conditions
from trainmark.cluster.base import Cluster
from trainmark.cluster.node_agent import NodeAgent


class LoadMeter:
    """Call `conditions` between jobs: a rank's CPU time is known only once the rank is reaped."""

    def __init__(self, cluster: Cluster, ranks: int, threads: int) -> None:
        self._cluster, self._ranks, self._threads = cluster, ranks, threads
        self._machines = cluster.machines(ranks)
        self._start = time.monotonic()
        self._other_s = self._other_cpu_s()

    def conditions(self) -> Conditions:
        """Return the conditions on the machine that was most disturbed since the meter was made."""
        # The counters tick in hundredths of a second, which says nothing about a span much under a second.
        span_s, other_s = max(time.monotonic() - self._start, 1.0), self._other_cpu_s()
        found, slots = [], self._cluster.slots(self._ranks)
        for number, machine in enumerate(self._machines):
            measured = number in other_s and number in self._other_s
            other_cores = max(0.0, other_s[number] - self._other_s[number]) / span_s if measured else 0.0
            ranks = len(machine.ranks) if self._cluster.size else None
            hosts = tuple(dict.fromkeys(slots[rank].host.name for rank in machine.ranks))
            cpus = len(machine.cpus)
            found.append(Conditions(machine.cores, cpus, min(other_cores, cpus), self._threads, ranks, hosts))
        return max(found, key=self._severity)

    def _severity(self, machine: Conditions) -> tuple[bool, float, float]:
        return machine.disturbed(self._ranks), machine.here(self._ranks) / machine.cores, machine.other_cores

    def _other_cpu_s(self) -> dict[int, float]:
        """Return the CPU time of other work so far, for each machine whose node agents all answer."""
        # Under a launcher each rank has a node agent. Without one, rank 0's agent forks them all.
        agent_ranks = range(self._ranks if self._cluster.launcher else 1)
        answers = self._cluster.ask_reachable(agent_ranks, NodeAgent.cpu_times)
        found = {}
        for number, machine in enumerate(self._machines):
            ranks = [rank for rank in machine.ranks if rank in agent_ranks]
            if all(rank in answers for rank in ranks):
                busy_s = sum(each for cpu, each in enumerate(answers[ranks[0]][1]) if cpu in machine.cpus)
                found[number] = busy_s - sum(answers[rank][0] for rank in ranks)
        return found
