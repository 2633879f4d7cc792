"""Every setting of the training benchmarks, with its default and its range."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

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
from trainmark.core.messages import MAX_SIZES, OPERATIONS, DataType, Operation, operation_named, real_size
from trainmark.core.units import parse_count, parse_seconds

BUILT_IN_MODELS = ("tensors", "mlp", "cnn", "transformer")
QUICK = {"steps": 10, "warmup": 2, "duration": 5.0}

MessageSize = Annotated[Bytes, Field(ge=1, le=2**50)]
Layers = Annotated[Count, Field(le=10_000)]


class Scenario(Section):
    """A job of `ranks` ranks that loses the ranks in `failed`."""

    ranks: RankCount
    failed: Annotated[Many[Index], Field(min_length=1)]

    @model_validator(mode="before")
    @classmethod
    def _from_short_form(cls, value: object) -> object:
        if isinstance(value, str):
            if not re.fullmatch(r"\d+:\d+(\+\d+)*", value):
                raise ValueError("must be RANKS:LOST, such as 4:1, or 8:2+5 for two lost ranks")
            ranks, _, failed = value.partition(":")
            return {"ranks": ranks, "failed": failed.split("+")}
        if isinstance(value, list | tuple) and len(value) == 2:
            return {"ranks": value[0], "failed": value[1]}
        return value

    @field_validator("failed")
    @classmethod
    def _in_order(cls, failed: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(failed)))

    @model_validator(mode="after")
    def _loses_its_own_ranks(self) -> Self:
        if max(self.failed) >= self.ranks:
            raise ValueError(f"cannot lose rank {max(self.failed)}; its ranks are 0 to {self.ranks - 1}")
        return self

    def __str__(self) -> str:
        return f"{self.ranks}:{'+'.join(map(str, self.failed))}"


class Targets(Section):
    scaling_efficiency: Fraction = 0.85
    """Least efficiency at the largest size"""
    communication_overhead: Fraction = 0.05
    """Most overhead at any size"""
    memory_imbalance: Fraction = 0.10
    """Most imbalance at any size"""
    recovery_time: Duration = 30.0
    """Longest recovery in any scenario"""


class Inject(Section):
    slow_rank: Maybe[Index] = None
    """The rank to slow down"""
    slow_by: Maybe[Ratio] = None
    """Its compute takes this fraction longer, such as 0.25"""
    sync_delay: Maybe[Seconds] = None
    """Time added to the last gradient bucket"""
    ballast_rank: Maybe[Index] = None
    """The rank that holds extra memory"""
    ballast: Maybe[Bytes] = None
    """How much extra memory it holds"""

    @model_validator(mode="after")
    def _in_pairs(self) -> Self:
        for rank, amount in (("slow_rank", "slow_by"), ("ballast_rank", "ballast")):
            if (getattr(self, rank) is None) != (getattr(self, amount) is None):
                raise ValueError(f"inject.{rank} and inject.{amount} go together; give both")
        return self

    def slowness(self, rank: int) -> float:
        return (self.slow_by or 0.0) if rank == self.slow_rank else 0.0


class Projection(Section):
    hosts: Count = 128
    """The hosts of the larger job that a rehearsal projects to"""
    host_mtbf: Annotated[float, Field(ge=1, le=1e10), BeforeValidator(parse_seconds)] = 260 * 86400.0
    """The mean time between failures of each"""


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
    """Outputs"""


class Transformer(Section):
    layers: Layers = 12
    """Decoder blocks"""
    width: Count = 768
    """Size of a token's vector"""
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
    """Times are in seconds, and sizes in bytes."""

    ranks: Annotated[Many[RankCount], Field(min_length=1)] = (1, 2, 4, 8)
    """Job sizes; the same as -n"""
    device: Choice[Literal["auto", Device]] = "auto"
    """auto, cuda, cpu or emulated; the same as --device"""
    timeout: Timeout = DEFAULT_TIMEOUT_S
    """How long a rank may be silent; the same as --timeout"""
    model: str = "tensors"
    """tensors, mlp, cnn, transformer, hf:NAME, FILE.py:FUNC or module:FUNC"""
    tensor_dims: Annotated[Many[Count], Field(min_length=1)] = (1024, 1024)
    """Shape of each tensor of the tensors model"""
    tensor_count: Layers = 2
    """Tensors in the tensors model"""
    mlp: Mlp = Mlp()
    cnn: Cnn = Cnn()
    transformer: Transformer = Transformer()
    sequence_length: Count = 128
    """Tokens in a sample, for transformer and hf: models"""
    batch_size: Count = 64
    """Samples per rank; in strong mode, for all ranks together"""
    steps: Count = 100
    """Measured steps at each size"""
    warmup: Index = 5
    """Unmeasured steps before them"""
    step_time: Seconds = 0.2
    """Compute for one batch, when emulated or for the tensors model"""
    mode: Choice[Literal["weak", "strong"]] = "weak"
    """weak or strong scaling"""
    strategy: Choice[Literal["ddp", "fsdp"]] = "ddp"
    """ddp or fsdp"""
    precision: Choice[Literal["fp32", "bf16", "fp16"]] = "fp32"
    """fp32, or mixed precision with bf16 or fp16"""
    bucket_size: Maybe[Annotated[Bytes, Field(ge=1, le=2**40)]] = None
    """Size of a DDP gradient bucket; none is DDP's own"""
    compression: Choice[Literal["none", "fp16", "bf16"]] = "none"
    """none, or send gradients as fp16 or bf16"""
    accumulate: Count = 1
    """Batches in a step; gradients are synchronised after the last"""
    balance: Choice[Literal["none", "speed", "memory"]] = "none"
    """none, or share the global batch among the ranks by their speed or memory"""
    budget: Duration = 120.0
    """Time that tune may take"""
    duration: Duration = 60.0
    """Length of the sustained load, and of a rehearsal"""
    fault: Choice[Literal["kill", "hang"]] = "kill"
    """kill (SIGKILL) or hang (SIGSTOP)"""
    scenarios: Annotated[Many[Scenario], Field(min_length=1)] = (
        Scenario(ranks=4, failed=(1,)),
        Scenario(ranks=8, failed=(2, 5)),
        Scenario(ranks=4, failed=(0,)),
    )
    """Recovery scenarios, each RANKS:LOST"""
    on_failure: Choice[Literal["replace", "shrink"]] = "replace"
    """Whether recovery replaces lost ranks, or goes on with fewer at the same global batch"""
    heartbeat_timeout: Timeout = 2.0
    """Silence after which recovery takes a training rank for hung"""
    skip: Many[Choice[Literal["scaling", "gradient-sync", "memory", "recovery", "sustained"]]] = ()
    """Benchmarks that validate leaves out"""
    seed: Index = 0
    """Seeds weights and inputs"""
    ops: Annotated[Many[Annotated[Operation, BeforeValidator(operation_named)]], Field(min_length=1)] = (
        OPERATIONS
    )
    """The collectives to measure"""
    min_size: MessageSize = 8
    """Their smallest message"""
    max_size: MessageSize = 128 * 2**20
    """And their largest"""
    size_factor: Annotated[Count, Field(ge=2)] = 2
    """From one size to the next"""
    size_step: Maybe[MessageSize] = None
    """Added to each size, in place of the factor"""
    dtype: Annotated[Many[Choice[DataType]], Field(min_length=1)] = ("fp32",)
    """Their data types: fp32, fp16, bf16, fp64, int8, uint8, int32, int64"""
    link_size: Annotated[Bytes, Field(ge=2**10, le=2**32)] = 16 * 2**20
    """The message that links times"""
    workload: Maybe[Annotated[str, Field(min_length=1)]] = None
    """The preset or file whose data a rehearsal reads; io.KEY sets one of its keys"""
    checkpoint_every: Duration = 5.0
    """A rehearsal's training between checkpoints"""
    mtbf: Maybe[Annotated[Duration, Field(ge=0.1)]] = 20.0
    """The mean time between its failures, or none"""
    projection: Projection = Projection()
    targets: Targets = Targets()
    inject: Inject = Inject()

    @field_validator("ranks")
    @classmethod
    def _ascending(cls, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(sizes)))

    @field_validator("scenarios")
    @classmethod
    def _each_once(cls, scenarios: tuple[Scenario, ...]) -> tuple[Scenario, ...]:
        return tuple(dict.fromkeys(scenarios))

    @field_validator("ops", mode="before")
    @classmethod
    def _all_of_them(cls, value: object) -> object:
        return OPERATIONS if str(value).strip().lower() == "all" else value

    @field_validator("compression", "balance", mode="before")
    @classmethod
    def _null_is_none(cls, value: object) -> object:
        return "none" if value is None else value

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
        if self.strategy == "fsdp" and self.on_failure == "shrink":
            raise ValueError("on_failure=shrink needs strategy=ddp: FSDP's shards fit one number of ranks")
        if self.model == "transformer" and self.sequence_length > self.transformer.context:
            raise ValueError(
                f"sequence_length={self.sequence_length} must be at most "
                f"transformer.context={self.transformer.context}"
            )
        if self.min_size > self.max_size:
            raise ValueError(f"min_size={self.min_size} must be at most max_size={self.max_size}")
        if self.size_step and (self.max_size - self.min_size) // self.size_step >= MAX_SIZES:
            raise ValueError(f"size_step={self.size_step} makes over {MAX_SIZES:,} sizes; raise it")
        return self

    @property
    def paced(self) -> bool:
        """Whether compute lasts `step_time`, instead of as long as a real model takes."""
        return self.device == "emulated" or self.model == "tensors"

    @property
    def largest_job(self) -> int:
        return max(*self.ranks, *(scenario.ranks for scenario in self.scenarios))

    @property
    def collectives(self) -> list[tuple[str, str]]:
        """Each operation with each data type. A barrier has no data, so one is enough."""
        pairs = (
            (op, each) for op in self.ops for each in (self.dtype[:1] if op == "barrier" else self.dtype)
        )
        return list(dict.fromkeys(pairs))

    def message_sizes(self, operation: str, ranks: int, datatype: str) -> list[int]:
        if operation == "barrier":
            return [0]
        asked, size = [], self.min_size
        while size <= self.max_size:
            asked.append(size)
            size = size + self.size_step if self.size_step else size * self.size_factor
        return sorted({real_size(operation, each, ranks, datatype) for each in asked} - {0})

    def rank_batch(self, ranks: int) -> int:
        return self.batch_size // ranks if self.mode == "strong" else self.batch_size

    def batch_s(self, ranks: int) -> float:
        """Paced compute for one of a rank's batches."""
        return self.step_time * self.rank_batch(ranks) / self.batch_size

    def fixed_step_s(self, ranks: int) -> float:
        """Paced compute for a step of the slowest of `ranks` ranks."""
        slowness = max(self.inject.slowness(rank) for rank in range(ranks))
        return self.batch_s(ranks) * self.accumulate * (1 + slowness)

    def samples_per_step(self, ranks: int) -> int:
        return self.rank_batch(ranks) * ranks * self.accumulate


def is_count(ranks: object) -> bool:
    """Whether `ranks` was given as one number, as opposed to a list."""
    try:
        parse_count(ranks)
    except ValueError:
        return False
    return True
