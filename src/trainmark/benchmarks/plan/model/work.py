"""The work of a step at the hardware's nominal rates: all of the model that no parameter changes.

The messages are those of `parallel/`, which `breakdown` sends.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from trainmark.benchmarks.plan.model import kernels
from trainmark.benchmarks.plan.model.case import Case
from trainmark.benchmarks.plan.model.kernels import BlockKernels, Kernels
from trainmark.benchmarks.plan.model.parameters import Array
from trainmark.parallel import shape, traffic
from trainmark.parallel.actions import Action, Compute, Message, Start, Wait
from trainmark.parallel.block_traffic import BlockTraffic
from trainmark.parallel.job import Block, LlmJob

T = TypeVar("T")

BLOCKS = ("embedding", "layer", "head")
_UPDATE_BYTES = {"adamw": 34, "sgd": 26}  # the gradient's norm, the fp32 state in and out, and a bf16 copy
_CLEARING_BYTES = 4


class Exchanges(NamedTuple, Generic[T]):
    """The collectives of one block in one direction that compute waits for, on each of the two fabrics."""

    tp_links_s: T
    tp_network_s: T
    cp_links_s: T
    cp_network_s: T
    ep_links_s: T
    ep_network_s: T
    busy_s: T
    """The time for which they use the network, also beside compute."""
    messages: T


class Weights(NamedTuple, Generic[T]):
    """What a block's weights cost each time that they are gathered, reduced or updated."""

    gather_links_s: T
    gather_network_s: T
    gather_peers: T
    """The other ranks of each message that crosses the network, added up."""
    scatter_links_s: T
    scatter_network_s: T
    scatter_peers: T
    reduce_links_s: T
    reduce_network_s: T
    reduce_peers: T
    update_s: T
    own_numel: T
    whole_numel: T


class Stages(NamedTuple, Generic[T]):
    """How the layers are spread over a pipeline. A place is a rank's, with all its interleaved stages."""

    layers: T
    first_layers: T
    inner_layers: T
    """The most at a place between the ends."""
    last_layers: T
    best_balance: T
    """The busiest place's work / the mean, in the best split that keeps layers whole."""


class Schedule(NamedTuple, Generic[T]):
    flops_per_watt: T
    ranks: T
    pp: T
    interleave: T
    micro_batches: T
    regathers: T
    """1 if each micro-batch gathers the weights twice and reduces the gradients, else 0."""
    waits_in_turn: T
    """1 if a stage holds up the later ones while it gathers or scatters, as in trainmark's own engine."""
    send_links_s: T
    send_network_s: T
    tie_links_s: T
    tie_network_s: T
    """The exchange of a tied table's gradient between the ends of a pipeline."""


@dataclass(frozen=True)
class Work:
    """An array's axes are the block and the direction, where it has them, one of length 1, and the job.

    The axis of length 1 lets the model try several sets of parameters at once.
    """

    kernels: Kernels[Array]
    exchanges: Exchanges[Array]
    weights: Weights[Array]
    stages: Stages[Array]
    schedule: Schedule[Array]


class Description(NamedTuple):
    """One job's part of `Work`."""

    kernels: Array
    exchanges: Array
    weights: Array
    stages: Stages[float]
    schedule: Schedule[float]


def stack(descriptions: Sequence[Description]) -> Work:
    def fields(index: int) -> Array:
        by_job = np.array([each[index] for each in descriptions], dtype=np.float64)
        return np.ascontiguousarray(np.moveaxis(by_job, (-1, 0), (0, -1)))[..., None, :]

    return Work(
        Kernels(*fields(0)),
        Exchanges(*fields(1)),
        Weights(*fields(2)),
        Stages(*fields(3)),
        Schedule(*fields(4)),
    )


def work_of(cases: Iterable[Case]) -> Work:
    return stack([Describer().describe(each) for each in cases])


