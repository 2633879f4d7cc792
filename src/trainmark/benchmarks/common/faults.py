"""Injecting a real fault into a job. The supervisor is told only when it happened, and must detect it."""

import os
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainmark.benchmarks.base import Context
from trainmark.cluster.worker.rank import Rank
from trainmark.core.errors import RankError

_OUTPUT_SHOWN = 4000


@dataclass(frozen=True)
class _Signalled:
    at: float


class FaultTimes(NamedTuple):
    signalled_at: float
    detected_at: float


def inject_fault(rank: Rank, fault: str, pids: Sequence[int]) -> None:
    """Kill or stop these processes of this host, in this order."""
    rank.report(_Signalled(rank.now()))
    for pid in pids:
        os.kill(pid, signal.SIGKILL if fault == "kill" else signal.SIGSTOP)


def run_until_fault(
    context: Context,
    function: Callable[..., object],
    *args: object,
    ranks: int,
    restarts: int = 0,
    on_report: Callable[[int, Any], None] = lambda *_: None,
) -> FaultTimes | None:
    """Run a job until an injected fault ends it, or return None if it finishes. Other failures are raised."""
    signalled_at: list[float] = []

    def take(rank: int, report: object) -> None:
        if isinstance(report, _Signalled):
            signalled_at.append(report.at)
        else:
            on_report(rank, report)

    # The surviving ranks print long errors, which matter only if the fault is not the injected one.
    with tempfile.TemporaryFile("ab+") as output:
        executor = replace(context.executor, output_fds=(output.fileno(), output.fileno()))
        with executor.start(function, *args, ranks=ranks, restarts=restarts) as job:
            try:
                job.wait(executor.on_heartbeat, take)
            except RankError as error:
                detected_at, failure = time.monotonic(), error
            else:
                return None
        if signalled_at:  # the hosts' clocks agree only to within a round trip
            return FaultTimes(min(*signalled_at, detected_at), detected_at)
        output.seek(0)
        failure.traceback += output.read().decode(errors="replace")[-_OUTPUT_SHOWN:]
        raise failure
