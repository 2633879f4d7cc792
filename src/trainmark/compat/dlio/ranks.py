"""DLIO's two files for each rank: its steps, and when each part of each epoch ran."""

from collections import Counter
from typing import Any

from trainmark.benchmarks.storage.checkpoint_stats import CheckpointRecord
from trainmark.benchmarks.storage.epochs import EpochRecord
from trainmark.compat.dlio.summary import GB, timestamp

_SERIES = ("load", "proc", "compute", "au", "throughput")


class RankFiles:
    def __init__(self) -> None:
        self._steps: dict[int, dict[str, Any]] = {}
        self._parts: dict[int, dict[str, tuple[float, float]]] = {}
        """For each epoch, the start and the duration of each part."""
        self._checkpoints: Counter[tuple[int, str]] = Counter()

    def add_epoch(self, record: EpochRecord, meminfo: dict[str, str]) -> None:
        listed, training = record.steps, record.phase == "train"
        assert listed
        entry = self._entry(record.epoch, meminfo)
        batch_size = record.stats.samples // record.stats.steps
        ends = [*(first for first, _ in listed.blocks[1:]), record.stats.steps]
        for number, ((first, started), end) in enumerate(zip(listed.blocks, ends, strict=True), start=1):
            name, every = f"block{number}" if training else "eval", range(first, end)
            counted = range(max(first, listed.counted.start), min(end, listed.counted.stop)) or every
            rated = counted if training else every
            entry["load"][name] = listed.waits_s[first:end]
            entry["proc"][name] = listed.busy_s[first:end]
            entry["compute"][name] = listed.computes_s[first:end]
            entry["au"][name] = 100 * min(
                1.0, _over(_sum(listed.computes_s, counted), _sum(listed.wholes_s, counted))
            )
            entry["throughput"][name] = _over(len(rated) * batch_size, _sum(listed.wholes_s, rated))
            self._parts[record.epoch][name] = started, _sum(listed.wholes_s, every)

    def add_checkpoint(self, record: CheckpointRecord, meminfo: dict[str, str]) -> None:
        self._entry(record.epoch, meminfo)
        self._checkpoints[record.epoch, record.phase] += 1
        name = f"{record.phase}_ckpt{self._checkpoints[record.epoch, record.phase]}"
        self._parts[record.epoch][name] = record.started, record.elapsed_s

    def output(self, host: dict[str, Any]) -> dict[str, Any]:
        ends = {epoch: timestamp(max(map(sum, parts.values()))) for epoch, parts in self._parts.items()}
        return host | {
            str(epoch): entry | {"end": ends[epoch]} for epoch, entry in sorted(self._steps.items())
        }

    def per_epoch_stats(self, checkpoint_bytes: int) -> dict[str, Any]:
        stats = {}
        for epoch, parts in sorted(self._parts.items()):
            start = min(started for started, _ in parts.values())
            entry: dict[str, Any] = _span(start, max(map(sum, parts.values())) - start)
            # As in DLIO, an epoch's end includes its evaluation, and its duration does not.
            entry["duration"] = (
                f"{max(sum(each) for name, each in parts.items() if name != 'eval') - start:.2f}"
            )
            for name, (started, seconds) in sorted(parts.items(), key=lambda item: item[1]):
                entry[name] = _span(started, seconds)
                if "_ckpt" in name:
                    entry[name] |= {"duration": seconds, "throughput": _over(checkpoint_bytes / GB, seconds)}
            stats[str(epoch)] = entry
        return stats

    def _entry(self, epoch: int, meminfo: dict[str, str]) -> dict[str, Any]:
        self._parts.setdefault(epoch, {})
        return self._steps.setdefault(epoch, {name: {} for name in _SERIES} | {"host_meminfo": meminfo})


def _span(start: float, seconds: float) -> dict[str, Any]:
    return {"start": timestamp(start), "end": timestamp(start + seconds), "duration": f"{seconds:.2f}"}


def _sum(values: Any, steps: range) -> float:
    return float(sum(values[steps.start : steps.stop]))


def _over(amount: float, seconds: float) -> float:
    return amount / seconds if seconds else 0.0
