"""The peak memory of a rank of the llm engine, found by following its tensors through a step."""

import collections
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from trainmark.parallel import schedule, shape, traffic
from trainmark.parallel.activations import Activations, BlockActivations
from trainmark.parallel.job import Block, LlmJob

Optimizer = Literal["sgd", "adamw"]

_FP32_BYTES = 4
_TOKEN_BYTES = 16  # a token and its label, as int64
_OPTIMIZER_BYTES = {"sgd": 4, "adamw": 8}
_MOST_ROUNDS = 3  # a longer pipeline only repeats the middle one


@dataclass(frozen=True)
class Estimate:
    """The tensors that a rank holds at the peak of a step, once the optimizer has its state."""

    weights_bytes: int
    """The fp32 shards, and the weights that are gathered for the passes."""
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    buffers_bytes: int
    """The messages of FSDP and of the pipeline."""

    @property
    def total_bytes(self) -> int:
        return sum(vars(self).values())


def bytes_by_stage(job: LlmJob, optimizer: Optimizer) -> list[int]:
    """The estimate for a rank of each place in the pipeline."""
    return [estimate(job, first, optimizer).total_bytes for first in job.layout.members("pp", 0)]


def estimate(job: LlmJob, rank: int, optimizer: Optimizer, *, on_cpu: bool = False) -> Estimate:
    """`rank` counts within the job, and only its place in the pipeline matters."""
    layout, count = job.layout, job.micro_batches
    step = _Step(job, rank, optimizer, BlockActivations(job, on_cpu=on_cpu))
    rounds = schedule.rounds(layout, count)
    if layout.interleave == 1:
        count = min(count, layout.pp + 2)
    elif rounds > _MOST_ROUNDS:
        count = count // rounds * _MOST_ROUNDS
    step.skip(job.micro_batches - count)
    for each in schedule.passes(layout, count, rank):
        if each.backward:
            step.backward(each.stage, is_last=each.micro_batch == count - 1)
        else:
            step.forward(each.stage)
    return step.peak


class _Unit(NamedTuple):
    name: str
    shard_numel: int
    whole_numel: int
    gather_bytes: int
    """The buffer of its all-gather, which FSDP then copies into the weights."""


class _Block(NamedTuple):
    units: list[_Unit]
    activations: Activations
    numels: dict[str, int]
    stays_whole: bool
    """Whether it keeps its gathered weights from its forward pass to its backward pass."""


