"""The ranks that train together, and small collectives on scalars between them."""

import atexit
import logging
import os
import platform
import time
import uuid
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from trainmark.core.errors import RunError, UsageError, first_line
from trainmark.core.launch_env import trainer_joins, why_trainer_is_alone
from trainmark.core.units import name_ranks
from trainmark.training import gloo_threads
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
    """Return the default process group. If torch's variables are set, initialize it unless that is done."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        if trainer_joins(os.environ):
            _join(device)
        elif warning := why_trainer_is_alone(os.environ):
            logging.getLogger("trainmark").warning(warning)
    atexit.unregister(gloo_threads.wait_until_idle)  # a program may make many Trainers
    atexit.register(gloo_threads.wait_until_idle)
    return Peers(dist.group.WORLD if dist.is_initialized() else None, device)


def _join(device: torch.device) -> None:
    try:
        store, rank, size = next(dist.rendezvous("env://", timeout=_TIMEOUT))
    except dist.DistError as error:
        raise RunError(
            f"the ranks could not meet ({first_line(error)}); give all of them MASTER_ADDR, the address of "
            "rank 0, and a MASTER_PORT that is free there"
        ) from error
    store = dist.PrefixStore(_fresh_prefix(store, rank, size), store)
    if device.type == "cuda":
        _refuse_shared_gpu(store, rank, device)
        os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")  # or Gloo connects every rank with every other
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    atexit.register(_destroy_group)


def _refuse_shared_gpu(store: dist.Store, rank: int, device: torch.device) -> None:
    """Most launchers set no LOCAL_RANK, so `model.cuda()` puts all of a host's ranks on its first GPU."""
    host = os.environ.get("NCCL_HOSTID") or platform.node()
    gpu = f"gpu/{host}/{torch.cuda.get_device_properties(device).uuid}"
    if (first := int(store.compare_set(gpu, "", str(rank)))) != rank:
        raise UsageError(
            f"ranks {first} and {rank} have their models on one GPU, which NCCL refuses; move each model to "
            "the GPU of its local rank, such as SLURM_LOCALID or OMPI_COMM_WORLD_LOCAL_RANK"
        )


def _fresh_prefix(store: dist.Store, rank: int, size: int) -> str:
    """Agree with all ranks on a key prefix that no earlier attempt has used.

    torchrun's store outlives a restart, with the dead ranks' addresses in it. Its count of restarts cannot
    serve as the name, since each host keeps its own. The prefix goes down a binary tree from rank 0.
    """
    prefix = own = f"trainmark/{uuid.uuid4().hex}"
    if rank:
        store.set(f"trainmark/asks/{rank}", own)
        prefix = store.get(own).decode()
        store.add(f"{prefix}/told/{(rank - 1) // 2}", 1)
    children = range(2 * rank + 1, min(2 * rank + 3, size))
    deadline = time.monotonic() + _TIMEOUT.total_seconds()
    while store.add(f"{prefix}/told/{rank}", 0) < len(children):
        if time.monotonic() > deadline:
            raise RunError(f"not all of {name_ranks(children)} made a Trainer within {_TIMEOUT}; all must")
        for child in children:
            store.set(store.get(f"trainmark/asks/{child}").decode(), prefix)
        time.sleep(_POLL_S)
    return prefix


def _destroy_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
