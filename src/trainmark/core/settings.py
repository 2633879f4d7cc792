"""The settings that the benchmarks share. A benchmark's own settings are in its folder."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from trainmark.core.fields import (
    Bytes,
    Choice,
    Count,
    Duration,
    Flag,
    Fraction,
    Index,
    Many,
    Maybe,
    Ratio,
    Seconds,
    Section,
)
from trainmark.core.jobs import DEFAULT_TIMEOUT_S, Device, RankCount, Timeout
from trainmark.core.llm_settings import LLM_MODELS, PRESETS, Layers, Llm, Parallel

BUILT_IN_MODELS = ("tensors", "mlp", "cnn", "transformer", *LLM_MODELS)
DEFAULT_STEP_S = 0.2
QUICK = {"steps": 10, "warmup": 2, "duration": 5.0}
_OTHER_STRATEGY_NAMES = {"hsdp": "HSDP is fsdp with parallel.shard_size", "zero3": "ZeRO-3 is fsdp"}

ALWAYS_READ = ("ranks", "device", "timeout", "warmup")
READ_ON_REQUEST = (
    "steps",
    "balance",
    "duration",
    "fault",
    "heartbeat_timeout",
    "tolerance",
    "inject.ballast_rank",
    "inject.ballast",
    "inject.corrupt_rank",
)
"""A benchmark that uses one of these lists it in `reads`. One that needs a model reads all the others."""


class Targets(Section):
    """The limit of each built-in target, as an attribute with the name of its metric."""

    model_config = ConfigDict(extra="allow")

    def limit(self, name: str) -> float:
        return float(getattr(self, name))


class Inject(Section):
    slow_rank: Maybe[Index] = None
    """The rank to slow down"""
    slow_by: Maybe[Ratio] = None
    """The fraction by which that rank's compute takes longer, such as 0.25"""
    sync_delay: Maybe[Seconds] = None
    """Time added to the last gradient bucket"""
    ballast_rank: Maybe[Index] = None
    """The rank that holds extra memory"""
    ballast: Maybe[Bytes] = None
    """The extra memory that inject.ballast_rank holds"""
    corrupt_rank: Maybe[Index] = None
    """The rank whose matrix products get one wrong bit, in health and accept"""

    @model_validator(mode="after")
    def _in_pairs(self) -> Self:
        for rank, amount in (("slow_rank", "slow_by"), ("ballast_rank", "ballast")):
            if (getattr(self, rank) is None) != (getattr(self, amount) is None):
                raise ValueError(f"inject.{rank} and inject.{amount} go together; give both")
        return self

    def slowness(self, rank: int) -> float:
        return (self.slow_by or 0.0) if rank == self.slow_rank else 0.0


class Mlp(Section):
    layers: Layers = 4
    """Hidden layers"""
    width: Count = 1024
    """Units in a layer"""


class Cnn(Section):
    blocks: Annotated[Many[Layers], Field(min_length=1, max_length=16)] = (3, 4, 6, 3)
    """Bottleneck blocks in each stage"""
    width: Count = 64
    """Channels of the first stage"""
    image_size: Count = 224
    """Height and width of an image"""
    classes: Count = 1000
    """Output classes"""


class Transformer(Section):
    layers: Layers = 12
    """Decoder blocks"""
    width: Count = 768
    """Hidden size"""
    heads: Count = 12
    """Attention heads"""
    vocab_size: Count = 50257
    """Distinct tokens"""
    context: Count = 1024
    """Positions that have an embedding"""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError(
                f"transformer.width={self.width} must be a multiple of transformer.heads={self.heads}"
            )
        return self


def _is_unset(value: object) -> bool:
    return str(value).strip().lower() in ("none", "null")


