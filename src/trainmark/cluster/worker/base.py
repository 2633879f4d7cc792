"""The part of a rank's interface that needs no torch."""

import contextlib
import os
import time
from collections.abc import Iterator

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
        """Return the time on the supervisor's monotonic clock, so that all hosts' times can be compared."""
        return time.monotonic() + self.placement.clock_offset_s

    def progress(self, phase: str, done: float | None = None) -> None:
        """Say what this rank is doing, such as `"timing steps"`, and what share of its work is done."""
        before = self._sender.state
        self._sender.update(phase=phase, done=before.done if done is None else done)
        if phase != before.phase:  # at once, so that a death is reported with the right phase
            self._sender.send_heartbeat()

    def tick(self) -> None:
        """Signal progress. A rank that calls neither this nor `progress` within the timeout is stuck."""
        self._sender.tick()

    @contextlib.contextmanager
    def extend_timeout(self, seconds: float) -> Iterator[None]:
        """Allow the block, which cannot tick, to take this much longer than the timeout."""
        self._sender.assume_progress_until = self._sender.awake_s + seconds
        try:
            yield
        finally:
            self._sender.assume_progress_until = 0.0
            self.tick()

    @contextlib.contextmanager
    def parked(self) -> Iterator[None]:
        """Allow this rank to be idle in the block for as long as another rank makes progress."""
        self._sender.update(idle=True)
        yield
        self._sender.update(idle=False)

    def report(self, value: object) -> None:
        """Send the supervisor a partial result now, so that it survives a later failure."""
        self._sender.send(Reported(value))

    def barrier(self) -> None:
        """Wait for the peers, if there is a group."""

    def idle_barrier(self) -> None:
        """Like `barrier`, but the wait may be longer than the timeout."""
