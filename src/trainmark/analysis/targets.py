"""The scorecard's four targets, and the score."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.core.result import Metric, ScorePart
from trainmark.core.settings import Targets


@dataclass(frozen=True)
class Target:
    name: str
    """Of the metric, of the setting under `targets`, and of the check."""
    benchmark: str
    unit: str
    weight: float
    is_floor: bool = False
    is_timing: bool = True

    def limit(self, targets: Targets) -> float:
        return float(getattr(targets, self.name))

    def judged(self, metrics: Sequence[Metric]) -> list[Metric]:
        """The figures that count: efficiency at the largest size, the others at every size and scenario."""
        own = [metric for metric in metrics if (metric.benchmark, metric.name) == (self.benchmark, self.name)]
        return sorted(own, key=lambda metric: int(metric.labels["ranks"]))[-1:] if self.is_floor else own


TARGETS = (
    Target("scaling_efficiency", "scaling", "fraction", 40, is_floor=True),
    Target("communication_overhead", "gradient-sync", "fraction", 25),
    Target("memory_imbalance", "memory", "fraction", 20, is_timing=False),
    Target("recovery_time", "recovery", "seconds", 15),
)


def score_part(target: Target, metrics: Sequence[Metric], targets: Targets) -> ScorePart:
    """Its weight times the efficiency, or times 1 - mean / target, clipped to 0..1. Unmeasured, it is 0."""
    values = [metric.value for metric in target.judged(metrics)]
    share = 0.0
    if values:
        share = values[0] if target.is_floor else 1 - statistics.fmean(values) / target.limit(targets)
    points = target.weight * min(1.0, max(0.0, share))
    return ScorePart(name=target.name, points=points, weight=target.weight, measured=bool(values))
