"""Advice that the misses of several targets share. It names only settings that the layout accepts."""

import math
from collections.abc import Iterator

from trainmark.analysis.targets import Evidence
from trainmark.core.result import Metric
from trainmark.core.settings import Settings
from trainmark.core.units import capitalized
from trainmark.parallel.layout import Layout

_MOST_FACTOR = 100
"""Nobody makes a language model's step longer than this many times to hide a wait."""


def less_communication(metric: Metric, evidence: Evidence) -> str:
    """Say how to wait less for gradients at the world size of `metric`."""
    settings, ranks = evidence.settings, int(metric.labels["ranks"])
    overhead = min(evidence.value("communication_overhead", metric) or 0.0, 0.999)
    limit = settings.targets.limit("communication_overhead")
    # Compute must grow by this factor for the same wait to be a fifth under the limit.
    factor = max(2, math.ceil(overhead / (1 - overhead) * (1 / (0.8 * limit) - 1)))
    size_bytes = evidence.value("gradient_bytes", metric) or 0.0
    layout = Layout.of(settings, ranks)
    options = [f"compute more between syncs ({_longer_step(settings, layout, factor)})"]
    if settings.is_llm and factor > _MOST_FACTOR:
        options = [f"use faster links, since on these a step would have to compute {factor:,} times as long"]
        options += _within_host(layout, evidence.conditions.here(ranks))
    elif settings.is_llm and not layout.keeps_weights_whole and layout.shard > 1:
        options = list(_for_each_micro_batch(settings, layout, factor, evidence.conditions.here(ranks)))
    elif settings.strategy == "fsdp" and not settings.is_llm:
        options = [f"raise the batch about {factor} times", "use strategy=ddp if the model fits"]
    elif _has_buckets(settings) and evidence.value("gradient_messages", metric) == 1 and size_bytes >= 2**22:
        options.append(f"send some gradients sooner (bucket_size={int(size_bytes / 2**22)}MiB)")
    if settings.compression == "none" and settings.device == "cuda":
        options.append("send half the gradients' bytes (compression=bf16)")
    if settings.device == "cuda":
        options.append("see which links NCCL uses (NCCL_DEBUG=INFO)")
    if settings.has_fixed_step and settings.step_time is not None:
        options.insert(0, "set step_time to your real job's")
    elif settings.device == "emulated":
        options.insert(0, "run on the GPUs, since here Gloo must keep up with an accelerator's compute")
    return capitalized("; or ".join(options)) + "."


def _has_buckets(settings: Settings) -> bool:
    return settings.strategy == "ddp" and not settings.is_llm


def _longer_step(settings: Settings, layout: Layout, factor: int) -> str:
    """The setting that makes a step `factor` times as long. A pipeline's bubble does not grow with it."""
    bubble = (layout.pp - 1) / layout.interleave
    batches = factor * (settings.micro_batches(layout.ranks) + bubble) - bubble
    # A global batch must still divide at the other world sizes, and every schedule takes a multiple of pp.
    unit = layout.pp * (settings.micro_batches(layout.ranks) if settings.global_batch else 1)
    count = math.ceil(batches / unit) * unit
    if settings.global_batch:
        return f"global_batch={count * settings.batch_size * layout.dp}"
    return f"accumulate={count}"


def _for_each_micro_batch(settings: Settings, layout: Layout, factor: int, host_ranks: int) -> Iterator[str]:
    """Without a pipeline, FSDP gathers and reduces for each micro-batch, so more of them do not help."""
    once = f"strategy=zero1 {_longer_step(settings, layout, factor)}"
    yield f"send only once in a step, if a rank has room for the whole weights and gradients ({once})"
    yield from _within_host(layout, host_ranks)
    yield f"make the micro-batch about {factor} times as large, if that fits"


def _within_host(layout: Layout, host_ranks: int) -> Iterator[str]:
    """HSDP sends less between hosts than sharding over all of them does."""
    size = math.gcd(layout.copies, host_ranks // layout.tp)
    if host_ranks < layout.ranks and 1 < size < layout.shard and size % layout.ep == 0:
        yield f"shard only within a host, if that fits (parallel.shard_size={size})"
