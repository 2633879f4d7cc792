"""The verdict on a phase's utilization, and what accounts for the time that it lost."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainmark.analysis import causes
from trainmark.analysis.causes import MOST, Candidate
from trainmark.benchmarks.storage import prefetching
from trainmark.benchmarks.storage.client_load import SATURATED, Load
from trainmark.benchmarks.storage.epoch_stats import PhaseStats
from trainmark.benchmarks.storage.metrics import PHASE_CHECKS
from trainmark.core.result import Check, Finding
from trainmark.core.units import format_rate, format_seconds, name_ranks, plural
from trainmark.data.catalog import layout_of
from trainmark.workload.phases import Phase
from trainmark.workload.schema import Workload

_MOSTLY_CACHED = 0.9
_LEAST_GAIN = 1.4
_LEAST_READING_S = 1.0
"""A shorter run without compute says too little about what limits it."""
THREADED_LOADERS = ("native", "tensorflow")
_USE_PROCESSES = "Use reader.data_loader=pytorch, whose readers are processes"
_SLOW_KINDS = ("slow_rank", "slow_host")


class Cause(NamedTuple):
    kind: str
    """The kind of its finding, which is `several_causes` if nothing accounts for most of the loss."""
    text: str
    advice: str | None


class _Part(NamedTuple):
    """A part of the loss, with the kind of finding that it makes if it is the cause."""

    kind: str
    candidate: Candidate


class DeeperQueue(NamedTuple):
    """What all ranks read at a greater depth, against the most that they read at the workload's."""

    depth: int
    bytes_per_s: float
    usual_bytes_per_s: float

    @property
    def is_faster(self) -> bool:
        return self.bytes_per_s >= _LEAST_GAIN * self.usual_bytes_per_s


@dataclass(frozen=True)
class PhaseEvidence:
    workload: Workload
    phase: Phase
    sums: PhaseStats
    loads: Sequence[Load]
    slow: Sequence[Finding] = ()
    """The ranks and hosts that are confirmed to be slower than their peers."""
    deeper: DeeperQueue | None = None

    @property
    def readers_utilization(self) -> float:
        """The most that the readers' rate allows."""
        supplied_s = max(each.supplied_s for each in self.sums.ranks)
        computed_s = self.phase.compute.expected_s * self.phase.steps * self.sums.epochs
        return min(1.0, computed_s / supplied_s) if supplied_s else 1.0

    @property
    def lasting_utilization(self) -> float:
        """Prefetching during the first step flatters a short epoch, so the readers' rate must keep up too."""
        return min(self.sums.utilization, self.readers_utilization)

    @property
    def disturbed(self) -> Load | None:
        """The machine on which other work may have cost the most."""
        found = (each for each in self.loads if each.is_disturbed)
        return max(found, key=lambda each: each.other_cores / each.cpus, default=None)

    @property
    def full(self) -> Load | None:
        """Of the machines that had no idle core, the one that the ranks kept busiest."""
        found = (each for each in self.loads if each.is_full)
        return max(found, key=lambda each: each.own_cores / each.cores, default=None)

    def is_spoiled(self, cause: Cause) -> bool:
        """Whether a miss with this cause might not happen on a quiet host."""
        needs_cores = cause.kind in ("client_cpu", "decoding", "several_causes")
        crowded = any(each.is_disturbed and each.is_full for each in self.loads)
        return cause.kind == "other_work" or (needs_cores and crowded)


def judge(evidence: PhaseEvidence) -> tuple[Check, Finding | None]:
    """Return the check, and a finding for the cause of a miss unless a slow rank's finding is that."""
    sums, phase, threshold = evidence.sums, evidence.phase, evidence.workload.metric.au
    check = Check(name=PHASE_CHECKS[phase.name].name, verdict="skipped", target=threshold, unit="fraction")
    if not phase.compute.expected_s:
        check = check.model_copy(update={"reason": "the workload has no compute", "requested": False})
        return check, _client_limit(evidence)
    reason = f"over {plural(sums.epochs, 'epoch')}"
    update: dict[str, object] = {"value": sums.utilization, "verdict": "pass", "reason": reason}
    if sums.utilization >= threshold:
        if _reads_far_ahead(evidence) and (lasting := evidence.lasting_utilization) < threshold:
            update["verdict"], update["advice"] = "inconclusive", "Use more files, for a longer epoch."
            update["cause"] = (
                "Much of an epoch was read ahead during its first step, which utilization leaves out. Over "
                f"whole epochs, the readers' rate would give {lasting:.0%}."
            )
        return check.model_copy(update=update), None
    cause = find_cause(evidence, sums.utilization)
    verdict = "inconclusive" if evidence.is_spoiled(cause) else "fail"
    update |= {"verdict": verdict, "cause": cause.text, "advice": cause.advice}
    if busy := evidence.disturbed:
        update["reason"] = f"{reason}; {busy.other_work}"
    hosts = [busy.host] if busy and cause.kind == "other_work" else []
    finding = None if cause.kind in _SLOW_KINDS else Finding(kind=cause.kind, hosts=hosts, message=cause.text)
    return check.model_copy(update=update), finding


