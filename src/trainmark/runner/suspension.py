"""Noticing that the job was suspended, as by Ctrl-Z or `scontrol suspend`, and what that spoils."""

import threading
import time
from collections.abc import Callable, Mapping

from trainmark.analysis.verdicts import SUSPENDED
from trainmark.core.result import Check
from trainmark.core.units import format_seconds, name_all

_POLL_S = 0.1
_SHORTEST_S = 1.0
_IDLE_SHARE = 0.05


class SuspensionWatch:
    """Looks at the clock from a thread. No signal would do, since a frozen cgroup gets none."""

    def __init__(self, on_suspension: Callable[[float], None]) -> None:
        self._on_suspension = on_suspension
        self._last = time.monotonic(), time.process_time()
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._watch, name="trainmark-suspension", daemon=True).start()

    def poll(self) -> None:
        """Report a suspension that has just ended, without waiting for the thread to wake."""
        with self._lock:
            now = time.monotonic(), time.process_time()
            gap_s, cpu_s = (new - old for new, old in zip(now, self._last, strict=True))
            self._last = now
            # A thread that holds the GIL leaves a gap too, but it uses CPU time.
            if gap_s > _SHORTEST_S + _POLL_S and cpu_s < _IDLE_SHARE * gap_s:
                self._on_suspension(gap_s)

    def close(self) -> None:
        self._closed.set()

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_S):
            self.poll()


def check(suspended_s: Mapping[str, float]) -> Check:
    """`suspended_s` is the time lost during each benchmark."""
    span = format_seconds(sum(suspended_s.values()))
    return Check(
        name=SUSPENDED.name,
        verdict="inconclusive",
        headline=f"The job was suspended for {span}",
        reason=f"during {name_all(list(suspended_s))}",
        cause=f"The job was suspended for {span} during {name_all(list(suspended_s))}, as by Ctrl-Z or the "
        "scheduler. Its timings include that pause.",
        advice="Run it again without a pause.",
    )


def spoiled(timed: Check) -> Check:
    """A verdict on a value that was measured across a suspension can neither pass nor fail."""
    reason = f"{timed.reason}; the job was suspended".removeprefix("; ")
    return timed.model_copy(
        update={"verdict": "inconclusive", "reason": reason, "cause": None, "advice": None, "headline": None}
    )
