"""Turn what is known of a job into the metrics, findings and samples of a result."""

import itertools
from collections.abc import Iterator

import numpy as np

from trainmark.benchmarks.base import Summary
from trainmark.benchmarks.profile import metrics, transfers
from trainmark.benchmarks.profile.account import WORK
from trainmark.benchmarks.profile.attach import protocol
from trainmark.benchmarks.profile.job import ProfiledJob, ProfiledRank
from trainmark.benchmarks.profile.losses import Losses, to_parts
from trainmark.benchmarks.profile.remedies import HOST_BOUND
from trainmark.benchmarks.profile.series import Floats
from trainmark.core.result import UNKNOWN_HOST, Host, Labels, Metric, Samples, System, Unknown
from trainmark.core.version import VERSION

_UNSEEN_SHARE = 0.10


def observations(job: ProfiledJob, spent: Floats, runs: transfers.Runs) -> Iterator[Summary]:
    """`spent` has each rank's seconds in each column, over the whole run."""
    account, ranks = job.account, sorted(job.ranks)
    yield metrics.STEPS.metric(int(account.steps.max()))
    waits = account.whole.waits.sum(axis=1)
    for rank in ranks:
        for part, seconds in zip(metrics.PARTS, to_parts(spent[rank]).tolist(), strict=True):
            yield metrics.TIME_SPENT.metric(seconds, {"rank": rank, "part": part})
        yield metrics.STRAGGLER_TIME.metric(float(waits[rank]), {"rank": rank})
        if steps := int(account.steady_steps[rank]):
            yield metrics.STEP_WORK.metric(
                float(account.steady.own[rank, WORK].sum()) / steps, {"rank": rank}
            )
        yield from _gpu_times(job.ranks[rank])
    if gc_s := float(spent[ranks, protocol.GC].mean()):
        yield metrics.GC_TIME.metric(gc_s)
    if moved := transfers.of(job, runs):
        yield from moved.observations()
    elif runs:
        yield transfers.not_compared("the torch profiler saw no message")
    if not account.series.count:
        message = "The time of a step and the losses are unknown, because no two steps were seen to end."
        yield Unknown(name=metrics.STEP_TIME.name, message=message)
        return
    yield account.series.metric()
    losses = Losses(job, moved)
    yield from (metrics.TIME_SHARE.metric(share, {"part": part}) for part, share in losses.shares.items())
    yield from losses.observations()
    yield from _unseen_by_timers(job, losses.shares)
    yield from _samples(job)


def system(job: ProfiledJob | None, before: System) -> System:
    """A host whose ranks are not consecutive is listed once for each run of them."""
    unknown: dict[str, object] = {"hosts": [], "environment": {}, "launcher": None, "batch_scheduling": False}
    if job is None:
        return before.model_copy(update=unknown | {"backend": "none", "versions": {"trainmark": VERSION}})
    hosts = []
    for _, group in itertools.groupby(map(job.ranks.get, range(job.account.size)), _host_name):
        own = list(group)
        gpus = [each.state.gpu for each in own if each and each.state.gpu]
        node = own[0].identity.node if own[0] else None
        hosts.append(Host(name=_host_name(own[0]), ranks=len(own), gpus=gpus, node=node))
    first = job.first.identity
    known = {"device": "cuda" if job.on_gpus else "cpu", "backend": first.backend or "none", "hosts": hosts}
    return before.model_copy(update=unknown | known | {"versions": {"trainmark": VERSION, **first.versions}})


def _host_name(rank: ProfiledRank | None) -> str:
    return (rank.identity.host if rank else "") or UNKNOWN_HOST


def _gpu_times(rank: ProfiledRank) -> Iterator[Metric]:
    window, number = rank.window, rank.identity.rank
    if window and window.gpu_s:
        for part, seconds in zip(metrics.GPU_PARTS, window.gpu_s, strict=True):
            yield metrics.GPU_TIME.metric(max(seconds, 0.0), {"rank": number, "part": part})
    if window and window.exposed_s is not None and window.transfer_s:
        yield metrics.OVERLAP.metric(max(0.0, 1 - window.exposed_s / window.transfer_s), {"rank": number})


def _unseen_by_timers(job: ProfiledJob, shares: dict[str, float]) -> Iterator[str]:
    """CUDA events do not show what happens within a pass, but the profiler sees its kernels."""
    if job.is_from_traces:
        return
    times = [each.window.gpu_s for each in job.ranks.values() if each.window and each.window.gpu_s]
    exposed = min((each[1] / sum(each) for each in times if sum(each)), default=0.0)
    idle = min((each[3] / sum(each) for each in times if sum(each)), default=0.0)
    if idle > sum(shares[part] for part in ("data", "checkpoint", "evaluation", "other")) + _UNSEEN_SHARE:
        yield f"In the traced steps the GPU idled for {idle:.0%}, also within compute. {HOST_BOUND}"
    if exposed > (share := shares["communication"]) + _UNSEEN_SHARE:
        yield (
            f"The torch profiler found {exposed:.0%} exposed communication, and the timers only "
            f"{share:.0%}. They count collectives inside compiled code as compute."
        )


def _samples(job: ProfiledJob) -> Iterator[Samples]:
    def seconds(name: str, values: Floats, labels: Labels) -> Samples:
        return Samples(name=name, unit="seconds", labels=labels, values=np.round(values, 6).tolist())

    series = job.account.series
    yield seconds(metrics.STEP_SERIES, np.array(series.group_means_s), {"steps": series.group_steps})
    firsts = job.account.first_steps
    longest_first_s = max(float(rows[0].sum() - rows[0][protocol.STARTUP]) for rows in firsts.values())
    for rank, rows in sorted(firsts.items()):
        parts, labels = to_parts(np.array(rows)), Labels(rank=rank)
        # The first step's row begins with the process, and that start-up is no part of the step.
        ends_s, startup_s = np.cumsum(parts.sum(axis=1)), parts[:, protocol.STARTUP]
        times_s = parts.sum(axis=1) - startup_s
        offset_s = ends_s[0]  # the ranks' clocks start apart, but they end their first step together
        yield seconds(metrics.STEP_START, ends_s - times_s - offset_s + longest_first_s, labels)
        yield seconds(metrics.STEP_TIME.name, times_s, labels)
        for column, part in list(enumerate(metrics.PARTS))[1:]:
            if parts[:, column].any():
                yield seconds(metrics.STEP_PART + part, parts[:, column], labels)
