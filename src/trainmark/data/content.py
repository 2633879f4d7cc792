"""The samples of a generated file: seeded, random, and different in every file.

Stored data sets are verified against this, so what it gives for a series must never change.
"""

import hashlib
import math
from collections.abc import Callable, Iterator

import numpy as np

from trainmark.data.random_bytes import WORD, Array, RandomBytes
from trainmark.data.series import Series

CHUNK_BYTES = 1 << 20


class Content:
    """Any part can be made on its own. Plug-ins may use `count`, `shape`, `dtype` and `samples`."""

    def __init__(self, series: Series, index: int, on_made: Callable[[int], None] | None = None) -> None:
        self.count = series.samples_per_file
        self.shape = series.shape(index)
        self.dtype = np.dtype(series.dtype).newbyteorder("<")
        self.number = series.first_number + index
        self.sample_bytes = math.prod(self.shape) * self.dtype.itemsize
        key = hashlib.sha256(f"{series.seed}:{series.namer()(index)}".encode()).digest()
        self._noise = RandomBytes(int.from_bytes(key))
        self._on_made = on_made

    def samples(self) -> Iterator[Array]:
        """Each sample in turn."""
        for block in self.blocks():
            yield from block

    def blocks(self, most_bytes: int = CHUNK_BYTES) -> Iterator[Array]:
        """Neighbouring samples along a first axis; one at a time if they are larger than `most_bytes`."""
        step = max(1, most_bytes // self.sample_bytes)
        for first in range(0, self.count, step):
            yield self.block(first, min(step, self.count - first))

    def block(self, first: int, count: int) -> Array:
        return self._make(first * self.sample_bytes, count * self.sample_bytes).reshape(count, *self.shape)

    def chunks(self, most_bytes: int = CHUNK_BYTES) -> Iterator[Array]:
        """The elements of all samples back to back, in little memory however large a sample is."""
        total, step = self.count * self.sample_bytes, max(8, most_bytes // 8 * 8)
        for start in range(0, total, step):
            yield self._make(start, min(step, total - start))

    def _make(self, start: int, size: int) -> Array:
        first, skip = divmod(start, 8)
        self._noise.fill(words := np.empty(-(-(skip + size) // 8), WORD), first)
        raw = words.view(np.uint8)[skip : skip + size]
        elements = raw.view(self.dtype)
        if self.dtype.kind == "f":  # one bit turns a NaN or an infinity into a number
            raw[self.dtype.itemsize - 1 :: self.dtype.itemsize][~np.isfinite(elements)] ^= 0x40
        if self._on_made:
            self._on_made(size)
        return elements
