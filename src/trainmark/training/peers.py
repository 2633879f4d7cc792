"""The ranks that train together, and the few numbers that they tell each other."""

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
    """None for a rank that trains alone."""
    device: torch.device

    @property
    def rank(self) -> int:
        return 0 if self.group is None else self.group.rank()

    @property
    def size(self) -> int:
        return 1 if self.group is None else self.group.size()

    def gather(self, *values: float) -> list[list[float]]:
        """For each value, every rank's, in rank order."""
        table = torch.zeros(len(values), self.size, dtype=torch.float64)
        table[:, self.rank] = torch.tensor(values, dtype=torch.float64)
        rows: list[list[float]] = self._reduced(table.to(self.device), dist.ReduceOp.SUM).tolist()
        return rows

    def largest(self, value: float) -> float:
        values = torch.tensor(value, dtype=torch.float64, device=self.device)
        return float(self._reduced(values, dist.ReduceOp.MAX))

    def align(self) -> None:
        self.largest(0.0)

    def _reduced(self, values: torch.Tensor, operation: dist.ReduceOp.RedOpType) -> torch.Tensor:
        if self.group is not None:
            dist.all_reduce(values, operation, group=self.group)
        synchronize(self.device)  # where a heartbeat can tell that this rank is waiting
        return values


def find_peers(device: torch.device) -> Peers:
    """The default group, which is made here if torchrun started this process and nothing has made it yet."""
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
        atexit.register(_leave)
    return Peers(dist.group.WORLD if dist.is_initialized() else None, device)


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """A name that all ranks agree on and no earlier attempt has used.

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
    while (told := store.add(f"{own}/told", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise RunError(f"only {told + 1} of {size} ranks made a Trainer within {_TIMEOUT}; all must")
        for peer in range(1, size):
            store.set(store.get(f"trainmark/asks/{peer}").decode(), own)
        time.sleep(_POLL_S)
    return own


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
