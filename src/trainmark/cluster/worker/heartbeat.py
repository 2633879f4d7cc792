"""A rank's heartbeat: proof that the process runs, and a sign of whether its work moves."""

import os
import select
import signal
import sys
import threading
import time
import traceback
from dataclasses import replace
from types import FrameType

import psutil

from trainmark.cluster.channel import Channel, Heartbeat

_INTERVAL_S = 0.25
_MAX_BEATS_PER_S = 1024

_WAITING_FILES = (
    "torch/distributed/",
    "torch/nn/parallel/",
    "torch/autograd/graph.py",
    "torch/cuda/",
    "cluster/worker/barrier.py",
)
_STACK_FRAMES = 12


def interval_for(ranks: int, timeout_s: float) -> float:
    """Between a rank's heartbeats. In a large job they are rarer, so that the supervisor keeps up."""
    return max(_INTERVAL_S, min(ranks / _MAX_BEATS_PER_S, timeout_s / 8))


class HeartbeatSender:
    """Sends heartbeats from a thread, and ends the rank when the supervisor lets go of it."""

    def __init__(self, channel: Channel, interval_s: float) -> None:
        self.state = Heartbeat()
        self.cpu_is_progress = True
        """Otherwise only an update is, so that a loop that never ends is noticed."""
        self.patient_until = 0.0
        """Up to this time, the work counts as moving though nothing shows it."""
        self._channel, self._interval_s = channel, interval_s
        self._lock = threading.Lock()
        self._main = threading.get_ident()
        self._main_clock = (
            time.pthread_getcpuclockid(self._main)
            if hasattr(time, "pthread_getcpuclockid")
            else time.CLOCK_PROCESS_CPUTIME_ID
        )
        self._updates = 0
        self._activity = 0
        self._thread = threading.Thread(target=self._run, name="trainmark-heartbeat", daemon=True)
        self._thread.start()

    def update(self, state: Heartbeat) -> None:
        self.state = state
        self.tick()

    def tick(self) -> None:
        self._updates += 1

    def send(self, message: object) -> None:
        with self._lock:
            self._channel.send(message)

    def beat(self) -> None:
        with self._lock:  # held from reading the state, so that an older one cannot overtake a newer
            frame = sys._current_frames()[self._main]
            activity = self._updates + (self._cpu_ns() if self.cpu_is_progress else 0)
            activity += time.monotonic_ns() * (time.monotonic() < self.patient_until)
            stack = _stack(frame, _STACK_FRAMES if activity == self._activity else 1)
            self._activity = activity
            waiting = any(part in frame.f_code.co_filename for part in _WAITING_FILES)
            self._channel.send(
                replace(self.state, updates=self._updates, activity=activity, waiting=waiting, stack=stack)
            )

    def join(self) -> None:
        self._thread.join()

    def _cpu_ns(self) -> int:
        """Of Python's threads only: Gloo's own wake up all the time, also in a rank that is stuck."""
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
            while not poller.poll(1000 * (_INTERVAL_S if self.state.limit_s else self._interval_s)):
                self.beat()
        finally:
            os.killpg(0, signal.SIGKILL)


def _stack(frame: FrameType, limit: int) -> str:
    """Like a traceback, without the source lines, which would cost a rank file reads."""
    frames = list(traceback.walk_stack(frame))[:limit]
    return "".join(
        f'  File "{each.f_code.co_filename}", line {line}, in {each.f_code.co_name}\n'
        for each, line in reversed(frames)
        if "trainmark/cluster/" not in each.f_code.co_filename
    )
