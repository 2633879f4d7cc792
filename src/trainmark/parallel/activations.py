"""The activations of each block for one micro-batch, as the kernels of `training/llm/` make and free them."""

from typing import NamedTuple

from trainmark.parallel import shape
from trainmark.parallel.job import LlmJob

_FP32_BYTES = 4


class Moment(NamedTuple):
    """A point of a block's backward pass at which it may hold the most."""

    activations_bytes: int
    """Its activations and their gradients."""
    weights: tuple[str, ...]
    """The weights whose gradients it has computed by then, in order."""


class Activations(NamedTuple):
    saved_bytes: int
    """What the block keeps from its forward pass until its backward pass."""
    forward_bytes: int
    """The most that it holds during its forward pass."""
    backward: tuple[Moment, ...]


class _Part(NamedTuple):
    """Attention or the MLP, from the output of its norm on."""

    saved_bytes: int
    backward: tuple[Moment, ...]


class BlockActivations:
    def __init__(self, job: LlmJob, *, on_cpu: bool) -> None:
        self._job, self._on_cpu = job, on_cpu
        self._tokens, self._whole = job.positions * job.batch_size, job.activation_bytes
        self.between_bytes = job.between_bytes
        """The size of a block's input or output."""
        in_fp32 = self.between_bytes // job.element_bytes * _FP32_BYTES
        # On a GPU the norm is one kernel, which keeps only its input. A CPU keeps two fp32 tensors.
        self._norm = 2 * in_fp32 if on_cpu else self.between_bytes
        self._norm_backward = 4 * in_fp32 if on_cpu else 2 * self.between_bytes

    def embedding(self) -> Activations:
        copies = 2 if self._job.layout.tp > 1 else 1  # tp masks the rows of other ranks' tokens
        return Activations(0, copies * self._whole, (Moment(copies * self._whole, ("table",)),))

    def head(self) -> Activations:
        job, between = self._job, self.between_bytes
        values = self._tokens * shape.padded_vocab(job.llm, job.layout.tp) // job.layout.tp
        logits, in_fp32 = values * job.element_bytes, values * _FP32_BYTES
        saved = self._norm + between + logits
        backward = (
            Moment(saved + in_fp32 + (logits if logits < in_fp32 else 0), ()),
            Moment(saved + self._column_backward(self._whole, split=job.layout.sequence), ("table",)),
            Moment(self._norm + self._norm_backward, ("table", "norm")),
        )
        return Activations(saved, saved + in_fp32, backward)

    def layer(self) -> Activations:
        job, between, norm = self._job, self.between_bytes, self._norm
        attention, mlp = self._attention(), self._experts() if job.llm.experts else self._dense_mlp()
        first_half = norm + attention.saved_bytes
        saved, done = first_half + norm + mlp.saved_bytes, mlp.backward[-1].weights
        # The gradient of the residual stream is there throughout.
        in_mlp = [Moment(first_half + norm + between + size, names) for size, names in mlp.backward]
        in_mlp.append(Moment(first_half + norm + between + self._norm_backward, done))
        in_attention = [Moment(norm + between + size, done + names) for size, names in attention.backward]
        in_attention.append(Moment(norm + between + self._norm_backward, in_attention[-1].weights))
        if job.recompute != "full":
            return Activations(saved, saved + self._whole + 2 * between, (*in_mlp, *in_attention))
        # The layer's input stays, unless the norm keeps it anyway, and so does the repeated pass's output.
        more = (2 if self._on_cpu and job.element_bytes < _FP32_BYTES else 1) * between
        again = [Moment(saved + self._whole + 2 * between + more, ())]
        again += [Moment(size + more, names) for size, names in in_mlp]
        again += [Moment(size + more + between, names) for size, names in in_attention]
        return Activations(between, max(attention.saved_bytes, mlp.saved_bytes) + 2 * between, tuple(again))

    def _attention(self) -> _Part:
        job, llm, layout = self._job, self._job.llm, self._job.layout
        queries, between = self._whole // layout.tp, self.between_bytes
        kv = 2 * queries * llm.kv_head_count // llm.heads
        inner, passing, repeated = self._inside_attention(queries)
        all_kv = kv * layout.cp if layout.cp > 1 and not repeated else 0
        # Keys and values that it repeats for each query head are saved in place of the others.
        inputs = queries if repeated and layout.cp == 1 and job.recompute == "none" else queries + kv
        kept = {"none": inner, "selective": 0, "full": inner + all_kv}[job.recompute]
        saved = between + inputs + kept + queries
        of_input = self._column_backward(self._whole, split=layout.sequence)
        backward = (
            Moment(saved + queries + (self._whole if layout.sequence else 0), ("out",)),
            Moment(between + 2 * inputs + inner + queries + passing + 3 * all_kv, ("out",)),
            Moment(between + queries + kv + of_input, ("out", "qkv")),
        )
        return _Part(saved, backward)

    def _inside_attention(self, queries: int) -> tuple[int, int, bool]:
        """Return what it saves, what its backward pass adds, and whether it repeats the keys and values."""
        job, llm, cp = self._job, self._job.llm, self._job.layout.cp
        # A cp rank's queries are two runs. On the first rank they see 1 and 2 x cp runs of keys.
        run, key_runs = (job.positions, [1]) if cp == 1 else (job.positions // 2, [1, 2 * cp])
        pairs, is_plain = run**2 * sum(key_runs), job.attention == "plain"
        lacks_kernel = is_plain or (job.element_bytes == _FP32_BYTES and not self._on_cpu)
        repeats = lacks_kernel and llm.kv_head_count < llm.heads
        repeated = 2 * queries * sum(key_runs) // len(key_runs) if repeats else 0
        if is_plain:  # softmax keeps its result and the mask, and its backward pass has two more like it
            pair_bytes = job.batch_size * llm.heads // job.layout.tp * job.element_bytes
            return pairs * (pair_bytes + 1) + repeated, 2 * run**2 * max(key_runs) * pair_bytes, repeats
        mask = pairs * job.element_bytes if self._on_cpu and cp > 1 else 0
        return mask + repeated + (queries if cp > 1 else 0), queries, repeats

    def _dense_mlp(self) -> _Part:
        return self._mlp(self._whole, self.between_bytes, split=self._job.layout.sequence)

    def _experts(self) -> _Part:
        job, llm, tp = self._job, self._job.llm, self._job.layout.tp
        own = self._whole // tp
        routed = llm.experts * job.expert_capacity * (self._whole // job.positions)
        mlp, chosen = self._mlp(routed * tp, routed, split=tp > 1), llm.top_k * own
        saved = own + mlp.saved_bytes + chosen
        inside = (Moment(own + routed + size, names) for size, names in mlp.backward)
        return _Part(saved, (Moment(saved + 2 * chosen, ()), *inside))

    def _mlp(self, whole: int, inputs: int, *, split: bool) -> _Part:
        """`whole` is the size of its input once tp has gathered it, and `inputs` that of a rank's part."""
        llm = self._job.llm
        width = whole // llm.hidden * llm.ffn // self._job.layout.tp
        up = width * (2 if llm.gated else 1)
        saved = inputs + 2 * up  # the product's result, and as much again from the activation function
        backward = (
            Moment(saved + width + (whole if split else 0), ("down",)),
            Moment(saved + up, ("down",)),
            Moment(inputs + up + self._column_backward(whole, split=split), ("down", "up")),
        )
        return _Part(saved, backward)

    def _column_backward(self, whole: int, *, split: bool) -> int:
        """The input's gradient, and under sequence parallelism the gathered input and the scattered sum."""
        return 2 * whole + whole // self._job.layout.tp if split else whole
