"""What `--plan` says: arithmetic on the workload, with no data touched."""

from collections.abc import Iterator, Sequence

from trainmark.core.result import Labels, Metric
from trainmark.data.catalog import layout_of
from trainmark.data.series import Series, series_of
from trainmark.workload.phases import Phase, least_files
from trainmark.workload.schema import Workload
from trainmark.workload.shards import Layout, Schedule

BENCHMARK = "io-plan"


def _metric(name: str, unit: str, value: float, labels: Labels | None = None) -> Metric:
    return Metric(benchmark=BENCHMARK, name=name, unit=unit, value=value, labels=labels or {})


def forecast(workload: Workload, phases: Sequence[Phase], host_memory_bytes: int) -> Iterator[Metric]:
    format_type = layout_of(workload.format_key)
    series = format_type.adapt(series_of(workload, "train"))
    if not (workload.workflow.generate_data or workload.workflow.train):
        return
    file_bytes = format_type.file_bytes(series, series.sample_bytes)
    for name, files in (("train", series.files), ("eval", workload.dataset.num_files_eval)):
        if files:
            yield _metric("files", "count", files, {"phase": name})
            yield _metric("dataset_bytes", "bytes", round(files * file_bytes), {"phase": name})
    reads = format_type.access != "none" and workload.loader_key != "synthetic"
    sample_bytes = file_bytes / series.samples_per_file * reads
    for phase in phases:
        labels: Labels = {"phase": phase.name}
        yield _metric("epochs", "count", len(phase.epochs), labels)
        yield _metric("steps", "count", phase.steps, labels)
        yield _metric("samples", "count", phase.samples, labels)
        yield _metric("dropped_samples", "count", phase.dropped, labels)
        yield _metric("bytes_read", "bytes", round(phase.samples * sample_bytes), labels)
        yield _metric(
            "expected_time", "seconds", len(phase.epochs) * phase.steps * phase.compute.expected_s, labels
        )
        if phase.compute.expected_s:
            full_rate = phase.ranks * phase.batch_size * sample_bytes / phase.compute.expected_s
            yield _metric("required_bandwidth", "bytes/s", full_rate * workload.metric.au, labels)
    memory_bytes = workload.hosts * (workload.host_memory or host_memory_bytes)
    least = least_files(workload, ruled_bytes(series), memory_bytes)
    yield _metric("client_memory", "bytes", memory_bytes)
    yield _metric("mlperf_min_files", "count", least)
    yield _metric("mlperf_min_bytes", "bytes", round(least * file_bytes))


def ruled_bytes(series: Series) -> float:
    """A sample's size for MLPerf's rule, which takes `record_length_bytes` as it stands."""
    return series.record_bytes if not series.dims and series.dtype == "uint8" else series.sample_bytes


def forecast_checkpoints(layout: Layout, schedule: Schedule) -> Iterator[Metric]:
    for phase, count in (("save", schedule.writes), ("load", len(schedule.reads))):
        if count:
            yield _metric("checkpoints", "count", count, {"phase": phase})
    for name, unit, value in (
        ("checkpoint_ranks", "count", layout.ranks),
        ("parameters", "count", layout.parameters),
        ("checkpoint_bytes", "bytes", layout.size_bytes),
        ("checkpoint_optimizer_bytes", "bytes", layout.optimizer_bytes),
        ("checkpoint_files", "count", layout.files),
        ("checkpoint_rank_bytes", "bytes", layout.largest_rank_bytes),
        ("checkpoint_rank_memory", "bytes", layout.rank_memory_bytes),
        ("checkpoint_space", "bytes", layout.size_bytes * max(schedule.writes, len(schedule.reads))),
    ):
        if value:
            yield _metric(name, unit, value)
