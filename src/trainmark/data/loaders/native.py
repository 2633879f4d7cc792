"""The native loader: a thread for each stream, and reused buffers."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue

from trainmark.data.feed import Batch, Feed
from trainmark.data.loaders.base import Loader


class Native(Loader):
    def __init__(self, feed: Feed) -> None:
        super().__init__(feed)
        self._buffers = [feed.reading_memory() for _ in range(feed.streams)]

    def batches(self, epoch: int) -> Iterator[Batch]:
        feed, depth = self.feed, self.feed.workload.reader_depth
        if not feed.workload.reader.read_threads:
            return feed.stream(epoch, 0, buffers=1, memory=self._buffers[0])
        streams = [
            feed.stream(epoch, index, depth + 1, memory=each) for index, each in enumerate(self._buffers)
        ]
        return prefetch_in_threads(streams, depth)


def prefetch_in_threads(
    streams: Sequence[Iterator[Batch]], depth: int, while_waiting: Callable[[], None] = lambda: None
) -> Iterator[Batch]:
    """Read each stream on a thread, at most `depth` batches ahead, and yield their batches round-robin."""
    prefetchers = deque(_Prefetcher(stream, depth) for stream in streams)
    while prefetchers:
        prefetcher = prefetchers.popleft()
        prefetcher.free_slots.put(None)  # now, so that its reader need not wait for this thread to wake
        if isinstance(batch := prefetcher.take(while_waiting), BaseException):
            raise batch
        if batch is not None:
            prefetchers.append(prefetcher)
            yield batch


class _Prefetcher:
    """Reads one stream ahead. Its thread is a daemon, since a rank that stops early is killed anyway."""

    def __init__(self, stream: Iterator[Batch], depth: int) -> None:
        self._ready: SimpleQueue[Batch | BaseException | None] = SimpleQueue()
        self.free_slots: SimpleQueue[None] = SimpleQueue()
        threading.Thread(target=self._read, args=(stream, depth), daemon=True).start()

    def take(self, while_waiting: Callable[[], None]) -> Batch | BaseException | None:
        while True:
            try:
                return self._ready.get(timeout=1)
            except Empty:
                while_waiting()

    def _read(self, stream: Iterator[Batch], depth: int) -> None:
        try:
            for count, batch in enumerate(stream, start=1):
                self._ready.put(batch)
                if count >= depth:
                    self.free_slots.get()
            self._ready.put(None)
        except BaseException as error:
            self._ready.put(error)
