"""DLIO's `summary.json` and `[METRIC]` lines, from a result. Its MB and GB are 2^20 and 2^30 bytes."""

import contextlib
import platform
import statistics
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import psutil

from trainmark.cluster.host import facts
from trainmark.core.result import Result
from trainmark.workload.schema import Workload

MB, GB = 2**20, 2**30

_RULE = "=" * 58


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).isoformat(timespec="microseconds")


def proc_map(name: str) -> dict[str, str]:
    """`/proc/cpuinfo` or `/proc/meminfo`; empty where there is none."""
    with contextlib.suppress(OSError):
        pairs = (line.partition(":") for line in Path("/proc", name).read_text().splitlines())
        return {key.strip(): value.strip() for key, colon, value in pairs if colon}
    return {}


def host_facts(read_bytes: float) -> dict[str, Any]:
    """Of a host that reads this much in an epoch."""
    memory_bytes = facts.memory_bytes()
    return {
        "hostname": facts.name(),
        "host_memory_GB": memory_bytes / GB,
        "host_cpu_count": psutil.cpu_count() or 1,
        "host_processor_name": platform.processor(),
        "potential_caching": int(memory_bytes > read_bytes),
        "host_cpuinfo": proc_map("cpuinfo"),
        "host_meminfo": proc_map("meminfo"),
    }


def summary(
    workload: Workload, facts: Sequence[dict[str, Any]], metric: dict[str, Any], start: float, end: float
) -> dict[str, Any]:
    by_host = {
        key: [each[key] for each in facts]
        for key in ("host_memory_GB", "host_cpu_count", "potential_caching")
    }
    return {
        "start": timestamp(start),
        "end": timestamp(end),
        "num_accelerators": workload.ranks,
        "num_hosts": len(facts),
        "metric": metric,
        "num_files_train": workload.dataset.num_files_train,
        "num_files_eval": workload.dataset.num_files_eval,
        "num_samples_per_file": workload.dataset.num_samples_per_file,
        "epochs": workload.train.epochs * workload.workflow.train,
        "data_size_per_host_GB": data_bytes(workload) / len(facts) / GB,
        **facts[0] | by_host,
    }


def loading_metrics(result: Result, workload: Workload) -> dict[str, Any]:
    """Means and deviations are over epochs. Training leaves out the steps that utilization does."""
    metric: dict[str, Any] = {}
    for phase, rate_name in (("train", "steady_throughput"), ("eval", "throughput")):
        shares, rates, samples, sizes = (
            [each.value for each in result.select(name, phase=phase) if "epoch" in each.labels]
            for name in ("accelerator_utilization", rate_name, "samples", "bytes_read")
        )
        if not shares:
            continue
        percents = [100 * share for share in shares]
        flows = [rate * size / count / MB for rate, size, count in zip(rates, sizes, samples, strict=True)]
        metric[f"{phase}_au_percentage"] = percents
        metric |= _spread(f"{phase}_au", "percentage", percents)
        met = statistics.fmean(shares) >= workload.metric.au
        metric[f"{phase}_au_meet_expectation"] = "success" if met else "fail"
        metric[f"{phase}_throughput_samples_per_second"] = rates
        metric |= _spread(f"{phase}_throughput", "samples_per_second", rates)
        metric |= _spread(f"{phase}_io", "MB_per_second", flows)
    return metric


def checkpoint_metrics(size_bytes: int, saves_s: Sequence[float], loads_s: Sequence[float]) -> dict[str, Any]:
    """The keys of saving are always there, and null if nothing was saved."""
    metric: dict[str, Any] = {"checkpoint_size_GB": size_bytes / GB}
    for phase, times_s in (("save", saves_s), ("load", loads_s)):
        if times_s or phase == "save":
            metric |= _spread(
                f"{phase}_checkpoint_io", "GB_per_second", [size_bytes / GB / each for each in times_s]
            )
            metric |= _spread(f"{phase}_checkpoint_duration", "seconds", times_s)
    return metric


def metric_lines(metric: dict[str, Any], ranks: int) -> Iterator[str]:
    def line(label: str, stem: str, unit: str, digits: int = 4) -> Iterator[str]:
        if (mean := metric.get(f"{stem}_mean_{unit}")) is not None:
            yield f"{label}: {mean:.{digits}f} ({metric[f'{stem}_stdev_{unit}']:.{digits}f})"

    def verdict(key: str) -> list[str]:
        return [f"{key}: {metric[key]}"] if key in metric else []

    lines = [
        _RULE,
        f"Number of Simulated Accelerators: {ranks} ",
        *line("Training Accelerator Utilization [AU] (%)", "train_au", "percentage"),
        *line("Training Throughput (samples/second)", "train_throughput", "samples_per_second"),
        *line("Training I/O Throughput (MB/second)", "train_io", "MB_per_second"),
        *verdict("train_au_meet_expectation"),
    ]
    for phase in ("save", "load"):
        lines += line(f"Checkpoint {phase} duration (seconds)", f"{phase}_checkpoint_duration", "seconds")
        lines += line(
            f"Checkpoint {phase} I/O Throughput (GB/second)", f"{phase}_checkpoint_io", "GB_per_second"
        )
    lines += line("Eval Accelerator Utilization [AU] (%)", "eval_au", "percentage")
    lines += line("Eval Throughput (samples/second)", "eval_throughput", "samples_per_second", 6)
    lines += line("Eval Throughput (MB/second)", "eval_io", "MB_per_second", 6)
    yield from (*lines, *verdict("eval_au_meet_expectation"), _RULE)


def _spread(stem: str, unit: str, values: Sequence[float]) -> dict[str, float | None]:
    return {
        f"{stem}_mean_{unit}": statistics.fmean(values) if values else None,
        f"{stem}_stdev_{unit}": statistics.pstdev(values) if values else None,
    }


def data_bytes(workload: Workload) -> float:
    dataset, ranks = workload.dataset, workload.ranks
    return (
        dataset.num_files_train * dataset.num_samples_per_file // ranks * ranks * dataset.record_length_bytes
    )
