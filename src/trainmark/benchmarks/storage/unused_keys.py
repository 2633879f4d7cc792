"""Notes on keys that a workload sets, and that have no effect with its format, loader or phases."""

import operator
from collections.abc import Iterator, Sequence

from trainmark.core import keys
from trainmark.data.catalog import FORMATS, LOADERS, layout_of
from trainmark.workload.locations import FILE_SYSTEMS, at_checkpoints, store_name
from trainmark.workload.phases import Phase
from trainmark.workload.schema import Workload
from trainmark.workload.shards import Schedule

_Unused = tuple[str, str]
"""A key or a section, and the words that follow "has no effect"."""


def unused_keys(workload: Workload, phases: Sequence[Phase], schedule: Schedule) -> Iterator[str]:
    """Only a key that differs from its default gets a note. Plug-ins may use any key, so they get none."""
    unused = list(_of_any_run(workload, phases, schedule))
    if workload.workflow.generate_data and workload.format_key in FORMATS.built_in:
        unused += _of_generating(workload)
    if phases and workload.loader_key in LOADERS.built_in and workload.loader_key != "synthetic":
        unused += [*_of_loader(workload), *_of_format(workload)]
    if schedule:
        unused += _of_checkpoints(workload)
    for key, field in keys.fields(Workload):
        why = next((why for name, why in unused if f"{key}.".startswith(f"{name}.")), None)
        if why and operator.attrgetter(key)(workload) != field.default:
            yield f"{key} has no effect {why}."


def _of_any_run(workload: Workload, phases: Sequence[Phase], schedule: Schedule) -> Iterator[_Unused]:
    if workload.format_key != "parquet" and workload.format_key in FORMATS.built_in:
        for key in ("dataset.parquet", "reader.columns"):
            yield key, f"on {workload.format_key}"
    if not workload.workflow.profiling:
        yield "profiling.iostat_devices", "unless workflow.profiling=true"
    if not any(phase.compute.expected_s for phase in phases):
        yield "inject.slow_rank", "without a compute time"
    if (phases and workload.reader.cache == "keep") or not (phases or schedule):
        yield "storage.flush_command", "because nothing is evicted"
    stores = {store_name(workload), *([store_name(at_checkpoints(workload))] if schedule else [])}
    if stores <= set(FILE_SYSTEMS):
        yield "storage.storage_options", "on a file system"


def _of_generating(workload: Workload) -> Iterator[_Unused]:
    dataset, name = workload.dataset, workload.format_key
    if name != "hdf5":
        yield "dataset.hdf5", f"on {name}"
    if not name.endswith("indexed_binary"):
        yield "dataset.generation_buffer_size", f"on {name}"
    if name == "parquet" and dataset.parquet.columns:
        for key in ("record_length_bytes_stdev", "record_dims", "record_element_type"):
            yield f"dataset.{key}", "beside dataset.parquet.columns"
    if dataset.compression in ("none", "lzf"):
        yield "dataset.compression_level", f"with dataset.compression={dataset.compression}"


def _of_loader(workload: Workload) -> Iterator[_Unused]:
    reader, loader = workload.reader, workload.loader_key
    with_loader = f"with the {loader} loader"
    if loader == "native_dali":
        yield "reader.transfer_size", "with DALI's own readers, which choose the size of their reads"
    else:
        yield "reader.dont_use_mmap", with_loader
    if loader in ("native", "pytorch"):
        yield "reader.computation_threads", with_loader
    elif loader == "tensorflow" and workload.format_key != "tfrecord":
        yield "reader.computation_threads", f"{with_loader}, which parses only tfrecord"
    if loader not in ("pytorch", "dali"):
        yield "reader.multiprocessing_context", f"{with_loader}, whose readers are threads"
    if loader != "pytorch":
        yield "reader.pin_memory", with_loader
    if not reader.read_threads and loader != "tensorflow":
        for key in ("reader.prefetch_size", "reader.multiprocessing_context"):
            yield key, "with reader.read_threads=0"


def _of_format(workload: Workload) -> Iterator[_Unused]:
    reader, name, format_type = workload.reader, workload.format_key, layout_of(workload.format_key)
    has_several = workload.dataset.num_samples_per_file > 1
    if format_type.mapped:
        yield "reader.transfer_size", f"on {name}, which is mapped"
    if not (format_type.access == "random" and has_several):
        yield "reader.read_type", "unless a file holds several samples that are read one by one"
    if not (format_type.access == "sequential" and reader.sample_shuffle != "off"):
        yield "reader.shuffle_size", "unless reader.sample_shuffle shuffles a format that is read in sequence"
    if not reader.decode and "reader.decode" not in workload.implied_keys:  # v3.0's own files set a resize
        for key in ("dataset.record_length_bytes_resize", "reader.transformed_record_dims"):
            yield key, "with reader.decode=false"
    if not (reader.decode and workload.resized_elements):
        yield "reader.transformed_record_element_type", "unless samples are decoded and resized"
    if reader.transformed_record_dims:
        yield "dataset.record_length_bytes_resize", "beside reader.transformed_record_dims"


def _of_checkpoints(workload: Workload) -> Iterator[_Unused]:
    settings, model = workload.checkpoint, workload.model
    by_epoch = ("checkpoint.checkpoint_after_epoch", "checkpoint.epochs_between_checkpoints")
    if not workload.workflow.train:
        for key in (*by_epoch, "checkpoint.steps_between_checkpoints"):
            yield key, "without training"
    else:
        for key in ("checkpoint.time_between_checkpoints", "checkpoint.recovery_rank_shift"):
            yield key, "unless workflow.train=false"
        for key in by_epoch if settings.steps_between_checkpoints >= 0 else ():
            yield key, "beside checkpoint.steps_between_checkpoints"
    if model.num_layers < 1:
        for key in ("layer_parameters", "transformer", "model_datatype", "optimizer_datatype"):
            yield f"model.{key}", "without model.num_layers"
    if model.layer_parameters:
        yield "model.model_datatype", "beside model.layer_parameters, which are in bytes"
    if model.optimization_groups:
        yield "model.optimizer_datatype", "beside model.optimization_groups, which are in bytes"
