"""`--verbose`: what trainmark's loggers say goes to standard error and into the run's folder."""

import contextlib
import logging
import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trainmark.core import owned
from trainmark.core.folder import DEBUG_LOG, DEBUG_LOG_START, IS_OURS
from trainmark.core.secrets import hide_assigned, redact_text, secret_values
from trainmark.core.stalls import Deadline
from trainmark.core.version import VERSION


class DebugLog(logging.Handler):
    """Redacts every line. It holds the lines for the file until the run has made its folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._secrets = secret_values(os.environ)
        self._held: list[str] | None = []
        self._file: Path | None = None
        self._deadline = Deadline("it")

    def hide(self, secrets: Sequence[str]) -> None:
        self._secrets = sorted({*self._secrets, *secrets}, key=len, reverse=True)

    def write_to(self, folder: Path, *, append: bool = False) -> None:
        held, self._held, self._file = "".join(self._held or []), None, folder / DEBUG_LOG
        if append:
            self._write(_append, held)
        else:
            self._write(owned.write_text, DEBUG_LOG_START + held, IS_OURS[DEBUG_LOG])

    def emit(self, record: logging.LogRecord) -> None:
        text = redact_text(hide_assigned(self.format(record)), self._secrets)
        line = "".join(each if each.isprintable() or each == "\n" else "?" for each in text) + "\n"
        if self._held is not None:
            self._held.append(line)
        if sys.stderr:
            with contextlib.suppress(OSError):
                sys.stderr.write(line)
        self._write(_append, line)

    def _write(self, write: Callable[..., None], *args: object) -> None:
        """A log that cannot be written must not cost the run, so that is only a warning."""
        if file := self._file:
            try:
                self._deadline.run(write, file, *args)
            except OSError as error:
                self._file = None
                logging.getLogger(__name__).warning("Cannot write %s: %s", file, error.strerror)


def _append(path: Path, text: str) -> None:
    """The file is not kept open, because a process cannot exit while it has one on a stalled FUSE mount."""
    owned.refuse_foreign(path, IS_OURS[DEBUG_LOG])
    with owned.reopen(path) as file:
        file.write(text.encode(errors="backslashreplace"))


@contextlib.contextmanager
def debug_log(verbose: bool) -> Iterator[DebugLog | None]:
    if not verbose:
        yield None
        return
    logger, handler = logging.getLogger("trainmark"), DebugLog()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    logger.debug(
        "trainmark %s, Python %s, process %d on %s",
        VERSION,
        platform.python_version(),
        os.getpid(),
        platform.node(),
    )
    try:
        yield handler
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
        handler.close()
