"""A deadline for the file work of the supervisor, which no heartbeat watches.

A call into a file system that has stalled cannot be interrupted, not even by a signal. So the work runs on a
daemon thread, which is left behind if it makes no progress.
"""

import contextvars
import errno
import functools
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from trainmark.core.units import format_seconds

T = TypeVar("T")
U = TypeVar("U")
P = ParamSpec("P")

DEFAULT_S = 20.0
"""The deadline where no `timeout` is known: for files of settings, and for saved runs."""

_SHORTEST_S = 5.0
_POLL_S = 0.25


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

    def __init__(self, where: object, timeout_s: float = DEFAULT_S) -> None:
        self._where, self._timeout_s = where, max(timeout_s, _SHORTEST_S)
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
    while shares := list(filter(None, (list(itertools.islice(items, 16)) for _ in range(threads)))):
        outcomes: list[Future[list[U]]] = [Future() for _ in shares]
        for outcome, share in zip(outcomes, shares, strict=True):
            _start(contextvars.copy_context(), outcome, functools.partial(do, share))
        wait(outcomes)
        for outcome in outcomes:
            yield from outcome.result()


def _start(context: contextvars.Context, outcome: Future[T], work: Callable[[], T]) -> None:
    def settle() -> None:
        try:
            outcome.set_result(context.run(work))
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=settle, daemon=True).start()
