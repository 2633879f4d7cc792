"""A rank's side of failure detection: a thread that sends heartbeats over the rank's own socket.

One goes out every 0.25 s (see `interval_for`) and at each change of phase, even while the main thread is
blocked. They stop if the process is stopped, or if native code holds the GIL: the rank is then frozen.

A rank whose `Heartbeat.activity` stops changing is stuck. It changes with each `tick` or `progress`, and
during `extend_timeout`. In code that cannot tick (start-up, pickling the value, the function of `launch`)
it also changes when a Python thread uses the CPU. `Heartbeat.in_collective` marks a rank that is waiting
for its peers: it is true while the main thread's innermost Python frame is in one of `_WAITING_FILES`.
"""

import os
import select
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from types import FrameType
from typing import Any

import psutil

from trainmark.cluster.channel import Channel, Heartbeat

_INTERVAL_S = 0.25
_MAX_JOB_HEARTBEATS_PER_S = 1024
_WAITING_FILES = (
    "torch/distributed/",
    "torch/nn/parallel/",
    "torch/autograd/graph.py",
    "torch/cuda/",
    "trainmark/cluster/worker/barrier.py",
)
_STACK_FRAMES = 12


def interval_for(ranks: int, timeout_s: float) -> float:
    """Return the time between heartbeats. It is longer in a large job, so that the supervisor keeps up."""
    return max(_INTERVAL_S, min(ranks / _MAX_JOB_HEARTBEATS_PER_S, timeout_s / 8))


class HeartbeatSender:
    """Sends heartbeats from a thread, and kills the rank when the supervisor closes the channel."""

    def __init__(self, channel: Channel, interval_s: float) -> None:
        self.state = Heartbeat()
        self.cpu_is_progress = True
        """If this is false only ticks count as progress, so that an endless loop is detected."""
        self.assume_progress_until = 0.0
        self._channel, self._interval_s = channel, interval_s
        self._lock = threading.Lock()
        self._main = threading.get_ident()
        self._main_clock = (
            time.pthread_getcpuclockid(self._main)
            if hasattr(time, "pthread_getcpuclockid")
            else time.CLOCK_PROCESS_CPUTIME_ID
        )
        self._ticks = self._activity = 0
        self._thread = threading.Thread(target=self._run, name="trainmark-heartbeat", daemon=True)
        self._thread.start()

    def update(self, **changes: Any) -> None:
        self.state = replace(self.state, **changes)
        self.tick()

    def tick(self) -> None:
        self._ticks += 1

    def send(self, message: object) -> None:
        with self._lock:
            self._channel.send(message)

    def send_heartbeat(self) -> None:
        with self._lock:  # held while the state is read too, so that an older state cannot overtake a newer
            frame = sys._current_frames()[self._main]
            activity = self._ticks + (self._cpu_ns() if self.cpu_is_progress else 0)
            if time.monotonic() < self.assume_progress_until:
                activity += time.monotonic_ns()
            stack = _format_stack(frame, _STACK_FRAMES if activity == self._activity else 1)
            self._activity = activity
            waiting = any(part in frame.f_code.co_filename for part in _WAITING_FILES)
            self._channel.send(
                replace(self.state, ticks=self._ticks, activity=activity, in_collective=waiting, stack=stack)
            )

    def join(self) -> None:
        self._thread.join()

    def _cpu_ns(self) -> int:
        """Return the CPU time of Python's threads. Gloo's threads wake up all the time, even when stuck."""
        main_ns = time.clock_gettime_ns(self._main_clock)
        others = {each.native_id for each in threading.enumerate() if each.ident != self._main}
        if not (others := others - {self._thread.native_id}):
            return main_ns
        threads = [each for each in psutil.Process().threads() if each.id in others]
        return main_ns + round(1e9 * sum(each.user_time + each.system_time for each in threads))

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        try:
            # Nothing follows the task on this channel, so it turns readable only by closing.
            while not poller.poll(1000 * (_INTERVAL_S if self.state.timeout_s else self._interval_s)):
                self.send_heartbeat()
        finally:
            os.killpg(0, signal.SIGKILL)


def _format_stack(frame: FrameType, limit: int) -> str:
    """Format the stack like a traceback, but without source lines, which would need file reads."""
    frames = list(traceback.walk_stack(frame))[:limit]
    return "".join(
        f'  File "{each.f_code.co_filename}", line {line}, in {each.f_code.co_name}\n'
        for each, line in reversed(frames)
        if "trainmark/cluster/" not in each.f_code.co_filename
    )
