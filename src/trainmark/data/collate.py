"""Copying samples into a batch, resized if the workload says so."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from trainmark.data.random_bytes import Array
from trainmark.workload.schema import Workload

Allocate = Callable[[int, int], Array]
"""Gives this many bytes, to be the buffer of this number from now on."""


class Collator:
    """With `buffers`, it takes turns among that many; otherwise each batch has its own memory."""

    def __init__(
        self, workload: Workload, batch_size: int, buffers: int | None, allocate: Allocate | None = None
    ) -> None:
        self._batch_size = batch_size
        self._elements = workload.resized_elements
        self._dtype = np.dtype(workload.reader.transformed_record_element_type)
        self._buffers = buffers
        self._memory: dict[int, Array] = {}
        self._turn = 0
        self._allocate = allocate or (lambda size, _: np.empty(size, np.uint8))

    def collate(self, records: Iterator[tuple[int, Array | None]]) -> tuple[list[int], Array | None]:
        """The next batch: its samples' numbers, and their bytes back to back."""
        memory, used = self._memory.pop(self._turn, None), 0
        ids = []
        for number, sample in itertools.islice(records, self._batch_size):
            ids.append(number)
            if sample is None:
                continue
            size = self._elements * self._dtype.itemsize if self._elements else sample.nbytes
            if memory is None or used + size > len(memory):
                grown = self._allocate(used + size * (self._batch_size - len(ids) + 1), self._turn)
                if memory is not None:
                    grown[:used] = memory[:used]
                memory = grown
            self._copy(sample, memory[used : used + size])
            used += size
        if self._buffers and memory is not None:
            self._memory[self._turn] = memory
            self._turn = (self._turn + 1) % self._buffers
        return ids, None if memory is None else memory[:used]

    def _copy(self, sample: Array, target: Array) -> None:
        """Resizing crops a sample, or pads it with zeros."""
        if not self._elements:
            target.view(sample.dtype).reshape(sample.shape)[...] = sample
            return
        kept, elements = sample.reshape(-1)[: self._elements], target.view(self._dtype)
        with np.errstate(invalid="ignore", over="ignore"):
            np.copyto(elements[: len(kept)], kept, casting="unsafe")
        elements[len(kept) :] = 0