def suspects_storage(evidence: PhaseEvidence) -> bool:
    """Whether reads held up a phase that missed its target or has none, so that a deeper queue may help."""
    sums, workload, utilization = evidence.sums, evidence.workload, evidence.lasting_utilization
    if evidence.phase.compute.expected_s:
        is_due = utilization < workload.metric.au
    else:
        is_due = sums.reading_s >= _LEAST_READING_S
    if not (is_due and sums.total.bytes_read) or workload.loader_key == "native_dali":
        return False
    return find_cause(evidence, utilization).kind == "storage"


def _client_limit(evidence: PhaseEvidence) -> Finding | None:
    """Without compute, the rate of reading is the result. Say so if it is the client's, not the storage's."""
    sums = evidence.sums
    if (
        sums.reading_s < _LEAST_READING_S
        or not sums.total.bytes_read
        or sums.cached_fraction >= _MOSTLY_CACHED
    ):
        return None
    cause = find_cause(evidence, sums.utilization)
    if cause.kind not in ("client_queue", "client_cpu", "decoding"):
        return None
    return Finding(kind=cause.kind, message=f"The storage may be faster. {cause.text} {cause.advice}")


def find_cause(evidence: PhaseEvidence, utilization: float) -> Cause:
    """Explain a utilization. If it is below the measured one, the readers fell behind by the difference."""
    counted_s = statistics.fmean(each.counted_s for each in evidence.sums.ranks)
    behind_s = (evidence.sums.utilization - utilization) * counted_s
    parts, loss_s = list(_parts(evidence, counted_s, behind_s)), (1 - utilization) * counted_s
    candidates = [each.candidate for each in parts]
    main = causes.main_cause(candidates, loss_s)
    kind = next((each.kind for each in parts if each.candidate is main), "several_causes")
    return Cause(kind, *causes.explain(candidates, loss_s))


def _parts(evidence: PhaseEvidence, counted_s: float, behind_s: float) -> Iterator[_Part]:
    """Divide the time that the mean rank did not compute. A wait at the barrier goes to what held it up."""
    sums, total, ranks = evidence.sums, evidence.sums.total, len(evidence.sums.ranks)
    compute_s, wait_s, barrier_s = total.compute_s / ranks, total.wait_s / ranks, total.barrier_s / ranks
    lost_s = counted_s - compute_s
    slow = [each for each in evidence.slow if each.cause == "compute"]
    for_compute_s = min(barrier_s, max(0.0, sums.longest_computes_s - compute_s))
    for_slow_s = min(for_compute_s, max(each.compute_s for each in sums.ranks) - compute_s) if slow else 0.0
    uneven_s = 0.0 if evidence.phase.compute.constant else for_compute_s - for_slow_s
    wait_s += min(barrier_s - for_compute_s, max(0.0, sums.longest_waits_s - wait_s))
    readers_s = min(total.busy_s, wait_s * (1 - total.handover_s / total.wait_s)) if total.wait_s else 0.0
    between_s = max(0.0, lost_s - for_slow_s - uneven_s - readers_s)
    scale = 1.0
    if slow and for_slow_s:
        # Its longer compute counts as utilization too, so it costs less than the others wait, or nothing.
        usual_s = statistics.median_low(each.compute_s for each in sums.ranks)
        cost_s = max(0.0, usual_s / (usual_s + lost_s - for_slow_s) - sums.utilization) * counted_s
        scale = (lost_s - cost_s) / (lost_s - for_slow_s) if lost_s > for_slow_s else 0.0
        yield _slow_part(slow, cost_s, "Check what else runs where that rank does.")
    text = "Uneven compute: each step waits for the rank that drew the longest time."
    advice = "No storage can mend this; narrow train.computation_time, or lower metric.au."
    yield _Part("uneven_compute", Candidate("uneven compute", scale * uneven_s, text, advice))
    # A reader's thread that holds the GIL keeps the rank from waking, so that loss shows between steps.
    holds_gil = (
        _is_threaded(evidence) and _decodes(evidence) and total.decode_s > max(MOST * total.busy_s, lost_s)
    )
    if holds_gil and between_s > readers_s:
        yield from _in_readers(evidence, scale * (readers_s + between_s) + behind_s, holds_gil=True)
    else:
        yield from _in_readers(evidence, scale * readers_s + behind_s, holds_gil=False)
        yield _between_steps(evidence, scale * between_s, between_s / sums.ranks[0].counted_steps)


