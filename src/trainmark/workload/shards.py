"""Compute when checkpoints are written, and which tensors each rank puts in which file."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from trainmark.core.errors import UsageError
from trainmark.core.units import WIDTHS, plural
from trainmark.workload.schema import Workload

STREAMING_BYTES = 128 << 20
"""The memory that a rank's buffers take while it streams a checkpoint to or from any store."""

TF_STATE = "checkpoint"
TF_ENDINGS = (".pb-1.data-00000-of-00001", ".pb-1.index")
DCP_METADATA = ".metadata"

_MAX_TENSORS = 1_000_000


class Tensor(NamedTuple):
    path: tuple[str, ...]
    """The tensor's keys in the nested dicts of its file."""
    datatype: str
    elements: int

    @property
    def size_bytes(self) -> int:
        return self.elements * WIDTHS[self.datatype]


class Shard(NamedTuple):
    stem: str
    tensors: tuple[Tensor, ...]

    @property
    def size_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self.tensors)


@dataclass(frozen=True)
class Schedule:
    """A checkpoint is written at each of `steps` in each of `epochs`."""

    epochs: range = range(0)
    steps: range = range(0)
    reads: range = range(0)
    """The steps of epoch 1 whose checkpoints are read back."""

    @property
    def writes(self) -> int:
        return len(self.epochs) * len(self.steps)

    def __bool__(self) -> bool:
        return bool(self.writes or self.reads)

    def is_due(self, epoch: int, step: int) -> bool:
        return epoch in self.epochs and step in self.steps

    def has_folder(self, folder: str) -> bool:
        numbers = re.fullmatch(r"global_epoch([1-9][0-9]*)_step([1-9][0-9]*)", folder)
        return bool(numbers and self.is_due(int(numbers[1]), int(numbers[2])))

    def written(self) -> Iterator[str]:
        return (folder_name(epoch, step) for epoch in self.epochs for step in self.steps)


def folder_name(epoch: int, step: int) -> str:
    return f"global_epoch{epoch}_step{step}"


def schedule_of(workload: Workload, epoch_steps: int) -> Schedule:
    """Return when checkpoints are due. As in DLIO, one at an epoch's end has the step number last + 1."""
    settings, last = workload.checkpoint, workload.train.epochs
    if not workload.workflow.checkpoint:
        return Schedule()
    if not workload.workflow.train:
        writes, reads = settings.num_checkpoints_write, settings.num_checkpoints_read
        if 0 < writes < reads:
            raise UsageError(
                f"checkpoint.num_checkpoints_read={reads} wants more than the {writes} that are written; "
                f"set it to {writes} or fewer"
            )
        return Schedule(range(1, 2), range(1, writes + 1), range(1, reads + 1))
    if (every := settings.steps_between_checkpoints) >= 0:
        return Schedule(range(1, last + 1), range(every, epoch_steps + 1, every) if every else range(0))
    interval = settings.epochs_between_checkpoints
    epochs = range(settings.checkpoint_after_epoch or interval, last + 1, interval)
    return Schedule(epochs, range(epoch_steps + 1, epoch_steps + 2))


