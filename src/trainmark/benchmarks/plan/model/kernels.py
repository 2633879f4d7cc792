"""The compute of each block for one micro-batch, from the shapes of its matrices.

Times are at the hardware's nominal rates. `step.py` weighs them with the parameters.
"""

import math
from typing import Generic, NamedTuple, TypeVar

from trainmark.benchmarks.plan.model.case import Case
from trainmark.parallel import shape

T = TypeVar("T")

_WAVE_OUTPUTS = 128 * 128 * 256  # about 128 multiprocessors each make a tile of 128 x 256 at a time
_ALIGNMENT = 8
_HEAD_MULTIPLE = 32  # flash attention pads a head to a multiple of this
_SOFTMAX_AS_HEAD = 32  # the softmax of a score costs as much as this many more values in a head
_DIAGONAL = 256  # flash attention computes whole blocks along the mask's diagonal
_FLASH_BACKWARD = 2.5  # five products, where the forward pass has two
_GRADIENT_BYTES = 8  # an fp32 gradient is read and written, to add a micro-batch's


class Kernels(NamedTuple, Generic[T]):
    """One block in one direction. Each field is a number, or an array with a number for each job."""

    matmul_s: T
    fp8_s: T
    last_wave_s: T
    """One more wave of tiles for each product."""
    unaligned_s: T
    """The products that have a side which is no multiple of 8, and so miss the fast kernels."""
    flash_s: T
    scores_s: T
    """The memory traffic of plain attention's scores."""
    operands_s: T
    """The memory traffic of the products."""
    eager_s: T
    compiled_s: T
    """The memory traffic of the elementwise kernels, in whichever of the two ways they run."""
    loss_s: T
    selective_s: T
    """The forward products that selective recomputation could repeat."""
    launches: T


def _kernels(**values: float) -> Kernels[float]:
    return Kernels(*(values.get(name, 0.0) for name in Kernels._fields))


def _sum(*parts: Kernels[float]) -> Kernels[float]:
    return Kernels(*map(math.fsum, zip(*parts, strict=True)))


Passes = tuple[Kernels[float], Kernels[float]]
"""The forward pass and the backward pass."""


def emulated(seconds: float) -> Kernels[float]:
    return _kernels(matmul_s=seconds)


