"""The figures that a comparison judges. No direction is guessed, so any other is only shown."""

from dataclasses import dataclass
from typing import Literal

from trainmark.core.result import Metric

Noise = Literal["interval", "job", "spread", "steps", "links", "exact", "unknown"]


@dataclass(frozen=True)
class Rule:
    better: Literal["higher", "lower"]
    noise: Noise
    """Where it is read from.

    `interval`: the metric's own. `job`: that, but the whole run counts as one batch of calls. `spread`: its
    stats. `steps` and `links`: the samples. `exact`: it has next to none. `unknown`: it is measured once.
    """
    source: str | None = None
    """The timing with the same labels that it is worked out from, if it is not one itself."""
    least: float = 0.0
    """A smaller change, in its own unit, means nothing."""


# Resident memory moves by a few of the allocator's blocks from one run to the next.
_MEMORY = Rule("lower", "exact", least=16 * 2**20)

_RULES = {
    ("scaling", "throughput"): Rule("higher", "interval"),
    ("scaling", "step_time"): Rule("lower", "interval"),
    ("scaling", "scaling_efficiency"): Rule("higher", "interval"),
    ("gradient-sync", "sync_time"): Rule("lower", "job"),
    ("gradient-sync", "communication_overhead"): Rule("lower", "interval"),
    ("memory", "peak_memory"): _MEMORY,
    ("memory", "allocator_peak_memory"): _MEMORY,
    ("recovery", "recovery_time"): Rule("lower", "unknown"),
    ("sustained", "throughput"): Rule("higher", "interval"),
    ("sustained", "step_time"): Rule("lower", "interval"),
    ("sustained", "throughput_drift"): Rule("higher", "interval"),
    ("collectives", "latency"): Rule("lower", "job"),
    ("collectives", "bus_bandwidth"): Rule("higher", "job", "latency"),
    ("links", "median_link_bandwidth"): Rule("higher", "links"),
    ("links", "median_link_latency"): Rule("lower", "links"),
    ("tune", "throughput"): Rule("higher", "interval"),
    ("rehearsal", "goodput"): Rule("higher", "unknown"),
    ("rehearsal", "checkpoint_time"): Rule("lower", "spread"),
    ("rehearsal", "restart_time"): Rule("lower", "spread"),
    ("io", "throughput"): Rule("higher", "steps"),
    ("io", "accelerator_utilization"): Rule("higher", "steps"),
    ("io", "checkpoint_time"): Rule("lower", "spread"),
    ("io", "checkpoint_bandwidth"): Rule("higher", "spread", "checkpoint_time"),
    ("io", "generate_bandwidth"): Rule("higher", "unknown"),
    ("io", "max_accelerators"): Rule("higher", "unknown"),
}
# The labels of a part, whose whole is judged in its place. The trials of --find-max have `ranks`.
_PARTS = {"io": {"epoch", "ranks"}, "links": {"source"}}
_NEAR_ZERO = {
    ("gradient-sync", "communication_overhead"),
    ("gradient-sync", "exposed_sync_time"),
    ("memory", "memory_imbalance"),
    ("sustained", "throughput_drift"),
    ("sustained", "memory_growth"),
    ("tune", "communication_overhead"),
    ("tune", "throughput_gain"),
    ("tune", "gain_over_exact"),
}


def rule_for(metric: Metric) -> Rule | None:
    if metric.labels.keys() & _PARTS.get(metric.benchmark, set()):
        return None
    if metric.benchmark == "tune" and metric.labels.get("choice") != "default":
        return None  # the other choices are each run's own
    return _RULES.get((metric.benchmark, metric.name))


def is_near_zero(metric: Metric) -> bool:
    """Such a figure can double by chance and cost nothing, so its change is a difference, not a ratio."""
    return (metric.benchmark, metric.name) in _NEAR_ZERO
