"""What each rank records of a checkpoint, and the metrics that follow from it."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from trainmark.analysis import causes, stats
from trainmark.benchmarks.storage import caches, metrics
from trainmark.benchmarks.storage.client_load import SATURATED
from trainmark.core.result import Finding, Labels, Metric, Samples, Unknown
from trainmark.core.units import format_bytes
from trainmark.workload.schema import Workload
from trainmark.workload.shards import CheckpointLayout

_NOTABLE_SHARE = 0.1
_MIN_SHARE_BYTES = 32 << 20
"""With a smaller share on each rank, the wait for bytes is only the time for a thread to wake."""
_NOTABLY_CACHED = 0.05


@dataclass
class CheckpointRecord:
    phase: Literal["save", "load"]
    epoch: int
    step: int
    started: float
    """The start, by the wall clock."""
    elapsed_s: float = 0.0
    blocked_s: float = 0.0
    making_s: float = 0.0
    cpu_s: float = 0.0
    """The CPU time of the rank's process while it was blocked."""
    file_bytes: int = 0
    paged_bytes: int = 0
    fetched_bytes: float = 0.0
    retries: int = 0
    cache_unknown: str | None = None
    """Why `fetched_bytes` is only an upper bound, if it is."""
    began: float = field(default_factory=time.monotonic)
    """The start, by the monotonic clock of the rank's host, until the supervisor puts it on its own."""

    @classmethod
    def of_all(cls, ranks: Sequence["CheckpointRecord"]) -> "CheckpointRecord":
        slowest = max(ranks, key=lambda each: each.elapsed_s)
        return cls(
            slowest.phase,
            slowest.epoch,
            slowest.step,
            min(each.started for each in ranks),
            slowest.elapsed_s,
            max(each.blocked_s for each in ranks),
            slowest.making_s,
            sum(each.cpu_s for each in ranks),
            sum(each.file_bytes for each in ranks),
            sum(each.paged_bytes for each in ranks),
            sum(each.fetched_bytes for each in ranks),
            sum(each.retries for each in ranks),
            next(filter(None, (each.cache_unknown for each in ranks)), None),
            slowest.began,
        )


class CheckpointCollector:
    def __init__(
        self,
        workload: Workload,
        layout: CheckpointLayout,
        cores: float,
        *,
        sees_cache: bool,
        counts_retries: bool,
    ) -> None:
        self._cores = cores
        self.finished: dict[str, list[CheckpointRecord]] = defaultdict(list)
        """The checkpoints that every rank has reported, by phase."""
        self._workload, self._layout = workload, layout
        self.sees_cache, self._counts_retries = sees_cache, counts_retries
        self._arriving: dict[tuple[str, int, int], dict[int, CheckpointRecord]] = defaultdict(dict)

    def take(self, rank: int, record: CheckpointRecord) -> Iterator[Samples]:
        """Take a rank's record. Once the last rank has reported, yield each rank's time."""
        key = record.phase, record.epoch, record.step
        self._arriving[key][rank] = record
        if len(self._arriving[key]) < self._workload.ranks:
            return
        ranks = [each for _, each in sorted(self._arriving.pop(key).items())]
        self.finished[record.phase].append(CheckpointRecord.of_all(ranks))
        labels: Labels = {"phase": record.phase, "epoch": record.epoch, "step": record.step}
        yield metrics.CHECKPOINT_TIME.samples((each.elapsed_s for each in ranks), labels)

    def totals(self) -> Iterator[Metric]:
        size_bytes = self._layout.size_bytes
        for phase, records in self.finished.items():
            labels: Labels = {"phase": phase}
            times_s = [each.elapsed_s for each in records]
            yield metrics.CHECKPOINTS.metric(len(records), labels)
            yield metrics.CHECKPOINT_BYTES.metric(size_bytes, labels)
            yield metrics.CHECKPOINT_FILE_BYTES.metric(
                sum(each.file_bytes for each in records) / len(records), labels
            )
            yield metrics.CHECKPOINT_BANDWIDTH.metric(size_bytes * len(records) / sum(times_s), labels)
            if phase == "save" and self._layout.kind != "dcp":
                yield metrics.MAKING_SHARE.metric(self.making_share, labels)
            if phase == "load" and self.sees_cache and not self._cache_unknown:
                yield metrics.CACHED.metric(self.cached_fraction, labels)
            if self._counts_retries:
                yield metrics.RETRIES.metric(sum(each.retries for each in records), labels)
            spread = stats.describe(times_s)
            yield metrics.CHECKPOINT_TIME.metric(spread.mean, labels, stats=spread)
            if phase == "save":
                spread = stats.describe([each.blocked_s for each in records])
                yield metrics.BLOCKED_TIME.metric(spread.mean, labels, stats=spread)

    def findings(self) -> Iterator[Finding]:
        """Only a wait for the random bytes that takes most of the saves' time is called their limit."""
        share = self.making_share
        if share > _NOTABLE_SHARE and self._layout.largest_rank_bytes >= _MIN_SHARE_BYTES:
            effect = "limited" if share > causes.MOST else "lowered"
            yield Finding(
                kind="checkpoint_client_cpu",
                message=f"The client {effect} the rate of saving: {share:.0%} of the time went to waiting "
                "for the bytes to be made, so the storage may be faster. Use more cores or hosts.",
            )
        elif self.is_cpu_bound:
            is_upload = not self.sees_cache and self._workload.storage.storage_options.s3_checksum != "off"
            cheaper = ", or try storage.storage_options.s3_checksum=crc32" if is_upload else ""
            yield Finding(
                kind="checkpoint_client_cpu",
                message=f"The client limited the rate of saving: the ranks kept all their cores busy, so the "
                f"storage may be faster. Use more cores or hosts{cheaper}.",
            )

    @property
    def is_cpu_bound(self) -> bool:
        saves = self.finished.get("save", [])
        elapsed_s = sum(each.elapsed_s for each in saves)
        return elapsed_s >= 1 and sum(each.cpu_s for each in saves) > SATURATED * self._cores * elapsed_s

    def unknown(self) -> Iterator[Unknown]:
        if reason := self._cache_unknown:
            message = caches.unknown_share("the loaded checkpoints", self.cached_fraction, reason)
            yield Unknown(name=metrics.CACHED.name, message=message)

    @property
    def least_cached(self) -> float | None:
        """The share of the loads that is known to have been cached, if the rest is unknown."""
        return self.cached_fraction if self._cache_unknown else None

    @property
    def _cache_unknown(self) -> str | None:
        return next(filter(None, (each.cache_unknown for each in self.finished.get("load", []))), None)

    def warnings(self) -> Iterator[str]:
        if self.sees_cache and self.cached_fraction > _NOTABLY_CACHED:
            read_bytes = sum(each.file_bytes for each in self.finished["load"])
            yield (
                f"{self.cached_fraction:.0%} of the {format_bytes(read_bytes)} of checkpoints that were read "
                "came from memory although they were evicted, so the rate of loading is not the storage's."
            )

    @property
    def cached_fraction(self) -> float:
        loads = self.finished.get("load", [])
        paged_bytes = sum(each.paged_bytes for each in loads)
        return max(0.0, 1 - sum(each.fetched_bytes for each in loads) / paged_bytes) if paged_bytes else 0.0

    @property
    def making_share(self) -> float:
        saves = self.finished.get("save", [])
        return sum(each.making_s for each in saves) / sum(each.elapsed_s for each in saves) if saves else 0.0
