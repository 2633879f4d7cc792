"""Stamp the marks with the host's clock or with CUDA events, and pass them to the ledger in their order.

An event is reached when the GPU has done all that was queued before it. The time between two events is so
what the GPU spent on, or idled for, the code between them. Nothing here waits for the GPU.
"""

from __future__ import annotations

import collections
import threading
import time
from typing import Any, Callable

import torch

from .ledger import Ledger
from .protocol import OTHER

_READ_EVERY = 512


class Timeline:
    def __init__(self) -> None:
        self.ledger = Ledger(time.perf_counter())
        self.stream: Any = None
        """The CUDA stream that trains. With None, the host's clock is used."""
        self._marks: collections.deque[tuple[Callable[[Any], None], object, float, Any]] = collections.deque()
        self._lock = threading.Lock()
        self._read_at = _READ_EVERY
        self._spare: list[Any] = []
        self._last_event: Any = None
        self._last_event_s = 0.0

    def mark(self, method: Callable[[Any], None], detail: object = None) -> None:
        """`method` is the ledger's, and is called with `detail` once the time of this moment is known."""
        event = None
        if self.stream is not None and not torch.cuda.is_current_stream_capturing():
            event = self._spare.pop() if self._spare else torch.cuda.Event(enable_timing=True)
            event.record(self.stream)
        self._marks.append((method, detail, time.perf_counter(), event))
        if len(self._marks) >= self._read_at:
            self.read()

    def read(self) -> None:
        """Only the training thread calls this: no thread may query an event while a graph is captured."""
        may_query = self.stream is not None and not torch.cuda.is_current_stream_capturing()
        if self._lock.acquire(blocking=False):  # a signal's handler or a collection may have interrupted it
            try:
                self._read(may_query)
            finally:
                self._lock.release()
        self._read_at = len(self._marks) + _READ_EVERY

    def read_all(self, within_s: float) -> None:
        deadline = time.perf_counter() + within_s
        self.read()
        while self._marks and time.perf_counter() < deadline:
            time.sleep(0.005)
            self.read()

    def column(self) -> int | None:
        """Where the time goes now, unless that depends on events that are still to be read."""
        with self._lock:
            self._read(may_query=False)
            return None if self._marks else self.ledger.column

    def take(self) -> tuple[list[list[list[float]]], list[list[float]]]:
        """Remove and return the finished steps, and return the rows from there until now."""
        with self._lock:
            self._read(may_query=False)
            ledger = self.ledger
            steps = [ledger.steps.popleft() for _ in range(len(ledger.steps))]
            return steps, ledger.unfinished(
                time.perf_counter() - ledger.now, OTHER if self._marks else ledger.column
            )

    def _read(self, may_query: bool) -> None:
        ledger, marks = self.ledger, self._marks
        while marks:
            method, detail, at_s, event = marks[0]
            if event is not None:
                if not (may_query and event.query()):
                    return
                if self._last_event is not None:
                    at_s = self._last_event_s + self._last_event.elapsed_time(event) / 1e3
                    self._spare.append(self._last_event)
                self._last_event, self._last_event_s = event, at_s
            marks.popleft()
            ledger.advance(at_s)
            method(detail)
