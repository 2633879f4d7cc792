"""Getting a rehearsal's data ready, or refusing it."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from trainmark.benchmarks.loading import preflight
from trainmark.benchmarks.loading.dataset import Dataset
from trainmark.cluster.site import Site
from trainmark.core.workload.phases import phases_of
from trainmark.core.workload.reading import Request
from trainmark.core.workload.shards import schedule_of


def checked_dataset(request: Request, site: Site, warn: Callable[[str], None]) -> Dataset:
    """Raises UsageError, and changes no data. The caller unlocks it."""
    workload = request.workload
    phases = phases_of(workload)
    preflight.refuse_contradictions(workload, phases, schedule_of(workload, phases[0].steps))
    preflight.refuse_impossible(workload, phases, site.size)
    dataset = Dataset(request, site, phases, warn)
    dataset.check()
    return dataset


def with_data_in(request: Request, folder: Path) -> Request:
    dataset = request.workload.dataset.model_copy(update={"data_folder": str(folder)})
    return replace(request, workload=request.workload.model_copy(update={"dataset": dataset}))
