"""Decide whether a job has failed, and which rank is at fault. `Job.wait` runs these checks in this order:

1. Dead: the fork server has reported the exit of a rank that sent neither a value nor an exception.
2. Raised: a rank has sent an exception. This comes second because a death makes the peers raise.
3. Frozen: nothing has arrived from a rank for the timeout, or for the shorter `heartbeat_timeout` if set.
4. Stuck: a rank's heartbeats arrive, but have shown no progress for the timeout. Its peers soon block in a
   collective and look stuck too, so the rank that they are waiting for has to be found.

A dead or frozen rank is *lost* (`RankError.lost`), and only then may `launch` restart the job. A rank is
named only if something sets it apart. Otherwise `RankError.rank` is None, and `shrink` drops none.
"""

import signal
from collections.abc import Sequence
from dataclasses import dataclass, field

from trainmark.cluster.channel import JOINING, Heartbeat, Raised, Returned
from trainmark.core.errors import RankError
from trainmark.core.units import format_seconds, name_ranks

_MISSED_HEARTBEATS_S = 0.75
_JOINING_ADVICE = (
    "see that NCCL_SOCKET_IFNAME (GLOO_SOCKET_IFNAME without GPUs) names an interface on which the hosts "
    "reach each other, and set NCCL_DEBUG=INFO to see how far NCCL gets"
)
_NCCL_ADVICE = (
    "raise the timeout if the work takes that long, or else set NCCL_DEBUG=INFO to see NCCL's errors, and "
    "check the network that NCCL_SOCKET_IFNAME and NCCL_IB_HCA choose"
)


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

    def silence_s(self, timeout_s: float) -> float:
        """Return how long it may be silent."""
        return self.heartbeat.timeout_s or timeout_s

    def has_missed_heartbeats(self, now: float, timeout_s: float) -> bool:
        limit_s = self.silence_s(timeout_s)
        return now - self.silent_since > min(limit_s, max(_MISSED_HEARTBEATS_S, limit_s / 2))

    def evidence(self, now: float) -> str:
        silent_s, stalled_s = now - self.silent_since, now - self.stalled_since
        return f"silent for {silent_s:.2f} s, no progress for {stalled_s:.2f} s, last sent {self.heartbeat}"


def find_dead_rank(ranks: Sequence[RankStatus]) -> RankError | None:
    dead = [rank for rank in ranks if rank.exit_code is not None and rank.outcome is None]
    if not dead:
        return None
    # A peer may abort over the broken connection, so any other kind of exit is the likelier cause.
    first = min(dead, key=lambda rank: rank.exit_code == -signal.SIGABRT)
    waited_s = first.last_message_at - first.stalled_since if first.heartbeat.in_collective else 0.0
    if first.exit_code == -signal.SIGABRT and waited_s > _MISSED_HEARTBEATS_S and len(ranks) > 1:
        reason = (
            f"{_name([first])} was aborted while it waited for its peers. torch does that after a timeout "
            "or an error of NCCL, whichever rank caused it; set NCCL_DEBUG=INFO to see NCCL's errors"
        )
        return _of_the_job(first, reason, lost=True)
    return first.error(_describe_exit(first.exit_code or 0), lost=True)


def find_first_exception(ranks: Sequence[RankStatus]) -> RankError | None:
    raised = [(each.rank, each.outcome) for each in ranks if isinstance(each.outcome, Raised)]
    if not raised:
        return None
    rank, first = min(raised, key=lambda pair: pair[1].at)
    reason = f"{first.reason}; {_JOINING_ADVICE}" if first.phase == JOINING else first.reason
    return RankError(rank, first.phase, reason, first.traceback, ranks[rank].host, raised=True)


