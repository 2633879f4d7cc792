"""How long a thread has waited for a core, which tells a busy host from slow work."""

import threading
from pathlib import Path


class CoreWait:
    """Counts the time from its creation in which this thread was ready to run and had no core."""

    def __init__(self) -> None:
        self._thread, self._start_s = threading.get_ident(), _waited_s()

    def read_s(self) -> float | None:
        """Return None where the kernel does not count that time, or on another thread."""
        if self._thread != threading.get_ident() or self._start_s is None or (now_s := _waited_s()) is None:
            return None
        return now_s - self._start_s


def _waited_s() -> float | None:
    try:
        _, waited_ns, turns = map(int, Path("/proc/thread-self/schedstat").read_bytes().split())
    except OSError:
        return None
    return waited_ns / 1e9 if turns else None
