"""The interface of a queue that keeps many reads in flight, and one made of threads for any store."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from time import perf_counter
from typing import Any, Protocol


class Source(Protocol):
    """A file that is open for reading."""

    @property
    def size(self) -> int: ...

    def read_into(self, offset: int, view: memoryview) -> int:
        """Read into `view` and return the number of bytes read, which is 0 at the end of the file."""

    def close(self) -> None: ...


class Read:
    """A request to fill `view` from `offset` of the file `name`, or as far as the file goes.

    The caller need not know the file's size. A queue sets either `got`, `size` and `seconds`, or `error`.
    """

    __slots__ = ("error", "got", "name", "offset", "owner", "seconds", "size", "view")

    def __init__(self, name: str, offset: int, view: memoryview, owner: Any = None) -> None:
        self.name, self.offset, self.view, self.owner = name, offset, view, owner
        self.error: Exception | None = None
        self.got = 0
        self.size = 0
        """The size of the whole file."""
        self.seconds = 0.0
        """The time from submitting the request to its end, with any opening and retries."""


class ReadQueue(Protocol):
    """One thread makes a queue, uses it and closes it. It never submits more than the queue's depth."""

    retries: int
    """The number of requests that it has retried."""

    def submit(self, read: Read) -> None:
        """Add a request without blocking. It need not start before the next `wait`."""

    def wait(self) -> list[Read]:
        """Block until at least one request has ended, and return all that have, in any order."""

    def close(self) -> None:
        """Give up the requests in flight. The queue keeps a buffer alive while it may still be written to."""


class ThreadQueue:
    """A thread for each request in flight. `make_opener` gives each thread its own way to open files."""

    def __init__(self, make_opener: Callable[[], Callable[[str], Source]]) -> None:
        self._make_opener = make_opener
        self._waiting: SimpleQueue[Read | None] = SimpleQueue()
        self._ended: SimpleQueue[Read] = SimpleQueue()
        self.retries = self._threads = self._in_flight = 0

    def submit(self, read: Read) -> None:
        self._in_flight += 1
        if self._in_flight > self._threads:
            self._threads += 1
            threading.Thread(target=self._work, daemon=True).start()
        self._waiting.put(read)

    def wait(self) -> list[Read]:
        ended = [self._ended.get()]
        while not self._ended.empty():
            ended.append(self._ended.get())
        self._in_flight -= len(ended)
        return ended

    def close(self) -> None:
        for _ in range(self._threads):
            self._waiting.put(None)

    def _work(self) -> None:
        open_file = None
        while read := self._waiting.get():
            try:
                open_file = open_file or self._make_opener()
                start = perf_counter()
                _fill(read, open_file(read.name))
                read.seconds = perf_counter() - start
            except Exception as error:
                read.error = error
            self._ended.put(read)


def _fill(read: Read, source: Source) -> None:
    try:
        read.size = source.size
        wanted = min(len(read.view), read.size - read.offset)
        while read.got < wanted and (more := source.read_into(read.offset + read.got, read.view[read.got :])):
            read.got += more
    finally:
        source.close()
