"""A workload as a rehearsal uses it: its data, its batch, its compute time and the size of its model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from trainmark.core.errors import UsageError
from trainmark.core.settings import Settings
from trainmark.workload.locations import FILE_SYSTEMS, at_checkpoints, store_name
from trainmark.workload.reading import WorkloadRequest, read_workload
from trainmark.workload.shards import Layout

PREFIX = "io."

_OWN_STEPS = 32
_OWN_BATCH = 4
_FIXED = {"workflow.train": True, "workflow.evaluation": False, "workflow.checkpoint": False}


@dataclass(frozen=True)
class Rehearsed:
    request: WorkloadRequest
    reading: WorkloadRequest
    """The same, with all of a step's accumulated batches as one."""
    is_own: bool
    """No data was named, so some is generated for this run alone."""
    layout: Layout | None
    """Of the workload's checkpoints, if it has any."""
    checkpoint_folder: Path | None
    overrides: Mapping[str, object]
    """The settings that the workload decides."""

    def training(self, settings: Settings) -> Settings:
        return settings.model_copy(update=self.overrides)


def read_rehearsed(settings: Settings, given: Collection[str], values: Mapping[str, object]) -> Rehearsed:
    """`values` are the `io.` keys without that prefix. A setting that was `given` wins over the workload."""
    ranks, source = settings.ranks[-1], settings.workload
    if fixed := {"ranks", "timeout", "device"} & values.keys():
        raise UsageError(f"{PREFIX}{min(fixed)} is the run's own setting; give it as {min(fixed)}")
    if settings.strategy == "fsdp" and settings.device != "emulated":
        raise UsageError(
            "under FSDP a rehearsal cannot tell real compute from gathering; use ddp, or emulated"
        )
    base: dict[str, object] = {}
    if source is None:
        base = {"reader.data_loader": "native", "reader.batch_size": _OWN_BATCH, "train.computation_time": 0}
        base |= {"workflow.generate_data": True, "dataset.num_files_eval": 0}
    if "batch_size" in given:
        base["reader.batch_size"] = settings.rank_batch(ranks)
    layers = [base, values, {"ranks": ranks, "timeout": settings.timeout}]
    stated = read_workload(source or "default", *layers).workload
    step_samples = stated.reader.batch_size * settings.accumulate
    if source is None and "dataset.num_files_train" not in values:
        files = -(-_OWN_STEPS * ranks * step_samples // stated.dataset.num_samples_per_file)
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
            raise UsageError(f"a rehearsal checkpoints to a folder; set {PREFIX}checkpoint.checkpoint_folder")
        folder = Path(stated.checkpoint.checkpoint_folder).expanduser()
    is_own = source is None and not {"dataset.data_folder", "storage.storage_root"} & values.keys()
    return Rehearsed(request, reading, is_own, Layout(stated) if saves else None, folder, overrides)
