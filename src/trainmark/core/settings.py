"""The settings that the benchmarks share. A benchmark's own settings are in its folder."""

from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from trainmark.core.fields import (
    Bytes,
    Choice,
    Count,
    Duration,
    Fraction,
    Index,
    Many,
    Maybe,
    Ratio,
    Seconds,
    Section,
)
from trainmark.core.jobs import DEFAULT_TIMEOUT_S, Device, RankCount, Timeout

BUILT_IN_MODELS = ("tensors", "mlp", "cnn", "transformer")
QUICK = {"steps": 10, "warmup": 2, "duration": 5.0}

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
)
"""A benchmark that uses one of these lists it in `reads`. One that needs a model reads all the others."""
Layers = Annotated[Count, Field(le=10_000)]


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
    """tensors, mlp, cnn, transformer, hf:NAME, FILE.py:FUNC or module:FUNC"""
    tensor_dims: Annotated[Many[Count], Field(min_length=1)] = (1024, 1024)
    """Shape of each tensor of the tensors model"""
    tensor_count: Layers = 2
    """Tensors in the tensors model"""
    mlp: Mlp = Field(default_factory=Mlp)
    cnn: Cnn = Field(default_factory=Cnn)
    transformer: Transformer = Field(default_factory=Transformer)
    sequence_length: Count = 128
    """Tokens in a sample, for transformer and hf: models"""
    batch_size: Count = 64
    """Samples per rank; in strong mode, for all ranks together"""
    steps: Count = 100
    """Measured steps at each world size"""
    warmup: Index = 5
    """Unmeasured steps before the measured ones"""
    step_time: Seconds = 0.2
    """Compute time of one batch, when emulated or for the tensors model"""
    mode: Choice[Literal["weak", "strong"]] = "weak"
    """weak or strong scaling"""
    strategy: Choice[Literal["ddp", "fsdp"]] = "ddp"
    """ddp or fsdp"""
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
    """Length of the sustained load, and of a rehearsal"""
    fault: Choice[Literal["kill", "hang"]] = "kill"
    """kill (SIGKILL) or hang (SIGSTOP)"""
    heartbeat_timeout: Timeout = 2.0
    """Time without a heartbeat after which recovery and rehearsal count a rank as lost"""
    tolerance: Fraction = 0.1
    """How far a host, link or rank may fall below its peers before it fails the run"""
    seed: Index = 0
    """Seeds weights and inputs"""
    inject: Inject = Field(default_factory=Inject)
    targets: Targets = Field(default_factory=Targets)

    @field_validator("ranks")
    @classmethod
    def _ascending(cls, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(sizes)))

    @field_validator("compression", "balance", mode="before")
    @classmethod
    def _null_is_none(cls, value: object) -> object:
        return "none" if value is None else value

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
        if self.strategy == "fsdp" and self.bucket_size is not None:
            raise ValueError("bucket_size needs strategy=ddp: FSDP sends one message for each layer")
        if self.strategy == "fsdp" and self.balance != "none":
            raise ValueError("balance needs strategy=ddp: under FSDP no rank can be measured on its own")
        if self.model == "transformer" and self.sequence_length > self.transformer.context:
            raise ValueError(
                f"sequence_length={self.sequence_length} must be at most "
                f"transformer.context={self.transformer.context}"
            )
        return self

    @property
    def has_fixed_step(self) -> bool:
        """Whether compute lasts `step_time`, instead of as long as a real model takes."""
        return self.device == "emulated" or self.model == "tensors"

    @property
    def runs_own_model(self) -> bool:
        """Whether the forward pass is the user's or Hugging Face's, and so may skip parameters."""
        return self.device != "emulated" and self.model not in BUILT_IN_MODELS

    def rank_batch(self, ranks: int) -> int:
        return self.batch_size // ranks if self.mode == "strong" else self.batch_size

    def batch_s(self, ranks: int) -> float:
        """The fixed compute time of one of a rank's batches."""
        return self.step_time * self.rank_batch(ranks) / self.batch_size

    def fixed_step_s(self, ranks: int) -> float:
        """The fixed compute time of a step on the slowest of `ranks` ranks."""
        slowness = max(self.inject.slowness(rank) for rank in range(ranks))
        return self.batch_s(ranks) * self.accumulate * (1 + slowness)

    def samples_per_step(self, ranks: int) -> int:
        return self.rank_batch(ranks) * ranks * self.accumulate