def _slow_part(slow: Sequence[Finding], lost_s: float, advice: str) -> _Part:
    worst = max(slow, key=lambda each: each.slower_by or 0.0)
    what, name = ("host", worst.hosts[0]) if worst.kind == "slow_host" else ("rank", name_ranks(worst.ranks))
    return _Part(
        worst.kind, Candidate(f"waiting for {name}", lost_s, f"A slow {what}. {worst.message}", advice)
    )


def _between_steps(evidence: PhaseEvidence, lost_s: float, step_s: float) -> _Part:
    total, full = evidence.sums.total, evidence.full
    text = f"The client: each step loses {format_seconds(step_s)} to taking its batch, waking and the barrier"
    advice = "Steps this short cannot be emulated here; raise the batch size and the compute time together."
    if full and full.is_filled_by_ranks:
        text, advice = f"{text}, while {full.own_work}", _advise_cores(evidence, full)
    elif evidence.disturbed:
        advice = "Run again when the host is quiet."
    elif total.handover_s / total.counted_steps > MOST * step_s and _could_be_native(evidence):
        advice = "Use reader.data_loader=native, whose batches need no handing over between processes."
    return _Part("client_cpu", Candidate("the client's work between steps", lost_s, f"{text}.", advice))


def _in_readers(evidence: PhaseEvidence, lost_s: float, *, holds_gil: bool) -> Iterator[_Part]:
    """Divide the wait for the readers as their own time was divided."""
    total, busy = evidence.sums.total, evidence.disturbed
    if not total.busy_s:
        return
    slow = [each for each in evidence.slow if each.cause == "loading"]
    if slow_s := min(lost_s, max((_excess_s(evidence, each) for each in slow), default=0.0)):
        yield _slow_part(slow, slow_s, "Check its way to the storage: its network, its mount and its disks.")
        lost_s -= slow_s
    if busy and _would_keep_up(evidence):
        waiting = min(1.0, total.core_wait_s / total.busy_s)
        other_s = lost_s * waiting * busy.other_cores / (busy.other_cores + busy.own_cores)
        text = f"Other work on {busy.host}: the readers waited for a core in {waiting:.0%} of their time."
        yield _Part(
            "other_work",
            Candidate(f"other work on {busy.host}", other_s, text, "Run again when the host is quiet."),
        )
        lost_s -= other_s

    def part(kind: str, name: str, spent_s: float, advice: str) -> _Part:
        each = f"{format_seconds(spent_s / total.samples)} a sample"
        text = f"{name.capitalize()} takes {spent_s / total.busy_s:.0%} of the readers' time, {each}."
        return _Part(kind, Candidate(name, lost_s * spent_s / total.busy_s, text, advice))

    yield part("preprocessing", "preprocessing", total.preprocess_s, f"{_advise_readers(evidence)}.")
    yield part("client_cpu", "verifying", total.verify_s, "Time it without reader.verify.")
    # Threads share the GIL, so a read that has ended may wait for another reader's decoding.
    gil_bound = holds_gil or (_is_threaded(evidence) and total.user_s > SATURATED * total.metered_s)
    remedy = _USE_PROCESSES if gil_bound else _advise_readers(evidence)
    remedy = "Use more hosts or more cores" if evidence.full else remedy
    advice = f"{remedy}, or measure the storage alone with reader.decode=false."
    decoding = part("decoding", "decoding", total.decode_s, advice)
    if not _decodes(evidence):
        decoding = part("client_cpu", "batching", total.decode_s, f"{remedy}.")
    reading_s = lost_s * total.read_s / total.busy_s
    if gil_bound and _decodes(evidence) and total.decode_s > MOST * total.read_s:
        text = f"{decoding.candidate.cause} It holds the GIL, for which the reads wait too."
        yield _Part("decoding", Candidate("decoding", decoding.candidate.lost_s + reading_s, text, advice))
    else:
        yield decoding
        reading = _reading(evidence, reading_s, gil_bound=gil_bound)
        yield from _beside_queue(evidence, reading) if reading.kind == "storage" else [reading]


