"""The keys of a workload that describe its model and its checkpoints."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from trainmark.core.fields import Bytes, Choice, Count, Flag, Index, Many, Maybe, Section
from trainmark.core.units import parse_seconds
from trainmark.core.workload.values import Optional, PathText, Word

Datatype = Choice[Literal["int8", "uint8", "fp16", "bf16", "fp32", "fp64"]]


class Checkpoint(Section):
    checkpoint_folder: PathText = "./checkpoints/"
    checkpoint_after_epoch: Index = 1
    epochs_between_checkpoints: Count = 1
    steps_between_checkpoints: Optional = -1
    num_checkpoints_write: Optional = -1
    num_checkpoints_read: Optional = -1
    time_between_checkpoints: Annotated[float, BeforeValidator(parse_seconds)] = -1
    rank_sync: Flag = False
    mode: Choice[Literal["default", "subset"]] = "default"
    fsync: Flag = False
    recovery_rank_shift: Flag = False
    randomize_tensor: Flag = True


class Parallelism(Section):
    tensor: Count = 1
    pipeline: Count = 1
    zero_stage: Annotated[Index, Field(le=3)] = 0
    data: Optional = -1


class Transformer(Section):
    vocab_size: Count = 32000
    hidden_size: Count = 2048
    ffn_hidden_size: Count = 8192
    num_attention_heads: Count = 32
    num_kv_heads: Count = 8


class Model(Section):
    name: str = "default"
    """A label for the run"""
    type: Maybe[Word] = None
    model_size_bytes: Bytes = 10240
    num_layers: Optional = -1
    layer_parameters: Many[Bytes] = ()
    optimization_groups: Many[Bytes] = ()
    model_datatype: Datatype = "fp16"
    optimizer_datatype: Datatype = "fp32"
    parallelism: Parallelism = Field(default_factory=Parallelism)
    transformer: Transformer = Field(default_factory=Transformer)
