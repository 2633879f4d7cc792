"""Why scaling efficiency missed its target."""

import statistics

from trainmark.analysis.targets import Evidence, Explanation
from trainmark.benchmarks.common.advice import less_communication
from trainmark.core.result import Metric
from trainmark.core.units import name_ranks


def explain(metric: Metric, evidence: Evidence) -> Explanation:
    loss = 1 - metric.value
    overhead = evidence.value("communication_overhead", metric)
    slow = [rank for finding in evidence.findings if finding.cause == "compute" for rank in finding.ranks]
    solo_s = [metric.value for metric in evidence.metrics if metric.name == "solo_step_time"]
    if slow and evidence.settings.balance == "speed":
        # Balanced, a slow rank costs only the samples that it does not do.
        if 1 - statistics.fmean(min(solo_s) / each for each in solo_s) >= loss / 3:
            return (
                f"The batch is balanced, but {name_ranks(slow)} cannot do a full share.",
                "Check that device's clocks, temperature and power limit, and what else runs on it.",
            )
    elif slow and 1 - min(solo_s) / max(solo_s) >= loss / 3:
        return (
            f"Every step waits for {name_ranks(slow)}, slower than the others even alone.",
            "Remove inject.slow_rank."
            if evidence.settings.inject.slow_rank in slow
            else "Check that device's clocks, temperature and power limit, and what else runs on it. "
            "Until it is mended, balance=speed gives it fewer samples.",
        )
    if overhead is None:
        return (
            "Ranks lose time together that they do not lose alone: in communication, or on what they share.",
            "Run gradient-sync with the same settings to tell which.",
        )
    if overhead >= loss / 2:
        return f"Communication takes {overhead:.1%} of a step.", less_communication(metric, evidence)
    if evidence.settings.mode == "strong":
        batch = evidence.settings.rank_batch(int(metric.labels["ranks"]))
        return (
            f"A rank's batch of {batch} is too small to keep it busy.",
            "Raise batch_size, or use fewer ranks.",
        )
    return (
        f"Communication takes only {overhead:.1%} of a step; the ranks compute more slowly side by side.",
        "Look at what they share: cores, memory bandwidth, power and cooling.",
    )
