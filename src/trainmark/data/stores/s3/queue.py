"""Keep many GETs in flight on one thread, each on a connection of its own."""

import itertools
import math
import select
from time import perf_counter

from trainmark.data.stores.queues import Read
from trainmark.data.stores.s3.client import Client
from trainmark.data.stores.s3.connection import PAUSE, Steps
from trainmark.data.stores.s3.reading import fill_range


class ObjectQueue:
    """A request that pauses before a retry holds up no other."""

    def __init__(self, client: Client) -> None:
        self.retries = 0
        self._client, self._poll = client, select.poll()
        self._new: list[Steps[None]] = []
        self._waiting: dict[int, tuple[Steps[None], float]] = {}
        """Each request and the end of its wait, by its descriptor or, in a pause, by a negative number."""
        self._pause_numbers = itertools.count(-1, -1)
        self._due = math.inf
        """No wait ends before this."""
        self._ended: list[Read] = []

    def submit(self, read: Read) -> None:
        self._new.append(self._serve(read, perf_counter()))

    def wait(self) -> list[Read]:
        for steps in self._new:
            self._advance(steps, None)
        self._new.clear()
        while self._waiting and not self._ended:
            ready = self._poll.poll(max(0.0, self._due - perf_counter()) * 1000)
            now = perf_counter()
            for descriptor, _ in ready:
                self._resume(descriptor, True)
            if now >= self._due:  # only after a poll, so that time outside `wait` causes no timeout
                for number in [number for number, (_, due) in self._waiting.items() if due <= now]:
                    self._resume(number, False)
                self._due = min((due for _, due in self._waiting.values()), default=math.inf)
        ended, self._ended, self.retries = self._ended, [], self._client.retries
        return ended

    def close(self) -> None:
        for steps, _ in self._waiting.values():
            steps.close()
        self._waiting.clear()
        self._new.clear()
        self._client.close()

    def _serve(self, read: Read, submitted: float) -> Steps[None]:
        try:
            key = self._client.prefix + read.name
            read.got, read.size = yield from fill_range(self._client, key, read.offset, read.view)
            read.seconds = perf_counter() - submitted
        except Exception as error:
            read.error = error
        self._ended.append(read)

    def _resume(self, number: int, is_ready: bool) -> None:
        if number >= 0:
            self._poll.unregister(number)
        self._advance(self._waiting.pop(number)[0], is_ready)

    def _advance(self, steps: Steps[None], is_ready: bool | None) -> None:
        try:
            number, events, seconds = next(steps) if is_ready is None else steps.send(is_ready)
        except StopIteration:
            return
        if number == PAUSE:
            number = next(self._pause_numbers)
        else:
            self._poll.register(number, events)
        due = perf_counter() + seconds
        self._waiting[number] = steps, due
        if due < self._due:
            self._due = due
