"""The tables and sentences of a workload's run and of its plan."""

from collections.abc import Callable, Iterator
from typing import Any

from trainmark.benchmarks.common.views import show_value as _value
from trainmark.benchmarks.storage.metrics import PHASE_CHECKS
from trainmark.core.result import Metric, Result
from trainmark.core.units import format_bytes, format_number, format_rate, format_seconds, name_all, plural

Rows = list[list[str]]
"""The cells of a table. The first row holds the headings."""

_MAX_EPOCHS = 12
_MAX_MOUNTS = 6
_PHASES = {"train": "Training", "eval": "Evaluation"}
_DONE: dict[object, str] = {"save": "Saved", "load": "Loaded"}


def _number(metric: Metric) -> str:
    return format_number(metric.value)


def _whole(metric: Metric) -> str:
    return f"{metric.value:,.0f}"


def _percentiles(metric: Metric) -> str:
    assert metric.stats
    return " / ".join(map(format_seconds, (metric.stats.median, metric.stats.p99, metric.stats.max)))


def _duration(metric: Metric) -> str:
    if metric.value < 600:
        return format_seconds(metric.value)
    return (
        f"{format_number(metric.value / 60)} min" if metric.value < 7200 else f"{metric.value / 3600:,.1f} h"
    )


_Column = tuple[str, str, Callable[[Metric], str]]
_BY_EPOCH: tuple[_Column, ...] = (
    ("Steps", "steps", _whole),
    ("Samples/s", "throughput", _number),
    ("Read", "bytes_read", _value),
    ("Rate", "read_bandwidth", _value),
    ("Cached", "cached_fraction", lambda metric: f"{metric.value:.0%}"),
    ("Utilization", "accelerator_utilization", _value),
)
_OVERALL: tuple[_Column, ...] = (
    ("Samples", "samples", _whole),
    ("  dropped", "dropped_samples", _whole),
    ("Batch wait, median / p99 / max", "batch_wait", _percentiles),
    ("File read, median / p99 / max", "read_latency", _percentiles),
    ("Reads in flight, mean", "requests_in_flight", _number),
    ("Read amplification", "read_amplification", lambda metric: f"{metric.value:.2f}"),
    ("Client CPU per GiB", "client_cpu_per_gib", lambda metric: format_seconds(metric.value)),
    ("Retries", "retries", _whole),
)
_TRIED: tuple[_Column, ...] = tuple(column for column in _BY_EPOCH if column[1] != "bytes_read")
_CHECKPOINTS: tuple[_Column, ...] = (
    ("Count", "checkpoints", _whole),
    ("Size", "checkpoint_bytes", _value),
    ("Mean time", "checkpoint_time", _value),
    ("Blocked", "checkpoint_blocked_time", _value),
    ("Rate", "checkpoint_bandwidth", _value),
    ("Cached", "cached_fraction", lambda metric: f"{metric.value:.0%}"),
    ("Retries", "retries", _whole),
)
_PLANNED_CHECKPOINTS: tuple[_Column, ...] = (
    ("Ranks", "checkpoint_ranks", _whole),
    ("Parameters", "parameters", _whole),
    ("Size of each", "checkpoint_bytes", _value),
    ("  the optimizer's part", "checkpoint_optimizer_bytes", _value),
    ("  the largest rank's part", "checkpoint_rank_bytes", _value),
    ("Files in each", "checkpoint_files", _whole),
    ("Size of all", "checkpoint_space", _value),
    ("Memory per rank", "checkpoint_rank_memory", _value),
)
_PLANNED: tuple[_Column, ...] = (
    ("Files", "files", _whole),
    ("Size", "dataset_bytes", _value),
    ("Epochs", "epochs", _whole),
    ("Steps per rank and epoch", "steps", _whole),
    ("Samples per epoch", "samples", _whole),
    ("  not read", "dropped_samples", _whole),
    ("Read per epoch", "bytes_read", _value),
    ("Expected time, if never waiting", "expected_time", _duration),
    ("Bandwidth to reach the threshold", "required_bandwidth", _value),
)


def setup(result: Result) -> Iterator[str]:
    """Yield the facts for the line that says what ran."""
    settings: dict[str, Any] = result.settings
    reader, workflow, checkpoint = settings["reader"], settings["workflow"], settings["checkpoint"]
    facts = {"ranks": "" if settings.get("find_max") else plural(settings["ranks"], "rank")}
    if workflow["train"] or workflow["generate_data"]:
        facts["dataset.format"] = settings["dataset"]["format"]
    if workflow["train"]:
        facts["reader.data_loader"] = f"{reader['data_loader']} loader"
        facts["reader.decode"] = "decoded" if reader["decode"] else "not decoded"
        depth = reader.get("queue_depth", 1)
        facts["reader.queue_depth"] = f"queue depth {depth}" if depth > 1 else ""
        facts["reader.odirect"] = "O_DIRECT" if reader["odirect"] else ""
        facts["reader.verify"] = "verify on" if reader["verify"] else ""
    if result.select("checkpoints"):
        kind = settings["framework"] if checkpoint["mechanism"] == "files" else checkpoint["mechanism"]
        facts["checkpoint.mechanism"] = f"{kind} checkpoints"
        facts["checkpoint.fsync"] = "fsync" if checkpoint["fsync"] else ""
        facts["checkpoint.odirect"] = "saved with O_DIRECT" if checkpoint.get("odirect") else ""
    swept = settings.get("sweep") or {}
    yield settings["workload"]
    yield from (text for key, text in facts.items() if text and key not in swept)
    if swept:
        yield f"a sweep of {name_all(list(swept))}"