class Settings(Section):
    """Times are in seconds, and sizes in bytes.

    In a run, it also holds the top-level keys of every built-in benchmark, as extra attributes.
    """

    model_config = ConfigDict(extra="allow")

    ranks: Annotated[Many[RankCount], Field(min_length=1)] = (1, 2, 4, 8)
    """World sizes; the same as -n"""
    device: Choice[Literal["auto", Device]] = "auto"
    """auto, cuda, cpu or emulated; the same as --device"""
    timeout: Timeout = DEFAULT_TIMEOUT_S
    """How long a rank may go without progress; the same as --timeout"""
    model: str = "tensors"
    """tensors, mlp, cnn, transformer, llm, a preset such as llama3-8b, hf:NAME, or FILE.py:FUNC"""
    tensor_dims: Annotated[Many[Count], Field(min_length=1)] = (1024, 1024)
    """Shape of each tensor of the tensors model"""
    tensor_count: Layers = 2
    """Tensors in the tensors model"""
    mlp: Mlp = Field(default_factory=Mlp)
    cnn: Cnn = Field(default_factory=Cnn)
    transformer: Transformer = Field(default_factory=Transformer)
    llm: Llm = Field(default_factory=Llm)
    parallel: Parallel = Field(default_factory=Parallel)
    sequence_length: Count = 128
    """Tokens in a sample, for a language model"""
    batch_size: Count = 64
    """Samples in a rank's micro-batch; in strong mode, for all ranks together"""
    global_batch: Maybe[Count] = None
    """Samples in a step on all ranks together, which sets accumulate at each world size"""
    steps: Count = 100
    """Measured steps at each world size"""
    warmup: Index = 5
    """Unmeasured steps before the measured ones"""
    step_time: Maybe[Seconds] = DEFAULT_STEP_S
    """Compute time of one micro-batch, when emulated or for the tensors model"""
    accelerator: Maybe[Choice[str]] = None
    """The GPU to assume or to require, such as h100; none means the one that is found"""
    catalogue: Maybe[str] = None
    """A YAML file that adds accelerators to the catalogue, or changes their figures"""
    mode: Choice[Literal["weak", "strong"]] = "weak"
    """weak or strong scaling"""
    strategy: Choice[Literal["ddp", "fsdp", "zero1"]] = "ddp"
    """ddp, fsdp or zero1"""
    optimizer: Choice[Literal["sgd", "adamw"]] = "sgd"
    """sgd or adamw; llm and its presets default to adamw"""
    recompute: Choice[Literal["none", "selective", "full"]] = "none"
    """none, or compute attention (selective) or each layer (full) again in the backward pass"""
    attention: Choice[Literal["flash", "plain"]] = "flash"
    """flash, or plain attention that keeps its scores, for llm"""
    compile: Flag = False
    """Whether to use torch.compile"""
    precision: Choice[Literal["fp32", "bf16", "fp16"]] = "fp32"
    """fp32, or mixed precision with bf16 or fp16"""
    bucket_size: Maybe[Annotated[Bytes, Field(ge=1, le=2**40)]] = None
    """Size of a DDP gradient bucket; none means DDP's default"""
    compression: Choice[Literal["none", "fp16", "bf16"]] = "none"
    """none, or send gradients as fp16 or bf16"""
    find_unused_parameters: Literal["auto"] | bool = "auto"
    """true or false, as in DDP; auto trains a model whether or not it leaves parameters unused"""
    accumulate: Count = 1
    """Micro-batches in a step; gradients are synchronised after the last"""
    balance: Choice[Literal["none", "speed", "memory"]] = "none"
    """none, or share the global batch among the ranks by their speed or memory"""
    duration: Duration = 60.0
    """How long the load or the rehearsal lasts"""
    fault: Choice[Literal["kill", "hang"]] = "kill"
    """kill (SIGKILL) or hang (SIGSTOP)"""
    heartbeat_timeout: Timeout = 2.0
    """Time without a heartbeat after which recovery and rehearsal count a rank as lost"""
    tolerance: Fraction = 0.1
    """How far a host, link or rank may fall below its peers before it counts as slow"""
    seed: Index = 0
    """Seeds weights and inputs"""
    inject: Inject = Field(default_factory=Inject)
    targets: Targets = Field(default_factory=Targets)

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_model(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Fill in the defaults that depend on the model."""
        model = str(given.get("model", "")).strip().lower()
        defaults = dict(PRESETS.get(model, {}))
        if model in LLM_MODELS:
            defaults["optimizer"] = "adamw"
        if isinstance(own_shape := given.get("llm", {}), dict):
            given = given | {"llm": defaults.get("llm", {}) | own_shape}
        if _is_unset(given.get("step_time")):
            has_flops = model in LLM_MODELS or model.startswith("hf:")
            from_flops = has_flops and not _is_unset(given.get("accelerator"))
            given = given | {"step_time": None if from_flops else DEFAULT_STEP_S}
        return defaults | given

    @field_validator("ranks")
    @classmethod
    def _ascending(cls, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(sizes)))

    @field_validator("compression", "balance", "recompute", mode="before")
    @classmethod
    def _null_is_none(cls, value: object) -> object:
        return "none" if value is None else value

    @field_validator("strategy", mode="before")
    @classmethod
    def _not_another_name(cls, value: object) -> object:
        if remark := _OTHER_STRATEGY_NAMES.get(str(value).strip().lower()):
            raise ValueError(f"must be ddp, fsdp or zero1; {remark}")
        return value

    @field_validator("find_unused_parameters", mode="before")
    @classmethod
    def _flag_or_auto(cls, value: object) -> object:
        words = {"true": True, "false": False, "auto": "auto", "none": "auto"}
        if (word := str(value).strip().lower()) not in words:
            raise ValueError("must be true, false or auto")
        return words[word]

    @field_validator("model")
    @classmethod
    def _known_kind(cls, model: str) -> str:
        model = model.strip()
        if model.lower() in BUILT_IN_MODELS:
            return model.lower()
        if model.lower().startswith("hf:") and model[3:]:
            return "hf:" + model[3:]
        source, _, function = model.rpartition(":")
        if source and function.isidentifier():
            return model
        raise ValueError(f"must be {', '.join(BUILT_IN_MODELS)}, hf:NAME, FILE.py:FUNC or module:FUNC")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.bucket_size is not None and (self.strategy != "ddp" or self.is_llm):
            needs = "is not for llm: it" if self.strategy == "ddp" else "needs strategy=ddp: FSDP"
            raise ValueError(f"bucket_size {needs} sends one message for each layer")
        if self.balance != "none" and self.strategy != "ddp":
            raise ValueError("balance needs strategy=ddp: under FSDP no rank can be measured on its own")
        if self.balance != "none" and self.compile:
            raise ValueError("balance needs compile=false: each new share of the batch would compile again")
        if self.balance != "none" and self.is_llm:
            raise ValueError("balance is not for llm, whose ranks all take micro-batches of one size")
        if self.parallel.splits_model and not self.is_llm:
            raise ValueError(
                "parallel.tp, .pp, .cp and .ep need model=llm, one of its presets or hf:NAME; other models "
                "are sharded with strategy=fsdp"
            )
        if self.parallel.shard_size and self.strategy == "ddp":
            raise ValueError("parallel.shard_size needs strategy=fsdp or zero1: DDP shards nothing")
        if self.global_batch and (self.accumulate > 1 or self.mode == "strong"):
            other = "accumulate" if self.accumulate > 1 else "mode=strong"
            raise ValueError(f"global_batch fixes the samples in a step, so leave out {other}")
        if self.model == "transformer" and self.sequence_length > self.transformer.context:
            raise ValueError(
                f"sequence_length={self.sequence_length} must be at most "
                f"transformer.context={self.transformer.context}"
            )
        return self

    @property
    def is_llm(self) -> bool:
        """Whether the built-in decoder trains. It stands in for an hf: model where that needs a shape."""
        needs_shape = self.parallel.splits_model or bool(self.device == "emulated" and self.accelerator)
        return self.model in LLM_MODELS or (self.model.startswith("hf:") and needs_shape)

    @property
    def has_fixed_step(self) -> bool:
        """Whether compute lasts a set time, instead of as long as a real model takes."""
        return self.device == "emulated" or self.model == "tensors"

    @property
    def runs_own_model(self) -> bool:
        """Whether the forward pass is the user's or Hugging Face's, and so may skip parameters."""
        return self.device != "emulated" and self.model not in BUILT_IN_MODELS and not self.is_llm

    def data_ranks(self, ranks: int) -> int:
        """The degree of data parallelism at this world size."""
        return self.parallel.data_ranks(ranks)

    def rank_batch(self, ranks: int) -> int:
        return self.batch_size // self.data_ranks(ranks) if self.mode == "strong" else self.batch_size

    def micro_batches(self, ranks: int) -> int:
        """The number of micro-batches in a step at this world size."""
        if self.global_batch is None:
            return self.accumulate
        return max(1, self.global_batch // (self.batch_size * self.data_ranks(ranks)))

    def at(self, ranks: int) -> Self:
        """These settings with `global_batch` turned into the `accumulate` of this world size."""
        return self.model_copy(update={"accumulate": self.micro_batches(ranks), "global_batch": None})

    @property
    def sample_s(self) -> float:
        """The fixed compute time of one sample. It is 0 where the model's FLOPs set the time instead."""
        return (self.step_time or 0.0) / self.batch_size

    def batch_s(self, ranks: int) -> float:
        """The fixed compute time of one of a rank's batches."""
        return (self.step_time or 0.0) * self.rank_batch(ranks) / self.batch_size

    def fixed_step_s(self, ranks: int) -> float:
        """The fixed compute time of a step on the slowest of `ranks` ranks, for a model other than llm."""
        slowness = max(self.inject.slowness(rank) for rank in range(ranks))
        return self.batch_s(ranks) * self.micro_batches(ranks) * (1 + slowness)

    def samples_per_step(self, ranks: int) -> int:
        return self.rank_batch(ranks) * self.data_ranks(ranks) * self.micro_batches(ranks)
