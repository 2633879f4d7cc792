"""Count and slice batches: tensors or arrays with samples along dimension 0, nested in any containers."""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainmark.core.errors import UsageError
from trainmark.training.torchapi import map_leaves

_Array = torch.Tensor | np.ndarray


def map_parts(function: Callable[[Any], Any], batch: Any) -> Any:
    """Apply `function` to each tensor, each array, and each sequence of other things, such as names."""

    def apply(part: Any) -> Any:
        if isinstance(part, UserDict):  # as a tokenizer gives
            return type(part)({key: map_parts(function, value) for key, value in part.items()})
        return function(part)

    return map_leaves(apply, batch, _is_plain_sequence)


def _arrays(batch: object) -> Iterator[Any]:
    if isinstance(batch, _Array):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _arrays(part)


def _is_plain_sequence(part: object) -> bool:
    return (
        isinstance(part, Sequence) and not isinstance(part, str | bytes) and next(_arrays(part), None) is None
    )


def count_samples(batch: Any) -> int:
    """Return the length of the first non-scalar tensor or array, or else that of the batch as a sequence."""
    if lengths := [len(array) for array in _arrays(batch) if array.ndim]:
        return lengths[0]
    if _is_plain_sequence(batch):
        return len(batch)
    raise UsageError(
        f"a batch must hold a tensor with the samples along dimension 0, but this {type(batch).__name__} "
        "has none"
    )


def take(batch: Any, chosen: slice | torch.Tensor) -> Any:
    """Return the chosen samples. A part whose length is not the batch size, such as a mask, stays whole."""
    samples = count_samples(batch)

    def cut(part: Any) -> Any:
        is_array = isinstance(part, _Array)
        if not (part.ndim if is_array else _is_plain_sequence(part)) or len(part) != samples:
            return part
        if isinstance(chosen, slice) or isinstance(part, torch.Tensor):
            return part[chosen]
        return part[chosen.tolist()] if is_array else [part[index] for index in chosen.tolist()]

    return map_parts(cut, batch)


def resized(batch: Any, samples: int) -> Any:
    """Truncate or repeat the batch to this many samples."""
    return take(batch, torch.arange(samples) % count_samples(batch))


def checksum(batch: Any) -> float:
    """Return sum(|x|) of the first tensor. The total over ranks is the same however the batch is split."""
    first = next((array for array in _arrays(batch) if array.ndim), None)
    if not isinstance(first, torch.Tensor) or first.is_sparse or first.is_complex():
        return 0.0
    return float(first.detach().abs().sum(dtype=torch.float64)) if first.dtype != torch.bool else 0.0
