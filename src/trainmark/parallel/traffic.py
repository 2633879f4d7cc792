"""One rank's step as a list of actions: the collectives of the real job, in its order, between its compute.

The emulator carries these out. A test holds them against what the real job hands to torch.distributed.
"""

import collections
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from trainmark.parallel import schedule
from trainmark.parallel.actions import Action, Compute, Message, Op, Start, Transfer, Wait
from trainmark.parallel.block_traffic import BlockTraffic
from trainmark.parallel.job import LlmJob, Unit
from trainmark.parallel.layout import Axis
from trainmark.parallel.schedule import Pass
from trainmark.parallel.shape import Tensor

_FP32_BYTES = 4


@dataclass(frozen=True)
class Turn:
    """A pass, with the pipeline's messages before and after it."""

    which: Pass
    receive: Transfer | None
    actions: Sequence[Action]
    send: Transfer | None


@dataclass(frozen=True)
class Program:
    turns: Sequence[Turn]
    ending: Sequence[Action]
    """What follows once the passes and their collectives have ended."""

    def actions(self) -> Iterator[Action]:
        for turn in self.turns:
            yield from filter(None, (turn.receive, *turn.actions, turn.send))
        yield from self.ending

    def messages(self) -> Iterator[Message]:
        """All that the rank hands to collectives or sends, in order."""
        for action in self.actions():
            if isinstance(action, Message):
                yield action
            elif isinstance(action, Start):
                yield action.message
            elif isinstance(action, Transfer) and action.sends:
                yield Message("pp", "send_recv", action.size_bytes)

    @property
    def flops(self) -> float:
        return sum(action.flops for action in self.actions() if isinstance(action, Compute))


def bytes_by_axis(messages: Iterable[Message]) -> dict[tuple[Axis, Op], int]:
    totals: collections.Counter[tuple[Axis, Op]] = collections.Counter()
    for message in messages:
        totals[message.axis, message.op] += message.size_bytes
    return dict(totals)


def buffer_bytes(message: Message) -> int:
    """The buffer that the emulator needs for this message. Only an all-to-all cannot work in place."""
    return message.size_bytes * (2 if message.op == "all_to_all" else 1)


def program(job: LlmJob, rank: int) -> Program:
    layout, last = job.layout, job.micro_batches - 1
    whole = layout.keeps_weights_whole
    forward = functools.cache(lambda stage, gathering: list(_forward(job, stage, gathering)))
    backward = functools.cache(lambda stage, is_last: list(_backward(job, stage, is_last)))

    def transfer(this: Pass, other: Pass | None, *, sends: bool) -> Transfer | None:
        if other is None:
            return None
        sender = this if sends else other
        tag = 1 + 2 * sender.stage + sender.backward
        return Transfer(sends, other.stage % layout.pp, tag, job.between_bytes)

    turns = [
        Turn(
            each,
            transfer(each, schedule.source(layout, each), sends=False),
            backward(each.stage, each.micro_batch == last)
            if each.backward
            else forward(each.stage, each.micro_batch == 0 or not whole),
            transfer(each, schedule.destination(layout, each), sends=True),
        )
        for each in schedule.passes(layout, job.micro_batches, rank)
    ]
    return Program(turns, list(_ending(job, rank)))


def gathers(job: LlmJob, unit: Unit) -> Iterator[Message]:
    """The message that makes a unit's weights whole, if they are sharded."""
    if job.layout.size(shard := unit.groups[1]) > 1:
        yield Message(shard, "all_gather", unit.whole_numel(job.layout) * job.element_bytes)


def reductions(job: LlmJob, unit: Unit, *, is_last: bool = True) -> Iterator[Message]:
    """The messages that reduce a unit's gradients. Replicas wait for the last micro-batch."""
    layout, (replicate, shard) = job.layout, unit.groups
    if layout.size(shard) > 1:
        yield Message(shard, "reduce_scatter", unit.whole_numel(layout) * job.gradient_bytes)
    if layout.size(replicate) > 1 and is_last:
        yield Message(replicate, "all_reduce", unit.shard_numel(layout) * job.gradient_bytes)


def _forward(job: LlmJob, stage: int, is_gathering: bool) -> Iterator[Action]:
    blocks, inside = job.blocks(stage), BlockTraffic(job)
    gathering = _gathering(job, [block.units if is_gathering else () for block in blocks])
    for block, before in zip(blocks, gathering, strict=True):
        yield from before
        yield from inside.forward(block.kind)


def _backward(job: LlmJob, stage: int, is_last: bool) -> Iterator[Action]:
    blocks, inside, whole = job.blocks(stage)[::-1], BlockTraffic(job), job.layout.keeps_weights_whole
    # A shared table stays whole between the passes, as the head has just used it.
    kept = [whole or (block.kind == "embedding" and job.shares_table) for block in blocks]
    gathering = _gathering(
        job, [() if keeps else b.units[::-1] for b, keeps in zip(blocks, kept, strict=True)]
    )
    scatter = f"scatter {stage}"
    for block, before in zip(blocks, gathering, strict=True):
        yield from before
        yield from inside.backward(block.kind)
        for unit in block.units[::-1] if is_last or not whole else ():
            yield Wait(scatter)  # FSDP holds the input of one reduce-scatter at a time
            for message in reductions(job, unit, is_last=is_last):
                if message.op == "reduce_scatter":
                    yield Start(scatter, message)
                else:
                    yield Start(f"reduce {unit.name}", message, after=scatter)


def _gathering(job: LlmJob, blocks: Sequence[Sequence[Unit]]) -> Iterator[list[Action]]:
    """Yield what precedes each block: FSDP waits for its weights, and starts to gather the next block's."""

    def start(units: Sequence[Unit]) -> list[Action]:
        return [Start(unit.name, message) for unit in units for message in gathers(job, unit)]

    for index, units in enumerate(blocks):
        unstarted = () if index else units
        following = blocks[index + 1] if index + 1 < len(blocks) else ()
        waits: list[Action] = [Wait(unit.name) for unit in units]
        yield start(unstarted[:1]) + waits[:1] + start([*unstarted[1:], *following]) + waits[1:]


def _ending(job: LlmJob, rank: int) -> Iterator[Action]:
    """Sum the gradients of the weights that several tp ranks, or both ends of the pipeline, have."""
    layout, place = job.layout, job.layout.index("pp", rank)

    def own_bytes(tensor: Tensor) -> int:
        rows, *rest = tensor.local_shape(layout)
        each = math.ceil(rows / layout.shard)
        return min(each, max(0, rows - each * layout.index("shard", rank))) * math.prod(rest) * _FP32_BYTES

    tensors = [tensor for unit in job.units_of(rank) for tensor in unit.tensors]
    if size_bytes := sum(own_bytes(each) for each in tensors if job.sums_over_tp(each)):
        yield Message("tp", "all_reduce", size_bytes)
    tables = [each for each in tensors if each.name == "table"]
    if job.llm.tied and layout.pp > 1 and (size_bytes := sum(map(own_bytes, tables))):
        yield Transfer(True, layout.pp - 1 - place, 0, size_bytes)
        yield Transfer(False, layout.pp - 1 - place, 0, size_bytes)