class Describer:
    """Describes cases that differ only in layout, batch and recomputation, and reuses what they share."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Any] = {}

    def describe(self, case: Case) -> Description:
        job, layout = case.job, case.job.layout
        # A job within one host, or one rack, may be placed otherwise than the same groups of a larger job.
        linked = min(case.hardware.linked_ranks(layout.ranks), layout.ranks)
        block = layout.tp, layout.cp, layout.ep, layout.sequence, job.batch_size, job.recompute, linked
        sends = layout.ranks, layout.pp, job.between_bytes, layout.tp, layout.shard
        return Description(
            *self._once(_passes, case, block),
            self.weights(case),
            self.stages(case),
            Schedule(
                case.hardware.flops_per_watt,
                layout.ranks,
                layout.pp,
                layout.interleave,
                job.micro_batches,
                not layout.keeps_weights_whole,
                case.hardware.device != "cuda" and layout.shard > 1,
                *self._once(_pipeline_messages, case, sends),
            ),
        )

    def weights(self, case: Case) -> Array:
        layout = case.job.layout
        return self._once(_weights, case, (layout.tp, layout.ep, layout.copies, layout.shard, layout.pp))

    def stages(self, case: Case) -> Stages[float]:
        return self._once(_stages, case, (case.job.layout.pp, case.job.layout.interleave))

    def _once(self, function: Callable[[Case], T], case: Case, key: Hashable) -> T:
        if (function, key) not in self._known:
            self._known[function, key] = function(case)
        found: T = self._known[function, key]
        return found


def _passes(case: Case) -> tuple[Array, Array]:
    job, sent = case.job, BlockTraffic(case.job)
    actions = [[list(sent.forward(kind)), list(sent.backward(kind))] for kind in BLOCKS]
    computed: Sequence[Sequence[Kernels[float]]]
    if case.hardware.device == "emulated":
        flop_s = job.flop_s(case.step_time, case.peak_flops)
        computed = [[kernels.emulated(flop_s * _flops(each)) for each in block] for block in actions]
    else:
        flop_s, own = 1 / case.hardware.gemm_flops[case.precision], BlockKernels(case)
        computed = [own.embedding(), own.layer(), own.head()]
    exchanges = [[_exchanges(case, each, flop_s) for each in block] for block in actions]
    return np.array(computed), np.array(exchanges)


def _flops(actions: Iterable[Action]) -> float:
    return sum(each.flops for each in actions if isinstance(each, Compute))


def _exchanges(case: Case, actions: Sequence[Action], flop_s: float) -> Exchanges[float]:
    """Of a collective that runs beside a product, only the time by which it outlasts the product counts."""
    waited_s, busy_s, messages = {axis: [0.0, 0.0] for axis in ("tp", "cp", "ep")}, 0.0, 0
    for index, action in enumerate(actions):
        if not isinstance(action, Message | Start):
            continue
        message = action if isinstance(action, Message) else action.message
        end = index if isinstance(action, Message) else actions.index(Wait(action.key), index)
        hidden_s = flop_s * _flops(actions[index:end])
        times_s = case.hardware.message_s(case.job.layout, message)
        for fabric, time_s in enumerate(times_s):
            waited_s[message.axis][fabric] += time_s * max(0.0, 1 - hidden_s / sum(times_s))
        busy_s, messages = busy_s + times_s[1], messages + 1
    return Exchanges._make([*waited_s["tp"], *waited_s["cp"], *waited_s["ep"], busy_s, messages])


def _one_of_each(job: LlmJob) -> list[Block]:
    llm = job.llm.model_copy(update={"layers": 1, "tied": job.shares_table})
    return replace(job, llm=llm, layout=replace(job.layout, pp=1, interleave=1)).blocks(0)


def _weights(case: Case) -> Array:
    job, layout, hardware = case.job, case.job.layout, case.hardware
    byte_s = 0.0 if hardware.device == "emulated" else 1 / hardware.memory_bytes_per_s
    rows = []
    for block in _one_of_each(job):
        costs = {op: np.zeros(3) for op in ("all_gather", "reduce_scatter", "all_reduce")}
        for unit in block.units:
            for message in (*traffic.gathers(job, unit), *traffic.reductions(job, unit)):
                links_s, network_s = hardware.message_s(layout, message)
                costs[message.op] += links_s, network_s, layout.size(message.group) - 1 if network_s else 0
        own = sum(unit.shard_numel(layout) for unit in block.units)
        whole = sum(unit.whole_numel(layout) for unit in block.units)
        cleared = whole if layout.keeps_weights_whole else own
        update_s = (own * _UPDATE_BYTES[case.optimizer] + cleared * _CLEARING_BYTES) * byte_s
        rows.append([*np.concatenate([*costs.values()]), update_s, own, whole])
    return np.array(rows)


def _stages(case: Case) -> Stages[float]:
    job, layout, layers = case.job, case.job.layout, case.job.llm.layers
    by_place = [0] * layout.pp
    for stage in range(layout.stages):
        by_place[stage % layout.pp] += len(layout.layers_of(stage, layers))
    flops = shape.forward_flops(job.llm, job.sequence_length)
    head = flops.head / flops.layer
    # The busiest place is one with layers alone, or else the last, whose head counts as `head` layers.
    alone = max(head, math.ceil((layers + math.ceil(head)) / layout.pp))
    with_head = head + max(0, math.ceil((layers - (layout.pp - 1) * math.floor(head)) / layout.pp))
    best_balance = min(alone, with_head) * layout.pp / (layers + head)
    return Stages(layers, by_place[0], max(by_place[1:-1], default=0), by_place[-1], best_balance)


def _pipeline_messages(case: Case) -> tuple[float, float, float, float]:
    job, layout = case.job, case.job.layout
    if layout.pp == 1:
        return 0.0, 0.0, 0.0, 0.0
    links_s, network_s = case.hardware.message_s(layout, Message("pp", "send_recv", job.between_bytes))
    # Where a host has several stages, none has both of its neighbours on other hosts.
    send_s, tie_s = (links_s, network_s / min(2, case.hardware.placement(layout, "pp").on_host)), (0.0, 0.0)
    if job.llm.tied:
        table = math.prod(shape.table(job.llm, layout.tp, "table").local_shape(layout))
        tie_s = case.hardware.message_s(layout, Message("pp", "send_recv", 4 * table // layout.shard))
    return *send_s, *tie_s
