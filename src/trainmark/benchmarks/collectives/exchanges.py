"""Each collective as a call on a rank's buffers, with what must be in them before and after."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist

from trainmark.core.messages import shares
from trainmark.core.units import TORCH_NAMES, WIDTHS
from trainmark.training import torchapi

_DTYPES = {name: getattr(torch, theirs) for name, theirs in TORCH_NAMES.items()}
_ROOT = 0
_PERIOD = 113

_Part = tuple[torch.Tensor, list[int]]
"""A stretch of a buffer, and the values that repeat along it. Every data type holds them exactly."""


@dataclass(frozen=True)
class Exchange:
    call: Callable[[], object]
    inputs: list[_Part]
    outputs: list[_Part]

    def count_wrong(self) -> int:
        """Makes one call on known values, and then clears them, so that repeated sums cannot overflow."""
        for tensor, _ in self.outputs:
            tensor.zero_()
        for part in self.inputs:
            for stretch, values in _stretches(*part):
                stretch.copy_(values)
        self.call()
        wrong = sum(
            int((got != values).count_nonzero()) for part in self.outputs for got, values in _stretches(*part)
        )
        for tensor, _ in self.inputs:
            tensor.zero_()
        return wrong


def exchange(operation: str, size_bytes: int, datatype: str, device: torch.device) -> Exchange:
    me, ranks = dist.get_rank(), dist.get_world_size()
    count = size_bytes // WIDTHS[datatype]
    share, everyone, is_root = count // shares(operation, ranks), range(ranks), me == _ROOT
    new = partial(torch.zeros, dtype=_DTYPES[datatype], device=device)
    if operation == "barrier":
        return Exchange(
            partial(dist.barrier, device_ids=[device.index] if device.type == "cuda" else None), [], []
        )
    whole = new(count if is_root or operation not in ("gather", "scatter") else 0)
    if operation == "all_reduce":
        return Exchange(partial(dist.all_reduce, whole), [(whole, _addend(me, ranks))], [(whole, _total(0))])
    if operation == "reduce":
        return Exchange(
            partial(dist.reduce, whole, _ROOT), [(whole, _addend(me, ranks))], [(whole, _total(0))] * is_root
        )
    if operation == "broadcast":
        part = whole, _sent(_ROOT)
        return Exchange(partial(dist.broadcast, whole, _ROOT), [part] * is_root, [part])
    if operation == "send_recv":
        ahead, behind, received = (me + 1) % ranks, (me - 1) % ranks, new(count)
        moves = [dist.P2POp(dist.isend, whole, ahead), dist.P2POp(dist.irecv, received, behind)]
        return Exchange(partial(_move, moves), [(whole, _sent(me))], [(received, _sent(behind))])
    if operation.startswith("all_to_all"):
        sizes = [share * (1 if operation == "all_to_all" else (me + peer) % ranks + 1) for peer in everyone]
        received = new(count)
        return Exchange(
            partial(dist.all_to_all_single, received, whole, sizes, sizes),
            [(piece, _sent(me, peer)) for peer, piece in enumerate(whole.split(sizes))],
            [(piece, _sent(peer, me)) for peer, piece in enumerate(received.split(sizes))],
        )
    own, pieces = new(share), list(whole.split(share)) if len(whole) else []
    mine, all_ranks = [(own, _sent(me))], [(piece, _sent(peer)) for peer, piece in enumerate(pieces)]
    if operation == "all_gather":
        return Exchange(partial(torchapi.all_gather, whole, own), mine, all_ranks)
    if operation == "gather":
        return Exchange(partial(dist.gather, own, pieces or None, _ROOT), mine, all_ranks)
    if operation == "scatter":
        return Exchange(partial(dist.scatter, own, pieces or None, _ROOT), all_ranks, mine)
    call = partial(torchapi.reduce_scatter, own, whole, None)
    return Exchange(call, [(whole, _addend(me, ranks))], [(own, _total(me * share))])


def _move(moves: list[dist.P2POp]) -> None:
    for request in dist.batch_isend_irecv(moves):
        request.wait()


def _sent(source: int, target: int = 0) -> list[int]:
    return [1 + (7 * index + 13 * source + 31 * target) % _PERIOD for index in range(_PERIOD)]


def _addend(rank: int, ranks: int) -> list[int]:
    """Two ranks add to each element, so that the sum stays small however many ranks there are."""
    return [(1 + index % 3) * ((index - rank) % ranks < 2) for index in range(3 * ranks)]


def _total(first: int) -> list[int]:
    return [2 * (1 + (first + index) % 3) for index in range(3)]


def _stretches(tensor: torch.Tensor, values: list[int]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """The whole periods as rows, and the rest, each with values that broadcast over it."""
    period = torch.tensor(values, dtype=tensor.dtype, device=tensor.device)
    rows, rest = divmod(len(tensor), len(period))
    return [
        (tensor[: len(tensor) - rest].view(rows, len(period)), period),
        (tensor[len(tensor) - rest :], period[:rest]),
    ]
