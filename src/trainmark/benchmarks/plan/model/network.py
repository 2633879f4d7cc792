"""The time of a message on the links inside a host, and on the network between hosts."""

import bisect
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from trainmark.parallel.actions import Op

_LEAST_LATENCY_S = 1e-5


@dataclass(frozen=True)
class Curve:
    """The time of one step of a ring, by the bytes that it sends. The sizes ascend.

    A step is what groups of all sizes have in common, so a curve from one size of group serves the others.
    """

    sizes_bytes: tuple[float, ...]
    times_s: tuple[float, ...]
    bytes_per_s: float
    """The rate beyond the largest size."""

    @classmethod
    def of_rate(cls, bytes_per_s: float, latency_s: float) -> Self:
        return cls((0.0,), (latency_s,), bytes_per_s)

    @classmethod
    def through(cls, points: Sequence[tuple[float, float]]) -> Self:
        """Make a curve from measured sizes and times. A larger message never takes less time."""
        sizes, measured_s = zip(*points, strict=True)
        times_s = tuple(itertools.accumulate(reversed(measured_s), min))[::-1]
        rate = sizes[-1] / times_s[-1]
        if sizes[0] / rate < times_s[0] / 2:  # the smallest shows the latency, which is paid only once
            return cls(sizes, times_s, sizes[-1] / max(times_s[-1] - times_s[0], times_s[-1] / 2))
        return cls((0.0, *sizes), (_LEAST_LATENCY_S, *times_s), rate)  # even the smallest was a large message

    def time_s(self, size_bytes: float) -> float:
        sizes, times_s = self.sizes_bytes, self.times_s
        above = bisect.bisect(sizes, size_bytes)
        if above == len(sizes):
            return times_s[-1] + (size_bytes - sizes[-1]) / self.bytes_per_s
        if above == 0:
            return times_s[0]
        share = (size_bytes - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return times_s[above - 1] + share * (times_s[above] - times_s[above - 1])

    def halfway_to(self, other: "Curve") -> Self:
        """The curve whose times are the means of the two."""
        times_s = tuple((self.time_s(size) + other.time_s(size)) / 2 for size in self.sizes_bytes)
        return replace(self, times_s=times_s, bytes_per_s=2 / (1 / self.bytes_per_s + 1 / other.bytes_per_s))

    def faster(self, factor: float) -> Self:
        """The curve of `factor` times the bandwidth, with the same latency."""
        sizes = tuple(factor * size for size in self.sizes_bytes)
        return replace(self, sizes_bytes=sizes, bytes_per_s=factor * self.bytes_per_s)


@dataclass(frozen=True)
class Fabric:
    """The links of one GPU, or all the adapters of one host."""

    usual: Curve
    by_op: Mapping[Op, Mapping[int, Curve]]
    """The operations that were measured themselves, each by the steps of the groups that timed it."""

    def time_s(self, op: Op, load: "Load") -> float:
        if not load.steps:
            return 0.0
        curves = self.by_op.get(op) or {1: self.usual}
        nearest = min(curves, key=lambda steps: abs(math.log(steps / load.steps)))
        return load.steps * curves[nearest].time_s(load.size_bytes / load.steps)

    def faster(self, factor: float) -> Self:
        by_op = {
            op: {steps: each.faster(factor) for steps, each in own.items()} for op, own in self.by_op.items()
        }
        return replace(self, usual=self.usual.faster(factor), by_op=by_op)


class Load(NamedTuple):
    """What a message asks of a fabric."""

    size_bytes: float
    steps: int


class Placement(NamedTuple):
    """Where the ranks of a group are. Every rank of a host is in such a group, and they all send at once."""

    ranks: int
    on_host: int
    """Those of them that share a host."""
    host_ranks: int

    @classmethod
    def of(cls, members: range, host_ranks: int, world_size: int) -> Self:
        size, span = len(members), len(members) * members.step
        # If the groups do not tile a host, some reach into the next one, and the others wait for them.
        if world_size <= host_ranks or host_ranks % span == 0:
            return cls(size, size, host_ranks)
        return cls(size, max(1, min(size - 1, host_ranks // members.step)), host_ranks)

    @property
    def hosts(self) -> int:
        return math.ceil(self.ranks / self.on_host)

    def loads(self, op: Op, size_bytes: float) -> tuple[Load, Load]:
        """The load on a GPU's links, and that on a host's adapters. `size_bytes` is the whole buffer."""
        ranks, on_host, host_ranks = self
        groups, crosses = host_ranks / on_host, on_host < ranks
        if op == "send_recv":  # of a group's ranks on a host, only one has its neighbour on the next
            return Load(size_bytes, on_host > 1), Load(groups * size_bytes, crosses)
        if op == "all_to_all":
            inside, outside = size_bytes * (on_host - 1) / ranks, size_bytes * (ranks - on_host) / ranks
            return Load(inside, on_host - 1), Load(host_ranks * outside, self.hosts - 1)
        rounds = 2 if op == "all_reduce" else 1
        ring_bytes = rounds * size_bytes * (ranks - 1) / ranks
        return Load(ring_bytes, rounds * (on_host - 1)), Load(groups * ring_bytes, rounds * (self.hosts - 1))
