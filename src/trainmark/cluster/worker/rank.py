"""`Rank`, which a benchmark's function gets as its first argument, and joining the process group."""

import functools
import logging
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import IO

import numpy.random
import torch
import torch.distributed as dist

from trainmark.cluster.channel import JOINING
from trainmark.cluster.host import facts
from trainmark.cluster.task import Task
from trainmark.cluster.worker import nccl
from trainmark.cluster.worker.barrier import DisseminationBarrier, TreeBarrier
from trainmark.cluster.worker.base import Worker
from trainmark.cluster.worker.heartbeat import HeartbeatSender
from trainmark.core.fields import LONGEST_TIME_S
from trainmark.training.devices import synchronize
from trainmark.training.torchapi import unfinished_nccl_collectives


class Rank(Worker):
    """One process of a job, whose process group is ready.

    Plug-ins may use `index`, `world_size`, `device`, `progress` and `time`.
    """

    nccl_log: IO[str] | None = None
    """NCCL's log, if the task has asked to capture it."""

    def __init__(self, device: torch.device, store: dist.Store, sender: HeartbeatSender, task: Task) -> None:
        super().__init__(sender, task.placement)
        self.device = device
        self.store = store
        self._timeout = _collective_timeout(task)
        self._grids: dict[tuple[int, int], list[dist.ProcessGroup]] = {}

    def barrier(self) -> None:
        # The sockets of a rank in a GPU job must not grow with the world size.
        (self._tree if self.device.type == "cuda" else self._dissemination).wait()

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

    def largest(self, value: float) -> float:
        """Return the largest of all ranks' values. Every rank must call it."""
        tensor = torch.tensor(value, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return float(tensor)

    def expect_heartbeats(self, within_s: float) -> None:
        """Have the supervisor treat this rank as frozen after this long without a heartbeat."""
        self._sender.update(timeout_s=within_s)
        self._sender.send_heartbeat()

    def expect_turns(self) -> None:
        """Have the supervisor treat this rank as stuck only once no rank makes progress."""
        self._sender.update(takes_turns=True)

    def subgroup(self, size: int) -> dist.ProcessGroup | None:
        """Return the group of the first `size` ranks, or None on the others. Every rank must call it."""
        if size == self.world_size:
            return dist.group.WORLD
        group = self._new_group(range(size))
        return group if self.index < size else None

    def partition(self, lists: Sequence[Sequence[int]]) -> dist.ProcessGroup:
        """Make a group of each list of ranks, and return this rank's. Every rank must call it."""
        group = self.own_group(lists)
        assert group is not None
        return group

    def own_group(self, lists: Sequence[Sequence[int]]) -> dist.ProcessGroup | None:
        """Like `partition`, but the lists need not hold every rank."""
        groups = [(members, self._new_group(members)) for members in lists]
        return next((group for members, group in groups if self.index in members), None)

    def grid(self, size: int, width: int, copies: int = 1) -> list[dist.ProcessGroup]:
        """Put `copies` jobs of `size` ranks in rows of `width`, and return this rank's column and row.

        Every rank must make the first call. Later ones return the same groups, and need no other rank.
        """
        if (size, width) not in self._grids:
            jobs = [range(first, first + size) for first in range(0, copies * size, size)]
            lines = [job[first::width] for job in jobs for first in range(width)]
            lines += [job[first : first + width] for job in jobs for first in range(0, size, width)]
            groups = [(members, self._new_group(members)) for members in lines]
            self._grids[size, width] = [group for members, group in groups if self.index in members]
        return self._grids[size, width]

    def _new_group(self, members: Sequence[int]) -> dist.ProcessGroup:
        self.tick()
        backend = "nccl" if self.device.type == "cuda" else None
        group: dist.ProcessGroup = dist.new_group(list(members), timeout=self._timeout, backend=backend)
        return group

    def idle_barrier(self) -> None:
        """Wait for all ranks, however long their work takes, without using the device or the CPU."""
        with self.parked():
            self._tree.wait()

    def is_past(self, deadline: float) -> bool:
        """Wait as `idle_barrier` does, and give every rank the same answer. `deadline` is a time of `now`."""
        with self.parked():
            return self._tree.wait(lambda: self.now() >= deadline)

    @functools.cached_property
    def _dissemination(self) -> DisseminationBarrier:
        return DisseminationBarrier(self.index, self.world_size, self.placement.address, self.store)

    @functools.cached_property
    def _tree(self) -> TreeBarrier:
        return TreeBarrier(self.index, self.world_size, self.placement.address, self.store)


def own_gpu() -> torch.device:
    """Return this rank's GPU. A launcher may show a rank all of its host's GPUs, or only its own."""
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _collective_timeout(task: Task) -> timedelta:
    """The supervisor must notice a stall first, since it can tell the stuck rank from those that wait for it.

    It sees every stall of a task that ticks. torch's own timeout would then only fire in a suspended job.
    """
    return timedelta(seconds=LONGEST_TIME_S if task.ticks else task.timeout_s + 30)


def join(task: Task, sender: HeartbeatSender) -> Rank:
    def begin(phase: str, *, with_peers: bool) -> None:
        sender.in_collective = with_peers
        sender.update(phase=phase)
        sender.send_heartbeat()

    numpy.random.seed()  # or every rank would inherit the fork server's random state
    torch.default_generator.seed()
    index, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    facts.allow_sockets(world_size)
    timeout, device = _collective_timeout(task), torch.device("cpu")
    nccl_log = nccl.capture_log() if task.captures_nccl_log else None
    if task.cuda:
        begin("initializing its GPU", with_peers=False)
        nccl.connect_gloo_lazily()
        if task.shares_gpus:
            nccl.share_gpu(index)
        torch.cuda.set_device(device := own_gpu())
    joined = torch.ones(1, device=device)
    begin("connecting to the supervisor's store", with_peers=False)
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=timeout)
    if not task.collectives:
        sender.in_collective = None
        return Rank(device, store, sender, task)
    begin(JOINING, with_peers=True)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if task.cuda else "gloo",
        store=dist.PrefixStore("trainmark/group", store),
        rank=index,
        world_size=world_size,
        timeout=timeout,
    )
    sender.tick()
    dist.all_reduce(joined)  # NCCL connects on first use, which belongs to joining and not to the first step
    synchronize(device)
    sender.in_collective = None
    if task.cuda:
        sender.waits.read_unfinished = unfinished_nccl_collectives
    logging.getLogger(__name__).debug("joined the process group on %s, with %s", device, dist.get_backend())
    rank = Rank(device, dist.PrefixStore("trainmark/rank", store), sender, task)
    rank.nccl_log = nccl_log
    return rank