class BlockKernels:
    def __init__(self, case: Case) -> None:
        self._case, self._job, job = case, case.job, case.job
        self._tokens = job.positions * job.batch_size
        self._flops = case.hardware.gemm_flops["bf16" if case.precision == "fp8" else case.precision]
        self._value_s = job.element_bytes / case.hardware.memory_bytes_per_s
        self._between = job.between_bytes / job.element_bytes

    def embedding(self) -> Passes:
        job = self._job
        table = shape.padded_vocab(job.llm, job.layout.tp) * job.llm.hidden / job.layout.tp
        return self._elementwise(4 * self._between, 6), self._elementwise(2 * self._between + 4 * table, 6)

    def head(self) -> Passes:
        """The loss takes the logits to fp32 and passes over them several times, in each direction."""
        llm, tp = self._job.llm, self._job.layout.tp
        vocab = llm.vocab // tp  # whether a framework pads it is left to the parameter `unaligned`
        forward, backward = self._linear(self._tokens, llm.hidden, vocab, may_be_fp8=False)
        loss = _kernels(loss_s=3 * self._tokens * vocab * self._value_s, launches=8)
        return _sum(forward, loss), _sum(backward, loss)

    def layer(self) -> Passes:
        job, llm, tp, tokens = self._job, self._job.llm, self._job.layout.tp, self._tokens
        qkv = (llm.heads + 2 * llm.kv_head_count) * llm.head_size / tp
        up, down = llm.ffn * (2 if llm.gated else 1) / tp, llm.ffn / tp
        routed = tokens * (llm.top_k if llm.experts else 1)
        experts = max(1, llm.experts // job.layout.ep)
        linears = [
            self._linear(tokens, llm.hidden, qkv),
            self._linear(tokens, llm.hidden / tp, llm.hidden),
            self._linear(routed / experts, llm.hidden, up, experts),
            self._linear(routed / experts, down, llm.hidden, experts),
        ]
        # Two norms and two residual sums, the rotation of the heads, and the activation function.
        values, launches = 10 * self._between + 2 * tokens * qkv + routed * (up + down), 8 + 12 * llm.gated
        if llm.experts:  # the tokens are sorted by expert, and then sorted back
            values, launches = values + 8 * routed * llm.hidden / tp, launches + 16
        attention = self._attention()
        forward = _sum(*(each[0] for each in linears), attention[0], self._elementwise(values, launches))
        backward = [*(each[1] for each in linears), attention[1], self._elementwise(1.5 * values, launches)]
        if job.recompute == "full":
            backward.append(forward)
        elif job.recompute == "selective" and job.attention == "plain":
            backward.append(attention[0])
        elif job.recompute == "selective":  # flash attention keeps no scores, so frameworks repeat other work
            backward.append(_kernels(selective_s=forward.matmul_s + forward.fp8_s + forward.flash_s))
        return forward, _sum(*backward)

    def _linear(
        self, rows: float, inputs: float, outputs: float, count: int = 1, *, may_be_fp8: bool = True
    ) -> Passes:
        """`count` products of one shape, in one kernel. Backward has one for each of the two gradients."""
        is_fp8 = may_be_fp8 and self._case.precision == "fp8"
        flops = self._case.hardware.gemm_flops["fp8"] if is_fp8 else self._flops
        product_s, wave_s = 2 * count * rows * inputs * outputs / flops, 2 * _WAVE_OUTPUTS / flops
        weights, activations = count * inputs * outputs, count * rows * (inputs + outputs)
        gradient = weights * _GRADIENT_BYTES / self._job.element_bytes
        unaligned_s = product_s if inputs % _ALIGNMENT or outputs % _ALIGNMENT else 0.0
        name = "fp8_s" if is_fp8 else "matmul_s"
        forward = _kernels(
            **{name: product_s},
            last_wave_s=wave_s * inputs,
            unaligned_s=unaligned_s,
            operands_s=(activations + weights) * self._value_s,
            launches=1,
        )
        backward = _kernels(
            **{name: 2 * product_s},
            last_wave_s=wave_s * (outputs + rows),
            unaligned_s=2 * unaligned_s,
            operands_s=(2 * activations + weights + gradient) * self._value_s,
            launches=2,
        )
        if not is_fp8:
            return forward, backward
        # Each direction finds its input's largest value, and writes that input in fp8 and transposed.
        casts = (self._elementwise(2 * count * rows * side, 2) for side in (inputs, outputs))
        return _sum(forward, next(casts)), _sum(backward, next(casts))

    def _attention(self) -> Passes:
        job, llm = self._job, self._job.llm
        rows = self._tokens * llm.heads / job.layout.tp
        if job.attention == "plain":  # the scores are written, masked, normalised, dropped out and read
            scores = rows * job.sequence_length
            product_s, traffic_s = 4 * scores * llm.head_size / self._flops, scores * self._value_s
            return (
                _kernels(matmul_s=product_s, scores_s=6 * traffic_s, launches=5),
                _kernels(matmul_s=2 * product_s, scores_s=9 * traffic_s, launches=7),
            )
        head = _HEAD_MULTIPLE * math.ceil(llm.head_size / _HEAD_MULTIPLE) + _SOFTMAX_AS_HEAD
        flash_s = 2 * rows * (job.sequence_length + _DIAGONAL) * head / self._flops
        return _kernels(flash_s=flash_s, launches=2), _kernels(flash_s=_FLASH_BACKWARD * flash_s, launches=3)

    def _elementwise(self, values: float, launches: float) -> Kernels[float]:
        if self._case.is_compiled:
            return _kernels(compiled_s=values * self._value_s, launches=launches / 2)
        return _kernels(eager_s=values * self._value_s, launches=launches)
