"""Why communication overhead missed its target."""

from trainmark.analysis.targets import Evidence, Explanation
from trainmark.benchmarks.common.advice import less_communication
from trainmark.core.result import Metric
from trainmark.core.units import format_bytes, format_seconds


def explain(metric: Metric, evidence: Evidence) -> Explanation:
    settings, ranks = evidence.settings, int(metric.labels["ranks"])
    exposed_s, sync_s, size_bytes = (
        evidence.value(name, metric) or 0.0 for name in ("exposed_sync_time", "sync_time", "gradient_bytes")
    )
    cause = (
        f"A step waits {format_seconds(exposed_s)} for communication; "
        f"alone, its {format_bytes(size_bytes)} of gradients take {format_seconds(sync_s)}."
    )
    if settings.inject.sync_delay and settings.inject.sync_delay >= exposed_s / 2:
        return f"{cause} Most of the wait is inject.sync_delay.", "Remove inject.sync_delay."
    if settings.strategy == "fsdp":
        cause += " FSDP also gathers the weights, going forward and going back."
    here, cores = evidence.conditions.here(ranks), evidence.conditions.cores
    if settings.device != "cuda" and here > cores:
        cause += f" The CPU moves them, and {here} ranks of a host share {cores:g} cores."
    if slow := [each for each in evidence.findings if each.cause == "communication"]:
        return f"{cause} {slow[0].message}", "Run links to time every link, and see to the slow ones."
    return cause, less_communication(metric, evidence)
