"""Refusing a workload that cannot run here, and noting what in it has no effect."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trainmark.benchmarks.storage.unused_keys import unused_keys
from trainmark.cluster import folders
from trainmark.cluster.base import Cluster, usable_bytes
from trainmark.core.errors import UsageError
from trainmark.core.jobs import MAX_LOCAL_RANKS
from trainmark.core.units import format_bytes, format_seconds, name_all, plural
from trainmark.data.catalog import LOADERS, STORES, layout_of
from trainmark.data.stores.base import Store
from trainmark.workload.locations import store_name
from trainmark.workload.phases import Phase
from trainmark.workload.schema import Workload
from trainmark.workload.shards import Schedule

_COMPARED_FILES = 64
_DALI_FORMATS = ("png", "jpeg", "npy", "tfrecord")


class TooLittleMemoryError(UsageError):
    """Fewer ranks might fit."""


def refuse_contradictions(workload: Workload, phases: Sequence[Phase], schedule: Schedule) -> None:
    """Refuse what is wrong on any host."""
    reader, name, workflow = workload.reader, workload.format_key, workload.workflow
    if not (workflow.generate_data or workflow.train or schedule):
        advice = (
            "checkpoint.num_checkpoints_write"
            if workflow.checkpoint
            else "workflow.train or workflow.generate_data to true"
        )
        raise UsageError(f"the workload has nothing to do; set {advice}")
    format_type = layout_of(name)
    if workload.loader_key not in LOADERS.built_in:
        LOADERS.load(workload.loader_key)
    if store_name(workload) not in STORES.built_in:
        STORES.load(store_name(workload))
    if (rank := workload.inject.slow_rank) is not None and rank >= workload.ranks:
        raise UsageError(f"inject.slow_rank={rank}: must be under {workload.ranks}, the number of ranks")
    if not phases:
        return
    if reader.columns and name == "parquet":
        _refuse_columns(workload)
    if workload.loader_key == "native_dali" and name not in _DALI_FORMATS:
        raise UsageError(
            f"DALI's own readers cover {', '.join(_DALI_FORMATS)}, not {name}; use reader.data_loader=dali"
        )
    if reader.odirect and format_type.mapped:
        raise UsageError(f"reader.odirect cannot apply to {name}, which is mapped; use indexed_binary")
    if reader.odirect and workload.loader_key == "native_dali" and name in ("png", "jpeg"):
        raise UsageError("DALI's image reader has no O_DIRECT; use reader.data_loader=dali")
    if reader.verify and (format_type.access == "none" or workload.loader_key == "synthetic"):
        raise UsageError("reader.verify has nothing to check, because synthetic reads nothing; leave it out")


def _refuse_columns(workload: Workload) -> None:
    stated = [each.name for each in workload.dataset.parquet.columns]
    if stated and (missing := [name for name in workload.reader.columns if name not in stated]):
        raise UsageError(f"reader.columns names {name_all(missing)}, which dataset.parquet.columns lacks")
    if workload.reader.verify:
        raise UsageError("reader.verify compares whole rows; leave it out, or leave out reader.columns")


def refuse_impossible(workload: Workload, phases: Sequence[Phase], launched: int | None) -> None:
    """Refuse what `--plan` can describe but a run cannot do."""
    if workload.ranks > (launched or MAX_LOCAL_RANKS):
        raise UsageError(
            f"ranks={workload.ranks}: one host runs at most {MAX_LOCAL_RANKS}; --plan takes more"
        )
    for phase in phases:
        preprocess_s = workload.reader.preprocess_time.expected_s * phase.batch_size
        step_s = phase.compute.expected_s * (1 + workload.inject.slow_by) + preprocess_s
        if step_s >= workload.timeout:
            raise UsageError(
                f"a step of {phase.name} would take {format_seconds(step_s)}, and a rank is taken for hung "
                f"after {format_seconds(workload.timeout)}; check the times (a bare number is seconds), or "
                "raise --timeout"
            )


def refuse_unreachable(store: Store) -> None:
    try:
        store.reach()
    except OSError as error:
        raise UsageError(f"cannot use {store.location}: {error.strerror or error}") from None


def refuse_unshared(cluster: Cluster, ranks: int, folder: Path, key: str) -> None:
    """Refuse a folder that some host cannot see, since one rank may read what another wrote."""
    if len(cluster.layout(ranks)) == 1:
        return
    # Not `nearest_existing`: a relative path must stay so, since each host has its own working folder.
    parent = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110
    with contextlib.suppress(OSError), tempfile.NamedTemporaryFile(dir=parent, prefix=".trainmark-") as probe:
        if blind := folders.hosts_without(cluster, ranks, parent / Path(probe.name).name):
            raise UsageError(
                f"{folder} is not shared with {name_all(blind)}; set {key} to a folder that all hosts see, "
                "or to an object store"
            )


def refuse_other_copies(
    cluster: Cluster, ranks: int, folder: Path, name_of: Callable[[int], str], files: int
) -> None:
    """Each host may have its own copy of a data set. Files from all over it must be as on the first."""
    if len(hosts := cluster.hosts(ranks)) == 1:
        return
    indexes = sorted({(files - 1) * part // _COMPARED_FILES for part in range(_COMPARED_FILES + 1)})
    paths = [folder / name_of(index) for index in indexes]
    ours, *others = cluster.on_hosts(ranks, folders.sizes, paths)
    for host, theirs in zip(hosts[1:], others, strict=True):
        for path, own_bytes, size_bytes in zip(paths, ours, theirs, strict=True):
            if size_bytes != own_bytes:
                found = (
                    "is missing"
                    if size_bytes is None
                    else f"has {size_bytes:,} bytes, not {own_bytes or 0:,},"
                )
                raise UsageError(
                    f"{path} {found} on {host.name}; mount the data there, or generate the same on each host"
                )


def refuse_without_direct_io(folder: Path, existing_file: Path | None, key: str) -> None:
    """Try O_DIRECT, which `key` asks for, on a file or else on a temporary file in the folder."""
    if not hasattr(os, "O_DIRECT"):
        raise UsageError(f"this system has no O_DIRECT; set {key}=false")
    try:
        if existing_file:
            os.close(os.open(existing_file, os.O_RDONLY | os.O_DIRECT))
        else:
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".trainmark-") as file:
                os.close(os.open(file.name, os.O_RDONLY | os.O_DIRECT))
    except OSError as error:
        if error.errno == errno.EINVAL:
            raise UsageError(f"the file system of {folder} has no O_DIRECT; set {key}=false") from None


def refuse_too_much_memory(
    cluster: Cluster, ranks: int, needed_bytes: float, what: str, advice: str, *, per_rank: bool = False
) -> None:
    """With `per_rank`, fewer ranks need less in proportion. That is advised if one a host would fit."""
    if needed_bytes <= (available := usable_bytes(free := cluster.free_memory(ranks))):
        return
    if per_rank and needed_bytes / ranks <= min(free_bytes for free_bytes, _ in free):
        advice = f"{'start fewer ranks on each host' if cluster.launcher else 'lower -n'}, or {advice}"
    raise TooLittleMemoryError(
        f"{what} needs {format_bytes(needed_bytes)} of memory and {format_bytes(available)} is "
        f"available; {advice}"
    )


def reading_bytes(
    workload: Workload, phase: Phase, access: str, held: int, sample_bytes: float, buffer_bytes: float
) -> float:
    """The least memory that all readers hold at once: a buffer and a batch each."""
    reader, streams = workload.reader, min(workload.readers, phase.steps)
    if access == "none" or workload.loader_key == "synthetic":
        return 0
    batch = phase.batch_size * (workload.resized_bytes or sample_bytes) if reader.decode else 0
    shuffles = access == "sequential" and reader.sample_shuffle != "off" and reader.decode and held > 1
    shuffle = min(reader.shuffle_size, phase.steps * phase.batch_size) * sample_bytes if shuffles else 0
    return workload.ranks * (streams * (buffer_bytes + batch) + shuffle)


def notes_on(workload: Workload, phases: Sequence[Phase], schedule: Schedule, hosts: int) -> Iterator[str]:
    yield from _notes_on_checkpoints(workload, schedule, hosts)
    dataset, reader, workflow = workload.dataset, workload.reader, workload.workflow
    format_type = layout_of(workload.format_key)
    yield from unused_keys(workload, phases, schedule)
    if dataset.compression != "none" and not format_type.compressions:
        yield f"dataset.compression has no effect on {dataset.format}."
    if dataset.record_element_type != "uint8" and workload.format_key in ("png", "jpeg"):
        yield "dataset.record_element_type has no effect on images, which are uint8."
    row_bytes = (
        sum(each.size_bytes for each in dataset.parquet.columns) if workload.format_key == "parquet" else 0
    )
    if (
        row_bytes not in (0, dataset.record_length_bytes)
        and "record_length_bytes" in dataset.model_fields_set
    ):
        yield f"dataset.record_length_bytes has no effect, since the columns make {row_bytes:,} bytes a row."
    if dataset.record_length_bytes_stdev > 2 * dataset.record_length_bytes:
        yield "dataset.record_length_bytes_stdev is so large that samples will be larger than stated."
    if workflow.profiling and workload.profiling.profiler in ("darshan", "tensorboard"):
        yield f"profiling.profiler={workload.profiling.profiler} is not started; the counters are sampled."
    if not phases:
        return
    if workflow.evaluation and len(phases) == 1:
        why = "evaluation.eval_after_epoch is past the last" if dataset.num_files_eval else "it has no files"
        yield f"No evaluation runs, because {why}."
    if workload.loader_key == "synthetic" or format_type.access == "none":
        yield "Synthetic data is not read, so this says nothing about the storage."
    if workload.loader_key == "synthetic" and reader.preprocess_time.expected_s:
        yield "reader.preprocess_time has no effect, because the synthetic loader has no readers."
    if reader.verify:
        yield "Verifying decodes and remakes every sample, and its time is in these metrics."
    if workload.loader_key == "dali" and reader.multiprocessing_context == "forkserver":
        yield "DALI has no forkserver, so its workers are spawned."
    for phase in phases:
        excluded = workload.output.metric
        if phase.steps <= excluded.exclude_start_steps + excluded.exclude_end_steps:
            yield f"With {plural(phase.steps, 'step')} of {phase.name}, utilization leaves none out."


def _notes_on_checkpoints(workload: Workload, schedule: Schedule, hosts: int) -> Iterator[str]:
    settings, workflow = workload.checkpoint, workload.workflow
    if workflow.checkpoint and workflow.train and not schedule:
        yield "No checkpoint is written, because none falls due within the run."
    if not schedule:
        return
    if workflow.train and max(settings.num_checkpoints_write, settings.num_checkpoints_read) > 0:
        yield "checkpoint.num_checkpoints_write and _read have no effect unless workflow.train=false."
    if schedule.writes and not settings.randomize_tensor:
        yield "The checkpoints hold only ones, so storage that compresses or deduplicates will seem faster."
    if schedule.reads and settings.recovery_rank_shift and hosts == 1:
        yield "checkpoint.recovery_rank_shift goes by hosts, so on one host each rank reads its own files."
