"""What `--plan` says: arithmetic on the workload, with no data touched."""

from collections.abc import Iterator

from trainmark.core.result import Labels, Metric
from trainmark.core.workload.phases import least_files, phases_of
from trainmark.core.workload.schema import Workload
from trainmark.data.catalog import layout_of
from trainmark.data.series import series_of

BENCHMARK = "io-plan"


def forecast(workload: Workload, host_memory_bytes: int) -> Iterator[Metric]:
    def metric(name: str, unit: str, value: float, labels: Labels | None = None) -> Metric:
        return Metric(benchmark=BENCHMARK, name=name, unit=unit, value=value, labels=labels or {})

    format_type, phases = layout_of(workload.dataset.format), phases_of(workload)
    series = format_type.adapt(series_of(workload, "train"))
    if not (workload.workflow.generate_data or phases):
        return
    file_bytes = format_type.file_bytes(series, series.sample_bytes)
    for name, files in (("train", series.files), ("eval", workload.dataset.num_files_eval)):
        if files:
            yield metric("files", "count", files, {"phase": name})
            yield metric("dataset_bytes", "bytes", round(files * file_bytes), {"phase": name})
    reads = format_type.access != "none" and workload.reader.data_loader != "synthetic"
    sample_bytes = file_bytes / series.samples_per_file * reads
    for phase in phases:
        labels: Labels = {"phase": phase.name}
        yield metric("epochs", "count", len(phase.epochs), labels)
        yield metric("steps", "count", phase.steps, labels)
        yield metric("samples", "count", phase.samples, labels)
        yield metric("dropped_samples", "count", phase.dropped, labels)
        yield metric("bytes_read", "bytes", round(phase.samples * sample_bytes), labels)
        yield metric(
            "expected_time", "seconds", len(phase.epochs) * phase.steps * phase.compute.expected_s, labels
        )
        if phase.compute.expected_s:
            full_rate = phase.ranks * phase.batch_size * sample_bytes / phase.compute.expected_s
            yield metric("required_bandwidth", "bytes/s", full_rate * workload.metric.au, labels)
    memory_bytes = workload.hosts * (workload.host_memory or host_memory_bytes)
    plain = not series.dims and series.dtype == "uint8"  # the rule takes record_length_bytes as it stands
    least = least_files(workload, series.record_bytes if plain else series.sample_bytes, memory_bytes)
    yield metric("client_memory", "bytes", memory_bytes)
    yield metric("mlperf_min_files", "count", least)
    yield metric("mlperf_min_bytes", "bytes", round(least * file_bytes))
