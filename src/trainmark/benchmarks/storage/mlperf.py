"""Which rules of MLPerf Storage v2.0 a run of one of its workloads met, as far as one run can show."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainmark.benchmarks.base import Context
from trainmark.benchmarks.storage.driver import Driver
from trainmark.core import keys
from trainmark.core.result import Metric, Rule
from trainmark.core.units import format_bytes, plural
from trainmark.workload.phases import MEMORY_FACTOR, least_files
from trainmark.workload.reading import read_workload
from trainmark.workload.schema import Workload

CLOSED_RANKS = {"llama3_8b": 8, "llama3_70b": 64, "llama3_405b": 512, "llama3_1t": 1024}
WORKLOADS = (
    *(f"{model}_{gpu}" for model in ("unet3d", "resnet50", "cosmoflow") for gpu in ("a100", "h100")),
    *CLOSED_RANKS,
)

_CLOSED = {
    *(f"dataset.{key}" for key in ("num_files_train", "num_subfolders_train", "data_folder")),
    *(f"reader.{key}" for key in ("read_threads", "computation_threads", "transfer_size", "prefetch_size")),
    "checkpoint.checkpoint_folder",
    "storage.storage_type",
    "storage.storage_root",
}
_OPEN = {"framework", "dataset.format", "dataset.num_samples_per_file", "reader.data_loader"}
_FOR_CHECKPOINTS = {
    "checkpoint.num_checkpoints_write",
    "checkpoint.num_checkpoints_read",
    "checkpoint.mode",
    "model.parallelism.data",
}
# These say how the run is started or reaches its store, and the rules ask for a new seed in each run.
_FREE = (
    *("workflow.", "storage.storage_options.", "storage.flush_command", "output.folder", "train.seed"),
    *("ranks", "timeout", "tolerance", "host"),
)
_CHECKPOINTS, _SUBSET_RANKS, _MIN_RANKS_ON_A_HOST = 10, 8, 4
_CLEARED = 0.05


@dataclass(frozen=True)
class Submission:
    name: str
    """One of WORKLOADS."""
    published: Workload
    workload: Workload
    metrics: Sequence[Metric]
    memory_bytes: int
    sample_bytes: float
    """The size of a sample in the data that was read."""
    fewest_on_a_host: int | None = None
    """The fewest ranks on any host, if there are several hosts."""
    least_cached: float | None = None
    """A lower bound on the cached share of the loaded checkpoints, if that share is unknown."""

    def value(self, name: str, phase: str) -> float | None:
        found = (each for each in self.metrics if each.name == name and each.labels == {"phase": phase})
        return next((each.value for each in found), None)


def rules(run: Submission) -> Iterator[Rule]:
    if run.name in CLOSED_RANKS and run.workload.workflow.checkpoint:
        yield _overrides(run, _CLOSED | _FOR_CHECKPOINTS)
        yield from _of_checkpointing(run)
    elif run.name not in CLOSED_RANKS and run.workload.workflow.train:
        yield _overrides(run, _CLOSED | ({"reader.odirect"} if run.name.startswith("unet3d") else set()))
        yield from _of_training(run)


def _rule(name: str, met: bool, message: str) -> Rule:
    return Rule(name=f"mlperf_{name}", verdict="met" if met else "broken", message=message)


def _overrides(run: Submission, closed: set[str]) -> Rule:
    ours, theirs = (keys.flatten(each.model_dump(mode="json")) for each in (run.workload, run.published))
    changed = {key for key in ours if ours[key] != theirs.get(key)}
    changed = {
        key for key in changed if key == "train.seed_change_epoch" or not key.startswith(_FREE)
    } - closed
    if invalid := changed - _OPEN:
        return _rule("overrides", False, f"No division allows changing {', '.join(sorted(invalid))}.")
    if changed:
        return _rule(
            "overrides", True, f"Only the open division allows changing {', '.join(sorted(changed))}."
        )
    return _rule("overrides", True, "The closed division allows every change.")


def _of_training(run: Submission) -> Iterator[Rule]:
    files, threshold = run.workload.dataset.num_files_train, run.published.metric.au
    least = least_files(run.workload, run.sample_bytes, run.memory_bytes)
    yield _rule(
        "dataset_size",
        files >= least,
        f"{plural(files, 'file')}, of at least {least:,} for {MEMORY_FACTOR} times "
        f"{format_bytes(run.memory_bytes)} of memory and 500 steps.",
    )
    utilization = run.value("accelerator_utilization", "train") or 0.0
    yield _rule(
        "threshold", utilization >= threshold, f"Utilization {utilization:.1%}, of at least {threshold:.0%}."
    )
    if run.published.workflow.checkpoint:
        written = int(run.value("checkpoints", "save") or 0)
        yield _rule(
            "checkpoint", written > 0, f"{plural(written, 'checkpoint')}; this workload must write one."
        )


def _of_checkpointing(run: Submission) -> Iterator[Rule]:
    settings, ranks, closed = run.workload.checkpoint, run.workload.ranks, CLOSED_RANKS[run.name]
    if settings.mode == "subset":
        parallelism = run.workload.model.parallelism
        whole = parallelism.data * parallelism.tensor * parallelism.pipeline
        message = f"A subset of {ranks} of {whole:,} ranks; the rules allow {_SUBSET_RANKS} of {closed:,}."
        yield _rule("ranks", (ranks, whole) == (_SUBSET_RANKS, closed), message)
    else:
        division = (
            "the closed division's count" if ranks == closed else f"open; the closed division has {closed:,}"
        )
        message = f"{plural(ranks, 'rank')}: {division}. A host needs at least {_MIN_RANKS_ON_A_HOST}."
        yield _rule("ranks", (run.fewest_on_a_host or ranks) >= _MIN_RANKS_ON_A_HOST, message)
    saves, loads = (int(run.value("checkpoints", phase) or 0) for phase in ("save", "load"))
    yield _rule(
        "checkpoint_count",
        sorted((saves, loads)) == [0, _CHECKPOINTS],
        f"{saves} written and {loads} read; one run writes {_CHECKPOINTS}, and another reads them.",
    )
    if saves:
        yield _rule("fsync", settings.fsync, f"checkpoint.fsync is {keys.show(settings.fsync)}.")
    if (cached := run.value("cached_fraction", "load")) is not None:
        yield _rule("caches_cleared", cached <= _CLEARED, f"{cached:.0%} of what was read came from memory.")
    elif (least := run.least_cached) is not None and least > _CLEARED:
        yield _rule("caches_cleared", False, f"At least {least:.0%} of what was read came from memory.")
    elif least is not None:
        message = "How much of what was read came from memory cannot be measured here."
        yield Rule(name="mlperf_caches_cleared", verdict="unknown", message=message)


def rules_of(context: Context, totals: list[Metric]) -> Iterator[Rule]:
    """A file is taken for MLPerf's workload by its name, and is compared with the published values."""
    driver: Driver = context.prepared
    if (name := Path(context.options.source).stem.lower()) in WORKLOADS:
        workload, cluster, published = driver.workload, driver.cluster, read_workload(name).workload
        memory_bytes, fewest = cluster.memory_bytes(workload.ranks), min(cluster.layout(workload.ranks))
        sample_bytes = driver.dataset.ruled_bytes if driver.dataset else 0.0
        hidden = driver.checkpoints.collector.least_cached if driver.checkpoints else None
        yield from rules(
            Submission(name, published, workload, totals, memory_bytes, sample_bytes, fewest, hidden)
        )
