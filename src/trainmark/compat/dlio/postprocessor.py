"""Write `dlio_postprocessor`'s text report on a saved run."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from trainmark.analysis.stats import describe
from trainmark.compat.dlio.saved import Part, SavedRun
from trainmark.compat.dlio.summary import MB
from trainmark.core import owned
from trainmark.core.version import VERSION

IS_REPORT = owned.begins_with(r"DLIO-style report, made by trainmark |DLIO v[\d.]+ Report\n")
"""Recognises our report, and DLIO's."""

_COLUMNS = ("mean", "std", "min", "median", "p90", "p99", "max")
_CPU = {"user": "User", "system": "System", "iowait": "IO Wait", "steal": "Steal", "idle": "Idle"}
_DISK = {
    "rMB/s": "R Bandwidth (MB/s)",
    "wMB/s": "W Bandwidth (MB/s)",
    "r/s": "R IOPS",
    "w/s": "W IOPS",
    "r_await": "Avg R Time (ms)",
    "w_await": "Avg W Time (ms)",
    "aqu-sz": "Avg Queue Length",
}
_KINDS = {
    "block": "Block",
    "eval": "Eval",
    "ckpt": "Checkpoint",
    "save_ckpt": "Checkpoint",
    "load_ckpt": "Checkpoint load",
}
_LABEL_WIDTH = 34


def report_name(run: SavedRun) -> str:
    name = re.sub(r"[/\\\x00-\x1f]", "_", run.description.name)[:100]
    return f"DLIO_{name}_report.txt" if name else "DLIO_report.txt"


def report(run: SavedRun) -> str:
    return "\n".join(line.rstrip() for line in _lines(run)) + "\n"


def _lines(run: SavedRun) -> Iterator[str]:
    described, whole = run.description, Part("", run.epochs[0].start, run.epochs[-1].end)
    yield from (f"DLIO-style report, made by trainmark {VERSION}", "")
    if described.sample_bytes is not None and run.counters is not None:
        measured, stated = "the bytes that were read for a sample", "the workload's record length"
        source = measured if described.is_measured else stated
        yield from (f"MB/s (derived from Samples/s) takes {source}.", "")
    yield from ("Overall", "")
    yield _row(1, "Run name", described.name)
    yield from _times(whole, 1)
    yield _row(1, "Num Ranks", run.ranks)
    yield _row(1, "Batch size (per rank)", described.batch_size)
    if any(part.name == "eval" for epoch in run.epochs for part in epoch.parts):
        yield _row(1, "Eval batch size", described.batch_size_eval)
    yield from _table(run, whole, [rate for epoch in run.epochs for rate in _epoch_rate(run, epoch)], 1)
    yield from ("", "Detailed Report")
    for epoch in run.epochs:
        yield from ("", f"Epoch {epoch.name}", *_times(epoch, 1))
        yield from _table(run, epoch, [rate for part in _blocks(epoch) for rate in _step_rates(run, part)], 1)
        for part in epoch.parts:
            kind = part.name.rstrip("0123456789")
            yield from ("", f"    {_KINDS.get(kind, kind)} {part.name.removeprefix(kind)}", *_times(part, 2))
            for label, by_rank in (
                ("Avg loading time / rank (s)", part.loads_s),
                ("Avg processing time / rank (s)", part.procs_s),
            ):
                if by_rank:
                    yield _row(2, label, f"{statistics.fmean(map(sum, by_rank)):.2f}")
            yield from _table(run, part, _step_rates(run, part), 2)


def _row(depth: int, label: str, value: object) -> str:
    return f"{'    ' * depth}{label + ':':<{_LABEL_WIDTH}}{value}"


def _times(part: Part, depth: int) -> Iterator[str]:
    yield _row(depth, "Started", part.start.isoformat(timespec="microseconds"))
    yield _row(depth, "Ended", part.end.isoformat(timespec="microseconds"))
    yield _row(depth, "Duration (s)", f"{(part.end - part.start).total_seconds():.2f}")


def _blocks(epoch: Part) -> list[Part]:
    return [part for part in epoch.parts if part.name.startswith("block") and part.procs_s]


def _epoch_rate(run: SavedRun, epoch: Part) -> list[float]:
    """Return [training samples / time of the training blocks], or [] if the epoch did not train."""
    steps = sum(len(each) for part in _blocks(epoch) for each in part.procs_s)
    seconds = sum((part.end - part.start).total_seconds() for part in _blocks(epoch))
    return [steps * run.description.batch_size / seconds] if seconds > 0 else []


def _step_rates(run: SavedRun, part: Part) -> list[float]:
    """Return each step's samples per second, summed over the ranks."""
    batch_size = run.description.batch_size_eval if part.name == "eval" else run.description.batch_size
    return [
        sum(batch_size / each for each in step) for step in zip(*part.procs_s, strict=False) if min(step) > 0
    ]


def _table(run: SavedRun, part: Part, rates: Sequence[float], depth: int) -> Iterator[str]:
    if run.counters is None:
        return
    rows: dict[str, list[float]] = defaultdict(list)
    if rates:
        rows["Samples/s"] = list(rates)
        if (sample_bytes := run.description.sample_bytes) is not None:
            rows["MB/s (derived from Samples/s)"] = [rate * sample_bytes / MB for rate in rates]
    for at, sample in run.counters:
        within = part.start < at <= part.end
        found = [
            (f"{disk.get('disk_device')} {label}", disk.get(key))
            for disk in sample.get("disk", ())
            for key, label in _DISK.items()
        ]
        found += [(f"CPU {label} (%)", sample.get("avg-cpu", {}).get(key)) for key, label in _CPU.items()]
        for label, value in found:
            rows[label] += [value] if within and isinstance(value, int | float) else []
    indent = "    " * depth
    yield from ("", indent + " " * _LABEL_WIDTH + "".join(f"{name:>12}" for name in _COLUMNS))
    for label, values in rows.items():
        stats = describe(values) if len(values) > 1 else None
        cells = (f"{getattr(stats, name):.2f}" if stats else "n/a" for name in _COLUMNS)
        yield _row(depth, label, "".join(f" {cell:>11}" for cell in cells))
