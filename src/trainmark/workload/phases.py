"""Compute the steps and samples of a workload's training and evaluation."""

from dataclasses import dataclass
from typing import Literal

from trainmark.core.errors import UsageError
from trainmark.core.units import ceil_div, plural
from trainmark.workload.listings import Split
from trainmark.workload.schema import Workload
from trainmark.workload.times import Time

FILES_KEYS = {"train": "dataset.num_files_train", "valid": "dataset.num_files_eval"}
MEMORY_FACTOR = 5
"""MLPerf Storage asks for a data set of this many times the hosts' memory."""

_MLPERF_STEPS = 500


@dataclass(frozen=True)
class Phase:
    name: Literal["train", "eval"]
    split: Split
    files: int
    samples_per_file: int
    ranks: int
    batch_size: int
    """The batch size of one rank."""
    steps: int
    """The number of steps that each rank runs in an epoch."""
    compute: Time
    epochs: range
    counts: tuple[int, ...] = ()
    """The samples in each file, if the files differ. `samples_per_file` is then the most."""

    @property
    def activity(self) -> str:
        return "training" if self.name == "train" else "evaluating"

    @property
    def available(self) -> int:
        return sum(self.counts) or self.files * self.samples_per_file

    @property
    def samples(self) -> int:
        return self.steps * self.batch_size * self.ranks

    @property
    def dropped(self) -> int:
        """The samples that an epoch does not read: too few for a last step, or past the cap on steps."""
        return self.available - self.samples

    def first_position(self, rank: int) -> int:
        """Return where a rank starts in the epoch's order. As in DLIO, that is rank * ceil(samples / ranks),
        but it is earlier if the last ranks would otherwise run out of samples."""
        share = ceil_div(self.available, self.ranks)
        return min(rank * share, self.available - (self.ranks - rank) * self.steps * self.batch_size)


def phases_of(workload: Workload) -> list[Phase]:
    """Return the phases that will run. Raise UsageError if the data set is too small for one."""
    if not workload.workflow.train:
        return []
    dataset, reader, train = workload.dataset, workload.reader, workload.train
    epochs = range(1, train.epochs + 1)
    phases = [_phase(workload, "train", dataset.num_files_train, reader.batch_size, epochs)]
    after, interval = workload.evaluation.eval_after_epoch, workload.evaluation.epochs_between_evals
    evaluated = range(after or interval, epochs.stop, interval)
    if workload.workflow.evaluation and evaluated and dataset.num_files_eval:
        phases.append(_phase(workload, "eval", dataset.num_files_eval, reader.batch_size_eval, evaluated))
    return phases


def counted_steps(workload: Workload, phase: Phase) -> range:
    """The steps that count towards utilization. If the exclusions would leave none, all count."""
    excluded = workload.output.metric
    return range(excluded.exclude_start_steps, phase.steps - excluded.exclude_end_steps) or range(phase.steps)


def training_samples(workload: Workload) -> int:
    listing, dataset = workload.listings.get("train"), workload.dataset
    return sum(listing.counts if listing else ()) or dataset.num_files_train * dataset.num_samples_per_file


def least_files(workload: Workload, sample_bytes: float, memory_bytes: int) -> int:
    """Return MLPerf Storage's minimum number of training files, or more if the run's steps need more."""
    per_file, per_step = workload.dataset.num_samples_per_file, workload.ranks * workload.reader.batch_size
    return max(
        int(MEMORY_FACTOR * memory_bytes // (per_file * sample_bytes)),
        _MLPERF_STEPS * per_step // per_file,
        ceil_div(max(1, workload.train.total_training_steps) * per_step, per_file),
    )


def _phase(
    workload: Workload, name: Literal["train", "eval"], files: int, batch: int, epochs: range
) -> Phase:
    training = name == "train"
    split: Split = "train" if training else "valid"
    per_file, ranks = workload.dataset.num_samples_per_file, workload.ranks
    listing = workload.listings.get(split)
    counts = listing.counts if listing else ()
    per_file = listing.read_per_file if listing else per_file
    available = sum(counts) or files * per_file
    possible = available // (batch * ranks)
    cap = workload.train.total_training_steps if training else -1
    if possible < (wanted := max(1, cap)):
        needed = wanted * batch * ranks
        steps = f"train.total_training_steps={cap}" if cap > 1 else f"a step of {name}"
        remedy = f"set {FILES_KEYS[split]}={ceil_div(needed, per_file)} or more"
        if listing:
            remedy = "give more files, or lower the batch size, the ranks or the steps"
        raise UsageError(
            f"{steps} needs at least {plural(needed, 'sample')} ({plural(ranks, 'rank')}, batch {batch}), "
            f"and there {'is' if available == 1 else 'are'} {available:,}; {remedy}"
        )
    compute = workload.train.computation_time if training else workload.evaluation.eval_time
    steps_run = cap if cap > 0 else possible
    return Phase(name, split, files, per_file, ranks, batch, steps_run, compute, epochs, counts)
