"""The ranks that train together, and small collectives on scalars between them."""

import atexit
import os
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from trainmark.core.errors import RunError
from trainmark.training.devices import synchronize

_TIMEOUT = timedelta(minutes=10)
_POLL_S = 0.01


@dataclass(frozen=True)
class Peers:
    group: dist.ProcessGroup | None
    """This is None for a rank that trains alone."""
    device: torch.device

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def gather(self, *values: float) -> list[list[float]]:
        """All-gather scalars: return, for each argument, the list of all ranks' values in rank order."""
        table = torch.zeros(len(values), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(values, dtype=torch.float64)
        rows: list[list[float]] = self._all_reduce(table.to(self.device), dist.ReduceOp.SUM).tolist()
        return rows

    def largest(self, value: float) -> float:
        values = torch.tensor(value, dtype=torch.float64, device=self.device)
        return float(self._all_reduce(values, dist.ReduceOp.MAX))

    def align(self) -> None:
        self.largest(0.0)

    def _all_reduce(self, values: torch.Tensor, operation: dist.ReduceOp.RedOpType) -> torch.Tensor:
        if self.group is not None:
            dist.all_reduce(values, operation, group=self.group)
        synchronize(self.device)  # a rank that blocks here shows as being in a collective
        return values


def find_peers(device: torch.device) -> Peers:
    """Return the default process group. Under torchrun, initialize it first if nothing else has."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized() and {"RANK", "WORLD_SIZE", "MASTER_ADDR"} <= os.environ.keys():
        store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=dist.PrefixStore(_fresh_prefix(store, rank, size), store),
            rank=rank,
            world_size=size,
            timeout=_TIMEOUT,
        )
        atexit.register(_destroy_group)
    return Peers(dist.group.WORLD if dist.is_initialized() else None, device)


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Agree with all ranks on a key prefix that no earlier attempt has used.

    torchrun's store outlives a restart, with the dead ranks' addresses in it. Its count of restarts cannot
    serve as the name, since each host keeps its own.
    """
    own = f"trainmark/{uuid.uuid4().hex}"
    if rank:
        store.set(f"trainmark/asks/{rank}", own)
        prefix = store.get(own).decode()
        store.add(f"{prefix}/told", 1)
        return prefix
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    while (informed := store.add(f"{own}/told", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise RunError(f"only {informed + 1} of {size} ranks made a Trainer within {_TIMEOUT}; all must")
        for peer in range(1, size):
            store.set(store.get(f"trainmark/asks/{peer}").decode(), own)
        time.sleep(_POLL_S)
    return own


def _destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
