"""What each rank adds up in an epoch, and the metrics of data loading that follow from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields

from trainmark.analysis.timings import Timings
from trainmark.benchmarks.storage import metrics
from trainmark.core.result import Labels, Metric
from trainmark.workload.phases import Phase


@dataclass
class EpochStats:
    """One rank's sums over one epoch of a phase, or over several."""

    steps: int = 0
    samples: int = 0
    elapsed_s: float = 0.0
    overlap_s: float = 0.0
    """The time in which the readers went on during checkpoints, which `elapsed_s` leaves out."""
    supplied_s: float = 0.0
    """The time until the readers had the last batch ready."""

    counted_steps: int = 0
    """This and the next six fields cover only the steps that count towards utilization."""
    counted_s: float = 0.0
    compute_s: float = 0.0
    drawn_s: float = 0.0
    """The compute time that the workload asks for."""
    wait_s: float = 0.0
    handover_s: float = 0.0
    """The part of `wait_s` in which the batch was ready, but had not reached the rank."""
    barrier_s: float = 0.0

    bytes_read: int = 0
    stored_bytes: float = 0.0
    paged_bytes: int = 0
    """`bytes_read`, with files rounded up to whole pages."""
    missed_bytes: float = 0.0
    """The part of `paged_bytes` that did not come from the client's memory; at most, if that is unknown."""
    fetched_bytes: float = 0.0
    """What the kernel took from storage, with all that it read ahead; 0 if it does not say."""
    retries: int = 0

    busy_s: float = 0.0
    """This and the next five fields are summed over the rank's readers."""
    read_s: float = 0.0
    preprocess_s: float = 0.0
    verify_s: float = 0.0
    core_wait_s: float = 0.0
    queue_cpu_s: float = 0.0

    metered_s: float = 0.0
    """The span over which the CPU times below were counted. It includes checkpoints between steps."""
    cpu_s: float = 0.0
    """The CPU time of the rank and its workers, without `saving_cpu_s`."""
    saving_cpu_s: float = 0.0
    user_s: float = 0.0
    host_user_s: float = 0.0
    """The user time of every process on the host. Only the host's first rank gives it."""
    host_system_s: float = 0.0

    def __add__(self, other: "EpochStats") -> "EpochStats":
        return EpochStats(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    @property
    def utilization(self) -> float:
        return min(1.0, self.compute_s / self.counted_s)

    @property
    def decode_s(self) -> float:
        return max(0.0, self.busy_s - self.read_s - self.preprocess_s - self.verify_s)


@dataclass
class PhaseStats:
    """All ranks' sums over one epoch of a phase, or over several."""

    ranks: Sequence[EpochStats]
    epochs: int
    elapsed_s: float
    """Each epoch takes as long as its slowest rank."""
    counted_s: float
    reading_s: float
    """The time in which the bytes were read: `elapsed_s`, and as much of the checkpoints as readers used."""
    longest_waits_s: float
    """The sum over the counted steps of the longest wait of any rank."""
    longest_computes_s: float
    """The same for the compute."""
    cache_unknown: str | None = None
    """Why `cached_fraction` is only a lower bound, if it is."""
    waits: Timings = field(default_factory=Timings)
    reads: Timings = field(default_factory=Timings)

    @classmethod
    def of_epoch(cls, ranks: Sequence[EpochStats]) -> "PhaseStats":
        """The longest waits and computes are those of whole ranks, until single steps say better."""
        return cls(
            ranks,
            epochs=1,
            elapsed_s=max(each.elapsed_s for each in ranks),
            counted_s=max(each.counted_s for each in ranks),
            reading_s=max(each.elapsed_s + each.overlap_s for each in ranks),
            longest_waits_s=max(each.wait_s for each in ranks),
            longest_computes_s=max(each.compute_s for each in ranks),
        )

    def __add__(self, other: "PhaseStats") -> "PhaseStats":
        return PhaseStats(
            [ours + theirs for ours, theirs in zip(self.ranks, other.ranks, strict=True)],
            self.epochs + other.epochs,
            self.elapsed_s + other.elapsed_s,
            self.counted_s + other.counted_s,
            self.reading_s + other.reading_s,
            self.longest_waits_s + other.longest_waits_s,
            self.longest_computes_s + other.longest_computes_s,
            self.cache_unknown or other.cache_unknown,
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
    def in_flight(self) -> float | None:
        """By Little's law, the mean number of requests in flight is the sum of their latencies / the time."""
        return self.reads.count * self.reads.describe().mean / self.reading_s if self.reads.count else None

    @property
    def cached_fraction(self) -> float:
        total = self.total
        return max(0.0, 1 - total.missed_bytes / total.paged_bytes) if total.paged_bytes else 0.0


def to_metrics(
    sums: PhaseStats, phase: Phase, labels: Labels, *, sees_cache: bool, counts_retries: bool
) -> Iterator[Metric]:
    total = sums.total
    overhead_s = max(0.0, total.counted_s - total.compute_s - total.wait_s - total.barrier_s)
    yield metrics.STEPS.metric(sums.ranks[0].steps, labels)
    yield metrics.SAMPLES.metric(total.samples, labels)
    yield metrics.DROPPED_SAMPLES.metric(phase.available * sums.epochs - total.samples, labels)
    yield metrics.ELAPSED_TIME.metric(sums.elapsed_s, labels)
    yield metrics.UTILIZATION.metric(sums.utilization, labels)
    yield metrics.THROUGHPUT.metric(total.samples / sums.elapsed_s, labels)
    yield metrics.STEADY_THROUGHPUT.metric(total.counted_steps * phase.batch_size / sums.counted_s, labels)
    yield metrics.STEP_OVERHEAD.metric(overhead_s / total.counted_steps, labels)
    yield metrics.BYTES_READ.metric(total.bytes_read, labels)
    yield metrics.READ_BANDWIDTH.metric(total.bytes_read / sums.reading_s, labels)
    if total.bytes_read:
        yield metrics.AMPLIFICATION.metric(total.bytes_read / total.stored_bytes, labels)
        yield metrics.CLIENT_CPU.metric(total.cpu_s / total.bytes_read * 2**30, labels)
        if sees_cache and not sums.cache_unknown:
            yield metrics.CACHED.metric(sums.cached_fraction, labels)
    if total.fetched_bytes:
        yield metrics.FETCHED_BYTES.metric(total.fetched_bytes, labels)
    if in_flight := sums.in_flight:
        yield metrics.IN_FLIGHT.metric(in_flight, labels)
    if counts_retries:
        yield metrics.RETRIES.metric(total.retries, labels)
    for definition, timings in ((metrics.BATCH_WAIT, sums.waits), (metrics.READ_LATENCY, sums.reads)):
        if timings.count:
            stats = timings.describe()
            yield definition.metric(stats.mean, labels, stats=stats)
