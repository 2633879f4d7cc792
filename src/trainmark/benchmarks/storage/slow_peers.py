"""Finding the ranks and hosts that compute or read more slowly than their peers.

The epochs only raise a suspicion of slow reading, since ranks read different files, queue behind each other
and share cores. To confirm it, the suspect and a peer take turns at reading the same files.
"""

import itertools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import perf_counter
from typing import NamedTuple

from trainmark.analysis.peers import least_noted
from trainmark.analysis.stragglers import RankToHost
from trainmark.benchmarks.storage import eviction
from trainmark.benchmarks.storage.epoch_stats import EpochStats, PhaseStats
from trainmark.cluster.worker.base import Worker
from trainmark.core.result import Finding
from trainmark.core.run_queue import CoreWait
from trainmark.data import pagecache
from trainmark.data.feed import Feed
from trainmark.data.files import Reader
from trainmark.data.sampler import Run

_LEAST_COMPUTE_EXCESS_S = 0.005
_LEAST_READ_EXCESS_S = 0.05
_MAX_SUSPECTS = 8
_ROUNDS, _ROUNDS_TO_CONFIRM = 24, 20
"""If the rounds are independent, at most one healthy suspect in 1,300 loses so many."""
_ROUNDS_AT_ONCE = 8
_TURNS = ("suspect", "peer", "peer", "suspect")
"""The turns of a round. Each side reads some files first, and then finds others in a server's cache."""
_TURN_S = 0.03


def slow_at_compute(sums: PhaseStats, rank_to_host: RankToHost, tolerance: float) -> Iterator[Finding]:
    """Compare compute time / the time that the workload drew. A wait for a core never counts as compute."""
    if not all(each.drawn_s for each in sums.ranks):
        return
    usual = statistics.median_low(each.compute_s / each.drawn_s for each in sums.ranks)
    for rank, each in enumerate(sums.ranks):
        usual_s = usual * each.drawn_s
        least_s = max(_LEAST_COMPUTE_EXCESS_S * sums.epochs, least_noted(tolerance) * usual_s)
        if usual_s and each.compute_s - usual_s > least_s:
            excess = each.compute_s / usual_s - 1
            yield rank_to_host.slow_rank(
                rank, "compute", excess, f"computes {excess:.0%} longer than its peers"
            )


@dataclass(frozen=True)
class Suspect:
    ranks: range
    peers: range
    """A typical host if `is_host`, and otherwise a typical rank of the same host."""
    is_host: bool
    samples: int
    """The samples that each reader reads in a turn."""


class Turn(NamedTuple):
    """The sums over the readers of one side. `reading_s` is without the wait for a core."""

    reading_s: float
    core_wait_s: float


def can_compare(sums: PhaseStats, tolerance: float) -> bool:
    """Whether the ranks read for so long that a difference of `tolerance` would have raised a suspicion."""
    usual_s = statistics.median_low(each.read_s for each in sums.ranks)
    return len(sums.ranks) > 1 and tolerance * usual_s >= _LEAST_READ_EXCESS_S


