"""Where a sweep's bandwidth levels off, and whether the storage or something else held it there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trainmark.analysis.causes import MOST
from trainmark.benchmarks.storage.bottleneck import THREADED_LOADERS, PhaseEvidence
from trainmark.benchmarks.storage.client_load import SATURATED
from trainmark.core.result import Finding
from trainmark.core.units import format_rate

ADDING_LOAD = ("ranks", "reader.read_threads", "reader.queue_depth")
"""The keys that put more requests in flight. Only these can show that the storage has no more to give."""

_LEVEL = 0.9
"""A rate of this share of the highest is level with it."""
_MORE_LOAD = 1.5
_MORE_IN_FLIGHT = 1.25
_FED = 0.9
_CROWDED = 0.25


class Limit(NamedTuple):
    """Something other than the storage that held a point's rate."""

    kind: str
    text: str


@dataclass(frozen=True)
class Measured:
    rate: float
    """In bytes per second."""
    limit: Limit | None = None
    in_flight: float | None = None
    """The mean number of requests in flight, if it is known."""


def of_reading(evidence: PhaseEvidence) -> Measured:
    sums = evidence.sums
    return Measured(sums.total.bytes_read / sums.reading_s, _limit(evidence), sums.in_flight)


def cache_limit(cached_fraction: float) -> Limit | None:
    text = (
        f"The page cache was measured, not the storage: {cached_fraction:.0%} of the bytes came from memory."
    )
    return Limit("cache_limit", text) if cached_fraction > MOST else None


def client_limit(reason: str) -> Limit:
    return Limit("client_limit", f"The client was the limit, not the storage: {reason}.")


def _limit(evidence: PhaseEvidence) -> Limit | None:
    workload, sums, total, full = evidence.workload, evidence.sums, evidence.sums.total, evidence.full
    if limit := cache_limit(sums.cached_fraction):
        return limit
    if evidence.phase.compute.expected_s and sums.utilization >= min(_FED, workload.metric.au):
        return Limit(
            "accelerators_fed",
            f"The accelerators were fed, at {sums.utilization:.0%} utilization, so this is not the storage's "
            "limit; set train.computation_time=0 to find that.",
        )
    if full and full.is_filled_by_ranks:
        return client_limit(f"its CPU was full, as {full.own_work}")
    if total.core_wait_s > _CROWDED * total.busy_s:
        other = f", while {evidence.disturbed.other_work}" if evidence.disturbed else ""
        return client_limit(f"the readers waited for a CPU core in much of their time{other}")
    is_busy = total.cpu_s > SATURATED * total.metered_s and total.user_s > MOST * total.metered_s
    if is_busy and workload.loader_key in THREADED_LOADERS:
        return client_limit("each rank's threads kept a CPU core busy under one GIL, so try more ranks")
    if total.cpu_s > (MOST if full else SATURATED) * total.busy_s:
        return client_limit("the readers spent most of their time on the CPU")
    if total.read_s < MOST * total.busy_s:
        return client_limit("decoding, batching and preprocessing took most of the readers' time")
    if total.busy_s < MOST * min(workload.readers, evidence.phase.steps) * total.elapsed_s:
        return client_limit("the readers stood idle in most of their time, waiting for the steps")
    return None


def conclude(what: str, key: str, line: Sequence[tuple[float, str, Measured]]) -> Finding:
    """`line` has each value of `key` in ascending order, as a number and as it is shown, with its point."""
    values, names, points = zip(*line, strict=True)
    best = max(each.rate for each in points)
    level = [index for index, each in enumerate(points) if each.rate >= _LEVEL * best]
    first, last = level[0], len(points) - 1

    def is_well_past(index: int) -> bool:
        return index > first and bool(values[index] >= _MORE_LOAD * values[first])

    # The point that shows the limit is the last that is still level, or else the last of all.
    witness = level[-1] if is_well_past(level[-1]) else last
    rate, start = format_rate(best), f"{key}={names[first]}"
    if first == last:
        shape = f"{what} still rises at {start}, to {rate}."
    elif level[-1] < last:
        fallen = f"{format_rate(points[last].rate)} at {names[last]}"
        shape = f"{what} reaches {rate} from {start}, and falls to {fallen}."
    elif first == 0:
        shape = f"{what} stays near {rate} from {start} to {names[last]}."
    else:
        shape = f"{what} levels off near {rate} from {start}."
    cached = (each.limit for each in points[first:] if each.limit and each.limit.kind == "cache_limit")
    before, after = points[first].in_flight, points[witness].in_flight
    if limit := next(cached, points[witness].limit):
        kind, text = limit
    elif not is_well_past(witness):
        kind, text = "no_limit_found", "The storage has not been shown to level off yet; try larger values."
    elif key not in ADDING_LOAD:
        kind, text = "no_limit_found", "More ranks, more readers or a deeper queue may get more."
    elif before and after and after < _MORE_IN_FLIGHT * before:
        kind, text = client_limit(f"the requests in flight only went from {before:.1f} to {after:.1f}")
    else:
        kind, text = "storage_limit", "That is the limit of the storage, or of these hosts' path to it."
    return Finding(kind=kind, subject=key, bandwidth=best, message=f"{shape} {text}")
