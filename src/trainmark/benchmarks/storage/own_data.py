"""Fit a run to a user's own files."""

from trainmark.benchmarks.base import Context
from trainmark.data.survey import surveyed
from trainmark.workload.reading import WorkloadRequest


def with_own_data(context: Context, request: WorkloadRequest) -> WorkloadRequest:
    """Survey a user's own files, and store their format, counts and size in place of the workload's."""
    context.progress("preparing", "looking at the data", None)
    found = surveyed(request, context.warn)
    if found.workload.listings:
        fitted = found.workload.dataset.model_dump(mode="json")
        context.stored.settings["dataset"] = fitted | {"data_folder": request.workload.dataset.data_folder}
    return found
