"""Reading a rehearsal's workload and checking its data, before anything is written."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainmark.benchmarks.base import Context
from trainmark.benchmarks.rehearsal.settings import WORKLOAD_PREFIX
from trainmark.benchmarks.rehearsal.workload import RehearsalWorkload, read_rehearsed
from trainmark.benchmarks.storage import preflight
from trainmark.benchmarks.storage.dataset import Dataset
from trainmark.cluster.base import Cluster
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import WorkloadRequest
from trainmark.workload.shards import schedule_of


def prepare(context: Context) -> RehearsalWorkload:
    given, prefix = context.plan.given, WORKLOAD_PREFIX
    values = {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}
    rehearsed = read_rehearsed(context.settings, context.options.workload, given, values)
    if not rehearsed.is_generated:
        checked_dataset(rehearsed.reading, context.cluster, lambda _: None).unlock()
    context.store_setting("io", rehearsed.request.workload.model_dump(mode="json"))
    for key, value in rehearsed.overrides.items() if len(context.plan.benchmarks) == 1 else ():
        context.store_setting(key, value)
    return rehearsed


def checked_dataset(request: WorkloadRequest, cluster: Cluster, warn: Callable[[str], None]) -> Dataset:
    """Check the data set without changing it, or raise UsageError. The caller must unlock it."""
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
