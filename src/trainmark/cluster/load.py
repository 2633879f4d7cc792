"""Measuring how much of the hosts' CPUs went to other work while a benchmark ran."""

import time

from trainmark.analysis.verdicts import Conditions
from trainmark.cluster.seat import Attendant
from trainmark.cluster.site import Site


class LoadMeter:
    """Read it between jobs: a rank's CPU time is known once the rank is reaped."""

    def __init__(self, site: Site, ranks: int, threads: int) -> None:
        self._site, self._ranks, self._threads = site, ranks, threads
        self._machines = site.machines(ranks)
        self._start = time.monotonic()
        self._other_s = self._other_cpu_s()

    def conditions(self) -> Conditions:
        """Those of the machine that was worst off since the meter was made."""
        # The counters tick in hundredths of a second, which says nothing about a span much under a second.
        span_s, other_s = max(time.monotonic() - self._start, 1.0), self._other_cpu_s()
        found = []
        for number, machine in enumerate(self._machines):
            used_s = (
                other_s[number] - self._other_s[number] if number in other_s.keys() & self._other_s else 0
            )
            ranks = len(machine.ranks) if self._site.size else None
            found.append(
                Conditions(machine.cores, len(machine.cpus), max(0.0, used_s) / span_s, self._threads, ranks)
            )
        return max(
            found,
            key=lambda each: (
                each.disturbed(self._ranks),
                each.here(self._ranks) / each.cores,
                each.other_cores,
            ),
        )

    def _other_cpu_s(self) -> dict[int, float]:
        """For each machine whose attendants all answer."""
        attended = self._site.attended(self._ranks)
        answers = self._site.ask_reachable(attended, Attendant.cpu_times)
        found = {}
        for number, machine in enumerate(self._machines):
            ranks = [rank for rank in machine.ranks if rank in attended]
            if all(rank in answers for rank in ranks):
                busy_s = sum(each for cpu, each in enumerate(answers[ranks[0]][1]) if cpu in machine.cpus)
                found[number] = busy_s - sum(answers[rank][0] for rank in ranks)
        return found
