"""The samples of a generated file: seeded, random, and different in every file.

Stored data sets are verified against these bytes, so they must never change for a given series.
"""

import hashlib
import math
from collections.abc import Callable, Iterator

import numpy as np

from trainmark.data.random_bytes import WORD, Array, RandomBytes
from trainmark.data.series import Series

CHUNK_BYTES = 1 << 20


class Content:
    """Generates any part of one file's samples. Plug-ins may use `count`, `shape`, `dtype` and `samples`."""

    def __init__(self, series: Series, index: int, on_bytes: Callable[[int], None] | None = None) -> None:
        self.count = series.samples_per_file
        self.shape = series.shape(index)
        self.dtype = np.dtype(series.dtype).newbyteorder("<")
        self.number = series.first_number + index
        self.sample_bytes = math.prod(self.shape) * self.dtype.itemsize
        key = hashlib.sha256(f"{series.seed}:{series.namer()(index)}".encode()).digest()
        self._random = RandomBytes(int.from_bytes(key))
        self._on_bytes = on_bytes

    def samples(self) -> Iterator[Array]:
        for block in self.blocks():
            yield from block

    def blocks(self, max_bytes: int = CHUNK_BYTES) -> Iterator[Array]:
        """Yield consecutive samples stacked on a first axis, up to `max_bytes` but at least one at once."""
        step = max(1, max_bytes // self.sample_bytes)
        for first in range(0, self.count, step):
            yield self.block(first, min(step, self.count - first))

    def block(self, first: int, count: int) -> Array:
        return self._make(first * self.sample_bytes, count * self.sample_bytes).reshape(count, *self.shape)

    def chunks(self, max_bytes: int = CHUNK_BYTES) -> Iterator[Array]:
        """Yield all samples' elements in flat chunks, so that even a huge sample takes little memory."""
        total, step = self.count * self.sample_bytes, max(8, max_bytes // 8 * 8)
        for start in range(0, total, step):
            yield self._make(start, min(step, total - start))

    def _make(self, start: int, size: int) -> Array:
        first, skip = divmod(start, 8)
        self._random.fill(words := np.empty(math.ceil((skip + size) / 8), WORD), first)
        raw = words.view(np.uint8)[skip : skip + size]
        elements = raw.view(self.dtype)
        make_finite(elements)
        if self._on_bytes:
            self._on_bytes(size)
        return elements


def make_finite(elements: Array) -> None:
    """Flip one exponent bit of each NaN and infinity in a flat array, which makes it finite."""
    if elements.dtype.kind == "f":
        elements.view(np.uint8)[elements.itemsize - 1 :: elements.itemsize][~np.isfinite(elements)] ^= 0x40
