"""How the budget is shared among the stages, and which links are timed at once."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence

from trainmark.benchmarks.accept.settings import DEFAULT_BUDGET_S, QUICK_BUDGET_S
from trainmark.benchmarks.common import link_analysis
from trainmark.benchmarks.common.link_analysis import Pair
from trainmark.core.jobs import DEFAULT_TIMEOUT_S
from trainmark.core.units import parse_seconds

SHARES = {"devices": 0.3, "links inside hosts": 0.08, "rails": 0.25, "collectives": 0.17, "training": 0.2}
"""Each stage's weight when what is left of the budget is shared among the stages that are left."""
FIRST_PASS = 0.4
"""The part of a stage's time in which it measures everything. The rest is kept for the suspects."""
LONGEST_RUN = 1.25
"""The multiple of the budget that a run may take if its libraries load slowly."""

_MAX_ROUNDS = 15
_STARTING_S_PER_RANK = 0.006
_CLOSING_S, _CLOSING_S_PER_RANK = 3.0, 0.002


def default_timeout_s(budget_s: float, *, has_gpus: bool) -> float:
    """A host that hangs holds up the run for this long. CUDA and NCCL show no progress while they start."""
    return min(DEFAULT_TIMEOUT_S, max(30.0, budget_s / 5) if has_gpus else max(8.0, budget_s / 20))


def joining_timeout(given: Mapping[str, object], *, quick: bool, has_gpus: bool) -> object:
    """How long the launcher's processes wait for each other, which they must know before there is a plan."""
    if timeout := given.get("timeout"):
        return timeout
    budget_s = parse_seconds(given.get("budget") or (QUICK_BUDGET_S if quick else DEFAULT_BUDGET_S))
    return min(DEFAULT_TIMEOUT_S, max(30.0 if has_gpus else 15.0, budget_s / 5))


def closing_s(ranks: int) -> float:
    """The time that is kept for reading the counters, judging, and writing the result and the report."""
    return _CLOSING_S + ranks * _CLOSING_S_PER_RANK


def stage_s(stage: str, stages: Iterable[str], left_s: float, ranks: int) -> float:
    """`stages` are those that will run, in their order. The time in which their jobs start is set aside."""
    left = list(itertools.dropwhile(lambda name: name != stage, stages))
    working_s = max(0.0, left_s - len(left) * ranks * _STARTING_S_PER_RANK)
    return working_s * SHARES[stage] / sum(SHARES[name] for name in left)


def essential_pairs(count: int) -> Iterator[Pair]:
    """Each of these ends meets its two neighbours, likely on its own switch, and the end farthest away."""
    for offset in (1, count // 2):
        yield from ((end, (end + offset) % count) for end in range(count if count > 1 else 0))


def further_pairs(count: int) -> Iterator[Pair]:
    """All pairs of up to 16 ends. More ends get rounds from all over the round robin."""
    return all_pairs(count, _MAX_ROUNDS)


def all_pairs(count: int, most_rounds: int | None = None) -> Iterator[Pair]:
    rounds = link_analysis.round_count(count)
    taken = min(rounds, most_rounds or rounds)
    for part in range(taken):
        for end in range(count):
            other = link_analysis.partner(end, count, rounds * part // taken)
            if other is not None and end < other:
                yield end, other


class Rounds:
    """Puts each link into the first round in which neither of its ends is at work."""

    def __init__(self, resource_of: Callable[[int], Hashable], least: int = 1) -> None:
        """Ranks that share a resource are never timed at once. The links are spread over `least` rounds."""
        self.rounds: list[list[Pair]] = []
        self._resource_of, self._least = resource_of, least
        self._taken: dict[Hashable, set[int]] = defaultdict(set)
        self._placed: dict[Pair, int] = {}

    def add(self, pairs: Iterable[Pair]) -> None:
        """The two directions of a link are timed one after the other, in one round."""
        for pair in pairs:
            if pair in self._placed:
                continue
            if (index := self._placed.get(pair[::-1])) is None:
                ends, index = [self._taken[self._resource_of(rank)] for rank in pair], len(self._placed)
                index %= self._least
                while index in ends[0] or index in ends[1]:
                    index += 1
                for taken in ends:
                    taken.add(index)
            self._placed[pair] = index
            self.rounds += ([] for _ in range(index + 1 - len(self.rounds)))
            self.rounds[index].append(pair)


def both_ways(pairs: Iterable[Pair], ranks: Sequence[int]) -> Iterator[Pair]:
    """Turn pairs of indexes into `ranks` into links in both directions."""
    for one, other in pairs:
        yield from ((ranks[one], ranks[other]), (ranks[other], ranks[one]))
