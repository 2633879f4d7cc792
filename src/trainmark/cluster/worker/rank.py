"""What a benchmark's function is given on each rank."""

import functools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

import numpy.random
import torch
import torch.distributed as dist

from trainmark.cluster.host import facts
from trainmark.cluster.task import Placement, Task
from trainmark.cluster.worker.barrier import Barrier
from trainmark.cluster.worker.base import Worker
from trainmark.cluster.worker.heartbeat import HeartbeatSender
from trainmark.core.fields import LONGEST_TIME_S
from trainmark.training.devices import synchronize

# The supervisor should be first to notice a stall, since it can tell the culprit from those who wait for it.
_COLLECTIVE_GRACE_S = 30


class Rank(Worker):
    """One process of a job, whose process group is ready.

    Plug-ins may use `index`, `world_size`, `device`, `progress` and `time`.
    """

    def __init__(
        self,
        device: torch.device,
        store: dist.Store,
        sender: HeartbeatSender,
        placement: Placement,
        timeout: timedelta,
    ) -> None:
        super().__init__(sender, placement)
        self.device = device
        self.store = store
        self._timeout = timeout

    def barrier(self) -> None:
        self._barrier.wait()

    def count_cpu_as_progress(self) -> None:
        """For code that knows nothing of ticks."""
        self._sender.cpu_is_progress = True

    def time(self, work: Callable[[], object], *, repeat: int, warmup: int = 0) -> list[float]:
        """Seconds for each of `repeat` calls, with the device idle at both ends of each.

        The times add up to the whole span, as each call begins where the last ended.
        """
        synchronize(self.device)
        marks = [time.perf_counter()]
        for _ in range(warmup + repeat):
            self.tick()
            work()
            synchronize(self.device)
            marks.append(time.perf_counter())
        return [end - start for start, end in zip(marks[warmup:], marks[warmup + 1 :], strict=False)]

    def expect_heartbeats(self, within_s: float) -> None:
        """Have the supervisor take this rank for hung after this long without a heartbeat."""
        self._sender.update(replace(self._sender.state, limit_s=within_s))
        self._sender.beat()

    def subgroup(self, size: int) -> dist.ProcessGroup | None:
        """The group of the first `size` ranks, or None on the others. Every rank must call it."""
        if size == self.world_size:
            return dist.group.WORLD
        group = dist.new_group(list(range(size)), timeout=self._timeout)
        return group if self.index < size else None

    def idle_barrier(self) -> None:
        """Wait, off the device and the CPU, until every rank has come here, however long their work takes."""
        with self.parked():
            dist.barrier(self._parking)

    @functools.cached_property
    def _barrier(self) -> Barrier:
        return Barrier(self.index, self.world_size, self.placement.address, self.store.set, self.store.get)

    @functools.cached_property
    def _parking(self) -> dist.ProcessGroup:
        # The supervisor holds the deadline for this wait: it watches the ranks that are working.
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timedelta(seconds=LONGEST_TIME_S))
        return group


def own_gpu() -> torch.device:
    """A launcher may show a rank all of its host's GPUs, or only its own."""
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def join(task: Task, sender: HeartbeatSender) -> Rank:
    numpy.random.seed()  # or every rank would draw what the fork server would
    torch.default_generator.seed()
    index, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    facts.allow_open_files(world_size)
    timeout = timedelta(seconds=task.timeout_s + _COLLECTIVE_GRACE_S)
    device = own_gpu() if task.cuda else torch.device("cpu")
    if task.cuda:
        torch.cuda.set_device(device)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if task.cuda else "gloo",
        store=dist.PrefixStore("trainmark/group", store),
        rank=index,
        world_size=world_size,
        timeout=timeout,
    )
    # NCCL connects on first use, which belongs to joining and not to the first step.
    joined = torch.ones(1, device=device)
    dist.all_reduce(joined)
    joined.item()
    return Rank(device, dist.PrefixStore("trainmark/rank", store), sender, task.placement, timeout)
