"""Turn the signals that end a command into one KeyboardInterrupt."""

import contextlib
import signal
from collections.abc import Iterator

from trainmark.core.jobs import ENDING_SIGNALS


@contextlib.contextmanager
def interruptions() -> Iterator[list[int]]:
    """The first signal interrupts the run. Later ones are ignored, so that saving and cleaning up finish."""
    received: list[int] = []

    def interrupt(number: int, _frame: object) -> None:
        received.append(number)
        if len(received) == 1:
            raise KeyboardInterrupt

    before = {number: signal.getsignal(number) for number in ENDING_SIGNALS}
    for number in ENDING_SIGNALS:
        if number != signal.SIGHUP or before[number] != signal.SIG_IGN:  # as under nohup
            signal.signal(number, interrupt)
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if received else handler)
