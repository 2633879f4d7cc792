"""The keys of a workload that describe its model and its checkpoints."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from trainmark.core.fields import LONGEST_TIME_S, Bytes, Choice, Count, Flag, Index, Many, Maybe, Section
from trainmark.core.units import parse_seconds
from trainmark.workload.values import OptionalCount, PathText, Word

Datatype = Choice[Literal["int8", "uint8", "fp16", "bf16", "fp32", "fp64"]]
Pause = Annotated[float, Field(ge=-LONGEST_TIME_S, le=LONGEST_TIME_S), BeforeValidator(parse_seconds)]


class Checkpoint(Section):
    checkpoint_folder: PathText = "./checkpoints/"
    """A folder, or s3://BUCKET/PATH"""
    mechanism: Choice[Literal["files", "dcp", "dcp_async"]] = "files"
    """files streams the framework's file format; dcp and dcp_async use torch.distributed.checkpoint"""
    checkpoint_after_epoch: Index = 1
    """The first epoch that ends in a checkpoint"""
    epochs_between_checkpoints: Count = 1
    """Epochs between checkpoints"""
    steps_between_checkpoints: OptionalCount = -1
    """Steps between checkpoints, instead of epochs"""
    num_checkpoints_write: OptionalCount = -1
    """Without training: the checkpoints to write"""
    num_checkpoints_read: OptionalCount = -1
    """Without training: the checkpoints to read back"""
    time_between_checkpoints: Pause = -1
    """Without training: the pause before each checkpoint; its sign is ignored"""
    rank_sync: Flag = False
    """Include a final barrier in a checkpoint's time"""
    mode: Choice[Literal["default", "subset"]] = "default"
    """subset: these ranks are the first of a larger job"""
    fsync: Flag = False
    """Sync each file and its folder, as part of a checkpoint's time"""
    odirect: Flag = False
    """Write and read the files with O_DIRECT, past the page cache"""
    recovery_rank_shift: Flag = False
    """Read the files of the next host's rank"""
    randomize_tensor: Flag = True
    """false fills the tensors with ones"""


class Parallelism(Section):
    tensor: Count = 1
    """The tensor-parallel size"""
    pipeline: Count = 1
    """The pipeline-parallel size"""
    zero_stage: Annotated[Index, Field(le=3)] = 0
    """The ZeRO stage, from 0 to 3"""
    data: OptionalCount = -1
    """The data-parallel size of the whole job, in subset mode"""


class Transformer(Section):
    vocab_size: Count = 32000
    """Vocabulary size"""
    hidden_size: Count = 2048
    """Hidden size"""
    ffn_hidden_size: Count = 8192
    """Hidden size of the feed-forward layers"""
    num_attention_heads: Count = 32
    """Attention heads"""
    num_kv_heads: Count = 8
    """Key and value heads"""


class Model(Section):
    name: str = "default"
    """A label for the run"""
    type: Maybe[Word] = None
    """transformer saves only layers, and no block of model_size_bytes"""
    model_size_bytes: Bytes = 10240
    """Size of an unstructured model that each writing rank saves"""
    num_layers: OptionalCount = -1
    """Layers of a transformer, or of layer_parameters"""
    layer_parameters: Many[Bytes] = ()
    """The sizes of each layer's tensors"""
    optimization_groups: Many[Bytes] = ()
    """The sizes of the optimizer's groups"""
    model_datatype: Datatype = "fp16"
    """The parameters' type: int8, uint8, fp16, bf16, fp32 or fp64"""
    optimizer_datatype: Datatype = "fp32"
    """The optimizer state's type, with the same choices as model_datatype"""
    parallelism: Parallelism = Field(default_factory=Parallelism)
    transformer: Transformer = Field(default_factory=Transformer)
