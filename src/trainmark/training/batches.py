"""Count and slice batches, which may be nested in tuples, lists, dicts and dataclasses.

A tensor or an array has its samples along dimension 0, and a list of tensors holds fields, as in the
`[inputs, labels]` that `DataLoader` makes. The exception is the lists of images and of targets that
detection models take, whose items are samples. `_sample_lists` has the rules that recognise them.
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

_CHANNELS = (1, 3, 4)
# Fields that look alike come in small numbers, such as the triplet of a ranking loss.
_MOST_ALIKE_FIELDS = 3
_SHORTEST_SIDE = 8


class BatchReader:
    """Reads the batches of one program. What was taken from a batch is read as that batch was.

    With `spread`, a batch that is a tuple or a list holds the model's arguments, so its items are fields.
    """

    def __init__(self, *, spread: bool = False) -> None:
        self._spread = spread
        self._known: dict[int, list[_Path]] = {}

    def read(self, batch: Any, expected: int | None = None, *, for_model: bool = True) -> "BatchLayout":
        """`expected` is the number of samples, if it is known. Only a batch `for_model` can be spread."""
        parts = dict(_walk(batch))
        paths = self._known.get(_outline(parts))
        is_spread = self._spread and for_model
        if paths is None or (is_spread and () in paths):
            paths = _sample_lists(parts, expected, is_spread=is_spread)
        lists = [parts[path] for path in paths]
        first = lists[0] if lists else next((each for each in _arrays(batch) if each.ndim), batch)
        if not (lists or _is_column(first)):
            raise UsageError(
                "a batch must hold a tensor with the samples along dimension 0, but this "
                f"{type(batch).__name__} has none"
            )
        return BatchLayout(batch, first, dict(zip(paths, lists, strict=True)), self)

    def remember(self, batch: Any, paths: list[_Path]) -> None:
        """Note where a batch has lists of samples, if it has too few samples to show that itself."""
        parts = dict(_walk(batch))
        outline = _outline(parts)
        if outline in self._known or paths != _sample_lists(parts):
            self._known[outline] = paths


@dataclasses.dataclass
class BatchLayout:
    """Where the samples of one batch are."""

    batch: Any
    first: Any
    """The first tensor, array or list that has an entry for each sample."""
    sample_lists: dict[_Path, Any]
    reader: BatchReader

    @property
    def samples(self) -> int:
        return len(self.first)

    def take(self, chosen: slice | torch.Tensor) -> Any:
        """Return the chosen samples. A part of another length than the batch, such as a mask, stays whole."""
        lists = set(map(id, self.sample_lists.values()))

        def cut(part: Any) -> Any:
            if not (id(part) in lists or _is_column(part)) or len(part) != self.samples:
                return part
            if isinstance(chosen, slice) or isinstance(part, torch.Tensor):
                return part[chosen]
            indices = chosen.tolist()
            return part[indices] if isinstance(part, np.ndarray) else [part[index] for index in indices]

        taken = _map_parts(cut, self.batch, lists)
        self.reader.remember(taken, list(self.sample_lists))
        return taken

    def resized(self, samples: int) -> Any:
        """Truncate or repeat the batch to this many samples."""
        return self.take(torch.arange(samples) % self.samples)

    def checksum(self) -> float:
        """Return sum(|x|) of each sample's first tensor. The ranks' total is the same for any split."""
        parts = [self.first] if _is_column(self.first) else self.first
        return sum(_magnitude(next(_arrays(part), None)) for part in parts)

    def refuse_to_cut_colours(self) -> None:
        """Raise UsageError if the batch is read as fields, but is only a list of what look like images."""
        if self.sample_lists or self.samples != 3:
            return
        for _, part in _walk(self.batch):
            sides = [image.shape[1:] for image in _images(part) if len(image) == 3]
            is_bare = bool(sides) and len(list(_arrays(part))) == len(list(_arrays(self.batch)))
            if is_bare and any(high == wide or min(high, wide) >= _SHORTEST_SIDE for high, wide in sides):
                raise UsageError(
                    "this batch has a list that could hold colour images, or fields of 3 samples each; put "
                    "fields into a dict, and stack images or put a list of their indices beside them"
                )


def _sample_lists(
    parts: Mapping[_Path, Any], expected: int | None = None, *, is_spread: bool = False
) -> list[_Path]:
    """Return the paths of the lists whose items are samples. A list of images comes first."""
    lists = {path: part for path, part in parts.items() if _is_list(part) and (path or not is_spread)}
    found = [path for path in lists if _images(lists[path]) and _is_a_batch(path, parts, expected)][:1]
    columns = (path for path, part in parts.items() if isinstance(part, _Array) and part.ndim)
    if (first := next(iter(found or columns), None)) is None:
        return []
    has_images, samples = bool(found), len(parts[first])
    for path, items in lists.items():
        is_apart = not any(path[: len(other)] == other[: len(path)] for other in (first, *found))
        if is_apart and len(items) == samples and (has_images or _are_targets(items)):
            found.append(path)
    return found


def _images(items: Any) -> list[Any]:
    """Return each item's image, if this is a list whose items all are or hold one with the same channels."""
    if not _is_list(items) or len({isinstance(item, _Array) for item in items}) > 1:
        return []
    held = [[each for each in (item, *_children(item).values()) if _is_image(each)] for item in items]
    if not all(held) or (_is_list(items[0]) and len(held[0]) > _MOST_ALIKE_FIELDS):  # lists of images
        return []
    return [each[0] for each in held] if len({len(each[0]) for each in held}) == 1 else []


def _is_a_batch(path: _Path, parts: Mapping[_Path, Any], expected: int | None) -> bool:
    """Whether a list has too many images to be fields, or has something of its length beside it."""
    beside = [each for key, each in _children(parts[path[:-1]]).items() if key != path[-1]] if path else []
    lengths = {expected, *(len(each) for each in beside if _is_column(each) or _is_list(each))}
    return len(parts[path]) > _MOST_ALIKE_FIELDS or len(parts[path]) in lengths


def _are_targets(items: Sequence[Any]) -> bool:
    """Whether dimension 0 shows that these tensors, or these dicts, do not each span the batch."""
    rows = {array.shape[:1] for array in _arrays(items)}
    if all(isinstance(item, Mapping) for item in items):
        return rows != {(len(items),)}
    return len(rows) > 1 and all(isinstance(item, _Array) for item in items)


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


def _walk(part: Any, path: _Path = ()) -> Iterator[tuple[_Path, Any]]:
    """Yield each tensor and array, after all that contain it."""
    if _has_arrays(part):
        yield path, part
        for key, child in _children(part).items():
            yield from _walk(child, (*path, key))


def _outline(parts: Mapping[_Path, Any]) -> int:
    """Hash the nesting and the lengths, which neither a move to a device nor a resized image changes."""
    arrays = ((path, part) for path, part in parts.items() if isinstance(part, _Array))
    return hash(tuple((path, array.ndim, array.shape[:1]) for path, array in arrays))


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


def _is_list(part: object) -> bool:
    return isinstance(part, list | tuple) and not hasattr(part, "_fields") and _has_arrays(part)


def _is_image(part: object) -> bool:
    return isinstance(part, _Array) and part.ndim == 3 and len(part) in _CHANNELS


def _magnitude(array: object) -> float:
    if not isinstance(array, torch.Tensor) or array.is_sparse or array.is_complex():
        return 0.0
    return float(array.detach().abs().sum(dtype=torch.float64)) if array.dtype != torch.bool else 0.0
