"""Collecting the ranks' records of each epoch into metrics, checks and warnings."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from trainmark.analysis import peers, stragglers
from trainmark.analysis.timings import Timings
from trainmark.benchmarks.storage import bottleneck, caches, client_load, epoch_stats, prefetching, slow_peers
from trainmark.benchmarks.storage.epoch_stats import PhaseStats
from trainmark.benchmarks.storage.epochs import EpochRecord
from trainmark.benchmarks.storage.metrics import CACHED, PHASE_CHECKS
from trainmark.benchmarks.storage.timeline import JobTimeline, Timeline
from trainmark.cluster.base import Cluster
from trainmark.core.result import Check, Finding, Labels, Metric, Samples, Unknown
from trainmark.core.units import format_bytes, plural
from trainmark.workload.phases import Phase, counted_steps
from trainmark.workload.schema import Workload

_MOSTLY_CACHED = 0.5
_NOTABLE_AMPLIFICATION = 1.5
_NOTABLE_READ_AHEAD = 2
_STRAY_BYTES = 8 << 20


class EpochCollector:
    def __init__(self, workload: Workload, phases: Sequence[Phase], cluster: Cluster) -> None:
        self._machines = cluster.machines(workload.ranks)
        self.rank_to_host = stragglers.RankToHost(cluster.hosts(workload.ranks))
        self.sees_cache = self.counts_retries = False
        self.deeper: bottleneck.DeeperQueue | None = None
        self._workload = workload
        self._phases = {str(phase.name): phase for phase in phases}
        self._arriving: dict[tuple[str, int], dict[int, EpochRecord]] = defaultdict(dict)
        self._arriving_reads: dict[tuple[str, int], Timeline] = defaultdict(Timeline)
        self.timeline = JobTimeline()
        self.sums_by_phase: dict[str, PhaseStats] = {}
        """The sums over each phase's epochs so far."""
        self.slow_readers: list[Finding] = []
        """The ranks and hosts that were confirmed to read slowly, once the epochs are over."""
        self._cached_epochs: list[int] = []

    def take(self, rank: int, record: EpochRecord) -> Iterator[Metric | Samples]:
        """Take a rank's record. Once the last rank has reported, yield the epoch's metrics and samples."""
        key, name = (record.phase, record.epoch), record.phase
        self._arriving_reads[key].add(record.timeline)
        self._arriving[key][rank] = replace(record, timeline=Timeline())  # one for all ranks is enough
        if len(self._arriving[key]) < self._workload.ranks:
            return
        records = [record for _, record in sorted(self._arriving.pop(key).items())]
        self.timeline.add_epoch(name, record.epoch, record.stats.steps, self._arriving_reads.pop(key))
        sums = _of_epoch(records, counted_steps(self._workload, self._phases[name]))
        self.sums_by_phase[name] = self.sums_by_phase[name] + sums if name in self.sums_by_phase else sums
        if name == "train" and sums.cached_fraction > _MOSTLY_CACHED:
            self._cached_epochs.append(record.epoch)
        labels: Labels = {"phase": name, "epoch": record.epoch}
        yield from self._metrics(sums, name, labels)
        for index, each in enumerate(records):
            for series, unit, values in (
                ("step_time", "seconds", each.step_times.first),
                ("batch_wait", "seconds", each.waits.first),
                ("read_latency", "seconds", each.reads.first),
                ("sample_id", "count", each.ids),
            ):
                if values:
                    rounded = [round(value, 9) for value in values]
                    yield Samples(name=series, unit=unit, labels=labels | {"rank": index}, values=rounded)

    def overall(self) -> Iterator[Metric]:
        for name, sums in self.sums_by_phase.items():
            yield from self._metrics(sums, name, {"phase": name})

    def _metrics(self, sums: PhaseStats, name: str, labels: Labels) -> Iterator[Metric]:
        return epoch_stats.to_metrics(
            sums, self._phases[name], labels, sees_cache=self.sees_cache, counts_retries=self.counts_retries
        )

    def evidence(self, name: str) -> bottleneck.PhaseEvidence:
        sums = self.sums_by_phase[name]
        loads = client_load.loads(sums, self._machines, self.rank_to_host)
        return bottleneck.PhaseEvidence(
            self._workload, self._phases[name], sums, loads, self.slower_than_peers(), self.deeper
        )

    def slower_than_peers(self) -> list[Finding]:
        """The slow ranks and hosts, whether or not they cost any utilization."""
        timed = next((sums for sums in self.sums_by_phase.values() if sums.total.drawn_s), None)
        slow = slow_peers.slow_at_compute(timed, self.rank_to_host, self._workload.tolerance) if timed else ()
        return [*slow, *self.slow_readers]

    def unknown(self) -> Iterator[Unknown]:
        if sums := next((each for each in self.sums_by_phase.values() if each.cache_unknown), None):
            message = caches.unknown_share("the data", sums.cached_fraction, sums.cache_unknown or "")
            yield Unknown(name=CACHED.name, message=message)

    def comparison(self) -> Iterator[Check]:
        """Say that the peers were compared, unless that would turn a run without a target into a pass."""
        sums, workload = self.sums_by_phase.get("train"), self._workload
        if sums and sums.total.drawn_s and slow_peers.can_compare(sums, workload.tolerance):
            yield peers.compared(f"{plural(workload.ranks, 'rank')} reading")

    def conclusions(self) -> Iterator[Check | Finding]:
        yield from self.slower_than_peers()
        for name, phase in self._phases.items():
            if (sums := self.sums_by_phase.get(name)) is None:
                yield Check(name=PHASE_CHECKS[name].name, verdict="skipped", reason="no epoch finished")
                continue
            check, finding = bottleneck.judge(self.evidence(name))
            if check.verdict == "pass" and sums.epochs < len(phase.epochs):
                reason = f"over {sums.epochs} of {plural(len(phase.epochs), 'epoch')}"
                check = check.model_copy(update={"verdict": "inconclusive", "reason": reason})
            yield check
            if finding:
                yield finding

    def storage_warnings(self) -> Iterator[str]:
        if (sums := self.sums_by_phase.get("train")) is None or not sums.total.bytes_read:
            return
        workload, total = self._workload, sums.total
        if self._cached_epochs:
            advice = "reader.cache=drop evicts it first"
            if workload.reader.cache == "drop" or (
                workload.reader.cache == "auto" and sums.cached_fraction > 0.9
            ):
                advice = "this file system keeps it there although it was evicted"
            yield (
                f"Most of the data came from memory in {len(self._cached_epochs)} of "
                f"{plural(sums.epochs, 'epoch')}, which then did not measure the storage; {advice}."
            )
        if (amplification := total.bytes_read / total.stored_bytes) > _NOTABLE_AMPLIFICATION:
            yield (
                f"{amplification:.1f} bytes were read for each byte of the samples, as when readers share a "
                "file that is read whole, or samples are smaller than a block or a chunk."
            )
        if workload.reader.queue_depth > 1 and not total.queue_cpu_s:
            yield "reader.queue_depth had no effect, since this loader reads these files without a queue."
        if total.fetched_bytes > _NOTABLE_READ_AHEAD * total.paged_bytes + _STRAY_BYTES:
            yield (
                f"The kernel fetched {format_bytes(total.fetched_bytes)} from the storage for the "
                f"{format_bytes(total.bytes_read)} that were read, in whole pages and reading ahead."
            )

    def warnings(self) -> Iterator[str]:
        yield from self.storage_warnings()
        if (sums := self.sums_by_phase.get("train")) is None:
            return
        phase = self._phases["train"]
        if (ahead := prefetching.notable_batches(self._workload, phase, sums)) and phase.compute.expected_s:
            yield (
                f"An epoch has {plural(phase.steps, 'step')}, and the readers fetch up to {ahead} batches "
                "during the first, which utilization leaves out. Use more files before relying on it."
            )


def _of_epoch(records: Sequence[EpochRecord], counted: range) -> PhaseStats:
    def longest_s(by_rank: Sequence[Sequence[float]], least_s: float) -> float:
        """Sum each step's longest time. Only the first steps' times were kept, and they stand for all."""
        times_s = list(map(max, zip(*by_rank, strict=True)))[counted.start : counted.stop]
        return max(least_s, sum(times_s) * len(counted) / len(times_s)) if times_s else least_s

    sums = PhaseStats.of_epoch([each.stats for each in records])
    return replace(
        sums,
        longest_waits_s=longest_s([each.waits.first for each in records], sums.longest_waits_s),
        longest_computes_s=longest_s([each.computes_s for each in records], sums.longest_computes_s),
        cache_unknown=next(filter(None, (each.cache_unknown for each in records)), None),
        waits=Timings.merged(each.waits for each in records),
        reads=Timings.merged(each.reads for each in records),
    )
