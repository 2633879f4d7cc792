"""Which rules of MLPerf Storage a run of one of its workloads met, as far as one run can show."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trainmark.benchmarks.base import Context
from trainmark.benchmarks.storage.driver import Driver
from trainmark.core import keys
from trainmark.core.result import Metric, Rule
from trainmark.core.stalls import Deadline
from trainmark.core.units import format_bytes, plural
from trainmark.data.catalog import STORES
from trainmark.data.dataset.lifecycle import nearest_existing
from trainmark.workload.locations import OBJECT_STORES, at_checkpoints, store_name
from trainmark.workload.phases import MEMORY_FACTOR, least_files
from trainmark.workload.reading import read_workload
from trainmark.workload.schema import Workload
from trainmark.workload.shards import CheckpointLayout

CLOSED_RANKS = {"llama3_8b": 8, "llama3_70b": 64, "llama3_405b": 512, "llama3_1t": 1024}
WORKLOADS = {
    "2.0": (
        *(f"{model}_{gpu}" for model in ("unet3d", "resnet50", "cosmoflow") for gpu in ("a100", "h100")),
        *CLOSED_RANKS,
    ),
    "3.0": ("unet3d_b200", "retinanet_b200", "retinanet_mi355", *CLOSED_RANKS),
}
"""The workloads that each edition has rules for."""

_CLOSED = {
    *(f"dataset.{key}" for key in ("num_files_train", "num_subfolders_train", "data_folder")),
    *(f"reader.{key}" for key in ("read_threads", "computation_threads", "transfer_size", "prefetch_size")),
    "checkpoint.checkpoint_folder",
    "storage.storage_type",
    "storage.storage_root",
}
_CLOSED_IN_3 = {"reader.queue_depth", "checkpoint.odirect", "dataset.num_files_generated"}
_OPEN = {"framework", "dataset.format", "dataset.num_samples_per_file", "reader.data_loader"}
_FOR_CHECKPOINTS = {
    "checkpoint.num_checkpoints_write",
    "checkpoint.num_checkpoints_read",
    "checkpoint.mode",
    "model.parallelism.data",
}
# These say how the run is started, generates its data or reaches its store. The rules ask for new seeds.
_FREE = (
    *("workflow.", "storage.storage_options.", "storage.flush_command", "output.folder", "train.seed"),
    *("ranks", "timeout", "tolerance", "host"),
    *("reader.write_threads", "storage.post_generation_settle_seconds"),
)
_CHECKPOINTS, _SUBSET_RANKS, _MIN_RANKS_ON_A_HOST = 10, 8, 4
_CLEARED = 0.05
_WRITTEN_MEMORY_FACTOR = 3
"""In 3.0, clients that write this many times their memory need not clear their caches."""
_CHECKPOINT_GB = {"llama3_8b": 105, "llama3_70b": 912, "llama3_405b": 5290, "llama3_1t": 18_000}
_B200_GB, _MI355_GB = 180, 288


@dataclass(frozen=True)
class Submission:
    name: str
    """One of WORKLOADS, in the workload's edition."""
    published: Workload
    workload: Workload
    metrics: Sequence[Metric]
    memory_bytes: int
    sample_bytes: float
    """The size of a sample in the data that was read."""
    layout: Sequence[int] = ()
    """The ranks on each host. Without it, they are all on one."""
    least_cached: float | None = None
    """A lower bound on the cached share of the loaded checkpoints, if that share is unknown."""
    results_are_apart: bool | None = None
    """Whether the run's folder is on another file system than its data, if that is known."""
    has_right_images: bool = True
    """False if the files were raw bytes and the edition has encoded images, or the reverse."""

    @property
    def is_v3(self) -> bool:
        return self.workload.mlperf.edition == "3.0"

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
    else:
        return
    if run.is_v3:
        yield _of_results_folder(run)


def _rule(name: str, met: bool | None, message: str) -> Rule:
    verdict: Literal["met", "broken", "unknown"] = "unknown" if met is None else "met" if met else "broken"
    return Rule(name=f"mlperf_{name}", verdict=verdict, message=message)


def _overrides(run: Submission, closed: set[str]) -> Rule:
    ours, theirs = (keys.flatten(each.model_dump(mode="json")) for each in (run.workload, run.published))
    changed = {key for key in ours if ours[key] != theirs.get(key)} - run.workload.implied_keys
    changed -= _CLOSED_IN_3 if run.is_v3 else set()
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
    if not run.has_right_images:
        yield _rule("images", False, "The files are raw bytes in v3.0, and encoded images in v2.0.")
    if (utilization := run.value("accelerator_utilization", "train")) is None:
        yield _rule("threshold", None, "Utilization was not measured.")
    else:
        message = f"Utilization {utilization:.1%}, of at least {threshold:.0%}."
        yield _rule("threshold", utilization >= threshold, message)
    if run.is_v3:
        counts = sorted(set(run.layout or [run.workload.ranks]))
        message = f"Ranks on a host: {', '.join(map(str, counts))}; all hosts must have the same number."
        yield _rule("hosts", len(counts) == 1, message)
    if run.published.workflow.checkpoint:
        written = int(run.value("checkpoints", "save") or 0)
        yield _rule(
            "checkpoint", written > 0, f"{plural(written, 'checkpoint')}; this workload must write one."
        )


