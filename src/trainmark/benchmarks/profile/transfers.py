"""What a job sends in a step, and whether that takes longer than the cluster was measured to need."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

from trainmark.benchmarks.plan import evidence
from trainmark.benchmarks.plan.model import hardware
from trainmark.benchmarks.plan.model.network import Placement
from trainmark.benchmarks.profile import metrics
from trainmark.benchmarks.profile.job import ProfiledJob
from trainmark.core.errors import UsageError
from trainmark.core.jobs import Device
from trainmark.core.result import Metric, Result, Unknown
from trainmark.core.units import format_bytes, format_seconds, name_all
from trainmark.parallel import accelerators
from trainmark.parallel.actions import Op

Runs = Sequence[tuple[str, Result]]

_SLOW_FROM = 2.0
"""A transfer beside compute is always somewhat slower than in a benchmark, so only this factor counts."""


@dataclass(frozen=True)
class Transfers:
    """Of one step."""

    messages: dict[tuple[str, int], float]
    """The number of calls, by the operation and the bytes of its whole buffer."""
    time_s: float
    expected_s: float | None = None
    paths: Sequence[str] = ()
    why_not_compared: str = ""

    @property
    def is_slow(self) -> bool:
        return self.expected_s is not None and self.time_s >= _SLOW_FROM * self.expected_s

    @property
    def sentence(self) -> str:
        size = format_bytes(sum(size_bytes * count for (_, size_bytes), count in self.messages.items()))
        text = f"A step's collectives of {size} take {format_seconds(self.time_s)}"
        if self.expected_s is None:
            return f"{text}."
        verdict = "slow for this cluster" if self.is_slow else "not slow for this cluster, only large"
        expected = f"{format_seconds(self.expected_s)} at the rates of {name_all(self.paths)}"
        side = f"{'at least' if self.is_slow else 'under'} {_SLOW_FROM:g} times as long"
        return f"{text}, against {expected}. That is {side}, so communication is {verdict}."

    def observations(self) -> Iterator[Metric | Unknown]:
        for op in dict.fromkeys(op for op, _ in self.messages):
            sizes = (size_bytes * count for (own, size_bytes), count in self.messages.items() if own == op)
            yield metrics.MESSAGE_BYTES.metric(sum(sizes), {"op": op})
        yield metrics.TRANSFER_TIME.metric(self.time_s)
        if self.expected_s is not None:
            yield metrics.EXPECTED_TRANSFER_TIME.metric(self.expected_s)
        if self.why_not_compared:
            yield not_compared(self.why_not_compared)


def not_compared(reason: str) -> Unknown:
    message = f"Whether communication is slow for this cluster is unknown, because {reason}."
    return Unknown(name=metrics.EXPECTED_TRANSFER_TIME.name, message=message)


def refuse_useless(runs: Runs) -> None:
    for path, result in runs:
        found = _gather([(path, result)], "cuda" if result.system.device == "cuda" else "cpu", 8)
        if not (found.links.paths or found.network.paths):
            raise UsageError(
                f"--from {path} timed no large message between ranks; give a run of accept or of collectives"
            )


def of(job: ProfiledJob, runs: Runs) -> Transfers | None:
    """It is None if the torch profiler saw no message."""
    windows = [each.window for each in job.ranks.values() if each.window and each.window.transfer_s]
    if not (windows := [each for each in windows if each.messages and each.steps]):
        return None
    # The others' collectives include their wait for this rank.
    least = min(windows, key=lambda each: each.transfer_s / each.steps)
    size, messages = job.account.size, dict[tuple[str, int], float]()
    for op, input_bytes, count in least.messages:
        messages[op, input_bytes * (size if op == "all_gather" else 1)] = count / least.steps
    time_s = least.transfer_s / least.steps
    if not runs:
        return Transfers(messages, time_s)
    try:
        return Transfers(messages, time_s, *_expected(job, messages, runs))
    except UsageError as error:
        return Transfers(messages, time_s, why_not_compared=str(error))


def _gather(runs: Runs, device: Device, host_ranks: int) -> evidence.Measurements:
    saved = [evidence.SavedRun(*each) for each in runs]
    return evidence.gather(saved, device, accelerators.catalogue(), host_ranks)


def _expected(
    job: ProfiledJob, messages: dict[tuple[str, int], float], runs: Runs
) -> tuple[float, list[str]]:
    if any(each.state.has_subgroups for each in job.ranks.values()):
        raise UsageError("the job has process groups of several sizes")
    if job.missing or not job.hosts():
        raise UsageError("not every rank's host is known")
    size = job.account.size
    device: Device = "cuda" if job.on_gpus else "cpu"
    host_ranks = max(Counter(each.identity.host for each in job.ranks.values()).values())
    found = _gather(runs, device, host_ranks)
    linked = hardware.linked_ranks(found.gpu, host_ranks, size)
    placement = Placement(size, min(size, linked), linked)
    crosses = placement.hosts > 1
    rates = found.network if crosses else found.links
    if not (fabric := rates.fabric(device, crosses_hosts=crosses)):
        where = "between hosts" if crosses else "within a host"
        raise UsageError(f"--from timed no collective {where} on {'GPUs' if job.on_gpus else 'CPUs'}")
    expected_s = 0.0
    for (name, size_bytes), count in messages.items():
        op = cast(Op, "all_gather" if name == "broadcast" else name)  # both pass the buffer round once
        expected_s += count * fabric.time_s(
            op, hardware.loads(found.gpu, host_ranks, placement, op, size_bytes)[crosses]
        )
    return expected_s, rates.paths
