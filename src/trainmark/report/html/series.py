"""What the pictures need of `samples.jsonl`, from one pass over it."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from trainmark.core.errors import UsageError
from trainmark.core.folder import SAMPLES, read_samples
from trainmark.core.result import Result, Samples
from trainmark.report import links, loading, rehearsal

_KEPT = {
    links.BENCHMARK: ("link_bandwidth", "link_latency"),
    rehearsal.BENCHMARK: ("failure_time",),
    loading.RUN: ("sample_time", "disk_read_bandwidth", "disk_write_bandwidth", "disk_queue_length"),
}
_AVERAGED = ("step_time", "batch_wait")


@dataclass
class Series:
    rows: dict[str, list[Samples]] = field(default_factory=lambda: defaultdict(list))
    """By name."""
    means: dict[str, dict[int, float]] = field(default_factory=lambda: defaultdict(dict))
    """Of a workload's training steps, by name and rank."""
    lack: str = ""
    """Why there are none."""


def read(result: Result) -> Series:
    if not _KEPT.keys() & {*result.benchmarks}:
        return Series()
    if not (result.folder and (result.folder / SAMPLES).is_file()):
        return Series(lack="missing")
    try:
        return _gather(read_samples(result.folder))
    except UsageError:  # means over the part before the damage would pass for the whole run's
        return Series(lack="damaged")


def _gather(rows: Iterable[Samples]) -> Series:
    series = Series()
    sums: dict[tuple[str, int], tuple[float, int]] = {}
    for row in rows:
        if row.name in _KEPT.get(row.benchmark, ()):
            series.rows[row.name].append(row)
        elif row.benchmark == loading.RUN and row.name in _AVERAGED and row.labels.get("phase") == "train":
            key = row.name, int(row.labels["rank"])
            total, count = sums.get(key, (0.0, 0))
            sums[key] = total + sum(row.values), count + len(row.values)
    for (name, rank), (total, count) in sums.items():
        series.means[name][rank] = total / count
    return series
