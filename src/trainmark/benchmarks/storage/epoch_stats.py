"""The figures of data loading, from what each rank tallied in each epoch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields

from trainmark.analysis.timings import Timings
from trainmark.core.result import Labels, Metric
from trainmark.workload.phases import Phase


@dataclass
class EpochStats:
    """One rank's sums over one epoch of a phase, or over several."""

    steps: int = 0
    samples: int = 0
    elapsed_s: float = 0.0
    supplied_s: float = 0.0
    """Until the readers had the last batch ready."""

    counted_steps: int = 0
    """These and the next four leave out the steps that utilization does."""
    counted_s: float = 0.0
    compute_s: float = 0.0
    wait_s: float = 0.0
    barrier_s: float = 0.0

    bytes_read: int = 0
    stored_bytes: float = 0.0
    paged_bytes: int = 0
    """`bytes_read`, with files rounded up to whole pages."""
    missed_bytes: float = 0.0
    """Of `paged_bytes`, what did not come from the page cache."""
    fetched_bytes: float = 0.0
    """What the kernel took from storage, with all that it read ahead; 0 if it does not say."""
    retries: int = 0

    busy_s: float = 0.0
    """These and the next three are summed over the rank's readers."""
    read_s: float = 0.0
    preprocess_s: float = 0.0
    verify_s: float = 0.0

    cpu_s: float = 0.0
    """Of the rank and its workers, without the next."""
    saving_cpu_s: float = 0.0
    user_s: float = 0.0
    host_user_s: float = 0.0
    """Of every process on the host; only the host's first rank gives it."""

    def __add__(self, other: "EpochStats") -> "EpochStats":
        return EpochStats(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    @property
    def utilization(self) -> float:
        return min(1.0, self.compute_s / self.counted_s)

    @property
    def decode_s(self) -> float:
        return max(0.0, self.busy_s - self.read_s - self.preprocess_s - self.verify_s)


@dataclass
class Span:
    """One epoch of a phase on all ranks, or several."""

    ranks: Sequence[EpochStats]
    epochs: int
    elapsed_s: float
    """Each epoch takes as long as its slowest rank."""
    counted_s: float
    waits: Timings = field(default_factory=Timings)
    reads: Timings = field(default_factory=Timings)

    @classmethod
    def of_epoch(cls, ranks: Sequence[EpochStats], waits: Timings, reads: Timings) -> "Span":
        elapsed_s, counted_s = max(each.elapsed_s for each in ranks), max(each.counted_s for each in ranks)
        return cls(ranks, 1, elapsed_s, counted_s, waits, reads)

    def __add__(self, other: "Span") -> "Span":
        return Span(
            [ours + theirs for ours, theirs in zip(self.ranks, other.ranks, strict=True)],
            self.epochs + other.epochs,
            self.elapsed_s + other.elapsed_s,
            self.counted_s + other.counted_s,
            Timings.merged([self.waits, other.waits]),
            Timings.merged([self.reads, other.reads]),
        )

    @property
    def total(self) -> EpochStats:
        return sum(self.ranks, EpochStats())

    @property
    def utilization(self) -> float:
        """Compute time over elapsed time in the counted steps, as the mean of the ranks'."""
        return sum(each.utilization for each in self.ranks) / len(self.ranks)

    @property
    def cached_fraction(self) -> float:
        total = self.total
        return max(0.0, 1 - total.missed_bytes / total.paged_bytes) if total.paged_bytes else 0.0

    @property
    def other_cores(self) -> float:
        """Cores' worth of work that was not ours. The counters say little about a span under a second."""
        total = self.total
        return max(0.0, total.host_user_s - total.user_s) / max(self.elapsed_s, 1.0)


def metrics(
    span: Span, phase: Phase, labels: Labels, *, sees_cache: bool, counts_retries: bool
) -> Iterator[Metric]:
    total = span.total
    overhead_s = max(0.0, total.counted_s - total.compute_s - total.wait_s - total.barrier_s)
    figures = [
        ("steps", "count", span.ranks[0].steps),
        ("samples", "count", total.samples),
        ("dropped_samples", "count", phase.available * span.epochs - total.samples),
        ("elapsed_time", "seconds", span.elapsed_s),
        ("accelerator_utilization", "fraction", span.utilization),
        ("throughput", "samples/s", total.samples / span.elapsed_s),
        ("steady_throughput", "samples/s", total.counted_steps * phase.batch_size / span.counted_s),
        ("step_overhead", "seconds", overhead_s / total.counted_steps),
        ("bytes_read", "bytes", total.bytes_read),
        ("read_bandwidth", "bytes/s", total.bytes_read / span.elapsed_s),
    ]
    if total.bytes_read:
        figures.append(("read_amplification", "ratio", total.bytes_read / total.stored_bytes))
        figures.append(("client_cpu_per_gib", "s/GiB", total.cpu_s / total.bytes_read * 2**30))
        if sees_cache:
            figures.append(("cached_fraction", "fraction", span.cached_fraction))
    if total.fetched_bytes:
        figures.append(("fetched_bytes", "bytes", total.fetched_bytes))
    if counts_retries:
        figures.append(("retries", "count", total.retries))
    for name, unit, value in figures:
        yield Metric(name=name, unit=unit, value=value, labels=labels)
    for name, timings in (("batch_wait", span.waits), ("read_latency", span.reads)):
        if timings.count:
            stats = timings.describe()
            yield Metric(name=name, unit="seconds", value=stats.mean, stats=stats, labels=labels)
