"""The time of a step, and where it goes, for many jobs at once."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np

from trainmark.benchmarks.plan.model.parameters import Array, Parameters, from_scale
from trainmark.benchmarks.plan.model.work import Work

T = TypeVar("T")

_EMBEDDING, _LAYER, _HEAD = range(3)
_FORWARD, _BACKWARD = range(2)
_SMOOTHNESS = 4  # a GPU and its host are never quite as fast as the slower of the two
_TINY_S = 1e-12


class Parts(NamedTuple, Generic[T]):
    """The parts of a step as `breakdown` names them, in seconds and as means over the ranks."""

    compute: T
    bubble: T
    tp: T
    pp: T
    cp: T
    ep: T
    dp: T
    optimizer: T
    other: T


def step_s(work: Work, points: Array) -> Array:
    """Return a row for each trial, with a column for each job.

    The axes of `points` are the trial, the job and the parameter. The first two may be left out.
    """
    return sum(parts_s(work, points), start=np.zeros(1))


def parts_s(work: Work, points: Array) -> Parts[Array]:
    values = Parameters(*np.moveaxis(from_scale(np.array(points, ndmin=3)), -1, 0))
    stages, schedule = work.stages, work.schedule
    pp, interleave, batches = schedule.pp, schedule.interleave, schedule.micro_batches
    compute_s, tp_s, cp_s, ep_s, idle_s = _block_times_s(work, values)
    passes_s = compute_s + tp_s + cp_s + ep_s + idle_s

    def of_mean_rank(times_s: Array) -> Array:
        both_s = times_s.sum(axis=1)
        mean_s: Array = batches * (both_s[_EMBEDDING] + stages.layers * both_s[_LAYER] + both_s[_HEAD]) / pp
        return mean_s

    # A stage waits for each message that it receives. The model's two ends each receive one less.
    send_s = values.pp_exposed * _on_fabrics(values, schedule.send_links_s, schedule.send_network_s)
    pp_s = batches * send_s * (2 * interleave - 2 / pp)
    embedding_s, layer_s, head_s = passes_s.sum(axis=1)
    ends_s = np.maximum(embedding_s + stages.first_layers * layer_s, head_s + stages.last_layers * layer_s)
    inner_s = np.where(pp > 2, stages.inner_layers * layer_s + send_s, 0.0)
    as_split_s = batches * (np.maximum(ends_s, inner_s) + (2 * interleave - 1) * send_s)
    mean_s = of_mean_rank(passes_s) + pp_s
    best_s = np.minimum(mean_s * stages.best_balance, as_split_s)
    busiest_s = np.where(pp > 1, best_s + values.imbalance * (as_split_s - best_s), mean_s)
    # These are the two bounds of `step_length` in parallel/pipeline_work.py.
    filled_s = busiest_s + (pp * mean_s - busiest_s) / (batches * interleave)
    first_through_s = pp * mean_s / batches + busiest_s * (batches - 1) / (batches * interleave)
    pipeline_s = np.maximum(filled_s, first_through_s)

    jitter_s = values.jitter * np.log2(np.maximum(schedule.ranks / 8, 1.0)) * pipeline_s
    return Parts(
        compute=of_mean_rank(compute_s),
        bubble=np.maximum(pipeline_s - mean_s, 0.0),
        tp=of_mean_rank(tp_s),
        pp=pp_s + _on_fabrics(values, schedule.tie_links_s, schedule.tie_network_s),
        cp=of_mean_rank(cp_s),
        ep=of_mean_rank(ep_s),
        dp=_exposed_dp_s(work, values, passes_s),
        optimizer=_at_first_place(work, work.weights.update_s),
        other=of_mean_rank(idle_s) + jitter_s + values.step_overhead_s,
    )


def _on_fabrics(values: Parameters[Array], links_s: Array, network_s: Array) -> Array:
    return values.links * links_s + values.network * network_s


def _block_times_s(work: Work, values: Parameters[Array]) -> tuple[Array, Array, Array, Array, Array]:
    """Return the compute, the waits for tp, cp and ep, and the wait for the host to launch kernels."""
    own, sent = work.kernels, work.exchanges
    throttling = np.cbrt(1 + (values.joules_per_flop * work.schedule.flops_per_watt) ** 3)
    products_s = own.matmul_s + values.fp8 * own.fp8_s + values.selective * own.selective_s
    products_s = products_s + values.unaligned * own.unaligned_s
    compute_s = (
        values.matmul
        * throttling
        * (products_s + values.last_wave * own.last_wave_s + values.flash * own.flash_s)
        + values.operands * own.operands_s
        + values.loss * own.loss_s
        + own.scores_s
        + values.elementwise * (own.eager_s + values.compiled * own.compiled_s)
    )
    tp_s = values.tp_exposed * _on_fabrics(values, sent.tp_links_s, sent.tp_network_s)
    cp_s = values.cp_exposed * _on_fabrics(values, sent.cp_links_s, sent.cp_network_s)
    ep_s = values.ep_exposed * _on_fabrics(values, sent.ep_links_s, sent.ep_network_s)
    device_s = compute_s + tp_s + cp_s + ep_s
    host_s = values.launch_s * (own.launches + values.collective_launches * sent.messages)
    slower_s = (device_s**_SMOOTHNESS + host_s**_SMOOTHNESS) ** (1 / _SMOOTHNESS)
    return compute_s, tp_s, cp_s, ep_s, np.maximum(slower_s - device_s, 0.0)


def _at_first_place(work: Work, by_block: Array) -> Array:
    has_head = work.schedule.pp == 1
    total: Array = (
        by_block[_EMBEDDING] + work.stages.first_layers * by_block[_LAYER] + has_head * by_block[_HEAD]
    )
    return total


def _exposed_dp_s(work: Work, values: Parameters[Array], passes_s: Array) -> Array:
    """Follow the pipeline's first place, which begins and ends the step.

    Nothing hides the gathers before its first layer, or the reductions after that layer. The other messages
    run beside the other blocks' passes.
    """
    weights, schedule = work.weights, work.schedule
    gather_s = _on_fabrics(values, weights.gather_links_s, weights.gather_network_s)
    scatter_s = _on_fabrics(values, weights.scatter_links_s, weights.scatter_network_s)
    reduce_s = _on_fabrics(values, weights.reduce_links_s, weights.reduce_network_s)
    gather_s = gather_s + values.peer_s * weights.gather_peers
    scatter_s = scatter_s + values.peer_s * weights.scatter_peers
    reduce_s = reduce_s + values.peer_s * weights.reduce_peers
    busy_s = values.network * work.exchanges.busy_s
    has_head, regathers, in_turn = schedule.pp == 1, schedule.regathers, schedule.waits_in_turn
    # Between a rank's interleaved stages come the passes of the round's other micro-batches.
    later = np.minimum(schedule.micro_batches, schedule.pp) * (schedule.interleave - 1)
    stretch = np.where(in_turn, 1.0, (1 + later) / schedule.interleave)

    def outlasting_s(messages_s: Array, direction: int) -> Array:
        """What of these messages the passes do not hide. They share the network with the passes' own."""
        own_s = passes_s[:, direction]
        all_s = _at_first_place(work, own_s) + _TINY_S
        window_s = stretch * np.maximum(all_s - np.where(has_head, own_s[_HEAD], own_s[_LAYER]), 0.0)
        busy = np.minimum(_at_first_place(work, busy_s[:, direction]) / all_s, 1.0)
        hidden_s = (1 - busy) * np.minimum(np.maximum(messages_s, 0.0), window_s)
        exposed_s: Array = np.maximum(messages_s, 0.0) - (1 - values.dp_exposed) * hidden_s
        return exposed_s

    def forward_s() -> Array:
        first_s = gather_s[_EMBEDDING] + gather_s[_LAYER]
        exposed_s = first_s + outlasting_s(_at_first_place(work, gather_s) - first_s, _FORWARD)
        stalled_s = np.maximum(exposed_s - gather_s[_EMBEDDING], 0.0) / schedule.interleave
        later_s = (schedule.pp - 1) * stalled_s + ~has_head * gather_s[_HEAD]
        total_s: Array = exposed_s + in_turn * later_s
        return total_s

    def backward_s(reducing_s: Array) -> Array:
        ends_s = regathers * gather_s[_HEAD] + reducing_s[_LAYER] + reducing_s[_EMBEDDING]
        all_s = _at_first_place(work, regathers * gather_s + reducing_s)
        stalled_s = outlasting_s(all_s - ends_s, _BACKWARD)
        later_s = (schedule.pp - 1) * stalled_s / schedule.interleave + ~has_head * scatter_s[_HEAD]
        exposed_s: Array = ends_s + stalled_s + in_turn * later_s
        return exposed_s

    earlier = regathers * (schedule.micro_batches - 1)
    total_s: Array = (1 + earlier) * forward_s() + earlier * backward_s(scatter_s)
    return total_s + backward_s(scatter_s + reduce_s)
