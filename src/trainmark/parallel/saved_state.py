"""The bytes that a rank of a language model has in a checkpoint, and the ranks that have the same."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from trainmark.parallel.job import LlmJob, Unit
from trainmark.parallel.layout import Group, Layout

PARAMETER_BYTES = {"adamw": 12, "sgd": 8}  # the weight and the optimizer's moments, all in fp32


@dataclass(frozen=True)
class SavedPart:
    """The weights, with their optimizer state, that are alike throughout the same groups of ranks."""

    groups: tuple[Group, ...]
    size_bytes: int

    def holders(self, layout: Layout, rank: int) -> Iterator[int]:
        """Yield the ranks that have the same values as this one, in ascending order."""
        offsets = (layout.members(group, 0) for group in self.groups)
        first = self.first_holder(layout, rank)
        return (first + sum(each) for each in itertools.product(*offsets))

    def first_holder(self, layout: Layout, rank: int) -> int:
        return rank - sum(rank - layout.members(group, rank)[0] for group in self.groups)


def saved_parts(job: LlmJob, rank: int, optimizer: str) -> list[SavedPart]:
    """All the ranks of a pipeline stage have parts of the same sizes, as FSDP pads its shards."""
    numels: dict[tuple[Group, ...], int] = {}
    for unit in job.units_of(rank):
        for tensor in unit.tensors:
            alike: tuple[Group, ...] = (unit.groups[0], "tp") if tensor.tp_dim is None else unit.groups[:1]
            groups = tuple(group for group in alike if job.layout.size(group) > 1)
            numels[groups] = numels.get(groups, 0) + Unit(unit.name, (tensor,)).shard_numel(job.layout)
    return [SavedPart(groups, numel * PARAMETER_BYTES[optimizer]) for groups, numel in numels.items()]
