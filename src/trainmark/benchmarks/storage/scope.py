"""What a workload's verdict proves, and what its run did not cover."""

from collections.abc import Iterator
from typing import Any

from trainmark.analysis.verdicts import PEERS
from trainmark.benchmarks.storage import metrics
from trainmark.core.result import Result
from trainmark.core.units import format_bytes, format_rate, plural

_MOSTLY_CACHED = 0.5


def scope(result: Result) -> Iterator[str]:
    settings: dict[str, Any] = result.settings
    if settings.get("sweep"):
        yield (
            "A sweep has no target. It does not cover more hosts, other users of the storage, or whether a "
            "server's cache supplied the data, which is likelier once a point has read the same files."
        )
        return
    if fed := result.select(metrics.MAX_ACCELERATORS.name):
        if count := int(fed[0].value):
            yield from _of_reading(result, count, {"ranks": count})
    elif result.select(metrics.BYTES_READ.name, phase="train", epoch=None, ranks=None):
        yield from _of_reading(result, settings["ranks"], {"epoch": None})
        if settings["ranks"] > 1 and all(each.name != PEERS.name for each in result.checks):
            yield "A host or rank whose reads took less than 50 ms longer than its peers' would go unnoticed."
    was_cold = any(each.value <= _MOSTLY_CACHED for each in result.select(metrics.CACHED.name, phase="train"))
    if was_cold and not settings["storage"].get("flush_command"):
        yield (
            "The hosts' caches of inodes and directory entries stayed warm, so a first open may be slower. "
            "storage.flush_command can empty them."
        )
    if result.select(metrics.CHECKPOINTS.name):
        yield "Checkpoints have no target, and their times are not compared between hosts."


def _of_reading(result: Result, ranks: int, labels: dict[str, Any]) -> Iterator[str]:
    def value(name: str) -> float | None:
        return next((each.value for each in result.select(name, phase="train", **labels)), None)

    if not (rate := value(metrics.READ_BANDWIDTH.name)):
        yield "No data was read, so the verdict says nothing about the storage."
        return
    size = f"{format_bytes(read_bytes)} " if (read_bytes := value(metrics.BYTES_READ.name)) else ""
    read = f"{plural(ranks, 'emulated accelerator')} reading {size}at {format_rate(rate)}"
    if (cached := value(metrics.CACHED.name) or 0.0) > _MOSTLY_CACHED:
        yield f"This shows {read}, {cached:.0%} of it from memory, so it does not test the storage."
    else:
        yield (
            f"This shows {read}. It does not cover more accelerators, copies to a GPU, other users of the "
            "storage, or whether a server's cache supplied the data."
        )
