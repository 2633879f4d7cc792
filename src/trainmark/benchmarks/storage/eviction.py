"""Evict from a host's page cache the files that its ranks are about to read."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from trainmark.cluster.worker.base import Worker
from trainmark.core import stalls
from trainmark.data import pagecache
from trainmark.data.feed import Feed

_THREADS = 4
"""On a network file system, each open is a round trip."""


def before_epoch(worker: Worker, feed: Feed, epoch: int) -> None:
    """Each rank evicts its own files, so the work of a host does not grow with the number of hosts."""
    if feed.workload.reader.odirect and epoch != feed.phase.epochs[0]:  # nothing has been cached since
        return
    phase, order = feed.phase, feed.order(epoch)
    samples = phase.steps * phase.batch_size
    if order.is_scattered and samples > phase.files:  # each rank reads from most of the files
        evict_all(worker, feed)
    else:
        evict(
            worker, feed, sorted({file for file, _ in order.runs(phase.first_position(feed.rank), samples)})
        )


def evict_all(worker: Worker, feed: Feed) -> None:
    """The ranks of a host share the work."""
    evict(worker, feed, range(worker.local_index, feed.phase.files, worker.local_size))


def evict(worker: Worker, feed: Feed, indexes: Iterable[int]) -> None:
    def evict_one(path: Path) -> None:
        pagecache.evict(path, sync=False)
        worker.tick()

    for _ in stalls.in_threads(evict_one, paths_of(feed, indexes, companions=True), _THREADS):
        pass


def paths_of(feed: Feed, indexes: Iterable[int], *, companions: bool) -> Iterator[Path]:
    folder, codec = feed.open_store().folder, feed.open_format()
    assert folder is not None
    for name in map(feed.files.namer(), indexes):
        yield from (folder / each for each in (name, *(codec.companions(name) if companions else ())))