class _Step:
    """Counts the bytes that a rank holds as FSDP and the passes go, and keeps the counts of the peak."""

    def __init__(self, job: LlmJob, rank: int, optimizer: Optimizer, inside: BlockActivations) -> None:
        self._job, self._between, layout = job, inside.between_bytes, job.layout
        kinds = {"embedding": inside.embedding(), "layer": inside.layer(), "head": inside.head()}
        self._stages = {
            stage: [self._describe(block, kinds[block.kind]) for block in job.blocks(stage)]
            for stage in layout.stages_of(rank)
        }
        own = sum(unit.shard_numel for stage in self._stages.values() for b in stage for unit in b.units)
        self._weights, self._optimizer = own * _FP32_BYTES, own * _OPTIMIZER_BYTES[optimizer]
        self._activations = job.micro_batches * job.batch_size * job.positions * _TOKEN_BYTES
        # torch's pipeline stages keep a buffer for every message that they receive in a step.
        neighbours = sum((stage > 0) + (stage < layout.stages - 1) for stage in self._stages)
        self._message_bytes = neighbours * self._between
        self._buffers, self._gradients = job.micro_batches * self._message_bytes, 0
        # Only 1F1B waits for what it sends before the step ends. Until then, torch keeps the tensor.
        self._keeps_sent = schedule.kind(layout, job.micro_batches) != "1f1b"
        self._gathered: set[str] = set()
        self._gradient_of: collections.Counter[str] = collections.Counter()
        self._scattering: collections.Counter[int] = collections.Counter()
        self._peak_bytes, self.peak = 0, Estimate(0, 0, 0, 0, 0)

    def forward(self, stage: int) -> None:
        blocks = self._stages[stage]
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            own_buffer = self._gather(block)  # in this pass, FSDP frees it only at the next block
            self._note(block.activations.forward_bytes, own_buffer + self._gather_bytes(following))
            self._activations += block.activations.saved_bytes
            if not block.stays_whole:
                self._reshard(block)
        self._activations += self._output_bytes(stage)

    def backward(self, stage: int, *, is_last: bool) -> None:
        job, blocks = self._job, self._stages[stage][::-1]
        reduces, table_bytes = is_last or not job.layout.keeps_weights_whole, 0
        for block, following in zip(blocks, [*blocks[1:], None], strict=True):
            self._note(0, self._gather(block))
            self._activations -= block.activations.saved_bytes
            prefetched = self._gather_bytes(following)
            # A gradient of the passes' own type is added to the earlier micro-batches' at once.
            has_earlier = job.layout.keeps_weights_whole and self._gradient_of[block.units[0].name] > 0
            in_place = has_earlier and job.gradient_bytes == job.element_bytes
            for activations_bytes, names in block.activations.backward:
                numel = sum(block.numels[name] for name in (names[-1:] if in_place else names))
                self._note(activations_bytes, prefetched, numel * job.element_bytes + table_bytes)
            # The head's gradient of a shared table waits for the embedding's, and their sum is a third.
            if job.shares_table and block is blocks[0]:
                table_bytes = block.numels["table"] * job.element_bytes
            elif table_bytes and following is None:
                self._note(0, 0, 3 * table_bytes)
                table_bytes = 0
            self._gradients += table_bytes
            if reduces:
                self._reduce(stage, block, prefetched, is_last=is_last)
            else:
                self._accumulate(block)
            self._gradients -= table_bytes
        self._activations -= self._output_bytes(stage)
        if self._keeps_sent:
            self._buffers += self._output_bytes(stage) + (self._between if stage else 0)

    def skip(self, micro_batches: int) -> None:
        """Count what these micro-batches leave behind, without following their passes."""
        if self._keeps_sent:
            self._buffers += micro_batches * self._message_bytes

    def _describe(self, block: Block, activations: Activations) -> _Block:
        job, layout, units = self._job, self._job.layout, []
        for unit in block.units[::-1]:
            shard_numel, ways = unit.shard_numel(layout), layout.size(unit.groups[1])
            gather_bytes = shard_numel * ways * job.element_bytes if ways > 1 else 0
            units.append(_Unit(unit.name, shard_numel, shard_numel * ways, gather_bytes))
        tensors = [shape.table(job.llm, layout.tp, "table"), *(t for u in block.units for t in u.tensors)]
        numels = {tensor.name: math.prod(tensor.local_shape(layout)) for tensor in tensors}
        stays_whole = layout.keeps_weights_whole or (block.kind == "embedding" and job.shares_table)
        return _Block(units, activations, numels, stays_whole)

    def _output_bytes(self, stage: int) -> int:
        return self._between if stage < self._job.layout.stages - 1 else 0

    def _gather_bytes(self, block: _Block | None) -> int:
        return sum(u.gather_bytes for u in block.units if u.name not in self._gathered) if block else 0

    def _gather(self, block: _Block) -> int:
        """Return the size of the buffers that it took."""
        buffer_bytes = self._gather_bytes(block)
        for unit in block.units:
            if unit.name not in self._gathered:
                self._gathered.add(unit.name)
                self._weights += unit.whole_numel * self._job.element_bytes
        return buffer_bytes

    def _reshard(self, block: _Block) -> None:
        for unit in block.units:
            self._gathered.remove(unit.name)
            self._weights -= unit.whole_numel * self._job.element_bytes

    def _accumulate(self, block: _Block) -> None:
        """Keep the whole gradients for a later micro-batch."""
        job = self._job
        for unit in block.units:
            self._hold_gradient(unit, unit.whole_numel * job.gradient_bytes)
        if job.gradient_bytes != job.element_bytes:
            self._note(self._between, 0, sum(unit.whole_numel for unit in block.units) * job.element_bytes)

    def _reduce(self, stage: int, block: _Block, prefetched: int, *, is_last: bool) -> None:
        """FSDP copies a unit's gradients into one buffer, which it keeps until it reduces the next unit's."""
        job, whole = self._job, self._job.layout.keeps_weights_whole
        self._reshard(block)
        unheld = (unit for unit in block.units if not (whole and self._gradient_of[unit.name]))
        fresh = {unit.name: unit.whole_numel * job.element_bytes for unit in unheld}
        for unit in block.units:
            self._buffers += unit.whole_numel * job.gradient_bytes - self._scattering[stage]
            self._scattering[stage] = unit.whole_numel * job.gradient_bytes
            self._note(self._between, prefetched, sum(fresh.values()))
            fresh.pop(unit.name, None)
            if whole:
                self._hold_gradient(unit, 0)
            reduced_bytes = unit.shard_numel * job.gradient_bytes
            # The optimizer needs fp32. The all-reduce's own buffer stays until the step ends.
            cast_bytes = unit.shard_numel * _FP32_BYTES if is_last and job.gradient_bytes < _FP32_BYTES else 0
            self._note(self._between, prefetched, sum(fresh.values()) + reduced_bytes + cast_bytes)
            self._hold_gradient(unit, reduced_bytes + cast_bytes)

    def _hold_gradient(self, unit: _Unit, size_bytes: int) -> None:
        self._gradients += size_bytes - self._gradient_of[unit.name]
        self._gradient_of[unit.name] = size_bytes

    def _note(self, activations_bytes: int, buffers_bytes: int, gradients_bytes: int = 0) -> None:
        """The arguments are held only for this moment, beside what is counted already."""
        parts = (
            self._weights,
            self._gradients + gradients_bytes,
            self._optimizer,
            self._activations + activations_bytes,
            self._buffers + buffers_bytes,
        )
        if (total_bytes := sum(parts)) > self._peak_bytes:
            self._peak_bytes, self.peak = total_bytes, Estimate(*parts)


def least_bytes(job: LlmJob, optimizer: Optimizer) -> int:
    """A quick lower bound on the largest estimate: the training state, if it were shared out evenly."""
    layout = job.layout
    ways = layout.tp * layout.pp * math.lcm(layout.shard, layout.ep)
    count = shape.parameters(job.llm)
    gathered = count // (layout.tp * layout.pp * layout.ep) if layout.keeps_weights_whole else 0
    return count * (_FP32_BYTES + _OPTIMIZER_BYTES[optimizer]) // ways + max(
        count * _FP32_BYTES // ways, gathered * job.element_bytes
    )


def emulator_bytes(job: LlmJob, rank: int) -> int:
    """The emulator's one buffer, and the copy that Gloo makes of a message that it gathers or scatters.

    Each group sends one message at a time, but the groups send side by side.
    """
    one_layer_each = job.llm.model_copy(update={"layers": job.layout.stages})  # all layers send alike
    messages = set(traffic.program(replace(job, llm=one_layer_each, micro_batches=1), rank).messages())
    copied = [each for each in messages if each.op in ("all_gather", "reduce_scatter")]
    copies = {each.group: each.size_bytes for each in sorted(copied, key=lambda each: each.size_bytes)}
    return max(map(traffic.buffer_bytes, messages), default=0) + sum(copies.values())
