"""How busy the cores of each client machine were during a phase, with its ranks and with other work."""

from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.analysis.stragglers import RankToHost
from trainmark.analysis.verdicts import NOTICEABLE_CORES
from trainmark.benchmarks.storage.epoch_stats import EpochStats, PhaseStats
from trainmark.cluster.base import Machine
from trainmark.core.units import name_all, plural

SATURATED = 0.85
_SHORTEST_SPAN_S = 0.25
"""The host's counters tick in hundredths of a second, so a shorter span is taken for this long."""


@dataclass(frozen=True)
class Load:
    host: str
    ranks: int
    cores: float
    """The cores that the ranks may use."""
    cpus: int
    """The CPUs that they run on: more than `cores` under a container's quota."""
    own_cores: float
    other_cores: float

    @property
    def is_filled_by_ranks(self) -> bool:
        return self.own_cores > SATURATED * self.cores

    @property
    def is_full(self) -> bool:
        return self.is_filled_by_ranks or self.own_cores + self.other_cores > SATURATED * self.cpus

    @property
    def is_disturbed(self) -> bool:
        """Whether other work may have kept a rank or a reader from a core."""
        crowded = self.is_full or self.other_cores + self.ranks > self.cpus
        return self.other_cores >= NOTICEABLE_CORES and crowded

    @property
    def own_work(self) -> str:
        return f"the ranks kept {self.own_cores:.1f} of {plural(self.cores, 'core')} busy on {self.host}"

    @property
    def other_work(self) -> str:
        return f"other work used {self.other_cores:.1f} of {plural(self.cpus, 'core')} on {self.host}"


def loads(sums: PhaseStats, machines: Sequence[Machine], rank_to_host: RankToHost) -> list[Load]:
    """CPU times are divided by the span over which they were counted, which includes checkpoints."""
    found = []
    for machine in machines:
        total = sum((sums.ranks[rank] for rank in machine.ranks), EpochStats())
        span_s, cpus = total.metered_s / len(machine.ranks), len(machine.cpus)
        own_s = total.cpu_s + total.saving_cpu_s
        # The kernel's threads also work for the ranks' reads and writes, so they are allowed as much again.
        other_s = max(0.0, total.host_system_s - 2 * max(0.0, own_s - total.user_s))
        other_s += max(0.0, total.host_user_s - total.user_s)
        own_cores = min(machine.cores, own_s / span_s)
        other_cores = min(cpus, other_s / max(span_s, _SHORTEST_SPAN_S))
        name = name_all(list(dict.fromkeys(map(rank_to_host.host, machine.ranks))))
        found.append(Load(name, len(machine.ranks), machine.cores, cpus, own_cores, other_cores))
    return found
