"""The degrees of parallelism of a job, and the groups of ranks that they make."""

import functools
import math
from dataclasses import dataclass
from typing import Literal, Self

from trainmark.core.llm_settings import Parallel
from trainmark.core.settings import Settings

Strategy = Literal["ddp", "fsdp", "zero1"]
Axis = Literal["tp", "pp", "cp", "ep", "dp"]
AXES: tuple[Axis, ...] = ("tp", "pp", "cp", "ep", "dp")
Group = Literal["tp", "pp", "cp", "ep", "dp", "shard", "replicate", "expert_shard", "expert_replicate"]
"""A dimension of one of the layout's meshes. FSDP shards within `shard`, and all-reduces over `replicate`."""


def divisors(number: int, most: int | None = None) -> list[int]:
    """The degrees that divide a number, in ascending order. 1 is always among them."""
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    every = sorted({*small, *(number // each for each in small)})
    return [each for each in every if each == 1 or most is None or each <= most]


def axis_of(group: Group) -> Axis:
    return next((axis for axis in AXES if axis == group), "dp")


@dataclass(frozen=True)
class Layout:
    """Ranks are numbered with tp innermost, then cp, dp and pp, so tp's traffic stays within a host."""

    dp: int = 1
    tp: int = 1
    pp: int = 1
    cp: int = 1
    ep: int = 1
    interleave: int = 1
    sequence: bool = False
    strategy: Strategy = "ddp"
    shard_size: int | None = None

    @classmethod
    def of(cls, settings: Settings, ranks: int) -> Self:
        return cls.of_degrees(settings.parallel, settings.strategy, ranks)

    @classmethod
    def of_degrees(cls, own: Parallel, strategy: Strategy, ranks: int) -> Self:
        return cls(
            own.data_ranks(ranks),
            own.tp,
            own.pp,
            own.cp,
            own.ep,
            own.interleave if own.pp > 1 else 1,
            own.sequence and own.tp > 1,
            strategy,
            own.shard_size,
        )

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def stages(self) -> int:
        return self.pp * self.interleave

    @property
    def copies(self) -> int:
        """The ranks that compute gradients for the same weights. Those of a cp group are among them."""
        return self.dp * self.cp

    @property
    def shard(self) -> int:
        return 1 if self.strategy == "ddp" else min(self.shard_size or self.copies, self.copies)

    @property
    def keeps_weights_whole(self) -> bool:
        """Whether the weights are gathered, and the gradients reduced, only once in a step.

        In a pipeline FSDP does so too, as in torch's own schedules: its micro-batches are small and many.
        """
        return self.strategy != "fsdp" or self.pp > 1

    @property
    def meshes(self) -> dict[str, dict[Group, int]]:
        """Three ways to fold the same ranks, each from its outermost dimension to its innermost."""
        expert_shard = self.shard // math.gcd(self.shard, self.ep)
        return {
            "data": {"pp": self.pp, "dp": self.dp, "cp": self.cp, "tp": self.tp},
            "dense": {
                "pp": self.pp,
                "replicate": self.copies // self.shard,
                "shard": self.shard,
                "tp": self.tp,
            },
            "experts": {
                "pp": self.pp,
                "expert_replicate": self.copies // (self.ep * expert_shard),
                "expert_shard": expert_shard,
                "ep": self.ep,
                "tp": self.tp,
            },
        }

    def size(self, group: Group) -> int:
        return self._size_and_stride[group][0]

    def index(self, group: Group, rank: int) -> int:
        """The place of this rank in its group of that name."""
        size, stride = self._size_and_stride[group]
        return rank // stride % size

    def members(self, group: Group, rank: int) -> range:
        """The ranks that are in this rank's group of that name."""
        size, stride = self._size_and_stride[group]
        first = rank - self.index(group, rank) * stride
        return range(first, first + size * stride, stride)

    def all(self, group: Group) -> list[range]:
        """The members of every group of that name."""
        return [self.members(group, rank) for rank in range(self.ranks) if not self.index(group, rank)]

    def stages_of(self, rank: int) -> range:
        return range(self.index("pp", rank), self.stages, self.pp)

    def layers_of(self, stage: int, layers: int) -> range:
        """Extra layers go to the inner stages first, since the ends have the embedding and the head."""
        each, extra = divmod(layers, self.stages)
        first_longer = 1 if extra <= self.stages - 2 else 0
        start = stage * each + min(max(stage - first_longer, 0), extra)
        return range(start, start + each + (first_longer <= stage < first_longer + extra))

    def __str__(self) -> str:
        """Such as `tp 2 x pp 4 x dp 8 (fsdp)`."""
        degrees = {"tp": self.tp, "cp": self.cp, "pp": self.pp}
        product = [f"{axis} {size}" for axis, size in degrees.items() if size > 1] + [f"dp {self.dp}"]
        remarks = {
            self.strategy: self.copies > 1,
            f"sharded over {self.shard}": 1 < self.shard < self.copies,
            f"ep {self.ep}": self.ep > 1,
            f"{self.interleave} stages a rank": self.interleave > 1,
            "sequence parallel": self.sequence,
        }
        details = ", ".join(remark for remark, holds in remarks.items() if holds)
        return " x ".join(product) + (f" ({details})" if details else "")

    @functools.cached_property
    def _size_and_stride(self) -> dict[Group, tuple[int, int]]:
        return {
            group: (size, math.prod(list(mesh.values())[index + 1 :]))
            for mesh in self.meshes.values()
            for index, (group, size) in enumerate(mesh.items())
        }
