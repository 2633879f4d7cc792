"""A workload as a rehearsal uses it: its data, its batch, its compute time and the size of its model."""

import math
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainmark.benchmarks.base import Command
from trainmark.benchmarks.rehearsal.settings import WORKLOAD_PREFIX
from trainmark.benchmarks.storage.repeat import can_read, changed_keys
from trainmark.core.errors import UsageError
from trainmark.core.result import Result
from trainmark.core.settings import Settings
from trainmark.workload.locations import FILE_SYSTEMS, at_checkpoints, store_name
from trainmark.workload.reading import WorkloadRequest, read_workload
from trainmark.workload.shards import CheckpointLayout

_GENERATED_STEPS = 32
_GENERATED_BATCH = 4
_TOKEN_BYTES = 4
_FIXED = {"workflow.train": True, "workflow.evaluation": False, "workflow.checkpoint": False}


@dataclass(frozen=True)
class RehearsalWorkload:
    request: WorkloadRequest
    reading: WorkloadRequest
    """The same request, with all of a step's accumulated batches as one batch."""
    replicas: int
    """The degree of data parallelism. Each replica reads samples of its own."""
    is_generated: bool
    """No data was named, so some is generated for this run alone."""
    layout: CheckpointLayout | None
    """The layout of the workload's checkpoints, if it has any."""
    checkpoint_folder: Path | None
    overrides: Mapping[str, object]
    """The settings that the workload decides."""

    def training(self, settings: Settings) -> Settings:
        return settings.model_copy(update=self.overrides)


def is_decided_by_llm(key: str) -> bool:
    """A language model has a batch, a compute time and a checkpoint of its own."""
    return key.startswith(("model.", "reader.batch_size", "train.computation_time"))


def read_rehearsed(
    settings: Settings, source: str | None, given: Collection[str], values: Mapping[str, object]
) -> RehearsalWorkload:
    """Read the workload with its `io.` keys, which `values` has without the prefix.

    A setting that the user has `given` wins over the workload.
    """
    ranks = settings.ranks[-1]
    replicas, micro_batches = settings.data_ranks(ranks), settings.micro_batches(ranks)
    if settings.is_llm:
        values = {key: value for key, value in values.items() if not is_decided_by_llm(key)}
        given = {*given, "batch_size", "step_time"}
    elif settings.global_batch:  # it has been checked against this batch_size
        given = {*given, "batch_size"}
    if fixed := {"ranks", "timeout", "device"} & values.keys():
        raise UsageError(f"{WORKLOAD_PREFIX}{min(fixed)} is the run's own setting; give it as {min(fixed)}")
    if settings.strategy != "ddp" and settings.device != "emulated" and not settings.is_llm:
        raise UsageError(
            f"under strategy={settings.strategy} a rehearsal cannot tell this model's compute from "
            "gathering; use ddp, or emulated, or model=llm"
        )
    base: dict[str, object] = {}
    if source is None:
        base = {
            "reader.data_loader": "trainmark:native",
            "reader.batch_size": _GENERATED_BATCH,
            "train.computation_time": 0,
        }
        base |= {"workflow.generate_data": True, "dataset.num_files_eval": 0}
    is_generated = source is None and not {"dataset.data_folder", "storage.storage_root"} & values.keys()
    if is_generated and settings.is_llm:  # a step may have thousands of sequences, too many for a file each
        base["dataset.record_length_bytes"] = _TOKEN_BYTES * (settings.sequence_length + 1)
        base["dataset.num_samples_per_file"] = settings.rank_batch(ranks) * micro_batches
    if "batch_size" in given:
        base["reader.batch_size"] = settings.rank_batch(ranks)
    layers = [base, values, {"ranks": ranks, "timeout": settings.timeout}]
    stated = read_workload(source or "default", *layers).workload
    step_samples = stated.reader.batch_size * micro_batches
    if source is None and "dataset.num_files_train" not in values:
        files = math.ceil(_GENERATED_STEPS * replicas * step_samples / stated.dataset.num_samples_per_file)
        base["dataset.num_files_train"] = files
    request = read_workload(source or "default", *layers, _FIXED)
    reading = read_workload(source or "default", *layers, _FIXED, {"reader.batch_size": step_samples})
    overrides: dict[str, object] = {}
    batch_size = settings.batch_size
    if "batch_size" not in given and (source or "reader.batch_size" in values):
        overrides["batch_size"] = batch_size = stated.reader.batch_size * (
            ranks if settings.mode == "strong" else 1
        )
    if "step_time" not in given and (compute_s := stated.train.computation_time.expected_s):
        # The workload's time is for its own batch, and step_time is for batch_size.
        own_batch = read_workload(source, values).workload.reader.batch_size if source else batch_size
        overrides["step_time"] = compute_s * batch_size / own_batch
    saves = stated.workflow.checkpoint or any(key.startswith(("model.", "checkpoint.")) for key in values)
    folder = None
    if stated.workflow.checkpoint or "checkpoint.checkpoint_folder" in values:
        if store_name(at_checkpoints(stated)) not in FILE_SYSTEMS:
            raise UsageError(
                f"a rehearsal checkpoints to a folder; set {WORKLOAD_PREFIX}checkpoint.checkpoint_folder"
            )
        folder = Path(os.path.expanduser(stated.checkpoint.checkpoint_folder))
    layout = CheckpointLayout(stated) if saves and not settings.is_llm else None
    return RehearsalWorkload(request, reading, replicas, is_generated, layout, folder, overrides)


def repeat(result: Result, command: Command) -> None:
    """Add the `io.` keys in which the stored workload differs from what the other settings give."""
    stored: dict[str, Any] = result.settings
    if "io" not in stored:
        return
    settings = Settings.model_validate({key: stored[key] for key in Settings.model_fields if key in stored})
    if (source := stored.get("workload")) and not can_read(source, command):
        source = command.values["workload"] = "default"
    if (
        len(result.benchmarks) == 1 and not settings.is_llm
    ):  # the workload decides these two unless they are given
        command.values |= (
            {"step_time": settings.step_time} if stored["io"]["train"]["computation_time"] else {}
        )
        command.values |= {"batch_size": settings.batch_size} if source else {}
    given = set(command.values)
    changes = changed_keys(
        stored["io"], lambda each: read_rehearsed(settings, source, given, each).request.workload
    )
    command.values |= {WORKLOAD_PREFIX + key: value for key, value in changes.items()}
