"""The rows of the scorecard: one column for each size, then the target and the verdict."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from trainmark.core.result import Check, Metric, Result
from trainmark.core.units import format_number, format_seconds, format_value, name_ranks

TITLES = {
    "scaling_efficiency": "Scaling efficiency",
    "communication_overhead": "Communication overhead",
    "memory_imbalance": "Memory imbalance",
    "recovery_time": "Recovery time",
    "gradients_correct": "Gradients correct",
    "collectives_correct": "Collectives correct",
    "recovered_state": "Recovered state",
    "resumed_in_place": "Resumed in place",
    "accelerator_utilization": "Utilization",
    "eval_accelerator_utilization": "Evaluation",
    "max_accelerators": "Accelerators fed",
}
_UTILIZATIONS = ("accelerator_utilization", "eval_accelerator_utilization")


@dataclass(frozen=True)
class Row:
    title: str
    cells: dict[int, str] = field(default_factory=dict)
    check: Check | None = None


def show_value(metric: Metric) -> str:
    return format_value(metric.value, metric.unit)


def show_target(check: Check, at_least: str = ">=") -> str:
    if check.target is None:
        return ""
    limit = (
        f"{check.target * 100:g}%"
        if check.unit == "fraction"
        else format_value(check.target, check.unit or "count")
    )
    if check.name in _UTILIZATIONS:
        return f"{at_least} {limit}"
    return {"scaling_efficiency": "> "}.get(check.name, "< " if check.name in TITLES else "") + limit


def rows(result: Result) -> list[Row]:
    """Only what was measured or judged."""
    return [row for row in _all_rows(result) if row.cells or row.check]


def _all_rows(result: Result) -> Iterator[Row]:
    checks = {check.name: check for check in result.checks}

    def row(title: str, benchmark: str, name: str, show: Callable[[Metric], str] = show_value) -> Row:
        return Row(title, _cells(result.select(name, benchmark=benchmark), show))

    def judged(benchmark: str, name: str) -> Iterator[Row]:
        metrics = result.select(name, benchmark=benchmark)
        yield Row(TITLES[name], _cells(metrics, show_value), checks.get(name))
        yield Row("  95% interval", _cells([metric for metric in metrics if metric.ci95], _margin))

    yield row("Samples/s", "scaling", "throughput", _rate)
    yield row(
        "Step time, median",
        "scaling",
        "step_time",
        lambda m: format_seconds(m.stats.median) if m.stats else "",
    )
    yield row(
        "Step time, p99", "scaling", "step_time", lambda m: format_seconds(m.stats.p99) if m.stats else ""
    )
    yield from judged("scaling", "scaling_efficiency")
    yield row("Sync time", "gradient-sync", "sync_time")
    yield row("Exposed sync time", "gradient-sync", "exposed_sync_time")
    yield from judged("gradient-sync", "communication_overhead")
    yield from judged("gradient-sync", "gradients_correct")
    yield row("Peak memory of a rank", "memory", "peak_memory")
    yield row("  in the allocator", "memory", "allocator_peak_memory")
    yield from judged("memory", "memory_imbalance")
    recoveries = result.select("recovery_time", benchmark="recovery")
    yield Row(TITLES["recovery_time"], _cells(recoveries, show_value), checks.get("recovery_time"))
    if len(recoveries) > len({metric.labels["ranks"] for metric in recoveries}):
        for failed in dict.fromkeys(str(metric.labels["failed"]) for metric in recoveries):
            own = [metric for metric in recoveries if metric.labels["failed"] == failed]
            yield Row(f"  losing {name_ranks(failed.split(','))}", _cells(own, show_value))
    yield from judged("recovery", "recovered_state")
    yield row("Sustained samples/s", "sustained", "throughput", _rate)
    yield row("  drift", "sustained", "throughput_drift", lambda metric: f"{metric.value:+.1%}")
    yield row("  memory growth", "sustained", "memory_growth")
    if (resumed := checks.get("resumed_in_place")) and resumed.requested:
        yield Row(TITLES[resumed.name], check=resumed)
    yield from (Row(check.name, check=check) for check in result.checks if check.name not in TITLES)


def _cells(metrics: Sequence[Metric], show: Callable[[Metric], str]) -> dict[int, str]:
    """Where a size has several, the largest."""
    return {int(metric.labels["ranks"]): show(metric) for metric in sorted(metrics, key=lambda m: m.value)}


def _rate(metric: Metric) -> str:
    return f"{format_number(metric.value / 1e6)} M" if metric.value >= 1e6 else format_number(metric.value)


def _margin(metric: Metric) -> str:
    low, high = metric.ci95 or (0.0, 0.0)
    return f"±{(high - low) / 2:.1%}"
