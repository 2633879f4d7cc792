"""The likely cause of a missed target, and what to try."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from trainmark.analysis.verdicts import Conditions
from trainmark.core.result import Check, Finding, Metric
from trainmark.core.settings import Settings
from trainmark.core.units import format_bytes, format_seconds, name_ranks

Explanation = tuple[str, str]

_PHASE_ADVICE = {
    "detect": ("noticing the fault", "Lower heartbeat_timeout, as far as healthy ranks stay within it."),
    "regroup": (
        "starting new ranks and joining them",
        "Look for slow device initialisation (turn on GPU persistence mode) and for too few free cores.",
    ),
    "restore": (
        "building the model and loading the checkpoint",
        "Put --out on faster storage, or use strategy=fsdp, where a rank reads only its share.",
    ),
    "redo": ("running the lost step again", "A step this long needs a looser target, or a smaller batch."),
}


@dataclass(frozen=True)
class Evidence:
    settings: Settings
    metrics: Sequence[Metric]
    findings: Sequence[Finding]
    conditions: Conditions

    def select(self, name: str, like: Metric) -> list[Metric]:
        """The metrics of this name at the same size or scenario."""
        return [
            each for each in self.metrics if each.name == name and like.labels.items() <= each.labels.items()
        ]

    def value(self, name: str, like: Metric) -> float | None:
        return next((metric.value for metric in self.select(name, like)), None)


def explain(check: Check, figure: Metric, evidence: Evidence) -> Check:
    """Add a cause and advice to a check that `figure` kept from passing."""
    assert check.target is not None
    low, high = check.ci95 or (figure.value, figure.value)
    straddles = low < check.target < high
    missed = (
        figure.value <= check.target if check.name == "scaling_efficiency" else figure.value >= check.target
    )
    if check.verdict == "pass" or not (straddles or missed):
        return check
    if check.name == "memory_imbalance":
        cause, advice = _imbalance(figure, evidence)
    elif host := _host(figure, evidence):
        cause, advice = host
    elif straddles:
        cause = "The steps vary too much to tell on which side of the target the figure lies."
        advice = f"Measure for longer, such as with steps={4 * evidence.settings.steps}."
    elif check.name == "scaling_efficiency":
        cause, advice = _efficiency(figure, evidence)
    elif check.name == "communication_overhead":
        cause, advice = _overhead(figure, evidence)
    else:
        cause, advice = _recovery(figure, evidence)
    return check.model_copy(update={"cause": cause, "advice": advice})


def _host(figure: Metric, evidence: Evidence) -> Explanation | None:
    conditions, ranks = evidence.conditions, int(figure.labels["ranks"])
    if conditions.crowded(evidence.settings, ranks):
        fits = max(1, int(conditions.cores // conditions.threads))
        return (
            "There are too few cores, so the ranks took turns. That says nothing about communication.",
            f"Use -n {fits}, a host with more cores, or --device emulated.",
        )
    if conditions.disturbed(ranks):
        return "Other work on the host took CPU time from the ranks.", "Run again when the host is quiet."
    return None


def _efficiency(figure: Metric, evidence: Evidence) -> Explanation:
    loss = 1 - figure.value
    overhead = evidence.value("communication_overhead", figure)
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
        return f"Communication takes {overhead:.1%} of a step.", _less_communication(figure, evidence)
    if evidence.settings.mode == "strong":
        batch = evidence.settings.rank_batch(int(figure.labels["ranks"]))
        return (
            f"A rank's batch of {batch} is too small to keep it busy.",
            "Raise batch_size, or use fewer ranks.",
        )
    return (
        f"Communication takes only {overhead:.1%} of a step; the ranks compute more slowly side by side.",
        "Look at what they share: cores, memory bandwidth, power and cooling.",
    )


def _overhead(figure: Metric, evidence: Evidence) -> Explanation:
    settings, ranks = evidence.settings, int(figure.labels["ranks"])
    exposed_s, sync_s, size_bytes = (
        evidence.value(name, figure) or 0.0 for name in ("exposed_sync_time", "sync_time", "gradient_bytes")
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
    return cause, _less_communication(figure, evidence)


def _less_communication(figure: Metric, evidence: Evidence) -> str:
    settings = evidence.settings
    overhead = min(evidence.value("communication_overhead", figure) or 0.0, 0.999)
    limit = settings.targets.communication_overhead
    # Compute must grow by this factor for the same wait to be a fifth under the limit.
    factor = max(2, math.ceil(overhead / (1 - overhead) * (1 / (0.8 * limit) - 1)))
    size_bytes = evidence.value("gradient_bytes", figure) or 0.0
    options = [f"compute more between syncs (accumulate={settings.accumulate * factor})"]
    if settings.strategy == "fsdp":
        options = [f"raise the batch about {factor} times", "use strategy=ddp if the model fits"]
    elif evidence.value("gradient_messages", figure) == 1 and size_bytes >= 2**22:
        options.append(f"send some gradients sooner (bucket_size={int(size_bytes / 2**22)}MiB)")
    if settings.compression == "none" and settings.device == "cuda":
        options.append("send half the bytes (compression=bf16)")
    if settings.device == "cuda":
        options.append("see which links NCCL uses (NCCL_DEBUG=INFO)")
    if settings.paced:
        options.insert(0, "set step_time to your real job's")
    return "; or ".join([options[0][0].upper() + options[0][1:], *options[1:]]) + "."


def _imbalance(figure: Metric, evidence: Evidence) -> Explanation:
    peaks = sorted(evidence.select("peak_memory", figure), key=lambda metric: metric.value)
    least, most = peaks[0], peaks[-1]
    extra_bytes = most.value - least.value
    cause = (
        f"Rank {most.labels['rank']} holds {format_bytes(extra_bytes)} more than rank {least.labels['rank']}."
    )
    if most.labels["rank"] == evidence.settings.inject.ballast_rank:
        return cause, "Remove inject.ballast."
    tensors = [evidence.value("allocator_peak_memory", peak) for peak in (most, least)]
    if tensors[0] is not None and tensors[1] is not None and tensors[0] - tensors[1] < extra_bytes / 2:
        return (
            f"{cause} Most of that is not in its tensors.",
            "Look with nvidia-smi for another process on that GPU, or for other ranks' contexts on it.",
        )
    return cause, "Look for state that only this rank keeps, a larger batch on it, or uneven shards."


def _recovery(figure: Metric, evidence: Evidence) -> Explanation:
    longest = max(evidence.select("recovery_phase_time", figure), key=lambda metric: metric.value)
    activity, advice = _PHASE_ADVICE[str(longest.labels["phase"])]
    return f"The longest phase, {format_seconds(longest.value)}, is {activity}.", advice
