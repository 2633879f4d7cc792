"""Carry a rank's log records to the supervisor. Ranks do this only if `Task.debug_log` is set."""

import contextlib
import logging
import os
import time
from collections.abc import Callable

from trainmark.cluster.channel import Channel, Logged


def forward(send: Callable[[Logged], None], clock_offset_s: float) -> None:
    """In a rank, send all records of the "trainmark" loggers to the supervisor instead of showing them."""

    class Forwarder(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            try:
                at = time.monotonic() + clock_offset_s
                send(Logged(at, record.name, record.levelno, self.format(record)))
            except Exception:  # as in any handler, a bad record must not end the program
                self.handleError(record)

    def configure(handlers: list[logging.Handler], level: int) -> None:
        logger = logging.getLogger("trainmark")
        logger.handlers, logger.propagate = handlers, not handlers
        logger.setLevel(level)

    configure([Forwarder()], logging.DEBUG)
    # A loader's worker must not write to the rank's channel, so it shows its own warnings.
    os.register_at_fork(after_in_child=lambda: configure([], logging.NOTSET))


def emit(rank: int, logged: Logged) -> None:
    """In the supervisor, log a rank's record with the time at which the rank made it."""
    if (logger := logging.getLogger(logged.logger)).isEnabledFor(logged.level):
        record = logger.makeRecord(logger.name, logged.level, "", 0, "rank %d: %s", (rank, logged.text), None)
        record.created -= time.monotonic() - logged.at
        record.msecs = record.created % 1 * 1000
        logger.handle(record)


def drain(rank: int, channel: Channel) -> None:
    """Log the records that a reaped rank left unread. An error here must not hide the job's own."""
    with contextlib.suppress(Exception):
        channel.socket.setblocking(False)
        while True:  # until the channel raises EOFError
            if isinstance(message := channel.receive(), Logged):
                emit(rank, message)
