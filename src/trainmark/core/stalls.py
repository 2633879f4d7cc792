"""A deadline for the file work of the supervisor, which no heartbeat watches.

A call into a file system that has stalled cannot be interrupted, not even by a signal. So the work runs on a
daemon thread, which is left behind if it makes no progress.
"""

import contextvars
import errno
import functools
import io
import itertools
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from trainmark.core.errors import UsageError
from trainmark.core.units import ceil_div, format_bytes, format_seconds

T = TypeVar("T")
U = TypeVar("U")
P = ParamSpec("P")

DEFAULT_S = 20.0
"""The deadline where no `timeout` is known: for files of settings, and for saved runs."""
SHORTEST_S = 5.0
"""No deadline is shorter, since a busy disk can take seconds for one call."""

_POLL_S = 0.25
_READ_BYTES = 256 << 10


class StalledError(TimeoutError):
    """An OSError, so that it is reported wherever another failure of the file system would be."""


@dataclass
class _Call:
    outcome: Future[Any]
    silent_s: float = 0.0
    is_abandoned: bool = False


_CURRENT: contextvars.ContextVar[_Call | None] = contextvars.ContextVar("call", default=None)


class Deadline:
    """Runs the work on one file or folder, a call at a time.

    While a call that has timed out still hangs, later ones fail at once. A run's clean-up therefore does not
    wait all over again, and a late write cannot overtake a newer one.
    """

    def __init__(self, where: object, timeout_s: float | None = None) -> None:
        self._where, self._timeout_s = where, max(timeout_s or DEFAULT_S, SHORTEST_S)
        self._last: _Call | None = None

    def __reduce__(self) -> tuple[type["Deadline"], tuple[object, float]]:
        return Deadline, (self._where, self._timeout_s)

    def run(self, work: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Return what `work` returns. Raise StalledError if it neither ends nor calls `tick` in time."""
        if self._last:
            self._wait(self._last)
        outcome: Future[T] = Future()
        call = _Call(outcome)
        context = contextvars.copy_context()
        context.run(_CURRENT.set, call)
        try:
            _start(context, outcome, functools.partial(work, *args, **kwargs))
            self._last = call
            self._wait(call)
        finally:
            call.is_abandoned = True
        return outcome.result()

    def _wait(self, call: _Call) -> None:
        # Polls are counted, and not the clock's time, so that a suspended job is not taken for a stall.
        while not call.outcome.done():
            if call.silent_s >= self._timeout_s:
                waited = format_seconds(self._timeout_s)
                raise StalledError(errno.ETIMEDOUT, f"{self._where} has not answered for {waited}")
            wait([call.outcome], _POLL_S)
            call.silent_s += _POLL_S
            tick()  # this wait may be part of other work, and has a deadline of its own


def tick() -> None:
    """Report progress from within long work. If nobody waits for that work any more, this ends it."""
    if call := _CURRENT.get():
        if call.is_abandoned:
            raise StalledError(errno.ECANCELED, "the work was given up")
        call.silent_s = 0.0


def ticking(items: Iterable[T]) -> Iterator[T]:
    for item in items:
        tick()
        yield item


def in_threads(work: Callable[[T], U], items: Iterable[T], threads: int) -> Iterator[U]:
    """Map `work` over the items, side by side. A ThreadPoolExecutor would wait for a stall at exit."""

    def do(share: list[T]) -> list[U]:
        return [work(item) for item in ticking(share)]

    items = iter(items)
    while batch := list(itertools.islice(items, 64 * threads)):
        size = ceil_div(len(batch), threads)
        shares = [batch[start : start + size] for start in range(0, len(batch), size)]
        outcomes: list[Future[list[U]]] = [Future() for _ in shares]
        for outcome, share in zip(outcomes, shares, strict=True):
            _start(contextvars.copy_context(), outcome, functools.partial(do, share))
        wait(outcomes)
        for outcome in outcomes:
            yield from outcome.result()


def open_to_read(path: Path, *, may_be_pipe: bool = False) -> io.BufferedReader:
    """Open a file whose every read has the default deadline. A pipe is only for a path that a user names."""
    return io.BufferedReader(_Watched(path, may_be_pipe), _READ_BYTES)


def read_within(path: Path, most_bytes: int, kind: str) -> bytes:
    """Read a file or a pipe that a user names, and refuse one that is over the limit for its `kind`."""
    try:
        with open_to_read(Path(os.path.expanduser(path)), may_be_pipe=True) as file:
            data = file.read(most_bytes + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > most_bytes:
        raise UsageError(f"{path} is over {format_bytes(most_bytes)}, the limit for {kind}")
    return data


def is_folder(path: Path) -> bool:
    return Deadline("it").run(os.path.isdir, path)


class _Watched(io.RawIOBase):
    def __init__(self, path: Path, may_be_pipe: bool) -> None:
        self._deadline, self._file = Deadline("it"), None
        if not (may_be_pipe or stat.S_ISREG(self._deadline.run(path.stat).st_mode)):
            raise OSError(errno.EINVAL, "it is not a regular file")
        self._file = self._deadline.run(io.FileIO, path)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._file is not None and self._file.seekable()

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        assert self._file
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any, /) -> int:
        assert self._file
        data = self._deadline.run(self._file.read, len(buffer))  # a late read must not fill a freed buffer
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self.read(_READ_BYTES), b""))

    def close(self) -> None:
        super().close()
        if self._file:
            self._deadline.run(self._file.close)


def _start(context: contextvars.Context, outcome: Future[T], work: Callable[[], T]) -> None:
    def settle() -> None:
        try:
            outcome.set_result(context.run(work))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=settle, daemon=True).start()
