"""Getting a rehearsal's data ready, or refusing it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainmark.benchmarks.storage import preflight
from trainmark.benchmarks.storage.dataset import Dataset
from trainmark.cluster.base import Cluster
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import WorkloadRequest
from trainmark.workload.shards import schedule_of


def checked_dataset(request: WorkloadRequest, cluster: Cluster, warn: Callable[[str], None]) -> Dataset:
    """Raises UsageError, and changes no data. The caller unlocks it."""
    workload = request.workload
    phases = phases_of(workload)
    preflight.refuse_contradictions(workload, phases, schedule_of(workload, phases[0].steps))
    preflight.refuse_impossible(workload, phases, cluster.size)
    dataset = Dataset(request, cluster, phases, warn)
    dataset.check()
    return dataset


def with_data_in(request: WorkloadRequest, folder: Path) -> WorkloadRequest:
    dataset = request.workload.dataset.model_copy(update={"data_folder": str(folder)})
    return replace(request, workload=request.workload.model_copy(update={"dataset": dataset}))
