"""Advice that the misses of several targets share."""

import math

from trainmark.analysis.targets import Evidence
from trainmark.core.result import Metric


def less_communication(metric: Metric, evidence: Evidence) -> str:
    """Say how to wait less for gradients at the world size of `metric`."""
    settings = evidence.settings
    overhead = min(evidence.value("communication_overhead", metric) or 0.0, 0.999)
    limit = settings.targets.limit("communication_overhead")
    # Compute must grow by this factor for the same wait to be a fifth under the limit.
    factor = max(2, math.ceil(overhead / (1 - overhead) * (1 / (0.8 * limit) - 1)))
    size_bytes = evidence.value("gradient_bytes", metric) or 0.0
    options = [f"compute more between syncs (accumulate={settings.accumulate * factor})"]
    if settings.strategy == "fsdp":
        options = [f"raise the batch about {factor} times", "use strategy=ddp if the model fits"]
    elif evidence.value("gradient_messages", metric) == 1 and size_bytes >= 2**22:
        options.append(f"send some gradients sooner (bucket_size={int(size_bytes / 2**22)}MiB)")
    if settings.compression == "none" and settings.device == "cuda":
        options.append("send half the bytes (compression=bf16)")
    if settings.device == "cuda":
        options.append("see which links NCCL uses (NCCL_DEBUG=INFO)")
    if settings.has_fixed_step:
        options.insert(0, "set step_time to your real job's")
    return "; or ".join([options[0][0].upper() + options[0][1:], *options[1:]]) + "."
