"""The logic of `--find-max`: which number of accelerators to try next, and what the trials show."""

from collections.abc import Mapping
from dataclasses import dataclass

from trainmark.benchmarks.storage import bottleneck, prefetching
from trainmark.benchmarks.storage.epoch_stats import PhaseStats
from trainmark.benchmarks.storage.metrics import FED
from trainmark.core.result import Check, Finding
from trainmark.core.units import plural


@dataclass(frozen=True)
class Trial:
    utilization: float
    """The utilization that would hold over a long run."""
    cause: bottleneck.Cause | None
    """Why it missed the threshold, or None if it reached it."""
    caution: str = ""
    """What other work did on a host meanwhile, if that may have mattered."""
    is_spoiled: bool = False
    """Whether it might have reached the threshold on a quiet host."""
    least_steps: int = 0
    """The steps that it needed, if it reached the threshold but most of them could be prefetched."""


def judge(evidence: bottleneck.PhaseEvidence) -> Trial:
    utilization, threshold = evidence.lasting_utilization, evidence.workload.metric.au
    if utilization < threshold and prefetching.holds_all(evidence.workload, evidence.phase):
        # All its reads start together, and may end in any order. A longer run waits for that only once.
        settled = min(_without_late_batches(evidence.sums), evidence.readers_utilization)
        utilization = settled if settled >= threshold else utilization
    if utilization >= threshold:
        ahead = prefetching.notable_batches(evidence.workload, evidence.phase, evidence.sums)
        return Trial(utilization, None, least_steps=2 * ahead if 2 * ahead > evidence.phase.steps else 0)
    cause, busy = bottleneck.find_cause(evidence, utilization), evidence.disturbed
    return Trial(utilization, cause, f", while {busy.other_work}" if busy else "", evidence.is_spoiled(cause))


def _without_late_batches(sums: PhaseStats) -> float:
    """The utilization if no step had waited for a reader. The time to hand a batch over still counts."""
    total = sums.total
    late_s = sums.longest_waits_s * (1 - total.handover_s / total.wait_s) if total.wait_s else 0.0
    return sums.utilization * sums.counted_s / max(sums.counted_s - late_s, sums.longest_computes_s)


def bounds(trials: Mapping[int, Trial]) -> tuple[int, int | None]:
    """The most ranks that were fed, and the fewest that were not."""
    missed = min((ranks for ranks, trial in trials.items() if trial.cause), default=None)
    return max((ranks for ranks, trial in trials.items() if not trial.cause), default=0), missed


def next_count(trials: Mapping[int, Trial], ceiling: int) -> int | None:
    """Double the count up to the first miss, and then bisect."""
    fed, missed = bounds(trials)
    count = min(max(1, 2 * fed), ceiling) if missed is None else min((fed + missed) // 2, ceiling)
    return count if count > fed else None


def conclude(trials: Mapping[int, Trial], stop: Finding) -> tuple[Check, Finding]:
    """`stop` says why no more ranks were tried, in case that ended the search."""
    check, finding = _by_what_ended_it(trials, stop)
    fed, _ = bounds(trials)
    # The storage's limit follows from the readers' rate, which a short trial shows too.
    if finding.kind == "storage_limit" or not (fed and (steps := trials[fed].least_steps)):
        return check, finding
    cause = (
        f"With {plural(fed, 'accelerator')}, most of the trial was prefetched during its first step, so it "
        "does not show that the reading keeps up beside the steps."
    )
    advice = (
        f"Raise dataset.num_files_train and train.total_training_steps, to give each at least {steps} steps."
    )
    update = {"verdict": "inconclusive", "reason": "in too short a trial", "cause": cause, "advice": advice}
    return check.model_copy(update=update), finding


def _by_what_ended_it(trials: Mapping[int, Trial], stop: Finding) -> tuple[Check, Finding]:
    fed, missed = bounds(trials)
    check = Check(name=FED.name, verdict="inconclusive", value=fed, unit="count")
    if missed != fed + 1 or (cause := trials[fed + 1].cause) is None:
        update = {"verdict": "pass" if stop.kind == "asked_limit" else "inconclusive", "cause": stop.message}
        return check.model_copy(update=update | {"reason": "or more"}), stop
    trial = trials[missed]
    at = f"With {plural(missed, 'accelerator')} utilization fell to {trial.utilization:.1%}{trial.caution}."
    if cause.kind == "storage":
        finding = Finding(kind="storage_limit", message=f"{at} {cause.text}")
        update = {"verdict": "pass" if fed else "fail"}
    else:
        culprit = "The workload" if cause.kind == "uneven_compute" else "The client"
        limit = f"{culprit} was the limit, not the storage."
        if cause.kind == "several_causes":
            limit = "The storage may feed more."
        finding = Finding(kind="client_limit", message=f"{limit} {at} {cause.text}")
        update = {"verdict": "inconclusive" if fed or trial.is_spoiled else "fail"}
        update["reason"] = "or more" if fed else ""
    return check.model_copy(update=update | {"cause": finding.message, "advice": cause.advice}), finding
