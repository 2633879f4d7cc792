"""`--plan`: what a run would need, by arithmetic. It touches no data, unless patterns name the files."""

from collections.abc import Iterator, Sequence

from trainmark.benchmarks.base import Context
from trainmark.benchmarks.storage import plan_metrics as planned
from trainmark.benchmarks.storage import planned_reads, preflight
from trainmark.cluster.host import facts
from trainmark.core.errors import UsageError
from trainmark.core.result import Labels, Metric
from trainmark.data.catalog import layout_of
from trainmark.data.series import Series, series_of
from trainmark.workload.listings import Split
from trainmark.workload.phases import Phase, least_files, phases_of
from trainmark.workload.schema import Workload
from trainmark.workload.shards import CheckpointLayout, Schedule, schedule_of


def calculate(context: Context) -> list[Metric]:
    """If only one of training and checkpointing is possible, the other gets a note instead of an error."""
    workload: Workload = context.options.workload
    if workload.dataset.train_files:
        from trainmark.benchmarks.storage.own_data import with_own_data  # it imports NumPy

        workload = with_own_data(context, context.options).workload
    try:
        phases = phases_of(workload)
    except UsageError as error:
        if not (workload.workflow.train and workload.workflow.checkpoint):
            raise
        phases = []
        context.warn(f"A run would be refused: {error}.")
    schedule = schedule_of(
        workload, phases[0].steps if phases else max(0, workload.train.total_training_steps)
    )
    preflight.refuse_contradictions(workload, phases, schedule)
    context.stored.warnings += preflight.notes_on(workload, phases, schedule, workload.hosts)
    found = list(_of_data(workload, phases))
    try:
        return [*found, *_of_checkpoints(_layout(workload, context), schedule)] if schedule else found
    except UsageError as error:
        if not phases:
            raise
        context.warn(f"A run would be refused: {error}.")
        return found


def _layout(workload: Workload, context: Context) -> CheckpointLayout:
    """Lay out the checkpoints on the fewest ranks that hold the model, unless `-n` was given."""
    fewest = workload.model.parallelism.tensor * workload.model.parallelism.pipeline
    if "ranks" in workload.model_fields_set or workload.checkpoint.mode == "subset" or fewest == 1:
        return CheckpointLayout(workload)
    context.warn(f"Checkpoints are planned for {fewest:,} ranks, the fewest that hold the model; see -n.")
    return CheckpointLayout(workload.model_copy(update={"ranks": fewest}))


def _of_data(workload: Workload, phases: Sequence[Phase]) -> Iterator[Metric]:
    format_type = layout_of(workload.format_key)
    series = format_type.adapt(series_of(workload, "train"))
    if not (workload.workflow.generate_data or workload.workflow.train):
        return
    file_bytes = format_type.file_bytes(series, series.sample_bytes)
    files_by_split: dict[Split, int] = {"train": series.files, "valid": workload.dataset.num_files_eval}
    for (split, files), name in zip(files_by_split.items(), ("train", "eval"), strict=True):
        if files:
            each_bytes = listing.file_bytes if (listing := workload.listings.get(split)) else file_bytes
            yield planned.FILES.metric(files, {"phase": name})
            yield planned.DATASET_BYTES.metric(round(files * each_bytes), {"phase": name})
    for phase in phases:
        labels: Labels = {"phase": phase.name}
        yield planned.EPOCHS.metric(len(phase.epochs), labels)
        yield planned.STEPS.metric(phase.steps, labels)
        yield planned.SAMPLES.metric(phase.samples, labels)
        yield planned.DROPPED_SAMPLES.metric(phase.dropped, labels)
        read_bytes = planned_reads.epoch_bytes(workload, phase, series)
        yield planned.BYTES_READ.metric(round(read_bytes), labels)
        yield planned.EXPECTED_TIME.metric(len(phase.epochs) * phase.steps * phase.compute.expected_s, labels)
        if phase.compute.expected_s:
            full_rate = read_bytes / (phase.steps * phase.compute.expected_s)
            yield planned.REQUIRED_BANDWIDTH.metric(full_rate * workload.metric.au, labels)
    memory_bytes = workload.hosts * (workload.host_memory or facts.memory_bytes())
    least = least_files(workload, ruled_bytes(series), memory_bytes)
    yield planned.CLIENT_MEMORY.metric(memory_bytes)
    yield planned.MLPERF_FILES.metric(least)
    yield planned.MLPERF_BYTES.metric(round(least * file_bytes))


def ruled_bytes(series: Series) -> float:
    """A sample's size for MLPerf's rule, which takes `record_length_bytes` as it stands."""
    return series.record_bytes if not series.dims and series.dtype == "uint8" else series.sample_bytes


def _of_checkpoints(layout: CheckpointLayout, schedule: Schedule) -> Iterator[Metric]:
    for phase, count in (("save", schedule.writes), ("load", len(schedule.reads))):
        if count:
            yield planned.CHECKPOINTS.metric(count, {"phase": phase})
    for definition, value in (
        (planned.RANKS, layout.ranks),
        (planned.PARAMETERS, layout.parameters),
        (planned.CHECKPOINT_BYTES, layout.size_bytes),
        (planned.OPTIMIZER_BYTES, layout.optimizer_bytes),
        (planned.CHECKPOINT_FILES, layout.files),
        (planned.RANK_BYTES, layout.largest_rank_bytes),
        (planned.RANK_MEMORY, layout.rank_memory_bytes),
        (planned.SPACE, layout.size_bytes * max(schedule.writes, len(schedule.reads))),
    ):
        if value:
            yield definition.metric(value)
