"""DLIO's two files for each rank: its steps, and when each part of each epoch ran."""

from collections import Counter
from typing import Any

from trainmark.benchmarks.storage.checkpoint_stats import CheckpointRecord
from trainmark.benchmarks.storage.epochs import EpochRecord
from trainmark.compat.dlio.summary import GB, timestamp

_STEP_KEYS = ("load", "proc", "compute", "au", "throughput")


class RankFiles:
    def __init__(self) -> None:
        self._steps: dict[int, dict[str, Any]] = {}
        self._parts: dict[int, dict[str, tuple[float, float]]] = {}
        """For each epoch, the start and the duration of each part."""
        self._checkpoints: Counter[tuple[int, str]] = Counter()

    def add_epoch(self, record: EpochRecord, meminfo: dict[str, str]) -> None:
        steps, training = record.steps, record.phase == "train"
        assert steps
        entry = self._entry(record.epoch, meminfo)
        batch_size = record.stats.samples // record.stats.steps
        ends = [*(first for first, _ in steps.blocks[1:]), record.stats.steps]
        for number, ((first, started), end) in enumerate(zip(steps.blocks, ends, strict=True), start=1):
            name, block = f"block{number}" if training else "eval", range(first, end)
            counted = range(max(first, steps.counted.start), min(end, steps.counted.stop)) or block
            rated = counted if training else block
            entry["load"][name] = steps.waits_s[first:end]
            entry["proc"][name] = steps.busy_s[first:end]
            entry["compute"][name] = steps.computes_s[first:end]
            utilization = _rate(_sum(steps.computes_s, counted), _sum(steps.wholes_s, counted))
            entry["au"][name] = 100 * min(1.0, utilization)
            entry["throughput"][name] = _rate(len(rated) * batch_size, _sum(steps.wholes_s, rated))
            self._parts[record.epoch][name] = started, _sum(steps.wholes_s, block)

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
            training_end = max(sum(each) for name, each in parts.items() if name != "eval")
            entry["duration"] = f"{training_end - start:.2f}"
            for name, (started, seconds) in sorted(parts.items(), key=lambda item: item[1]):
                entry[name] = _span(started, seconds)
                if "_ckpt" in name:
                    entry[name] |= {"duration": seconds, "throughput": _rate(checkpoint_bytes / GB, seconds)}
            stats[str(epoch)] = entry
        return stats

    def _entry(self, epoch: int, meminfo: dict[str, str]) -> dict[str, Any]:
        self._parts.setdefault(epoch, {})
        return self._steps.setdefault(epoch, {name: {} for name in _STEP_KEYS} | {"host_meminfo": meminfo})


def _span(start: float, seconds: float) -> dict[str, Any]:
    return {"start": timestamp(start), "end": timestamp(start + seconds), "duration": f"{seconds:.2f}"}


def _sum(values: Any, steps: range) -> float:
    return float(sum(values[steps.start : steps.stop]))


def _rate(amount: float, seconds: float) -> float:
    return amount / seconds if seconds else 0.0
