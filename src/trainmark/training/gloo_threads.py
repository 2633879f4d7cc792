"""Keep Gloo's threads from aborting a process that exits.

Such a thread frees a collective after its caller has gone on, and needs the GIL for that. If Python is
shutting down by then, the process ends with "terminate called without an active exception".
`destroy_process_group` does not stop the threads while a model still refers to the group. They are found
by name in Linux's /proc; elsewhere nothing is awaited.
"""

import contextlib
import time
from pathlib import Path

_LONGEST_S = 5.0


def wait_until_idle() -> None:
    """Reading a thread's state releases the GIL, so one that waits for the GIL shows as running."""
    deadline = time.monotonic() + _LONGEST_S
    while _is_any_running() and time.monotonic() < deadline:
        time.sleep(0.001)


def _is_any_running() -> bool:
    for status in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            if b"(pt_gloo_runloop) R" in status.read_bytes():
                return True
    return False
