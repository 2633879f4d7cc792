"""`Rank`, which a benchmark's function gets as its first argument, and joining the process group."""

import functools
import logging
import os
import time
from collections.abc import Callable
from datetime import timedelta

import numpy.random
import torch
import torch.distributed as dist

from trainmark.cluster.host import facts
from trainmark.cluster.task import Task
from trainmark.cluster.worker.barrier import Barrier
from trainmark.cluster.worker.base import Worker
from trainmark.cluster.worker.heartbeat import HeartbeatSender
from trainmark.core.fields import LONGEST_TIME_S
from trainmark.training.devices import synchronize


class Rank(Worker):
    """One process of a job, whose process group is ready.

    Plug-ins may use `index`, `world_size`, `device`, `progress` and `time`.
    """

    def __init__(self, device: torch.device, store: dist.Store, sender: HeartbeatSender, task: Task) -> None:
        super().__init__(sender, task.placement)
        self.device = device
        self.store = store
        self._timeout = _collective_timeout(task)

    def barrier(self) -> None:
        self._barrier.wait()

    def count_cpu_as_progress(self) -> None:
        """Count CPU time as progress from now on, for a user's code, which never calls `tick`."""
        self._sender.cpu_is_progress = True

    def time(self, work: Callable[[], object], *, repeat: int, warmup: int = 0) -> list[float]:
        """Return the seconds that each of `repeat` calls takes, with the device synchronized at both times.

        The times add up to the whole span, as each call begins where the last ended.
        """
        synchronize(self.device)
        times = [time.perf_counter()]
        for _ in range(warmup + repeat):
            self.tick()
            work()
            synchronize(self.device)
            times.append(time.perf_counter())
        return [end - start for start, end in zip(times[warmup:], times[warmup + 1 :], strict=False)]

    def expect_heartbeats(self, within_s: float) -> None:
        """Have the supervisor treat this rank as frozen after this long without a heartbeat."""
        self._sender.update(timeout_s=within_s)
        self._sender.send_heartbeat()

    def subgroup(self, size: int) -> dist.ProcessGroup | None:
        """Return the group of the first `size` ranks, or None on the others. Every rank must call it."""
        if size == self.world_size:
            return dist.group.WORLD
        group = dist.new_group(list(range(size)), timeout=self._timeout)
        return group if self.index < size else None

    def idle_barrier(self) -> None:
        """Wait for all ranks, however long their work takes, without using the device or the CPU."""
        with self.parked():
            dist.barrier(self._idle_group)

    @functools.cached_property
    def _barrier(self) -> Barrier:
        return Barrier(self.index, self.world_size, self.placement.address, self.store)

    @functools.cached_property
    def _idle_group(self) -> dist.ProcessGroup:
        # This group needs no timeout, since the supervisor checks the ranks that are still working.
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timedelta(seconds=LONGEST_TIME_S))
        return group


def own_gpu() -> torch.device:
    """Return this rank's GPU. A launcher may show a rank all of its host's GPUs, or only its own."""
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _collective_timeout(task: Task) -> timedelta:
    # The supervisor must notice a stall first, since it can tell the stuck rank from those that wait for it.
    return timedelta(seconds=task.timeout_s + 30)


def join(task: Task, sender: HeartbeatSender) -> Rank:
    numpy.random.seed()  # or every rank would inherit the fork server's random state
    torch.default_generator.seed()
    index, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    facts.allow_open_files(world_size)
    timeout = _collective_timeout(task)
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
    logging.getLogger(__name__).debug("joined the process group on %s, with %s", device, dist.get_backend())
    return Rank(device, dist.PrefixStore("trainmark/rank", store), sender, task)