def find_hung_rank(
    ranks: Sequence[RankStatus], now: float, timeout_s: float, *, cuda: bool
) -> RankError | None:
    """Name a frozen rank, or else a stuck one."""
    running = [rank for rank in ranks if rank.outcome is None]
    # Ranks that are idle on purpose count only if all are stalled.
    active = [rank for rank in running if not rank.heartbeat.idle] or running
    stalled = [rank for rank in active if now - rank.stalled_since > timeout_s]
    is_stuck = bool(stalled) and (not active[0].heartbeat.idle or len(stalled) == len(active))
    if all(rank.heartbeat.takes_turns for rank in stalled):  # the last to work may have just returned
        is_stuck &= all(now - rank.stalled_since > timeout_s for rank in ranks)
    if not is_stuck and all(now - rank.silent_since <= rank.silence_s(timeout_s) for rank in running):
        return None
    # Peers may stall just before a rank freezes, so the first suspects are ranks that have missed heartbeats.
    if silent := [rank for rank in running if rank.has_missed_heartbeats(now, timeout_s)]:
        first = min(silent, key=lambda rank: rank.silent_since)
        limit_s = first.silence_s(timeout_s)
        setting = "heartbeat_timeout" if first.heartbeat.timeout_s else "the timeout"
        waited = f"{format_seconds(limit_s)} ({setting})"
        waited = waited if now - first.silent_since > limit_s else f"most of {waited}"
        # A wait for the GPU may hold the GIL, so there the peers of a faulty rank can be silent too.
        alike = not _stand_out(silent, ranks) and (cuda or len(silent) == len(ranks))
        return frozen_error(silent if alike else [first], waited)
    # A rank that has made progress long after the others stopped does not wait for them.
    suspects = [rank for rank in active if not rank.heartbeat.in_collective] or [
        rank for rank in active if now - rank.stalled_since < timeout_s / 2
    ]
    return _stuck_error(ranks, suspects, active, stalled, format_seconds(timeout_s), cuda=cuda)


def frozen_error(silent: Sequence[RankStatus], waited: str) -> RankError:
    if len(silent) > 1:
        reason = f"{_name(silent)} were silent for {waited}, so nothing shows which is at fault"
        return _of_the_job(silent[0], reason, lost=True)
    reason = f"it was silent for {waited}, so it is stopped or frozen"
    return silent[0].error(
        f"{reason}, or its host cannot be reached" if silent[0].host else reason, lost=True
    )


def _stuck_error(
    ranks: Sequence[RankStatus],
    suspects: Sequence[RankStatus],
    active: Sequence[RankStatus],
    stalled: Sequence[RankStatus],
    waited: str,
    *,
    cuda: bool,
) -> RankError:
    """Name the rank that holds up the job, if one does. `suspects` are those that wait for no other."""
    if suspects:
        first = min(suspects, key=lambda rank: rank.stalled_since)
        what = "made no progress" if first in stalled else "kept the other ranks waiting"
        what += f" for {waited}; raise the timeout if the work takes that long"
        if _stand_out(suspects, ranks):
            return first.error(f"it {what}", stack=True)
        return _of_the_job(first, f"{_name(suspects)} {what}")
    first = stalled[0]
    returned = [rank for rank in ranks if rank.outcome is not None]
    if returned and not cuda:  # on GPUs, the others may be waiting for their own devices
        return returned[0].error(
            f"it returned, and left {_name(active)} waiting in a collective for {waited}"
        )
    where = "a collective or a backward pass"
    advice = _NCCL_ADVICE if cuda else "raise the timeout if the work takes that long"
    if first.heartbeat.phase == JOINING:
        where, advice = "the start of the process group", _JOINING_ADVICE
    elif cuda:
        where = "a collective or a wait for the GPU"
    if len(active) == 1 and not returned:
        return first.error(f"it made no progress in {where} for {waited}; {advice}", stack=True)
    after = f" after {_name(returned)} had returned" if returned else ""
    reason = f"{_name(active)} made no progress in {where} for {waited}{after}"
    return _of_the_job(first, f"{reason}, and nothing shows which rank is at fault; {advice}")


def _stand_out(suspects: Sequence[RankStatus], ranks: Sequence[RankStatus]) -> bool:
    """Check whether the evidence points to one rank, or to one of several hosts."""
    hosts = {rank.host for rank in suspects}
    return len(suspects) == 1 or (len(hosts) == 1 and any(rank.host not in hosts for rank in ranks))


def _of_the_job(example: RankStatus, reason: str, *, lost: bool = False) -> RankError:
    stack = example.heartbeat.stack
    where = f"Rank {example.rank} was last seen at:\n{stack}" if stack else ""
    return RankError(None, example.heartbeat.phase, reason, where, None, lost)


def _name(ranks: Sequence[RankStatus]) -> str:
    return name_ranks(sorted(rank.rank for rank in ranks), (rank.host for rank in ranks if rank.host))


def _describe_exit(code: int) -> str:
    if code >= 0:
        return f"it exited with code {code} before returning"
    name = signal.Signals(-code).name if -code in set(signal.Signals) else f"signal {-code}"
    hint = "; if nobody killed it, the host ran out of memory" if -code == signal.SIGKILL else ""
    return f"it was killed by {name}{hint}"
