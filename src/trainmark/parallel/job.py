"""A language model, a layout and a batch: all that fixes a step's work, traffic and memory."""

import math
from dataclasses import dataclass
from typing import Literal, Self

from trainmark.core.llm_settings import Llm
from trainmark.core.settings import Settings
from trainmark.parallel import shape
from trainmark.parallel.accelerators import Accelerator
from trainmark.parallel.layout import Group, Layout
from trainmark.parallel.shape import Tensor

ASSUMED_SHARE_OF_PEAK = 0.5
"""The share of an accelerator's peak at which emulated compute runs."""


@dataclass(frozen=True)
class Unit:
    """The weights that FSDP gathers and reduces in one message, on one rank."""

    name: str
    tensors: tuple[Tensor, ...]

    @property
    def groups(self) -> tuple[Group, Group]:
        """The groups over which it is replicated and sharded."""
        return ("expert_replicate", "expert_shard") if self.tensors[0].of_experts else ("replicate", "shard")

    def shard_numel(self, layout: Layout) -> int:
        """The elements of a rank's shard. FSDP pads dimension 0 to a multiple of the ranks."""
        shapes, ways = (each.local_shape(layout) for each in self.tensors), layout.size(self.groups[1])
        return sum(math.ceil(rows / ways) * math.prod(rest) for rows, *rest in shapes)

    def whole_numel(self, layout: Layout) -> int:
        return self.shard_numel(layout) * layout.size(self.groups[1])


@dataclass(frozen=True)
class Block:
    """The embedding, a layer or the head. A layer's experts are a second unit, since their groups differ."""

    kind: Literal["embedding", "layer", "head"]
    units: tuple[Unit, ...]


@dataclass(frozen=True)
class LlmJob:
    llm: Llm
    layout: Layout
    batch_size: int
    sequence_length: int
    micro_batches: int
    element_bytes: int = 2
    """The size of an activation, and of a weight in the passes."""
    gradient_bytes: int = 4
    """The size of a gradient as it is accumulated and sent."""
    recompute: Literal["none", "selective", "full"] = "none"
    attention: Literal["flash", "plain"] = "flash"

    @classmethod
    def of(cls, settings: Settings, ranks: int) -> Self:
        return cls(
            settings.llm,
            Layout.of(settings, ranks),
            settings.rank_batch(ranks),
            settings.sequence_length,
            settings.micro_batches(ranks),
            4 if settings.precision == "fp32" else 2,
            4 if settings.compression == "none" else 2,
            settings.recompute,
            settings.attention,
        )

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.sequence_length * self.micro_batches * self.layout.dp

    @property
    def positions(self) -> int:
        """The positions of a sequence that one cp rank has."""
        return self.sequence_length // self.layout.cp

    @property
    def activation_bytes(self) -> int:
        """The size of a micro-batch between two layers, before sequence parallelism splits it."""
        return self.positions * self.batch_size * self.llm.hidden * self.element_bytes

    @property
    def between_bytes(self) -> int:
        """A rank's part of that, which is what a pipeline stage sends to the next."""
        return self.activation_bytes // (self.layout.tp if self.layout.sequence else 1)

    @property
    def expert_capacity(self) -> int:
        """The positions that a rank sends to each expert. Position p visits experts p, p + 1, ... in turn.

        A rank's positions are at most two runs. Where these do not divide evenly, some places stay empty.
        """
        own, experts = self.positions // self.layout.tp, self.llm.experts
        run = self.positions // 2 if self.layout.cp > 1 else self.positions
        if own % experts == 0 and run % experts == 0:
            return self.llm.top_k * own // experts
        return self.llm.top_k * (own // experts + (2 if self.layout.cp > 1 else 1))

    @property
    def shares_table(self) -> bool:
        """Whether the embedding and the head use one tensor. In a pipeline, each has a copy of it."""
        return self.llm.tied and self.layout.pp == 1

    def blocks(self, stage: int) -> list[Block]:
        """The blocks of a stage, in order. A shared table is the embedding's unit."""
        llm, layout, blocks = self.llm, self.layout, []
        if stage == 0:
            blocks.append(Block("embedding", (Unit("embedding", (shape.table(llm, layout.tp, "table"),)),)))
        tensors = shape.layer_tensors(llm)
        dense = tuple(each for each in tensors if not each.of_experts)
        experts = tuple(each for each in tensors if each.of_experts)
        for index in layout.layers_of(stage, llm.layers):
            units = Unit(f"layer{index}", dense), Unit(f"experts{index}", experts)
            blocks.append(Block("layer", units if experts else units[:1]))
        if stage == layout.stages - 1:
            own_table = () if self.shares_table else (shape.table(llm, layout.tp, "table"),)
            blocks.append(Block("head", (Unit("head", (shape.norm(llm, "norm"), *own_table)),)))
        return blocks

    def units_of(self, rank: int) -> list[Unit]:
        stages = self.layout.stages_of(rank)
        return [unit for stage in stages for block in self.blocks(stage) for unit in block.units]

    def sums_over_tp(self, tensor: Tensor) -> bool:
        """Whether each tp rank has all of this weight, but the gradient of only its own positions."""
        is_split = self.layout.sequence or tensor.name == "router"
        return self.layout.tp > 1 and tensor.tp_dim is None and is_split

    def flop_s(self, step_time: float | None, peak_flops: float | None) -> float:
        """The seconds for each FLOP of a rank's emulated compute.

        `step_time` is that of this job's micro-batch through the whole model on one tp group.
        """
        if step_time is None:
            assert peak_flops
            return 1 / (ASSUMED_SHARE_OF_PEAK * peak_flops)
        forward = shape.forward_flops(self.llm, self.sequence_length)
        again = {"none": 0, "selective": forward.attention, "full": forward.layer}[self.recompute]
        token_flops = shape.flops_per_token(self.llm, self.sequence_length) + self.llm.layers * again
        return step_time * self.layout.tp / (token_flops * self.batch_size * self.sequence_length)


def emulated_flop_s(settings: Settings, ranks: int, accelerator: Accelerator | None) -> float:
    """The seconds for each FLOP of an emulated llm at this world size."""
    batch_s = None if settings.step_time is None else settings.batch_s(ranks)
    peak = accelerator.flops.get(settings.precision) if accelerator else None
    return LlmJob.of(settings, ranks).flop_s(batch_s, peak)