def _would_keep_up(evidence: PhaseEvidence) -> bool:
    """Whether the readers would be fast enough if they never waited for a core."""
    total, phase, workload = evidence.sums.total, evidence.phase, evidence.workload
    step_s = (total.busy_s - total.core_wait_s) / total.steps / min(workload.readers, phase.steps)
    step_s += 0.0 if workload.reader.read_threads else phase.compute.expected_s  # it reads between steps
    return step_s * workload.metric.au <= phase.compute.expected_s


def _excess_s(evidence: PhaseEvidence, slow: Finding) -> float:
    """How much sooner a slow rank's readers would have been done at its peers' rate."""
    excess, ranks = slow.slower_by or 0.0, [evidence.sums.ranks[rank] for rank in slow.ranks]
    read_s = max(each.read_s * each.counted_steps / each.steps for each in ranks)
    excess_s = read_s * excess / (1 + excess) / min(evidence.workload.readers, evidence.phase.steps)
    # Without a barrier only its own ranks wait.
    return excess_s * (1 if evidence.phase.name == "train" else len(ranks) / len(evidence.sums.ranks))


def _reading(evidence: PhaseEvidence, lost_s: float, *, gil_bound: bool) -> _Part:
    """Time in reads is the storage's, unless the client's own work is shown to have filled it."""
    workload, sums, total, full = evidence.workload, evidence.sums, evidence.sums.total, evidence.full
    share = f"reading takes {total.read_s / total.busy_s:.0%} of the readers' time"
    more_readers = _advise_readers(evidence)

    def client(evidence_text: str, advice: str) -> _Part:
        text = f"The client's CPU: {share}, and {evidence_text}."
        return _Part("client_cpu", Candidate("the client's work in reading", lost_s, text, advice))

    # A library that reads by itself gives one time for waiting and parsing. Its CPU time tells them apart.
    if _is_opaque(evidence) and total.user_s > MOST * min(total.metered_s, total.read_s):
        each = format_seconds(total.user_s / total.samples)
        text = f"The loader's own work: reading and parsing take {each} of CPU time a sample."
        advice = "Run with reader.data_loader=native, which times the storage apart."
        return _Part("decoding", Candidate("the loader's own work", lost_s, text, advice))
    if full and (full.is_filled_by_ranks or total.cpu_s > MOST * total.busy_s):
        others = "" if full.is_filled_by_ranks else ", where other work took the rest"
        return client(full.own_work + others, _advise_cores(evidence, full))
    if gil_bound:
        return client("each rank's threads kept a core busy under one GIL", f"{_USE_PROCESSES}.")
    if total.queue_cpu_s > SATURATED * total.busy_s:
        processes = "" if workload.loader_key == "pytorch" else ", with reader.data_loader=pytorch"
        return client("driving its queue kept a core busy for each reader", f"{more_readers}{processes}.")
    if sums.cached_fraction >= _MOSTLY_CACHED:
        return client(f"{sums.cached_fraction:.0%} of the bytes came from memory", f"{more_readers}.")
    if total.core_wait_s > MOST * total.read_s and not evidence.disturbed:
        return client("most of that was a wait for a core", "Use more hosts, or give the ranks more cores.")
    got, wanted = total.bytes_read / sums.reading_s, _needed_rate(evidence)
    text = f"The storage: {share}, and gave {format_rate(got)}"
    text += f" where the threshold needs {format_rate(wanted)}." if wanted < math.inf else "."
    depth = workload.reader.queue_depth
    advice = (
        f"{more_readers} or reader.queue_depth from {depth}; if the rate stays, the storage is at its limit."
    )
    if (deeper := evidence.deeper) and got < wanted:
        text += f" With reader.queue_depth={deeper.depth} it gave {format_rate(deeper.bytes_per_s)}."
        if not deeper.is_faster:
            advice = "A deeper queue does not help, so the limit is the storage or these hosts' way to it."
    elif not deeper:
        text += " A deeper queue was not tried, so the client's may be the limit instead."
    if got >= wanted:
        text = (
            f"The storage: {share}. Its mean rate of {format_rate(got)} would do, but some batches came late."
        )
        advice = (
            f"Raise reader.prefetch_size from {workload.reader.prefetch_size}, to ride out the slow reads."
        )
    return _Part("storage", Candidate("reading from the storage", lost_s, text, advice))


