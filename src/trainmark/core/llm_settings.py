"""The settings of `model=llm`: its shape, its presets, and the degrees of parallelism."""

from collections.abc import Container
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from trainmark.core.errors import UsageError
from trainmark.core.fields import Count, Flag, Index, Maybe, Section
from trainmark.core.jobs import RankCount

Layers = Annotated[Count, Field(le=10_000)]


def _preset(sequence_length: int, **shape: int) -> dict[str, Any]:
    return {"llm": shape, "sequence_length": sequence_length, "batch_size": 1, "precision": "bf16"}


PRESETS = {
    "llama3-8b": _preset(8192, layers=32, hidden=4096, heads=32, kv_heads=8, ffn=14336, vocab=128256),
    "llama3-70b": _preset(8192, layers=80, hidden=8192, heads=64, kv_heads=8, ffn=28672, vocab=128256),
    "llama3-405b": _preset(8192, layers=126, hidden=16384, heads=128, kv_heads=8, ffn=53248, vocab=128256),
    "gpt3-175b": _preset(
        2048, layers=96, hidden=12288, heads=96, ffn=49152, vocab=50257, gated=False, tied=True
    ),
    "mixtral-8x7b": _preset(
        32768, layers=32, hidden=4096, heads=32, kv_heads=8, ffn=14336, vocab=32000, experts=8, top_k=2
    ),
}
"""The settings that each preset gives, unless the user does."""
LLM_MODELS = ("llm", *PRESETS)


class Llm(Section):
    layers: Layers = 4
    """Decoder layers"""
    hidden: Count = 256
    """Hidden size"""
    heads: Count = 8
    """Attention heads"""
    kv_heads: Maybe[Count] = None
    """Key and value heads; none means as many as llm.heads"""
    ffn: Count = 1024
    """Width of the MLP, or of one expert"""
    vocab: Count = 4096
    """Distinct tokens"""
    gated: Flag = True
    """Whether the MLP is gated (SwiGLU) or plain (GELU)"""
    tied: Flag = False
    """Whether the output layer shares the embedding's weight"""
    experts: Annotated[Index, Field(le=4096)] = 0
    """Experts in each layer; 0 means a dense MLP"""
    top_k: Count = 2
    """Experts that each token visits"""

    @property
    def kv_head_count(self) -> int:
        return self.kv_heads or self.heads

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hidden % (2 * self.heads):
            raise ValueError(
                f"llm.hidden={self.hidden} must be a multiple of twice llm.heads={self.heads}, since rotary "
                "positions turn a head's values in pairs"
            )
        if self.heads % self.kv_head_count:
            raise ValueError(f"llm.heads={self.heads} must be a multiple of llm.kv_heads={self.kv_heads}")
        if 0 < self.experts < self.top_k:
            raise ValueError(f"llm.top_k={self.top_k} must be at most llm.experts={self.experts}")
        return self


class Parallel(Section):
    tp: RankCount = 1
    """Tensor parallelism: the ranks that share each matrix"""
    pp: RankCount = 1
    """Pipeline parallelism: the ranks that share the layers"""
    cp: RankCount = 1
    """Context parallelism: the ranks that share each sequence"""
    ep: RankCount = 1
    """Expert parallelism: the data-parallel ranks that share a layer's experts"""
    interleave: Layers = 1
    """Pipeline stages on each rank"""
    sequence: Flag = False
    """Sequence parallelism, which splits the activations between layers among the tp ranks"""
    shard_size: Maybe[RankCount] = None
    """The ranks that share one copy under fsdp or zero1; none means all, and fewer gives HSDP"""

    @property
    def model_ranks(self) -> int:
        """The ranks that work on one micro-batch."""
        return self.tp * self.pp * self.cp

    def data_ranks(self, ranks: int) -> int:
        """The degree of data parallelism at this world size."""
        return max(1, ranks // self.model_ranks)

    @property
    def splits_model(self) -> bool:
        return self.model_ranks * self.ep > 1


def refuse_dp(keys: Container[str]) -> None:
    """As an unknown key, it would get another axis for a hint, which would be another job."""
    if "parallel.dp" in keys:
        raise UsageError("parallel.dp is not a setting: it is the ranks / (tp x pp x cp), so set it with -n")
