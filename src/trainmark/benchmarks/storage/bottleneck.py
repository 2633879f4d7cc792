"""The verdict on a phase's utilization, and what was in the way."""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from trainmark.analysis.stragglers import RankToHost
from trainmark.analysis.verdicts import NOTICEABLE_CORES
from trainmark.benchmarks.storage.epoch_stats import EpochStats, PhaseStats
from trainmark.benchmarks.storage.metrics import PHASE_CHECKS
from trainmark.core.result import Check, Finding
from trainmark.core.units import format_bytes, format_seconds, plural
from trainmark.workload.phases import Phase
from trainmark.workload.schema import Workload

_SATURATED = 0.85
_MOSTLY = 0.5
_MOSTLY_CACHED = 0.9
_SLOWER_READER = 1.5
_SLOWER_COMPUTE = 1.08
_NOTABLE_SHARE, _NOTABLE_S = 0.1, 0.1
_THREADED_LOADERS = ("native", "tensorflow")


class Cause(NamedTuple):
    kind: str
    text: str
    advice: str
    ranks: tuple[int, ...] = ()
    slow_at: Literal["compute", "loading"] | None = None
    slower_by: float | None = None


@dataclass(frozen=True)
class PhaseEvidence:
    workload: Workload
    phase: Phase
    sums: PhaseStats
    cores: float
    rank_to_host: RankToHost | None = None

    def name(self, rank: int) -> str:
        return self.rank_to_host.name(rank) if self.rank_to_host else f"rank {rank}"

    @property
    def busy_cores(self) -> float:
        return self.sums.total.cpu_s / self.sums.elapsed_s

    @property
    def is_saturated(self) -> bool:
        return self.busy_cores + self.sums.other_cores > _SATURATED * self.cores


def judge(evidence: PhaseEvidence) -> tuple[Check, Finding | None]:
    sums, phase, threshold = evidence.sums, evidence.phase, evidence.workload.metric.au
    check = Check(name=PHASE_CHECKS[phase.name].name, verdict="skipped", target=threshold, unit="fraction")
    if not phase.compute.expected_s:
        return check.model_copy(update={"reason": "the workload has no compute", "requested": False}), None
    reason = f"over {plural(sums.epochs, 'epoch')}"
    update: dict[str, object] = {"value": sums.utilization, "verdict": "pass", "reason": reason}
    if sums.utilization >= threshold:
        return check.model_copy(update=update), None
    cause = _slow_rank(evidence) or between_steps(evidence) or in_readers(evidence, sums.total)
    update |= {"verdict": "fail", "cause": cause.text, "advice": cause.advice}
    crowded = sums.other_cores >= NOTICEABLE_CORES and evidence.is_saturated
    if crowded and cause.kind in ("client_cpu", "decoding"):
        others = f"other work used {sums.other_cores:.1f} of {plural(evidence.cores, 'core')}"
        update |= {"verdict": "inconclusive", "reason": f"{reason}; {others}"}
    return check.model_copy(update=update), Finding(
        kind=cause.kind,
        ranks=list(cause.ranks),
        cause=cause.slow_at,
        slower_by=cause.slower_by,
        message=cause.text,
    )


def _lost_s(ranks: Sequence[EpochStats]) -> float:
    return statistics.fmean(each.counted_s - each.compute_s for each in ranks)


def _outlier(ranks: Sequence[EpochStats], measure: Callable[[EpochStats], float]) -> tuple[int, float, float]:
    """Return the rank with the highest value, that value, and the median of the other ranks' values."""
    values = list(map(measure, ranks))
    rank = values.index(max(values))
    return rank, values[rank], statistics.median(values[:rank] + values[rank + 1 :])


