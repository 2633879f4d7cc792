"""Timing the links between ranks, in rounds of disjoint pairs."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from trainmark.benchmarks.base import Context
from trainmark.benchmarks.common import link_analysis
from trainmark.benchmarks.common.link_analysis import End, LinkTimes, Pair
from trainmark.cluster.worker.rank import Rank
from trainmark.core.result import Finding
from trainmark.training.devices import synchronize

_PINGS = 20
_SECONDS_FOR_A_DIRECTION = 0.2
_MIN_TRANSFERS, _MAX_TRANSFERS = 3, 30
_SECONDS_FOR_A_BURST, _LONGEST_BURST = 0.005, 64
_PROBE_ROUNDS = 4
_PROBE_BYTES = 8 << 20


@dataclass(frozen=True)
class RoundRobin:
    ranks: Sequence[int]
    round_indexes: Sequence[int]
    size_bytes: int
    only: frozenset[Pair] | None = None
    """The pairs to time, if not all those of these rounds."""

    def partner(self, rank: int, round_index: int) -> int | None:
        if rank not in self.ranks:
            return None
        if (end := link_analysis.partner(self.ranks.index(rank), len(self.ranks), round_index)) is None:
            return None
        other = self.ranks[end]
        return other if self.only is None or self.only & {(rank, other), (other, rank)} else None


def time_rounds(rank: Rank, schedule: RoundRobin) -> dict[Pair, LinkTimes]:
    """Return the times of the links from this rank."""
    found = {}
    large = torch.ones(schedule.size_bytes if rank.index in schedule.ranks else 0, dtype=torch.uint8)
    large, small = large.to(rank.device), torch.zeros(2, dtype=torch.int32, device=rank.device)
    for done, round_index in enumerate(schedule.round_indexes):
        rank.progress(
            f"timing round {done + 1} of {len(schedule.round_indexes)}", done / len(schedule.round_indexes)
        )
        if (other := schedule.partner(rank.index, round_index)) is not None:
            for source in sorted((rank.index, other)):
                if source == rank.index:
                    found[source, other] = _drive(rank, other, large, small)
                else:
                    _echo(rank, other, large, small)
        rank.idle_barrier()
    return found


def _drive(rank: Rank, other: int, large: torch.Tensor, small: torch.Tensor) -> LinkTimes:
    """A send may return while its bytes lie in a buffer, so each is timed up to the other's answer.

    On a fast link several go out together, or the time would be Python's.
    """

    def round_trip(*messages: torch.Tensor) -> float:
        rank.tick()
        start = time.perf_counter()
        _move(dist.isend, messages, other)
        _move(dist.irecv, [answer], other)
        synchronize(rank.device)
        return time.perf_counter() - start

    answer = torch.zeros_like(small)
    round_trip(large)  # it opens the connection, and widens TCP's window
    trial_s = round_trip(large)
    burst = min(_LONGEST_BURST, math.ceil(_SECONDS_FOR_A_BURST / trial_s))
    bursts = max(_MIN_TRANSFERS, min(_MAX_TRANSFERS, int(_SECONDS_FOR_A_DIRECTION / trial_s / burst)))
    round_trip(small.copy_(torch.tensor([bursts, burst])))
    latencies_s = [round_trip(small) / 2 for _ in range(_PINGS)]
    answer_s = statistics.median(latencies_s)
    trips_s = [round_trip(*[large] * burst) for _ in range(bursts)]
    return LinkTimes([max(each - answer_s, each / 2) / burst for each in trips_s], latencies_s)


def _echo(rank: Rank, other: int, large: torch.Tensor, small: torch.Tensor) -> None:
    def answer(*messages: torch.Tensor) -> None:
        rank.tick()
        _move(dist.irecv, messages, other)
        _move(dist.isend, [small], other)
        synchronize(rank.device)

    for message in (large, large, small):
        answer(message)
    bursts, burst = small.tolist()
    for messages in [[small]] * _PINGS + [[large] * burst] * bursts:
        answer(*messages)


def _move(operation: Callable[..., Any], tensors: Sequence[torch.Tensor], other: int) -> None:
    """A batch uses NCCL's existing communicator; a bare send would make another for each pair."""
    for request in dist.batch_isend_irecv([dist.P2POp(operation, each, other) for each in tensors]):
        request.wait()


def time_links(context: Context, schedule: RoundRobin, ranks: int) -> dict[Pair, LinkTimes]:
    """Links that seem slow are timed again while the others are idle, and the better time stands."""

    def timed_in(each: RoundRobin) -> dict[Pair, LinkTimes]:
        return {
            pair: timed for own in context.run(time_rounds, each, ranks=ranks) for pair, timed in own.items()
        }

    found = timed_in(schedule)
    if suspects := frozenset(link_analysis.suspects(found, schedule.size_bytes)):
        again = RoundRobin(schedule.ranks, schedule.round_indexes, schedule.size_bytes, suspects)
        for pair, timed in timed_in(again).items():
            if pair in suspects:
                better = (min(both, key=statistics.median) for both in zip(found[pair], timed, strict=True))
                found[pair] = LinkTimes(*better)
    return found


def ends_of(context: Context, ranks: int) -> dict[int, End]:
    """The first rank of each host, or every rank if there is one host."""
    cluster = context.cluster
    if len(hosts := cluster.hosts(ranks)) == 1:
        return {rank: End(hosts[0].name, [rank], is_host=False) for rank in range(ranks)}
    return {
        first: End(host.name, range(first, first + host.ranks), is_host=True)
        for first, host in zip(cluster.first_ranks(ranks), hosts, strict=True)
    }


def find_slow_ends(context: Context) -> Iterator[Finding]:
    """Find the hosts or GPUs that communicate slowly, unless `links` is in the run to do it thoroughly.

    A collective cannot tell, since all ranks wait for the slowest, but a few rounds of pairs can. Among one
    host's CPUs they would only time its scheduler.
    """
    if context.plan.name_of("links") in context.plan.benchmarks:
        return
    ranks = context.settings.ranks[-1]
    ends = ends_of(context, ranks)
    if len(ends) >= 3 and (ends[0].is_host or context.settings.device == "cuda"):
        rounds = link_analysis.round_count(len(ends))
        round_indexes = sorted({rounds * part // _PROBE_ROUNDS for part in range(_PROBE_ROUNDS)})
        found = time_links(context, RoundRobin(list(ends), round_indexes, _PROBE_BYTES), ranks)
        # Within a host, some pairs of GPUs are further apart by design.
        findings = link_analysis.findings(found, _PROBE_BYTES, ends)
        yield from (each for each in findings if ends[0].is_host or each.kind == "slow_rank")
