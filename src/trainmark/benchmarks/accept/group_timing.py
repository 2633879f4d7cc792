"""A rank's side of timing collectives on groups of hosts, all of which work at once."""

import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from trainmark.benchmarks.collectives.operations import real_size
from trainmark.cluster.worker.nccl import transports_in
from trainmark.cluster.worker.rank import Rank
from trainmark.training import torchapi

_FIRST_BYTES, _GROWTH = 2**20, 4
_MIN_CALLS, _MAX_CALLS = 3, 20
_PERIOD = 7


class Step(NamedTuple):
    """One collective, on each of some groups of ranks."""

    operation: str
    groups: Sequence[range]
    size_bytes: int | None = None
    """With None, the message grows until a call takes long enough."""


class Timed(NamedTuple):
    size_bytes: int
    sent_bytes: int
    """The message, rounded down so that each rank's part is aligned, as in nccl-tests."""
    median_s: float
    wrong: int


def time_groups(
    rank: Rank, steps: Sequence[Step], most_bytes: int, seconds: float
) -> tuple[list[Timed | None], set[str]]:
    """Return what this rank measured in each step, and the transports that NCCL has logged."""
    found, made = [], dict[tuple[range, ...], dist.ProcessGroup | None]()
    deadline = rank.now() + seconds
    for done, step in enumerate(steps):
        rank.progress(f"timing {step.operation} on {len(step.groups[0]):,} ranks", done / len(steps))
        if (key := tuple(step.groups)) not in made:
            made[key] = dist.group.WORLD if len(key[0]) == rank.world_size else rank.own_group(key)
        own_s = rank.largest(deadline - rank.now()) / (len(steps) - done)
        found.append(_time_step(rank, step, made[key], most_bytes, own_s))
    return found, transports_in(rank.nccl_log.read()) if rank.nccl_log else set()


def _time_step(
    rank: Rank, step: Step, group: dist.ProcessGroup | None, most_bytes: int, seconds: float
) -> Timed | None:
    """All groups send messages of one size, so that their rates can be compared."""
    size_bytes, enough_s = step.size_bytes or _FIRST_BYTES, min(max(seconds / 16, 0.04), 0.25)
    wrong = 0
    while True:
        call, count_wrong = _collective(rank, step.operation, group, size_bytes)
        wrong += count_wrong()
        rank.idle_barrier()
        call_s = rank.largest(rank.time(call, repeat=1)[0])
        if step.size_bytes or call_s > enough_s or size_bytes >= most_bytes:
            break
        size_bytes = min(_GROWTH * size_bytes, most_bytes)
        del call, count_wrong
    times_s = rank.time(call, repeat=max(_MIN_CALLS, min(_MAX_CALLS, int(min(seconds, 1.0) / 2 / call_s))))
    wrong += count_wrong()
    rank.idle_barrier()
    return (
        Timed(size_bytes, _rounded(size_bytes, group.size()), statistics.median(times_s), wrong)
        if group
        else None
    )


def _rounded(size_bytes: int, ranks: int) -> int:
    return real_size("all_gather", size_bytes, ranks, "fp32")


def _collective(
    rank: Rank, operation: str, group: dist.ProcessGroup | None, size_bytes: int
) -> tuple[Callable[[], object], Callable[[], int]]:
    """Return the call, and a function that makes it once on known values and counts the wrong ones.

    The `exchange` of `collectives` checks each rank's part apart, which is too slow for thousands of ranks.
    """
    if group is None:
        return int, int
    ranks, own = group.size(), 1 + group.rank() % _PERIOD
    whole = torch.zeros(ranks, _rounded(size_bytes, ranks) // 4 // ranks, device=rank.device)
    part = torch.zeros(whole.shape[1], device=rank.device)
    each = (1 + torch.arange(ranks, device=rank.device) % _PERIOD).float()[:, None]

    def call() -> None:
        if operation == "all_reduce":
            dist.all_reduce(whole, group=group)
        else:
            torchapi.all_gather(whole.view(-1), part, group)

    def count_wrong() -> int:
        rank.tick()
        whole.copy_(own * each if operation == "all_reduce" else 0 * each)
        part.fill_(own)
        call()
        wrong = int(whole.ne(each.sum() * each if operation == "all_reduce" else each).count_nonzero())
        whole.zero_()  # or repeated sums would overflow
        return wrong

    return call, count_wrong
