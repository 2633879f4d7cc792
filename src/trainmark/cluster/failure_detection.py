"""Decide whether a job has failed, and which rank is at fault. `Job.wait` runs these checks in this order:

1. Dead: the fork server has reported the exit of a rank that sent neither a value nor an exception.
2. Raised: a rank has sent an exception. This comes second because a death makes the peers raise.
3. Frozen: nothing has arrived from a rank for the timeout, or for the shorter `heartbeat_timeout` if set.
4. Stuck: a rank's heartbeats arrive, but have shown no progress for the timeout. Its peers soon block in a
   collective and look stuck too, so `_find_stuck_rank` looks for the rank that they are waiting for.

A dead or frozen rank is *lost* (`RankError.lost`), and only then may `launch` restart the job.
"""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainmark.cluster.channel import Heartbeat, Raised, Returned
from trainmark.core.errors import RankError
from trainmark.core.units import format_seconds, name_ranks


@dataclass
class RankStatus:
    """What the supervisor knows of one rank. Times are on the supervisor's monotonic clock."""

    rank: int
    host: str | None
    """The host's name if the job spans several, or else None."""
    silent_since: float = 0.0
    stalled_since: float = 0.0
    last_message_at: float = 0.0
    """Unlike `silent_since`, this is not reset after the supervisor itself was suspended."""
    heartbeat: Heartbeat = field(default_factory=Heartbeat)
    outcome: Returned | Raised | None = None
    exit_code: int | None = None

    def error(self, reason: str, *, stack: bool = False, lost: bool = False) -> RankError:
        where = f"Last seen at:\n{self.heartbeat.stack}" if stack and self.heartbeat.stack else ""
        return RankError(self.rank, self.heartbeat.phase, reason, where, self.host, lost)

    def evidence(self, now: float) -> str:
        silent_s, stalled_s = now - self.silent_since, now - self.stalled_since
        return f"silent for {silent_s:.2f} s, no progress for {stalled_s:.2f} s, last sent {self.heartbeat}"


def find_dead_rank(ranks: Sequence[RankStatus]) -> RankError | None:
    dead = [rank for rank in ranks if rank.exit_code is not None and rank.outcome is None]
    if not dead:
        return None
    # A peer may abort over the broken connection, so any other kind of exit is the likelier cause.
    first = min(dead, key=lambda rank: rank.exit_code == -signal.SIGABRT)
    return first.error(_describe_exit(first.exit_code or 0), lost=True)


def find_first_exception(ranks: Sequence[RankStatus]) -> RankError | None:
    raised = [(each.rank, each.outcome) for each in ranks if isinstance(each.outcome, Raised)]
    if not raised:
        return None
    rank, first = min(raised, key=lambda pair: pair[1].at)
    return RankError(rank, first.phase, first.reason, first.traceback, ranks[rank].host)


def find_hung_rank(ranks: Sequence[RankStatus], now: float, timeout_s: float) -> RankError | None:
    """Name a frozen rank, or else a stuck one."""
    for rank in ranks:
        limit_s = rank.heartbeat.timeout_s or timeout_s
        if rank.outcome is None and now - rank.silent_since > limit_s:
            setting = "heartbeat_timeout" if rank.heartbeat.timeout_s else "the timeout"
            reason = f"it was silent for {format_seconds(limit_s)} ({setting}), so it is stopped or frozen"
            return rank.error(f"{reason}, or its host cannot be reached" if rank.host else reason, lost=True)
    return _find_stuck_rank(ranks, now, timeout_s)


def _find_stuck_rank(ranks: Sequence[RankStatus], now: float, timeout_s: float) -> RankError | None:
    """Name the rank that holds up the job. Ranks that are idle on purpose count only if all are stalled."""
    running = [rank for rank in ranks if rank.outcome is None]
    active = [rank for rank in running if not rank.heartbeat.idle] or running
    stalled = [rank for rank in active if now - rank.stalled_since > timeout_s]
    if not stalled or (active[0].heartbeat.idle and len(stalled) < len(active)):
        return None
    waited, hint = format_seconds(timeout_s), "raise the timeout if its work takes that long"
    # Peers may stall just before a rank freezes, so the first suspect is a rank that has missed heartbeats.
    quietest = min(running, key=lambda rank: rank.silent_since)
    if now - quietest.silent_since > max(0.75, timeout_s / 2):
        return quietest.error(f"it was silent, and the job stood still for {waited}", lost=True)
    if outside_collective := [rank for rank in active if not rank.heartbeat.in_collective]:
        culprit = min(outside_collective, key=lambda rank: rank.stalled_since)
        what = "made no progress" if culprit in stalled else "kept the other ranks waiting"
        return culprit.error(f"it {what} for {waited}; {hint}", stack=True)
    waiting = name_ranks([each.rank for each in stalled])
    if returned := [rank for rank in ranks if rank.outcome is not None]:
        return returned[0].error(f"it returned, and left {waiting} waiting in a collective for {waited}")
    last = min(stalled, key=lambda rank: (rank.heartbeat.ticks, rank.stalled_since))  # the furthest behind
    return last.error(f"{waiting} stayed in a collective or a backward pass for {waited}; {hint}", stack=True)


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code} before returning"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = "; if nobody killed it, the host ran out of memory" if -code == signal.SIGKILL else ""
    return f"it was killed by {name}{hint}"