def _needed_rate(evidence: PhaseEvidence) -> float:
    sums, step_s = evidence.sums, evidence.phase.compute.expected_s
    step_bytes = sums.total.bytes_read / sums.ranks[0].steps
    return step_bytes / step_s * evidence.workload.metric.au if step_s else math.inf


def _beside_queue(evidence: PhaseEvidence, storage: _Part) -> Iterator[_Part]:
    """The part of the wait for reads that a deeper queue was measured to save is the client's."""
    deeper, workload = evidence.deeper, evidence.workload
    if not (deeper and deeper.is_faster):
        yield storage
        return
    saved = 1 - deeper.usual_bytes_per_s / deeper.bytes_per_s
    needed = 1 - deeper.usual_bytes_per_s / _needed_rate(evidence) * workload.metric.au
    queue_s = storage.candidate.lost_s * (saved / needed if saved < needed else 1.0)
    text = (
        f"The client's queue: with {plural(workload.reader.queue_depth, 'request')} in flight for each "
        f"reader the storage gave {format_rate(deeper.usual_bytes_per_s)}, and with {deeper.depth} it gave "
        f"{format_rate(deeper.bytes_per_s)}."
    )
    advice = f"Set reader.queue_depth={deeper.depth}."
    yield _Part("client_queue", Candidate("the client's queue", queue_s, text, advice))
    yield _Part("storage", storage.candidate._replace(lost_s=storage.candidate.lost_s - queue_s))


def _reads_far_ahead(evidence: PhaseEvidence) -> bool:
    """Whether the epoch is short, or a queue or trainmark's own shuffle buffer adds to the prefetching."""
    workload, reader = evidence.workload, evidence.workload.reader
    is_sequential = (
        layout_of(workload.format_key).access == "sequential" and evidence.phase.samples_per_file > 1
    )
    has_buffer = is_sequential and reader.sample_shuffle != "off" and not _is_opaque(evidence)
    is_short = prefetching.notable_batches(workload, evidence.phase, evidence.sums) > 0
    return is_short or has_buffer or reader.queue_depth > 1


def _is_opaque(evidence: PhaseEvidence) -> bool:
    """Whether the loader's library read the files by itself. Only trainmark's own reader counts its reads."""
    loader, kind = evidence.workload.loader_key, evidence.workload.format_key
    may_be = loader == "native_dali" or (loader, kind) == ("tensorflow", "tfrecord")
    return may_be and not evidence.sums.reads.count


def _is_threaded(evidence: PhaseEvidence) -> bool:
    return evidence.workload.loader_key in THREADED_LOADERS and evidence.workload.reader.read_threads > 0


def _decodes(evidence: PhaseEvidence) -> bool:
    return evidence.workload.reader.decode and evidence.sums.total.bytes_read > 0


def _could_be_native(evidence: PhaseEvidence) -> bool:
    return evidence.workload.loader_key not in ("native", "synthetic")


def _advise_readers(evidence: PhaseEvidence) -> str:
    threads = evidence.workload.reader.read_threads
    if threads >= evidence.phase.steps:
        return "Each step has its own reader already, so use more files"
    return f"Raise reader.read_threads from {threads}"


def _advise_cores(evidence: PhaseEvidence, load: Load) -> str:
    native = "reader.data_loader=native, or " if _could_be_native(evidence) else ""
    return (
        f"Use {native}a host with more cores."
        if load.ranks == 1
        else f"Use {native}more hosts or more cores."
    )
