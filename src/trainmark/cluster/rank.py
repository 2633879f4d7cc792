"""What a benchmark's function is given on each rank."""

import functools
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta

import torch
import torch.distributed as dist

from trainmark.cluster.heartbeat import Pulse
from trainmark.core.fields import LONGEST_TIME_S
from trainmark.training.devices import synchronize


class Rank:
    """One process of a job, whose process group is ready.

    Plug-ins may use `index`, `world_size`, `device`, `progress` and `time`.
    """

    def __init__(self, device: torch.device, store: dist.Store, pulse: Pulse, timeout: timedelta) -> None:
        self.index = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.device = device
        self.store = store
        self._pulse = pulse
        self._timeout = timeout

    def progress(self, phase: str, done: float | None = None) -> None:
        """Say what this rank is doing, such as `"timing steps"`, and what share of its work is done."""
        state = self._pulse.state
        self._pulse.update(replace(state, phase=phase, done=state.done if done is None else done))
        if phase != state.phase:  # at once, so that a death is put down to the right phase
            self._pulse.beat()

    def tick(self) -> None:
        """Show that the work moves on. A rank that does not, here or by `progress`, runs into the timeout."""
        self._pulse.update(self._pulse.state)

    def count_cpu_as_progress(self) -> None:
        """For code that knows nothing of ticks."""
        self._pulse.cpu_is_progress = True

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
        self._pulse.update(replace(self._pulse.state, limit_s=within_s))
        self._pulse.beat()

    def subgroup(self, size: int) -> dist.ProcessGroup | None:
        """The group of the first `size` ranks, or None on the others. Every rank must call it."""
        if size == self.world_size:
            return dist.group.WORLD
        group = dist.new_group(list(range(size)), timeout=self._timeout)
        return group if self.index < size else None

    def park(self) -> None:
        """Wait, off the device and the CPU, until every rank has come here, however long their work takes."""
        self._pulse.update(replace(self._pulse.state, parked=True))
        dist.barrier(self._parking)
        self._pulse.update(replace(self._pulse.state, parked=False))

    @functools.cached_property
    def _parking(self) -> dist.ProcessGroup:
        # The supervisor holds the deadline for this wait: it watches the ranks that are working.
        group: dist.ProcessGroup = dist.new_group(backend="gloo", timeout=timedelta(seconds=LONGEST_TIME_S))
        return group
