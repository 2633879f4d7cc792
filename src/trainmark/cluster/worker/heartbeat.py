"""A rank's side of failure detection: a thread that sends heartbeats over the rank's own socket.

One goes out every 0.25 s (see `interval_for`) and at each change of phase, even while the main thread is
blocked. They stop if the process is stopped, or if native code holds the GIL: the rank is then frozen.

A rank whose `Heartbeat.activity` stops changing is stuck. It changes with each `tick` or `progress`, and
during `extend_timeout`. In code that cannot tick (start-up, pickling the value, the function of `launch`)
it also changes when a Python thread uses the CPU, unless `waits.py` finds that the thread spins in a wait.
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
from trainmark.cluster.worker.waits import MainThreadWaits, is_in_same_call

_INTERVAL_S = 0.25
_MAX_JOB_HEARTBEATS_PER_S = 1024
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
        self.awake_s = self.assume_progress_until = 0.0
        """A clock that counts the intervals between heartbeats, and so stands still in a suspended job."""
        self.waits = MainThreadWaits()
        self.in_collective: bool | None = None
        """Set while the rank knows whether it waits for its peers, so that `waits` need not guess."""
        self._channel, self._interval_s = channel, interval_s
        self._lock = threading.Lock()
        self._main = threading.get_ident()
        self._main_clock = (
            time.pthread_getcpuclockid(self._main)
            if hasattr(time, "pthread_getcpuclockid")
            else time.CLOCK_PROCESS_CPUTIME_ID
        )
        self._ticks = self._sent_ticks = self._activity = self._work_ns = 0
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
            frame, ticks = sys._current_frames()[self._main], self._ticks
            waiting, in_same_wait = self.waits.look(frame, has_ticked=ticks != self._sent_ticks)
            if self.cpu_is_progress and not in_same_wait:
                self._work_ns = self._cpu_ns()
            activity = ticks + self._work_ns
            if self.awake_s < self.assume_progress_until:
                activity += time.monotonic_ns()
            stack = _format_stack(frame, _STACK_FRAMES if activity == self._activity else 1)
            del frame  # it keeps its callers' tensors alive, which would count in the rank's peak memory
            self._activity, self._sent_ticks = activity, ticks
            waiting = waiting if self.in_collective is None else self.in_collective
            self._channel.send(replace(self.state, activity=activity, in_collective=waiting, stack=stack))

    def join(self) -> None:
        self._thread.join()

    def _cpu_ns(self) -> int:
        """Return the CPU time of Python's threads. Gloo's threads wake up all the time, even when stuck."""
        main_ns = time.clock_gettime_ns(self._main_clock)
        # No variable may hold this thread's own frame. That cycle would keep the others' tensors alive.
        left_out = {self._main, self._thread.ident}
        working = {
            ident
            for ident, frame in sys._current_frames().items()
            if ident not in left_out and not is_in_same_call(frame)
        }
        others = {each.native_id for each in threading.enumerate() if each.ident in working}
        if not others:
            return main_ns
        threads = [each for each in psutil.Process().threads() if each.id in others]
        return main_ns + round(1e9 * sum(each.user_time + each.system_time for each in threads))

    def _run(self) -> None:
        poller = select.poll()
        poller.register(self._channel.socket, select.POLLIN)
        try:
            # Nothing follows the task on this channel, so it turns readable only by closing.
            while not poller.poll(
                1000 * (wait_s := _INTERVAL_S if self.state.timeout_s else self._interval_s)
            ):
                self.awake_s += wait_s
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
