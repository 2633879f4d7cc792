"""Tell a storage at its limit from readers that ask too little of it, by reading with a deeper queue.

Slow reads look the same in both cases. So after the epochs all ranks read in turns, at the workload's depth
and at a greater one. These reads are in no metric.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

from trainmark.benchmarks.storage import eviction
from trainmark.benchmarks.storage.bottleneck import DeeperQueue, PhaseEvidence
from trainmark.cluster.worker.base import Worker
from trainmark.data import pagecache
from trainmark.data.feed import Feed
from trainmark.data.files import Reader
from trainmark.data.read_ahead import held_bytes
from trainmark.data.sampler import Run

_MAX_DEPTH = 1024
_FACTOR_WITHOUT_COMPUTE = 32
_TURN_S = 0.25
_MAX_BACKLOG_S = 2.0
"""If the storage is at its limit, what a deeper queue asks for at once should take no longer than this."""
_MEMORY_SHARE = 0.25
_MAX_SAMPLES = 50_000
_PIECES = 4


@dataclass(frozen=True)
class Turn:
    depth: int
    piece: int
    """The quarter of each reader's share of the data at which it begins, so that turns read other data."""
    samples: int
    """The most samples that a reader reads."""
    duration_s: float


class Took(NamedTuple):
    size_bytes: int
    elapsed_s: float


def probe(
    evidence: PhaseEvidence, feed: Feed, free_bytes: float, run: Callable[[Sequence[Turn]], list[list[Took]]]
) -> DeeperQueue | None:
    """`run` has all ranks take these turns. A gain must show twice, with the turns in both orders."""
    sums, depth = evidence.sums, feed.workload.reader.queue_depth
    total = sums.total
    latency_s = sums.reads.describe().mean if sums.reads.count else total.read_s / total.samples
    if not (deeper := _choose_depth(evidence, feed, latency_s, free_bytes)):
        return None
    duration_s = max(_TURN_S, 2 * latency_s)
    samples = math.ceil(duration_s * total.samples / total.busy_s)
    usual, deep = total.bytes_read / sums.reading_s, math.inf
    for first, depths in ((0, (deeper, depth)), (2, (depth, deeper))):
        turns = [
            Turn(each, piece, min(_MAX_SAMPLES, samples * each // depth), duration_s)
            for piece, each in enumerate(depths, first)
        ]
        rates = dict(zip(depths, map(_rate, zip(*run(turns), strict=True)), strict=True))
        usual, deep = max(usual, rates[depth]), min(deep, rates[deeper])
        if not (found := DeeperQueue(deeper, deep, usual)).is_faster:
            break
    return found


def _choose_depth(evidence: PhaseEvidence, feed: Feed, latency_s: float, free_bytes: float) -> int | None:
    """By Little's law the rate grows with the depth. This is twice the depth that would feed the ranks."""
    depth, store = feed.workload.reader.queue_depth, feed.open_store()
    lacking = 1 / max(evidence.sums.utilization, 1e-3)
    factor = 2 * lacking if feed.phase.compute.expected_s else _FACTOR_WITHOUT_COMPUTE
    deeper = min(
        _MAX_DEPTH, 2 ** math.ceil(math.log2(depth * max(4, min(factor, _MAX_BACKLOG_S / latency_s))))
    )
    readers, range_bytes = (
        feed.workload.ranks * feed.streams,
        feed.workload.reader.transfer_size or store.scan_bytes,
    )
    while (
        deeper > depth
        and readers * held_bytes(deeper, feed.request_bytes, range_bytes) > _MEMORY_SHARE * free_bytes
    ):
        deeper //= 2
    return deeper if deeper >= 2 * depth else None


def _rate(by_rank: Sequence[Took]) -> float:
    return sum(each.size_bytes for each in by_rank) / max(each.elapsed_s for each in by_rank)


def take_turns(worker: Worker, feed: Feed, turns: Sequence[Turn]) -> list[Took]:
    worker.progress("timing reads with a deeper queue", 0.0)
    return [_take_turn(worker, replace(feed, rank=worker.index), turn) for turn in turns]


def _take_turn(worker: Worker, feed: Feed, turn: Turn) -> Took:
    settings = feed.workload.reader.model_copy(
        update={"decode": False, "verify": False, "queue_depth": turn.depth}
    )
    feed = replace(feed, workload=feed.workload.model_copy(update={"reader": settings}))
    shares = [list(_runs(feed, stream, turn)) for stream in range(feed.streams)]
    readers = [Reader(feed.open_store(), settings.transfer_size) for _ in shares]
    if pagecache.CAN_EVICT and settings.cache != "keep" and readers[0].store.folder is not None:
        eviction.evict(worker, feed, sorted({file for runs in shares for file, _ in runs}))

    def read(reader: Reader, runs: list[Run]) -> int:
        for _ in feed.read(reader, itertools.takewhile(lambda _: perf_counter() < end, runs)):
            worker.tick()
        return reader.cost.bytes_read

    worker.idle_barrier()
    start = perf_counter()
    end = start + turn.duration_s
    with ThreadPoolExecutor(len(readers)) as pool:
        took = Took(sum(pool.map(read, readers, shares)), perf_counter() - start)
    worker.idle_barrier()
    return took


def _runs(feed: Feed, stream: int, turn: Turn) -> Iterator[Run]:
    """Yield a piece of a reader's samples. A file that is read in sequence is read from its start."""
    each, order = feed.phase.available // (feed.phase.ranks * feed.streams), feed.order(1)
    samples = min(turn.samples, each)
    start = (feed.rank * feed.streams + stream) * each
    start += min(turn.piece * each // _PIECES, each - samples)
    for file, items in order.runs(start, samples):
        if feed.format_type.access == "random":
            yield from ((file, (item,)) for item in items)
        else:
            yield file, range(len(items))
