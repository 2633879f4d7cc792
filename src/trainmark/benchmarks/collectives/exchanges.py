"""Each collective as a call on a rank's buffers, with what must be in them before and after."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial

import torch
import torch.distributed as dist

from trainmark.benchmarks.collectives.operations import shares
from trainmark.core.units import TORCH_NAMES, WIDTHS
from trainmark.training import torchapi

_DTYPES = {name: getattr(torch, theirs) for name, theirs in TORCH_NAMES.items()}
_ROOT = 0
_PERIOD = 113
_COMPARED_AT_ONCE = 2**24  # counting takes up to 10 bytes of memory for each element

_Part = tuple[torch.Tensor, list[int]]
"""A slice of a buffer, and the values that repeat along it. Every data type holds them exactly."""


@dataclass(frozen=True)
class Collective:
    call: Callable[[], object]
    inputs: list[_Part]
    outputs: list[_Part]

    def count_wrong(self) -> int:
        """Make one call on known values, and then clear them, so that repeated sums cannot overflow."""
        for tensor, _ in self.outputs:
            tensor.zero_()
        for part in self.inputs:
            for rows, values in _periods(*part):
                rows.copy_(values)
        self.call()
        wrong = sum(
            (piece != values).count_nonzero()
            for part in self.outputs
            for got, values in _periods(*part)
            for piece in got.split(_COMPARED_AT_ONCE // len(part[1]))
        )
        for tensor, _ in self.inputs:
            tensor.zero_()
        return int(wrong)


def exchange(operation: str, size_bytes: int, datatype: str, device: torch.device) -> Collective:
    me, ranks = dist.get_rank(), dist.get_world_size()
    count = size_bytes // WIDTHS[datatype]
    share, everyone, is_root = count // shares(operation, ranks), range(ranks), me == _ROOT
    new = partial(torch.zeros, dtype=_DTYPES[datatype], device=device)
    if operation == "barrier":
        return Collective(
            partial(dist.barrier, device_ids=[device.index] if device.type == "cuda" else None), [], []
        )
    whole = new(count if is_root or operation not in ("gather", "scatter") else 0)
    if operation == "all_reduce":
        return Collective(
            partial(dist.all_reduce, whole), [(whole, _addend(me, ranks))], [(whole, _total(0))]
        )
    if operation == "reduce":
        expected = [(whole, _total(0))] if is_root else []
        return Collective(partial(dist.reduce, whole, _ROOT), [(whole, _addend(me, ranks))], expected)
    if operation == "broadcast":
        part = whole, _sent(_ROOT)
        return Collective(partial(dist.broadcast, whole, _ROOT), [part] if is_root else [], [part])
    if operation == "send_recv":
        ahead, behind, received = (me + 1) % ranks, (me - 1) % ranks, new(count)
        moves = [dist.P2POp(dist.isend, whole, ahead), dist.P2POp(dist.irecv, received, behind)]
        return Collective(partial(_move, moves), [(whole, _sent(me))], [(received, _sent(behind))])
    if operation.startswith("all_to_all"):
        sizes = [share * (1 if operation == "all_to_all" else (me + peer) % ranks + 1) for peer in everyone]
        received = new(count)
        return Collective(
            partial(dist.all_to_all_single, received, whole, sizes, sizes),
            [(chunk, _sent(me, peer)) for peer, chunk in enumerate(whole.split(sizes))],
            [(chunk, _sent(peer, me)) for peer, chunk in enumerate(received.split(sizes))],
        )
    own, chunks = new(share), list(whole.split(share)) if len(whole) else []
    mine, all_ranks = [(own, _sent(me))], [(chunk, _sent(peer)) for peer, chunk in enumerate(chunks)]
    if operation == "all_gather":
        return Collective(partial(torchapi.all_gather, whole, own), mine, all_ranks)
    if operation == "gather":
        return Collective(partial(dist.gather, own, chunks or None, _ROOT), mine, all_ranks)
    if operation == "scatter":
        return Collective(partial(dist.scatter, own, chunks or None, _ROOT), all_ranks, mine)
    call = partial(torchapi.reduce_scatter, own, whole, None)
    return Collective(call, [(whole, _addend(me, ranks))], [(own, _total(me * share))])


def _move(moves: list[dist.P2POp]) -> None:
    for request in dist.batch_isend_irecv(moves):
        request.wait()


@cache
def _sent(source: int, target: int = 0) -> list[int]:
    return [1 + (7 * index + 13 * source + 31 * target) % _PERIOD for index in range(_PERIOD)]


@cache
def _addend(rank: int, ranks: int) -> list[int]:
    """Two ranks add to each element, so that the sum stays small however many ranks there are."""
    return [(1 + index % 3) * ((index - rank) % ranks < 2) for index in range(3 * ranks)]


def _total(first: int) -> list[int]:
    return [2 * (1 + (first + index) % 3) for index in range(3)]


def _periods(tensor: torch.Tensor, values: list[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """Split a tensor into whole periods (as rows) and the rest, each with values that broadcast over it."""
    period = torch.tensor(values, dtype=tensor.dtype, device=tensor.device)
    rows, rest = divmod(len(tensor), len(period))
    return [
        (tensor[: len(tensor) - rest].view(rows, len(period)), period),
        (tensor[len(tensor) - rest :].view(1, rest), period[:rest]),
    ]
