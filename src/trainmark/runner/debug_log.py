"""`--verbose`: what trainmark's loggers say goes to standard error and into the run's folder."""

import contextlib
import logging
import os
import platform
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TextIO

from trainmark.core.folder import DEBUG_LOG, DEBUG_LOG_START
from trainmark.core.secrets import hide_assigned, redact_text, secret_values
from trainmark.core.version import VERSION


class DebugLog(logging.Handler):
    """Redacts every line. It holds the lines for the file until the run has made its folder."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
        self._secrets = secret_values(os.environ)
        self._held: list[str] | None = []
        self._file: TextIO | None = None

    def hide(self, secrets: Sequence[str]) -> None:
        self._secrets = sorted({*self._secrets, *secrets}, key=len, reverse=True)

    def write_to(self, folder: Path, *, append: bool = False) -> None:
        """A log that cannot be written must not cost the run, so that is only a warning."""
        held, self._held = self._held or [], None
        try:
            self._file = (folder / DEBUG_LOG).open("a" if append else "x", 1, "utf-8", "backslashreplace")
            self._file.writelines(held if append else [DEBUG_LOG_START, *held])
        except OSError as error:
            logging.getLogger(__name__).warning("Cannot write %s: %s", folder / DEBUG_LOG, error.strerror)

    def emit(self, record: logging.LogRecord) -> None:
        text = redact_text(hide_assigned(self.format(record)), self._secrets)
        line = "".join(each if each.isprintable() or each == "\n" else "?" for each in text) + "\n"
        if self._held is not None:
            self._held.append(line)
        for stream in filter(None, (sys.stderr, self._file)):
            with contextlib.suppress(OSError):
                stream.write(line)

    def close(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        super().close()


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