class CheckpointLayout:
    """How a checkpoint is sharded over the ranks. It raises UsageError if the model does not fit them."""

    def __init__(self, workload: Workload) -> None:
        self.ranks = workload.ranks
        self._model = model = workload.model
        self._tp, self._pp = model.parallelism.tensor, model.parallelism.pipeline
        self._mp, self._zero = self._tp * self._pp, model.parallelism.zero_stage
        self._layers = max(0, model.num_layers)
        self._dp = self._data_parallelism(workload.checkpoint.mode == "subset")
        self.kind = workload.framework if workload.checkpoint.mechanism == "files" else "dcp"
        self._copies = 2 if workload.checkpoint.mechanism == "dcp_async" else 1
        self._validate()

    @property
    def parameters(self) -> int:
        """The transformer's parameter count, or 0 if the model's size is given in another way."""
        if not self._layers or self._model.layer_parameters:
            return 0
        return self._transformer_parameters()

    @cached_property
    def size_bytes(self) -> int:
        """The size of all ranks' tensors, without the files' headers."""
        return sum(count * self.rank_bytes(rank) for rank, count in self._rank_groups())

    @property
    def optimizer_bytes(self) -> int:
        return sum(tensor.size_bytes for tensor in self._optimizer()) * self._writers

    @property
    def files(self) -> int:
        each = sum(count * len(self.own_files(rank)) for rank, count in self._rank_groups())
        return self.ranks + 1 if self.kind == "dcp" else each + len(self.common_files)

    @property
    def common_files(self) -> tuple[str, ...]:
        """The files that rank 0 writes on behalf of all ranks."""
        return {"tensorflow": (TF_STATE,), "dcp": (DCP_METADATA,)}.get(self.kind, ())

    @property
    def largest_rank_bytes(self) -> int:
        return max(self.rank_bytes(rank) for rank, _ in self._rank_groups())

    @property
    def rank_memory_bytes(self) -> int:
        """The peak memory of any rank. With dcp a rank holds its tensors, and a copy of the one it loads."""
        return max(self._memory_bytes(rank) for rank, _ in self._rank_groups())

    @property
    def memory_bytes(self) -> int:
        """The sum of all ranks' peak memory."""
        return sum(count * self._memory_bytes(rank) for rank, count in self._rank_groups())

    def rank_bytes(self, rank: int) -> int:
        return sum(shard.size_bytes for shard in self.shards(rank))

    def own_files(self, rank: int) -> dict[str, tuple[Tensor, ...]]:
        """Return a rank's file names, each with the tensors in that file."""
        shards = self.shards(rank)
        if self.kind == "dcp":
            return {f"__{rank}_0.distcp": tuple(tensor for shard in shards for tensor in shard.tensors)}
        if self.kind == "pytorch":
            return {f"{shard.stem}.pt": shard.tensors for shard in shards}
        return {
            shard.stem + ending: tensors
            for shard in shards
            for ending, tensors in zip(TF_ENDINGS, (shard.tensors, ()), strict=True)
        }

    def shards(self, rank: int) -> list[Shard]:
        if rank >= self._writers:
            return []
        dp, mp = divmod(rank, self._mp)
        model, shards = self._model, []
        if model.type != "transformer" and model.model_size_bytes:
            shards.append(Shard(f"model_states-{rank}", (Tensor(("0",), "int8", model.model_size_bytes),)))
        all_replicas = self._zero in (0, 3)
        layers = self._layers_of(mp // self._tp) if all_replicas or dp == 0 else range(0)
        if all_replicas or self._pp == 1:
            stem = f"zero_pp_rank_{dp}_mp_rank_{mp}" if all_replicas else f"model_{mp}"
            tensors = (tensor for layer in layers for tensor in self._layer(layer, str(layer)))
            shards += [Shard(f"{stem}_model_states", tuple(tensors))] if layers else []
        else:
            shards += [Shard(f"layer_{each}-model_{mp}_model_states", self._layer(each)) for each in layers]
        if optimizer := self._optimizer():
            shards.append(Shard(f"zero_pp_rank_{dp}_mp_rank_{mp}_optim_states", optimizer))
        return shards

    @property
    def _writers(self) -> int:
        return min(self.ranks, self._mp) if self._zero == 0 else self.ranks

    def _rank_groups(self) -> Iterator[tuple[int, int]]:
        """Group the writing ranks by the sizes of their shards. Yield one rank of each, and the count."""
        replicas, rest = divmod(self._writers, self._mp)
        for first in range(0, min(self._writers, self._mp), self._tp):
            leading = min(self._tp, self._writers - first)
            yield first, leading
            if others := replicas * self._tp + max(0, min(self._tp, rest - first)) - leading:
                yield self._mp + first, others

    def _memory_bytes(self, rank: int) -> int:
        sizes = [tensor.size_bytes for shard in self.shards(rank) for tensor in shard.tensors]
        if self.kind != "dcp":
            return min(STREAMING_BYTES, (16 << 20) + sum(sizes))
        return STREAMING_BYTES + max(self._copies * sum(sizes), sum(sizes) + max(sizes, default=0))

    def _layers_of(self, stage: int) -> range:
        """Return a pipeline stage's layers. The embedding is layer 0; the head and final norm come last."""
        if not self._layers:
            return range(0)
        each, longer = divmod(self._layers, self._pp)
        start, stop = (1 + index * each + min(index, longer) for index in (stage, stage + 1))
        if self._model.layer_parameters:
            return range(start, stop)
        return range(start if stage else 0, stop + 2 if stage == self._pp - 1 else stop)

    def _layer(self, layer: int, *path: str) -> tuple[Tensor, ...]:
        model, shape, tp = self._model, self._model.transformer, self._tp
        if model.layer_parameters:
            return _numbered(path, "int8", [size // tp for size in model.layer_parameters])
        hidden, ffn = shape.hidden_size, shape.ffn_hidden_size
        if layer in (0, self._layers + 1):
            sizes = [shape.vocab_size * hidden // tp]
        elif layer == self._layers + 2:
            sizes = [hidden]
        else:
            attention = [hidden * (hidden + 2 * self._kv_size) // tp, hidden * hidden // tp]
            sizes = [hidden, *attention, hidden, 2 * hidden * ffn // tp, hidden * ffn // tp]
        parts = self._dp if self._zero == 3 else 1
        return _numbered(path, model.model_datatype, [size // parts for size in sizes])

    def _optimizer(self) -> tuple[Tensor, ...]:
        model = self._model
        if groups := model.optimization_groups:
            return _numbered((), "int8", [*(size for size in groups for _ in range(2)), sum(groups)])
        if not self._layers:
            return ()
        share = self._transformer_parameters() // (self._mp * (self._dp if self._zero else 1))
        return _numbered((), model.optimizer_datatype, [share, 5 * model.transformer.hidden_size] * 3)

    @property
    def _kv_size(self) -> int:
        shape = self._model.transformer
        return shape.hidden_size // shape.num_attention_heads * shape.num_kv_heads

    def _transformer_parameters(self) -> int:
        shape, hidden = self._model.transformer, self._model.transformer.hidden_size
        layer = hidden * (2 + 2 * hidden + 2 * self._kv_size + 3 * shape.ffn_hidden_size)
        return (2 * shape.vocab_size + 1) * hidden + self._layers * layer

    def _data_parallelism(self, subset: bool) -> int:
        stated, replica = self._model.parallelism.data, f"tensor {self._tp} x pipeline {self._pp}"
        if subset and stated < 1:
            raise UsageError("checkpoint.mode=subset needs model.parallelism.data, that of the whole job")
        if subset and stated * self._mp < self.ranks:
            raise UsageError(
                f"the whole job has {plural(stated * self._mp, 'rank')} ({replica} x data {stated}), fewer "
                f"than its subset of {self.ranks:,}; raise model.parallelism.data"
            )
        if not subset and stated > 0:
            raise UsageError("model.parallelism.data follows from the ranks, unless checkpoint.mode=subset")
        if not subset and self.ranks % self._mp:
            raise UsageError(
                f"the model takes a multiple of {self._mp:,} ranks ({replica}), not {self.ranks:,}; for a "
                "part of a larger job set checkpoint.mode=subset and model.parallelism.data"
            )
        return stated if subset else self.ranks // self._mp

    def _validate(self) -> None:
        if self._zero == 3 and self._pp > 1:
            raise UsageError("ZeRO stage 3 does not go with a pipeline; set model.parallelism.pipeline=1")
        if 0 < self._layers < self._pp:
            raise UsageError(
                f"model.num_layers={self._layers} cannot fill {self._pp} pipeline stages; "
                "lower model.parallelism.pipeline"
            )
        model = self._model
        tensors = self._layers * (len(model.layer_parameters) or 6)
        if tensors + self._pp * (1 + 2 * len(model.optimization_groups)) > _MAX_TENSORS:
            raise UsageError(f"the model has over {_MAX_TENSORS:,} tensors; lower model.num_layers")
        if not 0 < self.size_bytes < 2**63:
            raise UsageError(
                f"the model's checkpoint would be {'over 8 EiB' if self.size_bytes else 'empty'}; "
                "check model.model_size_bytes, model.type and model.num_layers"
            )


def _numbered(path: tuple[str, ...], datatype: str, sizes: list[int]) -> tuple[Tensor, ...]:
    return tuple(Tensor((*path, str(index)), datatype, size) for index, size in enumerate(sizes) if size)
