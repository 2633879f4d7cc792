"""The peak of allocated memory on the fullest rank, in a framework with fused kernels and mixed precision.

`parallel/memory.py` follows the tensors of trainmark's own engine. That is too slow for a search, and counts
buffers of torch's pipeline stages that Megatron does not have.
"""

from trainmark.benchmarks.plan.model.case import Case
from trainmark.benchmarks.plan.model.work import Describer, Weights
from trainmark.parallel import schedule, shape
from trainmark.parallel.job import LlmJob
from trainmark.parallel.saved_state import PARAMETER_BYTES

MARGIN = 1.1
"""The forecast's 95% interval is from peak / MARGIN to peak x MARGIN."""
_FP32_BYTES = 4
_OWN, _WHOLE = (Weights._fields.index(name) for name in ("own_numel", "whole_numel"))


def checkpoint_bytes(case: Case) -> int:
    return shape.parameters(case.job.llm) * PARAMETER_BYTES[case.optimizer]


def peak_bytes(case: Case, describer: Describer) -> float:
    job, layout, stages = case.job, case.job.layout, describer.stages(case)
    blocks: list[list[float]] = describer.weights(case).tolist()
    embedding, layer, head = (_held_bytes(case, each[_OWN], each[_WHOLE]) for each in blocks)
    # A block's gradient is made whole before it is added or scattered. FSDP also holds two blocks' weights.
    layer_numel, table_numel = blocks[1][_WHOLE], max(blocks[0][_WHOLE], blocks[2][_WHOLE])
    passing = layer_numel * job.element_bytes
    if not layout.keeps_weights_whole:
        passing += layer_numel * job.element_bytes + max(layer_numel, table_numel) * job.gradient_bytes
    saved, working = _layer_bytes(job)
    logits = job.positions * job.batch_size * job.llm.vocab / layout.tp * job.element_bytes
    in_head = 2 * logits + table_numel * job.element_bytes

    def at(place: int, layers: float, ends: float, extra: float) -> float:
        activations = layers * saved * _in_flight(job, place)
        return ends + layers * layer + activations + passing + extra

    if layout.pp == 1:
        return at(0, stages.layers, embedding + head, max(in_head, working))
    return max(
        at(0, stages.first_layers, embedding, working),
        at(1, stages.inner_layers, 0.0, working),
        at(layout.pp - 1, stages.last_layers, head, max(in_head, working)),
    )


def _held_bytes(case: Case, own_numel: float, whole_numel: float) -> float:
    """What a block holds throughout a step."""
    job, state = case.job, own_numel * PARAMETER_BYTES[case.optimizer]
    if not job.layout.keeps_weights_whole:
        return state + own_numel * _FP32_BYTES
    is_own_copy = job.element_bytes < _FP32_BYTES or whole_numel > own_numel
    return state + whole_numel * (job.gradient_bytes + job.element_bytes * is_own_copy)


def _layer_bytes(job: LlmJob) -> tuple[float, float]:
    """Return what a layer saves for one micro-batch, and what it needs beyond that in its backward pass."""
    llm, layout, tokens = job.llm, job.layout, job.positions * job.batch_size
    visits = llm.top_k if llm.experts else 1
    up = visits * llm.ffn * (2 if llm.gated else 1)
    # Beside the inputs of two norms and two products, a token has q, k, v, attention's result and the MLP's.
    values = 2 * llm.hidden + 2 * llm.kv_head_count * llm.head_size + up + visits * llm.ffn
    values += 2 * visits * llm.hidden if llm.experts else 0
    value_bytes = tokens * job.element_bytes / layout.tp
    kept = 4 * job.between_bytes + values * value_bytes
    # Plain attention keeps its scores before and after dropout, and a mask of one byte.
    scores = llm.heads * job.sequence_length * tokens / layout.tp * (2 * job.element_bytes + 1)
    whole = kept + (scores if job.attention == "plain" else 0)
    saved = {"none": whole, "selective": kept, "full": job.between_bytes}[job.recompute]
    return saved, whole - saved + up * value_bytes + 2 * job.activation_bytes


def _in_flight(job: LlmJob, place: int) -> float:
    """The most micro-batches whose activations this place holds at once, for all its layers."""
    layout, batches = job.layout, job.micro_batches
    if layout.interleave == 1:
        return min(batches, layout.pp - place)
    each_round = batches // schedule.rounds(layout, batches)
    ahead = (layout.interleave - 1) * each_round + 2 * (layout.pp - 1 - place) + 1
    return min(batches, ahead / layout.interleave)