def suspects(sums: PhaseStats, layout: Sequence[int], tolerance: float) -> list[Suspect]:
    """Compare each host with the other hosts, and each rank with the other ranks of its host."""
    if not all(each.bytes_read for each in sums.ranks):
        return []
    edges = list(itertools.accumulate(layout, initial=0))
    hosts = list(itertools.starmap(range, itertools.pairwise(edges)))
    found = []
    for group in (hosts, *([range(rank, rank + 1) for rank in host] for host in hosts)):
        totals = {each: sum((sums.ranks[rank] for rank in each), EpochStats()) for each in group}
        s_per_byte = {
            each: max(0.0, own.read_s - own.core_wait_s) / own.bytes_read for each, own in totals.items()
        }
        typical = sorted(group, key=s_per_byte.__getitem__)[(len(group) - 1) // 2]
        for each, own in totals.items():
            usual_s = s_per_byte[typical] * own.bytes_read
            excess_s = s_per_byte[each] * own.bytes_read - usual_s
            if excess_s > max(tolerance * usual_s, _LEAST_READ_EXCESS_S * len(each)):
                samples = math.ceil(_TURN_S * own.samples / own.read_s)
                found.append((excess_s, Suspect(each, typical, group is hosts, samples)))
    return [suspect for _, suspect in sorted(found, key=lambda each: -each[0])[:_MAX_SUSPECTS]]


def take_turns(worker: Worker, feed: Feed, found: Sequence[Suspect], rounds: range) -> list[list[Turn]]:
    """Return this rank's part in each turn, for each suspect. Only one side reads at a time."""
    settings = feed.workload.reader.model_copy(update={"decode": False, "verify": False})
    feed = replace(feed, workload=feed.workload.model_copy(update={"reader": settings}))
    readers = [Reader(feed.open_store(), settings.transfer_size) for _ in range(feed.streams)]
    evicts = pagecache.CAN_EVICT and settings.cache != "keep" and readers[0].store.folder is not None

    def read(reader: Reader, runs: list[Run]) -> Turn:
        waiting, start = CoreWait(), perf_counter()
        for _ in feed.read(reader, runs):
            worker.tick()
        elapsed_s, waited_s = perf_counter() - start, waiting.read_s() or 0.0
        return Turn(max(0.0, elapsed_s - waited_s), waited_s)

    turns: list[list[Turn]] = [[] for _ in found]
    with ThreadPoolExecutor(len(readers)) as pool:
        for own, suspect in zip(turns, found, strict=True):
            worker.progress("timing a slow reader against a peer", 0.0)
            for number, side in enumerate(_TURNS * len(rounds), len(_TURNS) * rounds.start):
                # Hosts may differ in their ranks, so each side uses as many as the smaller has.
                ranks = (suspect.ranks if side == "suspect" else suspect.peers)[: _width(suspect)]
                shares = []
                if worker.index in ranks:
                    shares = _shares(
                        feed, suspect.ranks[ranks.index(worker.index)], suspect.samples, number // 2
                    )
                if evicts:
                    eviction.evict(worker, feed, sorted({file for runs in shares for file, _ in runs}))
                worker.idle_barrier()
                own.append(_added(list(pool.map(read, readers, shares))))
                worker.idle_barrier()
    return turns


def confirmed(
    found: Sequence[Suspect],
    time_rounds: Callable[[Sequence[Suspect], range], Sequence[list[list[Turn]]]],
    rank_to_host: RankToHost,
    tolerance: float,
) -> Iterator[Finding]:
    """A suspect is slow if it lost nearly every round clearly, and the median round by over `tolerance`.

    `time_rounds` runs `take_turns` on every rank. A suspect is let go once it cannot lose enough rounds.
    """

    def lost(own: list[float]) -> int:
        return sum(each > tolerance / 2 for each in own)

    excesses: dict[Suspect, list[float]] = {suspect: [] for suspect in found}
    for start in range(0, _ROUNDS, _ROUNDS_AT_ONCE):
        if not excesses:
            return
        rounds = range(start, start + _ROUNDS_AT_ONCE)
        by_rank = time_rounds(list(excesses), rounds)
        for index, own in enumerate(excesses.values()):
            turns = [_added(ranks) for ranks in zip(*(each[index] for each in by_rank), strict=True)]
            own.extend(_excess(turns[at : at + len(_TURNS)]) for at in range(0, len(turns), len(_TURNS)))
        least = _ROUNDS_TO_CONFIRM - (_ROUNDS - rounds.stop)
        excesses = {suspect: own for suspect, own in excesses.items() if lost(own) >= least}
    for suspect, own in excesses.items():
        if (excess := statistics.median(own)) <= tolerance:
            continue
        first, peer = suspect.ranks[0], suspect.peers[0]
        other = rank_to_host.host(peer) if suspect.is_host else f"rank {peer}"
        predicate = (
            f"takes {1 + excess:.2f} times as long as {other} to read the same files, and was slower in "
            f"{lost(own)} of {_ROUNDS} rounds"
        )
        finding = rank_to_host.slow_rank(first, "loading", excess, predicate)
        if suspect.is_host:
            message = f"Host {rank_to_host.host(first)} {predicate}."
            finding = finding.model_copy(
                update={"kind": "slow_host", "ranks": [*suspect.ranks], "message": message}
            )
        yield finding


def _width(suspect: Suspect) -> int:
    return min(len(suspect.ranks), len(suspect.peers))


def _shares(feed: Feed, rank: int, samples: int, piece: int) -> list[list[Run]]:
    """For each reader, one piece of what it read on this rank. After the last piece comes the first again."""
    each = feed.phase.steps * feed.phase.batch_size // feed.streams
    samples = min(samples, each)
    start = feed.phase.first_position(rank) + piece % (each // samples) * samples
    shares = [list(feed.order(1).runs(start + index * each, samples)) for index in range(feed.streams)]
    if feed.format_type.access == "sequential":  # finding a later sample may take longer than the turn
        return [[(file, range(len(items))) for file, items in runs] for runs in shares]
    return shares


def _added(turns: Sequence[Turn]) -> Turn:
    return Turn(sum(each.reading_s for each in turns), sum(each.core_wait_s for each in turns))


def _excess(turns: Sequence[Turn]) -> float:
    """The fraction by which the suspect took longer in one round."""
    suspect, peer = (
        _added([turn for turn, side in zip(turns, _TURNS, strict=True) if side == name])
        for name in ("suspect", "peer")
    )
    # A thread that waits for a core may hold the GIL, so its wait can cost as much again.
    reading_s = suspect.reading_s - max(0.0, suspect.core_wait_s - peer.core_wait_s)
    return reading_s / peer.reading_s - 1 if peer.reading_s else 0.0
