"""Deciding from what the ranks last said whether a job has failed, and which rank is at fault."""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainmark.cluster.channel import Heartbeat, Raised, Returned
from trainmark.core.errors import RankError
from trainmark.core.units import format_seconds, name_ranks


@dataclass
class Watch:
    """What the supervisor knows of one rank. Times are on the supervisor's clock."""

    rank: int
    heard_at: float
    moved_at: float
    host: str | None = None
    """In a job on several."""
    spoke_at: float = 0.0
    """Unlike `heard_at`, this is not moved on when the supervisor itself was held up."""
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    answer: Returned | Raised | None = None
    exit_code: int | None = None

    def blame(self, reason: str, *, stack: bool = False, lost: bool = False) -> RankError:
        where = f"Last seen at:\n{self.heartbeat.stack}" if stack and self.heartbeat.stack else ""
        return RankError(self.rank, self.heartbeat.phase, reason, where, self.host, lost)


def find_death(watches: Sequence[Watch]) -> RankError | None:
    """A rank that ended without an answer. It comes before any error, which its loss causes in its peers."""
    dead = [watch for watch in watches if watch.exit_code is not None and watch.answer is None]
    if not dead:
        return None
    # A peer may abort over the broken connection, but it is not killed from outside.
    first = min(dead, key=lambda watch: watch.exit_code == -signal.SIGABRT)
    return first.blame(_describe_exit(first.exit_code or 0), lost=True)


def find_error(watches: Sequence[Watch]) -> RankError | None:
    errors = [(watch.rank, watch.answer) for watch in watches if isinstance(watch.answer, Raised)]
    if not errors:
        return None
    rank, first = min(errors, key=lambda error: error[1].at)
    return RankError(rank, first.phase, first.reason, first.traceback, watches[rank].host)


def find_silence(watches: Sequence[Watch], now: float, timeout_s: float) -> RankError | None:
    """A rank whose heartbeats have stopped, or else the one that is holding up the job."""
    working = [watch for watch in watches if watch.answer is None]
    for watch in working:
        limit_s = watch.heartbeat.limit_s or timeout_s
        if now - watch.heard_at > limit_s:
            key = "heartbeat_timeout" if watch.heartbeat.limit_s else "the timeout"
            state = "stopped or frozen" + ", or its host cannot be reached" * bool(watch.host)
            return watch.blame(
                f"it was silent for {format_seconds(limit_s)} ({key}), so it is {state}", lost=True
            )
    active = [watch for watch in working if not watch.heartbeat.parked] or working
    stalled = [watch for watch in active if now - watch.moved_at > timeout_s]
    if not stalled or (active[0].heartbeat.parked and len(stalled) < len(active)):
        return None
    waited = format_seconds(timeout_s)
    hint = "raise the timeout if its work takes that long"
    # Peers may stall just before a rank freezes, so the one that has missed heartbeats goes first.
    quietest = min(working, key=lambda watch: watch.heard_at)
    if now - quietest.heard_at > max(0.75, timeout_s / 2):
        return quietest.blame(f"it was silent, and the job stood still for {waited}", lost=True)
    if busy := [watch for watch in active if not watch.heartbeat.waiting]:
        culprit = min(busy, key=lambda watch: watch.moved_at)
        what = "made no progress" if culprit in stalled else "kept the other ranks waiting"
        return culprit.blame(f"it {what} for {waited}; {hint}", stack=True)
    waiting = name_ranks([watch.rank for watch in stalled])
    if returned := [watch for watch in watches if watch.answer is not None]:
        return returned[0].blame(f"it returned, and left {waiting} waiting in a collective for {waited}")
    first = min(stalled, key=lambda watch: (watch.heartbeat.updates, watch.moved_at))
    return first.blame(
        f"{waiting} stayed in a collective or a backward pass for {waited}; {hint}", stack=True
    )


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code} before returning"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = "; if nobody killed it, the host ran out of memory" if -code == signal.SIGKILL else ""
    return f"it was killed by {name}{hint}"
