"""Shuffle samples through a buffer, and copy them into batches."""

import itertools
import random
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np

from trainmark.data.random_bytes import Array
from trainmark.data.records import Record
from trainmark.workload.schema import Workload

T = TypeVar("T")

Allocate = Callable[[int, int], Array]
"""Called with a size in bytes and a buffer's index, it returns new memory for that buffer."""


class Collator:
    """Builds batches in a ring of `buffers` reused buffers, or in new memory if `buffers` is None."""

    def __init__(
        self, workload: Workload, batch_size: int, buffers: int | None, allocate: Allocate | None = None
    ) -> None:
        self._batch_size = batch_size
        self._elements = workload.resized_elements
        self._dtype = np.dtype(workload.reader.transformed_record_element_type)
        self._buffers = buffers
        self._memory: dict[int, Array] = {}
        self._slot = 0
        self._allocate = allocate or (lambda size, _: np.empty(size, np.uint8))

    def collate(self, records: Iterator[Record]) -> tuple[list[int], Array | None]:
        """Return the next batch: its samples' IDs, and their concatenated bytes."""
        memory, used = self._memory.pop(self._slot, None), 0
        ids = []
        for number, sample in itertools.islice(records, self._batch_size):
            ids.append(number)
            if sample is None:
                continue
            size = self._elements * self._dtype.itemsize if self._elements else sample.nbytes
            if memory is None or used + size > len(memory):
                grown = self._allocate(used + size * (self._batch_size - len(ids) + 1), self._slot)
                if memory is not None:
                    grown[:used] = memory[:used]
                memory = grown
            self._copy(sample, memory[used : used + size])
            used += size
        if self._buffers and memory is not None:
            self._memory[self._slot] = memory
            self._slot = (self._slot + 1) % self._buffers
        return ids, None if memory is None else memory[:used]

    def _copy(self, sample: Array, target: Array) -> None:
        """Copy a sample into the batch. Resizing crops it, or pads it with zeros."""
        if not self._elements:
            target.view(sample.dtype).reshape(sample.shape)[...] = sample
            return
        kept, elements = sample.reshape(-1)[: self._elements], target.view(self._dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            np.copyto(elements[: len(kept)], kept, casting="unsafe")
        elements[len(kept) :] = 0


def shuffled(items: Iterator[T], size: int, generator: random.Random) -> Iterator[T]:
    """Shuffle through a buffer of `size` items, as tf.data does."""
    buffer = list(itertools.islice(items, max(1, size)))
    for item in items:
        slot = generator.randrange(len(buffer))
        taken, buffer[slot] = buffer[slot], item
        yield taken
    generator.shuffle(buffer)
    yield from buffer
