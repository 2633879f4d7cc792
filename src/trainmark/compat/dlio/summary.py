"""Build DLIO's `summary.json` and `[METRIC]` lines from a result. Its MB and GB are 2^20 and 2^30 bytes."""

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
from trainmark.workload.phases import training_samples
from trainmark.workload.schema import Workload

MB, GB = 2**20, 2**30

_SEPARATOR = "=" * 58


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds).isoformat(timespec="microseconds")


def proc_map(name: str) -> dict[str, str]:
    """Parse `/proc/cpuinfo` or `/proc/meminfo`. The result is empty if the file does not exist."""
    with contextlib.suppress(OSError):
        pairs = (line.partition(":") for line in Path("/proc", name).read_text().splitlines())
        return {key.strip(): value.strip() for key, colon, value in pairs if colon}
    return {}


def host_facts(read_bytes: float) -> dict[str, Any]:
    """Describe this host in DLIO's keys, given that it reads `read_bytes` in an epoch."""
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
    per_host_keys = ("host_memory_GB", "host_cpu_count", "potential_caching")
    by_host = {key: [each[key] for each in facts] for key in per_host_keys}
    return {
        "start": timestamp(start),
        "end": timestamp(end),
        "num_accelerators": workload.ranks,
        "num_hosts": len(facts),
        "metric": metric,
        "num_files_train": workload.dataset.num_files_train,
        "num_files_eval": workload.dataset.num_files_eval,
        "num_samples_per_file": workload.dataset.num_samples_per_file,
        "epochs": workload.train.epochs if workload.workflow.train else 0,
        "data_size_per_host_GB": data_bytes(workload) / len(facts) / GB,
        **facts[0] | by_host,
    }


def loading_metrics(result: Result, workload: Workload) -> dict[str, Any]:
    """Return DLIO's metrics, averaged over epochs. Training excludes the steps that utilization excludes."""
    metric: dict[str, Any] = {}
    for phase, rate_name in (("train", "steady_throughput"), ("eval", "throughput")):
        utilizations, rates, bandwidths, throughputs = (
            [each.value for each in result.select(name, phase=phase) if "epoch" in each.labels]
            for name in ("accelerator_utilization", rate_name, "read_bandwidth", "throughput")
        )
        if not utilizations:
            continue
        percents = [100 * each for each in utilizations]
        # Bandwidth / throughput is the bytes of a sample, less the share that was read during checkpoints.
        io_rates = [
            rate * read / whole / MB for rate, read, whole in zip(rates, bandwidths, throughputs, strict=True)
        ]
        metric[f"{phase}_au_percentage"] = percents
        metric |= _mean_and_stdev(f"{phase}_au", "percentage", percents)
        met = statistics.fmean(utilizations) >= workload.metric.au
        metric[f"{phase}_au_meet_expectation"] = "success" if met else "fail"
        metric[f"{phase}_throughput_samples_per_second"] = rates
        metric |= _mean_and_stdev(f"{phase}_throughput", "samples_per_second", rates)
        metric |= _mean_and_stdev(f"{phase}_io", "MB_per_second", io_rates)
    return metric


def checkpoint_metrics(size_bytes: int, saves_s: Sequence[float], loads_s: Sequence[float]) -> dict[str, Any]:
    """Return DLIO's checkpoint metrics. The keys for saving are always there, and null without a save."""
    metric: dict[str, Any] = {"checkpoint_size_GB": size_bytes / GB}
    for phase, times_s in (("save", saves_s), ("load", loads_s)):
        if times_s or phase == "save":
            rates = [size_bytes / GB / each for each in times_s]
            metric |= _mean_and_stdev(f"{phase}_checkpoint_io", "GB_per_second", rates)
            metric |= _mean_and_stdev(f"{phase}_checkpoint_duration", "seconds", times_s)
    return metric


def metric_lines(metric: dict[str, Any], workload: Workload) -> Iterator[str]:
    mega, giga = ("MiB", "GiB") if workload.mlperf.edition == "3.0" else ("MB", "GB")

    def line(label: str, stem: str, unit: str, digits: int = 4) -> Iterator[str]:
        if (mean := metric.get(f"{stem}_mean_{unit}")) is not None:
            yield f"{label}: {mean:.{digits}f} ({metric[f'{stem}_stdev_{unit}']:.{digits}f})"

    def verdict(key: str) -> list[str]:
        return [f"{key}: {metric[key]}"] if key in metric else []

    lines = [
        _SEPARATOR,
        f"Number of Simulated Accelerators: {workload.ranks} ",
        *line("Training Accelerator Utilization [AU] (%)", "train_au", "percentage"),
        *line("Training Throughput (samples/second)", "train_throughput", "samples_per_second"),
        *line(f"Training I/O Throughput ({mega}/second)", "train_io", "MB_per_second"),
        *verdict("train_au_meet_expectation"),
    ]
    for phase in ("save", "load"):
        label, stem = f"Checkpoint {phase}", f"{phase}_checkpoint"
        lines += line(f"{label} duration (seconds)", f"{stem}_duration", "seconds")
        lines += line(f"{label} I/O Throughput ({giga}/second)", f"{stem}_io", "GB_per_second")
    lines += line("Eval Accelerator Utilization [AU] (%)", "eval_au", "percentage")
    lines += line("Eval Throughput (samples/second)", "eval_throughput", "samples_per_second", 6)
    lines += line(f"Eval Throughput ({mega}/second)", "eval_io", "MB_per_second", 6)
    yield from (*lines, *verdict("eval_au_meet_expectation"), _SEPARATOR)


def _mean_and_stdev(stem: str, unit: str, values: Sequence[float]) -> dict[str, float | None]:
    return {
        f"{stem}_mean_{unit}": statistics.fmean(values) if values else None,
        f"{stem}_stdev_{unit}": statistics.pstdev(values) if values else None,
    }


def data_bytes(workload: Workload) -> float:
    samples = training_samples(workload)
    return (samples - samples % workload.ranks) * workload.dataset.record_length_bytes