def _slow_rank(evidence: PhaseEvidence) -> Cause | None:
    ranks = evidence.sums.ranks
    if len(ranks) < 2:
        return None
    lost_s = _lost_s(ranks)
    rank, own_s, usual_s = _outlier(ranks, lambda each: each.compute_s)
    uneven = own_s > _SLOWER_COMPUTE * usual_s and own_s - usual_s > _MOSTLY * lost_s
    if uneven and evidence.phase.compute.constant:
        text = (
            f"A slow rank: {evidence.name(rank)} computes {own_s / usual_s - 1:.0%} longer, and the others "
            "wait for it."
        )
        advice = "Check what else runs where that rank does."
        return Cause("slow_rank", text, advice, (rank,), "compute", own_s / usual_s - 1)
    # With a barrier, a slightly slower rank shows all the waiting, so its readers must be slow too.
    rank, own_s, usual_s = _outlier(ranks, lambda each: each.busy_s)
    waits_most = _outlier(ranks, lambda each: each.wait_s)[0] == rank
    if waits_most and own_s > _SLOWER_READER * usual_s > 0 and ranks[rank].wait_s > _MOSTLY * lost_s:
        if own_s / (ranks[rank].bytes_read or 1) < _SLOWER_READER * usual_s / _usual_bytes(ranks):
            return None  # it merely drew larger files
        inner = in_readers(evidence, ranks[rank])
        times = own_s / usual_s
        text = f"A slow rank: {evidence.name(rank)} takes {times:.1f} times as long to load as the others. "
        advice = "Check that rank's files and its way to them."
        return Cause("slow_rank", text + inner.text, advice, (rank,), "loading", times - 1)
    return None


def slow_ranks(
    sums: PhaseStats, rank_to_host: RankToHost, *, readers: int, even_compute: bool
) -> Iterator[Finding]:
    """Find the slow ranks, even if they hold nothing up yet. Times are per byte, as files differ in size."""
    usual_compute_s = statistics.median_low(each.compute_s for each in sums.ranks)
    usual_s_per_byte = statistics.median_low(each.read_s / (each.bytes_read or 1) for each in sums.ranks)
    notable_s = max(_NOTABLE_S, _NOTABLE_SHARE * sums.elapsed_s) * max(1, readers)
    for rank, each in enumerate(sums.ranks):
        if (
            even_compute
            and usual_compute_s
            and (excess := each.compute_s / usual_compute_s - 1) > _SLOWER_COMPUTE - 1
        ):
            yield rank_to_host.slow_rank(
                rank, "compute", excess, f"computes {excess:.0%} longer than its peers"
            )
        usual_s = usual_s_per_byte * each.bytes_read
        if usual_s and each.read_s - usual_s > max(notable_s, (_SLOWER_READER - 1) * usual_s):
            predicate = f"takes {each.read_s / usual_s:.1f} times as long as its peers to read as much"
            yield rank_to_host.slow_rank(rank, "loading", each.read_s / usual_s - 1, predicate)


def _usual_bytes(ranks: Sequence[EpochStats]) -> float:
    return statistics.median_low(each.bytes_read for each in ranks) or 1


def between_steps(evidence: PhaseEvidence) -> Cause | None:
    """Explain a loss during which no rank was waiting for its readers."""
    sums, total = evidence.sums, evidence.sums.total
    lost_s, steps = _lost_s(sums.ranks), sums.ranks[0].counted_steps
    # One rank's wait holds up all the others, unless there is no barrier.
    explained_s = min(total.wait_s, 2 * total.busy_s) / (
        1 if evidence.phase.name == "train" else len(sums.ranks)
    )
    if explained_s > _MOSTLY * lost_s:
        return None
    if not evidence.phase.compute.constant and total.barrier_s / len(sums.ranks) > _MOSTLY * lost_s:
        return Cause(
            "uneven_compute",
            "Uneven compute: each step waits for the rank that drew the longest time.",
            "No storage can mend this; narrow train.computation_time, or lower metric.au.",
        )
    workload = evidence.workload
    # A reader's thread that holds the GIL keeps the rank from waking, so the loss shows between steps.
    if (
        workload.loader_key in _THREADED_LOADERS
        and total.decode_s > max(_MOSTLY * total.busy_s, lost_s)
        and _decodes(evidence)
    ):
        return in_readers(evidence, total, gil_bound=True)
    return Cause(
        "client_cpu",
        f"The client's CPU: each step loses {format_seconds(lost_s / steps)} to handing over batches, waking "
        f"up and the barrier, with {evidence.busy_cores:.1f} of {plural(evidence.cores, 'core')} busy.",
        f"Use {_advise_native_loader(evidence)}fewer ranks on a host, or a host with more cores.",
    )


