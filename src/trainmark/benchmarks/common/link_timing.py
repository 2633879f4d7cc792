"""Timing the links between ranks: in rounds of disjoint pairs, or one link at a time."""

import math
import statistics
import time
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainmark.benchmarks.common import link_analysis
from trainmark.benchmarks.common.link_analysis import LinkTimes, Pair
from trainmark.cluster.worker.rank import Rank
from trainmark.training.devices import synchronize

_PINGS = 20
_MIN_BURSTS, _MAX_BURSTS = 3, 30
_SECONDS_FOR_A_BURST, _LONGEST_BURST = 0.005, 64
_NEARLY_ENOUGH = 0.75


@dataclass(frozen=True)
class Messages:
    """A link's messages start at `least_bytes`, and double until one takes `enough_s` or has `most_bytes`."""

    least_bytes: int
    most_bytes: int
    enough_s: float
    budget_s: float
    """The time to spend on one direction, unless the fewest bursts take longer."""
    repeats: int = 0
    """How often a rank times its slower links again. Few are then at work, so they seldom collide."""
    counts_answer: bool = False
    """Whether the time of the other end's answer counts, so that a rate is never overstated."""


@dataclass(frozen=True)
class RoundRobin:
    ranks: Sequence[int]
    round_indexes: Sequence[int]
    only: frozenset[Pair] | None = None
    """The links to time, if not all those of these rounds."""

    def links(self, rank: int, round_index: int) -> list[Pair]:
        """The directions that this rank has a part in during a round, in the order in which they go."""
        if rank not in self.ranks:
            return []
        if (end := link_analysis.partner(self.ranks.index(rank), len(self.ranks), round_index)) is None:
            return []
        both = sorted([(rank, self.ranks[end]), (self.ranks[end], rank)])
        return [pair for pair in both if self.only is None or pair in self.only]


def time_rounds(rank: Rank, schedule: RoundRobin, messages: Messages) -> dict[Pair, LinkTimes]:
    """Return the times of the links from this rank."""
    rounds = [schedule.links(rank.index, each) for each in schedule.round_indexes]
    return dict(time_stages(rank, rounds, messages, "timing round"))


def time_turns(rank: Rank, turns: Sequence[Pair], messages: Messages) -> list[tuple[Pair, LinkTimes]]:
    """Time one link at a time, while all other ranks are idle. Return the turns from this rank."""
    stages = [[pair] if rank.index in pair else [] for pair in turns]
    return time_stages(rank, stages, messages, "confirming slow links, turn")


def time_stages(
    rank: Rank,
    stages: Sequence[Sequence[Pair]],
    messages: Messages,
    phase: str,
    seconds: float = math.inf,
    may_end_after: Container[int] = (),
) -> list[tuple[Pair, LinkTimes]]:
    """Time this rank's links of each stage, and return those from it. All ranks end a stage together."""
    found, deadline = [], rank.now() + seconds
    buffer = torch.ones(messages.most_bytes if any(stages) else 0, dtype=torch.uint8, device=rank.device)

    def run_stage(links: Sequence[Pair], is_wanted: Callable[[Pair], bool]) -> None:
        for source, target in links:
            if source != rank.index:
                _Link(rank, source, buffer).answer()
            elif is_wanted((source, target)):
                found.append(((source, target), _drive(_Link(rank, target, buffer), messages)))
            else:
                _Link(rank, target, buffer).round_trips(0, count=0)

    for done, links in enumerate(stages):
        rank.progress(f"{phase} {done + 1} of {len(stages)}", done / len(stages))
        run_stage(links, lambda _: True)
        if rank.is_past(deadline if done in may_end_after else math.inf):
            stages = stages[: done + 1]
            break
    for _ in range(messages.repeats):
        rank.progress("timing the slower links again")
        wanted = link_analysis.behind_the_best(found)
        for links in stages:
            run_stage(links, wanted.__contains__)
            rank.idle_barrier()
    return found


class _Link:
    """A send may return while its bytes lie in a buffer, so each is timed up to the other end's answer."""

    def __init__(self, rank: Rank, other: int, buffer: torch.Tensor) -> None:
        self._rank, self._other, self._buffer = rank, other, buffer
        self._order = torch.zeros(3, dtype=torch.int64, device=rank.device)
        self._answer = torch.zeros(8, dtype=torch.uint8, device=rank.device)

    def round_trips(self, size_bytes: int, *, count: int, burst: int = 1) -> list[float]:
        """Time `count` bursts of messages. A count of 0 tells the other end that no more follow."""
        self._exchange([self._order.copy_(torch.tensor([size_bytes, count, burst]))], sends=True)
        messages = [self._buffer[:size_bytes]] * burst
        return [self._exchange(messages, sends=True) for _ in range(count)]

    def answer(self) -> None:
        """Receive and answer what the other end's calls of `round_trips` send."""
        count = 1
        while count:
            self._exchange([self._order], sends=False)
            size_bytes, count, burst = self._order.tolist()
            messages = [self._buffer[:size_bytes]] * burst
            for _ in range(count):
                self._exchange(messages, sends=False)

    def _exchange(self, messages: Sequence[torch.Tensor], *, sends: bool) -> float:
        self._rank.tick()
        start = time.perf_counter()
        self._move(dist.isend if sends else dist.irecv, messages)
        self._move(dist.irecv if sends else dist.isend, [self._answer])
        synchronize(self._rank.device)
        return time.perf_counter() - start

    def _move(self, operation: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> None:
        """A batch uses NCCL's existing communicator; a bare send would make another for each pair."""
        for request in dist.batch_isend_irecv([dist.P2POp(operation, each, self._other) for each in tensors]):
            request.wait()


def _drive(link: _Link, messages: Messages) -> LinkTimes:
    latencies_s = [each / 2 for each in link.round_trips(8, count=_PINGS)]
    size_bytes = messages.least_bytes
    trial_s = link.round_trips(size_bytes, count=2)[-1]  # the first widens TCP's window
    while True:
        while trial_s < messages.enough_s and size_bytes < messages.most_bytes:
            size_bytes = min(2 * size_bytes, messages.most_bytes)
            [trial_s] = link.round_trips(size_bytes, count=1)
        # On a fast link several messages go out together, or the time would be Python's.
        burst = min(_LONGEST_BURST, math.ceil(_SECONDS_FOR_A_BURST / trial_s))
        count = max(_MIN_BURSTS, min(_MAX_BURSTS, int(messages.budget_s / trial_s / burst)))
        trips_s = link.round_trips(size_bytes, count=count, burst=burst)
        # A delayed trial ends the growth too early, and a message that is too short gives a wrong rate.
        trial_s = min(trips_s) / burst
        if trial_s >= _NEARLY_ENOUGH * messages.enough_s or size_bytes >= messages.most_bytes:
            break
    link.round_trips(0, count=0)
    answer_s = 0.0 if messages.counts_answer else statistics.median(latencies_s)
    return LinkTimes([max(each - answer_s, each / 2) / (burst * size_bytes) for each in trips_s], latencies_s)
