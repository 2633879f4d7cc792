"""One process of a job, as far as that needs no torch."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import replace

from trainmark.cluster.channel import Reported
from trainmark.cluster.task import Placement
from trainmark.cluster.worker.heartbeat import HeartbeatSender


class Worker:
    """A rank without a process group: it is alone, or its work does not depend on its peers'."""

    def __init__(self, sender: HeartbeatSender, placement: Placement) -> None:
        self.index = int(os.environ["RANK"])
        self.world_size = int(os.environ["WORLD_SIZE"])
        self.local_index = int(os.environ["LOCAL_RANK"])
        self.local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        self.host_index = int(os.environ["GROUP_RANK"])
        self.placement = placement
        self._sender = sender

    def now(self) -> float:
        """By the supervisor's monotonic clock, so that the times of all hosts can be compared."""
        return time.monotonic() + self.placement.clock_offset_s

    def progress(self, phase: str, done: float | None = None) -> None:
        """Say what this rank is doing, such as `"timing steps"`, and what share of its work is done."""
        state = self._sender.state
        self._sender.update(replace(state, phase=phase, done=state.done if done is None else done))
        if phase != state.phase:  # at once, so that a death is put down to the right phase
            self._sender.beat()

    def tick(self) -> None:
        """Show that the work moves on. A rank that does not, here or by `progress`, runs into the timeout."""
        self._sender.tick()

    @contextlib.contextmanager
    def extend_timeout(self, seconds: float) -> Iterator[None]:
        """For one call that may rightly take this much longer than the timeout."""
        self._sender.patient_until = time.monotonic() + seconds
        try:
            yield
        finally:
            self._sender.patient_until = 0.0
            self.tick()

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """In here this rank may be idle for as long as another works."""
        self._sender.update(replace(self._sender.state, parked=True))
        yield
        self._sender.update(replace(self._sender.state, parked=False))

    def report(self, value: object) -> None:
        """Hand the supervisor a finished piece now, so that it outlasts a later failure."""
        self._sender.send(Reported(value))

    def barrier(self) -> None:
        """Wait for the peers, if there is a group."""

    def idle_barrier(self) -> None:
        """Like `barrier`, for a wait that may rightly be long."""