def _decodes(evidence: PhaseEvidence) -> bool:
    return evidence.workload.reader.decode and evidence.sums.total.bytes_read > 0


def _advise_native_loader(evidence: PhaseEvidence) -> str:
    return "" if evidence.workload.loader_key in ("native", "synthetic") else "reader.data_loader=native, "


def in_readers(evidence: PhaseEvidence, stats: EpochStats, *, gil_bound: bool = False) -> Cause:
    workload, sums = evidence.workload, evidence.sums
    reader = workload.reader
    parts = {
        "read": stats.read_s,
        "decode": stats.decode_s,
        "preprocess": stats.preprocess_s,
        "verify": stats.verify_s,
    }
    largest = max(parts, key=parts.__getitem__)
    saturated = evidence.is_saturated
    # Threads share the GIL, so a read that has ended may wait for another reader's decoding.
    gil_bound |= workload.loader_key in _THREADED_LOADERS and stats.user_s > _SATURATED * stats.elapsed_s
    if largest == "read" and gil_bound and reader.decode and stats.decode_s > _MOSTLY * stats.read_s:
        largest = "decode"
    share = f"{parts[largest] / (stats.busy_s or 1):.0%} of the readers' time"
    each = f"{format_seconds(parts[largest] / stats.samples)} a sample"
    more_readers = f"Raise reader.read_threads from {reader.read_threads}"
    if largest == "preprocess":
        return Cause("preprocessing", f"Preprocessing takes {share}, {each}.", f"{more_readers}.")
    if largest == "verify":
        return Cause(
            "client_cpu", f"The client's CPU: verifying takes {share}.", "Time it without reader.verify."
        )
    if largest == "decode" and _decodes(evidence):
        remedy = "Use a host with more cores" if saturated else more_readers
        if gil_bound and not saturated:
            remedy = "Use reader.data_loader=pytorch, whose readers are processes"
        text = f"Decoding takes {share}, {each}."
        return Cause("decoding", text, f"{remedy}, or measure the storage alone with reader.decode=false.")
    # A library that reads by itself gives one time for waiting and parsing. Its CPU time tells them apart.
    pair = workload.loader_key, workload.format_key
    opaque = pair == ("tensorflow", "tfrecord") or workload.loader_key == "native_dali"
    if largest == "read" and opaque and stats.user_s > _MOSTLY * min(stats.elapsed_s, stats.read_s):
        return Cause(
            "decoding",
            f"The loader's own work: {reader.data_loader} kept {evidence.busy_cores:.1f} of "
            f"{plural(evidence.cores, 'core')} busy reading and parsing, {each}.",
            "Run with reader.data_loader=native, which times the storage apart.",
        )
    if largest == "read" and not saturated and not gil_bound and sums.cached_fraction < _MOSTLY_CACHED:
        wanted = stats.bytes_read / stats.steps / evidence.phase.compute.expected_s * workload.metric.au
        wanted *= len(sums.ranks) if stats.steps == sums.total.steps else 1
        got = stats.bytes_read / sums.elapsed_s
        text = (
            f"The storage: reading takes {share}, and gave {format_bytes(got)}/s where the threshold needs "
            f"{format_bytes(wanted)}/s."
        )
        return Cause("storage", text, f"{more_readers}; if the rate stays, the storage is at its limit.")
    cached = f", and {sums.cached_fraction:.0%} of the bytes came from memory" if not saturated else ""
    remedy = "Use reader.data_loader=pytorch, whose readers are processes" if gil_bound else more_readers
    return Cause(
        "client_cpu",
        f"The client's CPU: {evidence.busy_cores:.1f} of {plural(evidence.cores, 'core')} were busy{cached}.",
        f"Use {_advise_native_loader(evidence)}more hosts or more cores." if saturated else f"{remedy}.",
    )