def _of_checkpointing(run: Submission) -> Iterator[Rule]:
    yield _of_ranks(run)
    saves, loads = (int(run.value("checkpoints", phase) or 0) for phase in ("save", "load"))
    is_half = sorted((saves, loads)) == [0, _CHECKPOINTS]
    reader = "the same or another" if run.is_v3 else "another"
    yield _rule(
        "checkpoint_count",
        is_half or (run.is_v3 and saves == loads == _CHECKPOINTS),
        f"{saves} written and {loads} read; one run writes {_CHECKPOINTS}, and {reader} reads them.",
    )
    if run.is_v3 and loads and not saves:
        yield _rule("checkpoint_gap", None, "This run must begin within 30 s of the one that wrote.")
    if saves:
        fsync = run.workload.checkpoint.fsync
        yield _rule("fsync", fsync, f"checkpoint.fsync is {keys.show(fsync)}.")
    yield from _of_caches(run, saves, loads)
    if run.is_v3:
        yield _of_accelerator_memory(run)


def _of_ranks(run: Submission) -> Rule:
    ranks, closed, parallelism = run.workload.ranks, CLOSED_RANKS[run.name], run.workload.model.parallelism
    replica, is_filled = (
        parallelism.tensor * parallelism.pipeline,
        min(run.layout or [ranks]) >= _MIN_RANKS_ON_A_HOST,
    )
    if run.workload.checkpoint.mode == "subset":
        whole = parallelism.data * replica
        subset, met = f"A subset of {ranks} of {whole:,} ranks", (ranks, whole) == (_SUBSET_RANKS, closed)
        if run.is_v3 and run.name != "llama3_8b":
            return _rule("ranks", False, f"{subset}; v3.0 allows a subset only for llama3_8b.")
        message = f"{subset}; the rules allow {_SUBSET_RANKS} of {closed:,}."
        return _rule("ranks", met and (is_filled or not run.is_v3), message)
    if run.is_v3 and (ranks < closed or ranks % replica):
        allowed = f"the closed division has {closed:,}, and the open one may add multiples of {replica:,}"
        return _rule("ranks", False, f"{plural(ranks, 'rank')}: {allowed}.")
    division = (
        "the closed division's count" if ranks == closed else f"open; the closed division has {closed:,}"
    )
    message = f"{plural(ranks, 'rank')}: {division}. A host needs at least {_MIN_RANKS_ON_A_HOST}."
    return _rule("ranks", is_filled, message)


def _of_caches(run: Submission, saves: int, loads: int) -> Iterator[Rule]:
    cached, least = run.value("cached_fraction", "load"), run.least_cached
    if run.is_v3 and loads and (cached is None or cached > _CLEARED):
        written_bytes = CheckpointLayout(run.workload).size_bytes * max(saves, loads)
        if written_bytes > _WRITTEN_MEMORY_FACTOR * run.memory_bytes:
            share = f"over {_WRITTEN_MEMORY_FACTOR} times the hosts' memory"
            yield _rule(
                "caches_cleared", True, f"The checkpoints have {format_bytes(written_bytes)}, {share}."
            )
            return
    if cached is not None:
        yield _rule("caches_cleared", cached <= _CLEARED, f"{cached:.0%} of what was read came from memory.")
    elif least is not None and least > _CLEARED:
        yield _rule("caches_cleared", False, f"At least {least:.0%} of what was read came from memory.")
    elif least is not None or (run.is_v3 and loads):
        yield _rule(
            "caches_cleared", None, "How much of what was read came from memory cannot be measured here."
        )


def _of_accelerator_memory(run: Submission) -> Rule:
    """A checkpoint workload names no accelerator, so the rule is known only where both give one answer."""
    ranks, needed_gb = run.workload.ranks, _CHECKPOINT_GB[run.name]
    fits = {ranks * each >= needed_gb for each in (_B200_GB, _MI355_GB)}
    return _rule(
        "accelerator_memory",
        fits.pop() if len(fits) == 1 else None,
        f"{plural(ranks, 'accelerator')} of {_B200_GB} GB (B200) or {_MI355_GB} GB (MI355) must hold "
        f"{needed_gb:,} GB.",
    )


def _of_results_folder(run: Submission) -> Rule:
    messages = {
        True: "The run's folder is on another file system than the data.",
        False: "The run's folder is on the file system that was measured; set --out or hydra.run.dir.",
        None: "Whether the run's folder is on the file system that was measured could not be told.",
    }
    return _rule("results_folder", run.results_are_apart, messages[run.results_are_apart])


def _are_apart(workload: Workload, name: str, results: Path | None) -> bool | None:
    measured = at_checkpoints(workload) if name in CLOSED_RANKS else workload
    if store_name(measured) in OBJECT_STORES:
        return True
    data = STORES.load(store_name(measured))(measured).folder

    def differ(*folders: Path) -> bool:
        return len({nearest_existing(each).stat().st_dev for each in folders}) > 1

    with contextlib.suppress(OSError):
        return Deadline("it", workload.timeout).run(differ, data, results) if data and results else None
    return None


def rules_of(context: Context, totals: list[Metric]) -> Iterator[Rule]:
    """A file is taken for MLPerf's workload by its name, and is compared with the published values."""
    driver: Driver = context.prepared
    workload, cluster, dataset = driver.workload, driver.cluster, driver.dataset
    name, edition = Path(context.options.source).stem.lower(), workload.mlperf.edition
    if not (workload.workflow.checkpoint if name in CLOSED_RANKS else workload.workflow.train):
        return
    if name in WORKLOADS[edition]:
        yield from rules(
            Submission(
                name,
                read_workload(name, {"mlperf.edition": edition}).workload,
                workload,
                totals,
                cluster.memory_bytes(workload.ranks),
                dataset.ruled_bytes if dataset else 0.0,
                cluster.layout(workload.ranks),
                driver.checkpoints.collector.least_cached if driver.checkpoints else None,
                _are_apart(workload, name, context.folder) if edition == "3.0" else None,
                dataset is None or dataset.has_right_images,
            )
        )
    elif any(name in names for names in WORKLOADS.values()):
        yield _rule("workload", False, f"{name} is not a workload of MLPerf Storage v{edition}.")