def of_plan(result: Result) -> Iterator[Rows]:
    if phases := [phase for phase in _PHASES if result.select("files", phase=phase)]:
        body = [[row[0], *(_cell(result, row, phase=phase) for phase in phases)] for row in _PLANNED]
        yield [["", *(_PHASES[phase] for phase in phases)], *(row for row in body if any(row[1:]))]
    counts = [[_DONE[each.labels["phase"]], _whole(each)] for each in result.select("checkpoints")]
    if counts:
        rows = [[row[0], cell] for row in _PLANNED_CHECKPOINTS if (cell := _cell(result, row))]
        yield [["", "Checkpoints"], *counts, *rows]


def of_trials(result: Result) -> Iterator[Rows]:
    if counts := sorted(int(each.labels["ranks"]) for each in result.select("steps")):
        columns = [each for each in _TRIED if result.select(each[1])]
        rows = [[str(ranks), *(_cell(result, each, ranks=ranks) for each in columns)] for ranks in counts]
        yield [["Accelerators", *(each[0] for each in columns)], *rows]


def of_checkpoints(result: Result) -> Iterator[Rows]:
    if phases := [str(each.labels["phase"]) for each in result.select("checkpoints")]:
        settings: dict[str, Any] = result.settings
        hidden = None if settings["checkpoint"]["mechanism"] == "dcp_async" else "checkpoint_blocked_time"
        columns = [
            each
            for each in _CHECKPOINTS
            if each[1] != hidden and any(result.select(each[1], phase=p) for p in phases)
        ]
        rows = [[_DONE[phase], *(_cell(result, each, phase=phase) for each in columns)] for phase in phases]
        yield [["Checkpoints", *(each[0] for each in columns)], *rows]


def of_epochs(result: Result) -> Iterator[Rows]:
    judged = {check.name for check in result.checks if check.value is not None}
    for phase, title in _PHASES.items():
        if not (
            epochs := [m.labels["epoch"] for m in result.select("steps", phase=phase) if "epoch" in m.labels]
        ):
            continue
        shown: list[object] = [*epochs, None] if len(epochs) > 1 else [*epochs]
        if len(epochs) > _MAX_EPOCHS:
            shown[_MAX_EPOCHS // 2 : -_MAX_EPOCHS // 2] = ["..."]
        columns = [each for each in _BY_EPOCH if result.select(each[1], phase=phase)]
        if PHASE_CHECKS[phase].name not in judged:
            columns.pop()  # without compute, utilization means nothing
        yield [[title, *(name for name, _, _ in columns)]] + [
            [
                "All" if epoch is None else "..." if epoch == "..." else f"Epoch {epoch}",
                *(_cell(result, column, phase=phase, epoch=epoch) for column in columns),
            ]
            for epoch in shown
        ]
        yield [["", ""]] + [
            [row[0], cell] for row in _OVERALL if (cell := _cell(result, row, phase=phase, epoch=None))
        ]


def sentences(result: Result) -> Iterator[str]:
    """Yield what fits into no table."""
    values = {metric.name: metric.value for metric in result.metrics}
    if "generate_bandwidth" in values:
        yield (
            f"Generated {plural(int(values['generated_files']), 'file')}, "
            f"{format_bytes(values['generated_bytes'])}, at {format_rate(values['generate_bandwidth'])}."
        )
    if "checkpoint_time" in values:
        yield f"The checkpoints are in {result.settings['checkpoint_location']}."
    workflow: Any = result.settings["workflow"]
    if "mlperf_min_files" in values and workflow["train"]:  # it depends on the batch size
        yield (
            f"With {format_bytes(values['client_memory'])} of client memory, MLPerf's rule asks for at least "
            f"{format_bytes(values['mlperf_min_bytes'])}: "
            f"dataset.num_files_train={values['mlperf_min_files']:.0f}"
        )
    for idle in result.select("cpu_idle"):
        waiting = result.metric("cpu_iowait", host=idle.labels["host"]).value
        disks = [
            f", {each.labels['device']} read {_value(each)}"
            for each in result.select("disk_read_bandwidth", host=idle.labels["host"])
        ]
        yield f"Host {idle.labels['host']}: CPUs {1 - idle.value - waiting:.0%} busy{''.join(disks)}."


def mounts(result: Result) -> Iterator[str]:
    """Yield a line for each file system or object store."""
    holding: dict[str, list[str]] = {}
    every_host = {each.name for each in result.system.hosts}
    for each in result.system.storage:
        hosts = f" on {name_all(each.hosts)}" if len(each.hosts) < len(every_host) else ""
        options = f" ({', '.join(each.tuning)})" if each.tuning else ""
        holding.setdefault(f"{hosts}: {each.place}{options}", []).append(each.holds)
    for text, holds in list(holding.items())[:_MAX_MOUNTS]:
        yield f"{' and '.join(dict.fromkeys(holds)).capitalize()}{text}"
    if len(holding) > _MAX_MOUNTS:
        yield f"result.json lists {len(holding) - _MAX_MOUNTS:,} more mounts."


def _cell(result: Result, column: _Column, **labels: Any) -> str:
    _, name, show = column
    return next(map(show, result.select(name, **labels)), "")
