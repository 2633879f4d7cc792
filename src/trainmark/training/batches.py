"""Count and slice batches, which may be nested in tuples, lists, dicts and dataclasses.

A tensor or an array has its samples along dimension 0. A list that holds tensors is one of two things. Its
items may be fields, as in the `[inputs, labels]` that `DataLoader` makes, or samples, as in the list of
images that a detection model takes. The types do not tell which, so `BatchReader` goes by the lengths.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from trainmark.core.errors import UsageError
from trainmark.training.torchapi import map_leaves

_Array = torch.Tensor | np.ndarray
_Path = tuple[Hashable, ...]

# Fields that look alike come in small numbers: the triplet of a ranking loss, or a text's ids and masks.
_MOST_ALIKE_GROUPS = 3
_MOST_ALIKE_TENSORS = 5
_MOST_CHANNELS = 4


@dataclasses.dataclass
class Layout:
    """Where the samples of one batch are."""

    batch: Any
    is_spread: bool
    samples: int = 0
    first: Any = None
    """The first tensor, array or list that has an entry for each sample."""
    sample_lists: set[int] = dataclasses.field(default_factory=set)
    """The `id` of each list of tensors whose items are samples."""
    can_split: bool = True
    """This is false if some list could hold either fields or samples, though both give the same count."""

    def take(self, chosen: slice | torch.Tensor) -> Any:
        """Return the chosen samples. A part of another length than the batch, such as a mask, stays whole."""
        if not self.can_split:
            raise _ambiguous(self.samples)

        def cut(part: Any) -> Any:
            if not (id(part) in self.sample_lists or _is_column(part)) or len(part) != self.samples:
                return part
            if isinstance(chosen, slice) or isinstance(part, torch.Tensor):
                return part[chosen]
            indices = chosen.tolist()
            return part[indices] if isinstance(part, np.ndarray) else [part[index] for index in indices]

        return _map_parts(cut, self.batch, self.sample_lists)

    def resized(self, samples: int) -> Any:
        """Truncate or repeat the batch to this many samples."""
        return self.take(torch.arange(samples) % self.samples)

    def checksum(self) -> float:
        """Return sum(|x|) of each sample's first tensor. The ranks' total is the same for any split."""
        parts = self.first if id(self.first) in self.sample_lists else [self.first]
        return sum(_magnitude(next(_arrays(part), None)) for part in parts)


class BatchReader:
    """Reads the batches of one program. What was clear in one batch settles a doubt about a later one.

    With `spread`, a batch that is a tuple or a list holds the model's arguments, so its items are fields.
    """

    def __init__(self, *, spread: bool = False) -> None:
        self._spread = spread
        self._held_samples: dict[Hashable, bool] = {}

    def read(self, batch: Any, expected: int | None = None, *, for_model: bool = True) -> Layout:
        """`expected` is the number of samples, if it is known. Only a batch `for_model` can be spread."""
        layout = Layout(batch, is_spread=self._spread and for_model)
        self._visit(batch, (), set() if expected is None else {expected}, layout)
        if layout.first is None:
            if not _is_column(batch):
                raise UsageError(
                    "a batch must hold a tensor with the samples along dimension 0, but this "
                    f"{type(batch).__name__} has none"
                )
            layout.first, layout.samples = batch, len(batch)
        return layout

    def _visit(self, part: Any, path: _Path, counts: set[int], layout: Layout) -> None:
        """`counts` are the numbers of samples that the parts around this one suggest."""
        if layout.first is not None:
            counts = {layout.samples}
        if _is_list_of_arrays(part) and self._holds_samples(part, path, counts, layout):
            layout.sample_lists.add(id(part))
        elif not (isinstance(part, _Array) and part.ndim):
            children = _children(part) if _has_arrays(part) else {}
            counts = counts | {
                len(each) for each in children.values() if _is_column(each) or _is_ragged(each)
            }
            for key, child in children.items():
                self._visit(child, (*path, key), counts, layout)
            return
        if layout.first is None:
            layout.first, layout.samples = part, len(part)

    def _holds_samples(self, items: Sequence[Any], path: _Path, counts: set[int], layout: Layout) -> bool:
        if (layout.is_spread and not path) or not _is_of_one_type(items) or _is_list_of_fields(items):
            return False
        key, rows = (path, _kind(items[0])), _rows(items)
        as_samples, as_fields = len(items) in counts, rows[0] in counts
        if as_samples != as_fields and (path or key not in self._held_samples):
            found = as_samples
        elif layout.first is not None and not as_samples:
            return False
        elif key in self._held_samples:
            found = self._held_samples[key]
        elif not _are_alike(items):
            found = as_samples and isinstance(items[0], Mapping) and len(set(rows)) > 1
        elif _is_ragged(items):
            # A short tuple may be fields of which one, such as a mask, is for the whole batch.
            found = as_samples or isinstance(items, list) or len(items) > _MOST_ALIKE_TENSORS
        elif (guess := _guess(items, fits_both=as_samples)) is not None:
            found = guess
        elif len(items) == rows[0]:
            layout.can_split = False
            return False
        else:
            raise _ambiguous(len(items))
        self._held_samples[key] = found
        return found


def _guess(items: Sequence[Any], *, fits_both: bool) -> bool | None:
    """Say whether items of one type and length are samples, or return None if it could well be either."""
    shape = next(_arrays(items)).shape
    is_image = len(shape) == 3 and (shape[0] <= _MOST_CHANNELS or shape[-1] == 3)
    is_rgb = is_image and shape[0] == 3
    if not isinstance(items[0], _Array):
        if len(items) > _MOST_ALIKE_GROUPS or is_rgb:
            return True
        return None if fits_both and isinstance(items[0], Mapping) else False
    if is_image and len(items) > _MOST_ALIKE_GROUPS:
        return True
    # DataLoader turns a sample's list of numbers into a list of vectors, of any length.
    return None if is_rgb or (len(shape) > 1 and len(items) > _MOST_ALIKE_TENSORS) else False


def _ambiguous(items: int) -> UsageError:
    return UsageError(
        f"this batch has a list of {items} items that could be its samples or its fields; put fields into a "
        "dict, stack samples into one tensor, or put a list of the samples' indices beside them"
    )


def moved(batch: Any, device: torch.device) -> Any:
    def move(part: object) -> object:
        return part.to(device, non_blocking=device.type == "cuda") if isinstance(part, torch.Tensor) else part

    return _map_parts(move, batch)


def _map_parts(function: Callable[[Any], Any], batch: Any, whole: Collection[int] = ()) -> Any:
    """Apply `function` to each tensor, array, sequence of other things, and part whose `id` is in `whole`."""

    def apply(part: Any) -> Any:
        if isinstance(part, UserDict):  # as a tokenizer gives
            return type(part)({key: _map_parts(function, value, whole) for key, value in part.items()})
        if _is_dataclass(part) and _has_arrays(part):
            part = copy.copy(part)
            for name, value in _children(part).items():
                object.__setattr__(part, str(name), _map_parts(function, value, whole))  # it may be frozen
            return part
        return function(part)

    return map_leaves(apply, batch, lambda part: id(part) in whole or _is_column(part))


def _children(part: Any) -> Mapping[Hashable, Any]:
    if isinstance(part, Mapping):
        return part
    if _is_dataclass(part):
        return {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    return dict(enumerate(part)) if isinstance(part, list | tuple) else {}


def _arrays(part: object) -> Iterator[Any]:
    if isinstance(part, _Array):
        yield part
    for child in _children(part).values():
        yield from _arrays(child)


def _has_arrays(part: object) -> bool:
    return next(_arrays(part), None) is not None


def _is_dataclass(part: object) -> bool:
    return dataclasses.is_dataclass(part) and not isinstance(part, type)


def _is_column(part: object) -> bool:
    """Whether it is a tensor or an array with a dimension 0, or a sequence of other things, such as names."""
    if isinstance(part, _Array):
        return part.ndim > 0
    return isinstance(part, Sequence) and not isinstance(part, str | bytes) and not _has_arrays(part)


def _is_list_of_arrays(part: object) -> bool:
    return isinstance(part, list | tuple) and not hasattr(part, "_fields") and _has_arrays(part)


def _kind(item: object) -> tuple[object, ...]:
    """Return what the samples of one list have in common."""
    first = next(_arrays(item), None)
    return type(item), len(_children(item)), first is not None and (first.dtype, first.ndim)


def _are_alike(items: Sequence[Any]) -> bool:
    return len({_kind(item) for item in items}) == 1


def _is_of_one_type(items: Sequence[Any]) -> bool:
    return len({type(item) for item in items if item is not None}) == 1


def _is_list_of_fields(items: Sequence[Any]) -> bool:
    """Whether the items are lists of one length that each hold a field, as `tuple(zip(*samples))` makes."""
    if not all(isinstance(item, list | tuple) and len(item) == len(items[0]) for item in items):
        return False
    if not _are_alike(items):
        return True
    is_short = 1 < len(items[0]) < len(items)
    is_outer = isinstance(items, tuple) or (isinstance(items[0], list) and not is_short)
    return is_outer and all(map(_are_alike, items))


def _rows(items: Sequence[Any]) -> list[int | None]:
    return [len(array) if array.ndim else None for array in _arrays(items)]


def _is_ragged(part: Any) -> bool:
    """Whether it is a list of like items that cannot be fields, as their dimensions 0 are not one size."""
    if not _is_list_of_arrays(part) or not _are_alike(part) or _is_list_of_fields(part):
        return False
    rows = set(_rows(part))
    return len(rows) > 1 or None in rows


def _magnitude(array: object) -> float:
    if (
        not isinstance(array, torch.Tensor)
        or array.is_sparse
        or array.is_complex()
        or array.dtype == torch.bool
    ):
        return 0.0
    return float(array.detach().abs().sum(dtype=torch.float64))
