"""Reading a rehearsal's workload and checking its data, before anything is written."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainmark.benchmarks.base import Context
from trainmark.benchmarks.common.checkpoint_folders import refuse_without_room
from trainmark.benchmarks.rehearsal.settings import SLOTS, WORKLOAD_PREFIX
from trainmark.benchmarks.rehearsal.workload import RehearsalWorkload, is_decided_by_llm, read_rehearsed
from trainmark.benchmarks.storage import preflight
from trainmark.benchmarks.storage.dataset import Dataset
from trainmark.cluster.base import Cluster
from trainmark.data.survey import surveyed
from trainmark.workload.phases import phases_of
from trainmark.workload.reading import WorkloadRequest
from trainmark.workload.shards import schedule_of


def prepare(context: Context) -> RehearsalWorkload:
    given, prefix = context.plan.given, WORKLOAD_PREFIX
    values = {key.removeprefix(prefix): value for key, value in given.items() if key.startswith(prefix)}
    rehearsed = read_rehearsed(context.settings, context.options.workload, given, values)
    if not rehearsed.is_generated:
        checked_dataset(rehearsed.reading, context.cluster, lambda _: None, rehearsed.replicas).unlock()
    if context.settings.is_llm and context.out:
        _refuse_without_room(context, rehearsed.checkpoint_folder or context.out)
        for key in sorted(filter(is_decided_by_llm, values)):
            context.warn(f"{prefix}{key} has no effect: model={context.settings.model} decides it.")
    context.store_setting("io", rehearsed.request.workload.model_dump(mode="json"))
    for key, value in rehearsed.overrides.items() if len(context.plan.benchmarks) == 1 else ():
        context.store_setting(key, value)
    return rehearsed


def _refuse_without_room(context: Context, parent: Path) -> None:
    """A real state's files are replaced atomically, so each is there once more while it is written."""
    copies = SLOTS if context.settings.device == "emulated" else SLOTS + 1
    advice = f"set {WORKLOAD_PREFIX}checkpoint.checkpoint_folder to larger storage, or lower llm.layers"
    refuse_without_room(context, context.settings.ranks[-1], parent, copies=copies, advice=advice)


def checked_dataset(
    request: WorkloadRequest, cluster: Cluster, warn: Callable[[str], None], replicas: int | None = None
) -> Dataset:
    """Check the data set without changing it, or raise UsageError. The caller must unlock it.

    An epoch is shared among the data-parallel `replicas`, which by default are all the ranks.
    """
    request = surveyed(request, warn)
    workload = request.workload
    phases = phases_of(workload.model_copy(update={"ranks": replicas or workload.ranks}))
    preflight.refuse_contradictions(workload, phases, schedule_of(workload, phases[0].steps))
    preflight.refuse_impossible(workload, phases, cluster.size)
    dataset = Dataset(request, cluster, phases, warn)
    dataset.check()
    return dataset


def with_data_in(request: WorkloadRequest, folder: Path) -> WorkloadRequest:
    dataset = request.workload.dataset.model_copy(update={"data_folder": str(folder)})
    return replace(request, workload=request.workload.model_copy(update={"dataset": dataset}))
